"""What each stored tensor is to its model. Names cannot tell, so the model is built, empty."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch.nn import Module

from fp8kit.checkpoints import Checkpoint, CheckpointWriter
from fp8kit.integrations.quantizing.roles import Role, Roles
from fp8kit.integrations.transformers.experts import stacks
from fp8kit.integrations.transformers.experts.llama4 import is_llama4_stack
from fp8kit.integrations.transformers.library import DEQUANTIZED_KEY
from fp8kit.models.layer_kinds import (
    holds_experts,
    is_linear,
    is_transposed_linear,
    product_weights,
)
from fp8kit.models.layer_selection import ReasonsToLeave, Skip, skip_rule

# These steps of loading keep a stored matrix whole, and so in one piece with its scales.
_STACKING = {"MergeModulelist", "Concatenate"}
_EXPERT_PARTS: dict[str, list[tuple[str, ...]]] = {
    "gate_up_proj": [("gate_proj", "up_proj"), ("w1", "w3")],
    "up_proj": [("up_proj",), ("w1",)],
    "down_proj": [("down_proj",), ("w2",)],
}


class _Place(NamedTuple):
    key: str  # in the model's state dict
    steps: set[str]  # what loading does to the tensor on the way
    transposes: bool = False


class RoleFinder(Roles):
    """It chooses the layers that `quantize_model` would, if the config fits the weights."""

    dequantized_key = DEQUANTIZED_KEY

    def __init__(
        self, checkpoint: Checkpoint, skip: Skip, trust_remote_code: bool, stacks_experts: bool
    ) -> None:
        from fp8kit.integrations.transformers.pretrained import (
            configs,
            expert_layers,
            fit,
            llama4_layers,
            routes,
        )

        self.model = configs.empty_model(checkpoint, trust_remote_code)
        if not stacks_experts:
            llama4_layers.unstack_experts(self.model, checkpoint)
        self._keys = set(self.model.state_dict())
        self._tensors = checkpoint.tensors
        shapes = {name: tensor.shape for name, tensor in checkpoint.tensors.items()}
        self.routes = fit.checked_routes(self.model, checkpoint)
        self._places = _places_of(self.routes, shapes)
        if joined := next(filter(expert_layers.is_joined, self.routes), None):
            raise ValueError(
                f"transformers has no place for {next(iter(joined.sources))}, and a copy would "
                "keep that name. Load it with fp8kit.from_pretrained, and save that."
            )
        parts = routes.find_routes(self.model, self._possible_parts(), joins_experts=False)
        self._places_of_parts = _places_of(parts)
        self._is_skipped, self._reasons = skip_rule(skip, self.model), ReasonsToLeave(self.model)

    def role(self, name: str) -> Role:
        (key, steps, transposes), ndim = self._places[name], len(self._tensors[name].shape)
        is_matrix = ndim == 2 and name.endswith(".weight")
        if key not in self._keys:
            unused = f"{type(self.model).__name__} does not use it"
            return Role("left", unused) if is_matrix else Role("other")
        path, _, leaf = key.rpartition(".")
        module = self.model.get_submodule(path)
        is_experts = holds_experts(module)
        if not (is_experts or is_linear(module)) or ndim < 2 or leaf.endswith("bias"):
            return Role("other")
        if self._is_skipped(path, module):
            return Role("left", "skipped")
        if reason := self._reasons.of(module):
            return Role("left", reason)
        if leaf not in product_weights(module):
            return Role("other")
        if is_experts and ndim == 3 and steps <= {"Transpose"}:
            is_transposed = transposes != stacks.is_transposed(module)
            is_whole = steps or (is_transposed and not is_llama4_stack(module))
            parts = () if is_whole else self._part_names(name, leaf, _joining_steps(module))
            return Role("stack", is_transposed=is_transposed, parts=parts)
        if is_matrix and steps <= _joining_steps(module):
            return Role("matrix", is_transposed=is_transposed_linear(module))
        return Role("left", "transformers rearranges it on loading")

    def is_conv1d(self, name: str) -> bool:
        is_used = self._places[name].key in self._keys
        return is_used and is_transposed_linear(self.model.get_submodule(self.owner(name)))

    def owner(self, name: str) -> str:
        return self._places[name].key.rpartition(".")[0]

    def experts_form(self, convention: str | None, quantized: list[str]) -> Any:
        from fp8kit.integrations.transformers.pretrained.llama4_layers import ExpertsForm

        return ExpertsForm(self.model, self.routes, convention, quantized)

    def describe(self, writer: CheckpointWriter, owners: Mapping[str, str]) -> None:
        from fp8kit.integrations.transformers.pretrained.plain_loading import describe_layers

        describe_layers(writer, self.model, owners)

    def _possible_parts(self) -> list[str]:
        return [
            part
            for name, place in self._places.items()
            if len(self._tensors[name].shape) == 3
            for parts in _EXPERT_PARTS.get(place.key.rpartition(".")[2], [])
            for part in _first_experts(name, parts)
        ]

    def _part_names(self, name: str, leaf: str, steps: set[str]) -> tuple[str, ...]:
        """Those under which loading would put this stack together again, if there are any."""
        key = self._places[name].key
        for parts in _EXPERT_PARTS[leaf]:
            places = [self._places_of_parts[part] for part in _first_experts(name, parts)]
            if all(place.key == key and place.steps <= steps for place in places):
                return parts
        return ()


def _joining_steps(module: Module) -> set[str]:
    """Those by which loading may make the module's weight of stored matrices."""
    if is_llama4_stack(module):
        return {*_STACKING, "Transpose"}
    return _STACKING if holds_experts(module) else set()


def _first_experts(stack: str, parts: Iterable[str]) -> list[str]:
    return [f"{stack.rpartition('.')[0]}.0.{part}.weight" for part in parts]


def _places_of(routes: Iterable[Any], shapes: Any = None) -> dict[str, _Place]:
    places = {}
    for route in routes:
        steps = {type(step).__name__ for step in getattr(route.converter, "operations", ())}
        transposes = steps == {"Transpose"} and shapes is not None and route.transposes(shapes)
        place = _Place(route.first_target, steps, bool(transposes))
        places.update(dict.fromkeys(route.sources, place))
    return places

"""What each stored tensor is to its model. Names cannot tell, so the model is built, empty."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

import torch

from fp8kit.checkpoints import Checkpoint
from fp8kit.integrations.experts import holds_experts, product_weights
from fp8kit.integrations.layer_kinds import is_linear
from fp8kit.integrations.layer_selection import Skip, skip_rule
from fp8kit.integrations.obstacles import Obstacles
from fp8kit.integrations.transformers_models import is_conv1d

# These steps of loading keep a stored matrix whole, and so in one piece with its scales.
_STACKING = {"MergeModulelist", "Concatenate"}
_EXPERT_PARTS: dict[str, list[tuple[str, ...]]] = {
    "gate_up_proj": [("gate_proj", "up_proj"), ("w1", "w3")],
    "up_proj": [("up_proj",), ("w1",)],
    "down_proj": [("down_proj",), ("w2",)],
}


class Role(NamedTuple):
    """A "matrix" is [N, K] and a "transposed" one [K, N]. A "stack" has one for each expert."""

    kind: Literal["matrix", "transposed", "stack", "left", "other"]
    reason: str = ""  # why a weight is left
    parts: tuple[str, ...] = ()  # what an expert's matrices are called when stored one by one


class _Place(NamedTuple):
    key: str  # in the model's state dict
    steps: set[str]  # what loading does to the tensor on the way


class RoleFinder:
    """It chooses the layers that `quantize_model` would."""

    def __init__(self, checkpoint: Checkpoint, skip: Skip, trust_remote_code: bool) -> None:
        self._model = _empty_model(checkpoint, trust_remote_code)
        self._keys = set(self._model.state_dict())
        self._tensors = checkpoint.tensors
        weights = [layer.weight for layer in checkpoint.layers.values()]
        self._places = self._locate([*checkpoint.plain, *weights])
        self._is_skipped, self._obstacles = skip_rule(skip, self._model), Obstacles(self._model)

    def role(self, name: str) -> Role:
        (key, steps), ndim = self._places[name], len(self._tensors[name].shape)
        is_matrix = ndim == 2 and name.endswith(".weight")
        if key not in self._keys:
            unused = f"{type(self._model).__name__} does not use it"
            return Role("left", unused) if is_matrix else Role("other")
        path, _, leaf = key.rpartition(".")
        module = self._model.get_submodule(path)
        is_experts = holds_experts(module)
        if not (is_experts or is_linear(module)) or ndim < 2 or leaf.endswith("bias"):
            return Role("other")
        if self._is_skipped(path, module):
            return Role("left", "skipped")
        if reason := self._obstacles.reason(module):
            return Role("left", reason)
        if leaf not in product_weights(module):
            return Role("other")
        if is_experts and ndim == 3 and steps <= {"Transpose"}:
            return Role("stack", parts=() if steps else self._part_names(name, module, leaf))
        if is_matrix and steps <= (_STACKING if is_experts else set()):
            return Role("transposed" if is_conv1d(module) else "matrix")
        return Role("left", "transformers rearranges it on loading")

    def is_transposed(self, name: str) -> bool:
        key = self._places[name].key
        return key in self._keys and is_conv1d(self._model.get_submodule(key.rpartition(".")[0]))

    def layers_without(self, quantized: list[str]) -> Iterator[str]:
        """The model's own names for the layers that none of these stored weights belongs to."""
        owners = {self._places[name].key.rpartition(".")[0] for name in quantized}
        for name, module in self._model.named_modules(remove_duplicate=False):
            if name not in owners and (is_linear(module) or holds_experts(module)):
                yield name

    def _locate(self, names: Iterable[str]) -> dict[str, _Place]:
        from fp8kit.integrations.pretrained.routes import find_routes

        places = {}
        for route in find_routes(self._model, names):
            steps = {type(step).__name__ for step in getattr(route.converter, "operations", ())}
            places.update(dict.fromkeys(route.sources, _Place(route.first_target, steps)))
        return places

    def _part_names(self, name: str, experts: Any, leaf: str) -> tuple[str, ...]:
        """Those under which loading would put this stack together again, if there are any."""
        parent, key = name.rpartition(".")[0], self._places[name].key
        if not experts.is_transposed:
            for parts in _EXPERT_PARTS[leaf]:
                places = self._locate([f"{parent}.0.{part}.weight" for part in parts]).values()
                if all(place.key == key and place.steps <= _STACKING for place in places):
                    return parts
        return ()


def _empty_model(checkpoint: Checkpoint, trusted: bool) -> Any:
    from transformers import AutoModel

    from fp8kit.integrations.pretrained.configs import find_model_class, model_config

    try:
        config, _ = model_config(checkpoint, trusted, {})
        wanted = None if config.architectures else AutoModel
        model_class = find_model_class(checkpoint, config, wanted, trusted)
        with torch.device("meta"):
            return model_class._from_config(config)
    except Exception as error:  # a config with a wrong value fails in any way at all
        advice = " Here that is --trust-remote-code." * ("trust_remote_code" in str(error))
        raise ValueError(
            f"The model of {checkpoint.folder / 'config.json'} is needed to find its layers, but "
            f"cannot be built: {error}{advice}"
        ) from error

"""From a `quantization_config` and the name of a vLLM layer to how that layer is quantised."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from fp8kit.checkpoints import LayerScheme, Scheme, read_scheme
from fp8kit.checkpoints.conventions import torchao
from fp8kit.checkpoints.conventions.microscaling import is_routed_expert
from fp8kit.checkpoints.refusals import OWN_METHOD_PREFIX
from fp8kit.checkpoints.scheme import Element
from fp8kit.models.layer_kinds import is_in_head, is_in_router
from fp8kit.models.layer_selection import matches_pattern
from fp8kit.recipes import Recipe, checked_recipe

METHOD = "fp8kit"
_ANY_OTHER_LAYER = "?"


@dataclass(frozen=True)
class LayerPlan:
    recipe: Recipe
    static_input: bool  # the checkpoint has a scale for the input
    quantizes_on_load: bool
    element: Element = "e4m3"


class LayerPlans:
    """`settings` are a checkpoint's, or ours for a 16-bit model: a `recipe` and a `skip` list."""

    def __init__(self, settings: dict[str, Any]) -> None:
        if settings.get("quant_method") == "gpt_oss_mxfp4":  # vLLM's own name for it
            settings = settings | {"quant_method": "mxfp4"}
        self._settings = settings
        self._stored_names: dict[str, str] = {}
        self._experts_form: Literal["layers", "stacks", "floats"] = "layers"
        self._quantizes_on_load = settings.get("quant_method") == METHOD
        scheme = _own_scheme(settings) if self._quantizes_on_load else read_scheme(settings)
        self.convention, self._scheme_of = scheme.convention, scheme.layer

    def __reduce__(self) -> tuple[Any, ...]:
        """vLLM pickles its config for the workers, and a scheme holds closures."""
        state = {"_stored_names": self._stored_names, "_experts_form": self._experts_form}
        return LayerPlans, (self._settings,), state

    def check_model_type(self, model_type: str | None) -> None:
        is_marked = str(self._settings.get("quant_method")).startswith(OWN_METHOD_PREFIX)
        if is_marked and model_type != "gpt_oss":
            raise ValueError(
                "vLLM cannot load this checkpoint's stacks of experts or Conv1D layers. Load it "
                "with fp8kit.from_pretrained, or serve the 16-bit model."
            )

    def follow_torchaos_tensors(self, names: Collection[str]) -> None:
        """Its config covers the linear layers, and does not say whether the experts were such."""
        renamed = set(map(torchao.usual_name, filter(is_routed_expert, names))) - set(names)
        if names and not any(name.endswith(".weight") for name in renamed):
            self._experts_form = "stacks" if renamed else "floats"

    def follow_renaming(self, rename: Callable[[str], str | None]) -> None:
        """vLLM renames modules, and only one way, so find what the settings' own names become."""
        for stored in _strings(self._settings):
            renamed = rename(f"{stored}.weight")
            if renamed is not None and renamed != f"{stored}.weight":
                self._stored_names[renamed.removesuffix(".weight")] = stored

    def for_linear(self, name: str, fused: Mapping[str, Sequence[str]]) -> LayerPlan | None:
        """`fused` gives the layers on disk that make up each of vLLM's, such as `qkv_proj`."""
        last = name.rpartition(".")[2]
        return self._plan(
            name, [name.removesuffix(last) + each for each in fused.get(last, [last])]
        )

    def for_experts(
        self, name: str, gate_and_up: Sequence[str], down: str
    ) -> tuple[LayerPlan, LayerPlan] | None:
        """The first expert speaks for all. Loading refuses one that is stored in another way."""
        if self._experts_form == "floats":
            return None
        parts = [f"0.{each}" for each in gate_and_up if each], [f"0.{down}"]
        if self._experts_form == "stacks":
            parts = ["gate_up_proj"], ["down_proj"]
        first, second = (self._plan(name, [f"{name}.{part}" for part in each]) for each in parts)
        if first is None and second is None:
            return None
        if first is None or second is None:
            raise ValueError(f"{name} must have all of its projections in FP8, or none; got some.")
        return first, second

    def _plan(self, whole: str, names: Sequence[str]) -> LayerPlan | None:
        if self._scheme(whole) != self._scheme_of(_ANY_OTHER_LAYER):
            names = [whole]  # the settings single it out, so it is one module on disk too
        schemes = {name: self._scheme(name) for name in names}
        scheme, *others = set(schemes.values())
        if others:
            found = "; ".join(
                f"{name}: {'16 bits' if each is None else each}" for name, each in schemes.items()
            )
            raise ValueError(f"vLLM fuses these layers, so they must be quantised alike. {found}.")
        if scheme is None:
            return None
        recipe = scheme.recipe
        if recipe.input_block == "tensor" and not scheme.static_input:
            # One scale for a batch would let each request change the answers to the others.
            recipe = replace(recipe, input_block="row")
        return LayerPlan(recipe, scheme.static_input, self._quantizes_on_load, scheme.element)

    def _scheme(self, name: str) -> LayerScheme | None:
        parent = name
        while parent and parent not in self._stored_names:
            parent = parent.rpartition(".")[0]
        return self._scheme_of(self._stored_names.get(parent, "") + name.removeprefix(parent))


def _own_scheme(settings: dict[str, Any]) -> Scheme:
    if unknown := sorted(settings.keys() - {"quant_method", "recipe", "skip"}):
        raise ValueError(f"fp8kit's quantization_config takes recipe and skip; got {unknown}.")
    scheme = LayerScheme(checked_recipe(settings.get("recipe", "rowwise")))
    skip = settings.get("skip", [])
    if not isinstance(skip, list) or not all(isinstance(each, str) for each in skip):
        raise TypeError(f"skip must be a list of names or patterns; got {skip!r:.80}.")

    def scheme_of(name: str) -> LayerScheme | None:
        is_head = is_in_head(name) or name.endswith("_head")  # as in a language model inside it
        # vLLM fuses an MLP's gate into `gate_up_proj`, so any other lies beside experts.
        is_router = is_in_router(name, has_experts=lambda _: True)
        is_skipped = any(matches_pattern(name, pattern) for pattern in skip)
        return None if is_head or is_router or is_skipped else scheme

    return Scheme(METHOD, scheme_of)


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _strings([*value, *value.values()])
    elif isinstance(value, list):
        for each in value:
            yield from _strings(each)

"""transformers' stacked experts, frozen or training in FP8, through its experts interface."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, functional

from fp8kit.checks import OUTPUT_DTYPES, check_device, check_dtype, check_shape, check_tensor
from fp8kit.models.frozen_experts import FrozenExperts, StackLayout
from fp8kit.models.layer_kinds import is_ordinary_parameter
from fp8kit.models.libraries import Experts
from fp8kit.nn.frozen.state import keys_of
from fp8kit.nn.functional import project
from fp8kit.nn.mixture import mix_experts
from fp8kit.ops.gemm.checks import check_quantized
from fp8kit.recipes import Recipe, checked_recipe
from fp8kit.tensor import QTensor

_IMPLEMENTATION = "fp8kit"


@dataclass(frozen=True)
class ExpertsSettings:
    recipe: Recipe
    dtype: torch.dtype | None

    def __reduce__(self) -> tuple[Any, ...]:
        """A process that unpickles a converted model has not registered anything yet."""
        return _registered_settings, (self.recipe, self.dtype)


def uses_experts_interface(module: Module) -> bool:
    """Whether it has float weights, and its `forward` only looks in transformers' shared table."""
    if "transformers.integrations.moe" not in sys.modules:
        return False
    parameters = dict(module.named_parameters(recurse=False, remove_duplicate=False))
    is_float = all(is_ordinary_parameter(parameters.get(name)) for name in weight_names(module))
    return is_float and _only_dispatches(type(module).forward)


@cache
def _only_dispatches(forward: Callable[..., Any]) -> bool:
    """Tried on a stand-in, and with no input, which a `forward` that does any work would need."""
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    stand_in = SimpleNamespace()
    name = f"{_IMPLEMENTATION} trial {id(stand_in)}"
    stand_in.config = SimpleNamespace(_experts_implementation=name)
    ALL_EXPERTS_FUNCTIONS[name] = lambda experts: experts
    try:
        return forward(stand_in) is stand_in
    except Exception:  # any other code fails on it, in any way
        return False
    finally:
        del ALL_EXPERTS_FUNCTIONS[name]


def weight_names(experts: Module) -> tuple[str, str]:
    return "gate_up_proj" if getattr(experts, "has_gate", True) else "up_proj", "down_proj"


def _float_stack(experts: Any, name: str) -> Tensor:
    """The weight as [E, N, K]."""
    weight: Tensor = getattr(experts, name).data
    return weight.mT if experts.is_transposed else weight


def _activate(experts: Any, rows: Tensor) -> Tensor:
    has_gate = getattr(experts, "has_gate", True)
    activated: Tensor = experts._apply_gate(rows) if has_gate else experts.act_fn(rows)
    return activated


def _bias_of(experts: Any, name: str) -> Tensor | None:
    return getattr(experts, f"{name}_bias") if experts.has_bias else None


def _train_experts_in_fp8(experts: Any, recipe: Recipe, dtype: torch.dtype | None) -> None:
    experts.fp8_settings = _registered_settings(recipe, dtype)
    # The model's config also steers skipped experts, and any other model that was built from it.
    experts.config = copy.copy(experts.config)
    experts.config._experts_implementation_internal = _IMPLEMENTATION


def _stop_training_in_fp8(experts: Any) -> None:
    if vars(experts).pop("fp8_settings", None) is not None:
        experts.config._experts_implementation_internal = "eager"  # the config is its own copy


def _training_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    apply = partial(_apply_experts, experts, partial(_project, experts))
    return mix_experts(hidden_states, top_k_index, top_k_weights, experts.down_proj.shape[0], apply)


def _apply_experts(
    experts: Any,
    multiply: Callable[[str, Tensor, Tensor, Tensor], Tensor],
    rows: Tensor,
    offsets: Tensor,
    ids: Tensor,
) -> Tensor:
    """The steps of transformers' experts. `multiply` also gets the name of the weight to use."""
    up, down = weight_names(experts)
    rows = _activate(experts, multiply(up, rows, offsets, ids))
    rows = multiply(down, rows, offsets, ids)
    if getattr(experts, "has_post_expert_norm", False):
        count = offsets.shape[0]
        rows = experts._apply_post_expert_norm(rows, ids.clamp(max=count - 1))
        rows = rows.masked_fill((ids >= count)[:, None], 0)
    return rows


def _project(experts: Any, name: str, rows: Tensor, offsets: Tensor, _ids: Tensor) -> Tensor:
    weight, settings = getattr(experts, name), experts.fp8_settings
    return project(
        rows,
        weight.mT if experts.is_transposed else weight,
        offsets,
        _bias_of(experts, name),
        recipe=settings.recipe,
        dtype=settings.dtype,
    )


def _registered_settings(recipe: Recipe, dtype: torch.dtype | None) -> ExpertsSettings:
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    ALL_EXPERTS_FUNCTIONS.register(_IMPLEMENTATION, _training_forward)
    return ExpertsSettings(recipe, dtype)


class InterfaceExperts(FrozenExperts):
    """Put before the experts' own class, whose activation, biases and norms stay in use."""

    down_proj_data: Tensor

    # The one that a class lacks raises AttributeError, as it should.
    gate_up_proj = property(lambda self: self._read_only("gate_up_proj"))
    up_proj = property(lambda self: self._read_only("up_proj"))
    down_proj = property(lambda self: self._read_only("down_proj"))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        count, apply = self.down_proj_data.shape[0], partial(_apply_experts, self, self._project)
        return mix_experts(hidden_states, top_k_index, top_k_weights, count, apply)

    def _layout(self, name: str) -> StackLayout:
        return layout_of(self, name, self.recipes[name])

    def _project(self, name: str, rows: Tensor, offsets: Tensor, ids: Tensor) -> Tensor:
        return self.multiply(name, rows, offsets, ids, _bias_of(self, name))


def layout_of(experts: Module, name: str, recipe: Recipe) -> StackLayout:
    """Gate and up are scaled apart, as in checkpoints, unless their rows are interleaved."""
    has_halves = name == "gate_up_proj" and getattr(experts, "is_concatenated", True)
    return StackLayout(recipe.weight_block, 2 if has_halves else 1)


def quantized_stacks(
    experts: Module, recipe: Recipe, dtype: torch.dtype | None
) -> dict[str, QTensor]:
    return {
        name: layout_of(experts, name, recipe).quantize(
            _float_stack(experts, name), dtype, recipe.pow2
        )
        for name in weight_names(experts)
    }


def freeze_experts(
    experts: Any,
    qweights: Mapping[str, QTensor],
    *,
    recipe: Recipe | str | Mapping[str, Recipe],
    input_scales: Mapping[str, Tensor] | None = None,
    compute_dtype: torch.dtype | None = None,
) -> FrozenExperts:
    """Replace the float weights of `experts` in place. Contiguous tensors are not copied.

    Each of `qweights` is [E, N, K], however the class stores it, and each of `input_scales` is [E].
    `recipe` serves both weights, or is given for each name.
    """
    if not uses_experts_interface(experts):
        raise TypeError(
            "experts must have float weights and use transformers' experts interface; "
            f"got {type(experts).__name__}."
        )
    names, input_scales = weight_names(experts), input_scales or {}
    recipes = {
        name: checked_recipe(recipe[name] if isinstance(recipe, Mapping) else recipe)
        for name in names
    }
    compute_dtype = compute_dtype or experts.down_proj.dtype
    check_dtype("compute_dtype", compute_dtype, OUTPUT_DTYPES)
    _check_weights(experts, qweights, input_scales, recipes)

    _stop_training_in_fp8(experts)
    return InterfaceExperts.take_over(experts, qweights, recipes, input_scales, compute_dtype)


def _check_weights(
    experts: Module,
    qweights: Mapping[str, QTensor],
    input_scales: Mapping[str, Tensor],
    recipes: Mapping[str, Recipe],
) -> None:
    names = weight_names(experts)
    if qweights.keys() != set(names) or input_scales.keys() - set(names):
        raise ValueError(
            f"qweights must have the keys {names}, and input_scales no others; "
            f"got {tuple(qweights)} and {tuple(input_scales)}."
        )
    for name, weight in qweights.items():
        check_quantized(name, weight)
        shape = _float_stack(experts, name).shape
        if weight.shape != shape:
            raise ValueError(
                f"{name} must have shape {tuple(shape)}, as (E, N, K); got {tuple(weight.shape)}."
            )
    for name, scale in input_scales.items():
        key = keys_of(name).input_scale
        if recipes[name].input_block is None:
            raise ValueError(f"{key} must not be given when the input is not quantised.")
        check_tensor(key, scale, (torch.float32,))
        check_shape(key, scale, qweights[name].shape[:1], "one for each expert")
        check_device(key, scale.device, name, qweights[name].device)


def _freeze(
    experts: Module, recipe: Recipe, dtype: torch.dtype | None, input_scales: Mapping[str, Tensor]
) -> FrozenExperts:
    stacks = quantized_stacks(experts, recipe, dtype)
    return freeze_experts(experts, stacks, recipe=recipe, input_scales=input_scales)


def _product_inputs(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Iterator[tuple[str, int, Tensor]]:
    """The second product's input never leaves the experts, so it is computed again here."""
    up, down = weight_names(experts)
    weights, biases = _float_stack(experts, up), _bias_of(experts, up)
    for expert, weight in enumerate(weights):
        rows = hidden_states[(top_k_index == expert).any(-1)].to(weight)
        if len(rows):
            yield up, expert, rows
            product = functional.linear(rows, weight, None if biases is None else biases[expert])
            yield down, expert, _activate(experts, product)


EXPERTS = Experts(
    can_convert=uses_experts_interface,
    weight_names=weight_names,
    is_transposed=lambda experts: experts.is_transposed,
    product_inputs=_product_inputs,
    freeze=_freeze,
    train=_train_experts_in_fp8,
)

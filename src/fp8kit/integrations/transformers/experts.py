"""transformers' stacked experts, frozen or training in FP8, through its experts interface."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from fp8kit.blocks import Block
from fp8kit.checks import OUTPUT_DTYPES, check_device, check_dtype, check_shape, check_tensor
from fp8kit.formats import dtype_name
from fp8kit.integrations.transformers import library
from fp8kit.models.expert_stacks import StackLayout
from fp8kit.models.layer_kinds import is_ordinary_parameter
from fp8kit.models.training_layers import combined_class
from fp8kit.nn.frozen.module import FrozenModule
from fp8kit.nn.frozen.state import Record, check_stored_shape, keys_of
from fp8kit.nn.functional import project
from fp8kit.nn.mixture import Projection, mix_experts
from fp8kit.nn.peft_parameters import LowRank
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


def holds_experts(module: Module) -> bool:
    """Whether it seems to keep experts' float weights in stacks, where no Linear shows them."""
    if isinstance(module, FrozenModule):
        return False
    name = type(module).__name__
    has_matrices = any(parameter.ndim >= 2 for parameter in module.parameters(recurse=False))
    is_named_so = "Expert" in name and not name.endswith(("Norm", "Router", "Gate"))
    return (is_named_so and has_matrices) or uses_experts_interface(module)


def uses_experts_interface(module: Module) -> bool:
    """Whether its `forward` looks its implementation up in transformers' shared table."""
    forward: Any = type(module).forward
    if (
        not inspect.isfunction(forward)
        or "_experts_implementation" not in forward.__code__.co_names
    ):
        return False
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    table = inspect.getclosurevars(forward).nonlocals.get("experts_interface")
    return (table is None or table is ALL_EXPERTS_FUNCTIONS) and all(
        is_ordinary_parameter(module._parameters.get(name)) for name in weight_names(module)
    )


def weight_names(experts: Module) -> tuple[str, str]:
    return "gate_up_proj" if getattr(experts, "has_gate", True) else "up_proj", "down_proj"


def product_weights(module: Module) -> tuple[str, ...]:
    """The names of the weights of float experts, or of a linear layer."""
    return weight_names(module) if uses_experts_interface(module) else ("weight",)


def float_stack(experts: Any, name: str) -> Tensor:
    """The weight as [E, N, K]."""
    weight: Tensor = getattr(experts, name).data
    return weight.mT if experts.is_transposed else weight


def activate(experts: Any, rows: Tensor) -> Tensor:
    has_gate = getattr(experts, "has_gate", True)
    activated: Tensor = experts._apply_gate(rows) if has_gate else experts.act_fn(rows)
    return activated


def bias_of(experts: Any, name: str) -> Tensor | None:
    return getattr(experts, f"{name}_bias") if experts.has_bias else None


def train_experts_in_fp8(experts: Any, recipe: Recipe, dtype: torch.dtype | None) -> None:
    experts.fp8_settings = _registered_settings(recipe, dtype)
    # The model's config also steers skipped experts, and any other model that was built from it.
    experts.config = copy.copy(experts.config)
    experts.config._experts_implementation_internal = _IMPLEMENTATION


def stop_training_in_fp8(experts: Any) -> None:
    if vars(experts).pop("fp8_settings", None) is not None:
        experts.config._experts_implementation_internal = "eager"  # the config is its own copy


def _training_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    apply = partial(apply_experts, experts, partial(_project, experts))
    return mix_experts(hidden_states, top_k_index, top_k_weights, experts.down_proj.shape[0], apply)


def apply_experts(
    experts: Any,
    multiply: Callable[[str, Tensor, Tensor, Tensor], Tensor],
    rows: Tensor,
    offsets: Tensor,
    ids: Tensor,
) -> Tensor:
    """The steps of transformers' experts. `multiply` also gets the name of the weight to use."""
    up, down = weight_names(experts)
    rows = activate(experts, multiply(up, rows, offsets, ids))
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
        bias_of(experts, name),
        recipe=settings.recipe,
        dtype=settings.dtype,
    )


def _registered_settings(recipe: Recipe, dtype: torch.dtype | None) -> ExpertsSettings:
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    ALL_EXPERTS_FUNCTIONS.register(_IMPLEMENTATION, _training_forward)
    return ExpertsSettings(recipe, dtype)


class FrozenExperts(FrozenModule):
    """Put before the experts' own class, whose activation, biases and norms stay in use.

    A weight's recipe says how each gate, up or down matrix is scaled on its own. The block of its
    stack may be finer: see `StackLayout`.
    """

    recipes: dict[str, Recipe]
    stack_blocks: dict[str, Block]
    down_proj_data: Tensor
    adapters: dict[str, list[LowRank]]  # only during a call through PEFT

    # The one that a class lacks raises AttributeError, as it should.
    gate_up_proj = property(lambda self: self._read_only("gate_up_proj"))
    up_proj = property(lambda self: self._read_only("up_proj"))
    down_proj = property(lambda self: self._read_only("down_proj"))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        count, apply = self.down_proj_data.shape[0], partial(apply_experts, self, self._project)
        return mix_experts(hidden_states, top_k_index, top_k_weights, count, apply)

    def recipe_of(self, name: str) -> Recipe:
        return self.recipes[name]

    def stored_layout(self, name: str) -> StackLayout:
        """A checkpoint with stacked experts may have scaled gate and up as one matrix."""
        stack, layout = self.qweight_of(name), layout_of(self, name, self.recipes[name])
        if layout.stack_block(stack.shape) == stack.block:
            return layout
        return StackLayout("tensor" if stack.block == "outer" else stack.block)

    @contextmanager
    def with_adapters(self, wrapper: Any, adapters: list[str]) -> Iterator[None]:
        self.adapters[wrapper.parameter_name] = [
            LowRank.of(wrapper, adapter, self.is_transposed) for adapter in adapters
        ]
        try:
            yield
        finally:
            del self.adapters[wrapper.parameter_name]

    def extra_repr(self) -> str:
        return "\n".join(
            f"{name}: format={dtype_name(self.qweight_of(name).dtype)}, "
            f"weight_block={recipe.weight_block!r}, input_block={recipe.input_block!r}"
            for name, recipe in self.recipes.items()
        )

    def _block_of(self, name: str) -> Block:
        return self.stack_blocks[name]

    def _set_recipe(self, name: str, record: Record) -> None:
        self.recipes[name], self.stack_blocks[name] = record.recipe, record.scale_block

    def _project(self, name: str, rows: Tensor, offsets: Tensor, ids: Tensor) -> Tensor:
        weight, recipe, scale = self.qweight_of(name), self.recipes[name], self.input_scale_of(name)
        result = Projection(weight, recipe, scale, bias_of(self, name)).multiply(rows, offsets, ids)
        for adapter in self.adapters.get(name, ()):
            result = result + adapter.multiply(rows, ids)
        return result

    def _adapt_float_weight(self, state: dict[str, Any], prefix: str, name: str) -> None:
        """A state dict may have FP8 layers beside float experts, which are quantised here."""
        key, keys, current = prefix + name, keys_of(name, prefix), self.qweight_of(name)
        if keys.data in state or keys.scale in state:
            raise ValueError(f"The state dict must have {key} or its FP8 form; it has both.")
        check_tensor(key, state[key], OUTPUT_DTYPES)
        check_stored_shape(key, state[key], self._read_only(name).shape)
        weights = state.pop(key).mT if self.is_transposed else state.pop(key)
        device = weights.device if current.data.is_meta else current.device
        pow2 = self.recipes[name].pow2
        stack = self.stored_layout(name).quantize(weights, current.dtype, pow2, device)
        state[keys.data], state[keys.scale] = stack.data, stack.scale


def layout_of(experts: Module, name: str, recipe: Recipe) -> StackLayout:
    """Gate and up are scaled apart, as in checkpoints, unless their rows are interleaved."""
    has_halves = name == "gate_up_proj" and getattr(experts, "is_concatenated", True)
    return StackLayout(recipe.weight_block, 2 if has_halves else 1)


def quantized_stacks(
    experts: Module, recipe: Recipe, dtype: torch.dtype | None
) -> dict[str, QTensor]:
    return {
        name: layout_of(experts, name, recipe).quantize(
            float_stack(experts, name), dtype, recipe.pow2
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

    for name in names:
        delattr(experts, name)
    stop_training_in_fp8(experts)
    float_class: type = type(experts)
    experts.__class__ = combined_class(FrozenExperts, float_class, "Frozen")
    experts.weight_names, experts.recipes, experts.compute_dtype = names, recipes, compute_dtype
    experts.stack_blocks = {name: qweights[name].block for name in names}
    experts.adapters = {}
    for name in names:
        weight, scale = qweights[name].unshuffle(), input_scales.get(name)
        experts._register_frozen(
            name,
            weight.data.detach().contiguous(),
            weight.scale.detach().contiguous(),
            None if scale is None else scale.detach().contiguous(),
        )
    library.rebind_device_hook(experts)
    frozen: FrozenExperts = experts
    return frozen


def thaw_experts(experts: Any, weights: Mapping[str, Tensor]) -> Module:
    """Undo `freeze_experts`, with these float weights."""
    for name in experts.weight_names:
        for key in keys_of(name):
            delattr(experts, key)
    for name in ("weight_names", "recipes", "compute_dtype", "stack_blocks", "adapters"):
        delattr(experts, name)
    experts.__class__ = experts.float_class
    for name, weight in weights.items():
        experts.register_parameter(name, Parameter(weight, requires_grad=False))
    library.rebind_device_hook(experts)
    thawed: Module = experts
    return thawed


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
        shape = float_stack(experts, name).shape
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

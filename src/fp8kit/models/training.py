"""prepare_training: a model's linear layers and experts train in FP8."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn import Module, Parameter

from fp8kit.checks import OUTPUT_DTYPES, check_tensor
from fp8kit.formats import check_format_or_none
from fp8kit.models import layer_kinds
from fp8kit.models.layer_selection import (
    Model,
    Named,
    Skip,
    check_model,
    select_modules,
    skip_rule,
)
from fp8kit.models.layer_swap import change_class, close_fast_paths, combined_class, float_class_of
from fp8kit.models.libraries import Experts, adapt_callers, experts_interface, is_instance
from fp8kit.models.report import first_few
from fp8kit.nn import TrainingLinear
from fp8kit.nn.all_gather import gather_in_fp8, keep_state_plain
from fp8kit.nn.distributed.local_parts import local_part
from fp8kit.nn.distributed.master_weight import MasterWeight
from fp8kit.nn.functional import project
from fp8kit.recipes import OWN_RULES, Recipe, TrainingRules, checked_recipe


class _Weight(NamedTuple):
    name: str
    owner: Module
    parameter: Tensor
    transposed: bool  # it is stored as [..., K, N]


def prepare_training(
    model: Model,
    *,
    recipe: Recipe | str = "rowwise",
    dtype: torch.dtype | None = None,
    skip: Skip = None,
    convert_head: bool = False,
    fp8_all_gather: bool = False,
) -> Model:
    """Make each `torch.nn.Linear`, GPT-2 `Conv1D` and transformers' experts train in FP8, in place.

    Modules and parameters stay the same objects, and weights keep their type. The model may be on
    the meta device or hold DTensors. `skip` and `convert_head` choose layers as in
    `quantize_model`, but tied layers are converted too. `dtype` is the format of inputs and
    weights, by default that of the device that the model runs on. Gradients are E4M3 in the same
    encoding, OCP or FNUZ. A second call gives a new recipe to the layers that it selects, and a
    call that raises has changed nothing.

    Experts run through `fused_moe`, in every layout of transformers' experts interface and in Llama
    4's, with their activation settled now (see `help(fp8kit.nn)`). They hold their own copy of the
    config, so other models that share it are unchanged, and `set_experts_implementation` no longer
    reaches them.

    Other experts, such as DBRX's, stay in high precision with a warning, unless they are skipped.
    So do layers that their parent never calls: `MultiheadAttention.out_proj`, Mamba's `dt_proj` and
    `LinearCrossEntropyLoss.linear`. Any other code that multiplies by a layer's `.weight` itself
    also does so in high precision, and that cannot be detected. `TransformerEncoderLayer` would in
    evaluation, so its fused path is turned off.

    With `fp8_all_gather`, FSDP2 sends the converted weights as FP8, as
    `nn.all_gather.gather_in_fp8` describes. Call this before `fully_shard`. Tied weights and biases
    are gathered in high precision.
    """
    check_model(model)
    recipe = checked_recipe(recipe)
    check_format_or_none(dtype)
    is_skipped = skip_rule(skip, model)
    left = layer_kinds.find_routers(model)
    if not convert_head:
        left |= layer_kinds.find_heads(model)

    def is_wanted(module: Module) -> bool:
        return layer_kinds.is_plain_linear(module) and module not in left

    chosen = select_modules(model, is_wanted, is_skipped)
    chosen |= select_modules(model, layer_kinds.holds_experts, is_skipped)
    convert_chosen(model, chosen, recipe, dtype, OWN_RULES, fp8_all_gather)
    return model


def convert_chosen(
    model: Module,
    chosen: Named,
    recipe: Recipe,
    dtype: torch.dtype | None,
    rules: TrainingRules,
    fp8_all_gather: bool,
    linear_class: type[TrainingLinear] = TrainingLinear,
) -> None:
    """Convert those of the chosen modules that would really run in FP8, and name the rest."""
    bypassed = layer_kinds.bypassed_layers(model)
    layers = [each for each in chosen if layer_kinds.is_plain_linear(each)]
    layers = [each for each in layers if each not in bypassed]
    stacks = {each: experts for each in chosen if (experts := experts_interface(each))}
    converted = {*layers, *stacks}

    # Checks and warnings come first, so that a refusal changes nothing.
    weights = list(_weights(chosen, layers, stacks))
    for weight in weights:
        check_tensor(weight.name, weight.parameter, OUTPUT_DTYPES)
    gathered = _gathered(model, weights, fp8_all_gather)
    _warn_of([names[0] or "model" for each, names in chosen.items() if each not in converted])
    if not converted:
        warnings.warn("There is no layer to convert to FP8.", stacklevel=3)

    for weight in gathered:
        gather_in_fp8(weight.parameter, recipe, dtype, rules, weight.transposed)
        keep_state_plain(weight.owner)
    for layer in layers:
        _train_in_fp8(layer, recipe, dtype, rules, linear_class)
    for stack, experts in stacks.items():
        experts.train(stack, recipe, dtype)
    adapt_callers(model)
    close_fast_paths(model, layers)


def _weights(
    names: Named, layers: Iterable[Any], stacks: dict[Module, Experts]
) -> Iterator[_Weight]:
    for layer in layers:
        name = f"{names[layer][0] or 'model'}.weight"
        yield _Weight(name, layer, layer.weight, layer_kinds.is_transposed_linear(layer))
    for stack, experts in stacks.items():
        for own_name in experts.weight_names(stack):
            name = f"{names[stack][0] or 'model'}.{own_name}"
            yield _Weight(name, stack, getattr(stack, own_name), experts.is_transposed(stack))


def _gathered(model: Module, weights: list[_Weight], fp8_all_gather: bool) -> list[_Weight]:
    """The weights to mark. One that is marked already stays so, and must learn the new recipe."""
    shared = layer_kinds.shared_parameters(model)
    gathered = [
        each
        for each in weights
        if isinstance(local_part(each.parameter), MasterWeight)
        or (fp8_all_gather and id(each.parameter) not in shared)
    ]
    sharded = {
        module
        for root in model.modules()
        if is_instance(root, "torch.FSDPModule")
        for module in root.modules()
    }
    for each in gathered:
        if each.owner in sharded:
            raise ValueError(
                "model must be converted before fully_shard for an FP8 all-gather; "
                f"{each.name} is sharded already."
            )
        if type(each.parameter) is Parameter and _is_held_elsewhere(each.parameter):
            raise ValueError(
                f"{each.name} must not be in use when it is marked for an FP8 all-gather, but a "
                "view, an autograd graph or a weak reference holds it. Convert the model earlier."
            )
    return gathered


def _is_held_elsewhere(parameter: Any) -> bool:
    """Marking swaps a parameter's contents, which PyTorch allows only its accumulator to share."""
    accumulators = [get_gradient_edge(parameter)] if parameter.requires_grad else []
    holders: int = parameter._use_count() - 1
    return holders > len(accumulators) or weakref.getweakrefcount(parameter) > 0


def _warn_of(left: list[str]) -> None:
    if not left:
        return
    warnings.warn(
        f"Left in high precision: {first_few(left)}. Their products are made by code that "
        "fp8kit cannot take over. Skip them to silence this.",
        stacklevel=4,
    )


class TrainingConv1D(Module):
    """The FP8 `forward` of GPT-2's Conv1D, whose weight stays [K, N]."""

    weight: Tensor
    bias: Tensor
    recipe: Recipe
    fp8_dtype: torch.dtype | None
    rules: TrainingRules

    def forward(self, x: Tensor) -> Tensor:
        return project(
            x,
            self.weight.mT,
            None,
            self.bias,
            recipe=self.recipe,
            dtype=self.fp8_dtype,
            rules=self.rules,
        )

    def __repr__(self) -> str:
        in_features, out_features = self.weight.shape
        return f"TrainingConv1D(nf={out_features}, nx={in_features}, recipe={self.recipe})"


def _train_in_fp8(
    layer: Any,
    recipe: Recipe,
    dtype: torch.dtype | None,
    rules: TrainingRules,
    linear_class: type[TrainingLinear],
) -> None:
    """By changing its class, so that all it holds stays put."""
    fp8_class: type = TrainingConv1D if layer_kinds.is_transposed_linear(layer) else linear_class
    change_class(layer, combined_class(fp8_class, float_class_of(layer), "Training"))
    layer.recipe, layer.fp8_dtype, layer.rules = recipe, dtype, rules

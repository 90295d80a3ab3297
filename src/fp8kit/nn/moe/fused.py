"""The fused forward pass, and what it keeps for the backward one.

That is the first product and the order of its rows. No copy of the tokens is kept, no activation,
no second product and no quantised weight.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fp8kit.activations import Activation, checked_activation
from fp8kit.nn.backward_pass import Setting
from fp8kit.nn.forward_pass import parts_to_keep
from fp8kit.nn.functional import unwrapped
from fp8kit.nn.inputs import needs_gradient, quantize_weight, working_dtype
from fp8kit.nn.moe.arguments import Checked, Projection, check_routing, checked_projections
from fp8kit.nn.moe.backward_pass import AttachExpertGradients, ExpertSettings, KeptForExperts
from fp8kit.ops.moe.experts import ExpertProduct, mix_experts
from fp8kit.ops.moe.routing import routing_of
from fp8kit.ops.quantize.both_ways import both_ways_block
from fp8kit.recipes import OWN_RULES
from fp8kit.runtime import replayed
from fp8kit.tensor import QTensor


def fused_passes(
    x: Tensor,
    gate_up: Projection,
    down: Projection,
    ids: Tensor,
    weights: Tensor | None,
    activation: Activation | str,
    expert_map: Tensor | None,
) -> Tensor | None:
    """None if these recipes need separate steps."""
    trained = needs_gradient(gate_up.weight), needs_gradient(down.weight)
    (first_leaf, first), (second_leaf, second) = _unwrapped(gate_up), _unwrapped(down)
    result, settings, kept = _forward(
        x, ids, weights, expert_map, activation, *trained, *first, *second
    )
    if settings is None:
        return result
    leaves = x, weights, first_leaf, gate_up.bias, second_leaf, down.bias
    attached: Tensor = AttachExpertGradients.apply(*leaves, result, settings, *kept)
    return attached


def _unwrapped(projection: Projection) -> tuple[Tensor | None, tuple[Any, ...]]:
    """What gets the weight's gradient, and the projection's fields as kernels can read them."""
    weight, bias, recipe, dtype, input_scale, _ = projection
    leaf, operand, recipe = unwrapped(weight, recipe, dtype)
    return leaf if isinstance(leaf, Tensor) else None, (operand, bias, recipe, dtype, input_scale)


@replayed
def _forward(
    x: Tensor,
    ids: Tensor,
    weights: Tensor | None,
    expert_map: Tensor | None,
    activation: Activation | str,
    trains_gate_up: bool,
    trains_down: bool,
    *fields: Any,  # of the two projections; a replay finds flat arguments sooner
) -> tuple[Tensor | None, ExpertSettings | None, tuple[Tensor | None, ...]]:
    check_routing(x, ids, weights, expert_map)
    activation, given = (
        checked_activation(activation),
        (Projection(*fields[:5]), Projection(*fields[5:])),
    )
    first, second = checked_projections(x, *given, activation.parts)
    others = x, weights, first.bias, second.bias
    keeps = trains_gate_up or trains_down or any([needs_gradient(each) for each in others])  # noqa: C419
    if not (ids.shape[1] and _can_fuse(first, keeps) and _can_fuse(second, keeps)):
        return None, None, ()

    routing = routing_of(ids, expert_map, first.weight.shape[0])
    gate_up, down = _product(first), _product(second)
    mixed = mix_experts(x, gate_up, down, routing, weights, activation, working_dtype(x), keeps)
    if not keeps:
        return mixed.result, None, ()
    up_parts, up_setting = _to_keep(first, gate_up.weight)
    down_parts, down_setting = _to_keep(second, down.weight)
    kept = KeptForExperts(
        x if trains_gate_up else None,
        weights,
        second.bias if needs_gradient(weights) else None,
        up_parts[0] if needs_gradient(x) else None,
        up_parts[1],
        *down_parts,
        routing.expert_ids,
        routing.expert_map,
        mixed.product,
        mixed.offsets,
        mixed.slots,
        mixed.rows,
    )
    tensors = tuple([None if each is None else each.detach() for each in kept])
    return mixed.result, ExpertSettings(up_setting, down_setting, activation), tensors


def _can_fuse(projection: Checked, has_gradients: bool) -> bool:
    recipe, block = projection.recipe, projection.recipe.input_block
    if not all([size > 0 for size in projection.weight.shape]):  # noqa: C419 (for Dynamo)
        return False
    if has_gradients:  # where an input saturates, the weight's gradient must see that too
        saturates = projection.input_scale is not None or recipe.amax_limit is not None
        return block is not None and both_ways_block(block) is not None and not saturates
    is_within_rows = block[0] == 1 if isinstance(block, tuple) else block != "column"
    return is_within_rows or projection.input_scale is not None


def _product(projection: Checked) -> ExpertProduct:
    (weight, bias, recipe, dtype, scale), scaling = projection, None
    if isinstance(weight, Tensor):
        weight = quantize_weight(weight, OWN_RULES.weight(recipe, dtype))
    if recipe.input_block is not None:
        scaling = OWN_RULES.input(recipe, dtype)
        if scale is not None or scaling.block == "outer":
            scaling = scaling._replace(block="row", scale_dtype=torch.float32)
    return ExpertProduct(weight, bias, scaling, scale)


def _to_keep(projection: Checked, codes: QTensor) -> tuple[tuple[Tensor, Tensor], Setting]:
    """A trained weight is read once more, and encoded with the scales that it had here."""
    weight, _, recipe, dtype, _ = projection
    data, scale, layout = (
        parts_to_keep(weight) if isinstance(weight, QTensor) else (weight, codes.scale, None)
    )
    return (data, scale), Setting(recipe, OWN_RULES, dtype, True, None, layout)

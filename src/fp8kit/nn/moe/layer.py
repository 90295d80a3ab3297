"""The public call, and its choice between the fused passes and separate steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fp8kit.activations import Activation, checked_activation
from fp8kit.backends.experts import Routing
from fp8kit.backends.reference.moe import is_routed
from fp8kit.checks import OUTPUT_DTYPES, check_tensor
from fp8kit.nn.inputs import needs_gradient
from fp8kit.nn.moe.arguments import Projection, check_routing, checked_projections
from fp8kit.nn.moe.fused import fused_passes
from fp8kit.nn.moe.steps import separate_steps
from fp8kit.recipes import Recipe
from fp8kit.tensor import QTensor

AnyActivation = Activation | str | Callable[[Tensor], Tensor]


def fused_moe(
    x: Tensor,
    gate_up: Tensor | QTensor,
    down: Tensor | QTensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: AnyActivation = "silu",
    recipe: Recipe | str | Sequence[Recipe | str | None] | None = None,
    expert_map: Tensor | None = None,
    dtype: torch.dtype | None = None,
    gate_up_input_scale: Tensor | float | None = None,
    down_input_scale: Tensor | float | None = None,
    weigh_input: bool = False,
) -> Tensor:
    """For each token, the sum of `weight * down(activation(gate_up(token)))` over its experts.

    `x` is [T, H], `gate_up` [E, 2I, H] and `down` [E, H, I], with biases of [E, 2I] and [E, H].
    Tensors are trained and QTensors frozen, as in `linear`. `recipe` may be a pair, one for each.
    `dtype` is the format of both inputs: by default a frozen weight's own, or the device's E4M3. An
    input scale is static, and has one element or one for each expert. DTensors raise: pass each
    rank's local tensors.

    `expert_ids` and `expert_weights` are [T, k], with at most 2^30 ids, and a token may name an
    expert twice. `expert_map` turns the router's ids into this rank's. Ids are never read on the
    host, so one outside the map or the experts, such as -1, counts as none, and its weight is not
    used. With `weigh_input` the weights multiply the token.

    `activation` is the name of a gated function, "gpt_oss", an `Activation`, or any function that
    treats each row of the first product alone. Slots with no expert give such a function zeros, at
    which its gradient must be finite.

    On every backend, both products and the activation are computed in float32 and rounded to the
    type of `x`, or to autocast's, which the result has too. A token's results are weighed and
    summed in float32, in a fixed order. A token is quantised once for all its experts, but for each
    of them under "tensorwise", with a `gate_up_input_scale` for each expert, with `weigh_input`,
    and in separate steps.

    Between the passes the layer keeps its arguments, the weights' scales, the first product and the
    order of its rows. The backward pass computes the activation and encodes each weight again. The
    gradient of `expert_weights` comes from an FP8 product, and is as close to float64 as the
    others.

    These run the same routing and products as separate steps, which is slower and keeps more:

    - an activation that is a function and, in a model, LoRA on the experts' weights or a norm after
      each expert;
    - an input block of several rows, which then lies over the rows as they are sorted by expert;
    - with gradients, "weight_only", a static input scale, an `amax_limit`, or an input block other
      than a row, the tensor or (1, 128), as in "mxfp8".
    """
    check_tensor("expert_weights", expert_weights, OUTPUT_DTYPES)
    recipes = recipe if isinstance(recipe, (tuple, list)) else (recipe, recipe)
    if len(recipes) != 2:
        raise ValueError(f"recipe must be one, or a pair for gate_up and down; got {recipe!r}.")
    first = Projection(gate_up, gate_up_bias, recipes[0], dtype, gate_up_input_scale)
    second = Projection(down, down_bias, recipes[1], dtype, down_input_scale)
    return run_experts(
        x, first, second, expert_ids, expert_weights, activation, expert_map, weigh_input
    )


def run_experts(
    x: Tensor,
    gate_up: Projection,
    down: Projection,
    ids: Tensor,
    weights: Tensor | None,
    activation: AnyActivation,
    expert_map: Tensor | None = None,
    weigh_input: bool = False,
) -> Tensor:
    """`fused_moe`, for projections that a model may amend. Without `weights` each is 1."""
    if weigh_input and weights is not None:
        return _with_weighed_input(x, gate_up, down, ids, weights, activation, expert_map)
    if not callable(activation) and gate_up.amend is None and down.amend is None:
        result = fused_passes(x, gate_up, down, ids, weights, activation, expert_map)
        if result is not None:
            return result
    return separate_steps(x, gate_up, down, ids, weights, activation, expert_map)


def _with_weighed_input(
    x: Tensor,
    gate_up: Projection,
    down: Projection,
    ids: Tensor,
    weights: Tensor,
    activation: AnyActivation,
    expert_map: Tensor | None,
) -> Tensor:
    """Each slot becomes a token with one expert."""
    check_routing(x, ids, weights, expert_map)
    if needs_gradient(x) or needs_gradient(weights):  # a slot with no expert must spoil neither
        parts = None if callable(activation) else checked_activation(activation).parts
        experts = checked_projections(x, gate_up, down, parts)[0].weight.shape[0]
        weights = weights.where(is_routed(Routing(ids, expert_map, experts)).view(ids.shape), 0)
    if ids.shape[1] == 1:
        return run_experts(
            (x * weights).to(x.dtype), gate_up, down, ids, None, activation, expert_map
        )
    slots = (x[:, None] * weights[..., None]).to(x.dtype).flatten(0, 1)
    rows = run_experts(slots, gate_up, down, ids.flatten()[:, None], None, activation, expert_map)
    return rows.view(*ids.shape, x.shape[1]).sum(1).to(x.dtype)

"""AITER's layer of experts, for FP8 weights. This module's name is that of AITER's own."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from fp8kit.activations import ACTIVATIONS, Activation
from fp8kit.backends.reference.moe import activated
from fp8kit.checks import (
    OUTPUT_DTYPES,
    check_dtype,
    check_shape,
    check_tensor_on,
    checked_number,
)
from fp8kit.compat.aiter.enums import ActivationType, QuantType, checked_member
from fp8kit.compat.aiter.expert_operands import BLOCKS, expert_tokens, expert_weights, static_scale
from fp8kit.compat.aiter.routing import check_routing, expert_map, without_spare_rows
from fp8kit.compat.aiter.shuffle import GATE_TILE, interleaved
from fp8kit.compat.arguments import FP8_OR_WIDER, check_matrix
from fp8kit.nn.moe import layer

_ACTIVATIONS = {
    ActivationType.Silu: ACTIVATIONS["silu"],
    ActivationType.Gelu: ACTIVATIONS["gelu"],
    ActivationType.Swiglu: ACTIVATIONS["gpt_oss"]._replace(interleaved=False),
}


def fused_moe(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weight: Tensor,
    topk_ids: Tensor,
    expert_mask: Tensor | None = None,
    activation: ActivationType = ActivationType.Silu,
    quant_type: QuantType = QuantType.No,
    doweight_stage1: bool = False,
    w1_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    a1_scale: Tensor | None = None,
    a2_scale: Tensor | None = None,
    block_size_M: int | None = None,
    num_local_tokens: Tensor | None = None,
    moe_sorting_dispatch_policy: int = 0,
    dtype: torch.dtype | None = None,
    hidden_pad: int = 0,
    intermediate_pad: int = 0,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    splitk: int = 0,
    swiglu_limit: float | None = None,
    beta: float | None = None,
    linear_beta: float | None = None,
    gate_mode: str | None = "separated",
    shared_w1: Tensor | None = None,
    shared_w2: Tensor | None = None,
    shared_w1_scale: Tensor | None = None,
    shared_w2_scale: Tensor | None = None,
    shared_expert_id: int = -1,
    stage2_scatter: object = None,
) -> Tensor:
    """`fp8kit.fused_moe` for FP8 `w1` [E, 2I, H] or [E, I, H] and `w2` [E, H, I].

    Both must be marked `is_shuffled`, True or False, since AITER takes any FP8 weight for shuffled.
    Set it again on a Parameter or a copy. The default `quant_type` raises.

    | quant_type  | scale of a weight [E, N, K]         | a1_scale, for FP8 tokens |
    |-------------|-------------------------------------|--------------------------|
    | per_Tensor  | [E]                                 | one element              |
    | per_Token   | [E, N, 1]                           | [M, 1]                   |
    | per_1x128   | [E, N/128, K/128]                   | [M, H/128]               |
    | per_128x128 | the same                            | the same                 |
    | per_1x32    | E8M0 [E * N, K/32], `shuffle_scale` | [M, H/32]                |

    A float32 scale may be flat after E. E8M0 ones are put back in order on each call. With blocks
    and a gate, 2I is a multiple of 128. Only `per_Tensor` takes a static `a1_scale` or `a2_scale`.

    - `activation` is `Silu`, `Gelu` by erf, or `Swiglu`: gpt-oss's, with a limit of 7 by default.
    - `swiglu_limit` clamps the gate from above and up on both sides, and 0 is None. It and the
      biases always apply, as in AITER's PyTorch reference, although its FP8 kernels drop them.
    - `expert_mask` has 1 for each of this rank's experts, which lie in the order of their ids.
    - `doweight_stage1` weighs the first product, before `bias1`, and not the second.
    - Rows from `num_local_tokens` on give zeros. `per_Tensor` then needs `a1_scale`.
    - `dtype` is the result's type, which may be float32. FP8 tokens need it.
    - `gate_mode="interleave"` is for `per_1x32` and a `w1` shuffled with `is_guinterleave` and
      `gate_up`. Its activation is a separate step.
    - `block_size_M`, `moe_sorting_dispatch_policy` and `splitk` are ignored: the plan picks those.
      So are `hidden_pad` and `intermediate_pad`: as in AITER's FP8 kernels, padding is multiplied.
    - `beta`, `linear_beta` and `stage2_scatter` raise. So do the `shared` arguments, which AITER
      takes only beside FP4 weights.

    Values round in other places than in AITER. `per_Tensor` without `a2_scale` gives each row of
    activations its own scale. Scales for rows and blocks put amax at 224 in E4M3FNUZ, not 240. The
    first product is rounded to the tokens' type before the activation, and `doweight_stage1` weighs
    a token before it is quantised. Tokens in FP8 are decoded and multiplied as wider floats,
    without FP8 units, so that they are not rounded twice. `per_Tensor` takes that path only with
    `doweight_stage1`, and then for any tokens.
    """
    for name, value, default in (
        ("beta", beta, None),
        ("linear_beta", linear_beta, None),
        ("shared_w1", shared_w1, None),
        ("shared_w2", shared_w2, None),
        ("shared_w1_scale", shared_w1_scale, None),
        ("shared_w2_scale", shared_w2_scale, None),
        ("shared_expert_id", shared_expert_id, -1),
        ("stage2_scatter", stage2_scatter, None),
    ):
        if value is not None if default is None else value != default:
            raise ValueError(f"{name} must be {default!r}: no other value is supported with FP8.")
    if gate_mode not in ("separated", "interleave"):
        raise ValueError(f"gate_mode must be 'separated' or 'interleave'; got {gate_mode!r}.")
    is_interleaved = gate_mode == "interleave"
    x, quant_type = hidden_states, checked_member("quant_type", quant_type, list(BLOCKS))
    check_matrix("hidden_states", x, FP8_OR_WIDER)
    dtype = x.dtype if dtype is None else dtype
    check_dtype("dtype", dtype, OUTPUT_DTYPES)
    gate_up, down = expert_weights(w1, w2, (w1_scale, w2_scale), quant_type, x, is_interleaved)
    for name, bias, weight in (("bias1", bias1, w1), ("bias2", bias2, w2)):
        if bias is not None:
            check_tensor_on(name, bias, OUTPUT_DTYPES, "hidden_states", x.device)
            check_shape(name, bias, weight.shape[:2], "a row for each expert")
    check_routing(x, topk_weight, topk_ids)
    if num_local_tokens is not None:
        if quant_type == QuantType.per_Tensor and a1_scale is None:
            raise ValueError(
                "num_local_tokens must be None with QuantType.per_Tensor and no a1_scale, because "
                "the rows past it would set the scale."
            )
        topk_ids = without_spare_rows(topk_ids, num_local_tokens)

    function: layer.AnyActivation
    function = checked = _activation(activation, w1.shape[1] != w2.shape[2], swiglu_limit)
    if is_interleaved:
        function = partial(_of_interleaved, checked)
        bias1 = None if bias1 is None else interleaved("bias1", bias1[..., None])[..., 0]

    with torch.no_grad():
        x, a1_scale, quantizes = expert_tokens(
            x, a1_scale, quant_type, w1.dtype, dtype, doweight_stage1
        )
        recipe = "blockwise" if isinstance(down.block, tuple) else "rowwise"
        recipe = "mxfp8" if quant_type == QuantType.per_1x32 else recipe
        result = layer.fused_moe(
            x,
            gate_up,
            down,
            topk_ids,
            topk_weight,
            gate_up_bias=bias1,
            down_bias=bias2,
            activation=function,
            recipe=(recipe if quantizes else "weight_only", recipe),
            expert_map=None if expert_mask is None else expert_map(expert_mask, x.device),
            gate_up_input_scale=a1_scale,
            down_input_scale=static_scale("a2_scale", a2_scale, quant_type, x.device),
            weigh_input=bool(doweight_stage1),
        )
    return result.to(dtype)


def _of_interleaved(activation: Activation, product: Tensor) -> Tensor:
    """Sorting the columns of the product costs less than sorting the rows of the weights."""
    halves = product.unflatten(1, (-1, 2, GATE_TILE)).transpose(1, 2).flatten(1)
    return activated(halves, activation)


def _activation(kind: ActivationType, gated: bool, limit: float | None) -> Activation:
    kind = checked_member("activation", kind, list(_ACTIVATIONS))
    limit = 0.0 if limit is None else checked_number("swiglu_limit", limit)  # vLLM's none is 0
    if not limit >= 0:
        raise ValueError(f"swiglu_limit must be positive, or None or 0 for none; got {limit}.")
    activation = _ACTIVATIONS[kind]
    if gated:
        return activation._replace(limit=limit or activation.limit)
    if limit or kind == ActivationType.Swiglu:
        raise ValueError(
            "activation must be Silu or Gelu, and swiglu_limit None, when w1 has no gate; "
            f"got {kind.name} and {limit or None}."
        )
    return activation._replace(gated=False)

"""The fused backward pass of a layer of experts.

The result's gradient meets `down` before the router's weights, which are applied to the narrower
activation instead. Quantisers gather the tokens, and the result's gradient, as they read them.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8kit.activations import Activation
from fp8kit.backends.arguments import Groups
from fp8kit.backends.experts import Maxima, Routing
from fp8kit.blocks import Block
from fp8kit.nn.attaching import on_forward_backend, remember_backend
from fp8kit.nn.backward_pass import Setting, transposed_weight
from fp8kit.ops.gemm.grouped import m_grouped_gemm
from fp8kit.ops.gemm.groups import sum_groups
from fp8kit.ops.moe.activation import activation_gradients
from fp8kit.ops.moe.routing import combine, combine_gradients, sorted_routing
from fp8kit.ops.quantize.both_ways import Columns, multiply_columns, quantize_both_ways
from fp8kit.runtime import replayed
from fp8kit.tensor import QTensor


class KeptForExperts(NamedTuple):
    """A weight is codes or floats, beside its scales. What no gradient needs is None."""

    x: Any
    weights: Any
    down_bias: Any
    gate_up: Any
    gate_up_scale: Any
    down: Any
    down_scale: Any
    expert_ids: Any
    expert_map: Any
    product: Any
    offsets: Any
    slots: Any
    rows: Any


class ExpertSettings(NamedTuple):
    gate_up: Setting
    down: Setting
    activation: Activation


class _Leaves(NamedTuple):
    """What can get a gradient."""

    x: Any
    weights: Any
    gate_up: Any
    gate_up_bias: Any
    down: Any
    down_bias: Any


class AttachExpertGradients(torch.autograd.Function):
    """Its arguments are the `_Leaves`, the result, the settings and what is kept."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        count = len(_Leaves._fields)
        result, ctx.settings, *kept = arguments[count:]
        ctx.save_for_backward(*kept)
        ctx.dtypes = [None if each is None else each.dtype for each in arguments[:count]]
        return remember_backend(ctx, result)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients = on_forward_backend(_wanted_gradients, ctx, grad)
        return *gradients, *[None] * (2 + len(KeptForExperts._fields))


def _wanted_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    pairs = zip(ctx.dtypes, ctx.needs_input_grad, strict=False)
    dtypes = [dtype if is_needed else None for dtype, is_needed in pairs]
    return _gradients(grad, ctx.settings, *dtypes, *ctx.saved_tensors)


@replayed
def _gradients(grad: Tensor, settings: ExpertSettings, *rest: Any) -> tuple[Tensor | None, ...]:
    """`rest` is the type of each leaf's gradient, or None for no gradient, and what is kept."""
    count = len(_Leaves._fields)
    dtypes, kept = _Leaves(*rest[:count]), KeptForExperts(*rest[count:])
    routing = sorted_routing(kept.expert_ids, kept.expert_map, kept.offsets, kept.slots, kept.rows)
    dtype = kept.product.dtype
    of_down_bias, bias_dots = _through_down_bias(grad, kept, routing, dtypes.down_bias is not None)

    down = _Side(settings.down, routing, dtypes.down)
    gate_up = _Side(settings.gate_up, routing, dtypes.gate_up)
    # Without the router's weights it is larger than the true one, and float16 might not hold it.
    wide = torch.bfloat16 if dtype == torch.float16 else dtype
    inner, columns = down.input_gradient(
        grad, True, *down.transposed(kept.down, kept.down_scale), wide
    )
    assert inner is not None

    weight, factors = gate_up.transposed(kept.gate_up, kept.gate_up_scale)
    wanted = dtypes.down is not None, dtypes.weights is not None
    measured = factors if down.needs_column_maxima and gate_up.needs_column_maxima else None
    arguments = settings.activation, kept.weights, bias_dots, routing, wanted, False, measured
    found = activation_gradients(kept.product, inner, *arguments)
    (of_product, weighed, of_weights), maxima = found[:3], found.maxima
    del inner, found
    of_down = down.weight_gradient(columns, weighed, False, maxima[1])
    del columns, weighed

    rows, columns = gate_up.input_gradient(of_product, False, weight, factors, dtype, maxima[0])
    del weight
    of_x = None if rows is None or dtypes.x is None else combine(rows, None, routing, dtypes.x)
    of_bias = None if dtypes.gate_up_bias is None else sum_groups(of_product, kept.offsets)
    del rows, of_product
    of_gate_up = gate_up.weight_gradient(columns, kept.x, True)
    return of_x, of_weights, of_gate_up, of_bias, of_down, of_down_bias


def _through_down_bias(
    grad: Tensor, kept: KeptForExperts, routing: Routing, is_trained: bool
) -> tuple[Tensor | None, Tensor | None]:
    """Its own gradient, and its part in that of the router's weights."""
    if not is_trained and kept.down_bias is None:
        return None, None
    rows_dtype = kept.product.dtype if is_trained else None
    rows, dots = combine_gradients(grad, kept.down_bias, kept.weights, routing, rows_dtype, True)
    return None if rows is None else sum_groups(rows, kept.offsets), dots


class _Side(NamedTuple):
    """One projection. An operand that `gathers` has a row for each token."""

    setting: Setting
    routing: Routing
    weight_dtype: torch.dtype | None  # of its gradient, if it gets one

    @property
    def block(self) -> Block:
        assert self.setting.columns_block is not None
        return self.setting.columns_block

    @property
    def needs_column_maxima(self) -> bool:
        return self.block == "row" and self.weight_dtype is not None

    def transposed(
        self, weight: Tensor | None, scale: Tensor
    ) -> tuple[QTensor | None, Tensor | None]:
        return (None, None) if weight is None else transposed_weight(weight, scale, self.setting)

    def input_gradient(
        self,
        grad: Tensor,
        gathers: bool,
        transposed: QTensor | None,
        factors: Tensor | None,
        dtype: torch.dtype,
        maxima: Maxima | None = None,
    ) -> tuple[Tensor | None, Columns | None]:
        """If the weight was kept; and from the same read of `grad`, its columns."""
        recipe, rules, codes_dtype, *_ = self.setting
        rows, columns = quantize_both_ways(
            grad,
            self.routing.offsets,
            rules.gradient(recipe, codes_dtype)._replace(block=self.block),
            rows=transposed is not None,
            columns=self.weight_dtype is not None,
            factors=factors,
            routing=self.routing if gathers else None,
            maxima=maxima,
        )
        if rows is None or transposed is None:
            return None, columns
        return m_grouped_gemm(rows, transposed, self.routing.offsets, None, dtype), columns

    def weight_gradient(
        self, grad: Columns | None, x: Tensor | None, gathers: bool, maxima: Maxima | None = None
    ) -> Tensor | None:
        if grad is None or x is None or self.weight_dtype is None:
            return None
        (recipe, rules, codes_dtype, *_), routing = self.setting, self.routing
        block, groups = self.block, Groups(routing.offsets, routing.slot_count)
        scaling = rules.input(recipe, codes_dtype)._replace(block=block)
        _, columns = quantize_both_ways(
            x,
            groups.offsets,
            scaling,
            rows=False,
            routing=routing if gathers else None,
            maxima=maxima,
        )
        assert columns is not None
        return multiply_columns(grad, columns, groups, block, self.weight_dtype)

"""The steps that fp8kit adds to Inductor. They touch only fp8kit's own calls."""

from __future__ import annotations

import functools

from fp8kit.ops.inductor.activated_inputs import fuse_activation
from fp8kit.ops.inductor.fx_nodes import BOTH_WAYS, DENSE_GEMM, QUANTIZER
from fp8kit.ops.inductor.gated_inputs import fuse_gated_activation, fuse_gated_gradients
from fp8kit.ops.inductor.shared_inputs import join_products, reuse_earlier_call


@functools.cache
def teach_inductor() -> None:
    from torch._inductor.fx_passes.post_grad import pass_patterns
    from torch._inductor.pattern_matcher import CallFunctionVarArgs, register_graph_pattern

    steps = (
        (0, QUANTIZER, reuse_earlier_call),
        (1, DENSE_GEMM, join_products),
        (2, QUANTIZER, fuse_activation),
        (1, BOTH_WAYS, fuse_gated_gradients),
        (2, BOTH_WAYS, fuse_gated_activation),
    )
    for turn, op, step in steps:
        register_graph_pattern(CallFunctionVarArgs(op), pass_dict=pass_patterns[turn])(step)

"""The steps that fp8kit adds to Inductor. They touch only fp8kit's own calls."""

from __future__ import annotations

import functools

from fp8kit.ops.inductor.activated_inputs import fuse_activation
from fp8kit.ops.inductor.fx_nodes import DENSE_GEMM, QUANTIZER
from fp8kit.ops.inductor.shared_inputs import join_products, reuse_earlier_call


@functools.cache
def teach_inductor() -> None:
    from torch._inductor.fx_passes.post_grad import pass_patterns
    from torch._inductor.pattern_matcher import CallFunctionVarArgs, register_graph_pattern

    steps = (
        (QUANTIZER, reuse_earlier_call),
        (DENSE_GEMM, join_products),
        (QUANTIZER, fuse_activation),
    )
    for patterns, (op, step) in zip(pass_patterns, steps, strict=False):
        register_graph_pattern(CallFunctionVarArgs(op), pass_dict=patterns)(step)

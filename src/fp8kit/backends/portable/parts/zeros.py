"""Zeros for kernels that raise maxima. PyTorch's take the host three times as long, and the kernel
after them cannot start early."""

import triton
import triton.language as tl
from torch import Tensor

from fp8kit.backends.portable.parts.dependent_launch import launch_options, wait_for_inputs
from fp8kit.backends.portable.parts.operands import offset
from fp8kit.blocks import ceil_div
from fp8kit.devices import architecture_of
from fp8kit.runtime import launcher

_TILE = tl.constexpr(1024)


@triton.jit(do_not_specialize=["count"])
def _fill_zeros(out_ptr, count, DEPENDENT: tl.constexpr):
    index = offset(tl.program_id(0), _TILE) + tl.arange(0, _TILE)
    wait_for_inputs(DEPENDENT)
    tl.store(out_ptr + index, 0.0, index < count)


def zeroed(out: Tensor) -> Tensor:
    """`out` is contiguous."""
    count, dependent = out.numel(), architecture_of(out.device).dependent_launch
    if count:
        options = launch_options(dependent)
        launcher(_fill_zeros, ceil_div(count, _TILE.value))(
            out, count, dependent, enable_fp_fusion=False, **options
        )
    return out

"""Asking L2 for weights before the kernel that is still running has ended."""

import triton
import triton.language as tl


@triton.jit
def prefetch_to_l2(pointers, size):
    """`size` bytes from each pointer; both are multiples of 16."""
    tl.inline_asm_elementwise(
        "cp.async.bulk.prefetch.L2.global [$1], $2; // $0 is unused",
        "=r,l,r",
        [pointers, size],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )

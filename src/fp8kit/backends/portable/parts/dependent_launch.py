"""Programmatic dependent launch: a kernel starts while the one before it ends.

Until `wait_for_inputs` returns, a kernel must neither read nor write global memory.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

_LINE_BITS, _LINES = tl.constexpr(1024), tl.constexpr(128)


def launch_options(enabled: bool) -> dict[str, bool]:
    """Only Triton's NVIDIA backend knows the option."""
    return {"launch_pdl": True} if enabled else {}


@triton.jit
def wait_for_inputs(ENABLED: tl.constexpr):
    """Wait for the kernel before, then let the one after start its own preparations."""
    if ENABLED:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def wait_after(index, ENABLED: tl.constexpr):
    """As `wait_for_inputs`. Left alone, ptxas would wait first and then work out `index`."""
    if ENABLED:  # noqa: SIM102 (this test is made at compile time)
        if index != 0:
            gdc_wait()
    wait_for_inputs(ENABLED)


@triton.jit
def wait_without_successor(ENABLED: tl.constexpr):
    """The kernel after starts only as this one ends, when its programs are dealt out evenly."""
    if ENABLED:
        gdc_wait()


@triton.jit
def start_successor(ENABLED: tl.constexpr):
    """After `wait_without_successor`. It starts once every program has said this, or has ended."""
    if ENABLED:
        gdc_launch_dependents()


@triton.jit
def prefetch(ptr, row_length, rows):
    """Each program asks L2 for 16 KiB of a dense matrix. It gives no value, so need not wait."""
    LINE: tl.constexpr = _LINE_BITS // ptr.dtype.element_ty.primitive_bitwidth
    count, first = tl.cast(rows, tl.int64) * row_length, tl.program_id(0).to(tl.int64) * _LINES
    if first * LINE < count:
        prefetch_lines(ptr + tl.minimum((first + tl.arange(0, _LINES)) * LINE, count - 1))


@triton.jit
def prefetch_lines(pointers):
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; // $0 is unused", "=r,l", [pointers], tl.int32, False, 1
    )

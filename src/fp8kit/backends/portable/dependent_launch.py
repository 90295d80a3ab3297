"""Programmatic dependent launch: a kernel starts while the one before it ends.

Until `wait_for_inputs` returns, a kernel must neither read nor write global memory.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


def launch_options(enabled: bool) -> dict[str, bool]:
    """Only Triton's NVIDIA backend knows the option."""
    return {"launch_pdl": True} if enabled else {}


@triton.jit
def wait_for_inputs(ENABLED: tl.constexpr):
    """Wait for the kernel before, then let the one after start its own preparations."""
    if ENABLED:
        gdc_wait()
        gdc_launch_dependents()

"""Products on hipBLASLt or cuBLASLt, through `torch._scaled_mm`."""

from __future__ import annotations

import torch
from torch import Tensor

from fp8kit.backends.arguments import Operand
from fp8kit.plans.plan import Plan

# These tell of the device's state, and nothing of what the library can do.
_DEVICE_ERRORS = (torch.OutOfMemoryError, torch.AcceleratorError)
_DEVICE_STATUSES = ("ALLOC_FAILED", "NOT_INITIALIZED", "EXECUTION_FAILED", "out of memory")


class Refusal(RuntimeError):
    """The library has no kernel for a product, and has launched nothing."""


def gemm(
    a: Operand, b: Operand, bias: Tensor | None, out: Tensor, plan: Plan, fast_accum: bool
) -> None:
    """`fast_accum` changes nothing: it would pick a kernel that the trial has not run."""
    assert a.scale is not None
    assert b.scale is not None
    (m, n), a_scale, b_scale = out.shape, a.scale, b.scale.T
    if a.block_rows or b.block_rows:  # the library takes row scales for both, or for neither
        a_scale, b_scale = a_scale.expand(m, 1), b_scale.expand(1, n)
    result = out if _is_dense(out) else torch.empty_like(out, memory_format=torch.contiguous_format)
    operands = a.data, b.data.T, _dense(a_scale), _dense(b_scale)
    bias = None if bias is None else _dense(bias)
    try:
        torch._scaled_mm(
            *operands, bias=bias, out_dtype=out.dtype, use_fast_accum=False, out=result
        )
    except (RuntimeError, ValueError) as error:
        message = str(error).strip()
        if isinstance(error, _DEVICE_ERRORS) or any(each in message for each in _DEVICE_STATUSES):
            raise
        raise Refusal(message.partition("\n")[0]) from error
    if result is not out:
        out.copy_(result)


def _is_dense(tensor: Tensor) -> bool:
    """The libraries ignore these tensors' strides, and read them 16 bytes at a time."""
    return tensor.is_contiguous() and tensor.data_ptr() % 16 == 0


def _dense(tensor: Tensor) -> Tensor:
    if not _is_dense(tensor):
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    # PyTorch also looks at the stride of an axis of length 1.
    return tensor.view(-1).view(tensor.shape)

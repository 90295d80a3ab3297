"""GEMMs on hipBLASLt or cuBLASLt, and the trial that the library must pass before it gets any.

hipBLASLt has silently read row scales as something else. So each kind of call gets square operands
with unequal scales, where a misreading fits every shape, and then a long positive sum.

Each runs twice, and must give the same bits. The trial has one small shape, so it cannot vouch for
the kernels that the library picks at others. A shape that the library refuses later goes to
`portable`, in that call and for the rest of the process. A lack of memory or a fault of the device
is no refusal, and raises.

Block scales stay on fp8kit's kernels, because PyTorch's block product has given wrong results
without an error.
"""

from __future__ import annotations

from contextvars import Context
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from fp8kit.backends.arguments import Operand, problem_of
from fp8kit.devices import device_of, fp8_dtype
from fp8kit.plans.plan import Plan, Problem
from fp8kit.plans.vendor import VENDOR_CALLS, VendorCall, VendorTrial
from fp8kit.runtime import Replan, forget_replays, step

# These tell of the device's state, and nothing of what the library can do.
_DEVICE_ERRORS = (torch.OutOfMemoryError, torch.AcceleratorError)
_DEVICE_STATUSES = ("ALLOC_FAILED", "NOT_INITIALIZED", "EXECUTION_FAILED", "out of memory")
_FIRST_HIPBLASLT_WITH_ROW_SCALES = (1, 0)
_SIDE = 64
_TOLERANCE = 1e-3

_trials: dict[torch.device, VendorTrial] = {}


class Refusal(Replan):
    """The library has no kernel for a GEMM, and has launched nothing."""


def gemm(
    a: Operand, b: Operand, bias: Tensor | None, out: Tensor, plan: Plan, fast_accum: bool
) -> None:
    """`fast_accum` changes nothing: it would pick a kernel that the trial has not run."""
    _multiply(a, b, bias, out, problem_of(a, b, bias, out.dtype))


def _multiply(
    a: Operand, b: Operand, bias: Tensor | None, out: Tensor, problem: Problem | None
) -> None:
    assert a.scale is not None
    assert b.scale is not None
    (m, n), a_scale, b_scale = out.shape, a.scale, b.scale.T
    if a.block_rows or b.block_rows:  # the library takes row scales for both, or for neither
        a_scale, b_scale = a_scale.expand(m, 1), b_scale.expand(1, n)
    result, bias = out if _is_dense(out) else out.new_empty(out.shape), _dense(bias)
    step(_scaled_mm, a.data, b.data.T, _dense(a_scale), _dense(b_scale), bias, result, problem)
    if result is not out:
        out.copy_(result)


def _scaled_mm(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    bias: Tensor | None,
    out: Tensor,
    problem: Problem | None,  # None in the trial
) -> None:
    try:
        torch._scaled_mm(a, b, a_scale, b_scale, bias, None, out.dtype, out=out)
    except (RuntimeError, ValueError) as error:
        message = str(error).strip()
        if isinstance(error, _DEVICE_ERRORS) or any(each in message for each in _DEVICE_STATUSES):
            raise
        message = message.partition("\n")[0]
        if problem is not None:  # a new trial, since plans are cached by theirs
            trial = _trials[out.device]
            _trials[out.device] = replace(trial, refusals={**trial.refusals, problem: message})
            forget_replays()
        raise Refusal(message) from error


def _is_dense(tensor: Tensor) -> bool:
    """The libraries ignore these tensors' strides, and read them 16 bytes at a time."""
    return tensor.is_contiguous() and tensor.data_ptr() % 16 == 0


def _dense(tensor: Tensor | None) -> Tensor | None:
    if tensor is None:
        return None
    if not _is_dense(tensor):
        tensor = tensor.new_empty(tensor.shape).copy_(tensor)
    # PyTorch also looks at the stride of an axis of length 1.
    return tensor.view(-1).view(tensor.shape)


class _Sample(NamedTuple):
    name: str
    codes: Tensor  # [2, side, K]: a, then b
    scales: Tensor  # [2, side, 1]
    bias: Tensor


def vendor_trial(device: torch.device) -> VendorTrial | None:
    """It runs once and waits for the device, so during graph capture there may be none yet."""
    device = device_of(device) or device  # with its index, as tensors name it
    if device not in _trials and not _is_capturing(device):
        with _disable_current_modes():  # such as fake tensors, under which nothing would run
            _trials[device] = Context().run(_run_trial, device)  # which no recording sees
    return _trials.get(device)


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _hipblaslt_version() -> tuple[int, int]:
    """(0, 0) if PyTorch does not say."""
    number = getattr(torch._C, "_cuda_getHipblasltVersion", lambda: 0)() or 0
    return number // 10000, number // 100 % 100


def _run_trial(device: torch.device) -> VendorTrial:
    library, too_old = "cuBLASLt", False
    if torch.version.hip:
        version = _hipblaslt_version()
        library = "hipBLASLt " + (
            "{}.{}".format(*version) if any(version) else "of unknown version"
        )
        too_old = version < _FIRST_HIPBLASLT_WITH_ROW_SCALES
    samples = _sample("unequal scales", 256, -1, device), _sample("a long sum", 8192, 0, device)
    faults: dict[VendorCall, str] = {}
    trial = VendorTrial(library, faults)
    for call in VENDOR_CALLS:
        if too_old and call.row_scales:
            faults[call] = "is not trusted: row scales need version 1.0 or later"
        elif fault := next(filter(None, (_fault(call, each) for each in samples)), None):
            faults[call] = fault
    return trial


def _sample(name: str, k: int, lowest: int, device: torch.device) -> _Sample:
    generator = torch.Generator().manual_seed(0)

    def uniform(low: float, high: float, *shape: int) -> Tensor:
        values = torch.empty(shape, dtype=torch.float32, device="cpu")
        return values.uniform_(low, high, generator=generator)

    codes = uniform(lowest, 1, 2, _SIDE, k).to(fp8_dtype(device))
    scales, bias = 2 ** uniform(-3, 1, 2, _SIDE, 1), uniform(-4, 4, _SIDE)
    return _Sample(name, codes.to(device), scales.to(device), bias.to(device))


def _fault(call: VendorCall, sample: _Sample) -> str | None:
    scales = sample.scales if call.row_scales else sample.scales[:, :1]
    bias = None if call.bias_dtype is None else sample.bias.to(call.bias_dtype)
    a, b = (
        Operand(sample.codes[side], scales[side], 1 if call.row_scales else None, None)
        for side in (0, 1)
    )
    outs = sample.bias.new_full((2, _SIDE, _SIDE), torch.nan, dtype=call.out_dtype)
    try:
        for out in outs:
            _multiply(a, b, bias, out, None)
    except Refusal as refusal:  # after any other error, the next call tries again
        return f"refuses: {refusal}"

    a_values, b_values = sample.codes.cpu().double() * scales.cpu().double()
    expected = a_values @ b_values.T + (0 if bias is None else bias.cpu().double())
    first, second = outs.cpu().double()
    relative_error = float((first - expected).norm() / expected.norm())
    if not relative_error <= _TOLERANCE + torch.finfo(call.out_dtype).eps / 2:
        return f"failed the check with {sample.name}: relative error {relative_error:.2g}"
    return None if torch.equal(first, second) else "failed the check: two runs gave other bits"

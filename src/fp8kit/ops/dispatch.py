"""From a tensor's device to the backend that serves it."""

from __future__ import annotations

import contextlib
import threading

import torch
from torch import Tensor

from fp8kit.backends import Backend, load_backend
from fp8kit.backends.vendor_trial import vendor_trial
from fp8kit.devices import architecture_of
from fp8kit.plans.gemm import PlanContext, may_use_vendor
from fp8kit.plans.selection import Preference, current_preference, select_backend
from fp8kit.plans.tuning_file import tuning_for

PLAIN_TYPES = (Tensor, torch.nn.Parameter, type(None))
_NO_SWITCH = contextlib.nullcontext()


class _Thread(threading.local):
    has_context = False  # a new thread has a current GPU, but the driver has no context for it


this_thread = _Thread()


def plan_context(device: torch.device) -> PlanContext:
    """What a product's plan depends on. The first call for a device may check its library."""
    architecture, preference = architecture_of(device), preference_for(device)
    tuning = tuning_for(architecture)
    trial = vendor_trial(device) if may_use_vendor(architecture, preference, tuning) else None
    return PlanContext(architecture, preference, trial, tuning)


def preference_for(device: torch.device) -> Preference:
    preference = current_preference()
    if device.type == "meta":
        preference = Preference("reference")
    elif device.type not in ("cpu", "cuda") and preference.backend != "reference":
        raise ValueError(
            f"tensors must be on the CPU or on a CUDA or ROCm GPU; got {device}. "
            "use_backend('reference') runs plain PyTorch on other devices."
        )
    return preference


def backend_for(device: torch.device) -> Backend:
    """The whole plan of an operator that has one kernel on each backend."""
    return load_backend(select_backend(architecture_of(device), preference_for(device)), device)


def on_device(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Triton launches on the current GPU, wherever the tensors are."""
    if device.type != "cuda":
        return _NO_SWITCH
    if device.index != torch.cuda.current_device():
        return torch.cuda.device(device)
    if not this_thread.has_context:
        torch.cuda.set_device(device)
        this_thread.has_context = True
    return _NO_SWITCH


def is_traced(*tensors: Tensor | None) -> bool:
    """Whether to go through the custom op, for which PyTorch puts each tensor's values in memory.

    It must be given every tensor that the kernels read or write.
    """
    if torch.compiler.is_compiling():
        return True
    return not all(map(_is_in_memory, tensors))


def _is_in_memory(tensor: Tensor | None) -> bool:
    """`z.conj().imag` is negated only on reading, and some gradients are zeros with no memory."""
    if tensor is None:
        return True
    return type(tensor) in PLAIN_TYPES and not (
        tensor.is_neg() or tensor._is_zerotensor() or torch._is_functional_tensor(tensor)
    )


def detached(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.requires_grad else tensor

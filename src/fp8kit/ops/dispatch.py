"""From a tensor's device to the backend that serves it."""

from __future__ import annotations

import contextlib

import torch
from torch import Tensor

from fp8kit.backends import Backend, load_backend
from fp8kit.devices import Architecture, architecture_of
from fp8kit.plans.selection import Preference, current_preference, select_backend

_NO_SWITCH = contextlib.nullcontext()


def situation(device: torch.device) -> tuple[Architecture, Preference]:
    """The device's architecture and the user's preference, which together pick a backend."""
    preference = current_preference()
    if device.type == "meta":
        preference = Preference("reference")
    elif device.type not in ("cpu", "cuda") and preference.backend != "reference":
        raise ValueError(
            f"tensors must be on the CPU or on a CUDA or ROCm GPU; got {device}. "
            "use_backend('reference') runs plain PyTorch on other devices."
        )
    return architecture_of(device), preference


def backend_for(device: torch.device) -> Backend:
    return load_backend(select_backend(*situation(device)), device)


def on_device(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Triton launches on the current GPU, wherever the tensors are."""
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        return torch.cuda.device(device)
    return _NO_SWITCH


def is_traced(*tensors: Tensor | None) -> bool:
    """Whether to go through the custom op: tracers and tensor subclasses have no memory to read."""
    if torch.compiler.is_compiling():
        return True
    return any(type(tensor) not in _PLAIN_TYPES for tensor in tensors)


def detached(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.requires_grad else tensor


_PLAIN_TYPES = (Tensor, torch.nn.Parameter, type(None))

"""Eager calls on a GPU that are like an earlier one in all but their addresses repeat its launches.

Checking, planning and Triton's own dispatch take the host ten times as long as the launches do.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fp8kit.formats import FORMATS
from fp8kit.ops.dispatch import PLAIN_TYPES, is_traced, on_device, plan_context, this_thread
from fp8kit.plans.selection import current_preference
from fp8kit.runtime.recording import record
from fp8kit.runtime.replay import Replay
from fp8kit.tensor import QTensor

_MOST_KINDS = 2048
_MOST_BYTES = 2**40  # of a tensor; the address of one without memory is its offset
_UNSEEN: Any = object()
_replays: dict[Hashable, Replay | None] = {}


def run_or_repeat(
    call: Callable[[], Tensor], operands: Sequence[Any], settings: tuple[Any, ...]
) -> Tensor:
    """`call()`, which depends only on these and on the modes of PyTorch.

    They need not have been checked, since a call that raises is not kept.
    """
    if torch.compiler.is_compiling() or forward_ad._current_level >= 0:
        return call()
    autocast = torch.is_autocast_enabled() and torch.get_autocast_dtype("cuda")
    parts: list[Any] = [settings, current_preference(), autocast]
    tensors: list[Any] = []
    for operand in operands:
        if operand is None:
            parts.append(None)
        elif isinstance(operand, QTensor):
            parts.append((operand.block, operand.preshuffled and operand.shape))
            tensors += operand.data, operand.scale
        else:
            parts.append(())
            tensors.append(operand)

    addresses, wants_gradients = [], torch.is_grad_enabled()
    try:
        for x in tensors:
            if type(x) not in PLAIN_TYPES or not x.is_cuda or (wants_gradients and x.requires_grad):
                break
            address, dtype = x.data_ptr(), x.dtype
            # `is_traced`, asked only where it could hold: no operator negates codes lazily.
            if (address < _MOST_BYTES and is_traced(x)) or (dtype not in FORMATS and x.is_neg()):
                break
            addresses.append(address)
            parts += x.shape, x.stride(), dtype, address % 16, (device := x.get_device())
        replay: Replay | None = _replays.get(kind := tuple(parts), _UNSEEN)
    except (TypeError, RuntimeError):  # a setting has no hash or a tensor no memory
        replay = None

    if replay is None or not 0 < len(addresses) == len(tensors):
        return call()
    if replay is _UNSEEN:
        return _record(call, tensors, kind)
    if replay.is_watched():
        return call()
    stream = torch._C._cuda_getCurrentRawStream(device)
    if torch._C._cuda_getDevice() == device and this_thread.has_context:
        return replay.run(addresses, stream)
    with on_device(tensors[0].device):
        return replay.run(addresses, stream)


def _record(call: Callable[[], Tensor], tensors: Sequence[Tensor], kind: Hashable) -> Tensor:
    # During a capture the vendor's library may be untried, so the plan is not the lasting one.
    if torch.cuda.is_current_stream_capturing() or torch._C._are_functorch_transforms_active():
        return call()
    plan_context(tensors[0].device)  # first, since the library's trial is no part of this call
    if len(_replays) >= _MOST_KINDS:
        _replays.clear()
    result, _replays[kind] = record(call, tensors)
    return result

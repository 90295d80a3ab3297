"""Eager calls on a GPU that are like an earlier one in all but their addresses repeat its launches.

Checking, planning and Triton's own dispatch take the host ten times as long as the launches do.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fp8kit.backends.recording import record
from fp8kit.backends.replay import Replay
from fp8kit.ops.dispatch import is_traced, situation_of
from fp8kit.plans.selection import current_preference
from fp8kit.tensor import QTensor

_MOST_KEYS, _MOST_KINDS_FOR_A_KEY = 2048, 16


class _Kind(NamedTuple):
    # Dynamo's test of each tensor's class, type, device, shape, strides and dispatch keys.
    matches: Callable[..., bool]
    misalignments: list[int]
    device: int
    replay: Replay | None


_kinds: dict[Hashable, list[_Kind]] = {}


def run_or_repeat(
    call: Callable[[], Tensor], operands: Sequence[Any], settings: tuple[Any, ...]
) -> Tensor:
    """`call()`, which depends only on these and on the modes of PyTorch.

    They need not have been checked, since a call that raises is not kept.
    """
    if torch.compiler.is_compiling() or forward_ad._current_level >= 0:
        return call()
    autocast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
    parts, tensors = [settings, current_preference(), autocast, torch.is_grad_enabled()], []
    for operand in operands:
        if operand is None:
            parts.append(None)
        elif isinstance(operand, QTensor):
            parts.append((operand.block, operand.preshuffled, operand.shape))
            tensors += operand.data, operand.scale
        elif isinstance(operand, Tensor) and operand.is_cuda:
            parts.append(operand.numel())  # only to keep the lists of kinds short
            tensors.append(operand)
        else:
            return call()
    try:
        kinds = _kinds.get(key := tuple(parts), ())
    except TypeError:  # a setting cannot be hashed, and `call` will say what is wrong with it
        return call()

    for matches, misalignments, device, replay in kinds:
        if matches(*tensors):
            addresses = list(map(Tensor.data_ptr, tensors))
            if [address % 16 for address in addresses] == misalignments:
                return call() if replay is None else _repeat(replay, addresses, device)
    return _record(call, tensors, key) if _can_record(tensors) else call()


def _repeat(replay: Replay, addresses: list[int], device: int) -> Tensor:
    stream = torch._C._cuda_getCurrentRawStream(device)
    if torch._C._cuda_getDevice() == device:
        return replay.run(addresses, stream)
    with torch.cuda.device(device):
        return replay.run(addresses, stream)


def _can_record(tensors: Sequence[Tensor]) -> bool:
    if not tensors or is_traced(*tensors) or torch._C._are_functorch_transforms_active():
        return False
    if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
        return False
    is_plain = all(x.is_cuda and x.layout is torch.strided and not x.is_nested for x in tensors)
    # During a capture the vendor's library may be untried, so the plan is not the lasting one.
    return is_plain and not torch.cuda.is_current_stream_capturing()


def _record(call: Callable[[], Tensor], tensors: Sequence[Tensor], key: Hashable) -> Tensor:
    situation_of(tensors[0].device)  # first, since the library's trial is no part of this call
    result, replay = record(call, tensors)
    guards = torch._C._dynamo.guards.TensorGuards(
        *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
    )
    misalignments = [each.data_ptr() % 16 for each in tensors]
    kind = _Kind(guards.check, misalignments, result.get_device(), replay)
    if len(_kinds) >= _MOST_KEYS:
        _kinds.clear()
    _kinds[key] = [kind, *_kinds.get(key, ())][:_MOST_KINDS_FOR_A_KEY]
    return result

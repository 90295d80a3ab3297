"""Notes the allocations and launches of a call, so that `replay` can repeat them."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from fp8kit.blocks import ceil_div
from fp8kit.runtime.constants import describe_records
from fp8kit.runtime.replay import Place, Replay, prepare_launch

_aten = torch.ops.aten
_ALLOCATIONS = (_aten.new_empty.default, _aten.new_empty_strided.default)
_ALIGNMENT = 512  # bytes, as PyTorch's allocator has it

_recorder: ContextVar[_Recorder | None] = ContextVar("fp8kit_recorder", default=None)


def launcher(kernel: Any, *grid: int) -> Callable[..., None]:
    """`kernel[grid]`. Every launch must go through here, or a replay would leave it out."""
    return functools.partial(_launch, kernel, grid)


def _launch(kernel: Any, grid: tuple[int, ...], /, *given: Any, **options: Any) -> None:
    arguments, options = describe_records(kernel.arg_names, given, options)
    compiled = kernel[grid](*arguments, **options)
    if (recorder := _recorder.get()) is not None:
        by_name = [options[name] for name in kernel.arg_names[len(arguments) :]]
        recorder.only_kernels_work &= compiled is not None  # a hook of Triton's may skip a kernel
        recorder.launches.append((compiled, grid, (*arguments, *by_name)))


def record(call: Callable[[], Tensor], inputs: Sequence[Tensor]) -> tuple[Tensor, Replay | None]:
    """The result of `call`, which may read `inputs`, and the means to repeat it on others.

    There are none if PyTorch did any of the work, or if two inputs share their memory.
    """
    recorder = _Recorder(inputs)
    if (outer := _recorder.get()) is not None:
        outer.only_kernels_work = False  # it will not see these launches
    token = _recorder.set(recorder)
    try:
        with recorder:
            result = call()
    finally:
        _recorder.reset(token)
    return result, recorder.replay_of(result)


def _memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.inputs = inputs
        # Held, so that no two of them get the same address.
        self.scratch: list[Tensor] = []
        self.zeros: list[Tensor] = []
        self.launches: list[tuple[Any, tuple[int, ...], tuple[Any, ...]]] = []
        self.only_kernels_work = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first call would spend seconds on importing it

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op in _ALLOCATIONS:
            self.scratch.append(result)
        elif op is _aten.new_zeros.default:
            self.zeros.append(result)
        elif op._schema.is_mutable or not _is_view(result, args):
            self.only_kernels_work = False
        return result

    def replay_of(self, result: Tensor) -> Replay | None:
        buffers = [*self.inputs, *self.zeros, *self.scratch]
        is_clear = len({_memory_of(each) for each in buffers}) == len(buffers)
        scratch = [each for each in self.scratch if _memory_of(each) != _memory_of(result)]
        is_new = len(scratch) < len(self.scratch)
        is_whole = result.is_contiguous() and result.nbytes == result.untyped_storage().nbytes()
        if not (self.only_kernels_work and is_clear and is_whole) or not is_new:
            return None

        apart = [*self.inputs, result, *self.zeros]
        origins = {_memory_of(each): (i, each.data_ptr()) for i, each in enumerate(apart)}
        scratch_bytes = 0
        for each in scratch:  # one allocation serves them all
            origins[_memory_of(each)] = len(apart), each.data_ptr() - scratch_bytes
            scratch_bytes += ceil_div(each.untyped_storage().nbytes(), _ALIGNMENT) * _ALIGNMENT

        def place_of(tensor: Tensor) -> Place:
            buffer, origin = origins[_memory_of(tensor)]
            return Place(buffer, tensor.data_ptr() - origin)

        return Replay(
            (tuple(result.shape), result.stride(), result.dtype),
            [each.nbytes for each in self.zeros],
            scratch_bytes,
            [prepare_launch(*each, place_of) for each in self.launches],
            importlib.import_module("triton").knobs.runtime,
        )


def _is_view(result: object, arguments: Sequence[object]) -> bool:
    """By its memory, since `reshape` and its like may give either a view or a copy."""
    source = arguments[0] if arguments else None
    both_tensors = isinstance(result, Tensor) and isinstance(source, Tensor)
    return both_tensors and _memory_of(result) == _memory_of(source)  # type: ignore[arg-type]

"""The one path from a call to its launches: by the dispatcher, by a replay, or directly.

Checks, plans and Triton's dispatch take the host ten times as long as the launches do. So calls
that differ only in their sizes and addresses, a family, share recordings.
"""

from __future__ import annotations

import functools
import threading
import typing
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.graph import increment_version
from torch.compiler import is_compiling

from fp8kit.plans.selection import current_preference
from fp8kit.runtime import custom_ops
from fp8kit.runtime.cards import Card, card_of, on_device
from fp8kit.runtime.recording import active, leaves, mapped, step
from fp8kit.runtime.replay import Bind, Run, record
from fp8kit.tensor import QTensor

_P = ParamSpec("_P")
_Result = TypeVar("_Result")

_Parameter, _GPU = torch.nn.Parameter, "cuda"
_dispatch_modes = torch._C._len_torch_dispatch_stack
_MOST_BYTES = 2**40  # of a tensor; the address of one without memory is its offset
_MOST_REPLAYS, _MOST_FAMILIES, _MOST_RECORDINGS = 2048, 512, 128
# Between these counts of a family's misses, each is recorded. Later only sizes that come again are.
_DIRECT_MISSES, _RECORDED_MISSES = 1, 64


class Replan(Exception):
    """A step has learnt that its plan cannot run, and the planners know. The call starts again."""


class _Family:
    def __init__(self) -> None:
        self.recordings: list[Bind] = []  # the last used first; never changed in place, for threads
        self.misses = 0

    def bind(self, sizes: list[Any]) -> Run | bool | None:
        for place, bind in enumerate(known := self.recordings):
            if (run := bind(sizes)) is not None:
                self.recordings = [bind, *known[:place], *known[place + 1 :]]
                return run
        return None


# By exact sizes. None if they have come once, and False if they cannot be replayed.
_replays: OrderedDict[Hashable, tuple[Run, Card] | bool | None] = OrderedDict()
_families: OrderedDict[Hashable, _Family] = OrderedDict()
_lock = threading.Lock()


def operator(body: Callable[_P, Iterator[_Result]]) -> Callable[_P, _Result]:
    """`body` allocates its results, yields them, and then plans and launches.

    It trusts its arguments, and gives no gradient. To a tracer it is one custom op, named as it is,
    of which only the part before the `yield` runs. If its first parameter is named `out`, it writes
    to that and yields None.
    """
    hints, name = typing.get_type_hints(body), body.__name__.strip("_")

    def run(*arguments: Any) -> Any:
        while True:
            steps = body(*mapped(_detached, arguments))  # type: ignore[call-arg]
            result = next(steps)
            try:
                with on_device(next(filter(torch.is_tensor, leaves(arguments))).device):
                    next(steps, None)
            except Replan:
                continue
            if "out" in hints:
                step(increment_version, [*filter(torch.is_tensor, leaves(arguments[0]))])
            return result

    def dispatch(*arguments: Any) -> Any:
        if not is_compiling() and (active.get() or _are_in_memory(arguments)):
            return run(*arguments)
        return traced(*arguments)

    in_custom_op = functools.partial(_replay, run, run, {})
    allocate: Any = lambda *arguments: next(body(*arguments))  # type: ignore[call-arg] # noqa: E731
    traced = custom_ops.define(name, hints, lambda *given: in_custom_op(given), allocate)
    return _entry(body, run, dispatch)


def replayed(function: Callable[_P, _Result]) -> Callable[_P, _Result]:
    """For one that checks its arguments and calls operators: it is replayed as a whole.

    It may depend only on its arguments, the chosen backend, autocast and the mode of gradients.
    """
    return _entry(function, function, function)


def forget_replays() -> None:
    """After a change to what planners know. Each recording asks them again."""
    _replays.clear()


def _entry(named: Any, recorded: Any, otherwise: Any) -> Callable[..., Any]:
    def call(*arguments: Any, **options: Any) -> Any:
        if is_compiling():
            return otherwise(*arguments, **options)
        return _replay(recorded, otherwise, options, arguments)

    # Dynamo counts the versions of a code object, and gives up at eight.
    call.__code__ = call.__code__.replace(co_name=named.__name__)
    return functools.wraps(named)(call)


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) and value.requires_grad else value


def _are_in_memory(arguments: Any) -> bool:
    """`z.conj().imag` is negated only on reading, and some gradients are zeros with no memory."""
    return not _dispatch_modes() and all(
        type(each) in (Tensor, _Parameter)
        and not (each.is_neg() or each._is_zerotensor() or torch._is_functional_tensor(each))
        for each in leaves(arguments)
        if isinstance(each, Tensor)
    )


def _flatten(values: Any, traits: list[Any], tensors: list[Any]) -> None:
    for value in values:
        kind = type(value)
        if kind is Tensor or kind is _Parameter:
            traits.append(Tensor)
            tensors.append(value)
        elif value is None:
            traits.append(None)
        elif kind is QTensor:
            data, scale, layout = value.parts()
            traits += QTensor, layout
            _flatten((data, scale), traits, tensors)
        elif not isinstance(value, _NOT_SETTINGS):
            traits.append(value)
        elif isinstance(value, (Tensor, QTensor)):
            raise TypeError("a subclass, or a placeholder")
        else:
            traits += kind, len(value)
            _flatten(value, traits, tensors)


_NOT_SETTINGS = (tuple, list, Tensor, QTensor)


def _replay(function: Any, otherwise: Any, options: dict[str, Any], arguments: Any) -> Any:
    autocast = torch.is_autocast_enabled(_GPU) and torch.get_autocast_dtype(_GPU)
    traits = [function, current_preference(), torch.is_grad_enabled(), autocast, *options]
    tensors: list[Tensor] = []
    sizes: list[Any] = []
    addresses = []
    try:
        _flatten((*arguments, *options.values()) if options else arguments, traits, tensors)
        for each in tensors:
            addresses.append(address := each.data_ptr())
            traits += each.dtype, each.device, address % 16, each.requires_grad, each.is_neg()
            sizes += each.shape, each.stride()
        is_special = _dispatch_modes() or forward_ad._current_level >= 0
        if is_special or (min(addresses) < _MOST_BYTES and not _are_in_memory(tensors)):
            found: Any = False
        elif (found := _replays.get(key := (*traits, *sizes))) is None:
            found = key
    except (TypeError, ValueError, RuntimeError):  # a setting has no hash, or a tensor no memory
        found = False
    if found is False:
        return otherwise(*arguments, **options)
    if found is key:
        found = _look_for_replay(key, sizes, tensors, (function, arguments, options))
    if found:
        run, card = found
        try:
            if (stream := card.stream()) is not None:
                return run(tensors, addresses, stream)
            with on_device(card.device):
                if (stream := card.stream()) is not None:
                    return run(tensors, addresses, stream)
        except Replan:
            pass
    return otherwise(*arguments, **options)


def _look_for_replay(
    key: tuple[Any, ...], sizes: list[Any], tensors: list[Tensor], call: tuple[Any, Any, Any]
) -> tuple[Run, Card] | bool | None:
    card = card_of(tensors[0].device)
    if card is None or any(each.is_neg() for each in tensors):
        return False
    name = key[: -len(sizes)], *map(len, sizes)
    family = _families.get(name) or _keep(_families, name, _Family(), _MOST_FAMILIES)
    with on_device(card.device):
        try:
            run = family.bind(sizes)
            family.misses += run is None
            is_worth_it = _DIRECT_MISSES < family.misses <= _RECORDED_MISSES or key in _replays
            if run is None and is_worth_it:
                family.recordings = [record(*call, card), *family.recordings][:_MOST_RECORDINGS]
                run = family.bind(sizes)
        except (TypeError, ValueError):  # the direct call raises it, with sizes in its message
            return False
        found = (run, card) if callable(run) else run
        # The vendor's library cannot be tried during a capture, so that plan may not last.
        return found if card.is_capturing() else _keep(_replays, key, found, _MOST_REPLAYS)


def _keep(table: OrderedDict[Hashable, Any], key: Hashable, value: _Result, most: int) -> _Result:
    with _lock:
        table[key] = value
        if len(table) > most:
            table.popitem(last=False)
    return value

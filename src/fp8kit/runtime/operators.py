"""The one path from a call to its launches: by the dispatcher, by a replay, or directly.

Checks, plans and Triton's dispatch take the host ten times as long as the launches do. So calls
that differ only in their sizes and addresses, a family, share recordings.
"""

from __future__ import annotations

import functools
import threading
import typing
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, is_autocast_enabled, is_grad_enabled
from torch.autograd import forward_ad
from torch.autograd.graph import increment_version
from torch.compiler import is_compiling

from fp8kit.plans.selection import current_preference
from fp8kit.runtime import custom_ops
from fp8kit.runtime.cards import Card, card_of, on_device
from fp8kit.runtime.keys import PLAIN_TYPES, reader_of
from fp8kit.runtime.recording import active, mapped, step, tensors_in
from fp8kit.runtime.replay import Bind, Run, record

_P = ParamSpec("_P")
_Result = TypeVar("_Result")

_GPU = "cuda"
_dispatch_modes = torch._C._len_torch_dispatch_stack
_MOST_BYTES = 2**40  # of a tensor; the address of one without memory is its offset
_MOST_REPLAYS, _MOST_FAMILIES, _MOST_RECORDINGS = 2048, 512, 128
# A recording costs as much as ten direct calls. So a function whose recordings are many, as when a
# number among its arguments keeps changing, waits for more misses before the next.
_DIRECT_MISSES, _RECORDINGS_FOR_ONE_MORE, _MOST_DIRECT_MISSES = 1, 16, 64


class Replan(Exception):
    """A step has learnt that its plan cannot run, and the planners know. The call starts again."""


class _Family:
    def __init__(self, card: Card) -> None:
        self.card, self.misses = card, 0
        self.recordings: list[Bind] = []  # the last used first; replaced whole, for threads

    def bind(self, sizes: Any) -> Run | bool | None:
        for place, bind in enumerate(known := self.recordings):
            if (run := bind(sizes)) is not None:
                self.recordings = [bind, *known[:place], *known[place + 1 :]]
                return run
        return None


# By exact sizes. False if they cannot be replayed.
_replays: OrderedDict[Hashable, tuple[Run, Card] | bool] = OrderedDict()
_families: OrderedDict[Hashable, _Family] = OrderedDict()
_recorded: Counter[object] = Counter()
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
                with on_device(tensors_in(arguments)[0].device):
                    next(steps, None)
            except Replan:
                continue
            if "out" in hints:
                step(increment_version, tensors_in(arguments[0]))
            return result

    def dispatch(*arguments: Any) -> Any:
        if is_compiling() or _dispatch_modes():
            return traced(*arguments)
        is_direct = active.get() or _are_in_memory(tensors_in(arguments))
        return run(*arguments) if is_direct else traced(*arguments)

    def allocate(*arguments: Any) -> Any:
        return next(body(*arguments))  # type: ignore[call-arg]

    flat_run, flat_allocate = map(custom_ops.with_flat_arguments, (run, allocate))
    replaying = _entry(body, flat_run, flat_run, is_traced=False)
    traced = custom_ops.define(name, hints, replaying, flat_allocate)
    return _entry(body, run, dispatch)


def replayed(function: Callable[_P, _Result]) -> Callable[_P, _Result]:
    """For one that checks its arguments and calls operators: it is replayed as a whole.

    It may depend only on its arguments, the chosen backend, autocast and the mode of gradients.
    """
    return _entry(function, function, function)


def forget_replays() -> None:
    """After a change to what planners know."""
    _families.clear()
    _replays.clear()
    _recorded.clear()


def _entry(named: Any, recorded: Any, otherwise: Any, is_traced: bool = True) -> Callable[..., Any]:
    """Replays `recorded` if it can, and calls `otherwise` if not."""

    def call(*arguments: Any, **options: Any) -> Any:
        is_compiled = is_traced and is_compiling()
        if is_compiled or active.get() or _dispatch_modes() or forward_ad._current_level >= 0:
            return otherwise(*arguments, **options)
        values = (*arguments, *options.values()) if options else arguments
        autocast = is_autocast_enabled() and torch.get_autocast_dtype(_GPU)
        mode = recorded, current_preference(), is_grad_enabled(), autocast, *options
        try:
            key, tensors, addresses = reader_of(*map(type, values))(mode, *values)
            is_plain = min(addresses) >= _MOST_BYTES or _are_in_memory(tensors)
            found: Any = is_plain and _replays.get(key)
        except (TypeError, ValueError, RuntimeError):  # a setting has no hash, a tensor no memory
            found = False
        if found is None:
            found = _look_for_replay(key, tensors, (recorded, arguments, options))
        if found:
            run, card = found
            try:
                if (stream := card.stream()) is not None:
                    return run(tensors, addresses, stream)
                with on_device(card.device):
                    if (stream := card.stream(is_current=True)) is not None:
                        return run(tensors, addresses, stream)
            except Replan:
                pass
        return otherwise(*arguments, **options)

    # Dynamo counts the versions of a code object, and gives up at eight.
    call.__code__ = call.__code__.replace(co_name=named.__name__)
    return functools.wraps(named)(call)


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) and value.requires_grad else value


def _are_in_memory(tensors: Any) -> bool:
    """`z.conj().imag` is negated only on reading, and some gradients are zeros with no memory."""
    return all(
        type(each) in PLAIN_TYPES
        and not (
            each.is_meta
            or each.is_neg()
            or each._is_zerotensor()
            or torch._is_functional_tensor(each)
        )
        for each in tensors
    )


def _look_for_replay(key: Any, tensors: Any, call: tuple[Any, Any, Any]) -> Any:
    sizes = key[-2 * len(tensors) :]
    name = key[: -len(sizes)], *map(len, sizes)
    if (family := _families.get(name)) is None:
        if (card := card_of(tensors[0].device)) is None or not _are_in_memory(tensors):
            return False
        family = _keep(_families, name, _Family(card), _MOST_FAMILIES)
    card = family.card
    try:
        run = family.bind(sizes)
    except ValueError:  # a planner's, which the direct call raises after its own checks
        return False
    if run is None:
        family.misses += 1
        patience = _DIRECT_MISSES + _recorded[call[0]] // _RECORDINGS_FOR_ONE_MORE
        with on_device(card.device):
            # The vendor's library cannot be tried in a capture, so a plan made there may not last.
            if family.misses <= min(patience, _MOST_DIRECT_MISSES) or card.is_capturing():
                return False
            family.recordings = [bind := record(*call, card), *family.recordings][:_MOST_RECORDINGS]
        run, family.misses = bind(sizes) or False, 0
        _recorded[call[0]] += 1
    return _keep(_replays, key, callable(run) and (run, card), _MOST_REPLAYS)


def _keep(table: OrderedDict[Hashable, Any], key: Hashable, value: _Result, most: int) -> _Result:
    with _lock:
        table[key] = value
        if len(table) > most:
            table.popitem(last=False)
    return value

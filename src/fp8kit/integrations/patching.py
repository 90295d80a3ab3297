"""Wrapping other libraries' functions, where they have no hook and would mishandle a frozen layer.

A library is patched only in a process that has both imported it and made a frozen layer, in either
order. Importing it to be ready would take seconds.
"""

from __future__ import annotations

import inspect
import sys
import threading
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from torch.nn.modules.module import register_module_module_registration_hook

from fp8kit.nn.frozen.module import USE_HOOKS

_waiting: dict[str, Callable[[], None]] = {}
_lock = threading.RLock()


def patch_when_used(imported_with: str, patch: Callable[[], None]) -> None:
    """`imported_with` is the dotted path of a name that exists once `patch` can run."""
    _waiting[imported_with] = patch


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Send calls of `owner.name` to `wrapper`, with the original function as first argument."""
    original = getattr(owner, name)
    if is_on_class := isinstance(inspect.getattr_static(owner, name), classmethod):
        original = original.__func__
    if getattr(original, "fp8kit_wrapper", None) is wrapper:
        return

    @wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    vars(wrapped)["fp8kit_wrapper"] = wrapper
    setattr(owner, name, classmethod(wrapped) if is_on_class else wrapped)


class Patch:
    """Calls `apply` now, and again in any process that unpickles the module which holds this."""

    def __init__(self, apply: Callable[..., object], *arguments: Any) -> None:
        self.call = apply, *arguments
        apply(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return Patch, self.call


def _patch_imported(*_: object) -> None:
    if torch.compiler.is_compiling():
        return
    _watch_registrations()
    for path, patch in list(_waiting.items()):
        module, _dot, name = path.rpartition(".")
        if hasattr(sys.modules.get(module), name):
            with _lock:
                patch()
                _waiting.pop(path, None)


@cache
def _watch_registrations() -> None:
    """A library that is imported later puts the layer, or its model, into a module of its own."""
    register_module_module_registration_hook(_patch_imported)


USE_HOOKS.append(_patch_imported)

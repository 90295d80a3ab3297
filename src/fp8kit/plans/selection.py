"""Which backend serves a device, and how users override that."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

from fp8kit.devices import Architecture
from fp8kit.plans.tuning import Tuning

BACKENDS = ("reference", "portable", "hopper", "vendor")


class Preference(NamedTuple):
    backend: str | None = None
    fp8_units: bool = True
    tuning: Tuning | None = None  # in place of the file's, while plans are timed or checked


_NO_PREFERENCE = Preference()
_STORED_VARIABLE = os.environ.encodekey("FP8KIT_BACKEND")
_preference: ContextVar[Preference | None] = ContextVar("fp8kit_preference", default=None)


@contextlib.contextmanager
def use_backend(name: str, *, fp8_units: bool = True) -> Iterator[None]:
    """Run this thread's calls on one backend. `FP8KIT_BACKEND=name` does so for a process.

    `fp8_units=False` takes the path of a card without FP8 units: operands decoded to 16 bits.
    """
    _check_name("name", name)
    with preferring(Preference(name, fp8_units)):
        yield


@contextlib.contextmanager
def preferring(preference: Preference) -> Iterator[None]:
    token = _preference.set(preference)
    try:
        yield
    finally:
        _preference.reset(token)


def tuned_by(tuning: Tuning) -> contextlib.AbstractContextManager[None]:
    return preferring(current_preference()._replace(tuning=tuning))


def current_preference() -> Preference:
    preference = _preference.get()
    if preference is not None:
        return preference
    # For a variable that is not set, `os.environ.get` takes a twentieth of a repeated call's time.
    variables = getattr(os.environ, "_data", None)
    is_unset = variables is not None and _STORED_VARIABLE not in variables
    if is_unset or not (name := os.environ.get("FP8KIT_BACKEND")):
        return _NO_PREFERENCE
    _check_name("FP8KIT_BACKEND", name)
    return Preference(name)


def backends_for(architecture: Architecture) -> tuple[str, ...]:
    """The backends that serve an architecture, in the order in which plans prefer them."""
    if architecture.family == "hopper":
        return "hopper", "portable", "vendor", "reference"
    if architecture.fp8_units:
        return "vendor", "portable", "reference"
    return ("portable", "reference") if architecture.gpu else ("reference",)


def select_backend(architecture: Architecture, preference: Preference) -> str:
    """The backend for every operator, but for the products that a plan gives to `vendor`."""
    served = backends_for(architecture)
    if preference.backend == "hopper" and "hopper" not in served:
        raise ValueError(f"backend 'hopper' needs an sm90 GPU; got {architecture.name}.")
    if preference.backend == "vendor" and "vendor" not in served:
        raise ValueError(f"backend 'vendor' needs a GPU with FP8 units; got {architecture.name}.")
    if preference.backend is None or preference.backend == "vendor":
        return served[1] if served[0] == "vendor" else served[0]
    return preference.backend


def _check_name(argument: str, name: str) -> None:
    if name not in BACKENDS:
        raise ValueError(f"{argument} must be one of {', '.join(BACKENDS)}; got {name!r}.")

"""Checks of a prologue's arguments. They take names, so that errors use the caller's own words."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from fp8kit.checks import (
    OUTPUT_DTYPES,
    check_shape,
    check_tensor,
    check_tensor_on,
    checked_number,
)
from fp8kit.formats import LARGEST_SCALE

GATE_ACTIVATIONS = ("silu", "swish", "sigmoid")


def check_rows(name: str, x: Tensor) -> None:
    check_tensor(name, x, OUTPUT_DTYPES)
    if x.ndim == 0:
        raise ValueError(f"{name} must have 1 or more dimensions; got shape ().")


def check_alike(name: str, value: Tensor, x_name: str, x: Tensor) -> None:
    _check_beside(name, value, x_name, x, x.shape, f"as {x_name} has")


def check_vector(name: str, value: Tensor, x_name: str, x: Tensor) -> None:
    _check_beside(name, value, x_name, x, x.shape[-1:], f"one value for each column of {x_name}")


def checked_eps(name: str, eps: float | None) -> float:
    number = checked_number(name, eps)
    if not 0 <= number <= LARGEST_SCALE:
        raise ValueError(f"{name} must be a finite float32 that is not negative; got {eps!r}.")
    return number


def checked_activation(activation: str, known: Sequence[str]) -> str:
    if not isinstance(activation, str) or activation not in known:
        names = ", ".join([repr(name) for name in known])
        raise ValueError(f"activation must be one of {names}; got {activation!r}.")
    return "silu" if activation == "swish" else activation


def checked_halves(name: str, x: Tensor) -> tuple[Tensor, Tensor]:
    """The gate and the values that it multiplies, as views."""
    check_rows(name, x)
    if x.shape[-1] % 2:
        raise ValueError(
            f"{name} must have shape (..., 2C), the gate and then the values; got {tuple(x.shape)}."
        )
    half = x.shape[-1] // 2
    return x[..., :half], x[..., half:]


def _check_beside(
    name: str, value: Tensor, x_name: str, x: Tensor, shape: Sequence[int], meaning: str
) -> None:
    check_tensor_on(name, value, OUTPUT_DTYPES, x_name, x.device)
    check_shape(name, value, shape, meaning)

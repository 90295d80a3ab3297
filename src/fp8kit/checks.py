"""Argument checks shared by the public calls. Each names the argument and what it needs."""

from __future__ import annotations

import re
from collections.abc import Sequence
from numbers import Integral, Real

import torch
from torch import Tensor

OUTPUT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
FLOAT_DTYPES = (*OUTPUT_DTYPES, torch.float64)
INDEX_DTYPES = (torch.int32, torch.int64)


def printable(text: str) -> str:
    """Newlines and terminal escapes spelt out, so that a name from a file cannot forge a line."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def check_dtype(name: str, dtype: object, allowed: Sequence[torch.dtype]) -> None:
    if dtype not in allowed:
        choices = ", ".join([str(choice) for choice in allowed])
        raise TypeError(f"{name} must be one of {choices}; got {dtype!r}.")


def check_tensor(name: str, value: object, dtypes: Sequence[torch.dtype]) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor; got {type(value).__name__}.")
    if value.dtype not in dtypes:
        check_dtype(f"{name}.dtype", value.dtype, dtypes)
    # Dynamo forbids reading `layout` in a backward pass.
    if not torch.compiler.is_compiling() and (value.layout != torch.strided or value.is_nested):
        raise TypeError(f"{name} must be a dense tensor; got a sparse or nested one.")


def check_device(name: str, device: torch.device, other: str, needed: torch.device) -> None:
    if device != needed:
        raise ValueError(f"{name} must be on the same device as {other}, {needed}; got {device}.")


def check_tensor_on(
    name: str, value: Tensor, dtypes: Sequence[torch.dtype], other: str, device: torch.device
) -> None:
    check_tensor(name, value, dtypes)
    check_device(name, value.device, other, device)


def check_shape(name: str, value: Tensor, needed: Sequence[int], meaning: str) -> None:
    if value.shape != tuple(needed):
        raise ValueError(
            f"{name} must have shape {tuple(needed)}, {meaning}; got {tuple(value.shape)}."
        )


def check_distinct_elements(name: str, out: Tensor) -> None:
    for size, stride in zip(out.shape, out.stride(), strict=True):
        if size > 1 and stride == 0 and out.numel():
            raise ValueError(f"{name} must not repeat its elements; got strides {out.stride()}.")


def is_integer(value: object) -> bool:
    return isinstance(value, (int, Integral)) and not isinstance(value, bool)


def checked_number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float, Real)):
        raise TypeError(f"{name} must be a number; got {type(value).__name__}.")
    return float(value)


def release_of(version: str) -> tuple[int, ...]:
    """Major and minor only, so that a vendor's build such as 2.11.0a0+rocm counts as 2.11."""
    return tuple(int(part) for part in re.findall(r"\d+", version)[:2])


def check_version(package: str, installed: str, oldest: tuple[int, int]) -> None:
    if release_of(installed) < oldest:
        raise ImportError(
            f"fp8kit needs {package} {oldest[0]}.{oldest[1]} or later; found {installed}. "
            "Upgrade to a build that matches your GPU."
        )

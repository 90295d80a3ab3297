"""Errors that say in which node they arose."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from fp8kit.onnx.graph import Node
from fp8kit.onnx.tensors import full_name

# What PyTorch and the kernels raise for operands that do not fit.
_BAD_OPERANDS = (ValueError, TypeError, LookupError, ArithmeticError, RuntimeError)


def describe(node: Node) -> str:
    return f"node {node.name!r} ({node.op})"


def named_error(error: Exception, node: Node, inputs: Sequence[Tensor | None] = ()) -> Exception:
    """Faults of the machine keep their type, since callers catch them by it."""
    if isinstance(error, (torch.OutOfMemoryError, torch.AcceleratorError)):
        return type(error)(f"{describe(node)}: {error}")
    operands = ", ".join(f"{full_name(x.dtype)}{list(x.shape)}" for x in inputs if x is not None)
    kind = ValueError if isinstance(error, _BAD_OPERANDS) else RuntimeError
    return kind(f"{describe(node)}{f', given {operands}' if operands else ''}: {error}")


@contextmanager
def blaming(node: Node, inputs: Sequence[Tensor | None] = ()) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise named_error(error, node, inputs) from error

"""Checks what a run is given against what the model declares."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fp8kit.checks import printable
from fp8kit.onnx.graph import Port
from fp8kit.onnx.tensors import array_dtype, full_name, to_tensor


def checked_feeds(
    feeds: Mapping[str, Any], needed: Sequence[Port], optional: Sequence[Port] = ()
) -> dict[str, Tensor]:
    """As tensors, in the ports' order. They may share the memory of what was given."""
    if not isinstance(feeds, Mapping):
        raise TypeError(f"feeds must map input names to arrays; got {type(feeds).__name__}.")
    ports = {port.name: port for port in (*needed, *optional)}
    faults = []
    if missing := [port.name for port in needed if port.name not in feeds]:
        faults.append(f"lack the {_listed('input', missing)}")
    if unknown := [name for name in feeds if name not in ports]:
        faults.append(f"have the unknown {_listed('input', unknown)}")
    if faults:
        inputs = [port.name for port in needed]
        raise ValueError(f"the feeds {' and '.join(faults)}; the model takes {inputs}.")

    tensors = {name: _as_tensor(port, feeds[name]) for name, port in ports.items() if name in feeds}
    symbols: dict[str, tuple[int, str]] = {}
    for name, tensor in tensors.items():
        _check_shape(ports[name], tensor, symbols)
    return tensors


def output_positions(names: Sequence[str] | None, outputs: Sequence[Port]) -> list[int]:
    if names is not None and not isinstance(names, (list, tuple)):
        raise TypeError(f"output_names must be None or a list; got {type(names).__name__}.")
    if not names:
        return list(range(len(outputs)))
    positions = {port.name: position for position, port in enumerate(outputs)}
    if unknown := [name for name in names if name not in positions]:
        raise ValueError(
            f"output_names has the unknown {_listed('output', unknown)}; the model gives "
            f"{list(positions)}."
        )
    return [positions[name] for name in names]


def _listed(noun: str, names: Sequence[object]) -> str:
    return f"{noun}{'s' * (len(names) > 1)} {', '.join(map(repr, names))}"


def _as_tensor(port: Port, value: Any) -> Tensor:
    try:
        tensor = to_tensor(_from_list(value, port.dtype) if isinstance(value, list) else value)
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(f"input {port.name!r}: {error}") from None
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"input {port.name!r} must be dense; got a sparse or nested tensor.")
    if port.dtype not in (None, tensor.dtype):
        assert port.dtype is not None
        raise TypeError(
            f"input {port.name!r} must be {full_name(port.dtype)}; got {full_name(tensor.dtype)}."
        )
    return tensor.detach().resolve_neg()  # kernels read the memory, not the lazy sign


def _from_list(values: list[Any], dtype: torch.dtype | None) -> Any:
    """A list has no type of its own, so it takes the input's, unless that would change a value."""
    array = np.asarray(values)
    if dtype is None or array.dtype.kind not in "biuf":
        return array
    converted = array.astype(array_dtype(dtype))
    return converted if dtype.is_floating_point or np.array_equal(converted, array) else array


def _check_shape(port: Port, tensor: Tensor, symbols: dict[str, tuple[int, str]]) -> None:
    if port.shape is None:
        return
    pairs = list(zip(port.shape, tensor.shape, strict=False))
    differs = any(isinstance(declared, int) and declared != size for declared, size in pairs)
    if differs or tensor.ndim != len(port.shape):
        shape = ", ".join("?" if size is None else printable(str(size)) for size in port.shape)
        raise ValueError(f"input {port.name!r} must have shape [{shape}]; got {[*tensor.shape]}.")
    for axis, (symbol, size) in enumerate(pairs):
        if isinstance(symbol, str):
            here = f"axis {axis} of input {port.name!r}"
            first_size, first = symbols.setdefault(symbol, (size, here))
            if size != first_size:
                raise ValueError(
                    f"the dimension {symbol!r} must have one size; got {first_size} on {first} "
                    f"and {size} on {here}."
                )

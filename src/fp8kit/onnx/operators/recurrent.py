"""RNN, GRU and LSTM, in float32 at least. The inputs of all steps are multiplied at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8kit.onnx.graph import Node
from fp8kit.onnx.operators import activations
from fp8kit.onnx.operators.dtypes import at_least_float32
from fp8kit.onnx.operators.registry import operator

Activation = Callable[[Tensor], Tensor]


def _affine(x: Tensor, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    return x * alpha + beta


def _scaled_tanh(x: Tensor, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    return (x * beta).tanh() * alpha


# Each with the parameters that it takes from the node's lists.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[str, ...]]] = {
    "relu": (torch.relu, ()),
    "tanh": (torch.tanh, ()),
    "sigmoid": (torch.sigmoid, ()),
    "softsign": (activations.softsign, ()),
    "softplus": (activations.softplus, ()),
    "elu": (activations.elu, ("alpha",)),
    "leakyrelu": (activations.leaky_relu, ("alpha",)),
    "thresholdedrelu": (activations.thresholded_relu, ("alpha",)),
    "hardsigmoid": (activations.hard_sigmoid, ("alpha", "beta")),
    "affine": (_affine, ("alpha", "beta")),
    "scaledtanh": (_scaled_tanh, ("alpha", "beta")),
}
_USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


class _Cell(NamedTuple):
    """One direction's weights for the state, and its activations."""

    weight: Tensor
    bias: Tensor
    peepholes: Tensor | None
    activations: Sequence[Activation]
    settings: dict[str, Any]

    def activate(self, which: int, x: Tensor) -> Tensor:
        clip = self.settings.get("clip")
        return self.activations[which](x if clip is None else x.clamp(-clip, clip))


def _rnn_step(cell: _Cell, projected: Tensor, h: Tensor) -> list[Tensor]:
    return [cell.activate(0, projected + F.linear(h, cell.weight, cell.bias))]


def _gru_step(cell: _Cell, projected: Tensor, h: Tensor) -> list[Tensor]:
    gated = 2 * h.shape[1]
    gates = projected[:, :gated] + F.linear(h, cell.weight[:gated], cell.bias[:gated])
    update, reset = cell.activate(0, gates).chunk(2, 1)
    if cell.settings.get("linear_before_reset"):
        carried = reset * F.linear(h, cell.weight[gated:], cell.bias[gated:])
    else:
        carried = F.linear(reset * h, cell.weight[gated:], cell.bias[gated:])
    return [cell.activate(1, projected[:, gated:] + carried).lerp(h, update)]


def _lstm_step(cell: _Cell, projected: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
    enter, leave, keep, new = (projected + F.linear(h, cell.weight, cell.bias)).chunk(4, 1)
    peep = None if cell.peepholes is None else cell.peepholes.chunk(3)
    if peep:
        enter, keep = enter.addcmul(peep[0], c), keep.addcmul(peep[2], c)
    enter = cell.activate(0, enter)
    keep = 1 - enter if cell.settings.get("input_forget") else cell.activate(0, keep)
    c = torch.addcmul(keep * c, enter, cell.activate(1, new))
    leave = cell.activate(0, leave.addcmul(peep[1], c) if peep else leave)
    return [leave * cell.activations[2](c), c]


_STEPS: dict[str, Callable[..., list[Tensor]]] = {
    "RNN": _rnn_step,
    "GRU": _gru_step,
    "LSTM": _lstm_step,
}


def _activations_of(node: Node) -> list[list[Activation]]:
    """For each direction."""
    direction = node.attributes.get("direction", "forward")
    if direction not in _BACKWARDS:
        raise ValueError(f"direction must be one of {list(_BACKWARDS)}; got {direction!r}.")
    directions, count = len(_BACKWARDS[direction]), len(_USUAL[node.op])
    names = node.attributes.get("activations") or _USUAL[node.op] * directions
    if len(names) < count * directions or any(name.lower() not in _ACTIVATIONS for name in names):
        raise ValueError(
            f"{node.op} needs {count * directions} activations out of {list(_ACTIVATIONS)}; "
            f"got {names}."
        )
    left = {key: list(node.attributes.get(f"activation_{key}", ())) for key in ("alpha", "beta")}
    functions: list[Activation] = []
    for name in names:
        function, keys = _ACTIVATIONS[name.lower()]
        functions.append(partial(function, **{key: left[key].pop(0) for key in keys if left[key]}))
    return [functions[side * count :][:count] for side in range(directions)]


def recurrent(
    x: Tensor,
    weights: Tensor,
    state_weights: Tensor,
    biases: Tensor | None = None,
    lengths: Tensor | None = None,
    first_h: Tensor | None = None,
    first_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    direction: str = "forward",
    layout: Literal[0, 1] = 0,
    node: Node,
) -> list[Tensor]:
    x, dtype, sides = at_least_float32(x.transpose(0, 1) if layout else x), x.dtype, []
    if x.ndim != 3 or len(weights) != len(_BACKWARDS[direction]):
        raise ValueError(
            f"{node.op} needs an input with 3 axes, and weights for the direction {direction!r}; "
            f"got shapes {tuple(x.shape)} and {tuple(weights.shape)}."
        )
    zeros = x.new_zeros(x.shape[1], state_weights.shape[2])
    biases = x.new_zeros(len(weights), 2 * weights.shape[1]) if biases is None else biases
    for side, functions in enumerate(_activations_of(node)):
        bias, state_bias = biases[side].to(x.dtype).chunk(2)
        peeps = None if peepholes is None else peepholes[side].to(x.dtype)
        cell = _Cell(state_weights[side].to(x.dtype), state_bias, peeps, functions, node.attributes)
        state = [
            zeros if first is None else first.select(layout, side).to(x.dtype)
            for first in ((first_h, first_c) if node.op == "LSTM" else (first_h,))
        ]
        projected = F.linear(x, weights[side].to(x.dtype), bias)
        step = partial(_STEPS[node.op], cell)
        sides.append(_unrolled(step, projected, state, lengths, _BACKWARDS[direction][side]))
    every, *last = zip(*sides, strict=True)
    y = torch.stack(every, 1)
    results = [y.permute(2, 0, 1, 3) if layout else y, *(torch.stack(s, layout) for s in last)]
    return [each.to(dtype) for each in results]


def _unrolled(
    step: Callable[..., list[Tensor]],
    projected: Tensor,
    state: list[Tensor],
    lengths: Tensor | None,
    backwards: bool,
) -> list[Tensor]:
    """Every step's output, then the last state. Past its length a sequence stands still."""
    outputs = []
    for time in range(len(projected))[:: -1 if backwards else 1]:
        new = step(projected[time], *state)
        if lengths is None:
            state = new
            outputs.append(new[0])
        else:
            running = lengths[:, None] > time
            state = [torch.where(running, *pair) for pair in zip(new, state, strict=True)]
            outputs.append(torch.where(running, new[0], 0))
    if not outputs:
        return [state[0][None][:0], *state]
    return [torch.stack(outputs[::-1] if backwards else outputs), *state]


_READ_FROM_THE_NODE = (
    "activation_alpha",
    "activation_beta",
    "activations",
    "clip",
    "hidden_size",
    "input_forget",
    "linear_before_reset",
)
for _name in _STEPS:
    operator(_name, ignores=_READ_FROM_THE_NODE, check=_activations_of)(recurrent)

"""Activation: what an expert does between its two products, as one value."""

from __future__ import annotations

import math
from typing import NamedTuple

from fp8kit.checks import checked_number
from fp8kit.formats import LARGEST_SCALE

FUNCTIONS = ("silu", "gelu", "gelu_tanh", "relu", "relu2")


class Activation(NamedTuple):
    """`function(gate) * (up + shift)`, or with `gated=False` just `function` of every column.

    `function` is "silu", "gelu", "gelu_tanh", "relu" or "relu2", its square. The first product's
    columns are the gates and then the ups, or `interleaved`, with a gate first. `limit` first
    clamps the gate from above and up on both sides. `alpha` makes SiLU `x * sigmoid(alpha * x)`.
    """

    function: str = "silu"
    gated: bool = True
    interleaved: bool = False
    limit: float | None = None
    alpha: float = 1.0
    shift: float = 0.0

    @property
    def parts(self) -> int:
        """The columns that it reads for each one that it gives."""
        return 2 if self.gated else 1


ACTIVATIONS = {
    **{name: Activation(name) for name in FUNCTIONS},
    "gpt_oss": Activation("silu", interleaved=True, limit=7.0, alpha=1.702, shift=1.0),
}


def checked_activation(activation: Activation | str) -> Activation:
    if isinstance(activation, str) and activation in ACTIVATIONS:
        return ACTIVATIONS[activation]
    if not isinstance(activation, Activation):
        raise ValueError(
            f"activation must be one of {', '.join(ACTIVATIONS)}, an Activation or a function; "
            f"got {activation!r}."
        )
    function, gated, interleaved, limit, alpha, shift = activation
    limit = (
        None if limit is None or limit == math.inf else checked_number("activation.limit", limit)
    )
    alpha = checked_number("activation.alpha", alpha)
    shift = checked_number("activation.shift", shift)
    fault = None
    if function not in FUNCTIONS:
        fault = f"function must be one of {', '.join(FUNCTIONS)}"
    elif limit is not None and not 0 < limit <= LARGEST_SCALE:
        fault = "limit must be None, or positive and finite in float32"
    elif not (0 < alpha <= LARGEST_SCALE and abs(shift) <= LARGEST_SCALE):
        fault = "alpha must be positive and finite, and its shift finite"
    elif alpha != 1 and function != "silu":
        fault = "alpha must be 1 unless its function is silu"
    elif not gated and (interleaved or shift != 0):
        fault = "gated must be True if it is interleaved or has a shift"
    if fault is not None:
        raise ValueError(f"activation.{fault}; got {activation}.")
    # Dynamo keeps a comparison of sizes symbolic through `bool`, but not through a branch.
    gated, interleaved = [True if each else False for each in (gated, interleaved)]  # noqa: SIM210
    return Activation(function, gated, interleaved, limit, alpha, shift)

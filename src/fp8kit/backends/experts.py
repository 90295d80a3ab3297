"""The arguments of the kernels that take tokens to their experts and back.

A slot is one choice of one token, and has the number `token * top_k + choice`. Each slot has one
row in the experts' products.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from fp8kit.activations import Activation
from fp8kit.scales import Scaling


class Order(NamedTuple):
    """The slots sorted by expert, stably, with those that have none last. All are int32."""

    offsets: Tensor  # each expert's end row
    slots: Tensor  # of each row
    rows: Tensor  # of each slot


class Routing(NamedTuple):
    expert_ids: Tensor  # [tokens, top_k]
    expert_map: Tensor | None
    experts: int
    order: Order | None = None
    # The sort can list the tiles of this many rows too, for the products that have that height.
    table: Tensor | None = None
    tile_rows: int = 0

    @property
    def slot_count(self) -> int:
        return self.expert_ids.shape[0] * self.expert_ids.shape[1]

    @property
    def offsets(self) -> Tensor:
        assert self.order is not None
        return self.order.offsets

    @property
    def slots(self) -> Tensor:
        assert self.order is not None
        return self.order.slots


class ExpertRows(NamedTuple):
    """Where the input of an experts' product is written: as floats, or as codes and scales.

    A block lies within one row. Rows with no expert are not written.
    """

    data: Tensor
    scale: Tensor | None = None
    scaling: Scaling | None = None
    static_scale: Tensor | None = None  # for each expert; each row then gets one scale


class Activated(NamedTuple):
    """The first product is rounded to `dtype`, and so is its activation before it is written."""

    activation: Activation
    dtype: torch.dtype
    out: ExpertRows


class Maxima(NamedTuple):
    """The largest finite magnitude in each row, times its factors, and in each group's columns."""

    rows: Tensor
    columns: Tensor


class ActivationGradients(NamedTuple):
    product: Tensor  # the gradient of the activation's input
    weighed: Tensor | None  # the activation times its slot's weight, for the next weight's gradient
    weights: Tensor | None  # float32 [tokens, top_k], the gradient of the router's weights
    # The `Maxima` of the first two. A backend whose quantiser has no use for them writes none.
    product_rows: Tensor | None = None
    product_columns: Tensor | None = None
    weighed_columns: Tensor | None = None

    @property
    def maxima(self) -> tuple[Maxima | None, Maxima | None]:
        """Of the second, only the columns are known."""
        rows, *columns = self[3:]
        first, second = [
            None if rows is None or each is None else Maxima(rows, each) for each in columns
        ]
        return first, second

"""From a mask, as PyTorch's attention takes one, to the options of `attention`."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

_HIDDEN = -9000  # diffusers adds -10000, rounded to the model's type


class Pattern(NamedTuple):
    keys: int  # none is seen after so many, as in a static cache
    options: dict[str, Any]


def pattern_of(mask: Tensor, batch: int, queries: int, keys: int) -> Pattern | str:
    """Or why the mask has none. It waits for the device."""
    mask = mask[(None,) * (4 - mask.ndim)][..., :keys]
    is_seen = (mask if mask.dtype == torch.bool else mask == 0).expand(-1, -1, -1, keys)
    if mask.dtype != torch.bool and not (is_seen | (mask < _HIDDEN)).all():
        return "its mask adds a bias"
    counts, first = is_seen.sum(3), is_seen.view(torch.uint8).argmax(3)
    end = keys - is_seen.flip(3).view(torch.uint8).argmax(3)
    sees = counts > 0
    if mask.dtype != torch.bool and not sees.flatten(1).any(1).all():
        return "its mask adds as much to all of a sequence's keys, which hides none"
    starts = first.masked_fill(~sees, keys).amin((1, 2), keepdim=True)
    ends = end.masked_fill(~sees, 0).amax((1, 2), keepdim=True)

    def is_range(own_first: Tensor, own_end: Tensor) -> bool:
        is_right = counts == (own_end - own_first).clamp(min=0)
        return bool((is_right & (~sees | ((first == own_first) & (end == own_end)))).all())

    bounds = {
        "key_starts": starts.flatten().expand(batch),
        "key_ends": ends.flatten().expand(batch),
    }
    if is_range(starts, ends):
        return Pattern(keys, bounds)
    rows = torch.arange(queries, device=mask.device)
    ahead = int((end - rows).masked_fill(~sees, -queries).max())  # the keys that the first row has
    window = int((rows + ahead - first).masked_fill(~sees, 1).max())
    own_ends = rows + ahead
    if queries + ahead - 1 <= keys and is_range(
        starts.maximum(own_ends - window), ends.minimum(own_ends)
    ):
        # A window that hides nothing is left out, since each number gets a replay of its own.
        hides = bool((own_ends - window > starts).any())
        options = {"causal": True, "window": window if hides else None}
        return Pattern(queries + ahead - 1, options | bounds)
    return "its mask is more than a causal window over a range of keys"

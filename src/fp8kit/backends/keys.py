"""An indexer's keys and windows as backends take them, and the layout of a paged cache."""

from __future__ import annotations

from typing import NamedTuple, cast

import torch
from torch import Tensor

SCALE_BYTES = 4
LARGEST_GRAIN = 16  # bytes in the widest load


class Keys(NamedTuple):
    """`codes` is [pages, P, D]. Without a table there is one page, which holds every key.

    `scales` is float32 [pages, P], or their bytes, [pages, P, 4], where those are not aligned.
    """

    codes: Tensor
    scales: Tensor
    preshuffled: bool = False
    table: Tensor | None = None  # [sequences, pages of each]

    @property
    def capacity(self) -> int:
        """How many keys a sequence can have."""
        return self.codes.shape[1] * (1 if self.table is None else self.table.shape[1])

    def suit_tma(self, tile: int) -> bool:
        """Whether Hopper's copy engine can fetch so many keys, and their scales, as two boxes."""
        codes, scales = self.codes, self.scales
        if self.preshuffled or not codes.numel() or scales.dtype != torch.float32:
            return False
        in_one_page = self.table is None or codes.shape[1] % tile == 0
        apart = codes.stride(1) >= codes.shape[2] and (codes.shape[0] == 1 or codes.stride(0) > 0)
        # Pages of aligned codes keep their scales aligned too.
        scales_fit = scales.stride(1) == 1 and scales.data_ptr() % LARGEST_GRAIN == 0
        return in_one_page and apart and scales_fit and grain_of(codes) == LARGEST_GRAIN


class Windows(NamedTuple):
    """The keys that each query sees. Neither bound has been clamped.

    Without `starts`, `ends` has each sequence's length, and its queries are its last tokens.
    """

    starts: Tensor | None
    ends: Tensor


def keys_in_cache(
    cache: Tensor, dtype: torch.dtype, preshuffled: bool, table: Tensor | None = None
) -> Keys:
    """Views of a cache, [pages, P, 1, D + 4]. A page holds its P * D codes and then P scales."""
    pages, page_size, _, entry_bytes = cache.shape
    depth, start = entry_bytes - SCALE_BYTES, cache.storage_offset()
    page_stride = cache.stride(0) if pages > 1 else 0
    codes = cache.as_strided((pages, page_size, depth), (page_stride, depth, 1), start)
    scales = cache.as_strided(
        (pages, page_size, SCALE_BYTES), (page_stride, SCALE_BYTES, 1), start + page_size * depth
    )
    if grain_of(scales) >= SCALE_BYTES:
        scales = scales.view(torch.float32)[..., 0]
    return Keys(codes.view(dtype), scales, preshuffled, table)


def grain_of(codes: Tensor) -> int:
    """The most bytes, 16, 4 or 1, that every load along the last axis can take."""
    *strides, last_stride = codes.stride()
    places = codes.data_ptr() | cast(int, codes.storage_offset()) | codes.shape[-1]
    for stride in strides:
        places |= stride
    grains = (grain for grain in (LARGEST_GRAIN, 4) if places % grain == 0)
    return next(grains, 1) if last_stride == 1 else 1

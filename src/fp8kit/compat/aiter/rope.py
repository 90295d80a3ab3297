"""RoPE and the norm of each head, in float32, for the calls that fuse them with FP8."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from fp8kit.checks import OUTPUT_DTYPES, check_shape, check_tensor_on, checked_number
from fp8kit.compat.aiter.sequences import check_indices


class Rotation(NamedTuple):
    """`cos` and `sin` are [T, pairs], or with `is_per_element` [T, 2 * pairs]."""

    cos: Tensor
    sin: Tensor
    is_neox: bool
    is_per_element: bool = False

    def __call__(self, x: Tensor) -> Tensor:
        """Turns the first columns of each head of `x` [T, heads, D]."""
        width = self.cos.shape[1] * (1 if self.is_per_element else 2)
        if width > x.shape[2] or width % 2:
            raise ValueError(
                f"cos and sin must turn whole pairs of a head of {x.shape[2]}; got {width} columns."
            )
        x, cos, sin = x.detach().float(), self.cos[:, None].float(), self.sin[:, None].float()
        a, b = self._halves(x[..., :width])
        cosines, sines = [self._halves(y) if self.is_per_element else (y, y) for y in (cos, sin)]
        pairs = [a * cosines[0] - b * sines[0], b * cosines[1] + a * sines[1]]
        turned = torch.cat(pairs, -1) if self.is_neox else torch.stack(pairs, -1).flatten(-2)
        return torch.cat([turned, x[..., width:]], -1)

    def _halves(self, x: Tensor) -> tuple[Tensor, Tensor]:
        half = x.shape[-1] // 2
        return (x[..., :half], x[..., half:]) if self.is_neox else (x[..., ::2], x[..., 1::2])


def table_rows(name: str, table: Tensor, positions: Tensor) -> Tensor:
    """Of [positions, ..., columns]. Padding may have any position, so those are clamped."""
    check_tensor_on(name, table, OUTPUT_DTYPES, "the tokens", positions.device)
    if table.ndim < 2 or len(table) == 0 or table.numel() != len(table) * table.shape[-1]:
        raise ValueError(f"{name} must have a row for each position; got {tuple(table.shape)}.")
    return table.detach().flatten(1)[positions.clamp(0, len(table) - 1)]


def checked_positions(name: str, positions: Tensor, offsets: Tensor | None, x: Tensor) -> Tensor:
    """One for each token of `x`, which may come as a single row."""
    if isinstance(positions, Tensor) and positions.shape == (1, len(x)):
        positions = positions[0]
    check_indices(name, positions, len(x), x.device)
    if offsets is None:
        return positions
    return positions + checked_positions("The offsets", offsets, None, x)


def split_tables(
    names: tuple[str, str], cos: Tensor, sin: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor]:
    rows = table_rows(names[0], cos, positions), table_rows(names[1], sin, positions)
    check_shape(names[1], sin, cos.shape, f"as {names[0]} has")
    return rows


def joined_table(name: str, table: Tensor, positions: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """From rows of `width`, the cosines and then the sines."""
    rows = table_rows(name, table, positions)
    if rows.shape[-1] != width or width % 2:
        raise ValueError(f"{name} must have rotary_dim columns, {width}; got {rows.shape[-1]}.")
    return rows[..., : width // 2], rows[..., width // 2 :]


def head_norm(name: str, x: Tensor, weight: Tensor, eps: float, adds_one: bool) -> Tensor:
    check_tensor_on(name, weight, OUTPUT_DTYPES, "qkv", x.device)
    check_shape(name, weight, x.shape[2:], "one for each element of a head")
    x, factors = x.detach().float(), weight.detach().float() + int(adds_one)
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + checked_number("eps", eps)) * factors

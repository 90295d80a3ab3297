"""Making and reading shuffled weights.

A tile is 16 bytes wide whatever the type, so wider elements are shuffled as their bytes.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fp8kit import preshuffle
from fp8kit.blocks import ceil_div
from fp8kit.checks import check_tensor
from fp8kit.compat.aiter.layouts import BYTE_SCALES, MFMA_SCALES, laid_out
from fp8kit.compat.marked import unmarked
from fp8kit.compat.scale_marks import check_layout, mark_layout
from fp8kit.compat.shuffle_marks import check_not_shuffled, mark_shuffled

GATE_TILE = 16


def shuffle_weight(
    x: Tensor,
    layout: Sequence[int] = (16, 16),
    use_int4: bool = False,
    is_guinterleave: bool = False,
    gate_up: bool = False,
    pad_k_to: int = 0,
) -> Tensor:
    """A copy of `x` [..., N, K] in the (16, 16) layout, marked `is_shuffled`.

    N must be a multiple of 16 and K of 32. `pad_k_to` first pads K with zeros to that multiple.
    With both `is_guinterleave` and `gate_up`, the gates and ups alternate in tiles of 16 rows.
    Other layouts and `use_int4` raise. The result is a subclass of Tensor, so that a call that
    reads plain order can refuse its copies.
    """
    _check_weight(x)
    _check_options(layout, use_int4, pad_k_to)
    k = x.shape[-1]
    padded_k = ceil_div(k, pad_k_to) * pad_k_to if pad_k_to else k
    _check_whole_tiles("x", (*x.shape[:-1], padded_k))

    codes = _bytes_of(x)
    if is_guinterleave and gate_up:
        codes = interleaved("x", codes)
    if padded_k != k:
        codes = torch.nn.functional.pad(codes, (0, (padded_k - k) * x.element_size()))
    shuffled = _from_bytes(preshuffle.shuffle(codes), x.dtype)
    shuffled = mark_shuffled(shuffled, bool(is_guinterleave and gate_up))
    if pad_k_to:
        shuffled.aiter_original_k = k  # type: ignore[attr-defined]
        shuffled.aiter_padded_k = padded_k  # type: ignore[attr-defined]
    return shuffled


def shuffle_weight_a16w4(src: Tensor, NLane: int, gate_up: bool) -> Tensor:
    return shuffle_weight(src, (NLane, 16), is_guinterleave=True, gate_up=gate_up)


def shuffle_scale(
    src: Tensor | None,
    experts_cnt: int | None = None,
    is_guinterleave: bool = False,
    gate_up: bool = False,
) -> Tensor | None:
    """E8M0 scales [E * N, K / 32], swizzled for `fused_moe`. Float32 ones and None stay so.

    The flags must be those that the weight was shuffled with.
    """
    if src is None or (isinstance(src, Tensor) and src.dtype == torch.float32):
        return src
    check_tensor("src", src, BYTE_SCALES)
    if src.ndim != 2:
        raise ValueError(f"src must have shape (E * N, K / 32); got {tuple(src.shape)}.")
    check_layout("src", src, "plain")
    if not is_guinterleave:
        return laid_out(src, "swizzled")
    if experts_cnt is None or experts_cnt < 1 or src.shape[0] % (experts_cnt * 32):
        raise ValueError(
            f"experts_cnt must divide the {src.shape[0]} rows of src into multiples of 32; "
            f"got {experts_cnt!r}."
        )
    codes = src.view(torch.uint8).unflatten(0, (experts_cnt, -1))
    codes = interleaved("src", codes) if gate_up else codes
    return mark_layout(MFMA_SCALES.apply(codes.flatten(0, 1).view(src.dtype)), "swizzled")


def shuffle_scale_a16w4(src: Tensor, experts_cnt: int, gate_up: bool) -> Tensor | None:
    return shuffle_scale(src, experts_cnt, True, gate_up)


def e8m0_shuffle(scale: Tensor | None) -> Tensor | None:
    return shuffle_scale(scale)


def interleaved(name: str, x: Tensor) -> Tensor:
    """[..., 2I, K], with 16 rows of the first half and 16 of the second in turn."""
    if x.shape[-2] % (2 * GATE_TILE):
        raise ValueError(
            f"{name} must have a multiple of {2 * GATE_TILE} rows to interleave its gates and ups; "
            f"got {x.shape[-2]}."
        )
    return torch.unflatten(x, -2, (2, -1, GATE_TILE)).transpose(-4, -3).flatten(-4, -2)


def check_shuffled(name: str, weight: Tensor) -> None:
    """Whether `weight` [N, K] can have come from `shuffle_weight`."""
    _check_whole_tiles(name, weight.shape)
    if not weight.is_contiguous():
        raise ValueError(
            f"{name} must be contiguous, as shuffle_weight returns it, because slicing or "
            f"transposing breaks its tiles; got strides {weight.stride()}."
        )


def unshuffled(weight: Tensor) -> Tensor:
    codes = _bytes_of(weight)
    return _from_bytes(preshuffle.unshuffle(codes, codes.shape), weight.dtype)


def _bytes_of(x: Tensor) -> Tensor:
    # Flat, because PyTorch cannot change the element size of an empty matrix.
    codes = unmarked(x).detach().contiguous().view(x.numel()).view(torch.uint8)
    return codes.view(*x.shape[:-1], x.shape[-1] * x.element_size())


def _from_bytes(codes: Tensor, dtype: torch.dtype) -> Tensor:
    if codes.numel() == 0:
        return codes.new_empty((*codes.shape[:-1], codes.shape[-1] // dtype.itemsize), dtype=dtype)
    return codes.view(dtype)


def _check_weight(x: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a torch.Tensor; got {type(x).__name__}.")
    if x.element_size() not in (1, 2, 4):
        raise TypeError(f"x must have elements of 1, 2 or 4 bytes; got {x.dtype}.")
    if x.ndim < 2:
        raise ValueError(f"x must have shape (..., N, K); got {tuple(x.shape)}.")
    check_not_shuffled("x", x, "No product reads a weight that is shuffled twice.")


def _check_options(layout: Sequence[int], use_int4: bool, pad_k_to: int) -> None:
    if not isinstance(layout, (tuple, list)) or tuple(layout) != (16, 16):
        raise ValueError(f"layout must be (16, 16), the only one supported; got {layout!r}.")
    if use_int4:
        raise ValueError(f"use_int4 must be False, as its layout is not supported; got {use_int4}.")
    if not isinstance(pad_k_to, int) or pad_k_to < 0:
        raise ValueError(f"pad_k_to must be a positive integer, or 0 for none; got {pad_k_to!r}.")


def _check_whole_tiles(name: str, shape: Sequence[int]) -> None:
    if preshuffle.padded_shape(shape) != tuple(shape):
        raise ValueError(
            f"{name} must have N a multiple of 16 and K a multiple of 32, because the shuffled "
            f"layout holds whole tiles; got N = {shape[-2]} and K = {shape[-1]}. shuffle_weight's "
            "pad_k_to pads K, and plain weights may have any shape."
        )

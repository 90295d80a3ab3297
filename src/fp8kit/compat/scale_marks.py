"""The mark that tells how a matrix of scales lies in memory, where its strides do not.

AITER transposes and swizzles scales under the shape and strides of a plain matrix. As for shuffled
weights, both the tensor and its memory are marked.
"""

from __future__ import annotations

from typing import Literal

import torch
from torch import Tensor

Layout = Literal["plain", "transposed", "swizzled"]

_READERS = {
    "plain": "Quantise with transpose_scale=True, or pass scale.t().contiguous().t().",
    "transposed": "gemm_a8w8_blockscale_bpreshuffle reads those of transpose_scale=True, and "
    "scale.view(G, M).t() gives them true strides.",
    "cut": "A slice of transposed or swizzled scales does not hold those of its rows.",
    "swizzled": "Quantise without shuffling the scales.",
}


def mark_layout(scale: Tensor, layout: Layout) -> Tensor:
    """For new scales: use what it returns."""
    if torch.compiler.is_compiling():  # Dynamo cannot mark one of an operator's several results
        scale = scale.view(scale.shape)
    _mark(scale, layout)
    return scale


def mark_written(out: Tensor, layout: Layout) -> Tensor:
    """For a caller's tensor, which Dynamo may be unable to mark."""
    if not torch.compiler.is_compiling() or layout != "plain" or hasattr(out, "scale_layout"):
        _mark(out, layout)
    return out


def _mark(scale: Tensor, layout: Layout) -> None:
    scale.scale_layout = layout  # type: ignore[attr-defined]
    # A compiler gives the memory to other tensors later, and a workspace holds others already.
    if not torch.compiler.is_compiling() and scale.untyped_storage().nbytes() == scale.nbytes:
        scale.untyped_storage().scale_layout = layout  # type: ignore[attr-defined]


def marked_layout(scale: Tensor) -> str | None:
    """A tensor's own mark decides, if it has one."""
    if hasattr(scale, "scale_layout"):
        return str(scale.scale_layout)
    if not torch.compiler.is_compiling():
        return _layout_of_memory(scale)
    base = scale._base
    if base is None or not hasattr(base, "scale_layout"):
        return None
    return _of_part(base.scale_layout, scale.numel() == base.numel())


def _layout_of_memory(scale: Tensor) -> str | None:
    memory = scale.untyped_storage()
    return _of_part(getattr(memory, "scale_layout", None), memory.nbytes() == scale.nbytes)


def _of_part(layout: str | None, is_whole: bool) -> str | None:
    return layout if is_whole or layout in (None, "plain") else "cut"


def check_layout(name: str, scale: Tensor, needed: Layout) -> None:
    """Other strides than a contiguous tensor's are true, and so are those of a whole vector."""
    if scale.ndim < 2 or scale.shape[-1] <= 1 or not scale.is_contiguous():
        return
    layout = marked_layout(scale)
    if scale.numel() == scale.shape[-1] and layout != "cut":
        return
    if layout is None and torch.compiler.is_compiling():
        _traced_check(scale, name, needed)
    _check(name, layout, needed)


def _check(name: str, layout: str | None, needed: str) -> None:
    if layout is not None and layout != needed:
        raise ValueError(
            f"{name} must hold {needed} scales; got {layout} ones. {_READERS[layout]} If you have "
            f"rewritten them since, set {name}.scale_layout = {needed!r}."
        )


def _check_memory(scale: Tensor, name: str, needed: str) -> None:
    # Memory that held plain scales may be reused for the graph's own transposed copy of others.
    if needed == "plain":
        _check(name, _layout_of_memory(scale), needed)


_traced_check = torch.library.custom_op("fp8kit::check_layout", _check_memory, mutates_args=())
_traced_check.register_fake(lambda *_: None)
torch.fx.has_side_effect(torch.ops.fp8kit.check_layout.default)  # or it would be dropped as unused

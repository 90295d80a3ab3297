"""The mark that tells how a matrix of scales lies in memory, where its strides do not.

AITER transposes and swizzles scales under the shape and strides of a plain matrix. True strides
would not do: its callers view such scales as [G, M], and vLLM declares them contiguous to the
compiler. So the tensor and its memory are marked, and `LaidOutScales` marks the copies.
"""

from __future__ import annotations

from typing import Literal

import torch
from torch import Tensor

from fp8kit.compat.marked import Effect, Marked, adopt, as_marked, mark_memory, order_of_memory

Layout = Literal["plain", "transposed", "swizzled"]

_READERS = {
    "plain": "Quantise with transpose_scale=True, or pass scale.t().contiguous().t().",
    "transposed": "gemm_a8w8_blockscale_bpreshuffle reads those of transpose_scale=True, and "
    "scale.view(G, M).t() gives them true strides.",
    "cut": "A slice of transposed or swizzled scales does not hold those of its rows, nor does "
    "what is joined, padded or transposed from them.",
    "swizzled": "Quantise without shuffling the scales.",
}


class LaidOutScales(Marked):
    """Scales that are transposed or swizzled, or were cut from such."""

    scale_layout: str
    scale_columns: int  # G, of [M, G]

    def pass_on(self, result: Tensor, effect: Effect) -> Tensor:
        is_whole = result.numel() == self.numel() and result.is_contiguous()
        is_in_order = effect in ("keeps", "computes") or (effect == "indexes" and is_whole)
        if effect == "joins" and getattr(self, "scale_layout", None) == "swizzled":
            is_in_order = result.shape[-1] == self.shape[-1]  # whole rows of tiles
        layout = self._layout_of_copy(is_in_order, effect == "transposes")
        return result if layout is None else _marked(result, layout, self.scale_columns)

    def copied_to(self, target: Tensor, is_in_order: bool) -> None:
        layout = self._layout_of_copy(is_in_order, False)
        if layout is not None:
            _mark_callers(target, layout, self.scale_columns)

    def overwritten_by(self, source: object) -> None:
        """Only the memory keeps its mark, which can refuse a call but never chooses a layout."""
        if getattr(source, "scale_layout", None) == "plain":
            mark_written(self, "plain")
        elif not torch.compiler.is_compiling():
            vars(self).pop("scale_layout", None)

    def _layout_of_copy(self, is_in_order: bool, is_transposition: bool) -> str | None:
        layout: str | None = getattr(self, "scale_layout", None)
        if layout == "plain" or layout is None:
            return None
        if is_in_order:
            return layout
        has_g_rows = (
            layout == "transposed" and self.ndim > 1 and self.shape[0] == self.scale_columns
        )
        if has_g_rows and (is_transposition or self.shape[-1] != self.scale_columns):
            return None  # viewed as [G, M], they lie where their strides say
        is_undone_by_hand = layout == "swizzled" and is_transposition and self.ndim > 3
        return None if is_undone_by_hand else "cut"


torch.serialization.add_safe_globals([LaidOutScales])


def mark_layout(scale: Tensor, layout: Layout) -> Tensor:
    """For new scales: use what it returns."""
    if torch.compiler.is_compiling():  # Dynamo cannot mark one of an operator's several results
        scale = scale.view(scale.shape)
    mark_memory(scale, layout)
    if layout != "plain":
        return _marked(scale, layout, scale.shape[-1])
    scale.scale_layout = layout  # type: ignore[attr-defined]
    return scale


def mark_written(out: Tensor, layout: Layout, columns: int = 0) -> Tensor:
    """For a caller's tensor, which Dynamo may be unable to mark."""
    if not torch.compiler.is_compiling() or layout != "plain" or hasattr(out, "scale_layout"):
        _mark_callers(out, layout, columns)
    return out


def _marked(scale: Tensor, layout: str, columns: int) -> Tensor:
    marked = as_marked(scale, LaidOutScales)
    marked.scale_layout, marked.scale_columns = layout, columns
    return marked


def _mark_callers(out: Tensor, layout: str, columns: int) -> None:
    if layout != "plain":
        adopt(out, LaidOutScales)
        out.scale_columns = columns  # type: ignore[attr-defined]
    out.scale_layout = layout  # type: ignore[attr-defined]
    mark_memory(out, layout)


def _marked_layout(scale: Tensor) -> str | None:
    """A tensor's own mark decides, if it has one."""
    if hasattr(scale, "scale_layout"):
        return str(scale.scale_layout)
    if not torch.compiler.is_compiling():
        return _layout_of_memory(scale)
    base = None if isinstance(scale, Marked) else scale._base  # Dynamo refuses that of a subclass
    if base is None or not hasattr(base, "scale_layout"):
        return None
    return _of_part(base.scale_layout, scale.numel() == base.numel())


def _layout_of_memory(scale: Tensor) -> str | None:
    layout, is_whole = order_of_memory(scale)
    return _of_part(layout, is_whole) if layout in _READERS else None


def _of_part(layout: str | None, is_whole: bool) -> str | None:
    return layout if is_whole or layout in (None, "plain") else "cut"


def check_layout(name: str, scale: Tensor, needed: Layout) -> None:
    """Other strides than a contiguous tensor's are true, and so are those of a whole vector."""
    if getattr(scale, "scale_layout", None) == needed:
        return
    check_not_cut(name, scale, needed)
    if scale.ndim < 2 or scale.shape[-1] <= 1 or not scale.is_contiguous():
        return
    layout = _marked_layout(scale)
    if scale.numel() == scale.shape[-1] and layout != "cut":
        return
    if layout is None and torch.compiler.is_compiling():
        _traced_check(scale, name, needed)
    _check(name, layout, needed)


def check_not_cut(name: str, scale: Tensor, needed: Layout) -> None:
    """No strides make those true. With one scale in a row, though, transposing changed nothing."""
    if getattr(scale, "scale_layout", None) == "cut" and getattr(scale, "scale_columns", 0) != 1:
        _check(name, "cut", needed)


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

"""The FP8 codes and the scale behind a product's operand, in the card's own format.

OCP to FNUZ is exact. From FNUZ to OCP, activations, and weights that use FNUZ's range above 224,
round their smallest values by at most 2^-10 times their scale. The graph's own FP8 inputs stay as
they are, and are decoded.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fp8kit.backends.epilogues import Encoding, Epilogue
from fp8kit.checks import OUTPUT_DTYPES
from fp8kit.devices import architecture_of
from fp8kit.encoding import decode, encode, is_usable_scale
from fp8kit.formats import FORMATS, Format, find_format
from fp8kit.onnx.fusion.editing import Editor
from fp8kit.onnx.graph import Node, first_of
from fp8kit.onnx.operators import kernel_for
from fp8kit.onnx.operators.casts import numbers
from fp8kit.onnx.operators.quantization import scale_shape
from fp8kit.onnx.tensors import torch_dtype
from fp8kit.ops.gemm.epilogue import finish

# These only move elements, so they give the same before and after a scale that all share.
_VIEWS = ("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Expand")
_MOST_VIEWS_IN_A_ROW = 8


@dataclass(frozen=True, eq=False)
class Operand:
    """What a DequantizeLinear stands for."""

    codes: str
    format: Format
    scale: Tensor  # float32; it has no axes if there is one for the whole tensor
    axis: int
    block_size: int
    dtype: torch.dtype  # of its values, as the session computes them


@dataclass(frozen=True)
class Encode:
    """The kernel of a QuantizeLinear."""

    encoding: Encoding

    def __call__(self, x: Tensor) -> Tensor:
        source = x if x.is_floating_point() else x.float()
        return finish(source, Epilogue(encoding=self.encoding), None).either


@dataclass(frozen=True)
class Decode:
    """The kernel of a DequantizeLinear with one scale."""

    scale: float
    dtype: torch.dtype

    def __call__(self, codes: Tensor) -> Tensor:
        return (codes.float() * self.scale).to(self.dtype)


class Operands:
    """It adds the nodes that make the codes, once for all the products that share them."""

    def __init__(self, editor: Editor) -> None:
        self.editor, self.architecture = editor, architecture_of(editor.device)
        self._placed: dict[str, Operand] = {}
        self._encoded: dict[tuple[str, Encoding], str] = {}

    def stated(self, name: str, depth: int = 0) -> Operand | None:
        """As the file has it; None unless it is FP8 with known scales. This changes nothing."""
        editor = self.editor
        if (view := editor.maker(name, *_VIEWS)) and depth < _MOST_VIEWS_IN_A_ROW:
            inner = self.stated(view.inputs[0], depth + 1)
            return None if inner is None else self._through(view, inner)
        if (node := editor.maker(name, "DequantizeLinear")) is None:
            return None
        scale, fmt = _plain_scale(editor, node), _format_of(editor, node.inputs[0])
        if scale is None or fmt is None:
            return None
        stated = node.attributes.get("output_dtype")
        dtype = torch_dtype(stated) if stated else editor.constants[node.inputs[1]].dtype
        if dtype not in OUTPUT_DTYPES:
            return None
        operand = Operand(
            node.inputs[0],
            fmt,
            scale,
            node.attributes.get("axis", 1),
            node.attributes.get("block_size", 0),
            editor.float_dtype if dtype == torch.float32 else dtype,
        )
        codes = editor.constants.get(operand.codes)
        return operand if codes is None or scale.ndim == 0 else _on_constant(operand, codes)

    def placed(self, name: str) -> Operand:
        """A stated operand, whose `codes` the graph now has."""
        if name not in self._placed:
            self._placed[name] = self._place(name)
        return self._placed[name]

    def _through(self, view: Node, inner: Operand) -> Operand | None:
        codes = self.editor.constants.get(inner.codes)
        if inner.scale.ndim == 0:
            return inner
        if view.op != "Transpose" or codes is None:
            return None
        order = view.attributes.get("perm") or range(codes.ndim)[::-1]
        order = [axis % codes.ndim for axis in order]
        scale = inner.scale.permute(order) if inner.block_size else inner.scale
        return replace(inner, scale=scale, axis=order.index(inner.axis))

    def _place(self, name: str) -> Operand:
        editor = self.editor
        if view := editor.maker(name, *_VIEWS):
            inner = self.placed(view.inputs[0])
            operand = self._through(view, inner)
            assert operand is not None
            inputs = [editor.constants.get(each) for each in (inner.codes, *view.inputs[1:])]
            if view.op == "Expand" or any(each is None for each in inputs):
                return replace(operand, codes=editor.repeat_on(view, inner.codes))
            moved = first_of(kernel_for(view)(*inputs))
            return replace(operand, codes=editor.new_constant(name, moved))

        operand = self.stated(name)
        assert operand is not None
        own = operand.format
        if self.architecture.fp8_units:
            own = find_format(own.kind, self.architecture.fnuz)
        if operand.codes in editor.constants:
            return self._constant_in(own, operand)
        node = editor.maker(operand.codes, "QuantizeLinear")
        scale = None if node is None else _plain_scale(editor, node)
        if node is None or scale is None or scale.ndim or not _rounds_as_kernels_do(node):
            return operand
        # FNUZ holds every OCP value at half its size. OCP holds FNUZ's at the same size, but for
        # the last bit of the very smallest.
        factor = 2 if own.fnuz and not operand.format.fnuz else 1
        encoding = Encoding(own.dtype, float(scale) * factor, operand.format.max_value / factor)
        codes = self._encode(node.inputs[0], encoding, node.name)
        return replace(operand, codes=codes, format=own, scale=operand.scale * factor)

    def _constant_in(self, own: Format, operand: Operand) -> Operand:
        if own is operand.format:
            return operand
        values = decode(self.editor.constants[operand.codes])
        if values.isinf().any():  # which FNUZ lacks
            return operand
        has_twins = not (values.abs() > operand.format.top).any()
        factor = 2.0 if own.fnuz else 0.5 if has_twins else 1.0
        codes = self.editor.new_constant(operand.codes, encode(values / factor, own))
        return replace(operand, codes=codes, format=own, scale=operand.scale * factor)

    def _encode(self, name: str, encoding: Encoding, label: str, depth: int = 0) -> str:
        """As early as it can be, where the kernel that makes the values may take it over."""
        editor = self.editor
        if (name, encoding) not in self._encoded:
            view = editor.maker(name, *_VIEWS) if depth < _MOST_VIEWS_IN_A_ROW else None
            if view and editor.only_reader(name):
                codes = editor.repeat_on(
                    view, self._encode(view.inputs[0], encoding, label, depth + 1)
                )
            else:
                codes = editor.new_name(name)
                editor.add(Node("Encode", label, [name], [codes], kernel=Encode(encoding)))
            self._encoded[name, encoding] = codes
        return self._encoded[name, encoding]


def _plain_scale(editor: Editor, node: Node) -> Tensor | None:
    """The scale of a Q or DQ, if it is a known, usable one with no zero point beside it."""
    scale, *zero_point = (editor.constants.get(name) for name in node.inputs[1:] if name)
    if scale is None or any(each is None or numbers(each).any() for each in zero_point):
        return None
    scale = numbers(scale).float()
    # With room for the factor between the two encodings.
    if not scale.numel() or not (is_usable_scale(scale * 2) & is_usable_scale(scale / 2)).all():
        return None
    return scale.reshape(()) if scale.numel() == 1 else scale


def _rounds_as_kernels_do(quantizer: Node) -> bool:
    """They divide in float32, and saturate."""
    precision = quantizer.attributes.get("precision")
    in_float32 = not precision or torch_dtype(precision) == torch.float32
    return in_float32 and bool(quantizer.attributes.get("saturate", 1))


def _format_of(editor: Editor, codes: str) -> Format | None:
    dtype = editor.constants[codes].dtype if codes in editor.constants else editor.fed_dtype(codes)
    if node := editor.maker(codes, "QuantizeLinear"):
        zero_point = editor.constants.get(node.inputs[-1]) if len(node.inputs) == 3 else None
        stated = node.attributes.get("output_dtype")
        dtype = torch_dtype(stated) if stated else None if zero_point is None else zero_point.dtype
    return None if dtype is None else FORMATS.get(dtype)


def _on_constant(operand: Operand, codes: Tensor) -> Operand | None:
    """With an axis from 0. Scales that do not fit are left for DequantizeLinear to refuse."""
    if not -codes.ndim <= operand.axis < codes.ndim:
        return None
    operand = replace(operand, axis=operand.axis % codes.ndim)
    needed = scale_shape(codes.shape, operand.axis, operand.block_size)
    return operand if operand.scale.shape == needed else None

"""Conv on two FP8 operands becomes fp8kit's convolution."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fp8kit.backends.epilogues import Pair, Results, Scaled, Window
from fp8kit.checks import check_shape
from fp8kit.onnx.fusion.editing import Editor
from fp8kit.onnx.fusion.heads import Head, Tail
from fp8kit.onnx.fusion.operands import Operands
from fp8kit.onnx.graph import Node
from fp8kit.onnx.operators.windows import window_over
from fp8kit.ops.conv.conv2d import channels_last, convolve, result_shape
from fp8kit.ops.conv.windows import check_channels, check_fit


@dataclass(eq=False)
class Convolution(Head):
    """Its inputs are the codes of the image and of the weight, and a bias that is no constant."""

    x_scale: Tensor
    weight_scale: Tensor
    bias: Tensor | None
    attributes: dict[str, Any]
    dtype: torch.dtype

    takes_residual_codes = True

    def run(self, inputs: Sequence[Tensor], tail: Tail) -> Results | None:
        x, weight, *given_bias = inputs
        bias, is_flat = next(iter(given_bias), self.bias), weight.ndim == 3
        window = window_of(self.attributes, x.shape, weight.shape)
        check_channels(x.shape, weight.shape, window.groups, weight.ndim - 2)
        check_fit(x.shape, weight.shape, window)
        if is_flat:
            x, weight = x.unsqueeze(2), weight.unsqueeze(2)
        if bias is not None:
            check_shape("the bias", bias, weight.shape[:1], "one value for each output channel")
        shape, epilogue = result_shape(x, weight, window), tail.epilogue
        if not tail.fits((*shape[:2], *shape[2 + is_flat :])):
            return None
        if epilogue.residual is not None and is_flat:
            epilogue = epilogue._replace(residual=epilogue.residual.unsqueeze(2))
        out = convolve(
            Scaled(x, self.x_scale.expand(len(x))),
            Scaled(weight, self.weight_scale.expand(len(weight))),
            bias,
            window,
            epilogue,
            self.dtype if tail.wants_values else None,
        )
        return Results(*(each.squeeze(2) if is_flat and each is not None else each for each in out))


def window_of(
    attributes: dict[str, Any], x_shape: Sequence[int], weight_shape: Sequence[int]
) -> Window:
    """One spatial axis counts as the width."""
    settings = {
        name: attributes[name]
        for name in ("auto_pad", "pads", "strides", "dilations")
        if name in attributes
    }
    found = window_over(x_shape[2:], weight_shape[2:], **settings)
    if min(found.before + found.after) < 0 or min(found.dilations) < 1:
        raise ValueError(f"Pads must not be negative, nor dilations below 1; got {found}.")

    def pair(values: list[int], along_height: int) -> Pair:
        return (values[0], values[1]) if len(values) == 2 else (along_height, values[0])

    before, after, groups = pair(found.before, 0), pair(found.after, 0), attributes.get("group", 1)
    return Window(pair(found.strides, 1), before, after, pair(found.dilations, 1), groups)


def fuse_convolutions(editor: Editor, operands: Operands) -> None:
    for node in editor.nodes("Conv"):
        if not _suits_kernel(editor, operands, node):
            continue
        x, weight = (operands.placed(name) for name in node.inputs[:2])
        codes = editor.constants.get(weight.codes)
        if codes is None or codes.ndim not in (3, 4):
            continue
        codes = (
            channels_last(codes) if codes.ndim == 4 else channels_last(codes[:, :, None])[:, :, 0]
        )
        inputs, bias = [x.codes, editor.new_constant(weight.codes, codes)], None
        for name in filter(None, node.inputs[2:]):
            if name in editor.constants:
                bias = editor.constants[name].to(editor.device)
            else:
                inputs.append(name)
        scales = x.scale.to(editor.device), weight.scale.to(editor.device)
        kernel = Convolution(*scales, bias, node.attributes, x.dtype)
        fused = Node(
            "FP8Conv", node.name, inputs, node.outputs, kernel=kernel, fp8_nodes=(node.name,)
        )
        editor.replace([node], fused)


def _suits_kernel(editor: Editor, operands: Operands, node: Node) -> bool:
    """No scale may change along the sum."""
    x, weight = (operands.stated(name) for name in node.inputs[:2])
    if x is None or weight is None or weight.codes not in editor.constants or x.scale.ndim:
        return False
    return weight.scale.ndim == 0 or (weight.axis == 0 and not weight.block_size)

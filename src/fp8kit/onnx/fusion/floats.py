"""Nodes that stay in floats take what follows them too, mostly into cuBLAS's and cuDNN's calls."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fp8kit.backends.epilogues import Epilogue, Results
from fp8kit.onnx.fusion.convolutions import Convolution, window_of
from fp8kit.onnx.fusion.editing import Editor
from fp8kit.onnx.fusion.heads import Head, Tail
from fp8kit.onnx.graph import Kernel, Node, first_of
from fp8kit.onnx.operators import kernel_for
from fp8kit.onnx.runtime.narrowing import narrowed
from fp8kit.ops.conv.conv2d import result_shape
from fp8kit.ops.conv.pooling import max_pool
from fp8kit.ops.conv.windows import output_size

_RELU = Epilogue(activation="clip")
_CHANNEL_ALIGNMENT = 16


class Linear(Head):
    takes_bias = True
    takes_residual = takes_late_residual = takes_encoding = False

    def __init__(self) -> None:
        self._bias: Tensor | None = None

    def takes_activation(self, activation: Epilogue) -> bool:
        return False

    def run(self, inputs: Sequence[Tensor], tail: Tail) -> Results | None:
        x, weight = inputs
        if tail.bias is None:
            return Results(x @ weight)
        if x.ndim < 2 or not tail.fits((*x.shape[:-1], weight.shape[1])):
            return None
        if self._bias is None:
            self._bias = narrowed(tail.bias.flatten(), x.dtype)
        return Results(torch.nn.functional.linear(x, weight.T, self._bias))


@dataclass(eq=False)
class FloatConvolution(Head):
    """cuDNN's, unless that needs a second pass, for codes or for a 1x1 layer's bare bias."""

    node: Node
    plain: Kernel
    own: Convolution | None

    takes_late_residual = False

    def __post_init__(self) -> None:
        self.takes_encoding = self.own is not None

    def takes_activation(self, activation: Epilogue) -> bool:
        return activation == _RELU

    def run(self, inputs: Sequence[Tensor], tail: Tail) -> Results | None:
        residual = tail.epilogue.residual
        if self.own and tail.epilogue.encoding:
            return self.own.run(inputs, tail)
        if tail.epilogue.activation != "identity":
            return self._with_relu(inputs, tail)
        if self.own and inputs[2:] and inputs[0].is_cuda and inputs[1].shape[2:] == (1, 1):
            return self.own.run(inputs, tail)
        return Results(first_of(self.plain(*inputs))) if residual is None else None

    def _with_relu(self, inputs: Sequence[Tensor], tail: Tail) -> Results | None:
        x, weight, *bias = inputs
        window = window_of(self.node.attributes, x.shape, weight.shape)
        residual = tail.epilogue.residual
        has_cudnn = x.is_cuda and torch.version.cuda and torch.backends.cudnn.enabled
        if not (has_cudnn and bias and x.numel()) or window.before != window.after:
            return None
        if not tail.fits(result_shape(x, weight, window)):
            return None
        settings = bias[0], window.stride, window.before, window.dilation, window.groups
        x = x.contiguous(memory_format=torch.channels_last)
        if residual is None:
            return Results(torch.cudnn_convolution_relu(x, weight, *settings))
        residual = residual.contiguous(memory_format=torch.channels_last)
        return Results(torch.cudnn_convolution_add_relu(x, weight, residual, 1, *settings))


@dataclass(eq=False)
class MaxPool(Head):
    node: Node
    plain: Kernel

    takes_residual = takes_late_residual = False

    def takes_activation(self, activation: Epilogue) -> bool:
        return False

    def run(self, inputs: Sequence[Tensor], tail: Tail) -> Results | None:
        (x,), (height, width) = inputs, self.node.attributes["kernel_shape"]
        encoding, like_weight = tail.epilogue.encoding, (1, 1, height, width)
        if x.ndim == 4 and x.numel() and x.stride(1) == 1 and x.dtype.itemsize == 2:
            window = window_of(self.node.attributes, x.shape, like_weight)
            if x.is_floating_point() and min(output_size(x.shape, like_weight, window)) > 0:
                return max_pool(x, (height, width), window, encoding, tail.wants_values)
        return None if encoding else Results(first_of(self.plain(x)))


def prepare_floats(editor: Editor) -> None:
    for node in editor.narrow_nodes("MatMul"):
        weight = editor.constants.get(node.inputs[1])
        is_matrix = weight is not None and weight.ndim == 2 and weight.is_floating_point()
        if is_matrix and editor.only_reader(node.outputs[0], "Add"):
            editor.replace([node], replace(node, kernel=Linear()))
    for node in editor.narrow_nodes("Add"):
        _share_one_bias(editor, node)
    for node in editor.narrow_nodes("Conv"):
        _prepare_convolution(editor, node)
    for node in editor.narrow_nodes("MaxPool"):
        is_usual = len(node.attributes["kernel_shape"]) == 2 and not any(node.outputs[1:])
        if is_usual and not node.attributes.get("ceil_mode"):
            kernel = MaxPool(node, kernel_for(node))
            editor.replace([node], replace(node, outputs=node.outputs[:1], kernel=kernel))


def _share_one_bias(editor: Editor, total: Node) -> None:
    """Of two convolutions in a sum, one takes both biases. Alone, a bias is a pass of its own."""
    first, second = (editor.maker(name, "Conv") for name in total.inputs)
    if not (first and second) or any(not editor.only_reader(name) for name in total.inputs):
        return
    kept, moved = (editor.constants.get(node.inputs[-1]) for node in (first, second))
    if len(first.inputs) != 3 or len(second.inputs) != 3 or kept is None or moved is None:
        return
    ranks = {
        editor.constants[node.inputs[1]].ndim if node.inputs[1] in editor.constants else 0
        for node in (first, second)
    }
    if kept.shape == moved.shape and kept.dtype == torch.float32 and ranks == {4}:
        both = editor.new_constant(first.inputs[2], kept + moved)
        editor.replace([second], replace(second, inputs=second.inputs[:2]))
        editor.replace([first], replace(first, inputs=[*first.inputs[:2], both]))


def _prepare_convolution(editor: Editor, node: Node) -> None:
    """In 16 bits, matrix units want channels last, and PyTorch follows the weight's layout."""
    weight = editor.constants.get(node.inputs[1])
    if weight is None or weight.ndim != 4:
        return
    dtype = editor.float_dtype if weight.dtype == torch.float32 else weight.dtype
    if dtype.itemsize != 2:
        return
    stored = weight.contiguous(memory_format=torch.channels_last)
    inputs = [node.inputs[0], editor.new_constant(node.inputs[1], stored), *node.inputs[2:]]
    new, own = replace(node, inputs=[name for name in inputs if name]), None
    if not any(size % _CHANNEL_ALIGNMENT for size in weight.shape[:2]):
        one = torch.ones((), device=editor.device)
        own = Convolution(one, one, None, node.attributes, dtype)
    if node.attributes.get("group", 1) == 1:
        new.kernel = FloatConvolution(node, kernel_for(node), own)
    editor.replace([node], new)

"""Products that stay in floats take what follows them into cuBLAS's and cuDNN's own calls."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fp8kit.backends.epilogues import Epilogue, Results
from fp8kit.onnx.fusion.convolutions import window_of
from fp8kit.onnx.fusion.editing import Editor
from fp8kit.onnx.fusion.heads import Head, Tail
from fp8kit.onnx.graph import Kernel, Node
from fp8kit.onnx.operators import kernel_for
from fp8kit.onnx.precision import narrowed
from fp8kit.ops.conv2d import result_shape

_CUDNN_ALIGNMENT = 8  # channels, without which its fused kernels are slower than its plain ones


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
class CudnnConvolution(Head):
    node: Node
    plain: Kernel

    takes_late_residual = takes_encoding = False

    def takes_activation(self, activation: Epilogue) -> bool:
        return activation == Epilogue(activation="clip")

    def run(self, inputs: Sequence[Tensor], tail: Tail) -> Results | None:
        (x, weight, bias), residual = inputs, tail.epilogue.residual
        if tail.epilogue.activation == "identity":
            result = self.plain(*inputs)
            assert isinstance(result, Tensor)
            return Results(result) if residual is None else Results(result + residual)
        window = window_of(self.node.attributes, x, weight)
        if window.before != window.after or not x.numel() or not torch.backends.cudnn.enabled:
            return None
        if not tail.fits(result_shape(x, weight, window)):
            return None
        steps = window.stride, window.before, window.dilation, window.groups
        x = x.contiguous(memory_format=torch.channels_last)
        if residual is None:
            return Results(torch.cudnn_convolution_relu(x, weight, bias, *steps))
        residual = residual.contiguous(memory_format=torch.channels_last)
        return Results(torch.cudnn_convolution_add_relu(x, weight, residual, 1, bias, *steps))


def use_libraries(editor: Editor) -> None:
    for node in editor.nodes("MatMul"):
        weight = editor.constants.get(node.inputs[1])
        is_matrix = weight is not None and weight.ndim == 2 and weight.is_floating_point()
        if is_matrix and editor.only_reader(node.outputs[0], "Add"):
            editor.replace([node], replace(node, kernel=Linear()))
    if editor.device.type == "cuda":
        for node in editor.nodes("Conv"):
            _prepare_convolution(editor, node)


def _prepare_convolution(editor: Editor, node: Node) -> None:
    """In 16 bits, matrix units want channels last, and PyTorch follows the weight's layout."""
    weight = editor.constants.get(node.inputs[1])
    if weight is None or weight.ndim != 4:
        return
    if (editor.float_dtype if weight.dtype == torch.float32 else weight.dtype).itemsize != 2:
        return
    stored = editor.new_constant(
        node.inputs[1], weight.contiguous(memory_format=torch.channels_last)
    )
    new = replace(node, inputs=[node.inputs[0], stored, *node.inputs[2:]])
    is_aligned = not any(size % _CUDNN_ALIGNMENT for size in weight.shape[:2])
    if is_aligned and any(node.inputs[2:]) and torch.version.cuda:
        new.kernel = CudnnConvolution(node, kernel_for(node))
    editor.replace([node], new)

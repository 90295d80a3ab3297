"""Max pooling that can write codes, as the ONNX runner fuses it."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor

from fp8kit.backends import backend_for
from fp8kit.backends.epilogues import Encoding, Epilogue, Pair, Results, Window
from fp8kit.ops.conv.conv2d import CHANNELS_LAST
from fp8kit.ops.conv.windows import output_size
from fp8kit.ops.gemm.epilogue import allocate_results
from fp8kit.runtime import operator


@operator
def max_pool(
    x: Tensor, kernel: Pair, window: Window, encoding: Encoding | None, wants_values: bool
) -> Iterator[Results]:
    """`x` is not empty. The results are channels-last."""
    shape = (*x.shape[:2], *output_size(x.shape, (1, 1, *kernel), window))
    epilogue = Epilogue(encoding=encoding)
    out = allocate_results(x, shape, CHANNELS_LAST, x.dtype if wants_values else None, epilogue)
    yield out
    backend_for(x.device).max_pool(x, kernel, window, epilogue, out)

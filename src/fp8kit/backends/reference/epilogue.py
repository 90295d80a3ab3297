"""What follows a product, in plain PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

from fp8kit.backends.epilogues import Encoding, Epilogue, Results
from fp8kit.backends.reference.prologue import ACTIVATIONS
from fp8kit.backends.reference.quantizer import copy_codes
from fp8kit.encoding import encode
from fp8kit.formats import FORMATS


def finish(x: Tensor, epilogue: Epilogue, out: Results) -> None:
    residual, activation, bounds, residual_last, encoding, residual_scale = epilogue
    x = x.float()
    if residual is not None:
        residual = residual.float() * residual_scale
    if residual is not None and not residual_last:
        x = x + residual
    x = x.clamp(*bounds) if activation == "clip" else ACTIVATIONS[activation](x)
    if residual is not None and residual_last:
        x = x + residual
    if out.values is not None:
        out.values.copy_(x)
    if out.codes is not None:
        assert encoding is not None
        copy_codes(out.codes, encoded(x, encoding))


def encoded(x: Tensor, encoding: Encoding) -> Tensor:
    dtype, scale, largest = encoding
    # Dividing by a Python number would multiply by its reciprocal on a GPU.
    quotient = x / torch.full((), scale, dtype=torch.float32, device=x.device)
    return encode(quotient.clamp(-largest, largest), FORMATS[dtype])

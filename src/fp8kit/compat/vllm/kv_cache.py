"""convert_fp8: a KV cache between floats and FP8 bytes."""

from __future__ import annotations

import torch
from torch import Tensor

from fp8kit.backends.arguments import Given
from fp8kit.checks import OUTPUT_DTYPES, check_tensor
from fp8kit.compat.quantizing import check_output, quantize_to
from fp8kit.devices import fp8_dtype
from fp8kit.formats import FORMATS, FP8_DTYPES
from fp8kit.ops.quantize.plain import given_scale
from fp8kit.scales import Scaling
from fp8kit.tensor import QTensor

_KINDS = {"fp8": "e4m3", "fp8_e4m3": "e4m3", "fp8_e5m2": "e5m2"}
_CACHE_DTYPES = (torch.uint8, *FP8_DTYPES)


def convert_fp8(output: Tensor, input: Tensor, scale: float = 1.0, kv_dtype: str = "fp8") -> None:
    """Fill `output` with the codes of `input / scale`, or with `input * scale` if that has codes.

    A uint8 cache holds the device's own format of the kind that `kv_dtype` names. Values saturate
    at the format's largest. Unlike vLLM's, it also takes `"fp8_e5m2"`, and a cache of any FP8 type.
    PyTorch decodes, with float32 temporaries.
    """
    check_tensor("input", input, OUTPUT_DTYPES + _CACHE_DTYPES)
    encodes = input.dtype in OUTPUT_DTYPES
    check_output("output", output, _CACHE_DTYPES if encodes else OUTPUT_DTYPES, "input", input)
    codes = _as_codes(output if encodes else input, kv_dtype)
    factor = given_scale("scale", scale, input, "tensor", False)
    if encodes:
        quantize_to(output, input, Scaling(codes.dtype, "tensor"), Given(factor))
    else:
        output.copy_(QTensor(codes, factor, "tensor").dequantize(output.dtype))


def _as_codes(cache: Tensor, kv_dtype: str) -> Tensor:
    if not isinstance(kv_dtype, str) or kv_dtype not in _KINDS:
        raise ValueError(f"kv_dtype must be 'fp8', 'fp8_e4m3' or 'fp8_e5m2'; got {kv_dtype!r}.")
    if cache.dtype == torch.uint8:
        return cache.view(fp8_dtype(cache.device, _KINDS[kv_dtype]))
    if kv_dtype != "fp8" and FORMATS[cache.dtype].kind != _KINDS[kv_dtype]:
        raise ValueError(
            f"kv_dtype must be 'fp8' or name the cache's format, {cache.dtype}; got {kv_dtype!r}."
        )
    return cache

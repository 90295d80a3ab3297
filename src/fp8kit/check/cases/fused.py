"""Cases for the quantiser's prologues, and for the scale rules of adapters."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from fp8kit.check.oracles import oracle
from fp8kit.compat.aiter import act_mul_and_fp8_group_quant
from fp8kit.compat.vllm import scaled_fp8_quant
from fp8kit.devices import fp8_dtype
from fp8kit.ops.quantize.activated import activating_quantizer
from fp8kit.ops.quantize.fused import (
    add_rms_norm_quantize,
    gated_rms_norm_quantize,
    rms_norm_quantize,
    silu_mul_quantize,
)
from fp8kit.scales import Scaling
from fp8kit.tensor import QTensor

FUSED_BOUND = 1e-3  # the share of codes that float32 may move, by one step

_ROWS, _COLS = 19, 400


def dynamic_error(result: QTensor, exact: Tensor) -> float:
    """For a finite matrix that was quantised by row, or in blocks of a given size."""
    rows, cols = result.block if isinstance(result.block, tuple) else (1, exact.shape[1])
    scale = oracle.block_amax(exact, rows, cols) / oracle.top_of(result.dtype)
    return oracle.share_of_other_codes(result, exact, scale)


def _inputs(rows: int, cols: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Two matrices whose rows differ in size, so that another row's norm shows, and a weight."""
    generator = torch.Generator().manual_seed(0)
    pair = torch.randn(2, rows, cols, generator=generator) * torch.linspace(0.5, 3, rows)[:, None]
    x, other = (each.bfloat16().to(device) for each in pair)
    return x, other, torch.randn(cols, generator=generator).bfloat16().to(device)


def _norm_error(cols: int, device: torch.device) -> float:
    x, _, weight = _inputs(3, cols, device)
    return dynamic_error(rms_norm_quantize(x, weight, block=(1, 128)), oracle.rms_norm(x, weight))


def _add_norm_error(device: torch.device) -> float:
    x, residual, weight = _inputs(_ROWS, _COLS, device)
    result, sums = add_rms_norm_quantize(x, residual, weight.float())
    error = dynamic_error(result, oracle.rms_norm(x.double() + residual, weight))
    return error if torch.equal(sums, x + residual) else math.inf


def _gated_norm_error(device: torch.device) -> float:
    x, gate, weight = _inputs(_ROWS, _COLS, device)
    result = gated_rms_norm_quantize(x, gate, weight, norm_before_gate=False, block=(16, 128))
    return dynamic_error(result, oracle.rms_norm(x * oracle.activation(gate), weight))


def _silu_mul_error(device: torch.device) -> float:
    gate, up, _ = _inputs(_ROWS, _COLS, device)
    up[0, :2] = torch.tensor([math.nan, math.inf])
    exact = (oracle.activation(gate) * up).masked_fill(up.isinf(), math.nan)
    result = silu_mul_quantize(torch.cat([gate, up], 1), scale=0.03)
    return oracle.share_of_other_codes(result, exact, exact.new_tensor(0.03))


def _gelu_mul_error(device: torch.device) -> float:
    gate, up, _ = _inputs(_ROWS, _COLS, device)
    # E5M2 reaches far into the negative tail.
    codes = act_mul_and_fp8_group_quant(torch.cat([gate, up], 1), "gelu", 128, torch.float8_e5m2)
    return dynamic_error(QTensor(*codes, (1, 128)), oracle.activation(gate, "gelu") * up)


def _activated_error(device: torch.device) -> float:
    """With the widths of Flux's single blocks, less a little."""
    (x, other, _), scaling = _inputs(3, 12280, device), Scaling(fp8_dtype(device))
    parts = other[:, :3064], x
    codes, scale, *_ = activating_quantizer(parts, ("identity", "gelu_tanh"), scaling)
    exact = torch.cat([parts[0], oracle.activation(x, "gelu_tanh")], 1)
    return dynamic_error(QTensor(codes, scale, "row"), exact)


def _upper_bound_error(device: torch.device) -> float:
    x, _, _ = _inputs(_ROWS, _COLS, device)
    x[0] = 0
    x, bound = x.float() * math.pi, torch.tensor(12.0, device=device)
    codes = scaled_fp8_quant(x, None, None, bound, True, dtype=torch.float8_e4m3fnuz)
    scale = oracle.block_amax(x, 1, _COLS).clamp(1 / 512, 12) / 224
    return oracle.share_of_other_codes(QTensor(*codes, "row"), x.double().clamp(-12, 12), scale)


FUSED_CASES: dict[str, Callable[[torch.device], float]] = {
    "fused rms_norm, block (1, 128)": functools.partial(_norm_error, 7168),
    "fused rms_norm, three quarters of a tile": functools.partial(_norm_error, 6144),
    "fused add_rms_norm, float32 weight": _add_norm_error,
    "fused gated_rms_norm, gate first, block (16, 128)": _gated_norm_error,
    "fused silu_mul, a given scale": _silu_mul_error,
    "fused gelu, by AITER's rule": _gelu_mul_error,
    "fused gelu beside another part": _activated_error,
    "an upper bound, by vLLM's rule": _upper_bound_error,
}

"""The product in plain PyTorch."""

from __future__ import annotations

import contextlib

import torch
from torch import Tensor

from fp8kit import preshuffle
from fp8kit.backends.arguments import Operand
from fp8kit.blocks import spread
from fp8kit.plans.plan import Plan


def gemm(
    a: Operand, b: Operand, bias: Tensor | None, out: Tensor, plan: Plan, fast_accum: bool
) -> None:
    total = float32_gemm(unshuffled(a), unshuffled(b))
    out.copy_(total if bias is None else total + bias.float())


def float32_gemm(a: Operand, b: Operand) -> Tensor:
    with without_autocast(a.data.device.type):
        if a.scale is not None and a.block_cols is None and b.block_cols is None:
            # Bare codes are exact even if the user lets float32 products run in TF32 or bf16.
            return (a.data.float() @ b.data.float().T) * (_scales(a) * _scales(b).T)
        # Scaled values are not, and no such setting reaches float64.
        return (_values(a) @ _values(b).T).float()


def unshuffled(operand: Operand) -> Operand:
    if not operand.preshuffled:
        return operand
    corner = operand.data
    buffer = corner.as_strided(preshuffle.padded_shape(corner.shape), corner.stride())
    return operand._replace(data=preshuffle.unshuffle(buffer, corner.shape), preshuffled=False)


def _scales(operand: Operand) -> Tensor:
    assert operand.scale is not None
    return spread(
        operand.scale.float(), (operand.block_rows, operand.block_cols), operand.data.shape
    )


def _values(operand: Operand) -> Tensor:
    values = operand.data.double()
    return values if operand.scale is None else values.mul_(_scales(operand))


def without_autocast(device_type: str) -> contextlib.AbstractContextManager[object]:
    if torch.amp.is_autocast_available(device_type):
        return torch.autocast(device_type, enabled=False)
    return contextlib.nullcontext()

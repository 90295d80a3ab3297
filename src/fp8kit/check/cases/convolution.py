"""Cases for the convolution: each tile, and each way of reading the image."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fp8kit.backends.epilogues import Encoding, Epilogue, Pair, Scaled, Window
from fp8kit.check.cases.case import PRODUCT_BOUND, Case, card_dtypes, random_operand, random_values
from fp8kit.check.cases.epilogue import results_error
from fp8kit.check.oracles import convolution_oracle, oracle
from fp8kit.devices import Architecture, fp8_dtype
from fp8kit.formats import FORMATS, dtype_name
from fp8kit.ops.conv.conv2d import (
    CHANNELS_LAST,
    channels_last,
    describe_convolution,
    launch_convolution,
    result_shape,
)
from fp8kit.ops.conv.pooling import max_pool
from fp8kit.ops.gemm.epilogue import allocate_results
from fp8kit.plans.convolution import convolution_plans
from fp8kit.plans.plan import Plan

_IMAGES, _HEIGHT, _WIDTH = 2, 17, 9
_PADDED = Window((2, 1), (1, 2), (0, 1), (1, 2))


class _Kind(NamedTuple):
    name: str
    dtype: torch.dtype
    inputs: int  # of a group
    outputs: int
    kernel: Pair
    window: Window
    every_tile: bool = False


def convolution_cases(architecture: Architecture) -> Iterator[Case]:
    own, foreign, _ = card_dtypes(architecture)
    kinds = [
        _Kind("3x2 in two groups", own, 48, 80, (3, 2), _PADDED._replace(groups=2), True),
        _Kind("1x1", own, 80, 144, (1, 1), Window((2, 1)), True),
        _Kind("three channels, odd outputs", own, 3, 67, (3, 5), _PADDED),
        _Kind("depthwise", own, 1, 1, (3, 3), _PADDED._replace(groups=80)),
        _Kind("dequantised", torch.float32, 5, 7, (2, 2), _PADDED),
        _Kind("float16", torch.float16, 16, 80, (1, 2), _PADDED),
    ]
    if architecture.fp8_units:
        kinds.append(_Kind(dtype_name(foreign), foreign, 16, 80, (3, 2), _PADDED, True))
    for kind in kinds:
        x, weight = _operands(kind, torch.device("cpu"))
        convolution = describe_convolution(x.data, weight.data, kind.window)
        plans = convolution_plans(convolution, architecture, True)
        for plan in plans if kind.every_tile else plans[-1:]:
            forced = plan if architecture.gpu else None
            run = functools.partial(_error, kind, forced)
            yield Case("conv2d", kind.name, run, PRODUCT_BOUND, forced, convolution.problem)
    yield Case("max_pool", "3x2, with codes", _pooling_error)


def _operands(kind: _Kind, device: torch.device) -> tuple[Scaled, Scaled]:
    def operand(count: int, channels: int, size: Pair, seed: int) -> Scaled:
        matrix = random_operand(count, channels * size[0] * size[1], coded, "row", device, seed)
        data = matrix.data.view(count, channels, *size).to(kind.dtype)
        return Scaled(channels_last(data), matrix.scale[:, 0])

    coded, groups = kind.dtype if kind.dtype in FORMATS else torch.float8_e5m2, kind.window.groups
    return (
        operand(_IMAGES, kind.inputs * groups, (_HEIGHT, _WIDTH), seed=0),
        operand(kind.outputs * groups, kind.inputs, kind.kernel, seed=1),
    )


def _values(operand: Scaled) -> Tensor:
    return oracle.values(operand.data) * operand.scale[:, None, None, None]


def _error(kind: _Kind, plan: Plan | None, device: torch.device) -> float:
    (x, weight), window = _operands(kind, device), kind.window
    shape, own = result_shape(x.data, weight.data, window), FORMATS[fp8_dtype(device)]
    bias = random_values(shape[1:2], torch.float16, device)
    epilogue = Epilogue()
    if kind.outputs % 16 == 0 or window.groups > 1:
        residual = random_values(shape, torch.float16, device)
        epilogue = Epilogue(residual, "clip", encoding=Encoding(own.dtype, 0.05, own.max_value))
        if kind.kernel == (1, 1):
            epilogue = epilogue._replace(residual=residual.to(own.dtype), residual_scale=3.0)
    out = allocate_results(bias, shape, CHANNELS_LAST, torch.float16, epilogue)
    launch_convolution(plan, x, weight, bias, window, epilogue, out)
    left, right = _values(x), _values(weight)
    sums = convolution_oracle.convolution(left, right, bias, *window)
    sizes = convolution_oracle.convolution(left.abs(), right.abs(), bias.abs(), *window)
    return results_error(out, sums, sizes, epilogue)


def _pooling_error(device: torch.device) -> float:
    x = channels_last(random_values((_IMAGES, 80, _HEIGHT, _WIDTH), torch.float16, device))
    own = FORMATS[fp8_dtype(device)]
    epilogue = Epilogue(encoding=Encoding(own.dtype, 2.0**-6, own.max_value))
    out = max_pool(x, (3, 2), _PADDED, epilogue.encoding, True)
    expected = convolution_oracle.largest_in_windows(x, (3, 2), *_PADDED[:4])
    return results_error(out, expected, expected.abs(), epilogue)

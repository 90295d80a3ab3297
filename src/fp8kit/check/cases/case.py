"""What `fp8kit check` runs: calls that are measured against the oracle, and their inputs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fp8kit.blocks import MX_BLOCK, Block, scale_shape
from fp8kit.check.cases.fused import FUSED_BOUND, FUSED_CASES
from fp8kit.check.oracles import oracle
from fp8kit.devices import Architecture, fp8_dtype
from fp8kit.formats import E8M0, FP8_DTYPES, dtype_name, find_format
from fp8kit.ops.quantize.cast import cast
from fp8kit.ops.quantize.plain import quantize
from fp8kit.plans.plan import Plan, Problem, Tile
from fp8kit.tensor import QTensor

PRODUCT_BOUND = 6e-4
TRAINING_BOUND = 10 ** (-27.5 / 20)  # rounding both operands to E4M3 leaves 28.5 dB

_ROWS, _COLS, _LONG_ROW = 133, 400, 8192
_BLOCK_SIZES: dict[Block, tuple[int, int]] = {
    "row": (1, _COLS),
    "column": (_ROWS, 1),
    "tensor": (_ROWS, _COLS),
    (1, 128): (1, 128),
    (128, 128): (128, 128),
}


class Case(NamedTuple):
    """`run` gives an error: a product's worst, or the share of values that are not exact."""

    operator: str
    name: str
    run: Callable[[torch.device], float]
    bound: float = 0.0
    plan: Plan | None = None  # with its product, if the case forces one
    problem: Problem | None = None
    explain: Callable[[torch.device], Plan] | None = None  # or the plan that it gets
    row_length: int = 0  # if each program quantises one whole row, with no loop

    @property
    def label(self) -> str:
        return f"{self.operator}: {self.name}" + (f" ({self.plan.summary})" if self.plan else "")


class CardDtypes(NamedTuple):
    own: torch.dtype  # E4M3, as the card encodes it
    foreign: torch.dtype  # E4M3 in the other encoding
    e5m2: torch.dtype  # as the card encodes it


def card_dtypes(architecture: Architecture) -> CardDtypes:
    fnuz = architecture.fnuz
    rows = find_format("e4m3", fnuz), find_format("e4m3", not fnuz), find_format("e5m2", fnuz)
    return CardDtypes(*(row.dtype for row in rows))


def quantizer_cases(own: torch.dtype) -> Iterator[Case]:
    for dtype in FP8_DTYPES:
        name = dtype_name(dtype)
        yield Case("cast", f"every bfloat16 to {name}", functools.partial(_cast_error, dtype))
        for block in list(_BLOCK_SIZES)[: None if dtype == own else 1]:
            run = functools.partial(_quantize_error, dtype, block)
            yield Case("quantize", f"{name}, block {block}", run)
    yield Case(
        "quantize", f"{dtype_name(own)}, rows of {_LONG_ROW}", _long_row_error, row_length=_LONG_ROW
    )
    yield Case("quantize", f"{dtype_name(own)}, MXFP8", _microscaling_error)
    yield Case("quantize", f"{dtype_name(own)}, a given scale", _given_scale_error)
    for name, error in FUSED_CASES.items():
        yield Case("quantize", name, error, FUSED_BOUND)


def random_values(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).to(dtype).to(device)


def ragged_width(tile: Tile, least: int = 0) -> int:
    """An N that ends inside the second tile, and reaches the narrow strips if it has them."""
    return max(tile.n, least) + 16 if tile.n.bit_count() == 1 else 2 * tile.n - 16


def random_operand(
    rows: int,
    k: int,
    dtype: torch.dtype,
    block: Block,
    device: torch.device,
    seed: int,
    groups: int | None = None,
    scale_dtype: torch.dtype = torch.float32,
) -> QTensor:
    """Made without fp8kit's kernels. The scales differ widely, so that a misplaced one shows."""
    generator = torch.Generator().manual_seed(seed)
    shape = (rows, k) if groups is None else (groups, rows, k)
    data = (32 * torch.randn(shape, generator=generator)).clamp(-224, 224).to(dtype)
    scale = 2 ** (4 * torch.rand(scale_shape(block, shape), generator=generator) - 8)
    return QTensor(data, scale.to(scale_dtype), block).to(device)


def worst_of(errors: Iterable[float]) -> float:
    """Unlike `max`, it never loses a NaN."""
    return float(torch.tensor(list(errors), dtype=torch.float64).max())


def share_wrong(actual: Tensor, expected: Tensor) -> float:
    return float((~oracle.same_values(actual.cpu(), expected.cpu())).double().mean())


def _cast_error(dtype: torch.dtype, device: torch.device) -> float:
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    codes = cast(x.to(device), dtype)
    return share_wrong(oracle.values(codes), oracle.nearest_values(x, dtype))


def _quantize_error(dtype: torch.dtype, block: Block, device: torch.device) -> float:
    x = random_values((_ROWS, _COLS), torch.bfloat16, device)
    expected = oracle.quantized_values(x, dtype, *_BLOCK_SIZES[block])
    return share_wrong(oracle.values(quantize(x, dtype, block=block)), expected)


def _long_row_error(device: torch.device) -> float:
    x = random_values((3, _LONG_ROW), torch.bfloat16, device)
    expected = oracle.quantized_values(x, fp8_dtype(device), 1, _LONG_ROW)
    return share_wrong(oracle.values(quantize(x)), expected)


def _microscaling_error(device: torch.device) -> float:
    x = random_values((_ROWS, _COLS), torch.bfloat16, device)
    expected = oracle.microscaled_values(x, fp8_dtype(device))
    return share_wrong(oracle.values(quantize(x, block=MX_BLOCK, scale_dtype=E8M0)), expected)


def _given_scale_error(device: torch.device) -> float:
    x, scale = random_values((_ROWS, _COLS), torch.float32, device), torch.tensor(0.003)
    x[0, :2] = torch.tensor([torch.nan, torch.inf])
    quotients = (x.cpu() / scale).masked_fill(x.cpu().isinf(), torch.nan)
    expected = oracle.nearest_values(quotients, fp8_dtype(device)) * scale.double()
    return share_wrong(oracle.values(quantize(x, scale=scale.to(device))), expected)

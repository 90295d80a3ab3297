"""The table of FP8 formats."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from fp8kit.checks import check_dtype


@dataclass(frozen=True, eq=False)
class Format:
    """One FP8 encoding. Kernels take a row of this table as a compile-time constant."""

    dtype: torch.dtype
    kind: str
    fnuz: bool  # no -0 and no infinity; 0x80 is the only NaN
    mantissa_bits: int
    bias: int
    max_code: int  # the largest finite magnitude; in OCP the codes above it are special
    max_value: float
    top: float  # where `quantize` puts a block's largest magnitude
    has_infinity: bool
    nan_code: int


E4M3FN = Format(torch.float8_e4m3fn, "e4m3", False, 3, 7, 0x7E, 448.0, 448.0, False, 0x7F)
E5M2 = Format(torch.float8_e5m2, "e5m2", False, 2, 15, 0x7B, 57344.0, 57344.0, True, 0x7F)
E4M3FNUZ = Format(torch.float8_e4m3fnuz, "e4m3", True, 3, 8, 0x7F, 240.0, 224.0, False, 0x80)
E5M2FNUZ = Format(torch.float8_e5m2fnuz, "e5m2", True, 2, 16, 0x7F, 57344.0, 28672.0, False, 0x80)

FORMATS = {row.dtype: row for row in (E4M3FN, E5M2, E4M3FNUZ, E5M2FNUZ)}
FP8_DTYPES = tuple(FORMATS)

E8M0 = torch.float8_e8m0fnu  # a scale that is only an exponent: the byte e stands for 2^(e - 127)
E8M0_NAN = 255
SCALE_DTYPES = (torch.float32, E8M0)

SMALLEST_SCALE = torch.finfo(torch.float32).smallest_normal
LARGEST_SCALE = torch.finfo(torch.float32).max


def format_of(dtype: torch.dtype) -> Format:
    check_dtype("dtype", dtype, FP8_DTYPES)
    return FORMATS[dtype]


def check_format_or_none(dtype: torch.dtype | None) -> None:
    if dtype is not None:
        format_of(dtype)


def input_scale_ratio(source: torch.dtype, target: torch.dtype) -> float:
    """A layer's input takes its format, so a static scale follows the top of the range."""
    return FORMATS[source].top / FORMATS[target].top


def find_format(kind: str, fnuz: bool) -> Format:
    for row in FORMATS.values():
        if row.kind == kind and row.fnuz == fnuz:
            return row
    raise ValueError(f"kind must be 'e4m3' or 'e5m2'; got {kind!r}.")


def dtype_name(dtype: torch.dtype) -> str:
    """'e4m3fn' for torch.float8_e4m3fn, 'bfloat16' for torch.bfloat16."""
    return str(dtype).removeprefix("torch.").removeprefix("float8_")

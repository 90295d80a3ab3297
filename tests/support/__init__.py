"""Inputs and expected values shared by the tests. Nothing here uses fp8kit's own arithmetic."""

import importlib.metadata
import itertools
import math
import os
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from packaging.version import Version

from fp8kit import QTensor
from fp8kit.check.oracles import oracle

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
E4M3FNUZ, E5M2FNUZ = torch.float8_e4m3fnuz, torch.float8_e5m2fnuz
E8M0 = torch.float8_e8m0fnu
FORMATS = [E4M3, E5M2, E4M3FNUZ, E5M2FNUZ]
TOP = {E4M3: 448, E5M2: 57344, E4M3FNUZ: 224, E5M2FNUZ: 28672}
BLOCKS = ["tensor", "row", "column", "outer", (1, 128), (128, 128), (1, 32), (3, 5)]
RECIPES = ["rowwise", "tensorwise", "blockwise", "weight_only"]
NAN, INF = math.nan, math.inf
PRODUCT_TOLERANCE = 6e-4
ROW, BLOCKWISE = ("row", "row"), ((1, 128), (128, 128))
row_and_block_scales = pytest.mark.parametrize("blocks", [ROW, BLOCKWISE], ids=["row", "block"])


def name_of(value):
    return str(value).removeprefix("torch.").removeprefix("float8_").replace(" ", "")


each_format = pytest.mark.parametrize("dtype", FORMATS, ids=name_of)
each_block = pytest.mark.parametrize("block", BLOCKS, ids=name_of)


def fails_before(package, release, cause):
    """For a fault of another library, whose mended release needs Python 3.11."""
    is_old = Version(importlib.metadata.version(package)) < Version(release)
    return pytest.mark.xfail(is_old, reason=f"{package} before {release} {cause}")


def environment_without_interpreter():
    return {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}


def run_python(*arguments, **variables):
    """What a new process, which compiles its kernels, prints. It starts in the project's root."""
    paths = [os.path.abspath(each) for each in sys.path if each]
    environment = environment_without_interpreter() | {"PYTHONPATH": os.pathsep.join(paths)}
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=Path(__file__).parents[2],
        env=environment | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, f"status {done.returncode}: {done.stderr[-3000:]}"
    return done.stdout


def codes_of(data):
    return data.view(torch.uint8).cpu()


def from_codes(codes, dtype, device="cpu"):
    return torch.as_tensor(codes, dtype=torch.uint8).to(device).view(dtype)


def code_values(data):
    return oracle.code_values(data.dtype)[codes_of(data).int()].tolist()


def every_value(dtype):
    """All 65536 patterns of a 16-bit type."""
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)


def expected_codes(x, dtype, saturate=True):
    """ml_dtypes' bytes for float32 `x`. It does not saturate, and its NaNs have several codes."""
    numpy_type = getattr(ml_dtypes, str(dtype).removeprefix("torch."))
    x = np.asarray(x, dtype=np.float32)
    with np.errstate(all="ignore"):
        if saturate:
            largest = np.float32(ml_dtypes.finfo(numpy_type).max)
            x = np.clip(x, -largest, largest)
        rounded = np.asarray(x).astype(numpy_type)
        nan_code = 0x80 if dtype in (E4M3FNUZ, E5M2FNUZ) else 0x7F
        return torch.tensor(np.where(np.isnan(rounded), np.uint8(nan_code), rounded.view(np.uint8)))


def block_slices(shape, block):
    """The scales' shape, and each block's slices in the scales' order."""
    rank = len(shape)
    spans = (
        {
            "tensor": [None] * rank,
            "row": [1] * (rank - 1) + [None],
            "column": [1] * (rank - 2) + [None, 1],
            "outer": [1] + [None] * (rank - 1),
        }.get(block)
        if isinstance(block, str)
        else [1] * (rank - 2) + list(block)
    )
    axes = [
        [slice(None)] if span is None else [slice(i, i + span) for i in range(0, size, span)]
        for size, span in zip(shape, spans, strict=True)
    ]
    return () if block == "tensor" else tuple(map(len, axes)), list(itertools.product(*axes))


def expected_quantization(x, dtype, block, pow2=False, given=None):
    """Codes and scales, one block at a time in NumPy."""
    x = x.float().cpu().numpy()
    scale_shape, slices = block_slices(x.shape, block)
    scales, quotients = [], np.empty_like(x)
    for i, where in enumerate(slices):
        part = np.asarray(x[where])
        amax = np.abs(part[np.isfinite(part)]).max(initial=0)
        scale = max(amax / np.float32(TOP[dtype]), np.float32(2.0**-126)) if amax else np.float32(1)
        if given is not None:
            scale = np.float32(given.flatten()[i].item())
        if pow2:
            fraction, exponent = math.frexp(scale)
            scale = np.float32(2.0 ** (exponent - (fraction == 0.5)))
        scales.append(scale)
        with np.errstate(all="ignore"):
            quotients[where] = np.where(np.isfinite(part), part / scale, np.nan)
    return expected_codes(quotients, dtype), torch.tensor(np.float32(scales)).view(scale_shape)


def random_operand(shape, block="row", dtype=E4M3, device="cpu", positive=False):
    """Normal codes with scales that differ widely, so that a misplaced one shows."""
    x = torch.rand(shape, device=device) if positive else torch.randn(shape, device=device)
    scale = 2.0 ** (4 * torch.rand(block_slices(shape, block)[0], device=device) - 8)
    return QTensor((x * 32).to(dtype), scale, block)


def exact_operand(rows, device="cpu", scale=1.0, dtype=E4M3):
    data = torch.as_tensor(rows, dtype=torch.float32).to(dtype).to(device)
    return QTensor(data, torch.tensor(scale, device=device), "tensor")


def inside_nans(data, row_padding, col_padding):
    """The same codes as a view into a larger buffer of NaN codes."""
    rows, cols = data.shape
    nan_code = 0x80 if data.dtype in (E4M3FNUZ, E5M2FNUZ) else 0x7F
    shape = (rows + 2 * row_padding, cols + 2 * col_padding)
    buffer = torch.full(shape, nan_code, dtype=torch.uint8, device=data.device)
    view = buffer[row_padding : row_padding + rows, col_padding : col_padding + cols]
    return view.copy_(data.view(torch.uint8)).view(data.dtype)


def assert_same(actual, expected):
    expected = torch.as_tensor(expected, dtype=actual.dtype).cpu()
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def assert_product(actual, a, b, bias=None, tolerance=PRODUCT_TOLERANCE):
    assert_close(actual, oracle.product(a, b, bias), tolerance)


def assert_close(actual, expected, tolerance=PRODUCT_TOLERANCE):
    """As a whole, beyond one rounding to the type of `actual`."""
    assert actual.shape == expected.shape
    rounding = 0 if actual.dtype == torch.float32 else torch.finfo(actual.dtype).eps / 2
    assert oracle.relative_error(actual, expected.to(actual.device)) <= tolerance + rounding


def offsets_of(sizes, device="cpu"):
    return torch.tensor(list(itertools.accumulate(sizes)), dtype=torch.int32, device=device)


def group_slices(offsets, length):
    """Each group ends at its offset, but neither before its start nor past `length`."""
    slices, start = [], 0
    for offset in offsets.tolist():
        slices.append(slice(start, start := max(start, min(offset, length))))
    return slices


def assert_grouped_product(actual, a, b, offsets, bias=None, tolerance=PRODUCT_TOLERANCE):
    """Each group on its own, so that a small one cannot hide, and zeros after the last."""
    left, right, end = oracle.values(a), oracle.values(b), 0
    assert actual.shape == (left.shape[0], right.shape[1])
    for group, rows in enumerate(group_slices(offsets, len(left))):
        expected = oracle.product(left[rows], right[group], None if bias is None else bias[group])
        assert_close(actual[rows], expected, tolerance)
        end = rows.stop
    assert (actual[end:] == 0).all()


def strided(tensor):
    """The same values, in every other element of a buffer that holds NaN (or -1) in between."""
    if tensor.dtype in FORMATS:
        filler, raw = 0x80 if tensor.dtype in (E4M3FNUZ, E5M2FNUZ) else 0x7F, torch.uint8
    else:
        filler, raw = NAN if tensor.is_floating_point() else -1, tensor.dtype
    shape = [2 * size + 1 for size in tensor.shape]
    buffer = torch.full(shape, filler, dtype=raw, device=tensor.device)
    return buffer[(slice(1, None, 2),) * tensor.ndim].copy_(tensor.view(raw)).view(tensor.dtype)

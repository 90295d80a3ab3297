import math

import pytest
import torch

import fp8kit.compat.epilogue
from fp8kit.compat.aiter import shuffle_weight
from fp8kit.compat.torch import scaled_mm
from tests.support import (
    E4M3,
    E4M3FNUZ,
    E5M2,
    assert_product,
    assert_same,
    code_values,
    codes_of,
    each_format,
    inside_nans,
    name_of,
    random_operand,
)

FP32 = torch.float32
BLOCK_PAIRS = [
    ("tensor", "tensor"),
    ("row", "row"),
    ("tensor", "row"),
    ((1, 128), (128, 128)),
    ((1, 128), (1, 128)),
    ((128, 128), (1, 128)),
    ("row", (128, 128)),
]


def in_torch_layout(a, b):
    return a.data, b.data.t(), a.scale, b.scale.t()


def ones(*shape, dtype=FP32, device="cpu"):
    return torch.ones(shape, device=device).to(dtype)


@pytest.mark.parametrize("blocks", BLOCK_PAIRS, ids=name_of)
def test_scales_lie_along_pytorchs_axes(device, blocks):
    a, b = (random_operand((144, 144), block, device=device) for block in blocks)
    bias = torch.randn(144, device=device)
    assert_product(scaled_mm(*in_torch_layout(a, b), bias, None, FP32), a, b, bias)


@pytest.mark.parametrize("blocks", [BLOCK_PAIRS[1], BLOCK_PAIRS[3], BLOCK_PAIRS[5]], ids=name_of)
@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (3, 2, 200), (130, 131, 7), (0, 5, 9), (3, 0, 9), (3, 5, 0)], ids=name_of
)
def test_any_shape_and_strides(default_device, blocks, shape):
    m, n, k = shape
    a = random_operand((m, k), blocks[0], device=default_device)
    b = random_operand((n, k), blocks[1], E5M2, default_device)
    column_major, row_major = inside_nans(a.data.t(), 1, 3).t(), inside_nans(b.data.t(), 2, 1)
    bias = torch.randn(1, 2 * n, device=default_device)[:, ::2]
    result = scaled_mm(column_major, row_major, a.scale, b.scale.t(), bias, out_dtype=FP32)
    assert_product(result, a, b, bias)


@each_format
@pytest.mark.parametrize("out_dtype", [None, torch.bfloat16, torch.float16, FP32], ids=name_of)
def test_results_equal_pytorchs_on_exact_sums(default_device, dtype, out_dtype):
    """With tensor scales, the only ones that PyTorch 2.11 takes on a CPU."""
    arguments = {
        "input": torch.randint(-2, 3, (16, 16)).float().to(dtype),
        "mat2": torch.randint(-2, 3, (16, 16)).float().to(dtype).t(),
        "scale_a": 2.0 ** torch.randint(-2, 1, (1, 1)),
        "scale_b": 2.0 ** torch.randint(-2, 1, (1, 1)),
        "bias": torch.randint(-4, 5, (16,)).to(out_dtype or torch.bfloat16),
    }
    # On CPUs with AMX, oneDNN takes this call over and refuses FNUZ.
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        expected = torch._scaled_mm(**arguments, out_dtype=out_dtype, use_fast_accum=False)
    moved = {name: value.to(default_device) for name, value in arguments.items()}
    result = scaled_mm(**moved, out_dtype=out_dtype, use_fast_accum=False)
    assert result.dtype == expected.dtype == (out_dtype or dtype)
    assert_same(result.cpu().float(), expected.float())


def test_scale_result_multiplies_fp8_results_only(device):
    x, one = ones(1, 16, dtype=E4M3, device=device), ones(device=device)
    arguments = (x, x.t(), one, one, 8 * ones(1, device=device), one / 4)
    assert code_values(scaled_mm(*arguments)) == [[6]]
    assert code_values(scaled_mm(*arguments, E5M2)) == [[6]]
    assert scaled_mm(*arguments, torch.bfloat16).tolist() == [[24]]


def test_fp8_results_round_once_and_saturate(device):
    x, one = ones(1, 1, dtype=E4M3FNUZ, device=device), ones(device=device)
    # Through 16 bits the first value would be a tie, and round down to 1.25.
    scale_b = torch.tensor([[1.3125 + 2**-20, 1e6, -1e6]], device=device)
    result = scaled_mm(x, ones(1, 3, dtype=E4M3FNUZ, device=device), one, scale_b)
    assert code_values(result) == [[1.375, 240, -240]]


def test_out_takes_the_result_and_sets_its_type(default_device):
    a, b = (random_operand((16, 32), device=default_device) for _ in range(2))
    out = torch.full((16, 16), math.nan, device=default_device)
    assert scaled_mm(*in_torch_layout(a, b), out=out) is out
    assert_product(out, a, b)


@pytest.mark.parametrize("out_dtype", [None, FP32], ids=name_of)
def test_fast_accumulation_is_the_callers_choice(monkeypatch, out_dtype):
    choices = []

    def recording_gemm(*operands, fast_accum, **options):
        choices.append(fast_accum)
        return fp8kit.gemm(*operands, **options)

    monkeypatch.setattr(fp8kit.compat.epilogue, "gemm", recording_gemm)
    scaled_mm(**good_arguments(), out_dtype=out_dtype)
    scaled_mm(**good_arguments(), out_dtype=out_dtype, use_fast_accum=True)
    assert choices == [False, True]


@pytest.mark.parametrize("dynamic", [False, True])
def test_it_traces_as_one_graph(default_device, dynamic):
    torch._dynamo.reset()
    compiled = torch.compile(scaled_mm, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    a = random_operand((9, 272), (1, 128), device=default_device)
    b = random_operand((144, 272), (128, 128), device=default_device)
    bias, scale_result = torch.randn(144, device=default_device), ones(device=default_device) / 4
    arguments = (*in_torch_layout(a, b), bias, scale_result)
    assert_product(compiled(*arguments, FP32), a, b, bias)
    assert_same(codes_of(compiled(*arguments)), codes_of(scaled_mm(*arguments)))


def good_arguments():
    square = ones(32, 32, dtype=E4M3)
    return {"input": square, "mat2": square.t(), "scale_a": ones(32, 1), "scale_b": ones(1, 32)}


FAULTS = [
    ({"input": ones(32, 32, dtype=torch.int8)}, TypeError, "input must have a float.*int8"),
    ({"mat2": ones(32, 32, dtype=torch.uint8)}, TypeError, "mat2 must have a float.*uint8"),
    ({"mat2": ones(32, 32)}, TypeError, "mat2.dtype must be one of"),
    ({"input": ones(1, 32, 32, dtype=E4M3)}, ValueError, "input must have 2 dimensions"),
    ({"mat2": ones(31, 32, dtype=E4M3)}, ValueError, r"mat2 \(K, N\); got .*\(31, 32\)"),
    ({"mat2": ones(32, 32, dtype=E4M3, device="meta")}, ValueError, "mat2 must be on the same"),
    ({"mat2": shuffle_weight(ones(32, 32, dtype=E4M3)).t()}, ValueError, "mat2 .*is_shuffled"),
    ({"scale_a": ones(32)}, ValueError, r"scale_a .*\(32, 1\) for rowwise.*got \(32,\)"),
    ({"scale_a": ones(1, 32)}, ValueError, "scale_a must have one element, or"),
    ({"scale_b": ones(32, 1)}, ValueError, r"scale_b .*\(1, 32\) for rowwise.*got \(32, 1\)"),
    ({"scale_a": 1.0}, TypeError, "scale_a must be a torch.Tensor"),
    ({"scale_b": ones(512, dtype=torch.float8_e8m0fnu)}, TypeError, "scale_b .*on both"),
    ({"scale_result": ones(32, 1)}, ValueError, "scale_result must have one element"),
    ({"bias": ones(32, 1)}, ValueError, r"bias must have shape \(32,\)"),
    ({"out_dtype": torch.int32}, TypeError, "out_dtype must be one of"),
    ({"out": ones(2, 32, 32)}, ValueError, "out must have shape"),
    ({"out": ones(32, 32), "out_dtype": E4M3}, TypeError, "out must be of type out_dtype"),
    (
        {"input": ones(32, 256, dtype=E4M3), "mat2": ones(256, 2, dtype=E4M3)}
        | {"scale_b": ones(2, 1)},
        ValueError,
        "scale_b .*wrong axis",
    ),
]


@pytest.mark.parametrize(("change", "kind", "message"), FAULTS, ids=[row[2] for row in FAULTS])
def test_the_error_names_the_argument(change, kind, message):
    with pytest.raises(kind, match=message):
        scaled_mm(**good_arguments() | change)


@pytest.mark.hopper
def test_row_scales_lie_along_the_same_axes_as_pytorchs():
    a, b = (torch.randint(-2, 3, (32, 32), device="cuda").float().to(E4M3) for _ in range(2))
    scale_a, scale_b = (2.0 ** torch.randint(-2, 2, s, device="cuda") for s in [(32, 1), (1, 32)])
    result, expected = (
        product(a, b.t(), scale_a, scale_b, out_dtype=torch.bfloat16)
        for product in (scaled_mm, torch._scaled_mm)
    )
    assert_same(result, expected)

import inspect
import math
import runpy

import pytest
import torch

import fp8kit
from fp8kit import QTensor, devices
from fp8kit.check.oracles import oracle
from fp8kit.compat import aiter
from fp8kit.compat.aiter import dtypes, shuffle_weight, tgemm
from tests.support import (
    E4M3,
    E4M3FNUZ,
    E5M2,
    PRODUCT_TOLERANCE,
    assert_product,
    assert_same,
    code_values,
    codes_of,
    each_format,
    name_of,
    random_operand,
)

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
plain_and_shuffled = pytest.mark.parametrize("shuffled", [False, True], ids=["plain", "shuffled"])


def shuffled_by_formula(weight):
    """AITER's layout, from the offset of each element."""
    rows, depth = weight.shape[-2:]
    run = 16 // weight.element_size()
    n, k = torch.arange(rows)[:, None], torch.arange(depth)
    offsets = (n // 16) * 16 * depth + (k // run) * 16 * run + (n % 16) * run + k % run
    bits = bits_of(weight).flatten(-2)
    moved = torch.empty_like(bits)
    moved[..., offsets.flatten().to(weight.device)] = bits
    return moved.view(weight.shape).view(weight.dtype)


def bits_of(tensor):
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.element_size()])


def stored(weight, shuffled):
    if not shuffled:
        return weight
    weight = shuffled_by_formula(weight)
    weight.is_shuffled = True
    return weight


def operands(m, n, k, device, blocks=("row", "row"), dtype=E4M3):
    x = random_operand((m, k), blocks[0], dtype, device)
    return x, random_operand((n, k), blocks[1], dtype, device)


def ones(*shape, dtype=FP32, device="cpu"):
    return torch.ones(shape, device=device).to(dtype)


def tanh_gelu(x):
    return x / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


@pytest.mark.parametrize(
    ("call", "parameters"),
    [
        (aiter.gemm_a8w8, "XQ WQ x_scale w_scale bias dtype splitK"),
        (aiter.gemm_a8w8_bpreshuffle, "XQ WQ x_scale w_scale bias dtype check"),
        (aiter.gemm_a8w8_blockscale, "XQ WQ x_scale w_scale dtype isBpreshuffled"),
        (
            aiter.hipb_mm,
            "mat1 mat2 solution_index bias out_dtype scaleA scaleB scaleOut bpreshuffle use_gelu",
        ),
        (tgemm.mm, "inp weights bias otype scale_a scale_b scale_c"),
        (shuffle_weight, "x layout use_int4 is_guinterleave gate_up pad_k_to"),
    ],
)
def test_parameters_have_aiters_names_and_order(call, parameters):
    assert list(inspect.signature(call).parameters) == parameters.split()


@pytest.mark.parametrize(
    ("card", "expected"), [("gfx942", E4M3FNUZ), ("gfx950", E4M3), ("gfx90a", E4M3), ("cpu", E4M3)]
)
def test_fp8_asks_the_device_on_use_and_not_on_import(monkeypatch, card, expected):
    questions = []

    def architecture_of(target):
        questions.append(target)
        return devices.ARCHITECTURES[card]

    monkeypatch.setattr(devices, "architecture_of", architecture_of)
    runpy.run_path(dtypes.__file__)
    assert not questions
    assert dtypes.fp8 == expected
    assert (dtypes.bf16, dtypes.fp16, dtypes.fp32, dtypes.i8) == (BF16, FP16, FP32, torch.int8)
    assert not hasattr(dtypes, "fp7")


def test_shuffle_moves_known_bytes_to_known_offsets():
    places = {(0, 15): 15, (1, 0): 16, (0, 16): 256, (5, 37): 597, (17, 3): 1043, (31, 63): 2047}
    for place, offset in places.items():
        weight = torch.zeros(32, 64, dtype=torch.uint8)
        weight[place] = 1
        assert shuffle_weight(weight).flatten().nonzero().tolist() == [[offset]]


@pytest.mark.parametrize("dtype", [E4M3, E4M3FNUZ, torch.int8, BF16, FP32], ids=name_of)
@pytest.mark.parametrize("shape", [(16, 32), (2, 3, 48, 96), (0, 32), (16, 0)], ids=name_of)
def test_shuffle_follows_the_offset_formula(default_device, dtype, shape):
    weight = (30 * torch.randn(shape, device=default_device)).to(dtype).mT.contiguous().mT
    result = shuffle_weight(weight)
    assert (result.is_shuffled, result.dtype) == (True, dtype)
    assert_same(bits_of(result), bits_of(shuffled_by_formula(weight)))
    assert not hasattr(weight, "is_shuffled")


@pytest.mark.parametrize("dtype", [E4M3FNUZ, BF16], ids=name_of)
def test_pad_k_to_pads_with_zeros_first(dtype):
    padded = torch.zeros(2, 16, 128)
    padded[..., :70] = torch.randn(2, 16, 70)
    result = shuffle_weight(padded[..., :70].to(dtype), pad_k_to=64)
    assert_same(bits_of(result), bits_of(shuffled_by_formula(padded.to(dtype))))
    assert (result.aiter_original_k, result.aiter_padded_k) == (70, 128)


@each_format
@plain_and_shuffled
def test_row_scaled_products(device, dtype, shuffled):
    x, w = operands(32, 32, 32, device, dtype=dtype)
    bias = torch.randn(1, 32, device=device)
    call = aiter.gemm_a8w8_bpreshuffle if shuffled else aiter.gemm_a8w8
    arguments = (x.data, stored(w.data, shuffled), x.scale, w.scale)
    assert_product(call(*arguments, bias, FP32), x, w, bias)
    assert call(*arguments).dtype == BF16


def test_row_scales_may_be_single_or_vectors_that_fit_one_axis(default_device):
    x, w = operands(5, 5, 7, default_device)
    assert_product(aiter.gemm_a8w8(x.data, w.data, x.scale.flatten(), w.scale.t()), x, w)
    x = QTensor(x.data, x.scale[0], "tensor")
    assert_product(aiter.gemm_a8w8(x.data, w.data, x.scale, w.scale), x, w)


@pytest.mark.parametrize("pad_k_to", [32, 128])
def test_a_padded_weight_takes_unpadded_activations(device, pad_k_to):
    x, w = operands(5, 16, 70, device)
    weight = shuffle_weight(w.data, pad_k_to=pad_k_to)
    assert_product(aiter.gemm_a8w8_bpreshuffle(x.data, weight, x.scale, w.scale, dtype=FP32), x, w)


@plain_and_shuffled
def test_block_scaled_products_with_short_edge_blocks(device, shuffled):
    x, w = operands(5, 144, 160, device, ((1, 128), (128, 128)))
    weight = stored(w.data, shuffled)
    result = aiter.gemm_a8w8_blockscale(x.data, weight, x.scale, w.scale, FP32, shuffled)
    assert_product(result, x, w)


@pytest.mark.parametrize("m", [1, 2, 5])
def test_block_scales_beside_a_shuffled_weight_may_be_square_or_stored_by_column(default_device, m):
    x, w = operands(m, 16, 256, default_device, ((1, 128), (128, 128)))
    k_first, weight = x.scale.t().contiguous(), stored(w.data, True)
    for scale in (x.scale, k_first.t()):
        result = aiter.gemm_a8w8_blockscale(x.data, weight, scale, w.scale, isBpreshuffled=True)
        assert_product(result, x, w)


@plain_and_shuffled
@pytest.mark.parametrize(
    "blocks", [("row", "row"), ("tensor", "tensor"), ("row", "tensor")], ids=name_of
)
def test_hipb_mm_takes_the_weight_and_its_scales_transposed(device, shuffled, blocks):
    x, w = operands(32, 32, 32, device, blocks)
    bias, mat2 = torch.randn(32, device=device), stored(w.data, shuffled).t()
    aiter.hipb_create_extension()
    result = aiter.hipb_mm(x.data, mat2, -1, bias, FP32, x.scale, w.scale.t(), None, shuffled)
    aiter.hipb_destroy_extension()
    assert_product(result, x, w, bias)


@pytest.mark.parametrize("dtype", [E4M3, BF16], ids=name_of)
def test_hipb_mm_applies_bias_then_gelu_then_the_output_scale_and_rounds_once(device, dtype):
    x, w = (torch.randint(-2, 3, (32, 32), device=device).float() for _ in range(2))
    scale_a, scale_b = torch.rand(32, 1, device=device), torch.rand(1, 32, device=device) / 4
    bias, scale_out = torch.randn(32, device=device), torch.tensor([2.7], device=device)
    expected = tanh_gelu(x.double() @ w.double().T * scale_a * scale_b + bias) * scale_out

    def run(out_dtype):
        arguments = (x.to(dtype), w.to(dtype).t(), -1, bias, out_dtype, scale_a, scale_b, scale_out)
        return aiter.hipb_mm(*arguments, use_gelu=True)

    # The sums are exact, so the bound can be tight enough to tell tanh's GELU from erf's.
    assert oracle.relative_error(run(FP32), expected) < 2e-6
    assert_same(run(BF16), run(FP32).to(BF16))


def test_results_are_fp8_by_default_and_saturate(device):
    x = ones(1, 32, dtype=E4M3FNUZ, device=device)
    weights = ones(2, 32, dtype=E5M2, device=device)
    scale_b, scale_c = torch.tensor([[1.0, 100.0]], device=device), ones(device=device) / 2
    for result in (
        tgemm.mm(x, weights, scale_b=scale_b, scale_c=scale_c),
        aiter.hipb_mm(x, weights.t(), -1, scaleB=scale_b, scaleOut=scale_c),
    ):
        assert result.dtype == E4M3FNUZ
        assert code_values(result) == [[16, 240]]


@pytest.mark.parametrize("dtype", [E4M3, E4M3FNUZ], ids=name_of)
@pytest.mark.parametrize("shape", [(4, 64, 128), (16, 4096, 4096), (128, 1536, 4096)], ids=name_of)
def test_tgemm_on_model_shapes_with_unit_scales(default_device, dtype, shape):
    m, n, k = shape
    x, w = (torch.randn(rows, k, device=default_device).to(dtype) for rows in (m, n))
    one, expected = ones(1, device=default_device), x.double() @ w.double().T
    for weights in (w, shuffle_weight(w)):
        result = tgemm.mm(x, weights, otype=BF16, scale_a=one, scale_b=one)
        assert (result.shape, result.dtype) == ((m, n), BF16)
        assert oracle.relative_error(result, expected) < PRODUCT_TOLERANCE + 2**-9


@plain_and_shuffled
@pytest.mark.parametrize("leading", [(), (0,), (32,), (2, 16)], ids=name_of)
def test_tgemm_keeps_leading_dimensions_and_takes_absent_scales_as_one(device, shuffled, leading):
    x, w = random_operand((*leading, 32), device=device), random_operand((32, 32), device=device)
    weights, bias = stored(w.data, shuffled), torch.randn(32, device=device)
    assert_product(tgemm.mm(x.data, weights, bias, FP32, x.scale, w.scale.t()), x, w, bias)
    assert_product(tgemm.mm(x.data, weights, otype=FP32), x.data, w.data)


@plain_and_shuffled
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=name_of)
def test_tgemm_multiplies_wider_operands(default_device, shuffled, dtype):
    x = torch.randn(3, 2, 64, device=default_device).to(dtype).transpose(0, 1)
    w, bias = (torch.randn(shape, device=default_device).to(dtype) for shape in ((48, 64), (48,)))
    weights = stored(w, shuffled)
    with torch.autocast(default_device, BF16):
        same, wide = tgemm.mm(x, weights, bias), tgemm.mm(x, weights, bias, FP32)
    assert (same.dtype, wide.dtype) == (dtype, FP32)
    assert_product(same, x, w, bias, tolerance=1e-5)
    assert_product(wide, x, w, bias, tolerance=1e-5)


def every_product(x, plain, shuffled, x_scale, w_scale, block_scale, bias):
    """One call down each path, for 32 x 32 weights."""
    hipb_options = {"scaleA": x_scale, "scaleB": w_scale.t(), "scaleOut": block_scale}
    return [
        aiter.gemm_a8w8(x, plain, x_scale, w_scale, bias),
        aiter.gemm_a8w8_blockscale(x, plain, x_scale, block_scale),
        aiter.hipb_mm(x, plain.t(), -1, bias, use_gelu=True, **hipb_options),
        tgemm.mm(x, plain, otype=dtypes.fp8),
        aiter.gemm_a8w8_bpreshuffle(x, shuffled, x_scale, w_scale),
        aiter.gemm_a8w8_bpreshuffle(x, shuffle_weight(plain, pad_k_to=64), x_scale, w_scale),
        aiter.gemm_a8w8_blockscale(x, shuffled, x_scale, block_scale, isBpreshuffled=True),
        aiter.hipb_mm(x, shuffled.t(), -1, None, BF16, bpreshuffle=True, **hipb_options),
        tgemm.mm(x, shuffled, bias, BF16, x_scale, w_scale.t()),
        tgemm.mm(x.to(BF16), shuffle_weight(plain.to(BF16)), bias, FP32),
    ]


def arguments_of_every_product(device):
    x, w = operands(5, 32, 32, device)
    extras = torch.rand(1, 1, device=device), torch.randn(32, device=device)
    return x.data, w.data, shuffle_weight(w.data), x.scale, w.scale, *extras


def test_every_call_traces_as_one_graph(default_device):
    torch._dynamo.reset()
    arguments = arguments_of_every_product(default_device)
    compiled = torch.compile(every_product, fullgraph=True, backend="aot_eager")
    for actual, expected in zip(compiled(*arguments), every_product(*arguments), strict=True):
        assert_same(codes_of(actual), codes_of(expected))


def test_a_compiled_tgemm_notices_when_its_weight_becomes_shuffled(default_device):
    torch._dynamo.reset()
    x, w = operands(5, 32, 32, default_device)
    compiled = torch.compile(tgemm.mm, fullgraph=True, backend="eager")
    for shuffled in (False, True, False):
        assert_product(compiled(x.data, stored(w.data, shuffled), None, FP32), x.data, w.data)


@pytest.mark.parametrize("mode", ["eager", "inference", "compiled"])
def test_a_shuffled_weight_that_lost_its_mark_is_not_read_as_plain(default_device, mode):
    x, w = operands(5, 32, 32, default_device)

    def view(weight):
        return aiter.hipb_mm(x.data, weight.t(), -1, None, FP32)

    def linear(weight):
        return tgemm.mm(x.data, weight, None, FP32)

    backend = "aot_eager" if default_device == "cpu" else "inductor"
    with torch.inference_mode(mode == "inference"):
        for call, wrap in [(view, lambda weight: weight), (linear, torch.nn.Parameter)]:
            if mode == "compiled":
                call = torch.compile(call, fullgraph=True, backend=backend)
            assert_product(call(wrap(w.data)), x.data, w.data)
            error = torch._dynamo.exc.Unsupported if mode == "compiled" else ValueError
            with pytest.raises(error, match=r"plain order; got a view .*marked is_shuffled"):
                call(wrap(shuffle_weight(w.data)))


def test_no_call_reads_a_value():
    assert all(result.is_meta for result in every_product(*arguments_of_every_product("meta")))


def test_shuffled_weights_reach_gemm_without_a_copy(monkeypatch):
    addresses = []

    def recording_gemm(a, b, **options):
        addresses.append(b.data.data_ptr() if b.preshuffled else None)
        return fp8kit.gemm(a, b, **options)

    monkeypatch.setattr("fp8kit.compat.aiter.a8w8.gemm", recording_gemm)
    monkeypatch.setattr("fp8kit.compat.aiter.operands.gemm", recording_gemm)
    monkeypatch.setattr("fp8kit.compat.epilogue.gemm", recording_gemm)
    arguments = arguments_of_every_product("cpu")
    every_product(*arguments)
    assert addresses.count(arguments[2].data_ptr()) == 4


SQUARE, ROWS, ONE = ones(32, 32, dtype=E4M3), ones(32, 1), ones(1)
SHUFFLED, INT8, BYTES = shuffle_weight(SQUARE), SQUARE.view(torch.int8), SQUARE.view(torch.uint8)
DEEP, ODD = ones(16, 256, dtype=E4M3), ones(24, 32, dtype=E4M3)
a8w8, bpreshuffle = aiter.gemm_a8w8, aiter.gemm_a8w8_bpreshuffle
blockscale, hipb_mm = aiter.gemm_a8w8_blockscale, aiter.hipb_mm

WRONG_TYPES = {
    "XQ must have a floating type.*int8": lambda: a8w8(INT8, INT8, ROWS, ROWS),
    "WQ must have a floating type.*uint8": lambda: bpreshuffle(SQUARE, BYTES, ROWS, ROWS),
    "XQ must have a floating type.*uint8": lambda: blockscale(BYTES, BYTES, ROWS, ONE),
    "mat1 must have a floating type": lambda: hipb_mm(INT8, INT8, -1),
    "weights must have a floating type": lambda: tgemm.mm(SQUARE, BYTES),
    "inp and weights must both be FP8": lambda: tgemm.mm(SQUARE.to(BF16), SQUARE),
    "w_scale.dtype must be": lambda: a8w8(SQUARE, SQUARE, ROWS, ROWS.half()),
    "^dtype must be": lambda: a8w8(SQUARE, SQUARE, ROWS, ROWS, dtype=torch.int32),
    "otype must be": lambda: tgemm.mm(SQUARE, SQUARE, otype=torch.int8),
    "solution_index must be an integer": lambda: hipb_mm(SQUARE, SQUARE, ones(32)),
    "x must have elements of 1, 2 or 4": lambda: shuffle_weight(SQUARE.double()),
}
WRONG_VALUES = {
    "WQ .*is_shuffled. gemm_a8w8_bpreshuffle": lambda: a8w8(SQUARE, SHUFFLED, ROWS, ROWS),
    "WQ .*is_shuffled. Pass isBpreshuffled": lambda: blockscale(SQUARE, SHUFFLED, ROWS, ONE),
    "mat2 .*is_shuffled. Pass bpreshuffle": lambda: hipb_mm(SQUARE, SHUFFLED.t(), -1),
    "weights .*a view or a copy of a weight marked": lambda: tgemm.mm(SQUARE, SHUFFLED[:16]),
    "x must be in plain order": lambda: shuffle_weight(SHUFFLED),
    r"mat2.t\(\) must be contiguous": lambda: hipb_mm(SQUARE, SHUFFLED, -1, bpreshuffle=True),
    "WQ must have N a multiple of 16.*N = 24": lambda: bpreshuffle(SQUARE, ODD, ROWS, ONE),
    "x must have N a multiple of 16.*N = 24": lambda: shuffle_weight(ODD, pad_k_to=32),
    "x must .*K a multiple of 32.*K = 48": lambda: shuffle_weight(DEEP[:, :48]),
    "x must have shape": lambda: shuffle_weight(ONE),
    "layout must be": lambda: shuffle_weight(SQUARE, (32, 16)),
    "use_int4 must be False": lambda: shuffle_weight(SQUARE, use_int4=True),
    "x must have a multiple of 32 rows": lambda: aiter.shuffle_weight_a16w4(DEEP, 16, True),
    "pad_k_to must be": lambda: shuffle_weight(SQUARE, pad_k_to=-32),
    r"WQ \(N, K\); got": lambda: a8w8(SQUARE, DEEP, ONE, ONE),
    "or a longer K": lambda: bpreshuffle(DEEP, SHUFFLED, ONE, ONE),
    "XQ must have K = 256": lambda: bpreshuffle(
        SQUARE, shuffle_weight(DEEP, pad_k_to=64), ONE, ONE
    ),
    r"x_scale must have shape \(32, 1\).*\(32,\)": lambda: a8w8(SQUARE, SQUARE, ones(32), ROWS),
    r"w_scale must have shape \(32, 1\).*\(1, 32\)": lambda: a8w8(SQUARE, SQUARE, ROWS, ROWS.t()),
    r"x_scale must have shape \(16, 2\)": lambda: blockscale(DEEP, DEEP, ones(2, 16), ones(1, 2)),
    r"x_scale must have shape \(3, 2\)": lambda: blockscale(
        DEEP[:3], DEEP, ones(2, 3), ones(1, 2), BF16, True
    ),
    r"scaleB must have shape \(1, 32\)": lambda: hipb_mm(SQUARE, SQUARE, -1, scaleB=ROWS),
    r"scale_a must have shape \(32, 1\)": lambda: tgemm.mm(SQUARE, SQUARE, scale_a=ones(32)),
    "scale_c must have one element": lambda: tgemm.mm(SQUARE, SQUARE, scale_c=ROWS),
    "scaleA must be on the same": lambda: hipb_mm(SQUARE, SQUARE, -1, scaleA=ONE.to("meta")),
    "bias must have shape": lambda: a8w8(SQUARE, SQUARE, ROWS, ROWS, ROWS),
}


@pytest.mark.parametrize("message", [*WRONG_TYPES, *WRONG_VALUES])
def test_the_error_names_the_argument(message):
    with pytest.raises(TypeError if message in WRONG_TYPES else ValueError, match=message):
        (WRONG_TYPES | WRONG_VALUES)[message]()

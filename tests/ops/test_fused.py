"""The fused quantisers, against float64."""

import functools
import math

import pytest
import torch
from torch.utils._pytree import tree_leaves

import fp8kit
from fp8kit import QTensor
from fp8kit import add_rms_norm_quantize as add_norm
from fp8kit import gated_rms_norm_quantize as gated_norm
from fp8kit import rms_norm_quantize as norm
from fp8kit import silu_mul_quantize as silu_mul
from fp8kit.backends import reference
from fp8kit.bench.suites import fused as bench
from fp8kit.check.oracles import oracle
from fp8kit.ops.quantize.activated import activating_quantizer
from fp8kit.runtime import operators
from fp8kit.scales import Scaling
from tests.support import (
    BLOCKS,
    E4M3,
    INF,
    NAN,
    assert_product,
    assert_same,
    block_slices,
    code_values,
    codes_of,
    each_format,
    name_of,
    strided,
)
from tests.support.fused import (
    BF16,
    FP16,
    FP32,
    OPERATIONS,
    assert_codes,
    assert_operation,
    each_operation,
    inputs_of,
)

pytestmark = pytest.mark.usefixtures("poisoned_allocations")


def matrix(rows, device, dtype=BF16):
    return torch.tensor(rows, dtype=dtype, device=device)


def sample_shape(block):
    """Short edge blocks, but few blocks: the interpreter is slow."""
    return {(3, 5): (2, 4, 7), (128, 128): (2, 130, 150)}.get(block, (2, 19, 150))


@each_operation
@pytest.mark.parametrize("block", [*BLOCKS, (1, 48), (4, 256)], ids=name_of)
@pytest.mark.ragged
def test_every_block(device, operation, block):
    assert_operation(operation, inputs_of(sample_shape(block), device), block=block)


@pytest.mark.parametrize("block", BLOCKS, ids=name_of)
@pytest.mark.ragged
def test_given_scales_of_any_strides_are_used(device, block):
    shape = sample_shape(block)
    scale = (torch.rand((*block_slices(shape, block)[0], 2), device=device) / 30 + 0.002)[..., 1]
    assert_operation("add_rms_norm", inputs_of(shape, device), block=block, scale=scale)


@each_operation
@pytest.mark.parametrize(
    "options",
    [{"pow2": True, "block": (1, 64)}, {"scale": 0.003}, {"scale": 0.003, "pow2": True}],
    ids=name_of,
)
def test_static_and_power_of_two_scales(device, operation, options):
    assert_operation(operation, inputs_of((7, 256), device), **options)


@each_operation
@each_format
def test_every_format(device, operation, dtype):
    assert_operation(operation, inputs_of((7, 256), device), dtype=dtype, block=(1, 128))


@each_operation
@pytest.mark.parametrize(
    ("dtype", "weight_dtype"), [(BF16, BF16), (FP16, FP16), (FP16, FP32), (FP32, BF16)], ids=name_of
)
def test_every_type_of_input(device, operation, dtype, weight_dtype):
    assert_operation(operation, inputs_of((3, 4096), device, dtype, weight_dtype))


@pytest.mark.parametrize("operation", ["add_rms_norm", "gate_then_norm", "silu_mul"])
@pytest.mark.parametrize(
    ("shape", "block"),
    [
        ((5,), "row"),
        ((5,), "outer"),
        ((3, 40), "outer"),
        ((70, 1), "row"),
        ((70, 1), (1, 1)),
        ((2, 1, 3, 127), (1, 128)),
        ((2, 7168), (1, 128)),
        ((2, 16384), "row"),
        ((2, 16385), (1, 4096)),
        ((1, 33001), "row"),
    ],
    ids=name_of,
)
@pytest.mark.ragged
def test_any_width_and_leading_dimensions(device, operation, shape, block):
    assert_operation(operation, inputs_of(shape, device), block=block)


@pytest.mark.parametrize("activation", ["silu", "swish", "sigmoid"])
@pytest.mark.parametrize("norm_before_gate", [True, False])
def test_gates_keep_their_tails_and_eps_counts(device, activation, norm_before_gate):
    x, _, weight = inputs_of((5, 256), device)
    gate = (torch.randn(5, 256) * 3 + torch.tensor([[-60], [-15], [0], [15], [200]])).to(x)
    options = {"activation": activation, "norm_before_gate": norm_before_gate}
    gates = oracle.activation(gate, activation)
    before, after = (1, gates) if norm_before_gate else (gates, 1)
    exact = oracle.rms_norm(x.double() * before, weight, 0.25) * after
    assert_codes(gated_norm(x, gate, weight, eps=0.25, **options), exact)


@pytest.mark.parametrize("block", ["row", "tensor", (16, 128)], ids=name_of)
@pytest.mark.parametrize("dtypes", [(BF16, BF16), (FP16, FP16), (BF16, FP32)], ids=name_of)
def test_the_sum_is_pytorchs_and_the_inputs_stay(device, block, dtypes):
    x, residual, weight = inputs_of((2, 5, 150), device, FP32)
    x, residual = x.to(dtypes[0]), residual.to(dtypes[1])
    expected, kept = x + residual, residual.clone()
    _, sums = add_norm(x, residual, weight, block=block)
    assert sums.dtype == expected.dtype
    assert_same(sums, expected)
    assert_same(residual, kept)


@pytest.mark.parametrize("operation", ["add_rms_norm", "norm_then_gate", "gate_then_norm"])
@pytest.mark.parametrize("block", [(1, 32), (1, 48)], ids=name_of)
def test_strided_views(device, operation, block):
    x, other, weight = inputs_of((6, 100), device)
    assert_operation(operation, (strided(x), other.T.contiguous().T, strided(weight)), block=block)
    assert_operation(operation, (x, other[:1].expand_as(x), weight), block=block)


def test_silu_mul_of_a_strided_view(device):
    x = strided(torch.randn(2, 3, 50, device=device)).transpose(0, 1)
    assert_codes(silu_mul(x), oracle.activation(x[..., :25]) * x[..., 25:])


@each_operation
@pytest.mark.parametrize("shape", [(0, 8), (3, 0), (2, 0, 4)], ids=name_of)
def test_empty_tensors_get_scales_of_one(device, operation, shape):
    for block in ("row", "tensor", "outer", (1, 128)):
        result = OPERATIONS[operation][0](*inputs_of(shape, device), block=block)
        assert result.shape == shape
        assert_same(result.scale, torch.ones(block_slices(shape, block)[0]))


def test_float16_is_squared_in_float32(device):
    x, ones = matrix([[300, -300, 300, -300]], device, FP16), matrix([1] * 4, device, FP16)
    assert code_values(norm(x, ones, dtype=E4M3).data) == [[448, -448, 448, -448]]


def test_nothing_is_rounded_before_the_codes(device):
    ones = matrix([1, 1], device)
    assert code_values(norm(matrix([[23, 14]], device), ones, dtype=E4M3).data) == [[448, 288]]
    # 272.5 would round to 272 in bfloat16, and that tie to 256.
    result, sums = add_norm(
        matrix([[448, 272]], device), matrix([[0, 0.5]], device), ones, dtype=E4M3
    )
    assert (code_values(result.data), sums.tolist()) == ([[448, 288]], [[448, 272]])


def test_under_weights_of_one_only_exact_ties_go_either_way(device):
    x = torch.randn(32, 512, device=device, dtype=BF16)
    result = norm(x, torch.ones(512, device=device), dtype=E4M3, block=(1, 128))
    quotients = x.double() * 448 / oracle.block_amax(x, 1, 128)
    found = torch.tensor(code_values(result.data), device=device)
    distance = (oracle.nearest_values(quotients, E4M3) - quotients).abs()
    assert_same((found - quotients).abs(), distance)


@pytest.mark.parametrize("block", ["row", (1, 16), (1, 24), "tensor"], ids=name_of)
@pytest.mark.parametrize("operation", list(OPERATIONS)[:4])
def test_a_sum_of_squares_that_is_not_finite_makes_only_its_row_nan(device, operation, block):
    x, other, weight = inputs_of((6, 40), device)
    x[1, 3], x[2, 39], x[3, 20], other[3, 20], x[4], other[4] = NAN, -INF, 1e30, 1, 0, 0
    call, answer = OPERATIONS[operation]
    exact = answer(x, other, weight)
    exact[1:4] = NAN
    assert_codes(call(x, other, weight, block=block), exact)


@each_format
@pytest.mark.parametrize("options", [{}, {"scale": 0.01}], ids=name_of)
def test_any_other_nan_or_infinity_harms_one_element(device, dtype, options):
    x, gate, weight = inputs_of((3, 40), device)
    gate[0, :3], weight[5], weight[6] = matrix([NAN, INF, -INF], device), INF, NAN
    assert_operation("norm_then_gate", (x, gate, weight), dtype=dtype, **options)
    x[1, :2] = matrix([NAN, INF], device)
    assert_operation("silu_mul", (x, gate, weight), dtype=dtype, **options)


def test_given_scales_saturate_or_make_their_block_nan(device):
    scale = matrix([[2**-126], [2**127], [0], [-1], [INF], [NAN], [1e-40]], device, FP32)
    x, weight = matrix([[1, -1, 0, 0]] * 7, device), matrix([2**126] * 4, device)
    result = norm(x, weight, eps=0.5, dtype=E4M3, scale=scale)
    expected = [[448, -448, 0, 0], [0.5, -0.5, 0, 0], *[[NAN] * 4] * 5]
    assert_same(torch.tensor(code_values(result.data)), expected)


def test_there_is_no_gradient(device):
    inputs = [each.requires_grad_() for each in inputs_of((2, 8), device)]
    results = tree_leaves([add_norm(*inputs), gated_norm(*inputs), silu_mul(inputs[0])])
    assert not any(each.requires_grad for each in results)


@pytest.mark.parametrize(("recipe", "block"), [("rowwise", "row"), ("blockwise", (1, 128))])
def test_linear_reads_the_codes_and_scales_where_they_lie(fast_device, recipe, block, monkeypatch):
    x, _, weight = inputs_of((2, 9, 384), fast_device)
    layer = torch.nn.Linear(384, 48, device=fast_device, dtype=BF16)
    layer = fp8kit.nn.Linear.from_float(layer, recipe=recipe).requires_grad_(False)
    quantized, operands, launch_gemm = (
        norm(x, weight, block=block),
        [],
        fp8kit.ops.gemm.dense.launch_gemm,
    )

    def recording(plan, a, *rest):
        operands.append(a)
        launch_gemm(plan, a, *rest)

    monkeypatch.setattr(fp8kit.ops.gemm.dense, "launch_gemm", recording)
    monkeypatch.setattr(operators, "card_of", lambda _: None)  # a recording has no addresses
    operators.forget_replays()
    trained = torch.nn.Parameter(layer.qweight.dequantize())
    assert_product(layer(quantized), quantized, layer.qweight, layer.bias)
    assert_product(fp8kit.linear(quantized, layer.qweight), quantized, layer.qweight)
    result = fp8kit.linear(quantized, trained, recipe=recipe)
    assert_product(result.detach(), quantized, layer.qweight)
    places = [(a.data.data_ptr(), a.scale.data_ptr(), a.scale.stride(0)) for a in operands]
    assert places == [(quantized.data.data_ptr(), quantized.scale.data_ptr(), 1)] * 3


@pytest.mark.slow
def test_compiled_calls_give_the_same_bits_for_any_batch(default_device):
    def chain(x, other, weight, static):
        return (
            fp8kit.linear(norm(x, weight, block=(1, 128), pow2=True), projection),
            add_norm(x, other, weight, eps=1e-5, block="outer"),
            gated_norm(x, other, weight, activation="sigmoid", scale=static),
            silu_mul(x, block=(1, 32)),
        )

    torch._dynamo.reset()
    projection = fp8kit.quantize(torch.randn(16, 256, device=default_device), block=(128, 128))
    compiled = torch.compile(chain, fullgraph=True, dynamic=True)
    for rows in (5, 33):
        x, other, weight = inputs_of((2, rows, 256), default_device)
        inputs = x, other, torch.nn.Parameter(weight), torch.tensor(0.01, device=default_device)
        pairs = zip(tree_leaves(compiled(*inputs)), tree_leaves(chain(*inputs)), strict=True)
        for actual, expected in pairs:
            assert_same(actual.double(), expected.double())


@pytest.mark.parametrize("mistake", ["one step", "two steps", "scale", "NaN"])
def test_the_measure_of_codes_can_fail(mistake):
    x = torch.rand(10, 100) + 1
    x[:, 0] = 3
    result, scale = fp8kit.quantize(x, E4M3), torch.tensor(3 / 448).double()
    assert oracle.share_of_other_codes(result, x.double(), scale) == 0
    codes = codes_of(result.data)
    codes[4, 7] = {"one step": codes[4, 7] + 1, "two steps": codes[4, 7] - 2, "NaN": 0x7F}.get(
        mistake, codes[4, 7]
    )
    result = QTensor(codes.view(E4M3), result.scale * (1.0001 if mistake == "scale" else 1), "row")
    expected = 1e-3 if mistake == "one step" else math.inf
    assert oracle.share_of_other_codes(result, x.double(), scale) == expected


def test_the_benchmark_notices_a_wrong_result(monkeypatch):
    measure = functools.partial(bench.measure, (3, 200), torch.device("cpu"), compiles=False)
    found, real = measure(), reference.quantize
    assert all(each.correct for each in found.values())
    operations = ("rms_norm", "add_rms_norm", "gated_rms_norm", "silu_mul")
    assert [found[f"fp8kit {name} row"].moved_bytes / 600 for name in operations] == [3, 7, 5, 5]

    def rounding_first(x, out, scaling, given, prologue):
        real(x, out, scaling, given, prologue._replace(rounds=True))

    monkeypatch.setattr(reference, "quantize", rounding_first)
    assert all(each.correct != name.startswith("fp8kit") for name, each in measure().items())


X, W = torch.ones(4, 8), torch.ones(8)
WRONG_TYPES = {
    "x must be a torch.Tensor; got QTensor": lambda: norm(fp8kit.quantize(X), W),
    "x.dtype must be one of .*bfloat16.*got torch.float64": lambda: silu_mul(X.double()),
    "weight must be a torch.Tensor; got NoneType": lambda: norm(X, None),
    "residual.dtype must be .*got torch.int32": lambda: add_norm(X, X.int(), W),
    "eps must be a number; got NoneType": lambda: norm(X, W, eps=None),
    "dtype must be one of .*e4m3fn.*got torch.uint8": lambda: norm(X, W, dtype=torch.uint8),
}
WRONG_VALUES = {
    "activation must be one of 'silu', 'swish', 'sigmoid'; got 'relu'": lambda: gated_norm(
        X, X, W, activation="relu"
    ),
    "x must have 1 or more dimensions": lambda: norm(W[0], W),
    r"x must have shape \(..., 2C\).*got \(4, 7\)": lambda: silu_mul(X[:, 1:]),
    r"weight must have shape \(8,\).*got \(4,\)": lambda: norm(X, W[:4]),
    r"residual must have shape \(4, 8\).*got \(8,\)": lambda: add_norm(X, W, W),
    r"gate must have shape \(4, 8\).*got \(8, 4\)": lambda: gated_norm(X, X.T, W),
    "weight must be on the same device as x, cpu; got meta": lambda: norm(X, W.to("meta")),
    "eps must be a finite .*got -1": lambda: add_norm(X, X, W, eps=-1),
    "eps must be a finite .*got nan": lambda: gated_norm(X, X, W, eps=NAN),
    "block must be .*got 128": lambda: silu_mul(X, block=128),
    r"2 or more dimensions; got shape \(8,\)": lambda: norm(W, W, block=(1, 128)),
    "scale must be a positive.*got 0": lambda: norm(X, W, scale=0),
    r"scale must have shape \(4, 1\).*got \(4, 2\)": lambda: silu_mul(
        X, block=(1, 4), scale=X[:, :2]
    ),
}


@pytest.mark.parametrize("message", [*WRONG_TYPES, *WRONG_VALUES])
def test_the_error_names_the_argument(message):
    with pytest.raises(TypeError if message in WRONG_TYPES else ValueError, match=message):
        (WRONG_TYPES | WRONG_VALUES)[message]()


@pytest.mark.parametrize("widths", [(5,), (1024, 1), (130, 3000, 7)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2fnuz], ids=str)
def test_parts_are_activated_and_quantised_as_one_row(device, widths, dtype):
    names = ("silu", "gelu", "gelu_tanh")[: len(widths)]
    parts = [torch.randn(width, 4, device=device, dtype=torch.bfloat16).T for width in widths]
    parts[0][1, 0], parts[-1][2, -1] = torch.nan, torch.inf
    for each in parts:
        each[3] = 0
    codes, scale, *_ = activating_quantizer(parts, names, Scaling(dtype))
    exact = torch.cat(list(map(oracle.activation, parts, names)), 1)
    exact = exact.masked_fill(exact.isinf(), torch.nan)
    needed = exact.nan_to_num(0).abs().amax(1, keepdim=True) / oracle.top_of(dtype)
    needed[3] = 1
    assert oracle.share_of_other_codes(fp8kit.QTensor(codes, scale, "row"), exact, needed) <= 1e-3

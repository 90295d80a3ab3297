"""What the ONNX runner fuses: epilogues, alone and after products, and attention."""

import pytest
import torch

import fp8kit
from fp8kit.backends.epilogues import Encoding, Epilogue, Scaled, Window
from fp8kit.check.cases.epilogue import (
    ATTENTION_BOUND,
    expected_attention,
    random_attention,
    results_error,
)
from fp8kit.check.oracles import oracle
from fp8kit.check.oracles.convolution_oracle import convolution, largest_in_windows
from fp8kit.formats import FORMATS
from fp8kit.ops.attention.encoded import attend
from fp8kit.ops.conv.conv2d import convolve
from fp8kit.ops.conv.pooling import max_pool
from fp8kit.ops.gemm.epilogue import finish, gemm_with_epilogue
from tests.support import (
    E4M3,
    INF,
    NAN,
    PRODUCT_TOLERANCE,
    assert_same,
    code_values,
    each_format,
    every_value,
    expected_codes,
    from_codes,
    random_operand,
)

ENCODING = Encoding(E4M3, 0.02, 240.0)
ACTIVATIONS = ["identity", "clip", "silu", "sigmoid", "gelu", "gelu_tanh"]


@each_format
@pytest.mark.parametrize("scale", [0.109375, 3e-5])
def test_encoding_divides_exactly_and_saturates_infinity(device, dtype, scale):
    x = every_value(torch.float16)
    encoding = Encoding(dtype, scale, FORMATS[dtype].max_value)
    codes = finish(x.to(device), Epilogue(encoding=encoding), None).codes
    expected = expected_codes(x.float() / torch.tensor(scale), dtype)
    assert torch.equal(codes.view(torch.uint8).cpu(), expected)
    assert code_values(from_codes(expected[x.isposinf()], dtype)) == [encoding.largest]


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("residual_last", [False, True])
def test_an_epilogue_alone(device, poisoned_allocations, activation, residual_last):
    x, residual = 3 * torch.randn(2, 45, 67, device=device)
    epilogue = Epilogue(residual, activation, (-1.0, 6.0), residual_last, ENCODING)
    out = finish(x, epilogue, torch.float32)
    assert results_error(out, x.double(), 1 + x.abs(), epilogue) <= 1e-6


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_nan_survives_every_activation(device, activation):
    x = torch.tensor([NAN, 1e30, INF], device=device)
    out = finish(x, Epilogue(activation=activation, encoding=ENCODING), torch.float32)
    large = [1.0, 1.0] if activation == "sigmoid" else [1e30, INF]
    assert_same(out.values, [NAN, *large])
    assert_same(out.codes.float(), [NAN, *[48.0 if activation == "sigmoid" else 240.0] * 2])


@pytest.mark.parametrize(
    "view",
    [lambda x: x.permute(2, 0, 1), lambda x: x[:, ::2, 1:], lambda x: x[:1].expand(3, -1, -1)],
    ids=["permuted", "sliced", "expanded"],
)
def test_an_epilogue_takes_any_strides(device, view):
    x = view(torch.randn(4, 6, 5, device=device))
    residual = torch.randn(x.shape, device=device)
    assert_same(finish(x, Epilogue(residual), torch.float32).values, x + residual)


@pytest.mark.ragged
@pytest.mark.parametrize("wants_values", [False, True])
@pytest.mark.parametrize("activation", ["identity", "gelu"])
@pytest.mark.parametrize(("m", "n"), [(3, 144), (1000, 272), (1000, 67)])
def test_after_a_dense_product(fast_device, poisoned_allocations, m, n, activation, wants_values):
    a = random_operand((m, 208), "tensor", E4M3, fast_device)
    b, bias = random_operand((n, 208), "row", E4M3, fast_device), torch.randn(n, device=fast_device)
    epilogue = Epilogue(activation=activation, encoding=ENCODING)
    out = gemm_with_epilogue(a, b, bias, epilogue, torch.float32, wants_values)
    sizes = oracle.product(oracle.values(a).abs(), oracle.values(b).abs(), bias.abs())
    assert (out.values is not None) == wants_values
    assert results_error(out, oracle.product(a, b, bias), sizes, epilogue) <= PRODUCT_TOLERANCE


@pytest.mark.hopper
def test_after_a_product_whose_operands_must_be_aligned_first(poisoned_allocations):
    a, b = (random_operand((rows, 523), "row", E4M3, "cuda") for rows in (1000, 272))
    plan, epilogue = fp8kit.explain(a, b, out_dtype=torch.float32), Epilogue(encoding=ENCODING)
    assert (plan.kernel, plan.copied) == ("persistent", "ab")
    out = gemm_with_epilogue(a, b, None, epilogue, torch.float32, False)
    sizes = oracle.product(oracle.values(a).abs(), oracle.values(b).abs())
    assert results_error(out, oracle.product(a, b), sizes, epilogue) <= PRODUCT_TOLERANCE


@pytest.mark.ragged
@pytest.mark.parametrize("activation", ["clip", "silu"])
@pytest.mark.parametrize("groups", [1, 32])
def test_after_a_convolution(device, poisoned_allocations, activation, groups):
    x = random_operand((2, 32, 7, 6), "outer", E4M3, device)
    weight = random_operand((32, 32 // groups, 3, 3), "outer", E4M3, device)
    window = Window(before=(1, 2), after=(1, 0), groups=groups)
    residual = torch.randn(2, 32, 7, 6, device=device)
    epilogue = Epilogue(residual, activation, (0.0, 6.0), activation == "silu", ENCODING)
    sides = [Scaled(each.data, each.scale.flatten()) for each in (x, weight)]
    out = convolve(*sides, None, window, epilogue, torch.float16)
    left, right = oracle.values(x), oracle.values(weight)
    sums = convolution(left, right, None, *window)
    sizes = convolution(left.abs(), right.abs(), None, *window)
    assert results_error(out, sums, sizes, epilogue) <= PRODUCT_TOLERANCE


@each_format
def test_every_code_as_a_residual(device, dtype):
    codes, x = from_codes(range(256), dtype, device), torch.zeros(256, device=device)
    out = finish(x, Epilogue(codes, residual_scale=0.25), torch.float32)
    assert_same(out.values, oracle.code_values(dtype) / 4)


@pytest.mark.ragged
@pytest.mark.parametrize("window", [Window(), Window((2, 3), (1, 2), (0, 1), (2, 1))])
@pytest.mark.parametrize(("channels", "kernel"), [(3, (1, 1)), (80, (3, 3)), (67, (2, 5))])
def test_max_pooling(device, poisoned_allocations, channels, kernel, window):
    x = (torch.randn(3, 9, 8, channels, device=device) - 2).half().permute(0, 3, 1, 2)
    x[1, 2, 3, 4] = NAN
    values, codes = max_pool(x, kernel, window, ENCODING, True)
    expected = largest_in_windows(x, kernel, *window[:4]).float().cpu()
    assert_same(values, expected)
    quotients = (expected / torch.tensor(ENCODING.scale)).clamp(-240, 240)
    assert torch.equal(codes.view(torch.uint8).cpu(), expected_codes(quotients, E4M3))


@pytest.mark.ragged
@pytest.mark.parametrize(("keys", "depth"), [(1, 64), (19, 24), (128, 64), (203, 32), (400, 128)])
def test_attention(device, poisoned_allocations, keys, depth):
    attention = random_attention(E4M3, keys, depth, device)
    epilogue = Epilogue(encoding=ENCODING)
    out = attend(attention, ENCODING, torch.float32)
    assert oracle.relative_error(out.values, expected_attention(attention)) <= ATTENTION_BOUND
    assert results_error(out, out.values.double(), out.values.abs(), epilogue) <= 1e-6


@each_format
def test_attention_in_every_format_with_no_mask(device, dtype):
    attention = random_attention(dtype, 40, 32, device)._replace(mask=None)
    result = attend(attention, None, torch.float32).values
    assert oracle.relative_error(result, expected_attention(attention)) <= ATTENTION_BOUND


@pytest.mark.parametrize("keys", [20, 300])
def test_a_row_that_is_masked_whole_is_as_softmax_has_it(device, keys):
    attention = random_attention(E4M3, keys, 32, device, queries=16)
    mask = torch.zeros(2, 2, 16, keys, device=device)
    mask[0, 0, 0], mask[0, 0, 1] = -INF, torch.finfo(torch.float32).min
    attention = attention._replace(mask=mask)
    result, expected = attend(attention, None, torch.float32).values, expected_attention(attention)
    assert torch.equal(result.isnan(), expected.isnan())
    assert oracle.relative_error(result[0, 0, 1], expected[0, 0, 1]) <= ATTENTION_BOUND

"""AITER's and vLLM's quantisers keep their own scale rules and layouts."""

import inspect
import re

import numpy as np
import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.utils._pytree import tree_leaves

import fp8kit
from fp8kit import QTensor
from fp8kit.check.oracles import oracle
from fp8kit.compat import aiter, vllm
from fp8kit.compat.aiter import act_mul_and_fp8_group_quant as act_mul
from fp8kit.compat.aiter import fused_rms_fp8_group_quant as rms_groups
from fp8kit.compat.aiter import fused_rms_fp8_per_tensor_static_quant as rms_static
from fp8kit.compat.aiter import fused_rms_gated_fp8_group_quant as gated
from fp8kit.compat.aiter import fused_silu_mul_fp8_per_tensor_static_quant as silu_static
from fp8kit.compat.vllm import convert_fp8, per_token_group_quant_fp8, scaled_fp8_quant
from tests.support import (
    E4M3,
    E4M3FNUZ,
    E5M2,
    E5M2FNUZ,
    INF,
    NAN,
    TOP,
    assert_same,
    code_values,
    codes_of,
    each_format,
    expected_codes,
    from_codes,
    name_of,
    strided,
)
from tests.support.fused import BF16, FP16, FP32, assert_codes, inputs_of, power_of_two_above

pytestmark = pytest.mark.usefixtures("poisoned_allocations")

LARGEST = {E4M3: 448, E4M3FNUZ: 240, E5M2: 57344, E5M2FNUZ: 57344}


def sample(shape, device, dtype=BF16):
    """Its first row is zeros and its second tiny, where the libraries' floors differ."""
    x = inputs_of(shape, device, FP32)[0]
    x.view(-1, shape[-1])[:2] *= torch.tensor([[0], [1e-12]], device=device)
    return x.to(dtype)


def amax_of(x, group):
    return x.float().cpu().abs().unflatten(-1, (-1, group)).amax(-1)


def assert_exact(codes, scale, x, expected_scale, dtype, largest=INF):
    """For scales along the last axis."""
    assert codes.dtype == dtype
    assert_same(scale, expected_scale)
    divisor = expected_scale.repeat_interleave(x.shape[-1] // expected_scale.shape[-1], -1)
    quotients = (x.float().cpu() / divisor).clamp(-largest, largest)
    assert_same(codes_of(codes), expected_codes(quotients, dtype))


def assert_rounded(actual, exact, dtype):
    assert actual.dtype == dtype
    error = torch.finfo(dtype).eps / 2 + 1e-6
    torch.testing.assert_close(actual.double(), exact, rtol=error, atol=2**-25)


@each_format
def test_aiter_puts_amax_at_the_formats_largest_value(device, dtype):
    x, top = sample((2, 3, 128), device), LARGEST[dtype]
    whole = x.float().abs().max().cpu().view(1) / top
    assert_exact(*aiter.per_tensor_quant(x, quant_dtype=dtype), x, whole, dtype)
    rows = amax_of(x, 128) / top
    assert_exact(*aiter.pertoken_quant(x, quant_dtype=dtype), x, rows + (rows == 0), dtype)
    groups = amax_of(x, 32).clamp(min=1e-10) / top
    codes, scales = aiter.per_group_quant_hip(x, None, dtype, 32)
    assert_exact(codes, scales, x, groups, dtype)
    assert scales.is_contiguous()


def test_aiters_smoothing_limit_and_given_scales(device):
    x, _, smooth = inputs_of((2, 3, 40), device)
    found = aiter.pertoken_quant(x, None, smooth, FP32, E4M3, 100)
    assert_exact(*found, x * smooth, amax_of(x * smooth, 40) / 100, E4M3)
    given = torch.rand(2, 3, 1) / 100
    found = aiter.pertoken_quant(x, given.to(device), quant_dtype=E4M3FNUZ, dtypeMax=100)
    assert_exact(*found, x, given, E4M3FNUZ)
    codes, scale = aiter.per_tensor_quant(x, torch.tensor(0.3, device=device), BF16, E4M3)
    assert_same(codes_of(codes), expected_codes(x.float().cpu() / 0.3, E4M3))
    assert (scale.dtype, scale.tolist()) == (BF16, [0.30078125])


def test_transposed_scales_lie_by_column_whatever_their_strides_say(device):
    x, _, weight = inputs_of((5, 384), device)
    for call in (
        lambda **flags: aiter.per_group_quant_hip(x, quant_dtype=E4M3, **flags)[1],
        lambda **flags: rms_groups(x, weight, 1e-6, **flags)[0][1],
    ):
        plain, transposed = call(), call(transpose_scale=True)
        assert (transposed.shape, transposed.stride()) == ((5, 3), (3, 1))
        assert_same(transposed.flatten(), plain.T.flatten())
    truthful = call(transpose_scale=True, is_x_scale_strided=True)
    assert truthful.stride() == (1, 5)
    assert_same(truthful, plain)


@each_format
@pytest.mark.parametrize("with_options", [False, True])
def test_aiters_norm_in_groups(device, dtype, with_options):
    (_, residual, weight), x = inputs_of((5, 200), device), sample((5, 200), device)
    second, _, second_weight = inputs_of((5, 72), device, FP16)
    if with_options:
        found = rms_groups(x, weight, 0.1, second, second_weight, 0.3, 64, dtype, residual, True)
        exact = oracle.rms_norm(x.double() + residual, weight, 0.1)
        assert_rounded(found[1], exact, BF16)
        assert_rounded(found[2], oracle.rms_norm(second, second_weight, 0.3), BF16)
        assert_same(found[3], x + residual)
    else:
        found = rms_groups(x, weight, 0.1, group_size=64, dtype_quant=dtype)
        exact = oracle.rms_norm(x, weight, 0.1)
        assert found[1:] == (None, None, None)
    assert found[0][0].dtype == dtype
    assert_codes(QTensor(*found[0], (1, 64)), exact, lambda amax: max(amax, 1e-10) / LARGEST[dtype])


@each_format
@pytest.mark.parametrize("rounds", [False, True])
def test_aiters_static_quantisers(device, dtype, rounds):
    x, other, weight = inputs_of((16, 200), device)
    scale = torch.tensor([1.3 / LARGEST[dtype]], device=device)

    def check(codes, exact):
        assert codes.dtype == dtype
        exact = exact.to(BF16).double() if rounds else exact
        assert_codes(QTensor(codes, scale, "tensor"), exact, given=scale[0])

    found = rms_static(x, weight, 1e-6, scale, other, weight, 0.5, dtype, other, True, rounds)
    exact = oracle.rms_norm(x.double() + other, weight)
    check(found[0], exact)
    assert_rounded(found[1], exact, BF16)
    assert_rounded(found[2], oracle.rms_norm(other, weight, 0.5), BF16)
    assert_same(found[3], x + other)
    check(silu_static(torch.cat([other, x], 1), scale, dtype, rounds), oracle.activation(other) * x)


@each_format
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"group_size": 32, "use_ue8m0": True, "activation": "sigmoid"},
        {"group_size": 48, "norm_before_gate": False, "activation": "swish"},
        {"fp8_min": -96.0, "fp8_max": 96.0, "fp8_min_scaling_factor": 0.003},
    ],
    ids=["defaults", "ue8m0", "gate first", "bounds"],
)
def test_aiters_gated_norm_has_224_and_a_floor_on_the_scale(device, dtype, options):
    (_, z, weight), x = inputs_of((6, 96), device), sample((6, 96), device)
    bias = torch.randn(96, device=device) * (torch.arange(96, device=device) >= 48)
    bias = bias if "group_size" in options else None
    codes, scales = gated(x, weight, bias, z, 1e-5, out_dtype=dtype, **options)

    gates = oracle.activation(z, options.get("activation", "silu"))
    before, after = (1, gates) if options.get("norm_before_gate", True) else (gates, 1)
    exact = oracle.rms_norm(x.double() * before, weight, 1e-5)
    exact = (exact if bias is None else exact + bias) * after
    top = options.get("fp8_max", 224 if dtype == E4M3FNUZ else LARGEST[dtype])
    floor = options.get("fp8_min_scaling_factor", 1 / (512 * top))
    rounded = power_of_two_above if "use_ue8m0" in options else float
    group = options.get("group_size")
    assert (codes.dtype, scales.is_contiguous()) == (dtype, True)
    assert scales.shape == ((6, 96 // group) if group else (6,))
    result = QTensor(codes, scales.view(6, -1), (1, group or 96))
    assert_codes(result, exact, lambda amax: max(amax and rounded(amax / top), floor))


@pytest.mark.parametrize("dtype", [E4M3FNUZ, E5M2], ids=name_of)
@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
def test_aiters_activations(device, dtype, activation):
    up, gate = sample((8, 200), device), (2 * torch.randn(8, 200)).to(device, BF16)
    codes, scales = act_mul(torch.cat([gate, up], 1), activation, 128, dtype)
    assert (codes.dtype, scales.is_contiguous()) == (dtype, True)
    exact = oracle.activation(gate, activation) * up
    assert_codes(QTensor(codes, scales, (1, 128)), exact, lambda a: max(a, 1e-10) / LARGEST[dtype])


def test_the_oracles_activations_are_pytorchs():
    x, functional = torch.linspace(-4, 4, 99).double(), torch.nn.functional
    torch.testing.assert_close(oracle.activation(x), functional.silu(x))
    torch.testing.assert_close(oracle.activation(x, "gelu"), functional.gelu(x))
    with_tanh = functional.gelu(x, approximate="tanh")
    torch.testing.assert_close(oracle.activation(x, "gelu_tanh"), with_tanh)


@each_format
def test_vllms_dynamic_scales(device, dtype):
    x, top = sample((6, 128), device), TOP[dtype]
    whole = x.float().abs().max().cpu().view(1) / top
    assert_exact(*scaled_fp8_quant(x, dtype=dtype), x, whole, dtype)
    for bound in (None, 1.5, 1e-4):
        limit = bound and torch.tensor([bound], device=device)
        found = scaled_fp8_quant(x, None, None, limit, True, dtype=dtype)
        rows = (amax_of(x, 128).clamp(max=bound or INF) / top).clamp(min=1 / (512 * top))
        assert_exact(*found, x, rows, dtype, top)


@pytest.mark.parametrize(
    ("shape", "group_shape", "grid"),
    [
        ((), None, (1, 1)),
        ((1,), (-1, -1), (1, 1)),
        ((8,), (1, -1), (8, 1)),
        ((8,), (-1, 1), (1, 8)),
        ((2,), (-1, 4), (1, 2)),
        ((8, 1), None, (8, 1)),
        ((8, 2), (1, 4), (8, 2)),
        ((2, 4), None, (2, 4)),
    ],
    ids=name_of,
)
def test_vllms_static_scales_saturate_at_224(device, shape, group_shape, grid):
    x, scale = torch.randn(8, 8, device=device), (torch.rand(shape, device=device) + 1) / 400
    codes, returned = scaled_fp8_quant(x, scale, group_shape=group_shape, dtype=E4M3FNUZ)
    assert returned is scale
    divisor = torch.kron(scale.cpu().view(grid), torch.ones(8 // grid[0], 8 // grid[1]))
    assert_same(codes_of(codes), expected_codes((x.cpu() / divisor).clamp(-224, 224), E4M3FNUZ))


def test_vllms_saturation_hides_no_nan(device):
    x, one = torch.tensor([[NAN, INF, -1e9, 3]], device=device), torch.ones(1, device=device)
    codes, _ = scaled_fp8_quant(x, one, dtype=E4M3FNUZ)
    assert_same(torch.tensor(code_values(codes)), [[NAN, NAN, -224, 3]])


def test_vllms_padding_and_output(device):
    x = torch.randn(3, 40, device=device)
    codes, scales = scaled_fp8_quant(x, use_per_token_if_dynamic=True)
    assert codes.dtype == fp8kit.fp8_dtype(device)
    for padding, rows in ((2, 3), (17, 17)):
        padded, padded_scales = scaled_fp8_quant(x, None, padding, None, True)
        assert (padded.shape, padded_scales.shape) == ((rows, 40), (rows, 1))
        assert_same(codes_of(padded[:3]), codes_of(codes))
        assert_same(padded_scales[:3], scales)
    output = strided(from_codes(torch.zeros(3, 40), E5M2, device))
    found = scaled_fp8_quant(x, use_per_token_if_dynamic=True, output=output)
    assert found[0] is output
    assert_exact(*found, x, amax_of(x, 40) / 57344, E5M2)


@each_format
@pytest.mark.parametrize("use_ue8m0", [None, True])
def test_vllms_groups(device, dtype, use_ue8m0):
    x, out = sample((2, 3, 128), device), from_codes(torch.zeros(2, 3, 128), dtype, device)
    codes, scales = per_token_group_quant_fp8(x, 64, 1e-6, out_q=out, use_ue8m0=use_ue8m0)
    expected = amax_of(x, 64).clamp(min=1e-6) / TOP[dtype]
    expected = expected.apply_(power_of_two_above) if use_ue8m0 else expected
    assert (codes is out, scales.is_contiguous()) == (True, True)
    assert_exact(codes, scales, x, expected, dtype)


@pytest.mark.parametrize(
    ("shape", "aligned", "strides"),
    [
        ((5, 96), False, (1, 5)),
        ((5, 96), True, (1, 8)),
        ((2, 5, 96), False, (15, 1, 5)),
        ((2, 5, 96), True, (24, 1, 8)),
    ],
    ids=name_of,
)
def test_vllms_scales_by_column(device, shape, aligned, strides):
    x = sample(shape, device)
    codes, scales = per_token_group_quant_fp8(x, 32, 1e-10, E4M3, True, aligned)
    assert scales.stride() == strides
    assert_exact(codes, scales, x, amax_of(x, 32).clamp(min=1e-10) / 448, E4M3)


@each_format
@pytest.mark.parametrize("layout", [torch.clone, strided])
def test_a_cache_is_converted_both_ways(device, dtype, layout):
    x = (torch.randn(2, 3, 4, 16) * 1e3 ** torch.rand(16)).to(device, FP16)
    cache, back = layout(from_codes(torch.zeros(x.shape), dtype, device)), layout(x.float())
    convert_fp8(cache, x, 0.3)
    assert_same(codes_of(cache), expected_codes(x.float().cpu() / 0.3, dtype))
    convert_fp8(back, cache, 0.3)
    assert_same(back, torch.tensor(code_values(cache)) * 0.3)


@pytest.mark.parametrize(
    ("kv_dtype", "kind"), [("fp8", "e4m3"), ("fp8_e4m3", "e4m3"), ("fp8_e5m2", "e5m2")]
)
def test_a_cache_of_bytes_holds_the_devices_own_format(device, kv_dtype, kind):
    x, dtype = torch.randn(5, 16, device=device), fp8kit.fp8_dtype(device, kind)
    cache, back = torch.empty_like(x, dtype=torch.uint8), torch.empty_like(x, dtype=BF16)
    convert_fp8(cache, x, kv_dtype=kv_dtype)
    assert_same(cache, expected_codes(x.cpu(), dtype))
    convert_fp8(back, cache, kv_dtype=kv_dtype)
    assert_same(back, code_values(cache.view(dtype)))


def every_adapter(x, other, weight, scale, cache):
    convert_fp8(cache, x, 0.5)
    return (
        aiter.per_tensor_quant(x, scale, quant_dtype=E4M3),
        aiter.pertoken_quant(x, x_scale=weight, quant_dtype=E4M3FNUZ),
        aiter.per_group_quant_hip(x, None, E4M3, 32, True),
        rms_groups(x, weight, 1e-6, other, weight, 1e-5, 32, None, other, True, True),
        rms_static(x, weight, 1e-6, scale, res1=other)[::3],
        gated(x, weight, weight, other, 1e-6, group_size=32, use_ue8m0=True),
        silu_static(x, scale),
        act_mul(x, "gelu", 32),
        scaled_fp8_quant(x, None, None, scale, True),
        scaled_fp8_quant(x, weight.abs(), group_shape=(-1, 1)),
        scaled_fp8_quant(x, num_token_padding=17)[0][: x.shape[0]],
        per_token_group_quant_fp8(x, 32, column_major_scales=True),
        cache,
    )


def test_compiled_adapters_give_the_same_bits(default_device):
    torch._dynamo.reset()
    inputs = *inputs_of((5, 128), default_device), torch.tensor([0.5], device=default_device)
    caches = [torch.zeros(5, 128, dtype=torch.uint8, device=default_device) for _ in range(2)]
    compiled = torch.compile(every_adapter, fullgraph=True, backend="aot_eager")
    results = compiled(*inputs, caches[0]), every_adapter(*inputs, caches[1])
    for actual, expected in zip(*map(tree_leaves, results), strict=True):
        assert actual.stride() == expected.stride()
        assert_same(actual.double(), expected.double())


@pytest.mark.slow
def test_inductor_is_given_no_codes_to_copy(default_device):
    """Its Triton kernels refuse the formats that a card lacks, so on a GPU this would raise."""

    def into_buffers(x, output, cache, decoded):
        padded, _ = scaled_fp8_quant(x, num_token_padding=17, dtype=E4M3FNUZ)
        scaled_fp8_quant(x, output=output)
        vllm.convert_fp8(cache, x)
        vllm.convert_fp8(decoded, cache)
        return padded

    x = torch.randn(3, 40, device=default_device)
    found, expected = (
        [torch.zeros_like(x, dtype=each) for each in (E4M3FNUZ, torch.uint8, FP32)] for _ in "ab"
    )
    padded, sources = run_and_get_code(torch.compile(into_buffers, fullgraph=True), x, *found)
    assert not re.search(r"Float8_\w+\*", "".join(sources))
    assert_same(codes_of(padded[:3]), codes_of(into_buffers(x, *expected)[:3]))
    for pair in zip(found, expected, strict=True):
        assert_same(*map(codes_of, pair))


def test_aiter_takes_its_own_16_bit_scales_a_floor_of_zero_and_numpy_sizes():
    x = torch.tensor([[896.0, -2.0]])
    options = {"scale_dtype": FP16, "quant_dtype": E4M3}
    _, scale = aiter.pertoken_quant(x, **options)
    assert code_values(aiter.pertoken_quant(x, scale, **options)[0]) == [[448, -1]]
    _, scales = aiter.fused_rms_gated_fp8_group_quant(
        x, torch.full((2,), 1e-9), None, x, 0.0, fp8_min_scaling_factor=0.0, group_size=np.int64(2)
    )
    assert scales.item() == pytest.approx(2 * 2**0.5 * 1e-9, rel=1e-4)


def test_a_batch_of_no_rows(device):
    inputs = *inputs_of((0, 128), device), torch.ones(1, device=device)
    results = every_adapter(*inputs, torch.empty(0, 128, dtype=torch.uint8, device=device))
    assert [tuple(each.shape) for each in results[2]] == [(0, 128), (0, 4)]
    assert [tuple(each.shape) for each in results[8]] == [(0, 128), (0, 1)]


SIGNATURES = {
    aiter.per_tensor_quant: "x scale scale_dtype quant_dtype dtypeMax",
    aiter.pertoken_quant: "x scale x_scale scale_dtype quant_dtype dtypeMax",
    rms_groups: "inp1 inp1_weight inp1_epsilon inp2 inp2_weight inp2_epsilon group_size "
    "dtype_quant res1 output_unquantized_inp1 transpose_scale is_x_scale_strided",
    rms_static: "inp1 inp1_weight inp1_epsilon inp1_scale inp2 inp2_weight inp2_epsilon "
    "dtype_quant res1 output_unquantized_inp1 rmsnorm_convert_to_inp1_type",
    silu_static: "inp inp_scale dtype_quant silu_convert_to_inp_type",
    act_mul: "x activation group_size dtype_quant",
    vllm.convert_fp8: "output input scale kv_dtype",
    vllm.scaled_fp8_quant: "input scale num_token_padding scale_ub use_per_token_if_dynamic "
    "output group_shape dtype",
}


def test_the_arguments_have_their_libraries_names():
    assert {call: " ".join(inspect.signature(call).parameters) for call in SIGNATURES} == SIGNATURES


X, W, ONE = torch.ones(4, 8), torch.ones(8), torch.ones(1)
CODES, BYTES = X.to(E4M3), X.byte()
WRONG_TYPES = {
    "quant_dtype must be an FP8 format.*got torch.int8": lambda: aiter.pertoken_quant(X),
    "dtype_quant must be one of .*got torch.float16": lambda: act_mul(X, "silu", 4, FP16),
    "scale_dtype must be .*got torch.int8": lambda: aiter.pertoken_quant(
        X, None, None, torch.int8, E4M3
    ),
    "inp2_weight must be a torch.Tensor": lambda: rms_groups(X, W, 0, X),
    "inp2_epsilon must be a number": lambda: rms_groups(X, W, 0, X, W),
    "inp1_scale.dtype must be .*float32": lambda: rms_static(X, W, 0, ONE.half()),
    "output.dtype must be .*uint8.*got torch.float32": lambda: convert_fp8(X, X),
    "output.dtype must be .*float32.*got torch.uint8": lambda: convert_fp8(BYTES, CODES),
    "output.dtype must be one of torch.float8_e5m2; got": lambda: scaled_fp8_quant(
        X, output=CODES, dtype=E5M2
    ),
    "num_token_padding must be an integer": lambda: scaled_fp8_quant(X, None, 1.5),
    "scale_ub must be a torch.Tensor": lambda: scaled_fp8_quant(X, None, None, 1200.0, True),
}
WRONG_VALUES = {
    "'silu', 'swish', 'sigmoid'; got 'gelu'": lambda: gated(X, W, None, X, 0, activation="gelu"),
    "'silu', 'gelu', 'gelu_tanh'; got 'relu'": lambda: act_mul(X, "relu", 4),
    "group_size must be a positive integer; got 0": lambda: gated(X, W, None, X, 0, group_size=0),
    "group_size must divide N, 8; got 3": lambda: gated(X, W, None, X, 0, group_size=3),
    "fp8_min and fp8_max .*got None and 9": lambda: gated(X, W, None, X, 0, fp8_max=9),
    "fp8_min and fp8_max .*got -9 and None": lambda: gated(X, W, None, X, 0, fp8_min=-9),
    "differ only in sign; got 0 and 9": lambda: gated(X, W, None, X, 0, fp8_min=0, fp8_max=9),
    r"bias must have shape \(8,\)": lambda: gated(X, W, ONE, X, 0),
    r"z must have shape \(4, 8\)": lambda: gated(X, W, None, W, 0),
    "dtypeMax must be from 1 to 240": lambda: aiter.per_tensor_quant(X, None, FP32, E4M3FNUZ, 448),
    "x_scale must broadcast": lambda: aiter.pertoken_quant(X, None, W[:4], FP32, E4M3),
    "scale must be None": lambda: aiter.per_group_quant_hip(X, ONE, E4M3),
    "num_rows must be None": lambda: aiter.per_group_quant_hip(X, None, E4M3, 4, True, ONE),
    "inp1 must have 2 dimensions": lambda: rms_groups(W, W, 0),
    "inp2 must have 4 rows": lambda: rms_groups(X, W, 0, X[:2], W, 0),
    r"res1 must have shape \(4, 8\)": lambda: rms_static(X, W, 0, ONE, res1=W),
    r"inp must have shape \(..., 2C\)": lambda: silu_static(X[:, 1:], ONE),
    "input must have 2 dimensions": lambda: scaled_fp8_quant(X[None]),
    r"A vector needs group_shape.*\(8,\) and group_shape=None": lambda: scaled_fp8_quant(X, W),
    r"\(8,\) and group_shape=\(1, -1\)": lambda: scaled_fp8_quant(X, W, group_shape=(1, -1)),
    r"grid that divides input.*\(4, 3\)": lambda: scaled_fp8_quant(X, X[:, :3]),
    r"group_shape must be .*got \(3, 1\)": lambda: scaled_fp8_quant(X, X, group_shape=(3, 1)),
    "num_token_padding must be None": lambda: scaled_fp8_quant(X, None, 9, output=CODES),
    "scale_ub must have one element": lambda: scaled_fp8_quant(X, None, None, W, True),
    r"out_q must have shape \(4, 8\)": lambda: per_token_group_quant_fp8(X, 4, out_q=CODES.T),
    "output must not repeat": lambda: convert_fp8(BYTES[:1].expand(4, 8), X),
    "kv_dtype must be 'fp8', .*got 'auto'": lambda: convert_fp8(BYTES, X, 1.0, "auto"),
    "name the cache's format": lambda: convert_fp8(CODES, X, 1.0, "fp8_e5m2"),
    "scale must be a positive": lambda: convert_fp8(BYTES, X, 0.0),
}


@pytest.mark.parametrize("message", [*WRONG_TYPES, *WRONG_VALUES])
def test_the_error_names_the_argument(message):
    with pytest.raises(TypeError if message in WRONG_TYPES else ValueError, match=message):
        (WRONG_TYPES | WRONG_VALUES)[message]()

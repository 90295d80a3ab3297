import math
import random

import pytest
import torch

import fp8kit
from fp8kit.check.cases.attention import attention_cases
from fp8kit.check.oracles import attention_oracle
from fp8kit.devices import CPU
from tests.support import INF, NAN, strided
from tests.support.attention import assert_attention, error, operands


def on(device, *values):
    return torch.tensor(values, device=device)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (3, 127), (129, 129), (65, 257), (140, 9)])
def test_any_lengths(device, poisoned_allocations, queries, keys, causal):
    assert_attention(*operands(device, queries, keys, (4, 2), 64), causal=causal)


@pytest.mark.parametrize(
    ("size", "width"), [(7, 5), (40, 40), (72, 64), (128, 128), (128, 64), (192, 128), (256, 256)]
)
def test_any_head(device, poisoned_allocations, size, width):
    assert_attention(*operands(device, 100, 140, (2, 2), size, width), causal=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_any_type(device, dtype):
    assert_attention(*operands(device, 40, 50, size=64, dtype=dtype))


def test_strides_change_no_bit(device):
    q, k, v = operands(device, 20, 30, (4, 2), 64, batch=2)
    by_token = [each.transpose(1, 2).contiguous().transpose(1, 2) for each in (q, k, v)]
    expected, result = fp8kit.attention(q, k, v), fp8kit.attention(*by_token)
    assert expected.is_contiguous()
    assert result.transpose(1, 2).is_contiguous()
    assert torch.equal(result, expected)
    assert torch.equal(fp8kit.attention(*map(strided, (q, k, v))), expected)


@pytest.mark.parametrize("seed", range(8))
def test_options_in_any_mix(device, poisoned_allocations, seed):
    draw = random.Random(seed)
    queries, keys = draw.choice([5, 70, 200]), draw.choice([60, 200, 300])
    options = {
        "causal": True,
        "scale": draw.choice([0.05, -0.1]),
        "window": draw.choice([2, 64, 129]),
        "softcap": draw.choice([1.0, 30.0, 1e9]),
        "sinks": on(device, -INF, 3.0),
        "key_starts": on(device, -4, draw.randrange(keys)),
        "key_ends": on(device, draw.randrange(keys), keys + 9).int(),
    }
    options = {name: value for name, value in options.items() if draw.random() < 0.6}
    assert_attention(*operands(device, queries, keys, size=64, batch=2), **options)


@pytest.mark.parametrize(("queries", "window"), [(200, None), (70, 1), (200, 128), (300, 37)])
def test_each_query_sees_just_its_keys(device, queries, window):
    """With equal scores and a bit of the key's position in each value, a result counts them."""
    q, k, _ = operands(device, queries, 260, size=64, batch=2, dtype=torch.float32)
    v = (torch.arange(260)[:, None] >> torch.arange(64) % 9 & 1).float().to(device).expand_as(k)
    bounds = {"key_starts": on(device, 0, 131), "key_ends": on(device, 255, 260)}
    options = {"causal": True, "window": window, **bounds}
    expected = attention_oracle.attention(0 * q, k, v, **options)
    torch.testing.assert_close(
        fp8kit.attention(0 * q, k, v, **options).double(), expected, rtol=0, atol=1e-4
    )


def test_every_backend_rounds_as_the_reference_does(device):
    q, k, v = operands(device, 130, 300, size=128, dtype=torch.float32)
    with fp8kit.use_backend("reference"):
        expected = fp8kit.attention(q.cpu(), k.cpu(), v.cpu(), causal=True)
    assert error(fp8kit.attention(q, k, v, causal=True).cpu(), expected.double()) < 0.01


def test_a_query_that_sees_no_key_gives_zeros(device):
    q, k, v = operands(device, 4, 6, size=64, batch=2)
    q[:, :, 0] = NAN
    starts, ends = on(device, 4, 3), on(device, 6, 3)
    result = fp8kit.attention(q, k, v, causal=True, key_starts=starts, key_ends=ends)
    assert not result[0, :, :2].any()
    assert not result[1].any()
    assert result[0, :, 2:].all()
    assert not fp8kit.attention(q, k[:, :, :0], v[:, :, :0]).any()


@pytest.mark.parametrize("shape", [(0, 2, 3, 8), (1, 0, 3, 8), (1, 2, 0, 8)])
def test_no_queries(device, shape):
    q, k = torch.ones(shape, device=device), torch.ones(shape[0], 1, 5, 8, device=device)
    assert fp8kit.attention(q, k, k).shape == shape


def test_padding_changes_no_bit(device):
    q, k, v = operands(device, 30, 200, size=64)
    options = {"key_starts": on(device, 7), "key_ends": on(device, 150)}
    expected = fp8kit.attention(q, k, v, **options)
    k[:, :, :7], v[:, :, :7], k[:, :, 150:], v[:, :, 150:] = 1e30, NAN, NAN, 1e30
    assert torch.equal(fp8kit.attention(q, k, v, **options), expected)


@pytest.mark.parametrize("value", [NAN, INF, -INF])
@pytest.mark.parametrize("spoilt", range(3))
def test_what_is_not_finite_spoils_only_the_queries_that_see_it(device, spoilt, value):
    inputs = operands(device, 40, 40, (2, 2), 64)
    expected = attention_oracle.attention(*inputs, window=5)
    inputs[spoilt][0, 1, 20, 3] = value
    result = fp8kit.attention(*inputs, window=5)
    rows = slice(20, 25 if spoilt else 21)
    assert result[0, 1, rows].isnan().all()
    result[0, 1, rows] = expected[0, 1, rows] = 0
    assert error(result, expected) < 0.07


def test_values_with_a_mean_survive_a_long_context(fast_device):
    q, k, v = operands(fast_device, 16, 131072, (1, 1), 128)
    assert_attention(q, k, v + 2, bound=0.01, causal=True)


def test_light_keys_keep_their_weight_beside_a_heavy_one(device):
    """The first key holds half of the weight, and 20000 others the rest."""
    q, k, v = (torch.zeros(1, 1, rows, 64, device=device) for rows in (1, 20001, 20001))
    q[..., 0], k[:, :, 0, 0], v[:, :, 1:] = 1, 1, 1
    result = fp8kit.attention(q, k, v, scale=math.log(20000))
    assert (result - 0.5).abs().max() < 0.1  # the heavy key's score is rounded too


def test_a_late_heavy_key_takes_over(device):
    q, k, v = operands(device, 8, 600, size=64, dtype=torch.float32)
    q[..., 0], k[:, :, 590, 0] = 8, 100
    assert_attention(q, k, v, bound=0.04)


@pytest.mark.parametrize("scale", [2.0**power for power in (10, 18, 21, 24, 27, 40, 100)])
@pytest.mark.parametrize("sign", [1, -1])
def test_huge_scores_choose_their_key(device, scale, sign):
    """The keys' center is 0, and with the minus sign all the scores that count are negative."""
    q, k, v = operands(device, 4, 400, size=64, dtype=torch.float32)
    q[..., 1:], k[:], k[:, :, 200:, 0] = 0, 0, sign * 2
    q[..., 0], k[:, :, 300, 0] = q[..., 0].abs() + 1, sign * 2 + 1
    result = fp8kit.attention(q, k, v, scale=scale, window=150)
    assert error(result, v[:, :, 300:301].double().expand_as(result)) < 0.04


def test_a_score_that_overflows_gives_nan(device):
    q, k, v = operands(device, 4, 50, size=64, dtype=torch.float32)
    assert fp8kit.attention(q * 1e25, k * 1e25, v).isnan().all()


def test_rounded_weights_are_unbiased_beside_a_sink(device):
    q, k, v = operands(device, 64, 512, (1, 1), 64, dtype=torch.float32)
    options = {"sinks": on(device, math.log(512) + 0.5)}
    expected = attention_oracle.attention(q, k, v * 0 + 1, **options)
    assert abs(fp8kit.attention(q, k, v * 0 + 1, **options).mean() / expected.mean() - 1) < 0.005


@pytest.mark.parametrize("options", [{}, {"softcap": 500.0}, {"sinks": 0.0}], ids=str)
def test_large_constant_channels_of_the_keys_cost_nothing(device, options):
    q, k, v = operands(device, 64, 200, size=64, dtype=torch.float32)
    k[:, :, 1:, -3:] += 200  # the first token lacks them, as in real models
    options = {"sinks": on(device, 0.0, 2.0)} if "sinks" in options else options
    assert_attention(q, k, v, key_starts=on(device, 1), **options)
    q[..., -3:] = q[..., -3:].abs()
    assert_attention(q, k, v, **options)


@pytest.mark.parametrize(("of_q", "of_v"), [(2.0**-60, 2.0**90), (2.0**60, 2.0**-90)])
def test_magnitudes_need_no_calibration(device, of_q, of_v):
    q, k, v = operands(device, 20, 300, size=64)
    v[:, :, :128] = 0
    scaled = fp8kit.attention(q * of_q, k / of_q, v * of_v)
    assert error(scaled.double() / of_v, fp8kit.attention(q, k, v).double()) < 1e-3


def test_it_compiles_whole_and_for_any_length(default_device):
    compiled = torch.compile(fp8kit.attention, fullgraph=True, dynamic=True, backend="aot_eager")
    for length in (20, 33):
        inputs = operands(default_device, length, length + 1, size=64)
        assert torch.equal(compiled(*inputs, window=7), fp8kit.attention(*inputs, window=7))


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"q": torch.ones(2, 3, 8)}, ValueError, r"q must have shape \(B, H, S, D\)"),
        ({"q": torch.ones(1, 3, 3, 8)}, ValueError, "multiple of the 2 heads of k; got 3"),
        ({"q": torch.ones(1, 2, 3, 8).requires_grad_()}, ValueError, "q requires a gradient"),
        ({"k": torch.ones(1, 2, 5, 9)}, ValueError, r"k must have shape \(1, 2, 5, 8\)"),
        ({"k": torch.ones(1, 2, 5, 8).int()}, TypeError, "k.dtype must be"),
        ({"v": torch.ones(1, 2, 4, 8)}, ValueError, r"v must have shape \(1, 2, 5, 8\)"),
        ({"v": torch.ones(1, 2, 5, 257)}, ValueError, "1 to 256 elements; got 257"),
        ({"v": torch.ones(1, 2, 5, 8, device="meta")}, ValueError, "same device"),
        ({"scale": NAN}, ValueError, "scale must be finite"),
        ({"window": 0}, ValueError, "window must be at least 1"),
        ({"window": (4, 4)}, TypeError, "window must be an integer"),
        ({"softcap": 0}, ValueError, "softcap must be positive"),
        ({"sinks": torch.ones(3)}, ValueError, r"sinks must have shape \(2,\)"),
        ({"key_starts": torch.ones(1)}, TypeError, "key_starts.dtype must be"),
        ({"key_ends": torch.ones(2).int()}, ValueError, r"key_ends must have shape \(1,\)"),
    ],
)
def test_bad_input_is_named(change, kind, message):
    good = {"q": torch.ones(1, 2, 3, 8), "k": torch.ones(1, 2, 5, 8), "v": torch.ones(1, 2, 5, 8)}
    with pytest.raises(kind, match=message):
        fp8kit.attention(**good | change)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": 300}], ids=str)
def test_more_tiles_than_the_card_has_processors(options):
    q, k, v = operands("cuda", 1100, 1300, (12, 4), 128, batch=5)
    starts = on("cuda", 0, 1300, 7, 900, 128)
    result = assert_attention(q, k, v, key_starts=starts, **options)
    assert torch.equal(fp8kit.attention(q, k, v, key_starts=starts, **options), result)


@pytest.mark.gpu
def test_attention_beyond_2_to_the_31_elements():
    q = torch.randn(1, 1, 4100, 128, device="cuda", dtype=torch.bfloat16).expand(65, 64, -1, -1)
    _, k, v = operands("cuda", 1, 100, (1, 1), 128, batch=65)
    expected = attention_oracle.attention(q[-1:, -1:], k[-1:], v[-1:])
    assert error(fp8kit.attention(q, k, v)[-1:, -1:], expected) < 0.07


@pytest.mark.parametrize(
    "case",
    [each for each in attention_cases(CPU) if "RoPE" in each.name],
    ids=lambda case: case.name,
)
def test_heads_are_normed_and_turned(device, poisoned_allocations, case):
    assert case.run(torch.device(device)) <= case.bound

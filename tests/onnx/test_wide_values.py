"""Masks, counts and large constants in a 16-bit session give what they give in float32."""

import numpy as np
import pytest
import torch
from onnx.reference import ReferenceEvaluator

from fp8kit.onnx import Session, fusion
from tests.support.onnx.text import assert_like_onnxruntime, floats, model_of

LOWEST = np.finfo(np.float32).min
each_dtype = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)

# A row that sees nothing, one that sees everything, and two that see some.
SEEN = np.array([[0, 0, 0, 0], [1, 1, 1, 1], [0, 1, 1, 0], [1, 0, 0, 0]], bool)
ADDITIVE = np.where(SEEN, 0, LOWEST).astype(np.float32)
PORTS = """float[2, 2, 4, 16] q, float[2, 2, 16, 4] k, float[2, 2, 4, 16] v, bool[4, 4] seen,
    int64[4, 4] ones, float[4, 4] fed, double[4, 4] doubles, float16[4, 4] halves, bool yes"""
CONSTANTS = """float zero = {0}, float one = {1}, float four = {4}, float lowest = {-3.4028234e38},
    float billion = {1e9}, float mild = {-1e4}, float endless = {-inf}, float tiny = {0.00390625},
    int64 once = {1}, int64[4] pads = {0, 0, 0, 1}, int64[1] start = {1}, int64[1] end = {4}"""
WHERE = "Where(seen, zero, lowest)"
HIDDEN = "kept = Cast<to = 1>(ones)  hidden = Sub(one, kept)"
MASKS = {
    "fed": "mask = Identity(fed)",
    "fed float64": "mask = Cast<to = 1>(doubles)",
    "fed float16": "mask = Cast<to = 1>(halves)",
    "stored": "mask = Identity(stored)",
    "Where": f"mask = {WHERE}",
    "Mul": f"{HIDDEN}  mask = Mul(hidden, lowest)",
    "Mul by -1e4": f"{HIDDEN}  mask = Mul(hidden, mild)",
    "Sub": "kept = Cast<to = 1>(seen)  less = Sub(kept, one)  mask = Mul(less, billion)",
    "two added": f"{HIDDEN}  half = Mul(hidden, billion)  less = Neg(half)  mask = Sub(less, half)",
    "ConstantOfShape": """size = Shape(seen)
        full = ConstantOfShape<value = float[1] {-3.4028234e38}>(size)
        mask = Where(seen, zero, full)""",
    "CastLike": "low = CastLike(lowest, q)  mask = Where(seen, zero, low)",
    "Clip": "open = Where(seen, zero, endless)  mask = Clip(open, lowest)",
    "Pad": "cut = Slice(fed, start, end, start)  mask = Pad(cut, pads, lowest)",
    "If": f"""mask = If(yes) <then_branch = t () => (r) {{ r = {WHERE} }},
        else_branch = f () => (r) {{ r = MatMul(fed, fed) }}>""",
    "Loop": """mask = Loop(once, yes, fed) <
        body = b (int64 i, bool on, float[4, 4] m) => (bool on, r) { r = Identity(m) }>""",
}
SCORES = "raw = MatMul(q, k)  scores = Div(raw, four)"
REST = "shares = Softmax(masked)  y = MatMul(shares, v)"


def rounded(name, scale):
    codes = f"{name}8 = QuantizeLinear<output_dtype = 17>({name}, {scale})"
    return f"{codes}  {name}r = DequantizeLinear({name}8, {scale})"


IN_FP8 = f"""{rounded("q", "one")} {rounded("k", "one")} {rounded("v", "one")}
    raw = MatMul(qr, kr)  scores = Div(raw, four)  masked = Add(scores, mask)
    p = Softmax(masked)  {rounded("p", "tiny")}  y = MatMul(pr, vr)"""
ATTENTIONS = {
    "Add": f"{SCORES}  masked = Add(scores, mask)  {REST}",
    "Add to a product": f"p = Div(q, four)  s = MatMul(p, k)  masked = Add(mask, s)  {REST}",
    "Where": f"{SCORES}  masked = Where(seen, scores, mask)  {REST}",
    "Max": f"{SCORES}  sum = Add(scores, mask)  masked = Max(sum, lowest)  {REST}",
    "unfusable shape": f"""{SCORES}  turned = Transpose(mask)  masked = Add(scores, turned)
        shares = Softmax<axis = 2>(masked)  y = MatMul(shares, v)""",
    "in a branch": f"""y = If(yes) <else_branch = f () => (r) {{ r = Neg(v) }},
        then_branch = t () => (y) {{ {SCORES}  masked = Add(scores, mask)  {REST} }}>""",
    "operator": "keys = Transpose<perm = [0, 1, 3, 2]>(k)  y = Attention(q, keys, v, mask)",
    "FP8": IN_FP8,
}


def attention_feeds():
    """Small integers, whose products 16 bits hold. The first row's scores are below -16."""
    random = np.random.default_rng(0)
    q, k, v = (random.integers(-2, 3, (2, 2, 4, 16)).astype(np.float32) for _ in range(3))
    q[0, 0, 0], k[0, 0], k[0, 0, :, :4] = 2, -2, np.diag([-4, -6, -8, -10]) - 4
    feeds = {"q": q, "k": k.swapaxes(2, 3), "v": v, "seen": SEEN, "ones": SEEN.astype(np.int64)}
    halves = np.where(SEEN, 0, -65504).astype(np.float16)
    return feeds | {
        "fed": ADDITIVE,
        "doubles": ADDITIVE.astype(np.float64),
        "halves": halves,
        "yes": np.array(True),
    }


def attention_model(mask, attention):
    text = f"g ({PORTS}) => (y) <{CONSTANTS}> {{ {MASKS[mask]}  {ATTENTIONS[attention]} }}"
    return model_of(text, 23, stored=ADDITIVE)


def assert_like_float32(mask, attention, device, dtype, **options):
    feeds, model = attention_feeds(), attention_model(mask, attention)
    # ONNX's evaluator has read a finite mask in Attention in several ways; Add spells it out.
    spelt_out = attention_model(mask, "Add" if attention == "operator" else attention)
    [expected] = ReferenceEvaluator(spelt_out).run(None, feeds)
    assert np.isfinite(expected).all()
    session = Session(model, device, float_dtype=dtype, **options)
    # A share near a tie may get the neighbouring FP8 code, which is 1/16 away.
    tolerance = 2 / 16 * (attention == "FP8") + 6 * torch.finfo(dtype).eps
    for _ in range(3 if device == "cuda" else 1):  # the last is a replay
        [y] = session.run(None, feeds)
        np.testing.assert_allclose(y, expected, atol=tolerance, err_msg=mask)
    return y, feeds


@each_dtype
@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("attention", ATTENTIONS)
def test_a_row_that_is_masked_whole_is_as_in_float32(default_device, attention, fuse, dtype):
    for mask in MASKS:
        assert_like_float32(mask, attention, default_device, dtype, fuse=fuse)


@each_dtype
def test_every_backend_spreads_a_masked_row_evenly(device, dtype):
    y, feeds = assert_like_float32("fed", "FP8", device, dtype)
    np.testing.assert_array_equal(y[:, :, 0], feeds["v"].mean(2))


@each_dtype
def test_attention_stays_fused_and_layers_share_their_mask(monkeypatch, dtype):
    fuse, graphs = fusion.fuse, []
    monkeypatch.setattr(fusion, "fuse", lambda *given: graphs.append(fuse(*given)) or graphs[-1])
    again = "a = MatMul(y, k)  b = Add(a, mask)  c = Softmax(b)  z = MatMul(c, v)"
    text = f"g ({PORTS}) => (z) <{CONSTANTS}> {{ {MASKS['Where']} {ATTENTIONS['Add']} {again} }}"
    Session(model_of(text), "cpu", float_dtype=dtype)
    assert [node.op for node in graphs[0].nodes] == [
        "Where",
        "NarrowMask",
        "MatMul+Div+Add+Softmax+MatMul",
        "MatMul+Add+Softmax+MatMul",
    ]


@each_dtype
@pytest.mark.parametrize(
    "body",
    [
        "y = Div(x, million)",
        "big = Mul(x, million)  y = Div(big, million)",
        "big = MatMul(x, heavy)  y = Div(big, million)",
        "low = Where(flags, x, lowest)  y = ReduceMax<keepdims = 0>(low, last)",
        "like = CastLike(x, halves)  back = Cast<to = 1>(like)  y = Mul(back, million)",
        "y = Cast<to = 1>(counts)",
        "at = Cast<to = 1>(counts)  wave = Sin(at)  y = Add(x, wave)",
        "at = Cast<to = 1>(counts)  angles = MatMul(at, rates)  y = Cos(angles)",
        "angles = Mul(times, rates)  y = Sin(angles)",
        """codes, scale, zero = DynamicQuantizeLinear(x)  sums = MatMulInteger(codes, bytes, zero)
           both = Mul(scale, small)  real = Cast<to = 1>(sums)  y = Mul(real, both)""",
    ],
)
def test_large_constants_and_counts_keep_their_values(default_device, body, dtype):
    ports = "float[2, 2] x, bool[2, 2] flags, int32[2, 2] counts, float[2, 2] times, float16 halves"
    model = model_of(
        f"""g ({ports}) => (y) <float million = {{1e6}}, float lowest = {{-3.4028234e38}},
            float small = {{1e-6}}, int64[1] last = {{-1}}> {{ {body} }}""",
        heavy=floats(2, 2) * 1e6,
        rates=np.float32([[1, 0.25], [0, 0]]),
        bytes=np.uint8([[250, 3], [255, 200]]),
    )
    counts = np.int32([[4099, 7], [100_001, 1001]])
    feeds = {"x": np.float32([[3, 2], [0.5, 1.5]]), "counts": counts, "times": np.float32(counts)}
    feeds |= {"flags": np.tri(2, k=-1, dtype=bool), "halves": np.array(0, np.float16)}
    [expected] = ReferenceEvaluator(model).run(None, feeds)
    session = Session(model, default_device, float_dtype=dtype)
    for _ in range(3):
        np.testing.assert_allclose(session.run(None, feeds)[0], expected, rtol=0.01)


def test_a_loops_counter_stays_exact(default_device):
    model = model_of("""g (float x) => (float[n] y) <int64 trips = {300}> {
        y = Loop(trips, "") <body = b (int64 i, bool on) => (bool on, float r) {
            at = Cast<to = 1>(i)  wave = Sin(at)  r = Add(x, wave)
        }>
    }""")
    feeds = {"x": np.array(0, np.float32)}
    options = {"tolerance": 0.01, "float_dtype": torch.bfloat16}
    assert_like_onnxruntime(model, default_device, feeds, **options)


def test_a_count_that_float16_cannot_hold_is_refused_where_it_meets_data(default_device):
    model = model_of("""g (float[n] x) => (float[n] y) {
        size = Size(x)  count = Cast<to = 1>(size)  y = Div(x, count)
    }""")
    session = Session(model, default_device, float_dtype=torch.float16)
    with pytest.raises(ValueError, match=r"value 'count' holds 70000.*65504"):
        session.run(None, {"x": floats(70000)})


@pytest.mark.parametrize(
    "body",
    [
        "y = Cast<to = 1>(doubles)",
        "q = Cast<to = 17>(doubles)  y = DequantizeLinear(q, scale)",
    ],
)
def test_data_that_overflows_is_infinite_and_not_cut_to_size(default_device, body):
    model = model_of(f"g (double[2] doubles) => (y) <float scale = {{1000}}> {{ {body} }}")
    session = Session(model, default_device, float_dtype=torch.float16)
    assert session.run(None, {"doubles": [1e6, -1e6]})[0].tolist() == [np.inf, -np.inf]


def test_an_output_without_a_declared_type_keeps_the_files():
    model = model_of("g (float[2] x) => (y, z) { y = Neg(x)  z = Cast<to = 10>(x) }")
    results = Session(model, float_dtype=torch.float16).run(None, {"x": [1, 2]})
    assert [each.dtype for each in results] == [np.float32, np.float16]

"""Session and Interpreter as their callers see them."""

import cProfile
import pstats
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import fp8kit
from fp8kit.onnx import Session
from fp8kit.onnx.runtime.interpreter import Interpreter
from tests.support.onnx.text import (
    assert_like_onnxruntime,
    attention_model,
    floats,
    model_of,
    oracle,
)

NARROW = [torch.float16, torch.bfloat16]
PAIR = """g (float[n, 3] x, int64[n] k) => (float[n, 3] y, int64[n] m) {
    y = Relu(x)
    m = Neg(k)
}"""


def pair_feeds(**changed):
    return {"x": floats(2, 3), "k": np.array([4, 5]), **changed}


@pytest.mark.parametrize("options", [{}, {"fuse": False}, {"replay": False}])
def test_changing_shapes_and_values_give_onnxruntimes_results(default_device, options):
    shapes = [(2, 5), (2, 5), (5, 2), (1, 1), (3, 70)]
    feeds = [{"x": floats(*shape, 8, seed=seed)} for seed, shape in enumerate(shapes)]
    assert_like_onnxruntime(attention_model(), default_device, *feeds, **options)


def test_ports_are_described_as_onnxruntime_does():
    model = model_of("""g (float[n, 3] x, int64 k, bool[?] b, double[1] w)
        => (float[n, 3] y) <double[1] w = {2}> { y = Relu(x) }""")
    for method in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        ours, theirs = (getattr(each, method)() for each in (Session(model), oracle(model)))
        assert [(x.name, x.type, x.shape) for x in ours] == [
            (x.name, x.type, x.shape) for x in theirs
        ]


def test_outputs_come_in_the_order_asked_for():
    session = Session(model_of(PAIR))
    m, y, again = session.run(["m", "y", "m"], input_feed=pair_feeds(k=[4, 5]))
    assert m.tolist() == again.tolist() == [-4, -5]
    assert y.shape == (2, 3)
    assert len(session.run([], pair_feeds())) == 2
    with pytest.raises(ValueError, match=r"unknown output 'z'; the model gives \['y', 'm'\]"):
        session.run(["z"], pair_feeds())
    with pytest.raises(TypeError, match="None or a list; got str"):
        session.run("y", pair_feeds())


@pytest.mark.parametrize(
    ("feeds", "kind", "message"),
    [
        ({}, ValueError, r"lack the inputs 'x', 'k'; the model takes \['x', 'k'\]"),
        (pair_feeds(z=floats(1)), ValueError, "unknown input 'z'"),
        (pair_feeds(x=floats(2, 4)), ValueError, r"'x' must have shape \[n, 3\]; got \[2, 4\]"),
        (pair_feeds(x=floats(2)), ValueError, r"'x' must have shape \[n, 3\]; got \[2\]"),
        (pair_feeds(x=np.ones((2, 3))), TypeError, "'x' must be float32; got float64"),
        (pair_feeds(k=[1.5, 2]), TypeError, "'k' must be int64; got float64"),
        (pair_feeds(k=np.array(["a", "b"])), TypeError, "input 'k'.*got <U1"),
        (pair_feeds(k=None), TypeError, "input 'k'.*got NoneType"),
        (
            pair_feeds(k=np.arange(1)),
            ValueError,
            "'n' must have one size; got 2 on axis 0 of input 'x' and 1 on axis 0 of input 'k'",
        ),
        ([floats(2, 3)], TypeError, "must map input names to arrays; got list"),
    ],
)
def test_a_bad_feed_is_named_and_spoils_nothing(feeds, kind, message):
    session = Session(model_of(PAIR))
    with pytest.raises(kind, match=message):
        session.run(None, feeds)
    assert session.run(["m"], pair_feeds())[0].tolist() == [-4, -5]


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"device": "gpu"}, ValueError, "device must be .*got 'gpu'"),
        ({"device": ["CPUExecutionProvider"]}, ValueError, "device must be"),
        ({"device": "cuda:99"}, ValueError, "device is cuda:99, and PyTorch finds"),
        ({"float_dtype": torch.int8}, TypeError, "float_dtype must be one of"),
    ],
)
def test_a_bad_option_is_named(options, kind, message):
    with pytest.raises(kind, match=message):
        Session(model_of(PAIR), **options)


def test_an_error_inside_a_node_names_the_node(default_device):
    model = model_of("g (float[a, b] x) => (float[a, b] y) { y = MatMul(x, x) }")
    model.graph.node[0].name = "/layer/square"
    with pytest.raises(ValueError, match=r"'/layer/square' \(MatMul\), given float32\[2, 3\], "):
        Session(model, default_device).run(None, {"x": floats(2, 3)})


def test_names_from_the_file_stay_text_in_messages():
    name, spelt_out = "a\x1b[2J\nPASS", r"a\\x1b\[2J\\nPASS"
    models = [model_of("g (float[n, 3] x) => (y) { y = MatMul(x, x) }") for _ in range(5)]
    models[0].graph.node[0].op_type = name
    models[1].graph.node[0].domain = name
    models[2].graph.node[0].name = name
    models[3].graph.node[0].input[0] = name
    models[4].graph.input[0].type.tensor_type.shape.dim[0].dim_param = name
    for model, width in zip(models, [3, 3, 3, 3, 4], strict=True):
        with pytest.raises(ValueError, match=spelt_out) as refusal:
            Session(model).run(None, {"x": floats(2, width)})
        assert str(refusal.value).isprintable()


@pytest.mark.parametrize(
    "layer",
    [
        "a# = MatMul(x#, w)  b# = Add(a#, w)  c# = Softmax(b#)  next = MatMul(c#, x#)",
        """q# = QuantizeLinear<output_dtype = 17>(x#, one)  d# = DequantizeLinear(q#, one)
           next = MatMul(d#, d#)""",
        """next = If(c) <then_branch = t () => (r) { r = Neg(x#) },
                         else_branch = f () => (r) { r = Add(x#, w) }>""",
    ],
    ids=["attention", "FP8", "If"],
)
def test_ten_times_the_nodes_take_ten_times_the_work_to_load(layer):
    def calls(count):
        layers = (layer.replace("#", str(n)).replace("next", f"x{n + 1}") for n in range(count))
        head = f"g (float[2, 2] x0, bool c) => (x{count}) <float one = {{1}}>"
        model = model_of(f"{head} {{ {' '.join(layers)} }}", w=floats(2, 2))
        with cProfile.Profile() as profile:
            Session(model, "cpu", float_dtype=torch.float16)
        return pstats.Stats(profile).total_calls

    calls(1)  # fills the caches
    assert calls(200) < 11 * calls(20)


def test_an_index_out_of_range_is_named_on_every_kind_of_run(default_device):
    model = model_of("g (int64[2] k) => (float[2] y) { y = Gather(table, k) }", table=floats(4))
    session = Session(model, default_device)
    for _ in range(3):
        with pytest.raises(ValueError, match="Gather_0"):
            session.run(None, {"k": [1, 4]})
        np.testing.assert_array_equal(session.run(None, {"k": [1, -1]})[0], floats(4)[[1, 3]])


def test_an_initializer_that_is_also_an_input_may_be_fed(default_device):
    model = model_of(
        "g (float[3] x, float[3] w) => (float[3] y) { v = Exp(w) y = Mul(x, v) }", w=floats(3)
    )
    plain = {"x": floats(3, seed=1)}
    assert_like_onnxruntime(model, default_device, plain, {**plain, "w": floats(3, seed=2)})


def test_nodes_may_come_in_any_order():
    model = model_of("g (float[3] x) => (float[3] y) { y = Sub(b, a) b = Exp(a) a = Neg(x) }")
    assert_like_onnxruntime(model, None, {"x": floats(3)})


@pytest.mark.parametrize("method", ["run", "run_tensors"])
def test_results_share_memory_with_nothing(default_device, method):
    model = model_of(
        """g (float[2, 2] x) => (float[2, 2] x, float[2, 2] view, float[2, 2] w, int64[2] sizes,
                                 float[2, 2] y, float[2, 2] twin) {
            view = Transpose(x)  sizes = Shape(x)  y = Add(x, w)  twin = Identity(y)
        }""",
        w=floats(2, 2),
    )
    stored, session, rounds = model.SerializeToString(), Session(model, default_device), []
    for seed in range(4):
        x = floats(2, 2, seed=seed)
        feed = x.copy() if method == "run" else torch.tensor(x, device=default_device)
        results = getattr(session, method)(None, {"x": feed})
        rounds.append((x, feed, results))
        for result in results:
            result += 1
    for x, feed, results in rounds:
        w = floats(2, 2)
        expected = [x + 1, x.T + 1, w + 1, np.array([3, 3]), x + w + 1, x + w + 1]
        assert [each.tolist() for each in results] == [each.tolist() for each in expected]
        assert feed.tolist() == x.tolist()
    assert model.SerializeToString() == stored


def test_threads_may_share_a_session(default_device):
    model = attention_model()
    session, reference = Session(model, default_device), oracle(model)
    feeds = [{"x": floats(2, 3 + seed % 3, 8, seed=seed)} for seed in range(48)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda each: session.run(["y"], each), feeds))
    for each, result in zip(feeds, results, strict=True):
        np.testing.assert_allclose(result, reference.run(["y"], each), atol=1e-5)


def precision_settings():
    backends = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    settings = (backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, cudnn, backends)
    return [each.fp32_precision for each in settings]


@pytest.fixture
def hasty_products():
    matmuls = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    before = [each.fp32_precision for each in matmuls]
    torch.set_float32_matmul_precision("medium")
    yield
    torch.set_float32_matmul_precision("highest")
    for each, value in zip(matmuls, before, strict=True):
        each.fp32_precision = value


@pytest.mark.usefixtures("hasty_products")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_the_callers_modes_neither_reach_the_model_nor_change(default_device, mode):
    model = model_of(
        "g (float[n, 64, h, w] x) => (float[n, 64, h, w] y) { c = Conv(x, k) y = MatMul(c, w) }",
        k=floats(64, 64, 1, 1, seed=1) / 8,
        w=floats(64, 64, seed=2) / 8,
    )
    x, before = floats(2, 64, 16, 64), precision_settings()
    [expected] = oracle(model).run(None, {"x": x})
    feeds = {"x": torch.tensor(x, device=default_device, requires_grad=True)}
    with mode(), torch.autocast(default_device, torch.bfloat16):
        session = Session(model, default_device)
        results = [session.run_tensors(None, feeds)[0] for _ in range(3)]
        assert torch.is_autocast_enabled(default_device)
    for result in (*results, *session.run_tensors(None, feeds)):
        assert not result.requires_grad
        np.testing.assert_allclose(result.cpu().numpy(), expected, atol=3e-5, strict=True)
    assert precision_settings() == before
    assert torch.get_float32_matmul_precision() == "medium"


@pytest.mark.usefixtures("hasty_products")
def test_a_run_that_ends_leaves_full_precision_to_one_that_goes_on():
    model, before, seen = model_of(PAIR), precision_settings(), []

    def meanwhile(node, inputs, kernel):
        other = threading.Thread(target=lambda: Session(model, "cpu").run(None, pair_feeds()))
        other.start()
        other.join()
        seen.append(torch.backends.mkldnn.matmul.fp32_precision)
        return kernel(*inputs)

    Interpreter(model, "cpu").run(pair_feeds(), meanwhile)
    assert seen == ["ieee", "ieee"]
    assert precision_settings() == before


@pytest.mark.parametrize("dtype", NARROW)
def test_a_narrow_type_is_used_inside_and_the_files_types_outside(default_device, dtype):
    feeds = {"x": floats(2, 6, 8)}
    tolerance = 8 * torch.finfo(dtype).eps
    session = assert_like_onnxruntime(
        attention_model(), default_device, feeds, tolerance=tolerance, float_dtype=dtype
    )
    [y] = session.run_tensors(["y"], feeds)
    assert torch.equal(y, y.to(dtype).float())


@pytest.mark.parametrize(
    "body",
    [
        "floor = Clip(x, epsilon)",
        "padded = Pad(x, ends, epsilon)  floor = ReduceMax(padded)",
        """q = QuantizeLinear<output_dtype = 17>(x, one)  d = DequantizeLinear(q, one)
           sums = MatMul(d, d)  floor = Clip(sums, epsilon)""",
    ],
    ids=["Clip", "Pad", "fused Clip"],
)
def test_an_epsilon_that_is_read_as_a_number_stays_positive(default_device, body):
    model = model_of(f"""g (float[2, 2] x) => (float[2, 2] y)
        <float epsilon = {{1e-12}}, float one = {{1}}, int64[4] ends = {{0, 0, 1, 1}}> {{
            {body}  y = Div(x, floor)
        }}""")
    session = Session(model, default_device, float_dtype=torch.float16)
    assert session.run(None, {"x": [[0, 0], [0, 0]]})[0].tolist() == [[0, 0], [0, 0]]


@pytest.mark.parametrize("dtype", NARROW)
def test_masks_stay_finite_and_epsilons_positive(default_device, dtype):
    model = model_of("""g (float[2] x) => (float[2] masked, float[2] unit, float[2] endless)
        <float lowest = {-3.4028234e38}, float epsilon = {1e-12}, float zero = {0}> {
            masked = Mul(x, lowest)
            floor = Add(x, epsilon)
            unit = Div(x, floor)
            infinity = Div(lowest, zero)
            endless = Add(x, infinity)
        }""")
    masked, unit, endless = Session(model, default_device, float_dtype=dtype).run(
        None, {"x": [0, 1]}
    )
    assert masked.tolist() == [0, np.finfo(np.float32).min]
    assert unit.tolist() == [0, 1]
    assert endless.tolist() == [-np.inf] * 2


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize(
    "body",
    [
        'y = Resize(x, "", stored)',
        'y = Resize(x, "", fed)',
        'twice = Add(fed, fed) scales = Sub(twice, fed) y = Resize(x, "", scales)',
        "s = Shape(x) f = Cast<to = 1>(s) m = Mul(f, stored) n = Cast<to = 7>(m)"
        ' y = Resize(x, "", "", n)',
    ],
)
def test_floats_that_decide_a_shape_are_not_narrowed(default_device, dtype, body):
    scales = np.array([1.0003], np.float32)  # which is 1 in both types
    model = model_of(f"g (float[n] x, float[1] fed) => (float[m] y) {{ {body} }}", stored=scales)
    session = Session(model, default_device, float_dtype=dtype)
    assert session.run(None, {"x": floats(5001), "fed": scales})[0].shape == (5002,)


@pytest.mark.parametrize("dtype", NARROW)
def test_positions_are_turned_into_angles_before_they_are_narrowed(default_device, dtype):
    model = model_of("""g (float[n] x) => (float[n] y) <float zero = {0}, float one = {1}> {
        size = Size(x)  end = Cast<to = 1>(size)  at = Range(zero, end, one)  wave = Sin(at)
        two = Add(one, one)  like = CastLike(two, x)  twice = Mul(wave, like)  y = Add(x, twice)
    }""")
    feeds = {"x": np.zeros(3000, np.float32)}
    assert_like_onnxruntime(model, default_device, feeds, tolerance=0.01, float_dtype=dtype)


def test_scales_are_not_narrowed(default_device):
    model = model_of("""g (float[2] x) => (float8e4m3fn[2] q) <float scale = {1e-8}> {
        q = QuantizeLinear<output_dtype = 17>(x, scale)
    }""")
    session = Session(model, default_device, float_dtype=torch.float16)
    [q] = session.run(None, {"x": [2**-20, -(2**-22)]})
    assert q.astype(np.float32).tolist() == [96, -24]


def test_a_backend_for_the_gpu_is_not_asked_to_work_on_the_host(default_device):
    model = model_of("""g (float[2] x) => (float[2] y) <float[2] w = {1, 17}, float scale = {1}> {
        q = QuantizeLinear<output_dtype = 17>(w, scale)  d = DequantizeLinear(q, scale)
        y = Add(x, d)
    }""")
    with fp8kit.use_backend("hopper"):
        assert Session(model, default_device).run(None, {"x": [1, 1]})[0].tolist() == [2, 17]
        assert Interpreter(model, default_device).run({"x": [1, 1]})["y"].tolist() == [2, 17]


def test_intercept_stands_in_for_every_node(default_device):
    model = model_of(
        "g (float[9, 9] x) => (float[9, 9] y) { t = Transpose(w) p = MatMul(x, t) y = Relu(p) }",
        w=floats(9, 9, seed=1),
    )
    seen = []

    def negate_products(node, inputs, kernel):
        seen.append((node.name, inputs[0].device.type))
        return -kernel(*inputs) if node.op == "MatMul" else kernel(*inputs)

    results = Interpreter(model, default_device).run({"x": floats(9, 9)}, negate_products)
    assert seen == [(name, default_device) for name in ("Transpose_0", "MatMul_1", "Relu_2")]
    expected = np.maximum(-floats(9, 9) @ floats(9, 9, seed=1).T, 0)
    np.testing.assert_allclose(results["y"].cpu().numpy(), expected, atol=1e-5)


def test_a_value_is_freed_after_its_last_use():
    model = model_of("""g (float[3] x) => (float[3] y) {
        a = Exp(x)  b = Exp(a)  c = Exp(b)  d = Add(a, c)  y = Neg(d)
    }""")
    made, alive = {}, []

    def watch(node, inputs, kernel):
        alive.append("".join(name for name, value in made.items() if value() is not None))
        made[node.outputs[0]] = weakref.ref(output := kernel(*inputs))
        return output

    Interpreter(model, "cpu").run({"x": floats(3)}, watch)
    assert alive == ["", "a", "ab", "ac", "d"]


def test_a_lazily_negated_feed_is_read_by_its_value(default_device):
    model = model_of(
        """g (float[1, 16, 8, 8] x) => (float[1, 16, 4, 4] y) {
            pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x)
            y = Relu(pooled)
        }"""
    )
    x = torch.randn(1, 16, 8, 8, dtype=torch.complex64, device=default_device).conj().imag
    session = Session(model, default_device, float_dtype=torch.float16)
    (found,), (expected,) = (session.run_tensors(None, {"x": each}) for each in (x, x + 0))
    assert found.equal(expected)
    torch.testing.assert_close(found, torch.max_pool2d(x, 2).relu(), rtol=1e-3, atol=0)

"""If, Loop, Scan and a model's own functions."""

import numpy as np
import pytest
import torch

from fp8kit.onnx import Session
from tests.support.onnx.text import assert_like_onnxruntime, floats, header, model_of

PRECISIONS = [{}, {"float_dtype": torch.float16, "tolerance": 0.02}]


def branching(condition):
    return model_of(
        f"""g (float[n] x) => (float[m] y) <int64 three = {{3}}, float zero = {{0}}> {{
            size = Size(x)  total = ReduceSum<keepdims = 0>(x)  e = Exp(x)
            c = {condition}
            y = If(c) <
                then_branch = t () => (float[m] out) {{
                    s = Shape(e)  v = ConstantOfShape<value = float[1] {{2}}>(s)  out = Mul(e, v)
                }},
                else_branch = f () => (float[m] out) {{
                    v = Neg(w)  count = Cast<to = 1>(size)  u = Add(v, count)
                    out = Concat<axis = 0>(x, u)
                }}>
        }}""",
        w=floats(2),
    )


@pytest.mark.parametrize("options", PRECISIONS)
@pytest.mark.parametrize(
    ("condition", "capturable"),
    [
        ("Greater(total, zero)", False),
        ("Greater(size, three)", True),
        ("Equal(three, three)", True),
        ("Less(three, three)", True),
    ],
)
def test_a_branch_is_chosen_by_data_by_shapes_or_at_load(
    default_device, options, condition, capturable
):
    feeds = [{"x": sign * abs(floats(n))} for n in (2, 5) for sign in (1, -1)]
    session = assert_like_onnxruntime(branching(condition), default_device, *feeds, **options)
    assert session.replayed == (capturable and default_device == "cuda")
    assert ("(If) reads 'c' on the host" in (session.why_no_replay or "")) != capturable


@pytest.mark.parametrize("options", PRECISIONS)
@pytest.mark.parametrize("limits", ["trips, go", 'trips, ""', '"", go'])
def test_a_loop_ends_by_its_count_or_its_condition(default_device, options, limits):
    model = model_of(
        f"""g (float[2] x, int64 trips, bool go) => (float[2] y, float[k, 2] steps)
        <int64 last = {{3}}> {{
            y, steps = Loop({limits}, x) <body = b (int64 i, bool on, float[2] state)
                                                   => (bool more, float[2] next, float[2] step) {{
                row = Gather(rows, i)  step = Mul(row, x)  next = Add(state, step)
                more = Less(i, last)
            }}>
        }}""",
        rows=floats(4, 2, seed=1),
    )
    feeds = [
        {"x": floats(2), "trips": np.array(trips), "go": np.array(go)}
        for trips, go in [(2, True), (9, True), (0, True), (2, False)]
    ]
    session = assert_like_onnxruntime(model, default_device, *feeds, **options)
    assert session.why_no_replay == "node 'Loop_0' (Loop) is a loop"


@pytest.mark.parametrize("options", PRECISIONS)
def test_a_scan_follows_its_axes_and_directions(default_device, options):
    model = model_of("""g (float[2] h, float[3, 2] a, float[2, 3] b)
                          => (float[2] y, float[2, 3] p, float[3, 2] q) {
        y, p, q = Scan(h, a, b) <num_scan_inputs = 2,
            scan_input_axes = [0, -1], scan_input_directions = [0, 1],
            scan_output_axes = [-1, 0], scan_output_directions = [0, 1],
            body = s (float[2] old, float[2] u, float[2] v)
                     => (float[2] new, float[2] m, float[2] n) {
                m = Mul(old, u)  new = Add(m, v)  n = Sub(new, h)
            }>
    }""")
    feeds = {"h": floats(2), "a": floats(3, 2, seed=1), "b": floats(2, 3, seed=2)}
    assert_like_onnxruntime(model, default_device, feeds, **options)


ANGLES = "turns = MatMul(at, rates)  angles = Add(turns, phases)"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "body",
    [
        f"""c = Greater(size, one)
        chosen = If(c) <then_branch = t () => (float[n, 2] angles) {{ {ANGLES} }},
                        else_branch = f () => (float[n, 2] r) {{ r = Mul(at, phases) }}>
        wave = Sin(chosen)  y = Add(x, wave)""",
        """sums = Loop(one, "", at) <body = b (int64 i, bool on, float[n, 1] old)
                                             => (bool on, float[n, 1] new) { new = Add(old, at) }>
        wave = Sin(sums)  y = Add(x, wave)""",
        f"""c = Greater(size, one)
        y = If(c) <else_branch = f () => (float[n, 2] r) {{ r = Neg(x) }},
            then_branch = t () => (float[n, 2] r) {{ {ANGLES} w = Sin(angles) r = Add(x, w) }}>""",
    ],
    ids=["out of an If", "through a Loop", "beside data in an If"],
)
def test_positions_stay_float32_in_control_flow(default_device, dtype, body):
    model = model_of(
        f"""g (float[n, 2] x) => (float[n, 2] y)
        <int64 zero = {{0}}, int64 one = {{1}}, int64[1] last = {{1}}> {{
            shape = Shape(x)  size = Gather(shape, zero)  steps = Range(zero, size, one)
            column = Unsqueeze(steps, last)  at = Cast<to = 1>(column)
            {body}
        }}""",
        rates=np.float32([[1, 0.75]]),
        phases=np.float32([0, 0.5]),
    )
    feeds = {"x": np.zeros((3000, 2), np.float32)}
    assert_like_onnxruntime(model, default_device, feeds, tolerance=0.01, float_dtype=dtype)


def test_products_in_a_branch_run_in_fp8(default_device):
    model = model_of("""g (float[2, 2] x, bool c) => (float[2, 2] y) <float one = {1}> {
        y = If(c) <else_branch = f () => (float[2, 2] r) { r = Neg(x) },
            then_branch = t () => (float[2, 2] r) {
                q = QuantizeLinear<output_dtype = 17>(x, one)  d = DequantizeLinear(q, one)
                [square] r = MatMul(d, d)
            }>
    }""")
    for dtype in (torch.float32, torch.float16):
        session = Session(model, default_device, float_dtype=dtype)
        [y] = session.run(None, {"x": [[1, 2], [0, 16.5]], "c": np.array(True)})
        assert (y.tolist(), session.fp8_nodes) == ([[1, 34], [0, 256]], ["If_0/square"])


def test_an_inner_graph_sees_through_two_levels_and_may_hide_a_name(default_device):
    model = model_of("""g (float[2] x, float[2] z, bool c) => (float[2] y) <int64 n = {3}> {
        y = Loop(n, "", x) <body = b (int64 i, bool on, float[2] x) => (bool on, float[2] next) {
            next = If(c) <then_branch = t () => (float[2] r) { r = Add(x, z) },
                          else_branch = f () => (float[2] r) { r = Mul(x, z) }>
        }>
    }""")
    session, feeds = Session(model, default_device), {"x": [1, 2], "z": [2, 3]}
    assert session.run(None, {**feeds, "c": np.array(True)})[0].tolist() == [7, 11]
    assert session.run(None, {**feeds, "c": np.array(False)})[0].tolist() == [8, 54]


def test_functions_take_attributes_defaults_and_missing_inputs(default_device):
    model = model_of(f"""
        g (float[5] x, bool c) => (float[5] y, float[5] t) <float top = {{0.5}}> {{
            t = local.Leak<slope = 0.5>(x, top)
            y = local.Either<slope = 3.0>(t, c)
        }}
        <domain: "local", {header()}> Leak <slope: float = 0.25> (x, high) => (y) {{
            t = LeakyRelu<alpha: float = @slope>(x)  y = Clip(t, "", high)
        }}
        <domain: "local", {header()}> Either <slope> (t, c) => (x) {{
            x = If(c) <then_branch = a () => (float[5] y) {{ y = local.Leak(t) }},
                else_branch = b () => (float[5] y) {{ y = local.Leak<slope: float = @slope>(t) }}>
        }}""")
    session, x = Session(model, default_device), [-8, -4, 0, 0.25, 2]
    y, t = session.run(None, {"x": x, "c": np.array(True)})
    assert (t.tolist(), y.tolist()) == ([-4, -2, 0, 0.25, 0.5], [-1, -0.5, 0, 0.25, 0.5])
    assert session.run(["y"], {"x": x, "c": np.array(False)})[0].tolist() == [-12, -6, 0, 0.25, 0.5]


def test_an_error_in_a_subgraph_names_both_nodes():
    model = model_of("""g (float[n] x, float[m] z, bool c) => (float[n] y) {
        y = If(c) <then_branch = t () => (float[n] r) { r = Add(x, z) },
                   else_branch = f () => (float[n] r) { r = Neg(x) }>
    }""")
    with pytest.raises(ValueError, match=r"node 'If_0' \(If\).*node 'If_0/Add_0' \(Add\)"):
        Session(model).run(None, {"x": floats(2), "z": floats(3), "c": np.array(True)})


def test_a_subgraph_with_the_wrong_ports_is_refused_at_load():
    model = model_of("""g (float[2] x, int64 n) => (float[2] y) {
        y = Loop(n, "", x) <body = b (float[2] s) => (float[2] r) { r = Neg(s) }>
    }""")
    with pytest.raises(ValueError, match=r"'Loop_0'.*3 inputs and 2 outputs; got 1 and 1"):
        Session(model)

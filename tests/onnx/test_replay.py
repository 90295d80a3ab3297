"""What runs where, what is computed once for a shape, and device graphs."""

import gc

import numpy as np
import pytest
import torch

from fp8kit.onnx import Session
from fp8kit.onnx.files.reading import read_graph
from fp8kit.onnx.runtime.assembly import assemble
from fp8kit.onnx.runtime.executor import KEPT_SHAPES
from tests.support.onnx.text import (
    assert_like_onnxruntime,
    attention_model,
    floats,
    model_of,
    oracle,
)

META = torch.device("meta")  # stands for a GPU: it is not the host, and cannot be read


def assembled_attention():
    assembly = assemble(read_graph(attention_model()), META, torch.float16)
    return assembly, {"x": torch.empty(2, 5, 8, device=META)}


def test_sizes_stay_on_the_host_and_only_data_is_narrowed():
    (assembly, feeds), places = assembled_attention(), {}

    def note(node, inputs, kernel):
        output = kernel(*inputs)
        places.setdefault((output.device.type, output.dtype == torch.float16), []).extend(
            node.outputs
        )
        return output

    results = assembly.program.run(assembly.bind(feeds, assembly.program), note)
    assert places == {
        ("cpu", False): ["sizes", "tokens", "count", "root", "leading", "target", "final"],
        ("meta", False): ["positions", "rows", "seen", "mask"],
        ("meta", True): [
            "keys",
            "turned",
            "raw",
            "scaled",
            "masked",
            "shares",
            "mixed",
            "y",
            "last",
        ],
    }
    assert all(result.is_meta for result in results)


def test_for_known_shapes_only_work_on_data_is_left():
    assembly, feeds = assembled_attention()
    program, _ = assembly.program.specialise(assembly.bind(feeds, assembly.program))
    assert [step.node.op for step in program.steps] == [
        *("MatMul", "Transpose", "MatMul", "Div", "Add", "Softmax", "MatMul", "Reshape", "Gather")
    ]
    on_host = [x.tolist() for x in program.constants.values() if x.is_cpu]
    assert on_host == [[2, 5, -1], 4]  # read there by Reshape and Gather, and never copied
    shapes = [result.shape for result in program.run(assembly.bind(feeds, program))]
    assert shapes == [(2, 5, 8), (2, 8), (3,)]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("y = Reshape(x, k)", "'Reshape_0' (Reshape) reads 'k' on the host"),
        ("j = Abs(k) y = Reshape(x, j)", "'Reshape_1' (Reshape) reads 'j' on the host"),
        (
            "r = Relu(x) i = NonZero(r) s = Shape(i) y = ConstantOfShape(s)",
            "'NonZero_1' (NonZero) waits",
        ),
    ],
)
def test_what_shapes_do_not_decide_runs_node_by_node_and_says_why(default_device, body, reason):
    model = model_of(f"g (float[6] x, int64[2] k) => (float[a, b] y) {{ {body} }}")
    feeds = [{"x": floats(6), "k": np.array([2, 3])}, {"x": -floats(6), "k": np.array([6, 1])}]
    session = assert_like_onnxruntime(model, default_device, *feeds)
    assert reason in session.why_no_replay
    assert not session.replayed


def test_a_waiting_operator_on_fixed_values_is_no_obstacle(default_device):
    model = model_of("""g (float[n] x) => (float[1, n] y) {
        s = Shape(x)  ones = ConstantOfShape<value = int64[1] {1}>(s)  at = NonZero(ones)
        f = Cast<to = 1>(at)  y = Add(x, f)
    }""")
    session = assert_like_onnxruntime(model, default_device, {"x": floats(3)}, {"x": floats(4)})
    expected = {"cpu": "the session is on the CPU", "cuda": None}[default_device]
    assert (session.why_no_replay, session.replayed) == (expected, expected is None)


def test_few_shapes_are_kept_and_the_others_come_back(default_device):
    model = attention_model()
    session, reference = Session(model, default_device), oracle(model)
    for tokens in [*range(1, KEPT_SHAPES + 4)] * 2:
        for seed in range(3):
            feeds = {"x": floats(2, tokens, 8, seed=seed)}
            [ours], [theirs] = session.run(["y"], feeds), reference.run(["y"], feeds)
            np.testing.assert_allclose(ours, theirs, atol=1e-5)
        torch.cuda.empty_cache()  # so that memory which a graph still needs would be gone
    assert len(session._usual._programs) + len(session._usual._graphs) == KEPT_SHAPES


def on_gpu(seed, tokens=5):
    return {"x": torch.tensor(floats(2, tokens, 8, seed=seed), device="cuda")}


def assert_attention(result, feeds):
    [expected] = oracle(attention_model()).run(["y"], {"x": feeds["x"].cpu().numpy()})
    np.testing.assert_allclose(result.cpu().numpy(), expected, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("replay", [True, False])
def test_the_second_run_of_a_shape_is_replayed_and_none_waits(replay):
    session, replayed = Session(attention_model(), replay=replay), []
    feeds = [on_gpu(seed, tokens) for seed, tokens in enumerate([5, 5, 6, 5, 6])]
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = []
        for each in feeds:
            results += session.run_tensors(["y"], each)
            replayed.append(session.replayed)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert replayed == [False, replay, False, replay, replay]
    for result, each in zip(results, feeds, strict=True):
        assert_attention(result, each)


@pytest.mark.gpu
def test_runs_on_several_streams_do_not_overtake_each_other():
    session, feeds = Session(attention_model()), [on_gpu(seed) for seed in range(12)]
    streams, results = [torch.cuda.Stream() for _ in range(3)], []
    torch.cuda.synchronize()
    for turn, each in enumerate(feeds):
        with torch.cuda.stream(streams[turn % 3]):
            torch.cuda._sleep(2_000_000 * (turn % 3 == 0))
            results += session.run_tensors(["y"], each)
    torch.cuda.synchronize()
    for result, each in zip(results, feeds, strict=True):
        assert_attention(result, each)


@pytest.mark.gpu
def test_a_graph_outlives_another_sessions():
    sessions = [Session(attention_model()) for _ in range(2)]
    for session in sessions * 2:
        session.run_tensors(None, on_gpu(0))
    del sessions[0]
    gc.collect()
    torch.cuda.empty_cache()
    assert_attention(session.run_tensors(["y"], on_gpu(1))[0], on_gpu(1))


@pytest.mark.gpu
@pytest.mark.parametrize("earlier_runs", [1, 2])
def test_a_session_runs_inside_the_callers_capture(earlier_runs):
    session, feeds, unseen = Session(attention_model()), on_gpu(0), on_gpu(0, tokens=4)
    for _ in range(earlier_runs):
        session.run_tensors(None, feeds)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        [result] = session.run_tensors(["y"], feeds)
        with pytest.raises(ValueError, match="until it has run once outside"):
            session.run_tensors(None, unseen)
        with pytest.raises(ValueError, match="in a capture, use run_tensors"):
            session.run(None, feeds)
    for tokens in [*range(6, 7 + KEPT_SHAPES)]:  # which push the first shape out
        for _ in range(earlier_runs):
            session.run_tensors(None, on_gpu(0, tokens))
    feeds["x"].copy_(on_gpu(1)["x"])
    graph.replay()
    assert_attention(result, feeds)

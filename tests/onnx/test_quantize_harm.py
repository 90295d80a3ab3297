import numpy as np
import pytest
import torch

from fp8kit.onnx import quantization_report
from fp8kit.onnx.quantizer import harm, pipeline
from fp8kit.onnx.quantizer.choice import pick
from fp8kit.onnx.runtime.interpreter import Interpreter
from tests.support.onnx.quantized import batches, fp8_products, mlp, quantized, worst_sqnr
from tests.support.onnx.text import attention_model, floats, model_of

WIDTH = 32


def residual_layers(
    count, offsets=(), ending="y = Identity(last)", outputs="float[batch, 32] y", gain=1 / 24
):
    """A layer in `offsets` gets an input far from zero, and its bias takes that out again."""
    lines, values = ["h0 = Identity(x)"], {"three": np.array([3])}
    for index in range(count):
        weight = floats(WIDTH, WIDTH, seed=index) * np.float32(gain)
        offset = np.float32(dict(offsets).get(index, 0))
        values |= {f"w{index}": weight, f"o{index}": offset, f"b{index}": -offset * weight.sum(0)}
        lines += [
            f"i{index} = Add(h{index}, o{index})",
            f"[layer{index}] d{index} = Gemm(i{index}, w{index}, b{index})",
            f"h{index + 1} = Add(h{index}, d{index})",
        ]
    body = "\n".join([*lines, f"last = Identity(h{count})", ending])
    text = f"g (float[batch, 32] x) => ({outputs}) {{ {body} }}"
    return model_of(text, **{name: np.asarray(value) for name, value in values.items()})


def left_of(model, data, **options):
    result = quantized(model, data, **options)
    report = quantization_report(result)
    assert report.quantized == fp8_products(result)
    return list(report.left)


@pytest.mark.parametrize(
    ("model", "shape"),
    [(mlp(), (16, 32)), (attention_model(), (2, 12, 8)), (residual_layers(20), (16, 32))],
)
def test_a_well_behaved_graph_has_every_product_quantised(model, shape):
    assert left_of(model, batches(*shape)) == []


def test_the_harmful_nodes_are_left_and_reported(default_device):
    model, data = residual_layers(6, {1: 100, 4: 60}), batches(16, 32)
    result = quantized(model, data, device=default_device)

    report = quantization_report(result)
    assert list(report.left) == ["layer1", "layer4"]
    assert all(reason.startswith("harm") for reason in report.left.values())
    assert report.fp8_share == pytest.approx(4 / 6)
    together = {"x": np.concatenate([each["x"] for each in data])}
    assert report.sqnr == pytest.approx(worst_sqnr(result, model, together), abs=0.2)
    assert "left layer4: harm" in str(report)
    assert result == quantized(model, data, device=default_device)

    fresh = batches(64, 32, first_seed=7)[0]
    assert worst_sqnr(result, model, fresh) > 25
    unmeasured = quantized(model, data, min_sqnr=None, device=default_device)
    assert quantization_report(unmeasured).sqnr is None
    assert worst_sqnr(unmeasured, model, fresh) < 10


def test_a_higher_minimum_leaves_more_and_is_reached():
    model, data = residual_layers(8), batches(64, 32, count=1)
    counts = []
    for minimum in (30, 35, 38):
        result = quantized(model, data, min_sqnr=minimum)
        assert worst_sqnr(result, model, data[0]) >= minimum
        counts.append(len(fp8_products(result)))
    assert 8 == counts[0] > counts[1] > counts[2] > 0


def test_a_large_mean_does_not_hide_harm():
    ending = "mean = Constant<value = float {1000}>() y = Add(last, mean)"
    assert left_of(residual_layers(10, {3: 100}, ending), batches(16, 32)) == ["layer3"]


def test_every_output_counts():
    ending = "big = Constant<value = float {1e6}>() y = Mul(h1, big) z = Identity(last)"
    model = residual_layers(3, {2: 100}, ending, "float[batch, 32] y, float[batch, 32] z")
    assert left_of(model, batches(16, 32)) == ["layer2"]


@pytest.mark.parametrize(
    ("ending", "outputs"),
    [
        ("y = ArgMax<axis = 1>(last)", "int64[batch, 1] y"),
        ("v, i = TopK(last, three) y = GatherElements<axis = 1>(h2, i)", "float[batch, 3] y"),
        ("up = Greater(last, x) y = NonZero(up)", "int64[2, n] y"),
    ],
)
def test_decisions_are_judged_by_their_scores(ending, outputs, default_device):
    data = batches(64, 32)
    for offsets, left in (({}, []), ({1: 100}, ["layer1"])):
        model = residual_layers(4, offsets, ending, outputs)
        assert left_of(model, data, device=default_device) == left


def test_the_two_products_of_attention_go_together():
    text = """g (float[batch, 12, 8] x) => (float[batch, 12, 8] y) <float far = {100}> {
        keys = Transpose<perm = [0, 2, 1]>(x)
        shifted = Add(keys, far)
        [scores] raw = MatMul(x, shifted)
        shares = Softmax(raw)
        [mix] mixed = MatMul(shares, x)
        [out] y = MatMul(mixed, w)
    }"""
    assert left_of(model_of(text, w=floats(8, 8)), batches(4, 12, 8)) == ["scores", "mix"]


def test_little_memory_changes_nothing(monkeypatch):
    model, data = residual_layers(6, {4: 100}), batches(16, 32)
    expected = quantized(model, data)
    monkeypatch.setattr(harm, "_MOST_KEPT_BYTES", 5000)
    assert quantized(model, data) == expected


@pytest.mark.parametrize("is_size_fixed_inside", [False, True])
def test_a_large_model_is_ranked_on_part_of_a_batch(is_size_fixed_inside, monkeypatch):
    monkeypatch.setattr(pipeline, "_RANKING_WORK", 1e5)
    ending = "size = Constant<value = int64[2] {16, 32}>() y = Reshape(last, size)"
    model = residual_layers(6, {4: 100}, *[ending] * is_size_fixed_inside)
    assert left_of(model, batches(16, 32)) == ["layer4"]


def test_harm_that_the_ranking_missed_is_traced_on_more_data(monkeypatch):
    monkeypatch.setattr(pipeline, "_RANKING_WORK", 1)
    text = """g (float[batch, 32] x, float[batch, 1] offset) => (float[batch, 32] y) {
        [calm] a = MatMul(x, w)
        [still] b = MatMul(a, w)
        shifted = Add(x, offset)
        [touchy] c = MatMul(shifted, balanced)
        y = Add(b, c)
    }"""
    weight = floats(32, 32) / 6
    model = model_of(text, w=weight, balanced=(weight - weight.mean(0)) / 4)
    offset = np.float32([[0]] + [[100]] * 15)
    assert left_of(model, [{"x": floats(16, 32), "offset": offset}]) == ["touchy"]


def test_ten_times_the_products_take_about_as_many_runs_of_the_model(monkeypatch):
    runs, run = [], Interpreter.run
    monkeypatch.setattr(Interpreter, "run", lambda *given: runs.append(1) or run(*given))
    counts = []
    for count in (60, 600):
        runs.clear()
        model = residual_layers(count, {count // 2: 1e4}, gain=1 / 1000)
        assert left_of(model, batches(8, 32, count=1)) == [f"layer{count // 2}"]
        counts.append(len(runs))
    assert counts[1] < 2 * counts[0]


def test_among_many_products_the_harmful_ones_are_found_and_the_minimum_is_reached():
    model, data = residual_layers(150, {7: 3e3, 8: 3e3, 149: 1e4}, gain=1 / 240), batches(16, 32)
    assert left_of(model, data) == ["layer7", "layer8", "layer149"]

    report = quantization_report(result := quantized(model, data[:1], min_sqnr=42))
    assert 42 <= worst_sqnr(result, model, data[0]) < 44
    assert any("its group of" in reason for reason in report.left.values())


def picked(noise, flops, floor=20, aim=21.5):
    figures = torch.tensor(noise, dtype=torch.float64)[:, None, None].expand(-1, 1, 2)
    return sorted(pick(figures, flops, range(len(flops)), floor, aim))


def test_a_cheap_node_is_not_left_when_a_costly_one_must_go_anyway():
    assert picked([0.004, 0.011, 0.001], [0.001, 0.9, 0.099], aim=20) == [1]


def test_margin_costs_at_most_a_fifth_of_the_flops():
    assert len(picked([0.0099 / 32] * 32, [1 / 32] * 32)) == 6
    assert len(picked([0.0195 / 32] * 32, [1 / 32] * 32)) == 16


@pytest.mark.parametrize(
    ("rows", "head", "is_head"),
    [(50, 50, True), (50, 60, False), (50, 10_000, True), (2, 2, False)],
)
def test_a_vocabulary_head_is_left_and_not_counted(rows, head, is_head):
    text = f"""g (int64[batch] ids) => (float[batch, {head}] y) {{
        x = Gather(table, ids)
        [widen] wide = MatMul(x, up)
        [narrow] h = MatMul(wide, down)
        turned = Transpose(words)
        [head] logits = MatMul(h, turned)
        y = Relu(logits)
    }}"""
    weights = {"up": floats(16, 50), "down": floats(50, 16, seed=1), "words": floats(head, 16)}
    model, data = model_of(text, table=floats(rows, 16), **weights), [{"ids": np.arange(rows)}]
    report = quantization_report(quantized(model, data, min_sqnr=None))
    assert report.left == ({"head": "a vocabulary head"} if is_head else {})
    assert report.fp8_share == pytest.approx(1)
    assert left_of(model, data, min_sqnr=None, quantize_heads=True) == []

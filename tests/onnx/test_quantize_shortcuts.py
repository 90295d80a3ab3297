import json

import numpy as np
import onnx
import pytest
import torch

from fp8kit.onnx import Session, quantization_report
from tests.support.onnx.quantized import (
    batches,
    maker_of,
    node_named,
    quantized,
    run_by_default,
    scale_of,
    sqnr,
    worst_sqnr,
)
from tests.support.onnx.text import floats, model_of, oracle

SHAPE = (2, 16, 6, 6)
PORT = "float[batch, 16, 6, 6]"
PLAIN = "d = Conv(c, w3)"


def blocks(activation=PLAIN, ending="y = Relu(sum)", outputs=f"{PORT} y", offset=0):
    """A block with a projected shortcut, and one with a plain one."""
    text = f"""g ({PORT} x) => ({outputs}) {{
        [side] projected = Conv(x, w0, lifted)
        [main] a = Conv(x, w1, lowered)
        [joined] b = Add(a, projected)
        stream = Relu(b)
        [reduce] c = Conv(stream, w2)
        [expand] {activation}
        [summed] sum = Add(stream, d)
        {ending}
    }}"""
    weights = {f"w{index}": floats(16, 16, 1, 1, seed=index) / 4 for index in range(4)}
    lifted = floats(16) / 4 + offset
    return model_of(text, lifted=lifted, lowered=-lifted, **weights)


DATA = batches(*SHAPE)


def shortcuts_of(result):
    found = [
        node.name
        for node in result.graph.node
        if node.op_type == "Add"
        and any(maker_of(result, name).op_type == "DequantizeLinear" for name in node.input)
    ]
    assert quantization_report(result).shortcuts == found
    return found


@pytest.mark.parametrize("min_sqnr", ["auto", None])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2])
@pytest.mark.parametrize(
    "activation",
    [PLAIN, "e = Conv(c, w3) d = Relu(e)", "e = Conv(c, w3) s = Sigmoid(e) d = Mul(e, s)"],
)
def test_both_kinds_of_shortcut_are_read_in_fp8(activation, dtype, min_sqnr, default_device):
    model = blocks(activation)
    result = quantized(model, DATA, dtype=dtype, min_sqnr=min_sqnr, device=default_device)

    assert shortcuts_of(result) == ["joined", "summed"]
    assert node_named(result, "summed").input[0] == node_named(result, "reduce").input[0]
    assert node_named(result, "joined").input[0] == "a"
    assert worst_sqnr(result, model, DATA[0]) > (15 if dtype == torch.float8_e5m2 else 21)
    [expected] = oracle(result).run(None, DATA[0])
    assert sqnr(run_by_default(result, DATA[0])[0], expected) > 35
    assert sqnr(Session(result, default_device).run(None, DATA[0])[0], expected) > 35


def test_a_projected_shortcut_has_its_own_scale_and_its_noise_is_measured():
    model = blocks(outputs=f"{PORT} y, {PORT} projected")
    amax = np.abs(oracle(model).run(["projected"], DATA[0])[0]).max()
    result = quantized(blocks(), DATA[:1])
    assert scale_of(result, "joined", 1) == pytest.approx(amax / 448, rel=1e-5)
    measured = worst_sqnr(result, blocks(), DATA[0])
    assert quantization_report(result).sqnr == pytest.approx(measured, abs=0.1)


@pytest.mark.parametrize(
    ("changes", "options", "expected"),
    [
        ({}, {"quantize_shortcuts": False}, []),
        ({}, {"skip": ["summed"]}, ["joined"]),
        ({}, {"skip": ["reduce"]}, ["joined"]),
        ({}, {"skip": ["expand"]}, ["joined"]),
        ({}, {"skip": ["side"]}, ["summed"]),
        ({"outputs": f"{PORT} y, {PORT} stream"}, {}, ["joined"]),
        ({"ending": "y = Mul(sum, stream)"}, {}, ["joined"]),
        ({"activation": "e = Conv(c, w3) d = Mul(e, c)"}, {}, ["joined"]),
        ({"activation": "e = Conv<strides = [6, 6]>(c, w3) d = Relu(e)"}, {}, ["joined"]),
    ],
)
def test_a_shortcut_stays_float_where_fp8_would_save_nothing(changes, options, expected):
    model = blocks(**changes)
    assert shortcuts_of(quantized(model, DATA, min_sqnr=None, **options)) == expected


def test_a_harmful_shortcut_is_left_without_its_convolutions(run, tmp_path):
    onnx.save(model := blocks(offset=100), source := tmp_path / "model.onnx")
    np.savez(data := tmp_path / "data.npz", **DATA[0])
    command = ["quantize", source, out := tmp_path / "out.onnx", "--calibration", data]
    report = json.loads(run(*command, "--json")[1])

    assert (report["left"], list(report["left_shortcuts"])) == ({}, ["joined"])
    assert shortcuts_of(onnx.load(out)) == ["summed"]
    assert worst_sqnr(onnx.load(out), model, DATA[0]) > 21
    assert "joined harm" in " ".join(run(*command)[1].split())
    assert run("verify", source, out, "--inputs", data)[0] == 0
    run(*command, "--float-shortcuts")
    assert shortcuts_of(onnx.load(out)) == []

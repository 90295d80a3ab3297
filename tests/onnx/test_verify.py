import json

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from onnxruntime import quantization
from torch import nn

from fp8kit.onnx import quantize
from tests.support.onnx.exports import exported
from tests.support.onnx.quantized import in_the_first_form, maker_of, node_named, sqnr
from tests.support.onnx.text import oracle

PRODUCTS = ["/conv/Conv", "/keys/MatMul", "/MatMul", "/head/Gemm"]


class Classifier(nn.Module):
    """One product of each kind. The last has a bias that would hide a wrong scale."""

    def __init__(self):
        super().__init__()
        self.conv, self.keys, self.head = nn.Conv2d(3, 16, 3), nn.Linear(16, 16), nn.Linear(16, 512)
        nn.init.normal_(self.head.bias, std=20)

    def forward(self, image):
        tokens = self.conv(image).relu().flatten(2).transpose(1, 2)
        mixed = tokens.transpose(1, 2) @ self.keys(tokens) / 36
        return self.head(mixed.mean(1)), mixed


class Files:
    def __init__(self, folder, run):
        self.folder, self.run = folder, run
        example, batch = torch.zeros(2, 3, 8, 8), {0: "batch"}
        outputs = {"logits": batch, "mixed": batch}
        self.original = exported(Classifier(), {"image": (example, batch)}, outputs)
        self.calibration, self.feeds = (
            {"image": torch.randn(n, 3, 8, 8).numpy()} for n in (32, 20)
        )

    def quantized(self, **options):
        return quantize(self.original, [self.calibration], min_sqnr=None, device="cpu", **options)

    def save(self, quantized):
        paths = [self.folder / name for name in ("a.onnx", "b.onnx", "inputs.npz")]
        onnx.save(self.original, paths[0])
        onnx.save(quantized, paths[1])
        np.savez(paths[2], **self.feeds)
        return *paths[:2], "--inputs", paths[2]

    def verify(self, quantized, *options):
        code, out, err = self.run("verify", *self.save(quantized), "--json", *options)
        report = json.loads(out)
        assert (code, report["passed"]) in ((0, True), (1, False))
        return report, err


@pytest.fixture
def files(tmp_path, run):
    return Files(tmp_path, run)


def give_scale(model, node, factor, channel=...):
    """The node gets a scale of its own, so that no other changes."""
    stored = next(each for each in model.graph.initializer if each.name == node.input[1])
    scale = numpy_helper.to_array(stored).copy()
    scale[channel] *= factor
    node.input[1] = f"{node.name}.wrong"
    model.graph.initializer.append(numpy_helper.from_array(scale, node.input[1]))


def then(model, text, name="mixed", element=None):
    """Passes an output through more nodes, which read `x` and give `y`."""
    added = onnx.parser.parse_graph(f"added () => () {{ {text} }}").node
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = ["x" if each == name else each for each in names]
    added[-1].output[0] = name
    model.graph.node.extend(added)
    port = next(each for each in model.graph.output if each.name == name).type.tensor_type
    port.ClearField("shape")
    port.elem_type = element or port.elem_type
    return model


def failing_nodes(report):
    return {name for name in PRODUCTS if any(f"node {name!r}" in x for x in report["failures"])}


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e4m3fnuz])
def test_a_right_file_passes_with_the_figures_that_onnxruntime_gives(files, default_device, dtype):
    quantized = files.quantized(dtype=dtype)
    report, _ = files.verify(quantized, "--device", default_device)
    assert report["passed"]
    assert (sorted(report["nodes"]), report["unpaired"]) == (sorted(PRODUCTS), {})

    runs = (oracle(each).run(None, files.feeds) for each in (quantized, files.original))
    for output, found, expected in zip(report["outputs"].values(), *runs, strict=True):
        peak = max(abs(found).max(), abs(expected).max())
        rms = np.sqrt(np.square(found - expected).mean()) / peak
        agreement = (found.argmax(-1) == expected.argmax(-1)).mean()
        assert output["sqnr"] == pytest.approx(sqnr(found, expected), abs=0.3)
        assert output["rms_error"] == pytest.approx(rms, rel=0.04)
        assert output["top1_agreement"] == pytest.approx(agreement, abs=0.01)


def test_e5m2_has_lower_limits_that_a_wrong_scale_still_fails(files):
    model = files.quantized(dtype=torch.float8_e5m2)
    report, _ = files.verify(model)
    assert (report["passed"], report["limits"]["sqnr"], report["limits"]["node_sqnr"]) == (
        True,
        14,
        12,
    )
    give_scale(model, maker_of(model, node_named(model, "/conv/Conv").input[0]), 0.5)
    assert failing_nodes(files.verify(model)[0]) == {"/conv/Conv"}


def test_a_nodes_sqnr_is_that_of_a_file_with_no_other_node_quantised(files):
    nodes = files.verify(files.quantized())[0]["nodes"]
    for name in PRODUCTS:
        alone = files.quantized(skip=[each for each in PRODUCTS if each != name])
        results = []
        for model in (alone, files.original):
            model = onnx.load_from_string(model.SerializeToString())
            model.graph.output.add(name=node_named(model, name).output[0])
            results.append(oracle(model).run(None, files.feeds)[-1])
        assert nodes[name]["sqnr"] == pytest.approx(sqnr(*results), abs=0.05)


@pytest.mark.parametrize("factor", [2, 0.5])
@pytest.mark.parametrize("operand", [0, 1])
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_wrong_scale_fails_and_only_its_node_is_named(files, name, operand, factor):
    model = files.quantized()
    give_scale(model, maker_of(model, node_named(model, name).input[operand]), factor)
    report, err = files.verify(model)
    assert failing_nodes(report) == {name}
    assert name in err
    assert report["nodes"][name]["gain"] == pytest.approx(factor, rel=0.05)


def test_a_wrong_scale_in_a_quantise_fails(files):
    model = files.quantized()
    dequantize = maker_of(model, node_named(model, "/head/Gemm").input[0])
    give_scale(model, maker_of(model, dequantize.input[0]), 2)
    assert failing_nodes(files.verify(model)[0]) == {"/head/Gemm"}


def test_a_wrong_scale_that_no_product_reads_is_named(files):
    round_trip = """scale = Constant<value = float {0.01}>()
        codes = QuantizeLinear<output_dtype = 17>(x, scale)
        [shortcut] rounded = DequantizeLinear(codes, SCALE)
        y = Neg(rounded)"""
    right = then(files.quantized(), round_trip.replace("SCALE", "scale"))
    doubled = "twice = Constant<value = float {0.02}>()" + round_trip.replace("SCALE", "twice")
    wrong = then(files.quantized(), doubled)
    then(files.original, "y = Neg(x)")
    report, _ = files.verify(right)
    assert (report["passed"], report["other_dequantizers"]) == (True, [])
    assert 30 < report["nodes"]["shortcut"]["sqnr"] < 33
    assert "node 'shortcut' has an SQNR of" in files.verify(wrong)[1]


@pytest.mark.parametrize(
    ("name", "channel"), [("/conv/Conv", 5), ("/keys/MatMul", 11), ("/head/Gemm", 300)]
)
def test_one_wrong_channel_is_named(files, name, channel):
    model = files.quantized()
    give_scale(model, maker_of(model, node_named(model, name).input[1]), 2, channel)
    report, err = files.verify(model)
    assert failing_nodes(report) == {name}
    assert f"channel {channel} of the weight" in err


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Sub(x, x)", "output 'mixed' is all zero"),
        ("y = Sqrt(x)", "output 'mixed' is not finite"),
        ("zero = Sub(x, x)\n y = Div(x, zero)", "output 'mixed' is not finite"),
        ("y = Flatten(x)", "output 'mixed' has the shape (4, 256), and the original's (4, 16, 16)"),
    ],
)
def test_a_broken_output_fails_whatever_the_limits(files, nodes, message):
    report, err = files.verify(then(files.quantized(), nodes), "--min-sqnr", 0)
    assert len(report["failures"]) == 1
    assert message in err


def test_a_mask_of_infinities_is_no_fault(files):
    mask = """minus = Constant<value = float {-inf}>()
        diagonal = Constant<value = bool[16] {1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0}>()
        y = Where(diagonal, minus, x)"""
    quantized = then(files.quantized(), mask)
    then(files.original, mask)
    report, _ = files.verify(quantized)
    assert report["passed"]
    assert 20 < report["outputs"]["mixed"]["sqnr"] < 60


@pytest.mark.parametrize(("operator", "passes"), [("ArgMax", True), ("ArgMin", False)])
def test_classes_are_judged_by_how_many_are_equal(files, operator, passes):
    quantized = then(files.quantized(), f"y = {operator}<axis = 2>(x)", element=7)
    then(files.original, "y = ArgMax<axis = 2>(x)", element=7)
    report, _ = files.verify(quantized)
    assert (report["passed"], report["outputs"]["mixed"]["sqnr"]) == (passes, None)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        (("--min-sqnr", 60), "output 'mixed' has an SQNR of"),
        (("--min-node-sqnr", 40), "node '/conv/Conv' has an SQNR of"),
        (("--max-rms", 1e-4), "output 'mixed' has an RMS error of"),
        (("--min-top1", 100), "output 'mixed' has a top-1 agreement of"),
    ],
)
def test_each_limit_can_fail_a_right_file(files, option, message):
    assert message in files.verify(files.quantized(), *option)[1]


def test_a_node_without_a_twin_fails_unless_that_is_allowed(files, run):
    model = files.quantized()
    product = node_named(model, "/keys/MatMul")
    product.name = "stranger"
    assert files.verify(model)[0]["passed"]  # by its output's name

    old = product.output[0]
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = ["renamed" if each == old else each for each in names]
    assert "node 'stranger' cannot be checked" in files.verify(model)[1]
    code, out, _ = run("verify", *files.save(model), "--allow-unpaired")
    assert (code, out.splitlines()[-1]) == (0, "Passed, with 1 quantised node not checked.")


def test_outputs_alone_are_judged_on_request(files, run):
    model = files.quantized()
    give_scale(model, maker_of(model, node_named(model, "/head/Gemm").input[1]), 2, 7)
    code, out, _ = run("verify", *files.save(model), "--outputs-only")
    assert (code, out.splitlines()[-1]) == (0, "Passed, by its outputs alone.")
    assert "is all zero" in files.verify(then(model, "y = Sub(x, x)"), "--outputs-only")[1]


def test_an_unquantised_or_swapped_file_fails(files):
    quantized, files.original = files.original, files.quantized()
    assert "it has no quantised product" in files.verify(quantized)[1]


def test_a_file_of_the_first_release_has_the_same_findings(files):
    model = files.quantized()
    (new, _), (old, _) = files.verify(model), files.verify(in_the_first_form(model))
    assert old == new
    assert old["passed"]


def test_a_smoothed_product_is_judged_with_its_multiplier(files):
    model = files.quantized()
    product = node_named(model, "/keys/MatMul")
    activation, weight = (maker_of(model, name) for name in product.input)
    quantizer = maker_of(model, activation.input[0])
    model.graph.initializer.append(numpy_helper.from_array(np.full(16, 0.5, "f"), "smoothing"))
    multiply = helper.make_node("Mul", [quantizer.input[0], "smoothing"], ["smoothed"])
    model.graph.node.append(multiply)
    quantizer.input[0] = "smoothed"
    assert failing_nodes(files.verify(model)[0]) == {"/keys/MatMul"}
    give_scale(model, weight, 2)
    assert files.verify(model)[0]["passed"]


def test_a_file_from_onnxruntimes_quantiser_is_paired(files):
    class Reader(quantization.CalibrationDataReader):
        batches = iter([files.calibration])

        def get_next(self):
            return next(self.batches, None)

    source, path = files.save(files.original)[:2]
    quantization.quantize_static(source, path, Reader(), per_channel=True)
    model = onnx.load(path)
    report, _ = files.verify(model)
    assert report["passed"]
    assert report["nodes"].keys() >= set(PRODUCTS)
    assert report["other_dequantizers"]

    give_scale(model, maker_of(model, node_named(model, "/conv/Conv").input[1]), 2)
    assert failing_nodes(files.verify(model)[0]) == {"/conv/Conv"}


def test_the_table_shows_every_failing_node(files, run):
    model = files.quantized()
    give_scale(model, maker_of(model, node_named(model, "/head/Gemm").input[1]), 2, 7)
    code, out, _ = run("verify", *files.save(model), "--layers", 0)
    (row,) = [line.split() for line in out.splitlines() if any(x in line for x in PRODUCTS)]
    assert (code, row[0], row[-1], out.splitlines()[-1]) == (1, "/head/Gemm", "FAILS", "FAILED.")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--recipe", "rowwise"), "--recipe is for checkpoints"),
        (("--max-kl", 0), "--max-kl is for checkpoints"),
        (("--allow-pickle",), "--allow-pickle is for checkpoints"),
        (("--min-sqnr", "nan"), "--min-sqnr must be a finite number"),
        (("--outputs-only", "--min-node-sqnr", 9), "it takes no --min-node-sqnr"),
        (("--min-top1", 101), "--min-top1 must be from 0 to 100"),
        (("--inputs", "absent.npz"), "absent.npz"),
    ],
)
def test_a_bad_option_is_named(files, run, options, message):
    code, out, err = run("verify", *files.save(files.original), *options)
    assert (code, out) == (1, "")
    assert message in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("a.onnx", "b.onnx"), "verify needs --inputs"),
        (("a.onnx",), "verify needs the quantised file"),
        (("folder", "b.onnx"), "b.onnx needs an ONNX file as its original"),
        (("folder", "other", "--min-sqnr", 0), "--min-sqnr is for ONNX files"),
        (("folder", "other", "--batch-size", 2), "--batch-size is for ONNX files"),
    ],
)
def test_the_two_kinds_of_model_do_not_mix(run, arguments, message):
    code, out, err = run("verify", *arguments)
    assert (code, out) == (1, "")
    assert message in err


def test_files_and_inputs_that_allow_no_comparison_are_refused(files, run):
    model = files.quantized()
    files.feeds["image"][3] = np.nan
    assert "original's output 'logits' has NaN" in run("verify", *files.save(model))[2]
    files.feeds["image"] = files.feeds["image"][:, :2]
    assert "'image'" in run("verify", *files.save(model))[2]
    model.graph.output.pop()
    assert "must have the original's outputs" in run("verify", *files.save(model))[2]

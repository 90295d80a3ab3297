"""ONNX's own node cases, through the backend interface.

It needs a recent suite: 32 of onnx 1.19's cases fail.
"""

import functools
import re
import warnings
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner
from packaging.version import Version

from fp8kit.onnx import backend
from fp8kit.onnx.files.coverage import CONTROL_FLOW
from fp8kit.onnx.operators import OPERATORS

PAGE = Path(__file__).parents[2] / "docs" / "onnx-operators.md"
SUPPORTED = {*OPERATORS, *CONTROL_FLOW, "Constant"}
FP8_TYPES = range(TensorProto.FLOAT8E4M3FN, TensorProto.FLOAT8E5M2FNUZ + 1)

# Names without "test_".
REFUSED_ON_LOADING = [  # types below 8 bits, strings, optionals, sequences, and the old Scan
    "cast*INT[24]*",
    "cast*FLOAT[46]E*",
    "*quantizelinear_*int[24]",
    "*quantizelinear_float4e2m1",
    "equal_string*",
    "identity_opt",
    "identity_sequence",
    "scan_sum",
    "scan9_*",
]
REFUSED_ON_RUNNING = [  # they expect NumPy's random numbers
    "training_dropout",
    "training_dropout_default*",
    "training_dropout_mask",
]
DIFFERENT = [
    # It counts places beyond the padding; onnxruntime and fp8kit do not.
    "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    # The expanded formula rounds to 0 what LogSoftmax itself keeps.
    "logsoftmax_small_log_probability_*_expanded*",
]
DIFFERENT_BEFORE_1_24 = [  # which changed the values that several cases expect
    "logsoftmax_small_log_probability_*_expanded*",
    "maxunpool_export_with_output_shape",
    "resize_downsample_scales_*_align_corners",
]
IS_OLD_SUITE = Version(onnx.__version__) < Version("1.24")
# The suite's tolerance is within rounding here, so which pass depends on the processor.
# Each must be within this absolute error as well.
ROUNDING = {
    "attention_*fp16*": 1e-3,  # the suite rounds to float16 after each stage
    "dft_inverse*": 1e-6,  # float32 rounding near zero, in the suite or in PyTorch
    "geglu_*expanded": 1e-6,
}


@functools.cache
def suite():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # its generators overflow on purpose
        cases = load_model_tests(kind="node")
    return [_in_memory(case) for case in cases]


def _in_memory(case):
    """Releases before 1.24 keep the cases in files."""
    if case.model is None:
        folder = Path(case.model_dir)
        case.model = onnx.load(folder / "model.onnx")
        case.data_sets = _StoredData(folder)
    return case


class _StoredData:
    def __init__(self, folder):
        self.folder = folder

    def __iter__(self):
        for folder in self.folder.glob("test_data_set*"):
            yield self._tensors(folder, "input"), self._tensors(folder, "output")

    def _tensors(self, folder, kind):
        count = len(list(folder.glob(f"{kind}_*.pb")))
        return [onnx.load_tensor(folder / f"{kind}_{place}.pb") for place in range(count)]


def operators_in(graph):
    for node in graph.node:
        yield node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
        for attribute in node.attribute:
            yield from operators_in(attribute.g)


def has_fp8(case):
    ports = (*case.model.graph.input, *case.model.graph.output)
    return any(port.type.tensor_type.elem_type in FP8_TYPES for port in ports)


def matches(case, patterns):
    return [each for each in patterns if fnmatchcase(case.name.removeprefix("test_"), each)]


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)


def check_outputs(prepared, case, atol):
    for inputs, outputs in case.data_sets:
        for actual, expected in zip(prepared.run(inputs), map(as_array, outputs), strict=True):
            if "float8" not in expected.dtype.name:
                Runner.assert_similar_outputs([expected], [actual], case.rtol, atol)
                continue
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            np.testing.assert_array_equal(bytes_but_for_nan(actual), bytes_but_for_nan(expected))


def bytes_but_for_nan(x):
    return np.where(np.isnan(x.astype(np.float32)), -1, x.view(np.uint8).astype(int))


def check_case(case, device):
    if matches(case, REFUSED_ON_LOADING):
        with pytest.raises(ValueError, match=r"supported|opset"):
            backend.prepare(case.model, device)
        return
    prepared = backend.prepare(case.model, device)
    if matches(case, REFUSED_ON_RUNNING):
        with pytest.raises(ValueError, match="not supported"):
            check_outputs(prepared, case, case.atol)
    elif matches(case, DIFFERENT_BEFORE_1_24 if IS_OLD_SUITE else DIFFERENT):
        with pytest.raises(AssertionError, match="Not equal to tolerance"):
            check_outputs(prepared, case, case.atol)
    else:
        check_outputs(prepared, case, max([case.atol, *map(ROUNDING.get, matches(case, ROUNDING))]))


@pytest.mark.slow
def test_every_case_of_a_supported_operator_passes_or_is_a_named_exception(default_device):
    """One test, because each process that loads the suite spends a long time making it."""
    cases = [case for case in suite() if SUPPORTED.issuperset(operators_in(case.model.graph))]
    faults = []
    for case in cases:
        try:
            check_case(case, default_device.upper())
        except (Exception, pytest.fail.Exception) as error:
            faults.append(f"{case.name}: {' '.join(str(error).split())[:300]}")
    assert not faults, "\n".join(faults)

    exceptions = [*REFUSED_ON_LOADING, *REFUSED_ON_RUNNING, *DIFFERENT, *ROUNDING]
    in_fp8 = [case for case in cases if has_fp8(case) and not matches(case, exceptions)]
    assert len(in_fp8) == sum(map(has_fp8, suite())) >= 78


def section(title):
    return PAGE.read_text().split(f"\n## {title}\n")[1].split("\n## ")[0]


def test_the_page_lists_exactly_the_supported_operators():
    rows = re.findall(r"^\| [^|]+ \| (.+) \|$", section("Supported operators"), re.MULTILINE)[1:]
    assert sorted(name for row in rows for name in row.split(", ")) == sorted(SUPPORTED)


def test_the_page_lists_exactly_the_operators_that_wait():
    listed = re.search(r"These wait for the device[^:]*:\s([^.]+)\.", PAGE.read_text())[1]
    waiting = [name for name, entry in OPERATORS.items() if entry.waits]
    assert re.findall(r"[A-Z]\w+", listed) == sorted(waiting)

"""vLLM's layers in bfloat16, run as its GPU worker runs them. They need none of its compiled parts.

vLLM takes the machine for a CPU, and only the layers and their inputs are on the device. They run
in a new interpreter, because vLLM's CPU worker replaces PyTorch's streams as it is imported.
"""

import importlib
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest

ON_GPU = ["fp8 static", "fp8 block", "fp8 ue8m0", "16 bits", "mxfp8", "mxfp4"]
CASES = [
    *(("cpu", convention, "compiled") for convention in ("fp8 static", "fp8 block", "mxfp8")),
    ("cpu", "fp8 block", "eager"),
    *(
        pytest.param("cuda", convention, mode, marks=pytest.mark.gpu)
        for convention in ON_GPU
        for mode in ("eager", "captured", "compiled", "compiled and captured")
    ),
]


def start(address):
    sys.modules["xgrammar"] = mock.MagicMock()  # vLLM's config imports it for annotations alone
    # As in a CPU build, so that vLLM leaves its own Triton kernels alone.
    with mock.patch("vllm.platforms.vllm_version_matches_substr", return_value=True):
        importlib.import_module("vllm.triton_utils")
    # Its custom operators then take any device.
    importlib.import_module(
        "vllm.platforms.cpu"
    ).CpuPlatform.dispatch_key = "CompositeExplicitAutograd"
    importlib.import_module("cpu_kernels").install()
    importlib.import_module("ranks").join(1, 0, address)


def check(name, *arguments):
    importlib.import_module("device_checks").run(name, *arguments)


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(start, f"file://{tmp_path_factory.mktemp('worker')}/meeting").result()
        yield process


@pytest.mark.parametrize(("device", "convention", "mode"), CASES)
@pytest.mark.parametrize("layers", ["linear", "experts"])
def test_layers_match_the_oracle_for_any_number_of_tokens(worker, layers, device, convention, mode):
    worker.submit(check, layers, device, convention, mode).result()

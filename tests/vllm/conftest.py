"""Real vLLM on the CPU. Its state is global, so every test does its work in other processes.

Usage statistics are off, and processes talk over files and loopback. PyPI's build has no CPU
kernels, so PyTorch stands in for attention, the indexer's scores and the engine's bookkeeping.

- Layers meet a float64 oracle with 16-bit weights and every convention but `mxfp4` and torchao's,
  with FNUZ, regrouped and reloaded weights, and with every activation.
- Each compiles to one graph. Compiled in bfloat16 as vLLM does it, they are within 0.8% of a
  token's result, and experts within 2.5% on average.
- Small DeepSeek-V3.2, GLM-5, gpt-oss, Llama 4, Falcon, Bloom and Qwen3-MoE models are compared
  with transformers, as are models in MXFP4, MXFP8 and torchao's form.

On a GPU, `make test` runs the parts that need no vLLM, and `test_devices.py` needs none of vLLM's
compiled parts.
"""

import gc
import importlib
import os
import tempfile
from functools import cache

import pytest

_folder = tempfile.TemporaryDirectory()
os.environ.update(
    VLLM_TARGET_DEVICE="cpu",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    OMP_NUM_THREADS="1",
    VLLM_CACHE_ROOT=_folder.name,
    VLLM_CONFIG_ROOT=_folder.name,
    VLLM_PLUGINS="fp8kit",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
)


@cache
def import_vllm():
    """Once, for all the processes that fork from this one."""
    gc.disable()  # vLLM's import makes millions of objects, which each collection would walk
    importlib.import_module("cpu_kernels").install()
    for module in (
        "entrypoints.llm",
        "entrypoints.common.cli_args",
        "model_executor.layers.quantization.online.base",
        "v1.worker.cpu_worker",
    ):
        importlib.import_module(f"vllm.{module}")
    methods = importlib.import_module("vllm.model_executor.layers.quantization")
    methods.get_quantization_config("fp8")
    gc.freeze()
    gc.enable()


def pytest_collectstart(collector):
    # That file runs without the engine's packages.
    if isinstance(collector, pytest.Module) and collector.path.name != "test_devices.py":
        import_vllm()


def pytest_collection_modifyitems(items):
    # Unlike is_available(), this does not start the driver, which a fork would inherit.
    has_gpu = importlib.import_module("torch").cuda.device_count() > 0
    for item in items:
        if item.get_closest_marker("gpu") and not has_gpu:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def running_on(count):
    with importlib.import_module("ranks").Ranks(count) as ranks:
        yield ranks.run


@pytest.fixture(scope="session")
def one_rank():
    yield from running_on(1)


@pytest.fixture(scope="session")
def two_ranks():
    yield from running_on(2)


@pytest.fixture(params=["one_rank", "two_ranks"])
def on_ranks(request):
    return request.getfixturevalue(request.param)

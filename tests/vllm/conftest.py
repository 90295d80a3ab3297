"""Real vLLM on the CPU. Its state is global, so every test does its work in forked processes."""

import gc
import importlib
import os
import tempfile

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
gc.disable()  # vLLM's import makes millions of objects, which each collection would walk

import cpu_kernels  # noqa: E402
import pytest  # noqa: E402
from ranks import Ranks  # noqa: E402

cpu_kernels.install()
# Otherwise each process that builds an engine would import these again.
for module in (
    "entrypoints.llm",
    "entrypoints.common.cli_args",
    "model_executor.layers.quantization.online.base",
    "v1.worker.cpu_worker",
):
    importlib.import_module(f"vllm.{module}")
importlib.import_module("vllm.model_executor.layers.quantization").get_quantization_config("fp8")
gc.freeze()
gc.enable()


@pytest.fixture(scope="session")
def one_rank():
    with Ranks(1) as ranks:
        yield ranks.run


@pytest.fixture(scope="session")
def two_ranks():
    with Ranks(2) as ranks:
        yield ranks.run


@pytest.fixture(params=["one_rank", "two_ranks"])
def on_ranks(request):
    return request.getfixturevalue(request.param)

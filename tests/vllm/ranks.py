"""Processes that run a function under vLLM's tensor parallel, and meet through a file."""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor

import torch
from vllm.config import CompilationConfig, ParallelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel

from fp8kit.integrations.vllm import register

_PATIENCE_SECONDS = 300


def new_process(initializer=None, *arguments):
    """Forking spares each process the import of vLLM."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("fork"), initializer, arguments)


def in_new_process(function, *arguments, **keywords):
    with new_process() as process:
        return process.submit(function, *arguments, **keywords).result()


def vllm_config(ranks, expert_parallel=False):
    return VllmConfig(
        compilation_config=CompilationConfig(mode=0, custom_ops=["none"]),
        parallel_config=ParallelConfig(
            tensor_parallel_size=ranks, enable_expert_parallel=expert_parallel
        ),
    )


class Ranks:
    def __init__(self, count):
        self._folder = tempfile.TemporaryDirectory()
        address = f"file://{self._folder.name}/meeting"
        self._processes = [new_process(join, count, rank, address) for rank in range(count)]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.shutdown()
        self._folder.cleanup()

    def run(self, function, *arguments, **keywords):
        """Raises what any rank raises."""
        calls = [each.submit(_seeded, function, arguments, keywords) for each in self._processes]
        for error in [call.exception(_PATIENCE_SECONDS) for call in calls]:
            if error is not None:
                raise error


def join(count, rank, address):
    register()
    with set_current_vllm_config(vllm_config(count)):
        init_distributed_environment(count, rank, address, rank, "gloo")
        initialize_model_parallel(count, 1)


def _seeded(function, arguments, keywords):
    torch.manual_seed(0)
    with torch.no_grad():
        function(*arguments, **keywords)

import gc
import math
import os
import sys
import tempfile

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
HAS_HOPPER = HAS_GPU and not torch.version.hip and torch.cuda.get_device_capability() == (9, 0)

if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

# The user's own tuning file must not steer the tests.
os.environ.pop("FP8KIT_TUNING", None)
os.environ["XDG_CONFIG_HOME"] = (_config_folder := tempfile.TemporaryDirectory()).name

# Inductor's cache does not tell CPUs apart, and code for wider vectors gives wrong numbers.
_inductor_cache = f"torchinductor_{os.getuid()}_{torch.backends.cpu.get_cpu_capability()}"
os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", f"{tempfile.gettempdir()}/{_inductor_cache}")

import fp8kit  # noqa: E402
from fp8kit import cli  # noqa: E402
from fp8kit.runtime import operators  # noqa: E402
from tests.support import interpreted_card, interpreter_masks, quick_interpreter  # noqa: E402

quick_interpreter.speed_up()
if not HAS_GPU:
    interpreted_card.install()
    interpreter_masks.mend()

KERNEL_DEVICE = "cuda" if HAS_GPU else "cpu"
ON_REFERENCE = pytest.param(("reference", True, "cpu"), id="reference")
ON_REFERENCE_GPU = pytest.param(
    ("reference", True, "cuda"), id="reference-gpu", marks=pytest.mark.gpu
)
ON_PORTABLE = pytest.param(
    ("portable", True, KERNEL_DEVICE), id="portable", marks=[pytest.mark.gpu] * HAS_GPU
)
SLOW_ON_INTERPRETER = [pytest.mark.slow] * (not HAS_GPU)
ON_PORTABLE_SLOWLY = ON_PORTABLE._replace(marks=[*ON_PORTABLE.marks, *SLOW_ON_INTERPRETER])
ON_DECODED = pytest.param(("portable", False, "cuda"), id="decoded", marks=pytest.mark.gpu)
ON_HOPPER = pytest.param(("hopper", True, "cuda"), id="hopper", marks=pytest.mark.hopper)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if item.get_closest_marker("hopper") and not HAS_HOPPER:
            item.add_marker(pytest.mark.skip(reason="needs an sm90 GPU"))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make millions of lasting objects, which the garbage collector would keep walking."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton 3.9 reports its objects as leaked


@pytest.fixture(autouse=True, scope="module")
def _lasting_objects_set_aside():
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _replay_from_the_first_call(monkeypatch):
    """So that the oracles see replays. Tests change what a process keeps, such as its tuning."""
    monkeypatch.setattr(operators, "_DIRECT_MISSES", 0)
    monkeypatch.setattr(operators, "_RECORDINGS_FOR_ONE_MORE", math.inf)
    operators.forget_replays()


@pytest.fixture(params=[ON_REFERENCE, ON_REFERENCE_GPU, ON_PORTABLE, ON_DECODED, ON_HOPPER])
def device(request):
    """Runs a test on every backend, and gives the device for its tensors."""
    backend, fp8_units, device = request.param
    with fp8kit.use_backend(backend, fp8_units=fp8_units):
        yield device


@pytest.fixture(
    params=[ON_REFERENCE, ON_REFERENCE_GPU, *[ON_PORTABLE] * HAS_GPU, ON_DECODED, ON_HOPPER]
)
def fast_device(request):
    """As `device`, but without Triton's interpreter, for tests that would take too long there."""
    backend, fp8_units, device = request.param
    with fp8kit.use_backend(backend, fp8_units=fp8_units):
        yield device


@pytest.fixture
def poisoned_allocations():
    """`empty` gives NaNs, so that a cell which nothing writes shows. Fresh memory would hide it."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def default_device(request):
    """Runs a test on each device, with the backend that users get there."""
    return request.param


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs the command in this process, and gives its status, output and errors."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["fp8kit", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        return stopped.value.code, *capsys.readouterr()

    return run

"""Calls that repeat an earlier one's launches."""

import ast
import ctypes
import gc
import weakref
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import fp8kit
from fp8kit.ops import repeats
from fp8kit.runtime.recording import launcher, record
from tests.support import RECIPES, assert_product, random_operand


@dataclass
class Descriptor:
    base: torch.Tensor
    count: int


@dataclass
class Launcher:
    launch: object

    def __call__(self, *arguments):
        self.launch(*arguments[9:])


class AddKernel:
    """Stands for a Triton kernel, and for its compiled form: `out += FACTOR * source`."""

    arg_names = ("source", "out", "FACTOR")
    function = packed_metadata = None

    def __getitem__(self, grid):
        def launch(source, out, FACTOR, num_warps):
            self.add((source[0].data_ptr(), source[1]), out, FACTOR)
            return self

        return launch

    def __init__(self):
        self.run = Launcher(self.add)

    def add(self, source, out, factor):
        (address, overwrites), floats = source, ctypes.c_float * out.count
        values, sums = floats.from_address(address), floats.from_address(out.base.data_ptr())
        sums[:] = [factor * x + (0 if overwrites else y) for x, y in zip(values, sums, strict=True)]


def add(source, out, factor, overwrites=False):
    described = Descriptor(out, len(out))
    launcher(AddKernel(), 1)((source, overwrites), described, FACTOR=factor, num_warps=4)


def mix(x, y):
    """2 * x[1] + 15 * y, through two scratch buffers and one of zeros."""
    first, second, sums = x.new_empty(5)[2:], x.new_empty(3), x.new_zeros(3)
    add(y, first, 3, overwrites=True)
    add(x.view(2, 3)[1], second, 2, overwrites=True)
    add(first, sums, 5)
    add(second, sums, 1)
    result = x.new_empty(1, 3)[0]
    add(sums, result, 1, overwrites=True)
    return result


def test_a_replay_works_on_other_tensors_and_keeps_none_alive(monkeypatch):
    monkeypatch.setattr(
        "fp8kit.runtime.replay._allocate",
        lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype).fill_(99),
    )
    scratch = {}

    def reserve(size, stream):
        buffer = torch.full((size,), 99, dtype=torch.uint8)
        scratch[buffer.data_ptr()] = buffer
        return buffer.data_ptr()

    monkeypatch.setattr("fp8kit.runtime.replay._reserve", reserve)
    monkeypatch.setattr("fp8kit.runtime.replay._release", scratch.pop)
    x, y = torch.arange(8.0)[2:], torch.ones(3)
    result, replay = record(lambda: mix(x, y), (x, y))
    assert result.tolist() == [25, 27, 29]
    held = [weakref.ref(each.untyped_storage()) for each in (x, y, result)]
    del x, y, result
    gc.collect()
    assert [each() for each in held] == [None] * 3

    x, y = torch.arange(6.0), torch.arange(7.0)[4:]
    results = [replay.run([x.data_ptr(), y.data_ptr()], 0) for _ in range(2)]
    assert [each.tolist() for each in results] == [[66, 83, 100]] * 2
    assert results[0].data_ptr() != results[1].data_ptr()
    assert not scratch


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "call",
    [
        pytest.param(lambda x, y: mix(x, 2 * y), id="arithmetic"),
        pytest.param(lambda x, y: mix(x.view(2, 3).T.reshape(6), y), id="copying reshape"),
        pytest.param(lambda x, y: mix(x, y).zero_(), id="write"),
        pytest.param(lambda x, y: mix(x, y) if x[1].item() else y, id="read"),
        pytest.param(lambda x, y: mix(x, y)[1:], id="part of a buffer"),
        pytest.param(lambda x, y: y, id="input"),
        pytest.param(lambda x, y: record(lambda: mix(x, y), (x, y))[0], id="recorded itself"),
    ],
)
def test_there_is_no_replay_of_what_kernels_did_not_do(call, mode):
    with mode():
        x, y = torch.arange(6.0), torch.ones(3)
        assert record(lambda: mix(x, y), (x, y))[1] is not None
        result, replay = record(lambda: call(x, y), (x, y))
        assert replay is None
        assert torch.equal(result, call(x, y))


def test_there_is_no_replay_where_two_inputs_cannot_be_told_apart():
    x = torch.arange(6.0)
    assert record(lambda: mix(x, x[:3]), (x, x[:3]))[1] is None


def test_every_kernel_is_launched_where_a_recording_sees_it():
    direct = [
        path.name
        for path in Path(fp8kit.__file__).with_name("backends").rglob("*.py")
        if path.parent.name != "reference"
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Subscript)
    ]
    assert direct == ["recording.py"]


@pytest.fixture(params=[pytest.param("hopper", marks=pytest.mark.hopper), "portable", "decoded"])
def replays(request):
    decoded = request.param == "decoded"
    with fp8kit.use_backend("portable" if decoded else request.param, fp8_units=not decoded):
        yield repeats._replays


def normal(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("m", [2, 1500])
def test_a_repeated_layer_gives_the_bits_of_a_first_call(replays, recipe, m):
    first, second = (
        fp8kit.nn.Linear.from_weight(normal(2048, 2048), normal(2048), recipe=recipe)
        for _ in range(2)
    )
    x = normal(1, m, 2048)
    with torch.inference_mode():
        expected = second(x)
        replays.clear()
        first(100 * normal(1, m, 2048))
        assert [each is not None for each in replays.values()] == [True]
        assert torch.equal(second(x), expected)
    assert len(replays) == 1


@pytest.mark.gpu
def test_a_call_that_differs_in_anything_but_addresses_is_not_a_repeat(replays):
    b, bias = random_operand((256, 256), device="cuda"), normal(256)
    wide = random_operand((4, 512), device="cuda")
    codes = wide.data.flatten()
    layouts = [codes[:1024].view(4, 256), codes[1:1025].view(4, 256), wide.data[:, :256]]
    for _ in range(2):
        for a in (fp8kit.QTensor(data, wide.scale, "row") for data in layouts):
            assert_product(fp8kit.gemm(a, b), a, b)
        assert_product(fp8kit.gemm(a, b, bias=bias), a, b, bias)
        assert fp8kit.gemm(a, b, out_dtype=torch.float32).dtype == torch.float32
        with pytest.raises(ValueError, match="bias must have shape"):
            fp8kit.gemm(a, b, bias=bias[1:])
    assert len(replays) == 5


@pytest.mark.gpu
def test_a_repeat_still_follows_autocast_gradients_and_transforms(replays):
    x, weight = normal(4, 256), random_operand((256, 256), device="cuda")
    expected = fp8kit.linear(x, weight)
    with torch.autocast("cuda", torch.float16):
        assert fp8kit.linear(x, weight).dtype == torch.float16
    with pytest.raises(TypeError, match=r"torch\.func"):
        torch.func.jvp(lambda x: fp8kit.linear(x, weight), (x,), (x,))
    result = fp8kit.linear(x.requires_grad_(), weight)
    assert result.requires_grad
    assert torch.equal(result, expected)

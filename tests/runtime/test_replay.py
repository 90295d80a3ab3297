"""Calls that replay what an earlier one launched."""

import ast
import gc
import json
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import fp8kit
from fp8kit.runtime import operators, replay
from fp8kit.runtime.cards import on_device
from tests.conftest import (
    HAS_GPU,
    KERNEL_DEVICE,
    ON_DECODED,
    ON_HOPPER,
    ON_PORTABLE,
    SLOW_ON_INTERPRETER,
)
from tests.support import RECIPES, assert_product, assert_same, random_operand, run_python
from tests.support.replay_cases import replay_cases, tensors_of, without_replays

CASES = list(replay_cases(1, 16, 32, "cpu"))
# A GPU has time for each kernel, split or not. Neighbours mostly share a recording.
ROWS, N, K = ((5, 9, 1, 48, 200, 231, 1500, 1499), 256, 2048) if HAS_GPU else ((18, 21), 32, 64)


@pytest.fixture(params=[ON_PORTABLE, ON_DECODED, ON_HOPPER])
def replays(request):
    backend, fp8_units, _ = request.param
    with fp8kit.use_backend(backend, fp8_units=fp8_units):
        yield operators._replays


def normal(*shape):
    return torch.randn(shape, device=KERNEL_DEVICE, dtype=torch.bfloat16)


def assert_same_bits(found, expected):
    for actual, wanted in zip(tensors_of(found), tensors_of(expected), strict=True):
        assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
        assert actual.stride() == wanted.stride()
        assert actual._is_view() <= wanted._is_view()
        bits = (
            each.detach().reshape(-1).contiguous().view(torch.uint8) for each in (actual, wanted)
        )
        assert torch.equal(*bits)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=SLOW_ON_INTERPRETER * name.startswith(("experts t", "experts in")))
        for name in CASES
    ],
)
def test_a_replay_gives_the_bits_of_a_direct_call(replays, name):
    """At other addresses, with other values, and at other row counts than it was recorded at."""
    held = []
    for rows in ROWS:
        with without_replays():
            call = replay_cases(rows, N, K, KERNEL_DEVICE)[name]
            expected = call()
        held.append(call)
        assert_same_bits(call(), expected)
        assert any(replays.values())
    assert_same_bits(call(), expected)


def test_the_cases_reach_every_operator():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for call in replay_cases(3, 16, 32, "cpu").values():
            with FlopCounterMode(display=False):
                call()
    reached = {event.name for event in profile.events() if event.name.startswith("fp8kit::")}
    assert len(reached) == sum(
        path.read_text().count("\n@operator\n")
        for path in Path(fp8kit.__file__).parent.rglob("*.py")
    )


@pytest.fixture(
    scope="module",
    params=[pytest.param(each, marks=pytest.mark.slow) for each in ("sm90", "gfx942")],
)
def launch_log(request):
    return json.loads(run_python("-m", "tests.support.launch_log", request.param))


def test_replays_launch_the_variants_grids_and_numbers_of_direct_calls(launch_log):
    assert {name: each["differ"] for name, each in launch_log["cases"].items()} == {
        name: [] for name in CASES
    }


def test_a_repeated_step_makes_few_python_calls(launch_log):
    found = {name: each["python_calls"] for name, each in launch_log["cases"].items()}
    bounds = {"trained": 55, "frozen, both": 35, "frozen, from": 35, "scaled": 60, "": 18}
    bounds = {"quantize, into": 40, "paged_mqa_logits, into": 45, "frozen, row": 8} | bounds
    bounds = {"experts trained": 35, "experts in steps": 260} | bounds
    for name, count in found.items():
        assert count <= next(most for start, most in bounds.items() if name.startswith(start)), name


@pytest.mark.parametrize("recipe", RECIPES[:3])
def test_one_token_reaches_its_experts_unsorted(launch_log, recipe):
    kernels = launch_log["cases"][f"experts, {recipe}"]["for one row"]
    assert kernels == ["_activating_gemv", "_combining_gemv"]


@pytest.mark.parametrize("recipe", RECIPES)
def test_hopper_takes_one_launch_for_one_row(launch_log, recipe, request):
    kernels = launch_log["cases"][f"frozen, {recipe}"]["for one row"]
    assert (kernels == ["_gemv"]) == ("sm90" in request.node.name)


def test_new_row_counts_share_recordings_in_bounded_memory(launch_log):
    anew = {name for name, each in launch_log["cases"].items() if each["recordings"]}
    assert anew <= {"scaled_grouped_mm", "max_pool"}  # there the last count is a width
    assert launch_log["sweep"]["recordings"] <= 16
    assert launch_log["sweep"]["kept"] == 2048


def test_a_number_that_keeps_changing_is_not_recorded_each_time(launch_log):
    assert launch_log["sweep"]["for a changing number"] <= 64


def test_a_call_that_cannot_be_recorded_is_not_tried_again(replays):
    x, weight = normal(2, 5, 64), random_operand((16, 64), device=KERNEL_DEVICE)
    counts = []
    for _ in range(3):
        fp8kit.linear(x, weight, recipe=fp8kit.Recipe("row", (32, 32)))
        counts.append(operators._recorded.total())
    assert counts[0] == counts[-1] > 0


def test_a_frozen_layers_result_may_be_changed_in_place(device):
    weight, x = random_operand((16, 32), device=device), torch.randn(2, 3, 32, device=device)
    for _ in range(2):
        with torch.no_grad():
            result = fp8kit.linear(x, weight)
        result += torch.ones((), device=device, requires_grad=True)
        assert result.requires_grad


@pytest.mark.parametrize("shape", [(32,), (2, 32)])
def test_autograd_sees_a_write_to_an_argument_that_a_replay_kept(replays, shape):
    x, weight = normal(*shape), normal(16, 32).requires_grad_()
    result = fp8kit.linear(x, weight)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_a_call_on_another_gpu_leaves_the_current_one_alone(monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_device", pytest.fail)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(on_device, torch.device("cuda", 1)).result().idx == 1


def test_the_first_call_of_a_family_is_direct(replays, monkeypatch):
    monkeypatch.setattr(operators, "_DIRECT_MISSES", 1)
    x = normal(4, 32)
    first = fp8kit.quantize(x)
    assert not any(replays.values())
    assert_same_bits(fp8kit.quantize(x), first)
    assert any(replays.values())


def test_a_replay_keeps_no_tensor_alive(replays):
    x, weight = normal(4, 32), random_operand((16, 32), device=KERNEL_DEVICE)
    result = fp8kit.linear(x, weight)
    held = [weakref.ref(each.untyped_storage()) for each in (x, weight.data, result)]
    gc.disable()
    try:
        del x, weight, result
        assert [each() for each in held] == [None] * 3
    finally:
        gc.enable()


def test_large_scratch_is_freed_before_later_results_are_allocated(replays, monkeypatch):
    card, live, peaks = operators.card_of(normal(1).device), weakref.WeakSet(), []
    allocate = card.allocate

    def watched(*layout):
        live.add((tensor := allocate(*layout)).untyped_storage())
        peaks.append((layout[0], [each.nbytes() for each in live]))
        return tensor

    monkeypatch.setattr(card, "allocate", watched)
    monkeypatch.setattr(replay, "_MOST_POOLED_BYTES", 0)
    x, weight = normal(48, 32).requires_grad_(), normal(80, 32).requires_grad_()
    fp8kit.linear(x, weight).backward(normal(48, 80))
    (sizes,) = [sizes for shape, sizes in peaks[-2:] if shape == (80, 32)]
    assert 80 * 32 * 2 in sizes
    assert 80 * 32 not in sizes  # the weight's transposed codes
    assert sizes.count(80 * 48) == 1  # the gradient by column; not by row


def test_one_tensor_may_be_two_arguments_in_one_call_and_not_in_the_next(replays):
    a, b = (random_operand((16, 32), device=KERNEL_DEVICE) for _ in range(2))
    for other in (a, b, a):
        assert_product(fp8kit.gemm(a, other), a, other)
    assert len(replays) == 1


def test_a_call_that_differs_in_anything_but_addresses_has_a_replay_of_its_own(replays):
    b, bias = random_operand((256, 256), device=KERNEL_DEVICE), normal(256)
    wide = random_operand((4, 512), device=KERNEL_DEVICE)
    codes = wide.data.flatten()
    layouts = [codes[:1024].view(4, 256), codes[1:1025].view(4, 256), wide.data[:, :256]]
    for _ in range(2):
        for a in (fp8kit.QTensor(data, wide.scale, "row") for data in layouts):
            assert_product(fp8kit.gemm(a, b), a, b)
        assert_product(fp8kit.gemm(a, b, bias=bias), a, b, bias)
        assert fp8kit.gemm(a, b, out_dtype=torch.float32).dtype == torch.float32
        with pytest.raises(ValueError, match=r"bias must have shape \(256,\).*got \(255,\)"):
            fp8kit.gemm(a, b, bias=bias[:-1])
    assert sum(map(bool, replays.values())) == 5


def test_a_replay_still_follows_autocast_gradients_and_transforms(replays):
    x, weight = normal(4, 256), random_operand((256, 256), device=KERNEL_DEVICE)
    expected = fp8kit.linear(x, weight)
    with torch.autocast(KERNEL_DEVICE, torch.float16):
        assert fp8kit.linear(x, weight).dtype == torch.float16
    with pytest.raises(TypeError, match=r"torch\.func"):
        torch.func.jvp(lambda x: fp8kit.linear(x, weight), (x,), (x,))
    result = fp8kit.linear(x.requires_grad_(), weight)
    assert result.requires_grad
    assert torch.equal(result, expected)
    with torch.no_grad():
        assert not fp8kit.linear(x, weight).requires_grad


def test_a_tracer_of_real_tensors_sees_the_kernels(replays):
    x, weight = normal(4, 32), random_operand((16, 32), device=KERNEL_DEVICE)
    fp8kit.linear(x, weight)
    graph = make_fx(lambda x: fp8kit.linear(x, weight))(x)
    assert_same(graph(2 * x), fp8kit.linear(2 * x, weight))


def test_every_kernel_is_launched_where_a_recording_sees_it():
    direct = [
        path.name
        for path in Path(fp8kit.__file__).with_name("backends").rglob("*.py")
        if path.parent.name != "reference"
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Subscript)
    ]
    assert direct == []

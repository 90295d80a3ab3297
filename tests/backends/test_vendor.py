"""The vendor backend: on a real library, and on stand-ins for one that misbehave."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode

import fp8kit
import fp8kit.cli.check
from fp8kit import QTensor, devices, explain
from fp8kit.backends import vendor
from fp8kit.backends.epilogues import NO_EPILOGUE
from fp8kit.bench.tune import dense as tune
from fp8kit.check.cases.case import Case
from fp8kit.ops.gemm.epilogue import gemm_with_epilogue
from fp8kit.ops.gemm.joined import joined_gemm
from tests.support import (
    BLOCKWISE,
    E5M2,
    NAN,
    ROW,
    assert_product,
    inside_nans,
    name_of,
    random_operand,
)
from tests.support.layer_cases import assert_decibels, normal_case, quantized_results, step

TENSOR = ("tensor", "tensor")


def sound_library(
    a, b, a_scale, b_scale, bias, scale_result, out_dtype, use_fast_accum=False, *, out
):
    """With the layouts that `torch._scaled_mm` needs on a GPU."""
    assert (scale_result, use_fast_accum) == (None, False)
    assert (a.stride(1), b.stride(0), out.dtype) == (1, 1, out_dtype)
    assert (a_scale.shape, b_scale.shape) in [((1, 1), (1, 1)), ((len(a), 1), (1, b.shape[1]))]
    assert all(each is None or each.is_contiguous() for each in (a_scale, b_scale, bias, out))
    return out.copy_(a.double() @ b.double() * a_scale * b_scale + (0 if bias is None else bias))


def operands(blocks=ROW, device="cpu", m=48, n=48, k=144):
    dtype = fp8kit.fp8_dtype(device)
    return [
        random_operand((rows, k), block, dtype, device)
        for rows, block in zip((m, n), blocks, strict=True)
    ]


def with_gaps(operand):
    return QTensor(inside_nans(operand.data, 0, 16), operand.scale, operand.block)


@pytest.fixture
def fresh_trial(monkeypatch):
    monkeypatch.setattr(vendor, "_trials", {})


@pytest.fixture
def library(monkeypatch, fresh_trial):
    """The CPU stands for an MI350. The result installs a version and a `_scaled_mm`."""
    monkeypatch.setattr(devices, "_cpu_row", devices.ARCHITECTURES["gfx950"])
    monkeypatch.setattr(torch.version, "hip", "7.0")

    def install(scaled_mm=sound_library, version=10000):
        monkeypatch.setattr(torch._C, "_cuda_getHipblasltVersion", lambda: version, raising=False)
        monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)

    install()
    return install


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def forced(request):
    if request.param == "cpu":
        request.getfixturevalue("library")
    elif not devices.architecture_of("cuda").fp8_units:
        pytest.skip("needs a GPU with FP8 units")
    with fp8kit.use_backend("vendor"):
        yield request.param


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise"])
@pytest.mark.parametrize("rows", [5, 300])
def test_all_three_products_of_training_run_on_the_library(forced, recipe, rows):
    case = normal_case(rows, 48, 144, forced, torch.bfloat16)
    actual, expected = (
        step(case, recipe=recipe),
        quantized_results(case, recipe, fp8kit.fp8_dtype(forced)),
    )
    assert_decibels(actual, expected, least=48)  # bfloat16's own rounding leaves 55


def first_scale_for_every_row(a, b, a_scale, b_scale, *rest, **options):
    return sound_library(a, b, a_scale[:1, :1].clone(), b_scale[:1, :1].clone(), *rest, **options)


def scales_along_the_wrong_axis(a, b, a_scale, b_scale, *rest, **options):
    return sound_library(a, b, b_scale.reshape(-1, 1), a_scale.reshape(1, -1), *rest, **options)


def short_accumulator(a, b, a_scale, b_scale, *rest, **options):
    loss = 0.99 if a.shape[1] > 1024 else 1.0
    return sound_library(a, b, a_scale * loss, b_scale, *rest, **options)


def refusing(*_, **__):
    raise RuntimeError("no solution found")


def writing_nothing(*_, out, **__):
    return out


@pytest.mark.parametrize("blocks", [ROW, TENSOR, ("tensor", "row"), ("row", "tensor")], ids=name_of)
@pytest.mark.parametrize("m", [1, 48, 301])
@pytest.mark.parametrize("has_bias", [False, True])
def test_products_are_right(forced, blocks, m, has_bias):
    a, b = operands(blocks, forced, m)
    bias = torch.randn(48, device=forced, dtype=torch.bfloat16) if has_bias else None
    assert explain(a, b, bias=bias).backend == "vendor"
    assert_product(fp8kit.gemm(a, b, bias=bias), a, b, bias)


@pytest.mark.parametrize("out_dtype", [torch.float16, torch.float32], ids=name_of)
def test_other_output_types(forced, out_dtype):
    a, b = operands(TENSOR, forced)
    assert_product(fp8kit.gemm(a, b, out_dtype=out_dtype, fast_accum=True), a, b)


def test_scales_bias_and_out_may_be_strided(forced):
    a, b = (
        QTensor(side.data, torch.cat([side.scale * NAN, side.scale], 1)[:, 1:], "row")
        for side in operands(ROW, forced)
    )
    bias = torch.randn(48, 3, device=forced, dtype=torch.bfloat16)[:, 1]
    canvas = torch.full((50, 50), NAN, device=forced, dtype=torch.bfloat16)
    out = fp8kit.gemm(a, b, bias=bias, out=canvas[1:-1, 1:-1].T)
    assert_product(out, a, b, bias)
    assert canvas.isfinite().sum() == out.numel()


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda on: fp8kit.gemm(*operands(ROW, on, n=50)), "multiples of 16"),
        (lambda on: fp8kit.gemm(*operands(ROW, on, k=100)), "multiples of 16"),
        (lambda on: fp8kit.gemm(*map(with_gaps, operands(ROW, on))), "contiguous operands"),
        (lambda on: fp8kit.gemm(*operands(BLOCKWISE, on)), "row and tensor scales only"),
        (lambda on: fp8kit.gemm(*(x.preshuffle() for x in operands(ROW, on))), "preshuffled"),
        (lambda on: fp8kit.gemm(*(x.to_format(E5M2) for x in operands(ROW, on))), "(e5m2|E4M3)"),
        (lambda on: fp8kit.gemm(*operands(ROW, on), bias=torch.ones(48, device=on)), "bias"),
    ],
)
def test_forced_on_what_it_cannot_serve_it_says_why(forced, call, reason):
    with pytest.raises(ValueError, match=f"'vendor' cannot serve this product: .*{reason}"):
        call(forced)


def test_forced_without_fp8_units_it_raises():
    with fp8kit.use_backend("vendor"), pytest.raises(ValueError, match="FP8 units; got cpu"):
        fp8kit.gemm(*operands())


def test_an_unmeasured_card_prefers_a_library_that_passed(library):
    a, b = operands()
    assert explain(a, b).backend == "vendor"
    assert "hipBLASLt 1.0" in explain(a, b).reason
    assert explain(a, b.preshuffle()).backend == "portable"
    assert "cannot pass it preshuffled" in explain(a, b.preshuffle()).reason
    assert explain(a, b, target="gfx950").backend == "portable"


def test_the_library_has_fp8_units_that_triton_cannot_use(library, monkeypatch):
    card = replace(devices.ARCHITECTURES["sm121"], fp8_since_triton=(99, 0))
    monkeypatch.setattr(devices, "_cpu_row", card)
    a, b = operands()
    assert explain(a, b).backend == "vendor"
    own = explain(a, b.preshuffle())
    assert not own.fp8_units
    assert "Triton before 99.0" in own.reason
    assert "cannot pass it preshuffled" in own.reason


@pytest.mark.parametrize(
    ("setup", "reason", "tensor_scales_work"),
    [
        ({"version": 1201}, "hipBLASLt 0.12 is not trusted: row scales need version 1.0", True),
        ({"version": 0}, "of unknown version is not trusted", True),
        ({"scaled_mm": first_scale_for_every_row}, "failed the check with unequal scales", True),
        ({"scaled_mm": scales_along_the_wrong_axis}, "failed the check with unequal scales", True),
        ({"scaled_mm": short_accumulator}, "failed the check with a long sum", False),
        ({"scaled_mm": writing_nothing}, "relative error nan", False),
        ({"scaled_mm": refusing}, "refuses: no solution found", False),
    ],
)
def test_a_bad_library_gets_no_row_scales(library, setup, reason, tensor_scales_work):
    library(**setup)
    a, b = operands()
    assert explain(a, b).backend == "portable"
    assert reason in explain(a, b).reason
    assert (explain(*operands(TENSOR)).backend == "vendor") == tensor_scales_work
    with fp8kit.use_backend("vendor"), pytest.raises(ValueError, match=reason):
        fp8kit.gemm(a, b)


def test_the_check_runs_once_and_leaves_the_random_state_alone(library):
    calls = []
    library(lambda *args, **options: calls.append(1) or sound_library(*args, **options))
    a, b = operands()
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        fp8kit.gemm(a, b)
    assert torch.equal(torch.get_rng_state(), state)
    assert len(calls) > 1
    calls.clear()
    fp8kit.gemm(*operands(TENSOR))
    assert len(calls) == 1


def test_check_says_which_kinds_the_library_failed(library, run, monkeypatch):
    library(scales_along_the_wrong_axis)
    case = Case("gemm", "passes", lambda _: 0.0)
    monkeypatch.setattr(fp8kit.cli.check, "cases_for", lambda _: [case])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "MI350X")
    code, out, _ = run("check", "--device", "cpu")
    assert code == 0
    assert "MI350X (gfx950)" in out
    assert "hipBLASLt 1.0 passed for 5 of 10 kinds of call" in out
    assert "Not used for row scales, bfloat16 output and no bias: it failed the check" in out


def test_a_lack_of_memory_is_no_verdict_on_the_library(library):
    def out_of_memory(*_, **__):
        raise RuntimeError("HIPBLAS_STATUS_ALLOC_FAILED")

    library(out_of_memory)
    with pytest.raises(RuntimeError, match="ALLOC_FAILED"):
        fp8kit.gemm(*operands())
    library()
    assert explain(*operands()).backend == "vendor"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.hopper)])
def picky(request, monkeypatch):
    """A device that prefers its library, which raises `error` for 5 rows and counts those calls."""
    request.getfixturevalue("library" if request.param == "cpu" else "unmeasured_gpu")
    state = SimpleNamespace(device=request.param, calls=0)
    state.error, sound = RuntimeError("CUDA error: CUBLAS_STATUS_NOT_SUPPORTED"), torch._scaled_mm

    def scaled_mm(a, *others, **options):
        if len(a) != 5:
            return sound(a, *others, **options)
        state.calls += 1
        raise state.error

    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    return state


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_shape_that_the_library_refuses_runs_on_our_kernels(picky, compiled):
    a, b = operands(ROW, picky.device, m=5)
    gemm = torch.compile(fp8kit.gemm, fullgraph=True, backend="aot_eager")
    for _ in range(3):
        assert_product((gemm if compiled else fp8kit.gemm)(a, b), a, b)
    assert picky.calls == 1
    assert explain(a, b).backend in ("portable", "hopper")
    assert "refuses this shape: CUDA error: CUBLAS_STATUS_NOT_SUPPORTED" in explain(a, b).reason
    assert explain(*operands(ROW, picky.device)).backend == "vendor"


def test_joined_products_and_epilogues_outlive_a_refusal(picky):
    a, b = operands(ROW, picky.device, m=5)
    joined = joined_gemm(a, [b, b], torch.half)
    assert_product(joined[:, 48:], a, b)
    assert_product(gemm_with_epilogue(a, b, None, NO_EPILOGUE, torch.bfloat16, True).values, a, b)


def test_forced_on_a_shape_that_the_library_refuses_it_says_why(picky):
    for _ in range(2):
        with fp8kit.use_backend("vendor"), pytest.raises(ValueError, match="refuses this shape"):
            fp8kit.gemm(*operands(ROW, picky.device, m=5))


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("no memory"),
        RuntimeError("HIPBLAS_STATUS_ALLOC_FAILED"),
        torch.AcceleratorError("an illegal memory access was encountered"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_a_fault_of_the_device_is_no_refusal(picky, error):
    a, b = operands(ROW, picky.device, m=5)
    picky.error = error
    with pytest.raises(type(error), match=str(error)):
        fp8kit.gemm(a, b)
    assert explain(a, b).backend == "vendor"


def test_tune_leaves_out_a_library_that_refuses_the_shape(picky, monkeypatch):
    def race(plans, copies, device):
        results = [tune._multiply(plan, *copies[0]) for plan in plans if plan.backend == "vendor"]
        return dict.fromkeys(plans, 1.0 + len(results))

    monkeypatch.setattr(tune, "_race_plans", race)
    monkeypatch.setattr(tune, "input_copies", lambda *_: 1)
    layer = tune.Layer(fp8kit.Recipe(), fp8kit.fp8_dtype(picky.device), torch.bfloat16, False)
    (contest,) = tune.tune_gemm((5, 48, 144), layer, torch.device(picky.device))
    assert contest.default.backend != "vendor"
    assert "vendor" not in {plan.backend for plan in contest.microseconds}


@pytest.mark.parametrize("picky", [pytest.param("cuda", marks=pytest.mark.hopper)], indirect=True)
def test_a_refusal_while_a_graph_is_captured(picky):
    fp8kit.gemm(*operands(ROW, "cuda"))
    (a, b), graph = operands(ROW, "cuda", m=5, n=176, k=208), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = fp8kit.gemm(a, b)
    graph.replay()
    assert_product(result, a, b)
    assert picky.calls == 1


def test_a_replayed_result_of_three_dimensions_is_no_view(forced):
    a, b = operands(ROW, forced)
    stacked = QTensor(a.data.view(2, 24, -1), a.scale.view(2, 24, 1), "row")
    for _ in range(2):
        result = fp8kit.gemm(stacked, b)
        assert not result._is_view()
        assert_product(result.flatten(0, 1), a, b)


def test_the_check_runs_for_real_under_fake_tensors(library):
    with FakeTensorMode():
        assert vendor.vendor_trial(torch.device("cpu")).faults == {}


@pytest.fixture
def unmeasured_gpu(monkeypatch, fresh_trial):
    card = replace(devices.architecture_of("cuda"), measured=False)
    monkeypatch.setattr(devices, "_probe_once", lambda _: card)


@pytest.mark.hopper
def test_a_graph_captured_before_the_check_runs_on_our_kernels(unmeasured_gpu):
    a, b = operands(ROW, "cuda")
    with fp8kit.use_backend("hopper"):
        fp8kit.gemm(a, b)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        assert explain(a, b).backend == "hopper"
        result = fp8kit.gemm(a, b)
    graph.replay()
    assert_product(result, a, b)
    assert explain(a, b).backend == "vendor"


@pytest.mark.hopper
def test_a_layer_runs_on_the_library_compiled_and_in_a_graph(unmeasured_gpu):
    layer = torch.nn.Linear(256, 64, device="cuda", dtype=torch.bfloat16)
    layer, x = fp8kit.nn.Linear.from_float(layer), torch.randn(33, 256, device="cuda").bfloat16()
    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    with torch.no_grad():
        for _ in range(3):
            assert_product(compiled(x), fp8kit.quantize(x), layer.qweight, layer.bias)
    assert explain(fp8kit.quantize(x), layer.qweight, bias=layer.bias).backend == "vendor"


@pytest.mark.hopper
def test_a_measured_card_never_runs_the_check(fresh_trial):
    fp8kit.gemm(*operands(ROW, "cuda"))
    assert vendor._trials == {}

"""How trained layers get on with autograd, autocast and the compiler, and what they keep."""

import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fp8kit
from fp8kit.compat.torch import scaled_grouped_mm
from tests.support import E4M3, E4M3FNUZ, FORMATS, assert_same, name_of
from tests.support.layer_cases import (
    TRAINING_RECIPES,
    Case,
    assert_decibels,
    assert_same_results,
    layer,
    leaves_of,
    normal_case,
    quantized,
    step,
    wide_results,
)

BF16 = torch.bfloat16
NAMES = ("x", "weight", "bias")
each_recipe = pytest.mark.parametrize("recipe", TRAINING_RECIPES)
# Few rows are kept for the backward pass as they are, and many as codes.
FEW, MANY = [1, 0, 3], [300, 0, 211]
each_layer = pytest.mark.parametrize(
    "sizes", [sum(FEW), sum(MANY), FEW, MANY], ids=["dense-few", "dense-many", "few", "many"]
)
dense_and_grouped = pytest.mark.parametrize("sizes", [sum(MANY), MANY], ids=["dense", "grouped"])


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch._dynamo.reset()


@each_recipe
@each_layer
def test_each_gradient_is_the_same_whichever_others_are_wanted(fast_device, recipe, sizes):
    case = normal_case(sizes, 24, 40, fast_device)
    whole = step(case, recipe=recipe)
    for trained in [*itertools.combinations(NAMES, 1), *itertools.combinations(NAMES, 2)]:
        expected = whole._replace(**{name: None for name in NAMES if name not in trained})
        assert_same_results(step(case, trained, recipe=recipe), expected)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            output = layer(*leaves_of(case), case.offsets, recipe=recipe)
        assert not output.requires_grad
        assert_same(output, whole.output)


@dense_and_grouped
def test_each_gradient_has_its_own_tensors_type(default_device, sizes):
    x, weight, bias, offsets, grad = normal_case(sizes, 72, 64, default_device)
    case = Case(x.half(), weight, bias.bfloat16(), offsets, grad)
    results = step(case, out_dtype=torch.float32)
    assert [each.dtype for each in results] == [torch.float32, torch.float16, torch.float32, BF16]
    assert_decibels(results, wide_results(case))
    assert (results.weight != results.weight.half().float()).any()  # not by way of a narrower one


@each_recipe
@dense_and_grouped
def test_autocast_sets_the_output_type_and_nothing_else(default_device, recipe, sizes):
    case = normal_case(sizes, 24, 40, default_device)
    case = case._replace(grad=case.grad.bfloat16())
    with torch.autocast(default_device, BF16):
        results = step(case, recipe=recipe)
    assert_same_results(results, step(case, recipe=recipe, out_dtype=BF16))


@each_layer
def test_the_result_can_change_in_place_and_the_graph_run_twice(default_device, sizes):
    case = normal_case(sizes, 24, 40, default_device)
    leaves, expected = leaves_of(case), step(case._replace(grad=2 * case.grad))
    output = layer(*leaves, case.offsets).mul_(2)
    for retain in (True, False):
        gradients = torch.autograd.grad(output, leaves, case.grad, retain_graph=retain)
        assert_same_results([output.detach() / 2, *gradients], expected)
    with pytest.raises(RuntimeError, match="second time"):
        output.backward(case.grad)


@each_recipe
@each_layer
def test_no_argument_is_changed(fast_device, recipe, sizes):
    case = normal_case(sizes, 24, 40, fast_device, unused=2)
    before = pytree.tree_map_only(torch.Tensor, torch.clone, case)
    step(case, recipe=recipe)
    torch.testing.assert_close(case, before, rtol=0, atol=0)


@pytest.mark.parametrize("changed", ["x", "weight", "offsets"])
def test_changing_a_kept_tensor_before_the_backward_pass_raises(changed):
    case = normal_case(FEW, 24, 40)
    output = layer(*leaves_of(case), case.offsets)
    getattr(case, changed).add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.backward(case.grad)


@dense_and_grouped
def test_a_second_derivative_is_refused_not_zero(sizes):
    case = normal_case(sizes, 24, 40)
    x, weight, bias = leaves_of(case)
    loss = layer(x, weight, bias, case.offsets).square().sum()
    (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        (loss + gradient.sum()).backward()


@each_layer
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_gives_the_same_bits(default_device, sizes, reentrant):
    case = normal_case(sizes, 24, 40, default_device)
    recomputed = functools.partial(checkpoint, layer, use_reentrant=reentrant)
    assert_same_results(step(case, call=recomputed), step(case))


@dense_and_grouped
def test_the_backward_pass_runs_on_the_forward_passes_backend(monkeypatch, sizes):
    """Even on another thread, as on a GPU, and once `use_backend` has ended."""
    case = normal_case(sizes, 24, 40)
    with fp8kit.use_backend("reference"):
        output = layer(*leaves_of(case), case.offsets)
    monkeypatch.setenv("FP8KIT_BACKEND", "hopper")
    with pytest.raises(ValueError, match="hopper"):
        step(case)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(output.backward, case.grad).result()


def kept_tensors(call, case, trained):
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
        call(*leaves_of(case, trained), case.offsets)
    return kept


def storage_bytes(tensors, without=()):
    sizes = {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}
    left_out = {each.untyped_storage().data_ptr() for each in without}
    return sum(size for address, size in sizes.items() if address not in left_out)


def bfloat16_layer(x, weight, bias, offsets):
    if offsets is None:
        return torch.nn.functional.linear(x, weight)
    return torch._grouped_mm(x, weight.mT, offsets)


@each_recipe
@pytest.mark.parametrize(
    "sizes",
    [1, 17, 40, 1000, FEW, [64, 64], [129, 0], [129] * 3, [1] * 16, [1000, 24]],
    ids=name_of,
)
@pytest.mark.parametrize("shape", [(8, 8), (256, 8), (8, 136)], ids=name_of)
def test_no_more_is_kept_than_in_bfloat16(recipe, sizes, shape):
    case = normal_case(sizes, *shape, dtype=BF16)
    for trained in [("x",), ("weight",), ("x", "weight")]:
        ours = kept_tensors(functools.partial(layer, recipe=recipe), case, trained)
        theirs = kept_tensors(bfloat16_layer, case, trained)
        for without in ([], [case.weight]):
            assert storage_bytes(ours, without) <= storage_bytes(theirs, without)


@each_recipe
@pytest.mark.parametrize("sizes", [4096, [4000, 96]], ids=["dense", "grouped"])
def test_many_rows_are_kept_in_about_half_the_bytes(recipe, sizes):
    case = normal_case(sizes, 8, 32, dtype=BF16)
    kept = kept_tensors(functools.partial(layer, recipe=recipe), case, NAMES)
    assert case.x.nbytes / 2 <= storage_bytes(kept, [case.weight]) < 0.6 * case.x.nbytes


@each_layer
def test_few_rows_are_kept_as_they_are_and_many_as_codes(sizes):
    """Other tests here count on these sizes to take both ways."""
    case = normal_case(sizes, 24, 40)
    kept = kept_tensors(functools.partial(layer, dtype=E4M3), case, NAMES)
    assert any(each.dtype == E4M3 for each in kept) == (len(case.x) == sum(MANY))


@pytest.mark.parametrize(
    ("recipe", "sizes"),
    [("rowwise", FEW), ("tensorwise", sum(MANY)), ("blockwise", MANY)],
    ids=name_of,
)
def test_meta_and_fake_tensors_give_shapes(recipe, sizes):
    case, mode = normal_case(sizes, 24, 136), FakeTensorMode()
    shapes = [case.grad.shape, case.x.shape, case.weight.shape, case.bias.shape]
    on_meta = pytree.tree_map_only(torch.Tensor, lambda each: each.to("meta"), case)
    assert [each.shape for each in step(on_meta, recipe=recipe)] == shapes
    fake = pytree.tree_map_only(torch.Tensor, mode.from_tensor, case)
    with mode:
        assert [each.shape for each in step(fake, recipe=recipe)] == shapes


def test_a_compiled_step_gives_the_same_bits():
    case, options = normal_case(sum(MANY), 24, 136), {"recipe": "blockwise"}
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_same_results(step(case, call=compiled, **options), step(case, **options))


@pytest.mark.parametrize(
    ("recipe", "batches"),
    [
        ("rowwise", [MANY, [0, 700, 5], [1, 1, 1000]]),
        ("tensorwise", [300, 1001]),
    ],
    ids=["grouped", "dense"],
)
def test_one_trace_serves_other_batches(recipe, batches):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
    for sizes in batches:
        case = normal_case(sizes, 24, 136)
        assert_same_results(step(case, call=compiled, recipe=recipe), step(case, recipe=recipe))
    assert counter.frame_count == 1


def test_a_preshuffled_input_to_a_trained_weight_compiles():
    x, weight = quantized(torch.randn(19, 40), "row").preshuffle(), torch.randn(24, 40)
    compiled = torch.compile(fp8kit.linear, fullgraph=True, dynamic=True, backend="aot_eager")
    found, expected = (
        torch.autograd.grad(call(x, weight.requires_grad_()).sum(), weight)
        for call in (compiled, fp8kit.linear)
    )
    assert torch.equal(*found, *expected)


def test_frozen_preshuffled_experts_compile():
    case = normal_case(FEW, 19, 40)
    case = case._replace(weight=quantized(case.weight, "row").preshuffle())
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_results(step(case, call=compiled), step(case))


@pytest.mark.parametrize("sizes", [FEW, MANY], ids=["few", "many"])
def test_a_compiled_layer_keeps_no_copy_of_the_weight(default_device, sizes):
    """The compiler chooses anew what to keep."""
    x, weight, _, offsets, _ = normal_case(sizes, 512, 128, default_device, BF16)
    weight, kept = torch.nn.Parameter(weight), []
    with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
        torch.compile(fp8kit.grouped_linear, fullgraph=True)(x.requires_grad_(), weight, offsets)
    assert storage_bytes(kept, [weight]) < x.nbytes + weight.numel() / 16


def test_functional_transforms_are_refused_clearly():
    x, weight = torch.randn(4, 8), torch.randn(6, 8)
    with pytest.raises(TypeError, match=r"torch\.func"):
        torch.func.grad(lambda weight: fp8kit.linear(x, weight).sum())(weight)


def test_a_wide_weight_gradient_has_the_range_of_the_weight():
    weight = torch.ones(16, 16, requires_grad=True)
    fp8kit.linear(torch.ones(70000, 16).half(), weight, recipe="weight_only").sum().backward()
    assert weight.grad.unique().tolist() == [70000]


@pytest.mark.parametrize("recipe", ["rowwise", "weight_only"])
@pytest.mark.parametrize("rows", [3, 1024])
def test_under_autocast_a_float32_input_is_kept_in_two_bytes_or_fewer(recipe, rows):
    x, weight, *_ = leaves_of(normal_case(rows, 8, 256))
    kept = []
    with torch.autocast("cpu"), torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: 0):
        fp8kit.linear(x, weight, recipe=recipe)
    assert 0 < storage_bytes(kept, [weight]) <= 2 * x.numel()


@pytest.mark.parametrize(
    ("recipe", "sizes"), [("tensorwise", 300), ("blockwise", 300), ("rowwise", [100, 200])]
)
@pytest.mark.slow
def test_a_number_of_tokens_that_depends_on_data_compiles_whole(recipe, sizes):
    case = normal_case(sizes, 32, 64)._replace(grad=torch.randn(32))

    def first_rows(x, weight, bias, offsets, count):
        rows = count.item()
        torch._check(rows >= 0)
        torch._check(rows <= x.shape[0])
        return layer(x[:rows], weight, bias, offsets, recipe=recipe).square().sum(0)

    compiled = torch.compile(first_rows, fullgraph=True, backend="aot_eager")
    for rows in (250, 1, 0):
        count = torch.tensor(rows)
        with torch._dynamo.config.patch(capture_scalar_outputs=True):
            actual = step(case, call=compiled, count=count)
        assert_same_results(actual, step(case, call=first_rows, count=count))


def check_inductor(case, dynamic, **options):
    results = step(case, call=torch.compile(layer, fullgraph=True, dynamic=dynamic), **options)
    expected = step(case, **options)
    torch.testing.assert_close(results.bias, expected.bias)  # Inductor sums in its own order
    assert_same_results(results._replace(bias=None), expected._replace(bias=None))


def test_inductor_gives_the_same_bits():
    check_inductor(normal_case(MANY, 24, 136, unused=2), False)


@pytest.mark.gpu
@each_recipe
@each_layer
@pytest.mark.parametrize(("dynamic", "dtype"), [(False, E4M3), (True, E4M3FNUZ)], ids=name_of)
def test_inductor_gives_the_same_bits_on_a_gpu(recipe, sizes, dynamic, dtype):
    case = normal_case(sizes, 144, 272, "cuda", BF16, unused=2)
    check_inductor(case, dynamic, recipe=recipe, dtype=dtype)


class CallLog(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator.namespace == "fp8kit":
            self.calls.append((operator, arguments))
        return operator(*arguments, **options or {})


def test_the_custom_operators_describe_their_results_truly(default_device):
    case = normal_case(MANY, 24, 136, default_device)
    codes, scale = quantized(case.x, "tensor").data, torch.ones((), device=default_device)
    with CallLog() as log:
        step(case)
        step(normal_case(sum(FEW), 24, 136, default_device), recipe="blockwise")
        scaled_grouped_mm(codes.T, codes, scale, scale, case.offsets)
    names = {operator.name().removeprefix("fp8kit::") for operator, _ in log.calls}
    assert names >= {
        "m_grouped_gemm",
        "k_grouped_gemm",
        "both_ways",
        "transposer",
        "sum_groups",
        "pad_groups",
    }
    for operator, arguments in log.calls:
        # The schema check compares values, which PyTorch cannot do in FP8.
        in_fp8 = any(each.dtype in FORMATS for each in arguments[0])
        checks = ["test_faketensor"] + ["test_schema"] * (not in_fp8)
        torch.library.opcheck(operator, arguments, test_utils=checks)

"""Copies of transposed scales, swizzled scales and shuffled weights are read rightly or refused."""

import copy
import io
import pickle

import pytest
import torch

from fp8kit import QTensor
from fp8kit.compat import aiter
from fp8kit.compat.aiter import shuffle_weight, tgemm, triton
from tests.compat.layouts import microscaled
from tests.compat.test_aiter import FP32, operands, shuffled_by_formula
from tests.compat.test_aiter_products import BLOCKS, quantized, uneven, written
from tests.support import assert_product, assert_same, random_operand


def fresh(x, *leading):
    return torch.zeros((*leading, *x.shape), dtype=x.dtype, device=x.device)


def saved(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def into_a_workspace(x):
    workspace = fresh(x, 3)
    workspace[1].copy_(x)
    return workspace[1]


def assigned(x):
    workspace = fresh(x, 3)
    workspace[2] = x
    return workspace[2]


def moved_with_a_module(x):
    module = torch.nn.Module()
    module.x = torch.nn.Parameter(x, requires_grad=False)
    return copy.deepcopy(module)._apply(torch.clone).x


def loaded_into_a_module(x):
    module = torch.nn.Module()
    module.x = torch.nn.Parameter(fresh(x), requires_grad=False)
    module.load_state_dict({"x": x})
    return module.x


TRACED_COPIES = {
    "clone": lambda x: x.clone(),
    "torch.clone": torch.clone,
    "to": lambda x: x.to(x.device, copy=True),
    "contiguous": lambda x: x.contiguous().detach().clone(),
    "flat": lambda x: x.flatten().clone().view(x.shape),
    "bytes": lambda x: x.view(torch.uint8).clone().view(x.dtype),
    "all rows": lambda x: x[:].clone(),
}
COPIES = TRACED_COPIES | {
    "data": lambda x: x.data.clone(),
    "deepcopy": lambda x: copy.deepcopy(x).clone(),
    "save": lambda x: saved(x).clone(),
    "copy_": lambda x: fresh(x).copy_(x).clone(),
    "workspace": into_a_workspace,
    "setitem": assigned,
    "Parameter": moved_with_a_module,
    "load_state_dict": loaded_into_a_module,
}
SCALE_COPIES = COPIES | {
    "pickle": lambda x: pickle.loads(pickle.dumps(x)).clone(),
    "arithmetic": lambda x: (2 * x / 2).clamp(min=0),
}
CUTS = {
    "cat": lambda s: torch.cat([s[:2], s[2:]]),
    "cat of wholes": lambda s: torch.cat([s, s]).clone()[: len(s)],
    "rows": lambda s: s[torch.arange(len(s)).flip(0)],
    "pad": lambda s: torch.nn.functional.pad(s, (0, 0, 1, -1)),
    "by column again": lambda s: s.t().contiguous().t(),
    "a factor for each row": lambda s: s * torch.rand(len(s), 1),
    "strided buffer": lambda s: fresh(s.t()).t().copy_(s),
}


def by_row(codes, w, scales):
    return aiter.gemm_a8w8_blockscale(codes, w.data, scales, w.scale, FP32)


def by_column(codes, w, scales):
    weight = shuffled_by_formula(w.data)
    return aiter.gemm_a8w8_blockscale_bpreshuffle(codes, weight, scales, w.scale, FP32)


@pytest.mark.parametrize("m", [3, 5])  # with 3 the scales are square
@pytest.mark.parametrize("how", SCALE_COPIES)
def test_a_copy_of_transposed_scales_is_read_rightly_or_refused(default_device, how, m):
    x, w = uneven(m, default_device), random_operand((32, 384), BLOCKS[1], device=default_device)
    exact, (codes, scales) = QTensor(*quantized(x), BLOCKS[0]), quantized(x, transpose_scale=True)
    scales = SCALE_COPIES[how](scales)
    with pytest.raises(ValueError, match="x_scale must hold plain scales; got transposed"):
        by_row(codes, w, scales)
    assert_product(by_column(codes, w, scales), exact, w)
    assert_product(by_row(codes, w, scales.view(3, m).t().contiguous()), exact, w)


def test_a_copy_of_scales_in_the_callers_tensor_is_refused_too():
    codes, scales = written(uneven(5, "cpu"))
    with pytest.raises(ValueError, match="got transposed"):
        by_row(codes, random_operand((32, 384), BLOCKS[1]), scales.clone())


@pytest.mark.parametrize("reader", [by_row, by_column])
@pytest.mark.parametrize("how", CUTS)
def test_rearranged_scales_are_refused(how, reader):
    codes, scales = quantized(uneven(5, "cpu"), transpose_scale=True)
    with pytest.raises(ValueError, match=r"x_scale must hold \w+ scales; got cut"):
        reader(codes, random_operand((32, 384), BLOCKS[1]), CUTS[how](scales))


@pytest.mark.parametrize("how", COPIES)
def test_a_copy_of_swizzled_scales_is_refused(how):
    x = microscaled((256, 256), (1, 32), "cpu")
    scales = COPIES[how](aiter.shuffle_scale(x.scale.view(torch.uint8)))
    with pytest.raises(ValueError, match="must hold plain scales; got swizzled"):
        triton.gemm_afp8wfp8(x.data, x.data, scales, x.scale, w_scale_group_size=(1, 32))


def test_swizzled_scales_may_be_joined():
    x, w = microscaled((64, 256), (1, 32), "cpu"), microscaled((32, 256), (1, 32), "cpu")
    x_scale = torch.cat([aiter.shuffle_mxfp8fp4_scale(half) for half in x.scale.chunk(2)])
    weight = shuffle_weight(w.data), x_scale, aiter.shuffle_mxfp8fp4_scale(w.scale)
    assert_product(aiter.gemm_a8w8_mxfp8(x.data, *weight, FP32, a_preshuffle=False), x, w)
    with pytest.raises(ValueError, match="got swizzled"):
        aiter.gemm_a8w8_mxfp8_bpreshuffle(x.data, weight[0], x_scale, w.scale)


def test_a_buffer_follows_what_is_copied_into_it():
    x, w = uneven(5, "cpu"), random_operand((32, 384), BLOCKS[1])
    (codes, plain), lying = quantized(x), quantized(x, transpose_scale=True)[1]
    exact, buffer, weight = QTensor(codes, plain, BLOCKS[0]), fresh(plain), shuffle_weight(w.data)

    def either(scales):
        return aiter.gemm_a8w8_blockscale(codes, weight, scales, w.scale, FP32, True)

    for scales in (lying, plain, lying):
        assert_product(either(buffer.copy_(scales)), exact, w)
    with pytest.raises(ValueError, match="got transposed"):  # these may lie either way
        either(buffer.copy_(plain.clone()))


def test_other_parts_of_a_workspace_stay_plain():
    x, w = uneven(5, "cpu"), random_operand((32, 384), BLOCKS[1])
    codes, plain = quantized(x)
    workspace = fresh(plain, 2)
    workspace[0], workspace[1] = plain, quantized(x, transpose_scale=True)[1]
    assert_product(by_row(codes, w, workspace[0]), QTensor(codes, plain, BLOCKS[0]), w)


def test_marks_reach_no_other_result():
    codes, scales = quantized(uneven(5, "cpu"), transpose_scale=True)
    weight = shuffle_weight(torch.randn(32, 32))
    results = (
        scales.sum(1),
        torch.empty_like(scales),
        codes.float().view(5, 3, 128) * scales[..., None],
        torch.ones(32, 32) @ weight,
        tgemm.mm(torch.ones(32, 32), weight),
        torch.ones(1).to(weight),
        quantized(uneven(5, "cpu"))[1],
    )
    assert all(type(each) is torch.Tensor for each in results)


@pytest.mark.parametrize("how", COPIES)
def test_a_copy_of_a_shuffled_weight_is_read_rightly_or_refused(default_device, how):
    x, w = operands(5, 32, 64, default_device)
    weight = COPIES[how](shuffle_weight(w.data))
    with pytest.raises(ValueError, match=r"WQ must be in plain order; got .*marked is_shuffled"):
        aiter.gemm_a8w8(x.data, weight, x.scale, w.scale)
    assert_product(aiter.gemm_a8w8_bpreshuffle(x.data, weight, x.scale, w.scale, None, FP32), x, w)
    if not hasattr(weight, "is_shuffled"):
        with pytest.raises(ValueError, match="weights must be in plain order"):
            tgemm.mm(x.data, weight)
    weight.is_shuffled = True
    assert_product(tgemm.mm(x.data, weight, None, FP32), x.data, w.data)


def test_joined_weights_stay_shuffled_until_their_tiles_are_undone():
    x, w = operands(5, 32, 64, "cpu")
    joined = torch.cat([shuffle_weight(half) for half in w.data.chunk(2)])
    with pytest.raises(ValueError, match="WQ must be in plain order"):
        aiter.gemm_a8w8(x.data, joined, x.scale, w.scale)
    undone = joined.view(2, 2, 2, 16, 16).permute(0, 3, 1, 2, 4).reshape(32, 64)
    assert_product(aiter.gemm_a8w8(x.data, undone, x.scale, w.scale, None, FP32), x, w)


@pytest.mark.parametrize("how", TRACED_COPIES)
@pytest.mark.slow
def test_marks_enter_cross_and_leave_a_graph(default_device, how):
    x, w = uneven(5, default_device), random_operand((32, 384), BLOCKS[1], device=default_device)
    exact, copied = QTensor(*quantized(x), BLOCKS[0]), TRACED_COPIES[how]

    def product(codes, scales, weight):
        scales, weight = copied(scales), copied(weight)
        result = aiter.gemm_a8w8_blockscale(codes, weight, scales, w.scale, FP32, True)
        return result, scales, weight

    def whole(x, weight):
        return product(*quantized(x, transpose_scale=True), shuffle_weight(weight))

    inputs = *quantized(x, transpose_scale=True), shuffle_weight(w.data)
    for call, arguments in ((product, inputs), (whole, (x, w.data))):
        torch.compiler.reset()
        compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
        result, scales, weight = compiled(*arguments)
        assert_product(result, exact, w)
        assert type(result) is torch.Tensor
        with pytest.raises(ValueError, match="got transposed"):
            by_row(exact.data, w, scales.clone())
        with pytest.raises(ValueError, match="weights must be in plain order"):
            tgemm.mm(exact.data, weight.clone())


@torch.library.custom_op("fp8kit_tests::quantize", mutates_args=())
def wrapped_quantizer(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return quantized(x, transpose_scale=True)


@torch.library.custom_op("fp8kit_tests::product", mutates_args=())
def wrapped_product(
    x: torch.Tensor, w: torch.Tensor, x_scale: torch.Tensor, w_scale: torch.Tensor
) -> torch.Tensor:
    return aiter.gemm_a8w8_blockscale_bpreshuffle(x, w, x_scale, w_scale, FP32)


wrapped_quantizer.register_fake(
    lambda x: (torch.empty_like(x, dtype=torch.float8_e4m3fn), x.new_empty(len(x), 3))
)
wrapped_product.register_fake(lambda x, w, scale, _: scale.new_empty(len(x), len(w)))


def test_custom_ops_around_the_calls_compile_as_in_vllm(default_device):
    x, w = uneven(5, default_device), random_operand((32, 384), BLOCKS[1], device=default_device)
    layer = torch.nn.Module()
    layer.weight = torch.nn.Parameter(shuffle_weight(w.data).data, requires_grad=False)

    def forward(x):
        codes, scales = wrapped_quantizer(x)
        return wrapped_product(codes, layer.weight, scales, w.scale)

    with torch.inference_mode():
        assert_product(forward(x), QTensor(*quantized(x), BLOCKS[0]), w)
        assert_same(torch.compile(forward, fullgraph=True)(x), forward(x))

"""conv2d and conv1d on every backend, against the definition in float64."""

import random

import pytest
import torch

import fp8kit
from fp8kit import QTensor
from fp8kit.check.oracles import oracle
from fp8kit.check.oracles.convolution_oracle import convolution
from tests.support import (
    E4M3,
    E5M2,
    NAN,
    PRODUCT_TOLERANCE,
    assert_same,
    each_block,
    each_format,
    exact_operand,
    random_operand,
    strided,
)

LAST = torch.channels_last


def operands(x_shape, weight_shape, device, blocks=("outer", "outer"), dtypes=(E4M3, E4M3)):
    return [
        random_operand(*each, device)
        for each in zip((x_shape, weight_shape), blocks, dtypes, strict=True)
    ]


def with_data(tensor, change):
    return QTensor(change(tensor.data), tensor.scale, tensor.block)


def channels_last(tensor):
    return with_data(tensor, lambda data: data.contiguous(memory_format=LAST))


def assert_convolution(
    x, weight, bias=None, stride=(1, 1), padding=(0, 0), dilation=(1, 1), groups=1, **options
):
    result = fp8kit.conv2d(x, weight, bias, stride, padding, dilation, groups, **options)
    left, right = oracle.values(x), oracle.values(weight)
    window = stride, padding, padding, dilation, groups
    expected = convolution(left, right, bias, *window)
    sizes = convolution(left.abs(), right.abs(), None if bias is None else bias.abs(), *window)
    assert result.shape == expected.shape
    assert oracle.worst_excess(result, expected, sizes) <= PRODUCT_TOLERANCE
    return result


def test_the_oracle_agrees_with_pytorch():
    x, weight, bias = torch.randn(2, 6, 9, 8), torch.randn(4, 3, 3, 2), torch.randn(4)
    expected = torch.conv2d(x.double(), weight.double(), bias.double(), (2, 1), (1, 2), (1, 3), 2)
    found = convolution(x, weight, bias, (2, 1), (1, 2), (1, 2), (1, 3), 2)
    torch.testing.assert_close(found, expected)


@pytest.mark.ragged
@pytest.mark.parametrize("seed", range(16))
def test_any_window(device, poisoned_allocations, seed):
    choose = random.Random(seed).choice
    groups, inputs, outputs = choose([1, 1, 2, 3]), choose([1, 3, 16, 48]), choose([1, 5, 16, 80])
    kernel, dilation = (choose([1, 2, 3]), choose([1, 3])), (choose([1, 2]), choose([1, 3]))
    size = choose([5, 12]), choose([7, 16])
    x, weight = operands(
        (choose([1, 3]), groups * inputs, *size), (groups * outputs, inputs, *kernel), device
    )
    bias = torch.randn(groups * outputs, device=device) if seed % 2 else None
    stride, padding = (choose([1, 2]), choose([1, 3])), (choose([0, 1, 4]), choose([0, 2]))
    assert_convolution(x, weight, bias, stride, padding, dilation, groups)


@pytest.mark.ragged
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (1, 2), (4, 4)])
def test_narrow_groups(device, poisoned_allocations, inputs, outputs):
    x, weight = operands((2, 35 * inputs, 7, 6), (35 * outputs, inputs, 3, 3), device)
    assert_convolution(x, weight, padding=(1, 1), groups=35, out_dtype=torch.float32)


@pytest.mark.parametrize(
    ("inputs", "outputs", "size", "kernel", "stride"),
    [(3, 64, 224, 7, 2), (64, 64, 56, 3, 1), (256, 512, 56, 1, 2), (512, 512, 7, 3, 1)],
)
def test_resnets_layers(fast_device, inputs, outputs, size, kernel, stride):
    shapes = (
        (8 if fast_device == "cuda" else 1, inputs, size, size),
        (outputs, inputs, kernel, kernel),
    )
    x, weight = operands(*shapes, fast_device, ("tensor", "outer"))
    assert_convolution(x, weight, None, (stride,) * 2, (kernel // 2,) * 2)


@each_format
@pytest.mark.parametrize("groups", [1, 16])
def test_every_format(device, dtype, groups):
    x, weight = operands((1, 16, 5, 5), (16, 16 // groups, 2, 2), device, dtypes=(dtype, dtype))
    assert_convolution(x, weight, groups=groups, out_dtype=torch.float32)


def test_formats_may_differ(device):
    assert_convolution(*operands((1, 16, 5, 5), (16, 16, 2, 2), device, dtypes=(E5M2, E4M3)))


@each_block
def test_every_block(device, block):
    for blocks in ((block, "outer"), ("tensor", block)):
        assert_convolution(*operands((2, 4, 6, 7), (5, 4, 4, 6), device, blocks), padding=(1, 1))


@each_block
def test_one_dimension(device, block):
    x, weight = operands((2, 8, 21), (6, 4, 3), device, (block, block))
    bias = torch.randn(6, device=device)
    result = fp8kit.conv1d(x, weight, bias, 2, 3, 2, 2, out_dtype=torch.float32)
    expected = torch.conv1d(oracle.values(x), oracle.values(weight), bias.double(), 2, 3, 2, 2)
    assert result.shape == expected.shape
    assert oracle.relative_error(result, expected) <= PRODUCT_TOLERANCE


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("padding", ["same", "valid", 2, [1]])
def test_padding_is_spelt_as_in_pytorch(device, padding):
    x, weight = operands((1, 3, 6, 7), (5, 3, 2, 4), device)
    result = fp8kit.conv2d(x, weight, padding=padding, out_dtype=torch.float32)
    expected = torch.conv2d(oracle.values(x), oracle.values(weight), padding=padding)
    assert result.shape == expected.shape
    assert oracle.relative_error(result, expected) <= PRODUCT_TOLERANCE


@pytest.mark.parametrize("channels", [3, 16])
def test_layouts_change_no_bit_and_the_result_follows_them(device, channels):
    x, weight = operands((2, channels, 6, 5), (16, channels, 3, 3), device)
    bias = torch.randn(16, device=device)
    plain = assert_convolution(x, weight, bias, padding=(1, 1))
    assert plain.is_contiguous()
    last = fp8kit.conv2d(channels_last(x), weight, bias, padding=1)
    assert last.is_contiguous(memory_format=LAST)
    assert_same(last, plain)
    views = [QTensor(strided(each.data), strided(each.scale), "outer") for each in (x, weight)]
    assert_same(fp8kit.conv2d(*views, strided(bias), padding=1), plain)
    assert_same(fp8kit.conv2d(x.preshuffle(), weight.preshuffle(), bias, padding=1), plain)


def test_codes_at_an_unaligned_address(device):
    def shifted(data):
        buffer = torch.zeros(data.numel() + 1, dtype=torch.uint8, device=device)
        view = buffer[1:].view(data.permute(0, 2, 3, 1).shape).permute(0, 3, 1, 2)
        return view.copy_(data.view(torch.uint8)).view(data.dtype)

    x, weight = operands((2, 16, 6, 5), (16, 16, 3, 3), device)
    assert_convolution(with_data(x, shifted), with_data(weight, shifted))


@pytest.mark.parametrize("groups", [1, 2, 32])
def test_a_nan_reaches_only_the_results_that_read_it(device, groups):
    codes = torch.ones(2, 32, 6, 6)
    codes[1, 31, 0, 0] = NAN
    weight = exact_operand(torch.ones(32, 32 // groups, 3, 3), device)
    result = fp8kit.conv2d(exact_operand(codes, device), weight, padding=1, groups=groups)
    expected = torch.zeros(2, 32, 6, 6, dtype=torch.bool)
    expected[1, -32 // groups :, :2, :2] = True
    assert torch.equal(result.isnan().cpu(), expected)


def test_a_long_positive_sum_is_kept_in_float32(fast_device):
    shapes = (1, 2048, 7, 7), (32, 2048, 4, 4)
    x, weight = (random_operand(each, "outer", E4M3, fast_device, positive=True) for each in shapes)
    result = fp8kit.conv2d(x, weight, out_dtype=torch.float32)
    expected = convolution(oracle.values(x), oracle.values(weight))
    assert oracle.relative_error(result, expected) <= 1e-3


@pytest.mark.parametrize("power", [-60, 60])
def test_extreme_scales(device, power):
    x, weight = (exact_operand(torch.ones(1, 16, 2, 2), device, 2.0**power) for _ in range(2))
    assert fp8kit.conv2d(x, weight, out_dtype=torch.float32).item() == 64 * 4.0**power


@pytest.mark.parametrize(
    ("x_shape", "weight_shape"),
    [((0, 4, 3, 3), (5, 4, 2, 2)), ((2, 4, 3, 3), (0, 4, 2, 2))],
)
def test_an_empty_result(device, x_shape, weight_shape):
    result = fp8kit.conv2d(*operands(x_shape, weight_shape, device))
    assert result.shape == (x_shape[0], weight_shape[0], 2, 2)


@pytest.mark.parametrize("x_shape", [(2, 0, 1, 1), (2, 4, 0, 1)])
def test_an_empty_sum_gives_the_bias(device, poisoned_allocations, x_shape):
    x, weight = operands(x_shape, (5, x_shape[1], 2, 2), device)
    bias = torch.arange(5.0, device=device)
    result = fp8kit.conv2d(x, weight, bias, padding=1)
    assert_same(result, bias[:, None, None].expand(2, 5, x_shape[2] + 1, 2))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.ones(1, 4, 5, 5)}, TypeError, "x must be a QTensor"),
        ({"x": random_operand((4, 5, 5))}, ValueError, r"\(N, C, H, W\)"),
        ({"weight": random_operand((6, 3, 3, 3))}, ValueError, r"\(6, 3, 3, 3\) with groups=1"),
        ({"weight": random_operand((5, 2, 3, 3)), "groups": 2}, ValueError, "multiple of groups"),
        ({"weight": random_operand((6, 4, 0, 3))}, ValueError, "must have a tap"),
        ({"groups": 0}, ValueError, "groups must be a positive integer"),
        ({"bias": torch.ones(4)}, ValueError, r"bias must have shape \(6,\)"),
        ({"bias": torch.ones(6, device="meta")}, ValueError, "bias must be on the same device"),
        ({"stride": 0}, ValueError, "stride must be at least 1"),
        ({"stride": 1.5}, TypeError, "stride must be an integer"),
        ({"padding": (1, 1, 1)}, TypeError, "padding must be an integer or a pair"),
        ({"padding": -1}, ValueError, "padding must be at least 0"),
        ({"padding": "full"}, ValueError, "'valid' or 'same'"),
        ({"padding": "same", "stride": 2}, ValueError, "stride must be 1"),
        ({"dilation": 3}, ValueError, "fit into the padded x"),
        ({"out_dtype": torch.int8}, TypeError, "out_dtype"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    x, weight = operands((1, 4, 5, 5), (6, 4, 3, 3), "cpu")
    with pytest.raises(error, match=message):
        fp8kit.conv2d(**{"x": x, "weight": weight} | change)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"stride": ()}, TypeError, r"stride must be one integer; got \(\)"),
        ({"stride": (2, 3)}, TypeError, r"stride must be one integer; got \(2, 3\)"),
        ({"padding": -1}, ValueError, r"padding must be at least 0; got -1\."),
        ({"groups": 2}, ValueError, r"\(N, C, L\).*got \(1, 4, 5\) and \(6, 4, 3\)"),
        ({"dilation": 3}, ValueError, r"padded x, \(5,\); got \(3,\) with dilation \(3,\)"),
    ],
)
def test_bad_arguments_in_one_dimension_are_named_as_they_came(change, error, message):
    with pytest.raises(error, match=message):
        fp8kit.conv1d(*operands((1, 4, 5), (6, 4, 3), "cpu"), **change)


@pytest.mark.parametrize("block", ["outer", "row"])
@pytest.mark.slow
def test_it_compiles_whole_for_any_size(default_device, block):
    def layer(x, weight):
        return fp8kit.conv2d(fp8kit.quantize(x, block=block), weight, stride=2, padding=1)

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    weight = random_operand((16, 16, 3, 3), "outer", E4M3, default_device)
    for shape in ((2, 16, 9, 8), (3, 16, 6, 11)):
        x = torch.randn(shape, device=default_device)
        assert_same(compiled(x, weight), layer(x, weight))


@pytest.mark.gpu
def test_it_replays_in_a_graph():
    x, weight = operands((2, 32, 9, 9), (32, 32, 3, 3), "cuda")
    expected = fp8kit.conv2d(x, weight, padding=1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = fp8kit.conv2d(x, weight, padding=1)
    x.scale.mul_(2)
    graph.replay()
    assert_same(result, 2 * expected)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    codes = torch.zeros(2, 8200, 8200, 16, dtype=torch.uint8, device="cuda")
    corner = random_operand((1, 16, 4, 4), "tensor", E4M3, "cuda")
    codes[1:, -4:, -4:] = corner.data.view(torch.uint8).permute(0, 2, 3, 1)
    x = QTensor(codes.permute(0, 3, 1, 2).view(E4M3), corner.scale, "tensor")
    weight = random_operand((16, 16, 3, 3), "outer", E4M3, "cuda")
    result = fp8kit.conv2d(x, weight, padding=1)
    assert_same(result[1:, :, -4:, -4:], fp8kit.conv2d(corner, weight, padding=1))

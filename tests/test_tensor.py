import io

import pytest
import torch
from torch.utils import _pytree as pytree

import fp8kit
from fp8kit import QTensor
from fp8kit.check.oracles import oracle
from fp8kit.compat import aiter
from tests.support import (
    E4M3,
    E4M3FNUZ,
    E5M2,
    E5M2FNUZ,
    FORMATS,
    INF,
    NAN,
    assert_same,
    codes_of,
    each_block,
    from_codes,
    name_of,
    random_operand,
)


def each_code_alone(dtype, device):
    return QTensor(
        from_codes(range(256), dtype, device).view(256, 1), torch.tensor(0.75, device=device), "row"
    )


@pytest.mark.parametrize("dtype", FORMATS, ids=name_of)
def test_every_code_dequantizes_exactly(default_device, dtype):
    tensor = each_code_alone(dtype, default_device)
    assert_same(tensor.dequantize().flatten(), oracle.code_values(dtype) * 0.75)


@each_block
def test_dequantize_and_transpose_agree_with_the_oracle(default_device, block):
    for shape in [(131, 131), (2, 131, 150)]:
        tensor = random_operand(shape, block, device=default_device)
        assert_same(tensor.dequantize(torch.float64), oracle.values(tensor))
        assert_same(tensor.mT.dequantize(), oracle.values(tensor).mT)


def test_row_scales_on_a_square_matrix_scale_rows():
    data = torch.tensor([[1.0, 2], [3, 4]]).to(E4M3)
    tensor = QTensor(data, torch.tensor([[10], [0.5]]), "row")
    assert tensor.dequantize().tolist() == [[10, 20], [1.5, 2]]
    assert (tensor.mT.block, tensor.mT.dequantize().tolist()) == ("column", [[10, 1.5], [20, 2]])
    with pytest.raises(ValueError, match=r"scale must have shape \(2, 1\).*got \(2,\)"):
        QTensor(data, torch.tensor([10, 0.5]), "row")


def test_edge_blocks_are_short_not_evened_out():
    data = torch.ones(192, 130).to(E4M3)
    values = QTensor(data, torch.tensor([[1.0, 2], [3, 5]]), (128, 128)).dequantize()
    assert (values[100, 100].item(), values.sum().item()) == (1, 42112)
    tall = QTensor(torch.ones(576, 1).to(E4M3), torch.arange(1.0, 6).view(5, 1), (128, 128))
    assert tall.dequantize()[[127, 128, 511, 512, 575], 0].tolist() == [1, 2, 4, 5, 5]


def test_finite_codes_stay_finite_and_others_do_not():
    data = torch.tensor([57344, -57344, INF, NAN]).to(E5M2)
    assert_same(
        QTensor(data, torch.tensor(2.0), "tensor").dequantize(torch.float16),
        [65504, -65504, INF, NAN],
    )
    assert QTensor(data, torch.tensor(3e38), "tensor").dequantize().isfinite().tolist() == [
        True,
        True,
        False,
        False,
    ]
    assert not QTensor(data, torch.tensor(INF), "tensor").dequantize().isfinite().any()


def test_ocp_to_fnuz_keeps_the_bytes_and_doubles_the_scale(default_device):
    data = from_codes([0x38, 0x7E, 0x80, 0x7F], E4M3, default_device)
    converted = QTensor(data, torch.tensor(3.0, device=default_device), "tensor").to_format(
        E4M3FNUZ
    )
    assert codes_of(converted.data).tolist() == [0x38, 0x7E, 0x00, 0x80]
    assert converted.scale.item() == 6
    assert converted.to_format(E4M3FNUZ).scale.item() == 6


@pytest.mark.parametrize("source", FORMATS, ids=name_of)
@pytest.mark.parametrize("target", FORMATS, ids=name_of)
def test_every_code_keeps_its_value_in_every_format(default_device, source, target):
    tensor = each_code_alone(source, default_device)
    converted, expected = tensor.to_format(target), oracle.values(tensor)
    if target != source:
        expected = expected.masked_fill(expected.isinf(), NAN)
    assert converted.dtype == target
    torch.testing.assert_close(
        oracle.values(converted), expected, rtol=2e-7, atol=0, equal_nan=True
    )


@pytest.mark.parametrize(("fnuz", "ocp"), [(E4M3FNUZ, E4M3), (E5M2FNUZ, E5M2)])
def test_only_blocks_with_a_twinless_code_are_cast_by_value(fnuz, ocp):
    tensor = QTensor(from_codes([[0x7F, 0x40], [0x7B, 0x01]], fnuz), torch.ones(2, 1), "row")
    converted = tensor.to_format(ocp)
    assert (codes_of(converted.data)[1].tolist(), converted.scale[1].item()) == ([0x7B, 0x01], 0.5)
    torch.testing.assert_close(converted.dequantize(), tensor.dequantize(), rtol=0, atol=0)


def test_a_row_that_aiter_quantised_takes_no_second_rounding(default_device):
    x = torch.randn(64, 128, device=default_device).clamp(-3, 3)
    x += x.sign() / 256  # so that none is near FNUZ's smallest values, which OCP lacks
    tensor = QTensor(*aiter.pertoken_quant(x, quant_dtype=E4M3FNUZ), "row")
    assert (oracle.values(tensor.data).abs().amax(1) == 240).all()
    assert_same(oracle.values(tensor.to_format(E4M3)), oracle.values(tensor))


@pytest.mark.parametrize("source", FORMATS, ids=name_of)
@pytest.mark.parametrize("target", FORMATS, ids=name_of)
def test_beside_any_larger_code_a_value_is_kept_if_the_format_has_it(
    default_device, source, target
):
    """Row i holds every code up to the i-th. Others go to a neighbour, at the best power of two."""
    table = oracle.code_values(source)
    sizes = table.abs().nan_to_num(0, 0)
    codes = torch.arange(256).repeat(128, 1).masked_fill(sizes > sizes[:128, None], 0)
    scale = torch.rand(128, 1) + 0.1
    tensor = QTensor(from_codes(codes, source), scale, "row").to(default_device)
    found = oracle.values(tensor.to_format(target)).cpu()

    values = table[codes] if source == target else table[codes].nan_to_num(NAN, NAN, NAN)
    largest = float(oracle.code_values(target).nan_to_num(0, 0, 0).max())
    shift = 2 ** (largest / sizes[:128, None].clamp(min=2**-20)).log2().floor()
    nearest = oracle.nearest_values(values * shift, target) / shift
    expected = torch.where(values.isinf(), values, nearest) * scale.double()
    close = torch.isclose(found, expected, rtol=0, atol=0, equal_nan=True)
    assert (close | torch.isclose(found, values * scale.double(), rtol=2e-7, atol=0)).all()


@pytest.mark.parametrize("source", FORMATS, ids=name_of)
@pytest.mark.parametrize("target", FORMATS, ids=name_of)
@pytest.mark.parametrize("scale", [1.5 * 2.0**-126, 1.5 * 2.0**127, 0.0, -3.0, NAN])
def test_a_scale_at_the_limits_changes_no_value(source, target, scale):
    tensor = QTensor(torch.tensor([0.75, -0.5, 0]).to(source), torch.tensor(scale), "tensor")
    assert_same(oracle.values(tensor.to_format(target)), oracle.values(tensor))


def test_a_state_dict_in_fnuz_loads_into_an_ocp_layer_with_its_values():
    weight = QTensor(torch.tensor([[240, 44, -0.875]]).to(E4M3FNUZ), torch.tensor([[0.3]]), "row")
    layer = fp8kit.nn.Linear.from_weight(torch.ones(1, 3), dtype=E4M3)
    layer.load_state_dict(fp8kit.nn.Linear(weight).state_dict())
    assert layer.qweight.dtype == E4M3
    assert_same(oracle.values(layer.qweight), oracle.values(weight))


def test_a_scale_that_cannot_be_halved_stays_normal():
    tensor = QTensor(torch.tensor([2.0, -1]).to(E4M3FNUZ), torch.tensor(2.0**-126), "tensor")
    converted = tensor.to_format(E4M3)
    assert converted.scale.item() == 2**-126
    assert_same(converted.dequantize(), tensor.dequantize())


def test_preshuffle_puts_bytes_where_aiter_does():
    tensor = random_operand((32, 64))
    shuffled = codes_of(tensor.preshuffle().data).flatten()
    n, k = torch.meshgrid(torch.arange(32), torch.arange(64), indexing="ij")
    assert_same(
        shuffled[n // 16 * 16 * 64 + k // 16 * 256 + n % 16 * 16 + k % 16], codes_of(tensor.data)
    )


def test_preshuffled_data_is_padded_but_its_shape_and_scales_are_not():
    tensor = random_operand((2, 17, 33))
    shuffled = tensor.preshuffle()
    assert (shuffled.shape, shuffled.data.shape, shuffled.scale.shape) == (
        (2, 17, 33),
        (2, 32, 64),
        (2, 17, 1),
    )
    for same in (
        shuffled,
        shuffled.preshuffle(),
        shuffled.to("cpu"),
        shuffled.to_format(E4M3FNUZ),
        shuffled.mT.mT,
    ):
        assert_same(same.dequantize(), oracle.values(tensor))


def test_it_is_a_pytree_node():
    tensor = random_operand((17, 33), (1, 32)).preshuffle()
    assert [leaf.shape for leaf in pytree.tree_leaves(tensor)] == [(32, 64), (17, 2)]
    assert_same(pytree.tree_map(torch.clone, {"w": tensor})["w"].dequantize(), tensor.dequantize())


def test_it_survives_torch_save():
    tensor, file = random_operand((17, 33), (1, 32)), io.BytesIO()
    torch.save(tensor, file)
    file.seek(0)
    assert_same(torch.load(file, weights_only=True).dequantize(), oracle.values(tensor))

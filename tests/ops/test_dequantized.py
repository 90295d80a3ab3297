"""The kernel that gives a frozen layer's gradient its weight."""

import pytest
import torch

from fp8kit import QTensor
from fp8kit.check.oracles import oracle
from fp8kit.ops.quantize.transpose import dequantized
from tests.support import (
    INF,
    NAN,
    assert_same,
    each_block,
    each_format,
    from_codes,
    inside_nans,
    name_of,
    random_operand,
)


@each_format
@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float16, torch.float32], ids=name_of)
def test_every_code_under_any_scale(device, dtype, out_dtype):
    scale = torch.tensor([1.0, 0.3, 3e3, 1e37, INF, NAN], device=device)[:, None]
    codes = from_codes(torch.arange(256).repeat(6, 1), dtype, device)
    values, largest = oracle.code_values(dtype).float(), torch.finfo(out_dtype).max
    products = values * scale.cpu()
    expected = torch.where(values.isinf(), products, products.clamp(-largest, largest))
    expected[4:] = NAN
    assert_same(dequantized(QTensor(codes, scale, "row"), out_dtype), expected.to(out_dtype))


@each_block
@pytest.mark.ragged
def test_each_block_in_any_layout(device, block):
    weight = random_operand((37, 261), block, device=device)
    expected = oracle.values(weight).float()
    gapped = QTensor(inside_nans(weight.data, 1, 3), weight.scale, block)
    for each in (weight, gapped, weight.preshuffle()):
        assert_same(dequantized(each, torch.float32), expected)
    assert_same(dequantized(weight.mT, torch.float32), expected.T)

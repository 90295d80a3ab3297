"""The quantiser does what each field of a Scaling says."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch

from fp8kit.backends.arguments import Given
from fp8kit.ops.quantize.plain import quantizer
from fp8kit.scales import Scaling
from tests.support import E4M3, E4M3FNUZ, codes_of, expected_quantization, name_of

E8M0 = torch.float8_e8m0fnu


@pytest.mark.parametrize("block", [(1, 32), "row", "tensor"], ids=name_of)
@pytest.mark.parametrize("dtype", [E4M3, E4M3FNUZ], ids=name_of)
def test_e8m0_scales_are_the_exponents_of_scales_rounded_up(device, dtype, block):
    x = torch.randn(7, 70) * 2.0 ** torch.linspace(-130, 120, 7)[:, None]
    x[3, :32], x[4, 0] = 0, math.inf
    codes, scales = expected_quantization(x, dtype, block, pow2=True)
    found = quantizer(x.to(device), Scaling(dtype, block, pow2=True, scale_dtype=E8M0))
    assert found.scale.dtype == E8M0
    assert torch.equal(codes_of(found.data), codes)
    expected = np.asarray(scales).astype(ml_dtypes.float8_e8m0fnu).view(np.uint8)
    assert codes_of(found.scale).tolist() == expected.tolist()


def test_a_given_scale_is_rounded_up_to_e8m0(device):
    x, given = torch.full((1, 4), 8.0, device=device), torch.full((1, 1), 3.0, device=device)
    found = quantizer(x, Scaling(E4M3, pow2=True, scale_dtype=E8M0), Given(given))
    assert (codes_of(found.scale).item(), found.data.float().unique().item()) == (127 + 2, 2)


@pytest.mark.parametrize(
    ("alignment", "strides"), [(16, (9, 1, 32)), (1, (9, 1, 18)), (None, (27, 3, 1))]
)
def test_the_layout_of_block_scales(device, alignment, strides):
    x = torch.randn(2, 9, 70, device=device)
    found = quantizer(x, Scaling(E4M3, (1, 32), alignment=alignment))
    assert found.scale.stride() == strides
    assert torch.equal(found.scale.cpu(), expected_quantization(x, E4M3, (1, 32))[1])

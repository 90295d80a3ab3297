"""E8M0 scales mean the same to every operator as the float32 powers of two that they stand for."""

import io

import pytest
import torch

import fp8kit
from fp8kit import QTensor
from fp8kit.blocks import scale_shape
from fp8kit.check.oracles import oracle
from fp8kit.compat.torch import scaled_mm
from tests.support import (
    E4M3,
    E4M3FNUZ,
    E5M2,
    E8M0,
    assert_close,
    each_block,
    each_format,
    name_of,
    offsets_of,
)

MX = (1, 32)


def operand(*shape, device, block=MX, dtype=E4M3, exponents=(110, 140)):
    """And its values, worked out from the bytes."""
    codes = (16 * torch.randn(shape)).to(dtype)
    stored = torch.randint(*exponents, scale_shape(block, shape), dtype=torch.uint8)
    values = oracle.values(QTensor(codes, torch.ones(()), "tensor"))
    values = values * oracle.values(
        QTensor(torch.ones(shape).to(dtype), torch.exp2(stored.double() - 127).float(), block)
    )
    return QTensor(codes, stored.view(E8M0), block).to(device), values.to(device)


@pytest.mark.parametrize("shape", [(1, 5, 16), (70, 40, 32), (33, 130, 400), (3, 7, 97)], ids=str)
@pytest.mark.parametrize("dtype", [E4M3, E5M2, E4M3FNUZ], ids=name_of)
def test_gemm_gives_the_exact_mx_product(device, shape, dtype):
    m, n, k = shape
    (a, left), (b, right) = (operand(rows, k, device=device, dtype=dtype) for rows in (m, n))
    assert_close(fp8kit.gemm(a, b, out_dtype=torch.float32), left @ right.T)


@each_block
def test_any_block_may_have_such_scales(device, block):
    a, left = operand(2, 9, 160, device=device, block=block)
    b, right = operand(20, 160, device=device, block=block)
    assert_close(fp8kit.gemm(a, b.preshuffle(), out_dtype=torch.float32), left @ right.T)
    assert torch.equal(a.dequantize(torch.float64), left)
    assert torch.equal(b.mT.dequantize(torch.float64), right.mT)


@pytest.mark.parametrize("block", [MX, "row", "tensor"], ids=name_of)
def test_grouped_gemm(device, block):
    a, left = operand(21, 80, device=device)
    b, right = operand(2, 24, 80, device=device, block=block)
    found = fp8kit.grouped_gemm(a, b, offsets_of([5, 16], device), out_dtype=torch.float32)
    assert_close(found, torch.cat([left[:5] @ right[0].T, left[5:] @ right[1].T]))


def test_the_least_scale_counts_and_nan_spoils_only_its_row(device):
    a, left = operand(17, 64, device=device, exponents=(0, 2))
    b, right = operand(16, 64, device=device, exponents=(240, 245))
    a.scale.view(torch.uint8)[3, 1] = 255
    found, others = fp8kit.gemm(a, b, out_dtype=torch.float32), [0, 1, 2, *range(4, 17)]
    assert found[3].isnan().all()
    assert_close(found[others], (left @ right.T)[others])


def test_convolutions_and_logits(fast_device):
    def both(*shape, block):
        own, _ = operand(*shape, device=fast_device, block=block, exponents=(120, 124))
        return own, QTensor(own.data, own.scale.float(), block)

    for block in ("outer", MX):
        images, taps = both(2, 16, 40, block=block), both(16, 16, 3, block=block)
        assert torch.equal(*map(fp8kit.conv1d, images, taps))
    q, ends = both(3, 16, 64, block="row")[0].data, offsets_of([20, 5, 5], fast_device)
    weights = torch.rand(3, 16, device=fast_device)
    logits = [fp8kit.mqa_logits(q, k, weights, 0 * ends, ends) for k in both(30, 64, block="row")]
    assert torch.equal(*logits)


@each_format
def test_quantize_rounds_scales_up(device, dtype):
    x = torch.randn(9, 80) * torch.exp2(torch.randint(-30, 30, (9, 1)))
    x[0, :32], x[1, 0] = 0, 448.0 * 2**40
    found = fp8kit.quantize(x.to(device), dtype, block=MX, scale_dtype=E8M0)
    assert (found.scale.dtype, found.scale.shape) == (E8M0, (9, 3))
    assert torch.equal(oracle.values(found).cpu(), oracle.microscaled_values(x, dtype))
    again = fp8kit.quantize(x.to(device), dtype, block=MX, scale=found.scale, scale_dtype=E8M0)
    assert torch.equal(oracle.values(again), oracle.values(found))


def test_fused_quantisers_give_the_values_of_pow2(device):
    x, weight = torch.randn(5, 128, device=device), torch.rand(128, device=device)
    for call in (
        lambda **how: fp8kit.rms_norm_quantize(x, weight, **how),
        lambda **how: fp8kit.add_rms_norm_quantize(x, x, weight, **how)[0],
        lambda **how: fp8kit.gated_rms_norm_quantize(x, x, weight, **how),
        lambda **how: fp8kit.silu_mul_quantize(x, **how),
    ):
        narrow, wide = call(block=MX, scale_dtype=E8M0), call(block=MX, pow2=True)
        assert narrow.scale.dtype == E8M0
        assert torch.equal(oracle.values(narrow), oracle.values(wide))


def test_another_format_keeps_the_scales_type_and_the_values():
    tensor, values = operand(6, 64, device="cpu", exponents=(0, 240))
    twin = tensor.to_format(E4M3FNUZ)
    assert twin.scale.dtype == tensor.to_format(E5M2).scale.dtype == E8M0
    assert torch.equal(oracle.values(twin), values)


def test_it_is_saved_and_loaded():
    (tensor, values), file = operand(6, 64, device="cpu"), io.BytesIO()
    torch.save(tensor, file)
    assert torch.equal(oracle.values(torch.load(io.BytesIO(file.getvalue()))), values)


def test_other_types_of_scale_are_refused():
    with pytest.raises(TypeError, match=r"scale_dtype .*float8_e8m0fnu"):
        fp8kit.quantize(torch.ones(2, 32), scale_dtype=torch.uint8)


def swizzle(scale):
    """cuBLAS's layout, from its formula for an element's place."""
    rows, cols = scale.shape
    across = -(-cols // 4)
    flat = torch.full((-(-rows // 128) * across * 512,), 255, dtype=torch.uint8)
    row, col = torch.arange(rows)[:, None], torch.arange(cols)
    tile = row // 128 * across + col // 4
    flat[tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + col % 4] = scale.view(torch.uint8).cpu()
    return flat.view(E8M0).to(scale.device)


@pytest.mark.parametrize("shape", [(130, 200, 272), (3, 4, 128), (1, 1, 16)], ids=str)
@pytest.mark.parametrize("layout", ["rows", "transposed", "swizzled"])
def test_scaled_mm_reads_each_layout(fast_device, shape, layout):
    m, n, k = shape
    (a, left), (b, right) = (operand(rows, k, device=fast_device) for rows in (m, n))
    scales = {
        "rows": (a.scale, b.scale),
        "transposed": (a.scale, b.scale.T),
        "swizzled": (swizzle(a.scale), swizzle(b.scale)),
    }
    found = scaled_mm(a.data, b.data.T, *scales[layout], out_dtype=torch.float32)
    assert_close(found, left @ right.T)


def test_scaled_mm_does_not_guess_where_pytorch_would_read_tiles(default_device):
    (a, left), (b, right) = (operand(128, 128, device=default_device) for _ in range(2))

    def product(*scales, **options):
        return scaled_mm(a.data, b.data.T, *scales, out_dtype=torch.float32, **options)

    tiles = [swizzle(each.scale).view(128, 4) for each in (a, b)]
    assert_close(product(*tiles, swizzled=True), left @ right.T)
    assert_close(product(a.scale, b.scale, swizzled=False), left @ right.T)
    if a.data.is_cuda and not torch.version.hip:
        with pytest.raises(ValueError, match="Pass swizzled=False or True"):
            product(*tiles)
    else:
        assert_close(product(a.scale, b.scale), left @ right.T)
    with pytest.raises(ValueError, match=r"scale_b must have shape \(128, 4\), or 512"):
        product(a.scale, b.scale[:, :3], swizzled=False)
    with pytest.raises(TypeError, match=r"scale_b\.dtype must be"):
        product(a.scale, b.scale.float(), swizzled=False)

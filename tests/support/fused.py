"""The fused quantisers' inputs and float64 answers."""

import math

import pytest
import torch

import fp8kit
from fp8kit.check.oracles import oracle
from tests.support import NAN, TOP, block_slices

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
MOST_OTHER_CODES = 1e-3

# Each as a function of two matrices and a weight: the call, and its answer.
OPERATIONS = {
    "rms_norm": (
        lambda x, _, weight, **options: fp8kit.rms_norm_quantize(x, weight, **options),
        lambda x, _, weight: oracle.rms_norm(x, weight),
    ),
    "add_rms_norm": (
        lambda *inputs, **options: fp8kit.add_rms_norm_quantize(*inputs, **options)[0],
        lambda x, residual, weight: oracle.rms_norm(x.double() + residual, weight),
    ),
    "norm_then_gate": (
        fp8kit.gated_rms_norm_quantize,
        lambda x, gate, weight: oracle.rms_norm(x, weight) * oracle.activation(gate),
    ),
    "gate_then_norm": (
        lambda *inputs, **options: fp8kit.gated_rms_norm_quantize(
            *inputs, norm_before_gate=False, **options
        ),
        lambda x, gate, weight: oracle.rms_norm(x * oracle.activation(gate), weight),
    ),
    "silu_mul": (
        lambda x, gate, _, **options: fp8kit.silu_mul_quantize(torch.cat([gate, x], -1), **options),
        lambda x, gate, _: oracle.activation(gate) * x,
    ),
}
each_operation = pytest.mark.parametrize("operation", OPERATIONS)


def inputs_of(shape, device, dtype=BF16, weight_dtype=FP32):
    """Rows and columns differ in size, so that another row's norm or group's scale shows."""
    sizes = 2 ** (3 * torch.rand(*shape[:-1], 1) - 2) * 2 ** torch.rand(shape[-1])
    x, other = ((torch.randn(shape) * sizes).to(device, dtype) for _ in range(2))
    return x, other, torch.randn(shape[-1]).to(device, weight_dtype)


def power_of_two_above(scale):
    fraction, exponent = math.frexp(scale)
    return 2.0 ** (exponent - (fraction == 0.5))


def assert_codes(result, exact, scale_of=None, pow2=False, given=None):
    """`scale_of` turns a block's amax into its scale, where fp8kit's own rule does not."""
    exact = exact.cpu().masked_fill(exact.cpu().isinf(), NAN)
    scale_shape, slices = block_slices(exact.shape, result.block)
    assert (result.shape, result.scale.shape) == (exact.shape, scale_shape)
    if given is not None:
        given = torch.as_tensor(given, dtype=FP32).expand(scale_shape).flatten().tolist()
    scales, magnitudes = torch.empty_like(exact), exact.abs().nan_to_num(0)
    for index, where in enumerate(slices):
        amax = float(magnitudes[where].max())
        scale = scale_of(amax) if scale_of else amax / TOP[result.dtype] or 1
        scale = scale if given is None else given[index]
        scales[where] = power_of_two_above(scale) if pow2 else scale
    assert oracle.share_of_other_codes(result.to("cpu"), exact, scales) <= MOST_OTHER_CODES


def assert_operation(operation, inputs, **options):
    call, answer = OPERATIONS[operation]
    result = call(*inputs, **options)
    assert result.block == options.get("block", "row")
    assert result.dtype == options.get("dtype", fp8kit.fp8_dtype(result.device))
    assert_codes(result, answer(*inputs), pow2=options.get("pow2"), given=options.get("scale"))

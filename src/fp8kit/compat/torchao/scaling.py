"""torchao's scales and its measures of error. Its scale is the reciprocal of fp8kit's."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from fp8kit.checks import FLOAT_DTYPES, check_dtype, check_tensor
from fp8kit.compat.torch import scaled_mm
from fp8kit.compat.torchao.config import AMAX_FLOOR, ScalingGranularity, check_type
from fp8kit.formats import FORMATS, FP8_DTYPES

FP8_TYPES = frozenset(FP8_DTYPES)

_SIGN_AND_EXPONENT = -(1 << 23)  # of a float32


def tensor_to_scale(
    hp_tensor: Tensor,
    float8_dtype: torch.dtype,
    reduce_amax: bool = False,
    device_mesh: DeviceMesh | None = None,
    scaling_granularity: ScalingGranularity = ScalingGranularity.TENSORWISE,
    axiswise_dim: int | None = None,
    round_scales_to_power_of_2: bool = False,
) -> Tensor:
    """The float32 factor that takes amax, of the tensor or along an axis, to the format's largest.

    With `reduce_amax`, amax is that of all ranks of `device_mesh`, or of the default group.
    """
    check_tensor("hp_tensor", hp_tensor, FLOAT_DTYPES)
    check_dtype("float8_dtype", float8_dtype, FP8_DTYPES)
    axis = get_maybe_axiswise_dim(axiswise_dim, scaling_granularity)
    if scaling_granularity is ScalingGranularity.AXISWISE and axis is None:
        raise ValueError("axiswise_dim must be given with ScalingGranularity.AXISWISE; got None.")
    sizes = hp_tensor.detach().abs()
    amax = sizes.max() if axis is None else sizes.amax(axis, keepdim=True)
    if reduce_amax and dist.is_initialized():
        group = None if device_mesh is None else device_mesh.get_group()
        dist.all_reduce(amax, dist.ReduceOp.MAX, group)
    scale = (FORMATS[float8_dtype].max_value / amax.double().clamp(min=AMAX_FLOOR)).float()
    if not round_scales_to_power_of_2:
        return scale
    return (scale.view(torch.int32) & _SIGN_AND_EXPONENT).view(scale.dtype).where(scale > 0, scale)


def get_maybe_axiswise_dim(
    axiswise_dim: int | None, scaling_granularity: ScalingGranularity
) -> int | None:
    check_type("scaling_granularity", scaling_granularity, ScalingGranularity)
    return axiswise_dim if scaling_granularity is ScalingGranularity.AXISWISE else None


def addmm_float8_unwrapped(
    a_data: Tensor,
    a_scale: Tensor,
    b_data: Tensor,
    b_scale: Tensor,
    output_dtype: torch.dtype,
    output_scale: Tensor | None = None,
    bias: Tensor | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    """`(a_data / a_scale) @ (b_data / b_scale) + bias`, for [M, K] by [K, N]."""
    check_tensor("a_scale", a_scale, (torch.float32,))
    check_tensor("b_scale", b_scale, (torch.float32,))
    if output_scale is not None and output_dtype not in FP8_DTYPES:
        raise ValueError(f"output_scale must be None unless the result is FP8; got {output_dtype}.")
    scales = a_scale.reciprocal(), b_scale.reciprocal()
    return scaled_mm(a_data, b_data, *scales, bias, output_scale, output_dtype, use_fast_accum)


def compute_error(x: Tensor, y: Tensor) -> Tensor:
    """The ratio of `x` to its difference from `y`, in decibels."""
    signal, noise = [each.float().square().sum() for each in (x, x.float() - y.float())]
    return 10 * (signal / noise).log10()

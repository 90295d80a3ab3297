"""torchao's tensor of FP8 codes, which stands for `_data / _scale` in its original type."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from fp8kit.checks import FLOAT_DTYPES, check_dtype, check_tensor, check_tensor_on
from fp8kit.compat.torchao.config import LinearMMConfig, ScalingGranularity
from fp8kit.compat.torchao.scaling import (
    addmm_float8_unwrapped,
    get_maybe_axiswise_dim,
    tensor_to_scale,
)
from fp8kit.formats import FORMATS, FP8_DTYPES
from fp8kit.ops.quantize.cast import cast

aten = torch.ops.aten


class GemmInputRole(Enum):
    INPUT = "input"
    WEIGHT = "weight"
    GRAD_OUTPUT = "grad_output"


class Float8TrainingTensor(Tensor):
    """It can be transposed, reshaped, split, joined, copied and multiplied by another.

    With `axiswise_dim`, 0 or -1, the scale has a size of 1 along that axis. Layers do not use it,
    and it has no collectives and no `addmm`. `to_original_precision` always gives the original
    type, and infinity becomes NaN. Codes are joined or copied only under equal scales. It is
    untested under `torch.compile`.
    """

    _data: Tensor
    _scale: Tensor
    _orig_dtype: torch.dtype
    _linear_mm_config: LinearMMConfig
    _gemm_input_role: GemmInputRole | None
    _axiswise_dim: int | None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls,
        data: Tensor,
        scale: Tensor,
        orig_dtype: torch.dtype,
        linear_mm_config: LinearMMConfig | None,
        gemm_input_role: GemmInputRole | None = GemmInputRole.INPUT,
        axiswise_dim: int | None = None,
    ) -> Float8TrainingTensor:
        check_tensor("data", data, FP8_DTYPES)
        check_dtype("orig_dtype", orig_dtype, FLOAT_DTYPES)
        _check_scale(scale, data, axiswise_dim)
        self = Tensor._make_wrapper_subclass(
            cls, data.shape, data.stride(), dtype=orig_dtype, device=data.device
        )
        self._data, self._scale, self._orig_dtype = data, scale, orig_dtype
        self._linear_mm_config = LinearMMConfig() if linear_mm_config is None else linear_mm_config
        self._gemm_input_role, self._axiswise_dim = gemm_input_role, axiswise_dim
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Float8TrainingTensor({self._data.dtype}, {self.to_original_precision()})"

    def to_original_precision(self) -> Tensor:
        """The gradient passes through unchanged."""
        return _straight_through(self, _decoded)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        rest = self._orig_dtype, self._linear_mm_config, self._gemm_input_role, self._axiswise_dim
        return ["_data", "_scale"], rest

    @staticmethod
    def __tensor_unflatten__(
        parts: dict[str, Tensor], rest: tuple[Any, ...], *_: object
    ) -> Float8TrainingTensor:
        return Float8TrainingTensor(parts["_data"], parts["_scale"], *rest)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func not in _OPERATORS:
            raise NotImplementedError(
                f"A Float8TrainingTensor does not have {func}. Call to_original_precision first."
            )
        return _OPERATORS[func](func, *args, **(kwargs or {}))


def hp_tensor_and_scale_to_float8(
    hp_tensor: Tensor,
    s: Tensor,
    float8_dtype: torch.dtype,
    linear_mm_config: LinearMMConfig | None = None,
    gemm_input_role: GemmInputRole | None = GemmInputRole.INPUT,
    axiswise_dim: int | None = None,
) -> Tensor:
    """The codes of `hp_tensor * s`, saturated. The gradient passes through unchanged."""
    check_tensor("hp_tensor", hp_tensor, FLOAT_DTYPES)
    _check_scale(s, hp_tensor, axiswise_dim)

    def encoded(x: Tensor) -> Tensor:
        # A finite product past float32 must saturate too.
        largest = torch.finfo(torch.float32).max
        scaled = (x.float() * s).clamp(-largest, largest).where(x.isfinite(), x.float())
        rest = linear_mm_config, gemm_input_role, axiswise_dim
        return Float8TrainingTensor(cast(scaled, float8_dtype), s.detach(), x.dtype, *rest)

    return _straight_through(hp_tensor, encoded)


def hp_tensor_to_float8_dynamic(
    hp_tensor: Tensor,
    float8_dtype: torch.dtype,
    linear_mm_config: LinearMMConfig | None,
    reduce_amax: bool = False,
    gemm_input_role: GemmInputRole = GemmInputRole.INPUT,
    device_mesh: DeviceMesh | None = None,
    scaling_granularity: ScalingGranularity = ScalingGranularity.TENSORWISE,
    axiswise_dim: int | None = None,
    round_scales_to_power_of_2: bool = False,
) -> Tensor:
    """The same, with the scale of `tensor_to_scale`."""
    axis = get_maybe_axiswise_dim(axiswise_dim, scaling_granularity)
    rule = scaling_granularity, axis, round_scales_to_power_of_2
    scale = tensor_to_scale(hp_tensor, float8_dtype, reduce_amax, device_mesh, *rule)
    return hp_tensor_and_scale_to_float8(
        hp_tensor, scale, float8_dtype, linear_mm_config, gemm_input_role, axis
    )


def fp8_tensor_statistics(
    tensor: Float8TrainingTensor, float8_dtype: torch.dtype
) -> tuple[int, int]:
    """How many codes are zero, and how many are the format's largest."""
    check_dtype("float8_dtype", float8_dtype, FP8_DTYPES)
    sizes = tensor._data.float().abs()
    return int((sizes == 0).sum()), int((sizes == FORMATS[float8_dtype].max_value).sum())


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, function: Callable[[Any], Tensor]) -> Tensor:
        return function(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def _straight_through(x: Tensor, function: Callable[[Any], Tensor]) -> Tensor:
    result: Tensor = _StraightThrough.apply(x, function)
    return result


def _decoded(x: Float8TrainingTensor) -> Tensor:
    return (x._data.float() / x._scale).to(x._orig_dtype)


def _check_scale(scale: Tensor, data: Tensor, axis: int | None) -> None:
    check_tensor_on("scale", scale, (torch.float32,), "the data", data.device)
    if axis not in (None, 0, -1):
        raise ValueError(f"axiswise_dim must be None, 0 or -1; got {axis!r}.")
    if scale.numel() == 1 and scale.ndim <= max(data.ndim, 1):
        return
    needed = None if axis is None else _reduced(data.shape, axis)
    if scale.shape != needed:
        shapes = "one element" if needed is None else f"shape {needed} or one element"
        raise ValueError(
            f"scale must have {shapes} with axiswise_dim={axis}; got {tuple(scale.shape)}."
        )


def _reduced(shape: Sequence[int], axis: int) -> tuple[int, ...]:
    return (1, *shape[1:]) if axis == 0 else (*shape[:-1], 1)


def _like(
    x: Float8TrainingTensor, data: Tensor, scale: Tensor, axis: int | None
) -> Float8TrainingTensor:
    rest = x._orig_dtype, x._linear_mm_config, x._gemm_input_role
    return Float8TrainingTensor(data, scale, *rest, axis)


def _same(func: Any, x: Float8TrainingTensor, **options: Any) -> Tensor:
    return _like(x, func(x._data, **options), func(x._scale), x._axiswise_dim)


def _transposed(func: Any, x: Float8TrainingTensor, *axes: int) -> Tensor:
    data, axis = func(x._data, *axes), x._axiswise_dim
    if axis is None or x.ndim < 2 or (axes and (axes[0] - axes[1]) % x.ndim == 0):
        return _like(x, data, x._scale, axis)
    if x.ndim > 2:
        raise RuntimeError("Only a matrix can be transposed under an axiswise scale.")
    return _like(x, data, x._scale.t(), -1 - axis)


def _reshaped(func: Any, x: Float8TrainingTensor, shape: Sequence[int]) -> Tensor:
    data, axis = func(x._data, shape), x._axiswise_dim
    if axis is None:
        return _like(x, data, x._scale.reshape(()), None)
    if data.ndim == 0 or data.shape[axis] != x.shape[axis]:
        raise RuntimeError(
            f"The axis that shares a scale, {axis}, must keep its size; got shape "
            f"{tuple(data.shape)} for {tuple(x.shape)}."
        )
    scale = x._scale.expand(_reduced(x.shape, axis)).reshape(_reduced(data.shape, axis))
    return _like(x, data, scale, axis)


def _parts(func: Any, x: Float8TrainingTensor, *args: Any) -> Tensor | list[Tensor]:
    _check_one_scale([x])
    data, scale = func(x._data, *args), x._scale
    if isinstance(data, Tensor):
        return _like(x, data, scale, None)
    return [_like(x, each, scale, None) for each in data]


def _joined(func: Any, parts: Sequence[Float8TrainingTensor], *args: int) -> Tensor:
    _check_one_scale(parts)
    data = func([each._data.view(torch.uint8) for each in parts], *args)
    return _like(parts[0], data.view(parts[0]._data.dtype), parts[0]._scale, None)


def _put(
    func: Any,
    x: Float8TrainingTensor,
    indices: Any,
    values: Float8TrainingTensor,
    accumulate: bool = False,
) -> Tensor:
    _check_one_scale([x, values])
    if accumulate:
        raise RuntimeError("accumulate must be False: codes cannot be added.")
    func(x._data.view(torch.uint8), indices, values._data.view(torch.uint8))
    return x


def _copy(func: Any, target: Tensor, source: Tensor, *args: bool) -> Tensor:
    if isinstance(target, Float8TrainingTensor):
        # Its views share the scale, so that cannot change.
        _check_one_scale([target, source])
        assert isinstance(source, Float8TrainingTensor)
        func(target._data, source._data, *args)
    else:
        assert isinstance(source, Float8TrainingTensor)
        func(target, _decoded(source), *args)
    return target


def _product(func: Any, a: Tensor, b: Tensor) -> Tensor:
    if not (isinstance(a, Float8TrainingTensor) and isinstance(b, Float8TrainingTensor)):
        raise TypeError("Both operands of a product must be Float8TrainingTensors, or neither.")
    if a._linear_mm_config != b._linear_mm_config:
        raise ValueError(
            "Both operands must have the same linear_mm_config; "
            f"got {a._linear_mm_config} and {b._linear_mm_config}."
        )
    if any(
        each._axiswise_dim == axis and each._scale.numel() > 1 for each, axis in ((a, 0), (b, -1))
    ):
        raise ValueError(
            "axiswise_dim must be the axis of the sum: -1 on the left, 0 on the right."
        )
    return addmm_float8_unwrapped(a._data, a._scale, b._data, b._scale, a._orig_dtype)


def _check_one_scale(tensors: Sequence[Tensor]) -> None:
    """It waits for the device if the scales are different tensors."""
    first = tensors[0]
    for each in tensors:
        if not (
            isinstance(first, Float8TrainingTensor)
            and isinstance(each, Float8TrainingTensor)
            and each._axiswise_dim is None
            and each._data.dtype == first._data.dtype
            and (each._scale is first._scale or bool(each._scale == first._scale))
        ):
            raise RuntimeError(
                "Codes can be cut, joined or copied only among Float8TrainingTensors that have the "
                "same format and the same tensorwise scale."
            )


_OPERATORS: dict[Any, Callable[..., Any]] = {
    aten.detach.default: _same,
    aten.clone.default: _same,
    aten.t.default: _transposed,
    aten.transpose.int: _transposed,
    aten.view.default: _reshaped,
    aten._unsafe_view.default: _reshaped,
    aten.slice.Tensor: _parts,
    aten.split.Tensor: _parts,
    aten.cat.default: _joined,
    aten.index_put_.default: _put,
    aten.copy_.default: _copy,
    aten.mm.default: _product,
}

"""QTensor: FP8 codes with their scales."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from fp8kit import preshuffle
from fp8kit.blocks import (
    Block,
    block_extents,
    block_max,
    checked_block,
    checked_scale,
    scale_shape,
    spread,
    transposed_block,
)
from fp8kit.checks import FLOAT_DTYPES, check_dtype, check_tensor
from fp8kit.encoding import (
    decode,
    encode_quotient,
    finite_magnitudes,
    is_usable_scale,
    round_up_to_power_of_two,
    scale_for,
    scaled_values,
    wide_scale,
)
from fp8kit.formats import E8M0, FORMATS, FP8_DTYPES, SMALLEST_SCALE, Format, dtype_name, format_of


class QTensor:
    """FP8 `data` and `scale`, standing for `data * scale`, with one scale for each `block`.

    Scales are float32 or `torch.float8_e8m0fnu`. The latter, in blocks of (1, 32), makes it MXFP8.
    It is a pytree node, not a Tensor. `shape` is needed only for preshuffled data that is padded.

    For `data` of [..., R, C], the scales have these shapes, or one element, and any strides:

        "tensor"  []
        "row"     [..., R, 1]
        "column"  [..., 1, C]
        "outer"   [D0, 1, ..., 1]
        (r, c)    [..., ceil(R / r), ceil(C / c)]

    The E8M0 byte e stands for 2^(e - 127), and 255 for NaN. Any block may have such scales, but
    only (1, 32) is multiplied without a float32 copy of them.
    """

    def __init__(
        self,
        data: Tensor,
        scale: Tensor,
        block: Block,
        *,
        preshuffled: bool = False,
        shape: Sequence[int] | None = None,
    ) -> None:
        check_tensor("data", data, FP8_DTYPES)
        if preshuffled or shape is not None:
            shape = tuple(data.shape if shape is None else shape)
            stored = preshuffle.padded_shape(shape) if preshuffled else shape
            if data.shape != stored:
                raise ValueError(
                    f"data must have shape {stored} for shape={shape} and "
                    f"preshuffled={preshuffled}; got {tuple(data.shape)}."
                )
        self.data = data
        self.block = checked_block(block)
        self.preshuffled = preshuffled
        self._unpadded_shape = shape if preshuffled else None
        self.scale = checked_scale(scale, self.block, self.shape, data.device)

    @property
    def shape(self) -> torch.Size:
        return self.data.shape if self._unpadded_shape is None else torch.Size(self._unpadded_shape)

    @property
    def ndim(self) -> int:
        return self.data.ndim

    @property
    def dtype(self) -> torch.dtype:
        return self.data.dtype

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def mT(self) -> QTensor:
        """The last two dimensions swapped, with the block to match. A view unless preshuffled."""
        if self.ndim < 2:
            raise ValueError(f"mT needs 2 or more dimensions; got shape {tuple(self.shape)}.")
        block = transposed_block(self.block, self.ndim)
        scale = self.scale if block == "tensor" else self.scale.mT
        return QTensor(self.unshuffle().data.mT, scale, block)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """`data * scale`. A finite code that `dtype` cannot hold becomes its largest value."""
        check_dtype("dtype", dtype, FLOAT_DTYPES)
        extents = block_extents(self.block, self.shape)
        return scaled_values(self.unshuffle().data, self.scale, extents, dtype)

    def to(self, device: torch.device | str | int) -> QTensor:
        """The same codes and scales on another device."""
        if not isinstance(device, (torch.device, str, int)):
            raise TypeError(
                f"device must be a torch.device, a string or an index; got {device!r}. "
                "To change the type, use to_format or dequantize."
            )
        data, scale = self.data.to(device), self.scale.to(device)
        return QTensor(data, scale, self.block, preshuffled=self.preshuffled, shape=self.shape)

    def to_format(self, dtype: torch.dtype) -> QTensor:
        """The same values in another format.

        Scales move by powers of two, so a value is rounded, to the nearest, only if the format
        lacks it. Infinity becomes NaN. Between an OCP format and its FNUZ twin the bytes stay, and
        the scale doubles or halves. A FNUZ block with a code that the twin lacks, such as 240,
        keeps its scale instead, and OCP then lacks only the odd multiples of FNUZ's smallest value.
        Between E4M3 and E5M2 a power of two fits each block to the range.
        """
        source, target = FORMATS[self.dtype], format_of(dtype)
        if source is target:
            return self
        if self.preshuffled:
            return self.unshuffle().to_format(dtype).preshuffle()
        codes, scale = decode(self.data), wide_scale(self.scale)
        amax = self._block_max(finite_magnitudes(codes))
        factor = _scale_factor(amax, scale, source, target)
        if target.mantissa_bits < source.mantissa_bits and self.scale.dtype != E8M0:
            # Another factor may spare a block all rounding, as it does one of a single magnitude.
            other = scale_for(amax, target)
            spares = self._is_exact(codes, other, target) & ~self._is_exact(codes, factor, target)
            factor = torch.where(spares & is_usable_scale(scale * other), other, factor)
        data = encode_quotient(codes, self._spread(factor), target)
        return QTensor(data, (scale * factor).to(self.scale.dtype), self.block)

    def preshuffle(self) -> QTensor:
        """The codes in AITER's (16, 16) layout, padded with zeros where the shape needs it."""
        if self.preshuffled:
            return self
        data = preshuffle.shuffle(self.data)
        return QTensor(data, self.scale, self.block, preshuffled=True, shape=self.shape)

    def unshuffle(self) -> QTensor:
        """The codes in ordinary order."""
        if not self.preshuffled:
            return self
        return QTensor(preshuffle.unshuffle(self.data, self.shape), self.scale, self.block)

    def __repr__(self) -> str:
        layout = ", preshuffled=True" if self.preshuffled else ""
        layout += ", scale_dtype=e8m0fnu" if self.scale.dtype == E8M0 else ""
        return (
            f"QTensor(shape={tuple(self.shape)}, dtype={dtype_name(self.dtype)}, "
            f"block={self.block!r}, device='{self.device}'{layout})"
        )

    def _spread(self, per_block: Tensor) -> Tensor:
        return spread(per_block, block_extents(self.block, self.shape), self.shape)

    def _block_max(self, values: Tensor) -> Tensor:
        return block_max(values, block_extents(self.block, self.shape)).reshape(self.scale.shape)

    def _is_exact(self, codes: Tensor, factor: Tensor, target: Format) -> Tensor:
        """For each block, whether `target` has all of `codes / factor`, to float32's precision."""
        divisor = self._spread(factor)
        error = decode(encode_quotient(codes, divisor, target)) * divisor / codes - 1
        return self._block_max(finite_magnitudes(error)) < 2.0**-20


def parts_of(tensor: QTensor) -> tuple[Tensor, Tensor, Any]:
    """Its two tensors, and all else about it."""
    return tensor.data, tensor.scale, (tensor.block, tensor._unpadded_shape)


def from_parts(data: Tensor, scale: Tensor, layout: Any) -> QTensor:
    """With no checks."""
    tensor = object.__new__(QTensor)
    tensor.data, tensor.scale = data, scale
    tensor.block, tensor._unpadded_shape = layout
    tensor.preshuffled = tensor._unpadded_shape is not None
    return tensor


def matrices_of(stack: QTensor) -> list[QTensor]:
    """Views of the matrices in a stack."""
    block = "tensor" if stack.block == "outer" else stack.block
    scales = stack.scale.expand(len(stack.data)) if stack.block == "tensor" else stack.scale
    return [QTensor(data, scale, block) for data, scale in zip(stack.data, scales, strict=True)]


def with_scale_dtype(tensor: QTensor, dtype: torch.dtype, name: str = "scale") -> QTensor:
    """The same values. To narrow scales, it waits for the device and checks that none changes."""
    data, scale, layout = parts_of(tensor)
    converted = scale.to(dtype)
    if scale.dtype != dtype == E8M0 and not scale.is_meta and not converted.float().equal(scale):
        raise ValueError(f"{name} must hold powers of two for microscaling; some are not.")
    return from_parts(data, converted, layout)


def empty_quantized(
    shape: Sequence[int], block: Block, dtype: torch.dtype, device: torch.device | str
) -> QTensor:
    """Codes to fill in. Scales are 1, which a block without elements keeps."""
    scale = torch.ones(scale_shape(block, shape), dtype=torch.float32, device=device)
    return QTensor(torch.empty(tuple(shape), dtype=dtype, device=device), scale, block)


def _scale_factor(amax: Tensor, scale: Tensor, source: Format, target: Format) -> Tensor:
    """The power of two by which each scale grows, and its block's codes, up to `amax`, shrink."""
    if source.kind == target.kind:
        twin = 2.0 ** (target.bias - source.bias)  # which keeps the bytes
        factor = (twin + twin * (amax > twin * target.max_value)).float()
    else:
        factor = round_up_to_power_of_two(scale_for(amax, target))
    # The new scale must be normal and finite too.
    least = round_up_to_power_of_two(torch.full_like(amax, SMALLEST_SCALE) / scale.detach().abs())
    factor = torch.maximum(factor, least)
    return factor.masked_fill(~(scale * factor).isfinite(), 1.0)


def _flatten(tensor: QTensor) -> tuple[list[Any], Any]:
    data, scale, layout = parts_of(tensor)
    return [data, scale], layout


def _flatten_with_keys(tensor: QTensor) -> tuple[list[tuple[Any, Any]], Any]:
    (data, scale), context = _flatten(tensor)
    return [(pytree.GetAttrKey("data"), data), (pytree.GetAttrKey("scale"), scale)], context


def _unflatten(leaves: Iterable[Any], context: Any) -> QTensor:
    data, scale = leaves  # tree_map may put anything in their place
    return from_parts(data, scale, context)


pytree.register_pytree_node(
    QTensor,
    _flatten,
    _unflatten,
    serialized_type_name="fp8kit.QTensor",
    flatten_with_keys_fn=_flatten_with_keys,
)
torch.serialization.add_safe_globals([QTensor])

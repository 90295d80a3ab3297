"""The weight that a layer sees after an FP8 all-gather."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fp8kit.nn.distributed.shard_codes import encoding_for
from fp8kit.nn.inputs import weight_block_of
from fp8kit.recipes import Recipe, TrainingRules
from fp8kit.scales import Scaling
from fp8kit.tensor import QTensor

_aten = torch.ops.aten

_ALIASES = {_aten.alias.default, _aten.detach.default}
_RESHAPES = {_aten.as_strided.default, _aten.view.default}
_TRANSPOSES = {_aten.t.default, _aten.transpose.int, _aten.permute.default}
_READ_ONLY_THE_SHAPE = {
    _aten.empty_like.default,
    _aten.ones_like.default,
    _aten.zeros_like.default,
    _aten.new_empty.default,
    _aten.new_empty_strided.default,
    _aten.new_full.default,
    _aten.new_ones.default,
    _aten.new_zeros.default,
}


class GatheredWeight(Tensor):
    """FP8 `codes` and their `scale`, which report a float dtype and receive a float gradient.

    `codes` is [..., N, K] whichever way the weight is turned. Reading its values raises, since
    dequantised ones in their place would silently change an embedding, say.
    """

    codes: Tensor
    scale: Tensor
    scaling: Scaling  # not a Recipe, which Dynamo cannot read from a view that it made
    transposed: bool

    def __new__(
        cls, codes: Tensor, scale: Tensor, scaling: Scaling, transposed: bool, dtype: torch.dtype
    ) -> GatheredWeight:
        *experts, rows, cols = codes.shape
        shape = (*experts, cols, rows) if transposed else codes.shape
        weight: GatheredWeight = Tensor._make_wrapper_subclass(
            cls, shape, dtype=dtype, device=codes.device
        )
        return weight

    def __init__(
        self, codes: Tensor, scale: Tensor, scaling: Scaling, transposed: bool, dtype: torch.dtype
    ) -> None:
        self.codes, self.scale, self.scaling, self.transposed = codes, scale, scaling, transposed

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        weight, kwargs = args[0], kwargs or {}
        if func in _READ_ONLY_THE_SHAPE:
            like = weight.scale.new_empty((), dtype=weight.dtype).expand(weight.shape)
            return func(like, *args[1:], **kwargs)
        if func in _ALIASES or (func in _RESHAPES and _changes_nothing(weight, *args[1:])):
            return _view_of(weight, weight.transposed)
        if func in _TRANSPOSES and _swaps_last_axes(func, weight.ndim, args[1:]):
            return _view_of(weight, not weight.transposed)
        # In inference mode, operators such as mT arrive whole.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        raise RuntimeError(
            f"{func} needs the values of a weight that FSDP2 gathered in FP8, which only "
            "fp8kit's linear, grouped_linear and fused_moe can use. Leave this layer out with "
            "skip, or convert the model with fp8_all_gather=False."
        )

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["codes", "scale"], (self.scaling, self.transposed, self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: Any, *_: Any) -> Tensor:
        return GatheredWeight(inner["codes"], inner["scale"], *context)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"GatheredWeight(shape={tuple(self.shape)}, dtype={self.dtype}, {self.scaling})"


def gathered_codes(
    weight: GatheredWeight, recipe: Recipe, dtype: torch.dtype, rules: TrainingRules
) -> QTensor:
    """The codes that a layer with these settings would have made itself."""
    held = weight.scaling, weight.transposed
    needed = encoding_for(recipe, dtype, rules).scaling(dtype), False
    if held != needed:
        raise ValueError(
            f"weight was gathered as {held}, but this call needs {needed}. "
            "Convert the model with the settings that its layers use."
        )
    return QTensor(weight.codes, weight.scale, weight_block_of(weight, recipe.weight_block))


def _view_of(base: GatheredWeight, transposed: bool) -> Tensor:
    # PyTorch ties a view's version counter to its base's, so both need the same mode.
    with torch.inference_mode(base.is_inference()):
        return GatheredWeight(base.codes, base.scale, base.scaling, transposed, base.dtype)


def _changes_nothing(weight: Tensor, shape: Any, stride: Any = None, offset: Any = None) -> bool:
    same_stride = stride is None or tuple(stride) == weight.stride()
    return tuple(shape) == weight.shape and same_stride and not offset


def _swaps_last_axes(func: Any, ndim: int, arguments: Any) -> bool:
    if func is _aten.permute.default:
        return [axis % ndim for axis in arguments[0]] == [*range(ndim - 2), ndim - 1, ndim - 2]
    return func is _aten.t.default or {axis % ndim for axis in arguments} == {ndim - 2, ndim - 1}

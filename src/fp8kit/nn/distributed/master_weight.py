"""A high-precision weight that hands FSDP2 its FP8 codes to gather."""

from __future__ import annotations

import copy
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import return_and_correct_aliasing

from fp8kit.nn.distributed.gathered_weight import GatheredWeight
from fp8kit.nn.distributed.local_parts import local_part
from fp8kit.nn.distributed.shard_codes import Encoding, encode_shard
from fp8kit.ops.quantize.transpose import transpose

_aten = torch.ops.aten

# What FSDP2, DTensor and Module.to do to a weight on the way to a shard. Other results are plain.
_KEEP_THE_MARK = {
    _aten._pin_memory.default,
    _aten._to_copy.default,
    _aten.as_strided.default,
    _aten.clone.default,
    _aten.constant_pad_nd.default,
    _aten.detach.default,
    _aten.empty_like.default,
    _aten.new_zeros.default,
    _aten.slice.Tensor,
    _aten.split.Tensor,
    _aten.view.default,
}
# In inference mode these arrive whole.
_MADE_OF_THOSE = {_aten.narrow, _aten.pin_memory, _aten.to}


class MasterWeight(Tensor):
    """Acts as `plain`. FSDP2 looks for its two hooks on a shard."""

    plain: Tensor
    encoding: Encoding

    def __new__(cls, plain: Tensor, encoding: Encoding) -> MasterWeight:
        weight: MasterWeight = Tensor._make_wrapper_subclass(
            cls,
            plain.shape,
            strides=plain.stride(),
            storage_offset=plain.storage_offset(),
            dtype=plain.dtype,
            device=plain.device,
        )
        return weight

    def __init__(self, plain: Tensor, encoding: Encoding) -> None:
        self.plain, self.encoding = plain, encoding

    def fsdp_pre_all_gather(
        self, mesh: Any, whole_shape: torch.Size, whole_stride: Any, module: Any, policy: Any
    ) -> tuple[tuple[Tensor, ...], Any]:
        # Rounded first, as the weight is that a layer gets from FSDP2 without this hook.
        shard = self.plain.to(policy.param_dtype or self.dtype)
        codes, scale, is_whole_scale = encode_shard(shard, whole_shape, self.encoding, mesh)
        sent = codes.view(torch.uint8)  # gloo refuses FP8 types
        if is_whole_scale:
            return (sent,), (whole_shape, codes.dtype, scale)
        return (sent, scale.contiguous()), (whole_shape, codes.dtype, None)

    def fsdp_post_all_gather(
        self, gathered: tuple[Tensor, ...], notes: Any, dtype: torch.dtype, *, out: Any = None
    ) -> tuple[Tensor, tuple[Tensor, ...]] | None:
        """The first call makes the weight, and names what FSDP2 must free besides `gathered`.

        Later calls refill it in place, as `out`, because a backward pass may hold its tensors.
        """
        whole_shape, fp8_dtype, whole_scale = notes
        codes = gathered[0].view(-1)[: whole_shape.numel()].view(whole_shape).view(fp8_dtype)
        scale = gathered[1] if whole_scale is None else whole_scale
        if whole_scale is not None and scale.is_cuda:  # it was made on FSDP2's copy-in stream
            scale.record_stream(torch.cuda.current_stream(scale.device))
        if self.encoding.transposed:  # the FP8 units need K contiguous
            turned = transpose(codes, scale, self.encoding.stored_block(self), fp8_dtype)
            gathered[0].untyped_storage().resize_(0)
            codes, scale = turned.data, turned.scale
        if out is None:
            scale = scale.clone(memory_format=torch.contiguous_format)
            owned = (codes, scale) if self.encoding.transposed else (scale,)
            scaling = self.encoding.scaling(codes.dtype)
            return GatheredWeight(codes, scale, scaling, self.encoding.transposed, dtype), owned
        # Through .data, or that backward pass would refuse them as changed.
        weight = local_part(out)
        weight.scale.data.copy_(scale)
        if self.encoding.transposed:
            weight.codes.data.view(torch.uint8).copy_(codes.view(torch.uint8))
        return None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func.overloadpacket in _MADE_OF_THOSE:
            return func.decompose(*args, **kwargs)
        plain_args, plain_kwargs = pytree.tree_map_only(cls, lambda x: x.plain, (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
        if torch.Tag.inplace_view in func.tags:  # the shape changed, so ours must too
            return return_and_correct_aliasing(func, args, kwargs, result)
        if func in _KEEP_THE_MARK:
            # PyTorch ties a view's version counter to its base's, so both need the same mode.
            with torch.inference_mode(args[0].is_inference()) if func.is_view else nullcontext():
                return pytree.tree_map_only(Tensor, lambda x: cls(x, args[0].encoding), result)
        return args[0] if args and result is plain_args[0] else result

    def __tensor_flatten__(self) -> tuple[list[str], Encoding]:
        return ["plain"], self.encoding

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], encoding: Encoding, *_: Any) -> Tensor:
        return MasterWeight(inner["plain"], encoding)

    @property
    def data(self) -> Tensor:
        return self.plain.data

    @data.setter
    def data(self, value: Tensor) -> None:
        replacement = MasterWeight(value.data, self.encoding)
        Tensor.data.__set__(self, replacement)  # type: ignore[attr-defined]
        self.plain = replacement.plain

    def data_ptr(self) -> int:
        return self.plain.data_ptr()

    def untyped_storage(self) -> Any:
        if type(self.plain) is not Tensor or self.is_meta:
            return super().untyped_storage()
        # The same memory in another object: Dynamo fails on a wrapper that shares its content's.
        return self.plain.untyped_storage()[:]

    def share_memory_(self) -> Tensor:
        self.plain.share_memory_()
        return self

    def numpy(self, *, force: bool = False) -> Any:
        return self._as_plain().numpy(force=force)

    def tolist(self) -> Any:
        return self.plain.tolist()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        clone = MasterWeight(self.plain.clone(), self.encoding).requires_grad_(self.requires_grad)
        clone.__dict__.update(copy.deepcopy(self._attributes(), memo))
        return clone

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Only a pickled module keeps its marks; any other file must load without fp8kit."""
        if not isinstance(self, torch.nn.Parameter):
            return self._as_plain().__reduce_ex__(protocol)
        return _unpickled, (self.plain, self.encoding, self.requires_grad, self._attributes())

    def __repr__(self) -> str:  # type: ignore[override]
        return f"MasterWeight({self.plain})"

    def _as_plain(self) -> Tensor:
        return self.plain.detach().requires_grad_(self.requires_grad)

    def _attributes(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name not in ("plain", "encoding")}


def _unpickled(
    plain: Tensor, encoding: Encoding, requires_grad: bool, attributes: dict[str, Any]
) -> Tensor:
    weight = MasterWeight(plain, encoding).requires_grad_(requires_grad)
    weight.__dict__.update(attributes)
    return weight

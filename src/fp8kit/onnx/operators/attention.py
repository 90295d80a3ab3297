"""Attention and rotary position embeddings."""

from __future__ import annotations

import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8kit.onnx.graph import Node
from fp8kit.onnx.operators.arguments import wants
from fp8kit.onnx.operators.context import Context
from fp8kit.onnx.operators.dtypes import at_least_float32
from fp8kit.onnx.operators.indexing import gather
from fp8kit.onnx.operators.registry import operator
from fp8kit.onnx.operators.windows import padded
from fp8kit.onnx.runtime.narrowing import narrowed_mask


def _by_head(x: Tensor, heads: int) -> Tensor:
    """As (batch, heads, tokens, head size)."""
    if x.ndim == 4:
        return x
    if x.ndim != 3 or heads < 1:
        raise ValueError(
            f"An input needs 4 axes, or 3 and a number of heads; got shape {tuple(x.shape)} and "
            f"{heads} heads."
        )
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).transpose(1, 2)


def _like_input(y: Tensor, x: Tensor) -> Tensor:
    return (y if x.ndim == 4 else y.transpose(1, 2).flatten(2)).to(x.dtype)


@operator("Attention", wide_inputs=(3,), ignores=("softmax_precision",))
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    node: Node,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The softmax is in float32 at least."""
    q = _by_head(query, q_num_heads)
    keys, values = _by_head(key, kv_num_heads), _by_head(value, kv_num_heads)
    earlier = 0 if lengths is None else lengths.view(-1, 1, 1, 1) - q.shape[2]
    if past_key is not None and past_value is not None and lengths is None:
        earlier = past_key.shape[2]
        keys, values = torch.cat([past_key, keys], 2), torch.cat([past_value, values], 2)
    elif past_key is not None or past_value is not None:
        raise ValueError("past_key and past_value come together, and without nonpad_kv_seqlen.")
    if q.shape[1] % keys.shape[1]:
        raise ValueError(f"{q.shape[1]} query heads cannot share {keys.shape[1]} key heads.")
    k, v = (_shared(each, q.shape[1]).to(q.dtype) for each in (keys, values))
    scale = 1 / math.sqrt(q.shape[3]) if scale is None else scale
    ahead = 0 if is_causal else right_window_size
    staged = bool(softcap) or wants(node, 3)

    plain = mask is None and lengths is None and past_key is None and left_window_size < 0
    if plain and ahead <= 0 and not staged:
        y = F.scaled_dot_product_attention(q, k, v, is_causal=ahead == 0, scale=scale)
        return _like_input(y, query), keys, values, None
    bias = _bias(q, k.shape[2], mask, lengths, earlier, left_window_size, ahead)
    blind = bias.isneginf().all(-1, keepdim=True)
    if bias.dtype != q.dtype and bias.numel() and not staged:
        bias, factors = narrowed_mask(bias.masked_fill(blind, 0), q.dtype)
        q, mask = q * factors, None
    # The fused kernels rescale scores, which would turn a mask of the lowest float32 into -inf.
    if staged or (mask is not None and mask.is_floating_point() and q.dtype != torch.float16):
        scores = at_least_float32(q) @ at_least_float32(k).mT * scale
        capped = (scores / softcap).tanh() * softcap if softcap > 0 else scores
        stages = [scores, capped, capped + bias]
        stages.append(stages[2].softmax(-1).masked_fill(blind, 0))
        y = stages[3] @ at_least_float32(v)
        return _like_input(y, query), keys, values, stages[qk_matmul_output_mode].to(q.dtype)
    y = F.scaled_dot_product_attention(q, k, v, bias.to(q.dtype), scale=scale)
    return _like_input(y.masked_fill(blind, 0), query), keys, values, None


def _shared(x: Tensor, heads: int) -> Tensor:
    return x[:, :, None].expand(-1, -1, heads // x.shape[1], -1, -1).flatten(1, 2)


def _bias(
    q: Tensor,
    keys: int,
    mask: Tensor | None,
    lengths: Tensor | None,
    earlier: Tensor | int,
    behind: int,
    ahead: int,
) -> Tensor:
    """What is added to the scores. A query sees `behind` and `ahead` keys, or all if negative.

    It has the type of `q`, unless that would narrow a float32 mask.
    """
    bias = q.new_zeros(1, 1, q.shape[2], keys)
    if mask is not None:
        if mask.dtype == torch.bool:
            mask = torch.where(mask, 0, -math.inf).to(q.dtype)
        elif mask.dtype != torch.float32 or q.dtype == torch.float64:
            mask = mask.to(q.dtype)
        bias = bias + padded(mask, [0], [max(0, keys - mask.shape[-1])], -math.inf)
    places = torch.arange(keys, device=q.device)
    own = torch.arange(q.shape[2], device=q.device)[:, None] + earlier
    if behind >= 0:
        bias = torch.where(places < own - behind, -math.inf, bias)
    if ahead >= 0:
        bias = torch.where(places > own + ahead, -math.inf, bias)
    if lengths is not None:
        bias = torch.where(places >= lengths.view(-1, 1, 1, 1), -math.inf, bias)
    return bias


@operator("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    node: Node,
    context: Context,
) -> Tensor:
    heads = _by_head(x, num_heads)
    width = rotary_embedding_dim or heads.shape[3]
    if not 2 * cos.shape[-1] == 2 * sin.shape[-1] == width:
        raise ValueError(
            f"RotaryEmbedding needs {width // 2} cosines and sines for each position; got shapes "
            f"{tuple(cos.shape)} and {tuple(sin.shape)}."
        )
    if positions is not None:
        cos, sin = (gather(each, positions, node=node, context=context) for each in (cos, sin))
    cos, sin = cos.unsqueeze(-3), sin.unsqueeze(-3)
    pair_axis, pairs = (-1, (-1, 2)) if interleaved else (-2, (2, -1))
    first, second = heads[..., :width].unflatten(-1, pairs).unbind(pair_axis)
    turned = torch.stack([cos * first - sin * second, sin * first + cos * second], pair_axis)
    return _like_input(torch.cat([turned.flatten(-2), heads[..., width:]], -1), x)

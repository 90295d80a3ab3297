"""DeepSeek's sparse attention in PyTorch, for one request at a time. vLLM has none for a CPU.

The model, its indexer's projections and the weights that latent attention absorbs stay vLLM's.
The indexer's queries and keys stay in float, as in transformers.
"""

import math

import torch
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.attention.mla_attention import MLACommonBackend
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
from vllm.model_executor.models import deepseek_v2
from vllm.v1.attention.backends.mla.cpu_mla import CPUMLABackend


def install():
    build = MLAAttention.__init__

    def build_dense(layer, *arguments, **options):
        build(layer, *arguments, **options | {"use_sparse": False})
        layer.impl.record_logical_topk_ready = lambda: None
        layer.chosen = options["topk_indices_buffer"]

    MLAAttention.__init__, MLAAttention.forward = build_dense, attend
    SparseAttnIndexer.forward_native = choose
    deepseek_v2.DeepseekV32IndexerCache.get_kv_cache_config = lambda *_: None
    deepseek_v2.DeepseekV32IndexerCache.get_attn_backend = lambda _: CPUMLABackend
    MLACommonBackend.supports_head_size = staticmethod(lambda _: True)  # none of its kernels runs
    deepseek_v2.per_token_group_quant_fp8 = lambda q, *_, **__: (q, torch.ones(len(q)))


def with_earlier(layer, new):
    """The keys so far, and which of them each new token may see."""
    is_request = get_forward_context().attn_metadata is not None
    earlier = getattr(layer, "keys", new[:0]) if is_request and len(new) == 1 else new[:0]
    layer.keys = torch.cat([earlier, new])
    visible = torch.ones(len(new), len(layer.keys), dtype=torch.bool).tril(len(earlier))
    return layer.keys, visible


def choose(indexer, _, queries, keys, weights):
    keys, visible = with_earlier(indexer, keys)
    scores = (
        ((queries @ keys.T).relu() * weights[..., None]).sum(1).masked_fill(~visible, -math.inf)
    )
    best = scores.topk(min(indexer.topk_tokens, len(keys))).indices
    indexer.topk_indices_buffer[: len(best)] = best[:, :1]
    indexer.topk_indices_buffer[: len(best), : best.shape[1]] = best


def attend(layer, queries, latents, rotated, **_):
    keys, visible = with_earlier(layer, torch.cat([latents, rotated[:, 0]], 1))
    visible &= torch.zeros_like(visible).scatter(1, layer.chosen[: len(queries)].long(), True)
    plain, rotated = queries.transpose(0, 1).split([layer.qk_nope_head_dim, rotated.shape[2]], 2)
    scores = torch.cat([plain @ layer.W_UK_T, rotated], 2) @ keys.T * layer.scale
    mixed = scores.masked_fill(~visible, -math.inf).softmax(2) @ keys[:, : layer.kv_lora_rank]
    return (mixed @ layer.W_UV).transpose(0, 1).flatten(1)

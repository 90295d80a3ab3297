"""A transformers Llama or Qwen3-MoE with random weights, and the timed steps of generation."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers
from torch import Tensor

from fp8kit.blocks import ceil_div

Step = Callable[[], Tensor]  # gives the logits of each sequence's last token

_CACHE_ALIGNMENT = 64  # attention kernels pad a mask of another length on every call
_ATTENTION_GAIN = 1.5


def random_model(sizes: Mapping[str, int], device: torch.device) -> Any:
    """In bfloat16, scaled so that an error in the logits does not depend on width or depth.

    With transformers' own initialisation, 32 layers amplify rounding until no check is possible.
    """
    options: dict[str, Any] = {**sizes, "attn_implementation": "sdpa", "eos_token_id": 2}
    config: Any = (
        transformers.Qwen3MoeConfig(**options, norm_topk_prob=True)
        if "num_experts" in sizes
        else transformers.LlamaConfig(**options)
    )
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # All layers together add about as much to the residual stream as the embedding does.
    residual_gain = 1 / math.sqrt(config.num_hidden_layers)
    gains = {
        "q_proj": _ATTENTION_GAIN,  # so that attention is not an even average, which hides faults
        "o_proj": 3 * residual_gain,
        # Experts are averaged, which would leave them too small a part for a fault to show.
        "down_proj": residual_gain * math.sqrt(sizes.get("num_experts_per_tok", 1)),
    }
    generator = torch.Generator(device).manual_seed(0)
    model.requires_grad_(False).eval()
    model.get_input_embeddings().weight.normal_(generator=generator)
    for name, weight in model.named_parameters():
        layer = name.removesuffix(".weight").rpartition(".")[2]
        if layer == "q_norm":  # which would undo the gain of q_proj
            weight.fill_(_ATTENTION_GAIN)
        elif weight.ndim > 1 and layer != "embed_tokens":
            gain = gains.get(layer, 1)
            weight.normal_(std=gain / math.sqrt(weight.shape[-1]), generator=generator)
    # The end of text never has the top logit, so `generate` gives all the tokens it is asked for.
    model.lm_head.weight[config.eos_token_id] = 0
    model.generation_config.pad_token_id = config.eos_token_id
    return model


def last_logits(model: Any, tokens: Tensor, cache: Any = None) -> Tensor:
    # The cache goes by position, because releases of transformers differ in its name.
    output = model(tokens, None, None, cache, use_cache=cache is not None, logits_to_keep=1)
    logits: Tensor = output.logits[:, -1]
    return logits


def generation_error(model: Any, prompt: Tensor, new_tokens: int, generated: Tensor) -> float:
    """How far the worst new token lies below `model`'s own choice after the same tokens.

    That choice scores 0 and a random token about 1. Equal tokens cannot be asked for, because
    rounding decides between close logits.
    """
    batch, seen = prompt.shape
    if generated.shape != (batch, seen + new_tokens) or not generated[:, :seen].equal(prompt):
        return math.inf
    logits = model(generated[:, :-1], use_cache=False, logits_to_keep=new_tokens).logits.float()
    top, chosen = logits.amax(2), logits.gather(2, generated[:, seen:, None])[..., 0]
    return float(((top - chosen) / (top - logits.mean(2))).max())


def dynamic_cache(model: Any, past: Tensor) -> Any:
    """The cache that `generate` uses by default, after it has seen `past`."""
    cache = transformers.DynamicCache(config=model.config)
    last_logits(model, past, cache)
    return cache


def static_cache(model: Any, past: Tensor, new_tokens: int) -> Any:
    """The cache that `generate` uses when it compiles, with room for `new_tokens` after `past`."""
    config, (batch, seen) = model.config, past.shape
    length = ceil_div(seen + new_tokens, _CACHE_ALIGNMENT) * _CACHE_ALIGNMENT
    cache = transformers.StaticCache(config=config, max_cache_len=length)
    cache.early_initialization(
        batch, config.num_key_value_heads, config.head_dim, model.dtype, past.device
    )
    if seen:
        last_logits(model, past, cache)
    return cache


def eager_step(model: Any, tokens: Tensor, cache: Any) -> Step:
    def step() -> Tensor:
        logits = last_logits(model, tokens, cache)
        cache.crop(-tokens.shape[1])
        return logits

    return step


def compiled_step(model: Any, tokens: Tensor, cache: Any) -> Step:
    """The model's forward pass, with one compiled decoder layer that serves for all of them.

    It can be captured in a graph, and leaves the cache as long as it found it.
    """
    decoder, count = model.model, tokens.shape[1]
    lengths = [layer.cumulative_length for layer in cache.layers]
    seen = int(lengths[0])
    positions = torch.arange(seen, seen + count, device=tokens.device)[None]
    mask = None  # a prompt needs none, and `generate` gives it none
    if seen:
        slots = torch.arange(cache.layers[0].max_cache_len, device=tokens.device)
        mask = (slots <= positions.T).expand(len(tokens), 1, -1, -1)
    # On a CPU, compiling takes minutes and says nothing about any GPU.
    run_layer = torch.compile(_run_layer, fullgraph=True, dynamic=False, disable=not tokens.is_cuda)

    def step() -> Tensor:
        states = decoder.embed_tokens(tokens)
        rotation = decoder.rotary_emb(states, positions)
        for layer, layer_cache in zip(decoder.layers, cache.layers, strict=True):
            states = run_layer(layer, states, mask, positions, layer_cache, rotation)
        torch._foreach_sub_(lengths, count)
        logits: Tensor = model.lm_head(decoder.norm(states[:, -1]))
        return logits

    return step


def _run_layer(
    layer: Any, states: Tensor, mask: Tensor | None, positions: Tensor, cache: Any, rotation: Any
) -> Any:
    """`cache` is this layer's alone. Looking it up by index would compile each layer anew."""
    return layer(states, mask, positions, cache, True, rotation)

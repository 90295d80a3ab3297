"""Tiny language models of each family that `prepare_generation` covers."""

import torch
import transformers

_SIZES = {
    "vocab_size": 97,
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
_MIXED = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
_QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.5] * 12,
    "long_factor": [3.0] * 12,
}
FAMILIES = {
    "llama": {"head_dim": 64},
    "mistral": {"sliding_window": 9},
    "mixtral": {"sliding_window": 9, "num_local_experts": 4},
    "qwen2": {**_MIXED, "use_sliding_window": True},
    "qwen2_moe": {**_QWEN_EXPERTS, "shared_expert_intermediate_size": 32},
    "qwen3": {"head_dim": 48},
    "qwen3_moe": {**_QWEN_EXPERTS, "sliding_window": 9, "use_sliding_window": True},
    "gemma": {"head_dim": 32},
    "gemma2": {
        **_MIXED,
        "head_dim": 32,
        "query_pre_attn_scalar": 24,
        "attn_logit_softcapping": 2.0,
    },
    "gemma3_text": {**_MIXED, "head_dim": 32, "query_pre_attn_scalar": 24},
    "phi": {},
    "phi3": {"rope_parameters": _LONG_ROPE, "max_position_embeddings": 8192},
    "phimoe": {"num_local_experts": 4},
    "gpt_oss": {**_MIXED, "head_dim": 32, "num_local_experts": 4, "num_experts_per_tok": 2},
}


def language_model(family="llama", device="cpu", dtype=torch.float32, **options):
    """Every weight matters to its logits, which is not so with transformers' own values."""
    config = transformers.AutoConfig.for_model(
        family, **_SIZES | FAMILIES.get(family, {}) | options
    )
    own = {"attn_implementation": "eager"} if family == "gemma2" else {}  # which alone caps scores
    model = transformers.AutoModelForCausalLM.from_config(config, **own).requires_grad_(False)
    for name, weight in model.named_parameters():
        if weight.ndim == 1 or "bias" in name:
            weight += 0.2 * torch.randn_like(weight)
        else:
            weight.normal_(std=0.5 if "embed" in name else 0.07)
    return model.eval().to(device, dtype)


def prompts(*lengths, device="cpu"):
    """Padded on the left."""
    mask = torch.arange(max(lengths)).flip(0) < torch.tensor(lengths)[:, None]
    tokens = torch.randint(2, _SIZES["vocab_size"], mask.shape) * mask
    return {"input_ids": tokens.to(device), "attention_mask": mask.long().to(device)}


def generate(model, inputs, new_tokens=6, **options):
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True} | options
    return model.generate(**inputs, max_new_tokens=new_tokens, **options)


@torch.no_grad()
def logits_error(model, inputs, output):
    """Of the logits that `generate` used, against the model's own code on the same tokens."""
    count = len(output.logits)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, count - 1), value=1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    tokens = output.sequences[:, :-1]
    own = model(tokens, attention_mask=mask, position_ids=positions).logits[:, -count:]
    return float((torch.stack(output.logits, 1) - own).norm() / own.float().norm())


def cache_of(output):
    return next(value for value in output.values() if isinstance(value, transformers.Cache))

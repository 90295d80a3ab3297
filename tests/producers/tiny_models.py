"""Float models for the producers to quantise, and the check of what fp8kit loads from them."""

import pytest
import torch
import transformers

import fp8kit
from fp8kit.nn.frozen.module import FrozenModule

TOKENS = torch.arange(64).view(2, 32)
_SIZES = {
    "vocab_size": 96,
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
FAMILIES = {
    "llama": {},
    "qwen3_moe": {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
    "mixtral": _EXPERTS,
    "granitemoe": _EXPERTS,
    "gpt_oss": _EXPERTS,
    "llama4_text": {**_EXPERTS, "intermediate_size_mlp": 128},
}
MX = (1, 32)
E5M2_ERROR, FP4_ERROR = 2, 4.5
each_family = pytest.mark.parametrize("family", FAMILIES)


def float_model(family, folder, dtype=torch.float32, **sizes):
    """Loaded from disk, as a user's is. Rows differ in size, so that a wrong scale shows."""
    config = transformers.AutoConfig.for_model(family, **_SIZES | FAMILIES[family] | sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for name, weight in model.named_parameters():
        if "bias" in name:
            weight.normal_(std=0.05)
        elif weight.ndim > 1:
            weight.normal_(std=0.02).mul_(torch.rand(*weight.shape[:-1], 1) + 0.5)
    model.to(dtype).save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def _sorted_values(tensors):
    return torch.cat([each.float().flatten() for each in tensors]).sort().values


def _distance(found, expected):
    return float((found.float() - expected.float()).norm() / expected.float().norm())


@torch.no_grad()
def assert_loads(folder, original, their_weights, inputs, is_static=False, coarseness=1):
    """Producers rename and cut up weights. So their values are compared in any order, and their
    places against the `original` folder's. `coarseness` is their error over that of E4M3."""
    model = fp8kit.from_pretrained(folder, dtype=torch.float32, experts_implementation="fp8kit")
    frozen = [
        (module, name)
        for module in model.modules()
        if isinstance(module, FrozenModule)
        for name in module.weight_names
    ]
    ours = [module.qweight_of(name).dequantize() for module, name in frozen]
    assert torch.equal(_sorted_values(ours), _sorted_values(their_weights))
    assert {
        (module.recipe_of(name).input_block, module.input_scale_of(name) is not None)
        for module, name in frozen
    } == {(inputs, is_static)}

    floats = transformers.AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32)
    assert _distance(model(TOKENS).logits, floats(TOKENS).logits) < 0.12 * coarseness
    state = fp8kit.dequantize_model(model).state_dict()
    errors = [_distance(state[key], each) for key, each in floats.state_dict().items()]
    assert max(errors) < 0.03 * coarseness

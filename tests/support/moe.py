"""Tiny mixtures of experts, and a float64 loop that says what frozen ones should give."""

import torch
import transformers

from fp8kit.check.oracles import oracle

SIZES = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
EVERY_EXPERT = {"num_local_experts": 3, "num_experts_per_tok": 3}  # rounding cannot pick another
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**SIZES),
    "mixtral": lambda: transformers.MixtralConfig(**SIZES, **EVERY_EXPERT),
    "gpt_oss": lambda: transformers.GptOssConfig(**SIZES, **EVERY_EXPERT),
    "gpt2": lambda: transformers.GPT2Config(
        vocab_size=96, n_embd=32, n_layer=1, n_head=2, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0
    ),
}


class OtherExperts(torch.nn.Module):
    """Outside transformers' experts interface, as DBRX's are."""

    def __init__(self):
        super().__init__()
        self.w1 = torch.nn.Parameter(torch.ones(2, 4, 4))


def build(name, device="cpu"):
    return transformers.AutoModelForCausalLM.from_config(CONFIGS[name]()).to(device).eval()


def experts_of(model):
    return model.model.layers[0].mlp.experts


def routed_tokens(device="cpu"):
    """Two experts for each token. Expert 1 gets none, and 3 is another rank's."""
    ids = torch.tensor([0, 2, 3])[torch.rand(20, 3).argsort()[:, :2]]
    return [each.to(device) for each in (torch.randn(20, 32), ids, torch.rand(20, 2))]


def expected_mixture(x, ids, weights, gate_up, down, round_input=lambda x, name, expert: x):
    """Mixtral's experts, from float64 stacks."""
    x, ids, weights = x.cpu().double(), ids.cpu(), weights.cpu().double()
    total = 0
    for expert in range(len(down)):
        rows = round_input(x, "gate_up_proj", expert)
        gate, up = (rows @ gate_up[expert].cpu().T).chunk(2, -1)
        rows = round_input(oracle.activation(gate) * up, "down_proj", expert)
        share = weights.where(ids == expert, 0).sum(1, keepdim=True)
        total = total + share * (rows @ down[expert].cpu().T)
    return total


def tokens_for(model):
    return (torch.arange(24, device=model.device) * 7 % 96).view(2, 12)


@torch.no_grad()
def logits(model):
    return model(tokens_for(model)).logits

"""A tiny Llama 4, and its block in float64."""

import torch
import transformers

from tests.support.moe import SIZES

BLOCK = "model.layers.0.feed_forward"
EXPERTS = f"{BLOCK}.experts"


def build(device="cpu", top_k=1, **changes):
    sizes = {**SIZES, "intermediate_size_mlp": 24, "num_local_experts": 4, **changes}
    config = transformers.Llama4TextConfig(**sizes, num_experts_per_tok=top_k)
    model = transformers.Llama4ForCausalLM(config)
    for name, parameter in model.named_parameters():
        if ".feed_forward.experts." in name or ".router." in name:  # so that they matter most
            torch.nn.init.normal_(parameter, std=0.2)
    return model.to(device).eval()


def build_block(device="cpu", top_k=1, **changes):
    return build(device, top_k, **changes).get_submodule(BLOCK)


def routed_inputs(block, x, top_k):
    """For each expert, the float64 inputs of its two products."""
    x = x.double()
    logits = x @ block.router.weight.data.double().T
    is_chosen = logits >= logits.sort(descending=True).values[:, top_k - 1, None]
    for expert, weight in enumerate(block.experts.gate_up_proj.data.double()):
        rows = (x * logits[:, expert, None].sigmoid())[is_chosen[:, expert]]
        gate, up = (rows @ weight).chunk(2, -1)
        yield rows, gate * gate.sigmoid() * up

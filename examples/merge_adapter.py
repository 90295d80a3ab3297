"""Tune a frozen FP8 model with LoRA, and show how much of the adapter each way of merging keeps.

python examples/merge_adapter.py

It needs PEFT. After 20 steps on SmolLM2-135M's attention, the adapter comes to 0.27% of the
weights. The loss is on its training text.
"""

import copy
from importlib.resources import files

import peft
import torch
import transformers

import fp8kit

MODEL, TOKENS, STEPS = "HuggingFaceTB/SmolLM2-135M", 192, 20
TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj")


def targeted_weights(model):
    layers = [layer for name, layer in model.named_modules() if name.endswith(TARGETS)]
    return torch.cat([layer.weight.detach().clone().flatten() for layer in layers]).double()


def main():
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = files("fp8kit.verify").joinpath("sample_text.txt").read_text(encoding="utf-8")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokens = tokenizer(text, return_tensors="pt").input_ids[:, :TOKENS].to(device)

    def loss_of(model):
        return model(tokens, labels=tokens).loss

    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    before = targeted_weights(fp8kit.quantize_model(base.to(device)))
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=16, target_modules=TARGETS))
    print(f"{'no adapter':28} loss {loss_of(model).item():.3f}")
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-4)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()
    print(f"{'adapter kept apart':28} loss {loss_of(model).item():.3f}")

    merged = fp8kit.merge_adapters(copy.deepcopy(model))
    change = targeted_weights(merged) - before
    print(f"the adapter is {change.norm() / before.norm():.2%} of the weights")

    @torch.no_grad()
    def show(label, candidate):
        got = targeted_weights(candidate) - before
        print(
            f"{label:28} loss {loss_of(candidate).item():.3f}, "
            f"{got @ change / (change @ change):.0%} of the adapter kept, "
            f"error {(got - change).norm() / before.norm():.2%} of the weights"
        )

    show("float32", merged)
    in_bfloat16 = copy.deepcopy(merged)
    for name, layer in in_bfloat16.named_modules():
        if name.endswith(TARGETS):
            layer.bfloat16().float()
    show("bfloat16", in_bfloat16)
    show("FP8, stochastic", fp8kit.merge_adapters(model, keep_fp8=True))
    to_nearest = copy.deepcopy(merged)
    for name, layer in list(to_nearest.named_modules()):
        if name.endswith(TARGETS):
            to_nearest.set_submodule(name, fp8kit.nn.Linear.from_float(layer))
    show("FP8, to nearest", to_nearest)
    show("bfloat16, quantize_model", fp8kit.quantize_model(in_bfloat16))


if __name__ == "__main__":
    main()

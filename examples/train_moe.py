"""Train a small mixture-of-experts language model in bf16 and in FP8, and compare the losses.

    python examples/train_moe.py --plot loss.png

Both runs start from the same weights and see the same batches. The text is the source of Python's
standard library, with bytes as tokens, so nothing is downloaded.
It needs the extras `transformers` and `plot`.

The model is a two-layer Mixtral with four experts, which reads 0.5 MB once. The published figures
are single runs with the default seed: on two AMD EPYC cores with Python 3.11.7's text, and on an
H100 with Python 3.12's. Of the three other bf16 runs, on one core, two had their weights perturbed
by 2%.
"""

import argparse
import contextlib
import copy
import math
import sysconfig
from pathlib import Path

import torch
import transformers
from matplotlib.figure import Figure
from torch.utils._python_dispatch import TorchDispatchMode

import fp8kit

BATCH, LENGTH = 16, 64
LEARNING_RATE = 1e-3  # at twice this, even bf16 runs from nearly equal weights end 0.9% apart
EVALUATIONS = 10


def load_text(device):
    """Training rows and held-out rows, from different files. 500 steps read no row twice."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    held_out = files[::10]

    def shuffled_rows(paths):
        text = bytearray(b"".join(path.read_bytes() for path in paths))
        rows = torch.frombuffer(text, dtype=torch.uint8).unfold(0, LENGTH, LENGTH)
        return rows[torch.randperm(len(rows))].to(device, torch.int64)

    return shuffled_rows(each for each in files if each not in held_out), shuffled_rows(held_out)


def build_model(device):
    config = transformers.MixtralConfig(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=4,
        num_local_experts=4,
        num_experts_per_tok=2,
        router_aux_loss_coef=0.01,
        use_cache=False,
        # The plain loop follows autocast; transformers' grouped product would run in float32.
        experts_implementation="eager",
    )
    return transformers.MixtralForCausalLM(config).to(device)


class WidenedProducts(TorchDispatchMode):
    """bf16 products by way of float32, which is several times faster on many CPUs.

    Operands and results are still bf16, and bf16 hardware sums in float32 too.
    """

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.mm.default and args[0].dtype == torch.bfloat16:
            return function(args[0].float(), args[1].float()).bfloat16()
        return function(*args, **(kwargs or {}))


def loss_of(model, rows, **options):
    with torch.autocast(rows.device.type, torch.bfloat16):
        return model(rows, labels=rows, **options).loss


@torch.no_grad()
def held_out_loss(model, rows):
    return torch.stack([loss_of(model, batch) for batch in rows.split(BATCH)]).mean().item()


def train(name, model, batches, held_out):
    """The held-out loss at evenly spaced steps, the last among them."""
    steps, curve = len(batches), {}
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, (0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (0.1 * steps), (steps - step) / (0.9 * steps))
    )
    for step, batch in enumerate(batches, start=1):
        loss_of(model, batch, output_router_logits=True).backward()  # with the balancing loss
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % math.ceil(steps / EVALUATIONS) == 0 or step == steps:
            curve[step] = held_out_loss(model, held_out)
            print(f"{name} step {step}: held-out loss {curve[step]:.4f}", flush=True)
    return curve


def plot(bf16, fp8, recipe, path):
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    losses, gaps = figure.subplots(1, 2)
    losses.plot(list(bf16), list(bf16.values()), "o-", label="bf16")
    losses.plot(list(fp8), list(fp8.values()), "x--", label=f"FP8, {recipe}")
    losses.set(xlabel="step", ylabel="held-out loss, nats a byte")
    losses.legend()
    gaps.plot(list(fp8), [100 * (fp8[step] / bf16[step] - 1) for step in fp8], "x--", color="C1")
    gaps.axhline(0, color="C0")
    gaps.set(xlabel="step", ylabel="FP8's loss above bf16's, %")
    figure.savefig(path, dpi=90)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--held-out", type=int, default=512, help="rows to judge by")
    parser.add_argument(
        "--recipe", default="rowwise", choices=["rowwise", "tensorwise", "blockwise"]
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--plot", type=Path, default=Path("train_moe.png"))
    options = parser.parse_args(arguments)

    torch.manual_seed(options.seed)
    training, held_out = load_text(options.device)
    if not 0 < options.steps <= len(training) // BATCH:
        parser.error(f"--steps must be from 1 to {len(training) // BATCH}; got {options.steps}.")
    if options.held_out < 1:
        parser.error(f"--held-out must be positive; got {options.held_out}.")
    if not options.plot.parent.is_dir():
        parser.error(f"--plot must be in a folder that exists; got '{options.plot}'.")
    batches, held_out = training.split(BATCH)[: options.steps], held_out[: options.held_out]

    bf16_model = build_model(options.device)
    fp8_model = fp8kit.prepare_training(copy.deepcopy(bf16_model), recipe=options.recipe)
    with WidenedProducts() if options.device == "cpu" else contextlib.nullcontext():
        bf16 = train("bf16", bf16_model, batches, held_out)
    fp8 = train("FP8", fp8_model, batches, held_out)

    bf16_loss, fp8_loss = bf16[options.steps], fp8[options.steps]
    gap = fp8_loss / bf16_loss - 1
    print(f"Final held-out loss: bf16 {bf16_loss:.4f}, FP8 {fp8_loss:.4f}, gap {gap:+.2%}")
    plot(bf16, fp8, options.recipe, options.plot)
    print(f"The curves are in {options.plot}.")


if __name__ == "__main__":
    main()

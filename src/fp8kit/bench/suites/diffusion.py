"""`fp8kit bench diffusion`: one denoising step of Flux in FP8, beside the same in bf16.

The step has 512 tokens of text. Its time is the median of 9 steps by the wall clock, taken in turn
with bf16's. On an H100, products take 56% of the compiled step, and attention with its quantisers
23%. The eager step spends more on diffusers' own elementwise steps than on products, and FP8 does
not change those.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fp8kit.bench.harness.results import Measurement, ShapeResult, our_name
from fp8kit.bench.harness.shapes import Shape
from fp8kit.bench.harness.timing import race_eager
from fp8kit.check.oracles import oracle
from fp8kit.models.attention import convert_attention
from fp8kit.verify.twin import quantized_twin, twin

SIZES: dict[str, dict[str, Any]] = {
    "flux.1-dev": {"num_layers": 19, "num_single_layers": 38, "num_attention_heads": 24},
    "small": {"num_layers": 1, "num_single_layers": 2, "num_attention_heads": 1},
}
CASES = ("eager", "compiled")
PEER = "bf16"
ROUNDS = 9
PIXELS_IN_A_TOKEN = 16  # along each side

_TEXT_TOKENS = 512
_BOUNDS = 0.15, 0.05  # for FP8 and for bf16, against the eager bf16 model
# So that attention is neither an even average nor a small part, either of which hides faults.
_ATTENTION_GAIN, _VALUE_GAIN = 1.5, 4


def shape_of(size: str, pixels: int) -> Shape:
    """Blocks, heads of 128, and tokens."""
    double, single, heads = SIZES[size].values()
    return double + single, heads, (pixels // PIXELS_IN_A_TOKEN) ** 2 + _TEXT_TOKENS


def rivals(size: str, recipe: str, device: torch.device) -> dict[str, Any]:
    original = _random_model(SIZES[size], device)
    return {our_name(recipe): convert_attention(quantized_twin(original, recipe)), PEER: original}


@torch.no_grad()
def measure(
    models: Mapping[str, Any], case: str, shape: Shape, device: torch.device
) -> ShapeResult:
    inputs = _inputs(models[PEER].config, math.isqrt(shape[2] - _TEXT_TOKENS), device)
    expected, calls, found = models[PEER](**inputs).sample.double(), {}, {}
    for name, model in models.items():
        timed = twin(model) if case == "compiled" else model
        if case == "compiled":
            timed.compile_repeated_blocks(fullgraph=True, dynamic=False)
        calls[name] = [functools.partial(timed, **inputs)]
    for name, (rounds, result) in (times := race_eager(calls, device, ROUNDS)).items():
        error = oracle.relative_error(result.sample, expected)
        correct, microseconds = error <= _BOUNDS[name == PEER], times[name].microseconds
        found[name] = Measurement(microseconds, error, correct, tokens=shape[2], rounds=rounds)
    return ShapeResult(shape, found, case, eager=True)


def _random_model(sizes: Mapping[str, int], device: torch.device) -> Any:
    """Scaled so that all blocks together add about as much to the tokens as the embedders do."""
    from diffusers import FluxTransformer2DModel

    with torch.device("meta"):
        model: Any = FluxTransformer2DModel(**sizes, guidance_embeds=True)
    model.bfloat16().to_empty(device=device).requires_grad_(False).eval()
    modulation_gain = 2 / math.sqrt(sizes["num_layers"] + sizes["num_single_layers"])
    gains = {"linear": min(0.7, modulation_gain), "to_v": _VALUE_GAIN}
    generator = torch.Generator(device).manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            gain = gains.get(name.split(".")[-2], 1)
            weight.normal_(std=gain / math.sqrt(weight.shape[1]), generator=generator)
        elif name.endswith("bias"):
            weight.normal_(std=0.02, generator=generator)
        else:
            weight.fill_(_ATTENTION_GAIN if name.endswith("_q.weight") else 1)
    return model


def _inputs(config: Any, side: int, device: torch.device) -> dict[str, Tensor]:
    generator = torch.Generator(device).manual_seed(1)
    normal = functools.partial(torch.randn, generator=generator, device=device)
    places = torch.arange(side, device=device)
    inputs = {
        "hidden_states": normal(1, side * side, config.in_channels),
        "encoder_hidden_states": normal(1, _TEXT_TOKENS, config.joint_attention_dim),
        "pooled_projections": normal(1, config.pooled_projection_dim),
        "timestep": places.new_full((1,), 0.5, dtype=torch.float32),
        "guidance": places.new_full((1,), 3.5, dtype=torch.float32),
        "img_ids": torch.cartesian_prod(places[:1], places, places),
        "txt_ids": places.new_zeros(_TEXT_TOKENS, 3),
    }
    return {name: each.bfloat16() for name, each in inputs.items()}

"""The shapes that `fp8kit bench` runs, as (M, N, K) for products."""

from __future__ import annotations

import re

Shape = tuple[int, ...]

_TOKENS = (1, 32, 64, 128, 192, 256, 320, 512, 1024, 2048, 4096, 8192, 16384)

# The layer shapes that AMD's AITER publishes its FP8 figures for.
STANDARD_PRODUCTS: tuple[Shape, ...] = (
    *((m, 1280, 8192) for m in _TOKENS),
    *((m, 8192, 1024) for m in _TOKENS),
    *((m, 7424, 8192) for m in (16, 32, 48, 64, 4096, 5120, 8192)),
)
# (N, K) of the four linear layers of a block. No plan is fitted to these: they test the cost model.
_MODEL_LAYERS = {
    "Llama-3-8B": ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)),
    "Qwen2.5-7B": ((4608, 3584), (3584, 3584), (37888, 3584), (3584, 18944)),
    "Phi-3-mini": ((9216, 3072), (3072, 3072), (16384, 3072), (3072, 8192)),
}
MODEL_PRODUCTS: tuple[Shape, ...] = tuple(
    (m, *layer) for block in _MODEL_LAYERS.values() for layer in block for m in (1, 64, 512, 4096)
)
SMALL_PRODUCTS: tuple[Shape, ...] = ((4, 64, 128), (16, 1024, 1024), (128, 512, 1024))
# The second has K split, and so takes two launches. On both, every entrant waits for the host.
EAGER_PRODUCTS: tuple[Shape, ...] = ((16, 4096, 4096), (16, 1024, 4096))
# The device needs a few microseconds for any operator on this, so only the host's time shows.
EAGER_OPERATORS: tuple[Shape, ...] = ((64, 1024, 1024),)
EAGER_TRAINING: tuple[Shape, ...] = ((256, 4096, 4096),)

# (E, M, N, K), where M counts the rows of all groups.
STANDARD_GROUPS: tuple[Shape, ...] = (
    (8, 16384, 8192, 5120),
    (8, 32768, 2048, 7168),
    (32, 16384, 4096, 7168),
    (128, 32768, 1536, 2048),
    (32, 512, 4096, 7168),
    (128, 1024, 1536, 2048),
)
SMALL_GROUPS: tuple[Shape, ...] = ((4, 256, 128, 256),)

# E = 1 stands for a dense layer.
STANDARD_LAYERS: tuple[Shape, ...] = ((1, 16384, 8192, 8192), *STANDARD_GROUPS[:4])
SMALL_LAYERS: tuple[Shape, ...] = ((1, 256, 128, 256), *SMALL_GROUPS)

STANDARD_ACTIVATIONS: tuple[Shape, ...] = ((32, 7168), (16384, 7168))
SMALL_ACTIVATIONS: tuple[Shape, ...] = ((32, 7168),)


def shape_text(shape: Shape) -> str:
    return "x".join(map(str, shape))


def parse_shape(text: str, axes: str) -> Shape:
    """'16x4096x4096' or '16,4096,4096' as one positive size for each letter of `axes`."""
    parts = re.split(r"\s*[x,]\s*", text.strip().lower())
    if len(parts) != len(axes) or not all(part.isdecimal() and int(part) for part in parts):
        example = "x".join({"B": "1", "E": "8", "M": "16"}.get(axis, "4096") for axis in axes)
        raise ValueError(
            f"a shape must be {'x'.join(axes)} in positive integers, such as {example}; "
            f"got {text!r}."
        )
    return tuple(int(part) for part in parts)

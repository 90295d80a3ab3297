"""Weights that were FP8 and have changed since, as by a merged adapter.

They lie next to their old codes, so rounding to nearest would take most of the change away.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor
from torch.nn import Module

from fp8kit.blocks import block_extents, block_max, spread
from fp8kit.encoding import decode, encode, finite_magnitudes, round_up_to_power_of_two
from fp8kit.formats import FORMATS, SMALLEST_SCALE
from fp8kit.models import report
from fp8kit.models.frozen_experts import FrozenExperts
from fp8kit.models.layer_kinds import product_weights
from fp8kit.models.libraries import LIBRARIES
from fp8kit.nn.frozen.module import FrozenModule
from fp8kit.tensor import QTensor, with_scale_dtype

CHECKSUM = "fp8_checksum"
# Dequantising and dividing again may leave an unchanged value this much off its code.
_ROUND_TRIP_ERROR = 2.0**-20
# On evenly spread values, stochastic rounding has twice the squared error of rounding to nearest.
_EVEN_ERROR_RATIO = 2.05
# An unchanged value that went through bfloat16 is this near its code: it and its amax were rounded.
_BFLOAT16_ERROR = 2.0**-7


def note_unchanged(thawed: Module) -> None:
    vars(thawed)[CHECKSUM] = _checksum(thawed)


def find_changed(model: Module, modules: Iterable[Module]) -> set[Module]:
    """A model that was saved and loaded knows only that some of its layers were FP8."""
    is_marked = any(library.was_dequantized(model) for library in LIBRARIES)

    def is_changed(module: Module) -> bool:
        if CHECKSUM in vars(module):
            return bool(vars(module)[CHECKSUM] != _checksum(module))
        return is_marked or report.why_left(module) == report.MERGED

    return set(filter(is_changed, modules))


def requantize(old: QTensor, values: Tensor) -> QTensor:
    """float32 `values`, each rounded to one of its two neighbours, the nearer being likelier.

    Fresh scales would round every element again. So a block keeps its scale, times a power of two
    where it needs more room, and values that did not change stay exact. The same arguments give the
    same result on the same kind of device.
    """
    old = with_scale_dtype(old, torch.float32)
    fmt, extents = FORMATS[old.dtype], block_extents(old.block, old.shape)

    def amax(x: Tensor) -> Tensor:
        return block_max(finite_magnitudes(x), extents).reshape(old.scale.shape)

    growth = amax(values) / old.scale / fmt.top * (1 - _ROUND_TRIP_ERROR)
    # The scale of a block of zeros is arbitrary, so that one may shrink too.
    growth = torch.where((amax(decode(old.data)) == 0) & (growth > 0), growth, growth.clamp(min=1))
    scale = (old.scale * round_up_to_power_of_two(growth)).clamp(min=SMALLEST_SCALE)
    quotients = values / spread(scale, extents, old.shape)

    # The distance between codes around each quotient; subnormals share that of the lowest binade.
    exponents = (torch.frexp(quotients).exponent - 1).clamp(min=1 - fmt.bias)
    steps = torch.exp2((exponents - fmt.mantissa_bits).float())
    noise = _noise_for(old).clamp(16 * _ROUND_TRIP_ERROR, 1 - 16 * _ROUND_TRIP_ERROR)
    lower = (quotients / steps).floor()
    rounded = (lower + (noise < quotients / steps - lower)) * steps
    return QTensor(encode(rounded, fmt), scale, old.block)


def keep_change(nearest: QTensor, values: Tensor) -> QTensor:
    """`requantize`, if float32 `values` cluster around their `nearest` codes; or else those.

    Values that are spread evenly between codes lose nothing on average by rounding to nearest.
    """
    if torch.allclose(nearest.dequantize(torch.float32), values, _BFLOAT16_ERROR, 0):
        return nearest
    stochastic = requantize(nearest, values)
    near, far = (
        (each.dequantize(torch.float32) - values).square().nansum()
        for each in (nearest, stochastic)
    )
    return stochastic if far > _EVEN_ERROR_RATIO * near else nearest


def round_into(
    frozen: FrozenModule,
    weights: Mapping[str, Tensor],
    rounding: Callable[[QTensor, Tensor], QTensor] = requantize,
) -> None:
    """Overwrite the codes with these weights, which are shaped as the read-only ones are."""
    for name, values in weights.items():
        stored = frozen.qweight_of(name)
        if stored.data.is_meta:
            continue
        if isinstance(frozen, FrozenExperts):
            layout = frozen.stored_layout(name)
            for expert, weight in enumerate(values.mT if frozen.was_transposed else values):
                for part, matrix in enumerate(weight.chunk(layout.parts)):
                    rounded = rounding(layout.read(stored, expert, part), matrix.float())
                    layout.write(stored, expert, part, rounded)
        else:
            rounded = rounding(stored, values.float())
            stored.data.detach().copy_(rounded.data)
            stored.scale.copy_(rounded.scale)


def _checksum(module: Module) -> int:
    """Of the values, so that it is the same on every device and in a wider type."""
    weights = [getattr(module, name).data for name in product_weights(module)]
    return sum(
        int(matrix.float().view(torch.int32).sum())
        for weight in weights
        if not weight.is_meta
        for matrix in (weight if weight.ndim == 3 else [weight])
    )


def _noise_for(old: QTensor) -> Tensor:
    """Seeded by the codes, since with one seed every merge would favour the same elements."""
    seed = int(old.data.detach().view(torch.uint8).sum())
    generator = torch.Generator(old.device).manual_seed(seed)
    return torch.rand(old.shape, generator=generator, device=old.device, dtype=torch.float32)

"""Weights that were FP8 and have changed since, as by a merged adapter.

They lie next to their old codes, so rounding to nearest would take most of the change away.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor
from torch.nn import Module

from fp8kit.models import report
from fp8kit.models.frozen_experts import FrozenExperts
from fp8kit.models.layer_kinds import product_weights
from fp8kit.models.libraries import LIBRARIES
from fp8kit.models.requantize import requantize
from fp8kit.nn.frozen.module import FrozenModule
from fp8kit.tensor import QTensor

CHECKSUM = "fp8_checksum"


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
            for expert, weight in enumerate(values.mT if frozen.is_transposed else values):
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

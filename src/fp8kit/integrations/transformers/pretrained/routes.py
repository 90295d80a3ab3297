"""Which of a checkpoint's tensors make each of a model's.

transformers renames, stacks and splits tensors by a table for each architecture. Its steps know
nothing of scales, so they are run on row numbers, and the result says where each row goes.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Transpose,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from fp8kit.integrations.transformers.pretrained.expert_layers import joining
from fp8kit.integrations.transformers.pretrained.llama4_layers import stacking_steps

Shapes = Mapping[str, Sequence[int]]
_PROBE_WIDTH = 2  # not 1, which some steps squeeze away


@dataclass
class Route:
    """`sources` maps the checkpoint's names to the pattern of `converter` that each matched."""

    first_target: str
    converter: Any
    model: Any
    sources: dict[str, str | None] = field(default_factory=dict)

    def convert(self, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """The model's tensors by name, if `read` gives the checkpoint's."""
        if self.converter is None:
            return {self.first_target: read(next(iter(self.sources)))}
        converter = copy.deepcopy(self.converter)
        for name, pattern in self.sources.items():
            converter.add_tensor(self.first_target, name, pattern, partial(read, name))
        made = converter.convert(self.first_target, model=self.model, config=self.model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}

    def target_shapes(self, shapes: Shapes) -> dict[str, torch.Size]:
        try:
            made = self.convert(lambda name: torch.empty(shapes[name], device="meta"))
        except (RuntimeError, ValueError) as error:
            raise ValueError(
                f"The checkpoint's tensors for {self.first_target} do not fit together. "
                f"Is one missing? {error}"
            ) from error
        return {name: tensor.shape for name, tensor in made.items()}

    def transposes(self, shapes: Shapes) -> bool | None:
        """Whether it swaps a tensor's last two dimensions; None if it does more than that."""
        steps = [] if self.converter is None else self.converter.operations
        if not steps:
            return False
        (name, *others), (step, *later) = self.sources, steps
        rank = len(shapes[name])
        if others or later or not isinstance(step, Transpose):
            return None
        if {step.dim0 % rank, step.dim1 % rank} != {rank - 2, rank - 1}:
            return None
        probe = torch.empty(shapes[name], device="meta")
        return self.convert(lambda _: probe)[self.first_target] is not probe

    def source_rows(self, target: str, shapes: Shapes, transposed: bool) -> Tensor | None:
        """For each row of `target`, its number among the sources' rows. None if rows are cut up.

        A `transposed` target is [..., K, N], so its columns are meant.
        """
        probes = numbered_rows({name: shapes[name] for name in self.sources})
        try:
            made = self.convert(probes.__getitem__)[target]
            return row_numbers(made.mT if transposed else made)
        except (RuntimeError, ValueError):
            return None


def find_routes(
    model: Any, names: Iterable[str], key_mapping: Any = None, *, joins_experts: bool = True
) -> list[Route]:
    """`model` still has its float layers. A tensor that it has no place for keeps its new name.

    Without `joins_experts` there are only the routes that transformers has too.
    """
    table = [*get_model_conversion_mapping(model, key_mapping), *stacking_steps(model)]
    renamings = [each for each in table if isinstance(each, WeightRenaming)]
    converters = [each for each in table if isinstance(each, WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    state, prefix = model.state_dict(), model.base_model_prefix
    view = _seen_with(model, state)
    routes: dict[str, Route] = {}
    for name in sorted(names, key=dot_natural_key):  # experts are stacked in this order
        target, pattern = rename_source_key(name, renamings, converters, prefix, state)
        if target not in state and name in state:
            target, pattern = name, None
        converter = by_pattern[pattern] if pattern is not None and target in state else None
        joined = joining(model, target) if joins_experts and target not in state else None
        if joined is not None and joined[0] in state:
            target, pattern, converter = joined
        route = routes.setdefault(target, Route(target, converter, view))
        is_other = converter is None or pattern not in getattr(
            route.converter, "source_patterns", ()
        )
        if route.sources and target in state and is_other:
            raise ValueError(f"{next(iter(route.sources))} and {name} would both be {target}.")
        route.sources[name] = pattern
    return list(routes.values())


def as_stored(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Under the names, and in the pieces, that this architecture's checkpoints have."""
    view = _seen_with(model, state)
    view._weight_conversions = None  # not those of its last checkpoint, which may have had stacks
    stored: dict[str, Tensor] = revert_weight_conversion(view, state)
    return stored


def numbered_rows(shapes: Shapes) -> dict[str, Tensor]:
    """Narrow stand-ins for weights. Each row holds its number, counted through all of them."""
    probes, start = {}, 0
    for name, (*leading, _) in shapes.items():
        end = start + math.prod(leading)
        numbers = torch.arange(start, end, dtype=torch.int32, device="cpu")
        probes[name], start = numbers.view(*leading, 1).expand(*leading, _PROBE_WIDTH), end
    return probes


def row_numbers(probe: Tensor) -> Tensor | None:
    """What a converted stand-in holds, or None if its rows are no longer whole."""
    is_whole = probe.shape[-1] == _PROBE_WIDTH and torch.equal(probe[..., 0], probe[..., 1])
    return probe[..., 0].contiguous() if is_whole else None


def as_slice(rows: Tensor) -> slice | None:
    """None unless the numbers follow one another."""
    is_run = rows.ndim == 1 and len(rows) > 0 and bool((rows.diff() == 1).all())
    return slice(int(rows[0]), int(rows[-1]) + 1) if is_run else None


def _seen_with(model: Any, state: Mapping[str, Tensor]) -> Any:
    """Some steps ask the model for a weight's shape, and a frozen weight is no parameter."""
    view = copy.copy(model)
    view.get_parameter = state.__getitem__
    return view

"""conversion_report: which of a model's weights are in FP8, which are not, and why."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.nn.utils.parametrize import ParametrizationList, is_parametrized

from fp8kit.blocks import Block
from fp8kit.checks import printable
from fp8kit.formats import dtype_name
from fp8kit.models.layer_selection import ReasonsToLeave, without_numbers
from fp8kit.models.libraries import LIBRARIES
from fp8kit.models.pipelines import as_module
from fp8kit.nn.frozen.module import FrozenModule
from fp8kit.nn.frozen.regrouping import needs_regrouping
from fp8kit.recipes import Recipe
from fp8kit.tensor import QTensor

MERGED = "an adapter was merged into it"
_NAMES_SHOWN = 3


@dataclass(frozen=True)
class WeightReport:
    """One weight. It has a `reason` if it was left, and a `weight_block` if it was converted."""

    module: str
    weight: str
    dtype: str
    bytes: int
    weight_block: Block | None = None
    input_scale: str | None = None  # "dynamic", "static", or None for an input left as it is
    reason: str | None = None
    notes: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return f"{self.module}.{self.weight}".removeprefix(".")

    def describe(self) -> str:
        inputs = f"{self.input_scale} input scale" if self.input_scale else "input not quantised"
        state = self.reason or f"{self.weight_block} scales, {inputs}"
        return "; ".join([f"{self.dtype}, {state}", *self.notes])


@dataclass(frozen=True)
class FeatureReport:
    """What `convert_attention` or `prepare_generation` gave a module, or the `reason` why not."""

    module: str
    feature: str
    reason: str | None = None


@dataclass(frozen=True, repr=False)
class ConversionReport:
    converted: tuple[WeightReport, ...]
    left: tuple[WeightReport, ...]
    features: tuple[FeatureReport, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """Plain data, fit for JSON."""
        return asdict(self)

    def __repr__(self) -> str:
        weights = *_section("Converted", self.converted), *_section("Left", self.left)
        return "\n".join([*weights, *_feature_lines(self.features)])


def conversion_report(model: Any) -> ConversionReport:
    """Every weight of two or more dimensions, as the model is now. Printing it gives a summary."""
    model = as_module(model)
    reasons, converted, left, seen = ReasonsToLeave(model), [], [], set()
    is_loaded = any(
        library.is_from_fp8_checkpoint(each) for library in LIBRARIES for each in model.modules()
    )
    fallback = "the checkpoint does not quantise it" if is_loaded else "not converted"
    for name, module in model.named_modules():
        if isinstance(module, FrozenModule):
            converted += [_converted(name, module, weight) for weight in module.weight_names]
            continue
        for key, weight in _float_weights(module):
            reason = why_left(module) or reasons.of(module) or fallback
            if hasattr(module, "fp8_settings") or hasattr(module, "fp8_dtype"):
                reason += ", and trains in FP8"
            size = 0 if is_lazy(weight) or id(weight) in seen else weight.nbytes  # ties count once
            seen.add(id(weight))
            entry = WeightReport(name, key, dtype_name(weight.dtype), size, reason=reason)
            left.append(replace(entry, notes=_notes(module)))
    features = [
        FeatureReport(name, *each)
        for name, module in model.named_modules()
        for each in vars(module).get("fp8_features", {}).items()
    ]
    return ConversionReport(tuple(converted), tuple(left), tuple(features))


def note_feature(module: Module, feature: str, reason: str | None) -> None:
    vars(module).setdefault("fp8_features", {})[feature] = reason


def note_left(module: Module, reason: str) -> None:
    """For a reason that the model itself does not show."""
    vars(module)["fp8_left"] = reason


def why_left(module: Module) -> str | None:
    reason: str | None = vars(module).get("fp8_left")
    return reason


def note(module: Module, text: str) -> None:
    vars(module)["fp8_notes"] = (*_notes(module), text)


def first_few(names: Sequence[str]) -> str:
    """For a message: "a, b, c and 2 more"."""
    shown, rest = names[:_NAMES_SHOWN], names[_NAMES_SHOWN:]
    return printable(", ".join(shown)) + (f" and {len(rest)} more" if rest else "")


def _notes(module: Module) -> tuple[str, ...]:
    return tuple(vars(module).get("fp8_notes", ()))


def _converted(name: str, module: FrozenModule, key: str) -> WeightReport:
    weight, recipe = module.qweight_of(key), module.recipe_of(key)
    kind = "dynamic" if module.input_scale_of(key) is None else "static"
    return WeightReport(
        name,
        key,
        dtype_name(weight.dtype),
        weight.data.nbytes + weight.scale.nbytes,
        recipe.weight_block,
        None if recipe.input_block is None else kind,
        notes=(*_notes(module), *_regrouping_notes(weight, recipe)),
    )


def _regrouping_notes(weight: QTensor, recipe: Recipe) -> tuple[str, ...]:
    if recipe.is_regrouped:
        return ("MXFP8, regrouped to powers of two by row for this card's fast kernels",)
    if needs_regrouping(weight, recipe, weight.device):
        return ("MXFP8 with too wide a range for row scales, so it runs slowly on this card",)
    return ()


def _float_weights(module: Module) -> list[tuple[str, Tensor]]:
    """What a weight is computed from is listed under its layer."""
    if isinstance(module, ParametrizationList):
        return []
    named = module.named_parameters(recurse=is_parametrized(module))
    return [(name, each) for name, each in named if is_lazy(each) or each.ndim >= 2]


def _section(title: str, entries: tuple[WeightReport, ...]) -> Iterator[str]:
    megabytes = sum(entry.bytes for entry in entries) / 1e6
    yield f"{title}: {len(entries)} weight{'s' * (len(entries) != 1)}, {megabytes:,.1f} MB"
    yield from _grouped([(entry.name, entry.describe()) for entry in entries])


def _feature_lines(entries: tuple[FeatureReport, ...]) -> Iterator[str]:
    given = [(each.module or "model", each.feature) for each in entries if not each.reason]
    withheld = [
        (each.module or "model", f"{each.feature}: {printable(each.reason)}")
        for each in entries
        if each.reason
    ]
    for title, rows in (("With:", given), ("Without:", withheld)):
        yield from (title, *_grouped(rows)) if rows else ()


def _grouped(entries: Sequence[tuple[str, str]]) -> Iterator[str]:
    """Names that differ only in their numbers share a line, if their texts are the same."""
    groups: dict[tuple[str, str], list[str]] = {}
    for name, text in entries:
        groups.setdefault((without_numbers(name), text), []).append(name)
    rows = [
        (printable(f"{pattern} (x{len(names)})" if names[1:] else names[0]), text)
        for (pattern, text), names in groups.items()
    ]
    width = max((len(label) for label, _ in rows), default=0)
    yield from (f"  {label:{width}}  {text}" for label, text in rows)

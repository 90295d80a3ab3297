"""The tuning file: where it is, and reading and writing it whole."""

from __future__ import annotations

import functools
import json
import os
import warnings
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from fp8kit.checks import OUTPUT_DTYPES
from fp8kit.devices import Architecture
from fp8kit.formats import FP8_DTYPES, dtype_name
from fp8kit.plans.attention import attention_candidates, paged_candidates
from fp8kit.plans.gemm import PlanContext, candidate_plans
from fp8kit.plans.grouped import GroupedProblem, grouped_candidates
from fp8kit.plans.moe import GATED_BLOCK, ROUTINGS, gate_up_candidates
from fp8kit.plans.plan import OperandLayout, Plan, Problem
from fp8kit.plans.selection import Preference
from fp8kit.plans.tuning import NO_TUNING, Choice, Operator, Subject, Tuning, choice_of
from fp8kit.plans.vendor import VendorTrial
from fp8kit.staging import staged

FORMAT, VERSION = "fp8kit-tuning", 2
_VARIABLE = "FP8KIT_TUNING"
_DTYPES = {dtype_name(dtype): dtype for dtype in FP8_DTYPES + OUTPUT_DTYPES}
_FAULTLESS_LIBRARY = VendorTrial("", {})  # the real one is asked when a product runs


def tuning_path(architecture: Architecture) -> Path:
    if named := os.environ.get(_VARIABLE):
        return Path(os.path.expanduser(named))
    folder = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return Path(folder, "fp8kit", f"tuning-{architecture.name}-{architecture.processors}.json")


@functools.cache
def tuning_for(architecture: Architecture) -> Tuning:
    """What this process plans with. A file that cannot be used whole is reported and ignored."""
    path = tuning_path(architecture)
    if not architecture.gpu or not (os.path.exists(path) or os.environ.get(_VARIABLE)):
        return NO_TUNING
    try:
        return read_tuning(path, architecture)
    except ValueError as error:
        warnings.warn(f"{error} fp8kit ignores it.", stacklevel=1)
        return NO_TUNING


def read_tuning(path: Path, architecture: Architecture) -> Tuning:
    try:
        return _parse(json.loads(path.read_bytes()), architecture)
    except OSError as error:
        fault = f"cannot be read: {error.strerror}"
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        fault = f"is not valid JSON: {error}"
    except ValueError as error:
        fault = str(error)
    raise ValueError(f"The tuning file '{path}' {fault}.")


def write_tuning(path: Path, architecture: Architecture, tuning: Tuning) -> None:
    """The file appears whole or not at all. Of subjects that share an entry, the last is kept."""
    choices = {_as_stored(subject): choice for subject, choice in tuning.choices.items()}
    document = {
        "format": FORMAT,
        "version": VERSION,
        "architecture": architecture.name,
        "processors": architecture.processors,
        "entries": [_entry(subject, choice) for subject, choice in choices.items()],
    }
    with staged(path.resolve()) as draft:
        draft.write_text(json.dumps(document, indent=1) + "\n")


def _as_stored(subject: Subject) -> Subject:
    """An entry serves any bias and output."""
    if not isinstance(subject.problem, Problem):
        return subject
    return subject._replace(problem=Problem(*subject.problem[:5]))


def _entry(subject: Subject, choice: Choice) -> dict[str, Any]:
    operator, problem, groups = subject
    entry: dict[str, Any] = {"operator": operator, "shape": problem[:3]}
    if isinstance(problem, Problem):
        for name, side in (("a", problem.a), ("b", problem.b)):
            entry[name] = side._asdict() | {"dtype": dtype_name(side.dtype)}
        entry["groups"] = groups
    return entry | {"plan": choice._asdict()}


def _parse(document: Any, architecture: Architecture) -> Tuning:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError("was not written by fp8kit tune")
    if (version := _field(document, "version", int)) not in (1, VERSION):
        raise ValueError(f"has version {version}, and this fp8kit reads up to version {VERSION}")
    card = _field(document, "architecture", str), _field(document, "processors", int)
    if card != (architecture.name, architecture.processors):
        raise ValueError(
            f"is for {card[0]} with {card[1]} processors, "
            f"not {architecture.name} with {architecture.processors}"
        )
    choices = {}
    for number, entry in enumerate(_field(document, "entries", list), 1):
        try:
            subject = _subject(_upgraded(entry) if version == 1 else entry)
            if subject in choices:
                raise ValueError("repeats a product")
            choices[subject] = _choice(_field(entry, "plan", dict), subject, architecture)
        except ValueError as error:
            raise ValueError(f"{error}, in entry {number}") from None
    return Tuning(choices)


def _upgraded(entry: Any) -> Any:
    """Version 1 has only dense products."""
    return entry | {"operator": "gemm", "groups": 1} if isinstance(entry, dict) else entry


def _subject(entry: Any) -> Subject:
    shape, operator = _field(entry, "shape", list), _field(entry, "operator", str)
    if operator not in get_args(Operator):
        raise ValueError(f"names an unknown operator, {operator!r}")
    are_sizes = all(type(size) is int and 0 < size < 2**63 for size in shape)
    if operator.endswith("attention"):
        if len(shape) != 2 or not are_sizes:
            raise ValueError("needs two sizes as 'shape'")
        return Subject(operator, (shape[0], shape[1]))
    if len(shape) != 3 or not are_sizes:
        raise ValueError("needs M, N and K as 'shape'")
    a, b = (_layout(_field(entry, side, dict)) for side in "ab")
    if b.dtype not in FP8_DTYPES:
        raise ValueError("needs an FP8 format for 'b'")
    if (groups := _field(entry, "groups", int)) < 1 or (operator == "gemm" and groups > 1):
        raise ValueError("has no valid 'groups'")
    return Subject(operator, Problem(shape[0], shape[1], shape[2], a, b), groups)


def _layout(side: dict[str, Any]) -> OperandLayout:
    if (dtype := _field(side, "dtype", str)) not in _DTYPES:
        raise ValueError(f"names an unknown dtype, {dtype!r}")
    rows, cols = (_field(side, name, int, type(None)) for name in ("block_rows", "block_cols"))
    if any(extent is not None and extent < 1 for extent in (rows, cols)):
        raise ValueError("needs positive blocks")
    aligned, preshuffled = (_field(side, name, bool) for name in ("aligned", "preshuffled"))
    microscaled = "microscaled" in side and _field(side, "microscaled", bool)
    return OperandLayout(_DTYPES[dtype], rows, cols, aligned, preshuffled, microscaled)


def _choice(stored: dict[str, Any], subject: Subject, architecture: Architecture) -> Choice:
    # On Hopper the portable gated kernel is a candidate only while that backend is forced.
    backend = "portable" if stored.get("backend") == "portable" else None
    preference = Preference(backend, _field(stored, "fp8_units", bool))
    card = replace(architecture, fp8_since_triton=None)  # the file may come from another Triton
    for plan in _candidates(subject, PlanContext(card, preference, _FAULTLESS_LIBRARY)):
        choice = choice_of(plan)
        if Choice._field_defaults | stored == choice._asdict() | {"tile": list(choice.tile)}:
            return choice
    raise ValueError("names a plan that fp8kit does not have for that product")


def _candidates(subject: Subject, context: PlanContext) -> Iterable[Plan]:
    """Of the call that has the most, since a subject leaves out some of its options."""
    operator, problem, groups = subject
    if not isinstance(problem, Problem):
        if operator == "attention":
            return attention_candidates(*problem, False, context)
        return paged_candidates(*problem, True, context.architecture)
    if operator == "gemm":
        return candidate_plans(problem, context)
    grouped = GroupedProblem(problem, groups, "m")
    if operator == "gate_up":
        return gate_up_candidates(grouped, True, GATED_BLOCK, context)
    return ROUTINGS if operator == "routing" else grouped_candidates(grouped, context)


def _field(mapping: Any, name: str, *types: type) -> Any:
    if not isinstance(mapping, dict) or name not in mapping or type(mapping[name]) not in types:
        raise ValueError(f"has no valid {name!r}")
    return mapping[name]

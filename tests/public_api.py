"""The public surface as lines of text, and which changes to it break a user's program.

After adding to the surface, `python -m tests.public_api` rewrites public_api.txt.
"""

import dataclasses
import enum
import functools
import importlib
import inspect
import pkgutil
import re
import sys
import typing
from pathlib import Path

import torch
import typer.main
from onnx import parser

import fp8kit
import fp8kit.compat
from fp8kit import cli

PINNED = Path(__file__).with_suffix(".txt")
UPDATE = "python -m tests.public_api"

# Each module's `__all__`, or else these names of it.
MODULES = {
    "fp8kit": None,
    "fp8kit.nn": None,
    "fp8kit.nn.all_gather": ["gather_in_fp8", "keep_state_plain"],
    "fp8kit.checkpoints": ["QuantizedLayer", "open_checkpoint", "write_checkpoint"],
    "fp8kit.onnx": None,
    "fp8kit.onnx.backend": None,
    **{
        f"fp8kit.compat.{each.name}": None
        for each in pkgutil.iter_modules(fp8kit.compat.__path__)
        if each.ispkg
    },
    "fp8kit.compat.aiter.triton": None,
    "fp8kit.compat.aiter.dtypes": [
        "fp4x2",
        "fp8",
        "fp8_e8m0",
        "fp16",
        "bf16",
        "fp32",
        "i8",
        "i16",
        "i32",
        "i64",
        "u8",
        "u32",
        "u64",
    ],
    "fp8kit.compat.torchao.float8_tensor_parallel": [
        "Float8ColwiseParallel",
        "Float8RowwiseParallel",
        "PrepareFloat8ModuleInput",
    ],
}
# The members that the manual shows, for classes that have others too.
SHOWN_MEMBERS = {
    "fp8kit.Plan": {"backend", "fp8_units", "reason"},
    "fp8kit.WeightReport": {
        *("module", "weight", "dtype", "bytes", "weight_block", "input_scale", "reason", "notes")
    },
    "fp8kit.nn.Linear": {
        *("from_float", "from_weight", "qweight", "qweight_of", "weight"),
        *("weight_data", "weight_scale", "input_scale"),
    },
    "fp8kit.nn.TrainingLinear": set(),
    "fp8kit.onnx.QuantizationReport": {
        *("quantized", "left", "shortcuts", "left_shortcuts", "fp8_share", "sqnr")
    },
    "fp8kit.onnx.Session": {
        *("run", "run_tensors", "get_inputs", "get_outputs", "get_overridable_initializers"),
        *("check_indices", "fp8_nodes", "replayed", "why_no_replay"),
    },
    "fp8kit.compat.torchao.Float8Linear": set(),
}


def surface():
    """By section, each name with its arguments or value, if it has any."""
    return {
        **{module: dict(_module(module, names)) for module, names in MODULES.items()},
        "Environment variables": dict(_variables()),
        "Commands": dict(_command("fp8kit", typer.main.get_command(cli.app))),
    }


def flat(sections):
    return {name: detail for entries in sections.values() for name, detail in entries.items()}


def pinned():
    lines = [line for line in PINNED.read_text().splitlines() if line and line[0] != "#"]
    return dict(re.fullmatch(r"(.*?)(\(.*| = .*|)", line).groups() for line in lines)


def compare(old, new):
    """What would break a program written against `old`, and what is only added to it."""
    breaks, additions = [], []
    for name, detail in old.items():
        if name not in new:
            breaks.append(f"{name} is gone")
        elif new[name] != detail:
            change = f"{name}\n      was {detail.strip()}\n      is  {new[name].strip()}"
            (additions if _still_callable(detail, new[name]) else breaks).append(change)
    for name in sorted(new.keys() - old.keys()):
        is_demanded = new[name].startswith(" = required") and name.partition(" --")[0] in old
        (breaks if is_demanded else additions).append(f"{name}{new[name]} is new")
    return breaks, additions


def _still_callable(old, new):
    if not old and new.startswith("(*args, ") and new.endswith("**kwargs)"):
        return True  # a class that took PyTorch's arguments, and hands them on
    if not (old.startswith("(") and new.startswith("(")):
        return False
    (old_by_place, old_by_name), (by_place, by_name) = map(_parts, (old, new))
    if len(by_place) < len(old_by_place):
        return False
    rest = {each.partition("=")[0]: each for each in by_place[len(old_by_place) :] + by_name}
    pairs = [*zip(old_by_place, by_place, strict=False)]
    pairs += [(each, rest.pop(each.partition("=")[0], "")) for each in old_by_name]
    kept = all(after == before or after.startswith(f"{before}=") for before, after in pairs)
    return kept and all("=" in each or each.startswith("*") for each in rest.values())


def _parts(signature):
    """The arguments that may be given by place, and those only by name."""
    parts = []
    for piece in filter(None, signature[1:-1].split(", ")):
        if parts and sum(map(parts[-1].count, "([")) > sum(map(parts[-1].count, ")]")):
            parts[-1] += f", {piece}"
        else:
            parts.append(piece)
    star = next((at for at, each in enumerate(parts) if each.startswith("*")), len(parts))
    return parts[:star], [each for each in parts[star:] if each != "*"]


def _module(path, names):
    module = importlib.import_module(path)
    for name in sorted(module.__all__ if names is None else names):
        if not hasattr(module, name):
            continue
        value, name = getattr(module, name), f"{path}.{name}"
        if inspect.isclass(value):
            yield from _class(name, value)
        elif inspect.isroutine(value):
            yield name, _signature(value)
        else:
            yield name, ""
            if _is_ours(type(value)):
                yield from _members(name, type(value))


def _class(name, cls):
    if issubclass(cls, enum.Enum):
        yield name, ""
        yield from ((f"{name}.{each.name}", f" = {each.value!r}") for each in cls)
    else:
        # What PyTorch defines changes with its version, and only `explain` makes a Plan.
        is_made_here = _is_ours(cls) and (_is_ours(cls.__init__) or issubclass(cls, tuple))
        yield name, _signature(cls) if is_made_here and cls is not fp8kit.Plan else ""
        if _is_ours(cls):
            yield from _members(name, cls)


def _members(name, cls):
    ours = [each for each in cls.__mro__ if _is_ours(each)]
    names = {member for each in ours for member in [*vars(each), *inspect.get_annotations(each)]}
    if (sample := _samples().get(cls)) is not None:
        names |= vars(sample).keys() - vars(torch.nn.Linear(1, 1)).keys()
    for member in sorted(names & SHOWN_MEMBERS.get(name, names)):
        if not member.startswith("_"):
            value = getattr(cls, member, None)
            yield (
                f"{name}.{member}",
                _signature(value)
                if inspect.isroutine(value) and not inspect.ismethoddescriptor(value)
                else "",
            )


@functools.cache
def _samples():
    """Objects whose fields are set only when they are made."""
    identity = parser.parse_model(
        '<ir_version: 9, opset_import: ["": 19]> g (float[1] x) => (float[1] y) {y = Identity(x)}'
    )
    weight = fp8kit.quantize(torch.ones(1, 1))
    samples = weight, fp8kit.nn.Linear(weight), fp8kit.onnx.Session(identity, "cpu")
    return {type(each): each for each in samples}


def _is_ours(value):
    return getattr(value, "__module__", "").partition(".")[0] == "fp8kit"


class _Shown(str):
    __repr__ = str.__str__


def _signature(function):
    parameters = [
        each.replace(
            annotation=each.empty,
            default=each.empty if each.default is each.empty else _Shown(_value(each.default)),
        )
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]
    return str(inspect.Signature(parameters))


def _value(value):
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if dataclasses.is_dataclass(value):
        changed = [
            each.name
            for each in dataclasses.fields(value)
            if getattr(value, each.name) != each.default
        ]
        fields = ", ".join(f"{name}={_value(getattr(value, name))}" for name in changed)
        return f"{type(value).__name__}({fields})"
    return value.__name__ if inspect.isroutine(value) else repr(value)


def _sources():
    return [path.read_text() for path in Path(fp8kit.__file__).parent.rglob("*.py")]


def _variables():
    names = {name for text in _sources() for name in re.findall(r'"((?:FP8KIT|XDG)_\w+)"', text)}
    return ((f"${name}", "") for name in sorted(names))


def _command(name, command):
    if hasattr(command, "commands"):
        for word, inner in sorted(command.commands.items()):
            yield from _command(f"{name} {word}", inner)
        return
    arguments = [
        each.name + "..." * (each.nargs != 1) + ("" if each.required else f"={each.default!r}")
        for each in command.params
        if each.param_type_name == "argument"
    ]
    yield name, f"({', '.join(arguments)})"
    types = typing.get_type_hints(inspect.unwrap(command.callback))
    for option in command.params:
        if option.param_type_name == "option":
            value = "required" if option.required else _value(option.default)
            kind = "flag" if option.is_flag else _kind(types[option.name])
            for flag in (*option.opts, *option.secondary_opts):
                yield f"{name} {flag}", f" = {value} ({kind}{', repeatable' * option.multiple})"


def _kind(annotation):
    while inner := typing.get_args(annotation):  # of `list[int] | None`
        annotation = inner[0]
    return annotation.__name__


def main():
    sections = surface()
    breaks, _ = compare(pinned() if PINNED.exists() else {}, flat(sections))
    if breaks:
        sys.exit("\n  ".join(["Not written, since these would break users' programs:", *breaks]))
    text = f"# What users may rely on. After adding to it, run: {UPDATE}\n"
    for title, entries in sections.items():
        text += f"\n# {title}\n" + "".join(f"{name}{detail}\n" for name, detail in entries.items())
    PINNED.write_text(text)


if __name__ == "__main__":
    main()

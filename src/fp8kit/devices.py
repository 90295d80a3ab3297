"""The table of GPU architectures, and how a device or a name finds its row."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

import torch

from fp8kit.formats import find_format

Target = torch.device | str | int | None


@dataclass(frozen=True)
class Architecture:
    name: str
    fp8_units: bool = False  # has matrix instructions for its own encoding
    fnuz: bool = False  # its own encoding is FNUZ, not OCP
    exact_convert: bool = False  # Triton's float32-to-OCP cast is one exact instruction
    short_accumulator: bool = False  # its FP8 units keep fewer bits than float32
    dependent_launch: bool = False  # a kernel may start while the one before it ends
    processors: int = 64  # SMs or CUs; a real device reports its own
    gpu: bool = True


CPU = Architecture("cpu", gpu=False)

ARCHITECTURES = {
    row.name: row
    for row in (
        CPU,
        Architecture("sm80", processors=108),
        Architecture("sm86", processors=84),
        Architecture("sm89", fp8_units=True, short_accumulator=True, processors=128),
        Architecture(
            "sm90",
            fp8_units=True,
            exact_convert=True,
            short_accumulator=True,
            dependent_launch=True,
            processors=132,
        ),
        Architecture("sm100", fp8_units=True, exact_convert=True, processors=148),
        Architecture("sm103", fp8_units=True, exact_convert=True, processors=148),
        Architecture(
            "sm120", fp8_units=True, exact_convert=True, short_accumulator=True, processors=170
        ),
        Architecture(
            "sm121", fp8_units=True, exact_convert=True, short_accumulator=True, processors=48
        ),
        Architecture("gfx90a", processors=104),
        Architecture("gfx942", fp8_units=True, fnuz=True, processors=304),
        Architecture("gfx950", fp8_units=True, processors=256),
        Architecture("gfx1100", processors=96),
        Architecture("gfx1101", processors=60),
        Architecture("gfx1102", processors=32),
        Architecture("gfx1103", processors=12),
        Architecture("gfx1150", processors=16),
        Architecture("gfx1151", processors=40),
        Architecture("gfx1200", fp8_units=True, processors=32),
        Architecture("gfx1201", fp8_units=True, processors=64),
    )
}

_DEVICE_TYPES = ("cpu", "cuda", "meta", "mps", "xpu")


def architecture_of(target: Target) -> Architecture:
    """The row for a device or an architecture's name. An unlisted GPU gets a cautious one."""
    if target is None:
        target = "cuda" if torch.cuda.is_available() else "cpu"
    if isinstance(target, str):
        target = target.strip().lower()
        if target.partition(":")[0] not in _DEVICE_TYPES:
            return _named(target)
    elif isinstance(target, int):
        target = f"cuda:{target}"
    elif not isinstance(target, torch.device):
        raise TypeError(
            "target must be a device or a name such as 'sm90' or 'gfx942'; "
            f"got {type(target).__name__}."
        )
    device = torch.device(target)
    if device.type != "cuda":
        return CPU
    if torch.compiler.is_compiling():
        return _probe(device)
    if device.index is None:
        if not torch.cuda.is_available():
            raise ValueError("target is 'cuda', but PyTorch sees no GPU; name one, as in 'sm90'.")
        device = torch.device("cuda", torch.cuda.current_device())
    return _probe_once(device)


def fp8_dtype(target: Target = None, kind: str = "e4m3") -> torch.dtype:
    """The FP8 format of a device or architecture: FNUZ on gfx942, OCP everywhere else.

    `target` is a device, a name such as "gfx942:sramecc+:xnack-" or "sm90", or None for the
    current GPU (the CPU if there is none). `kind` is "e4m3" or "e5m2".
    """
    return find_format(kind, architecture_of(target).fnuz).dtype


def _named(name: str) -> Architecture:
    name = name.partition(":")[0]
    if name.startswith("sm"):
        name = name.replace("_", "").rstrip("af")  # nvcc spells sm90 as sm_90a
    return ARCHITECTURES.get(name) or Architecture(name)


def _probe(device: torch.device) -> Architecture:
    card = torch.cuda.get_device_properties(device)
    name = card.gcnArchName if torch.version.hip else f"sm{card.major}{card.minor}"
    return replace(_named(name), processors=card.multi_processor_count)


_probe_once = functools.cache(_probe)

"""The table of GPU architectures, and how a device or a name finds its row."""

from __future__ import annotations

import functools
import importlib.util
from dataclasses import dataclass, replace
from typing import Any

import torch

from fp8kit.cards import architecture_of_card
from fp8kit.checks import release_of
from fp8kit.formats import Format, find_format, format_of

Target = torch.device | str | int | None


@dataclass(frozen=True)
class Architecture:
    name: str
    family: str = "unknown"  # cards that share their tiles and matrix instructions
    fp8_units: bool = False  # has matrix instructions for its own encoding
    fp8_since_triton: tuple[int, int] | None = None  # an older Triton leaves those idle, silently
    scaled_mma: bool = False  # its matrix instructions apply MXFP8's scales themselves
    fnuz: bool = False  # its own encoding is FNUZ, not OCP
    exact_convert: bool = False  # Triton's float32-to-OCP cast is one exact instruction
    short_accumulator: bool = False  # its FP8 units keep fewer bits than float32
    flushes_subnormals: bool = False  # its 16-bit matrix instructions read them as zero
    dependent_launch: bool = False  # a kernel may start while the one before it ends
    measured: bool = False  # fp8kit's kernels have been timed on it
    chiplets: int = 1  # dies with an L2 of their own, to which programs are dealt in turn
    shared_kib: int = 64  # the shared memory that one program may have
    processors: int = 64  # SMs or CUs; a real device reports its own
    gpu: bool = True

    def __hash__(self) -> int:
        return hash(self.name)  # plans are cached by it, and all its fields would take longer

    @property
    def is_amd(self) -> bool:
        return self.name.startswith("gfx")


def _family(family: str, processors: dict[str, int], **traits: Any) -> dict[str, Architecture]:
    return {
        name: Architecture(name, family, processors=count, **traits)
        for name, count in processors.items()
    }


CPU = Architecture("cpu", "cpu", processors=1, gpu=False)
# Consumer Blackwell multiplies as Ada does.
_SM120 = Architecture(
    "sm120",
    "ada",
    fp8_units=True,
    scaled_mma=True,
    exact_convert=True,
    short_accumulator=True,
    shared_kib=99,
    processors=170,
)

ARCHITECTURES = {
    "cpu": CPU,
    **_family("ampere", {"sm80": 108}, shared_kib=163),
    **_family("ampere", {"sm86": 84}, shared_kib=99),
    **_family("ada", {"sm89": 128}, fp8_units=True, short_accumulator=True, shared_kib=99),
    **_family(
        "hopper",
        {"sm90": 132},
        fp8_units=True,
        exact_convert=True,
        short_accumulator=True,
        dependent_launch=True,
        measured=True,
        shared_kib=227,
    ),
    **_family(
        "blackwell",
        {"sm100": 148, "sm103": 148},
        fp8_units=True,
        scaled_mma=True,
        exact_convert=True,
        shared_kib=227,
    ),
    "sm120": _SM120,
    "sm121": replace(_SM120, name="sm121", processors=48, fp8_since_triton=(3, 8)),
    **_family("cdna2", {"gfx90a": 104}, flushes_subnormals=True),
    **_family("cdna3", {"gfx942": 304}, fp8_units=True, fnuz=True, chiplets=8),
    **_family(
        "cdna4", {"gfx950": 256}, fp8_units=True, scaled_mma=True, chiplets=8, shared_kib=160
    ),
    **_family("rdna3", {"gfx1100": 96, "gfx1101": 60, "gfx1102": 32, "gfx1103": 12}),
    **_family("rdna3", {"gfx1150": 16, "gfx1151": 40}),
    **_family("rdna4", {"gfx1200": 32, "gfx1201": 64}, fp8_units=True),
}

# These exist, so their names are no slips, but fp8kit has no tiles of their own for them.
_UNLISTED = (
    *("sm60", "sm61", "sm62", "sm70", "sm72", "sm75", "sm87", "sm101", "sm110"),
    *("gfx900", "gfx906", "gfx908", "gfx940", "gfx941", "gfx1010", "gfx1011", "gfx1012"),
    *("gfx1030", "gfx1031", "gfx1032", "gfx1033", "gfx1034", "gfx1035", "gfx1036"),
    *("gfx1152", "gfx1153", "gfx1250"),
)
_EARLY_MI300 = ("gfx940", "gfx941")
_DEVICE_TYPES = ("cpu", "cuda", "meta", "mps", "xpu")
_cpu_row = CPU


def architecture_of(target: Target) -> Architecture:
    """The row for a device, an architecture or a card. An unlisted GPU gets a cautious one."""
    device = device_of(target)
    if device is None:
        return _named(str(target))
    if device.type != "cuda":
        return _cpu_row
    return _probe(device) if torch.compiler.is_compiling() else _probe_once(device)


def device_of(target: Target) -> torch.device | None:
    """The device that `target` means, or None if it is the name of an architecture or a card."""
    if target is None:
        target = "cuda" if torch.cuda.is_available() else "cpu"
    if isinstance(target, str):
        target = target.strip().lower()
        if target.partition(":")[0] not in _DEVICE_TYPES:
            return None
    elif isinstance(target, int):
        target = f"cuda:{target}"
    elif not isinstance(target, torch.device):
        raise TypeError(
            "target must be a device or a name such as 'sm90' or 'gfx942'; "
            f"got {type(target).__name__}."
        )
    device = torch.device(target)
    if device.type == "cuda" and device.index is None and not torch.compiler.is_compiling():
        if not torch.cuda.is_available():
            raise ValueError("target is 'cuda', but PyTorch sees no GPU; name one, as in 'sm90'.")
        return torch.device("cuda", torch.cuda.current_device())
    return device


def fp8_dtype(target: Target = None, kind: str = "e4m3") -> torch.dtype:
    """The FP8 format of a device or architecture: FNUZ on gfx942, OCP everywhere else.

    `target` is a device, an architecture such as "gfx942:sramecc+:xnack-" or "sm_90a", a card such
    as "MI300X" or "NVIDIA H100 80GB HBM3", or None for the current GPU (the CPU if there is none).
    An unknown name raises, unless a GPU of this machine has it. `kind` is "e4m3" or "e5m2".
    """
    return find_format(kind, architecture_of(target).fnuz).dtype


def format_on(device: torch.device, dtype: torch.dtype | None) -> Format:
    """The format that a call asks for. None is the device's own E4M3."""
    return format_of(fp8_dtype(device) if dtype is None else dtype)


def known_gpu(name: str) -> Architecture:
    """The row for a GPU's name, which must be in the table."""
    row = _named(name)
    if not row.gpu or row.name not in ARCHITECTURES:
        raise ValueError(f"target must be one of {_listed()}, or a card of one; got {name!r}.")
    return row


def let_cpu_stand_for(architecture: Architecture) -> None:
    """Plan calls on CPU tensors as on this GPU, in a process that only compiles for it."""
    global _cpu_row
    _cpu_row = architecture


def _named(typed: str) -> Architecture:
    """A name that a person gave, in which a slip must not pass for an unlisted GPU."""
    name = typed.strip().lower().partition(":")[0]
    if name.startswith("sm"):
        name = name.replace("_", "").rstrip("af")  # nvcc spells sm90 as sm_90a
    if name in ARCHITECTURES or name in _UNLISTED:
        return _row_for(name)
    if (of_card := architecture_of_card(name)) is not None:
        return _row_for(of_card)
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        if name in (_architecture_name(card), card.name.lower()):
            return _row_for(_architecture_name(card))
    raise ValueError(
        f"target must be one of {_listed()}, a card such as 'MI300X' or 'H100', or a device such "
        f"as 'cuda:0'; got {typed!r}, which fp8kit does not know."
    )


def _listed() -> str:
    return ", ".join([each.name for each in ARCHITECTURES.values() if each.gpu])


def _row_for(name: str) -> Architecture:
    return ARCHITECTURES.get(name) or Architecture(name, fnuz=name in _EARLY_MI300)


def _architecture_name(card: Any) -> str:
    name: str = card.gcnArchName if torch.version.hip else f"sm{card.major}{card.minor}"
    return name.partition(":")[0]


def _probe(device: torch.device) -> Architecture:
    card = torch.cuda.get_device_properties(device)
    return replace(_row_for(_architecture_name(card)), processors=card.multi_processor_count)


_probe_once = functools.cache(_probe)


@functools.cache
def triton_release() -> tuple[int, ...]:
    """Empty without Triton."""
    if importlib.util.find_spec("triton") is None:
        return ()
    return release_of(importlib.import_module("triton").__version__)

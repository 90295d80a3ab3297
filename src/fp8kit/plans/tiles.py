"""The portable product's tiles for each family of cards. Only Hopper's have been timed.

A tile is here because `fp8kit check --target` passes it. Each has at least 16 bytes of both
operands for every thread, so that no load is narrower.
"""

from __future__ import annotations

from typing import NamedTuple

from fp8kit.devices import triton_release
from fp8kit.plans.plan import Tile


class TileSet(NamedTuple):
    lanes: int  # threads in a warp
    fp8: tuple[Tile, ...]  # on FP8 units
    decoding: tuple[Tile, ...]  # codes are decoded in registers
    sixteen_bit: tuple[Tile, ...]  # no codes are left: all were decoded into copies
    convolving: tuple[Tile, ...]  # on FP8 units; 16-bit operands take steps half as deep
    copying_a: tuple[Tile, ...] = ()  # b is decoded in registers
    copying_b: tuple[Tile, ...] = ()  # a is decoded in registers
    gated: Tile | None = None  # on FP8 units, for a block of 128 gates and their ups
    scaled: tuple[Tile, ...] = ()  # for the instructions that apply MXFP8's scales

    @property
    def shallow(self) -> Tile:
        """For scales that change every 32 or 64 of K, and for byte loads, which need registers."""
        return Tile(64, 64, 32, warps=128 // self.lanes, stages=2)

    @property
    def float32(self) -> Tile:
        return Tile(64, 64, 32, warps=256 // self.lanes, stages=2)

    @property
    def gathering(self) -> Tile:
        """For a convolution whose channels are read one at a time."""
        return Tile(64, 64, 32, warps=128 // self.lanes, stages=1)

    @property
    def direct(self) -> Tile:
        """For a convolution whose groups are too narrow for the matrix units."""
        return Tile(32, 64, 1, warps=128 // self.lanes, stages=1)


def needs_more_registers() -> bool:
    """From Triton 3.8 on a few tiles would spill, so their warps, stages or registers differ."""
    return triton_release() >= (3, 8)


def _swapped(m: int, n: int, k: int, warps: int, stages: int) -> Tile:
    return Tile(m, n, k, warps, stages, swapped=True)


def _register_fed(m: int, n: int, k: int, warps: int, stages: int) -> Tile:
    return Tile(m, n, k, warps, stages, swapped=True, interleaved=True)


# Below 64 rows Triton leaves the FP8 units of sm90 and sm100 for 16-bit ones without saying so.
_WEIGHTS_AS_ROWS = (_swapped(16, 64, 128, 4, 8), _swapped(32, 64, 128, 4, 8))

_HOPPER = TileSet(
    lanes=32,
    fp8=(*_WEIGHTS_AS_ROWS, Tile(64, 64, 128, 4, 6), Tile(64, 128, 128, 4, 4)),
    decoding=(
        _register_fed(16, 64, 128, 4, 4),
        _register_fed(32, 64, 128, 4, 6),
        _register_fed(64, 64, 128, 4, 4),
        _register_fed(128, 128, 64, 8, 4),
    ),
    sixteen_bit=(Tile(128, 128, 64, 8, 5), Tile(128, 256, 64, 8, 4, persistent=True)),
    convolving=(
        Tile(64, 128, 128, 4, 3, registers=168),
        Tile(128, 64, 128, 4, 3),
        Tile(64, 128, 64, 4, 3),
        Tile(64, 64, 128, 4, 4),
    ),
    copying_a=(_register_fed(256, 128, 64, 8, 4),),
    copying_b=(Tile(128, 256, 64, 8, 4, interleaved=True),),
    gated=Tile(64, 256, 128, 8, 4),
)
_BLACKWELL = TileSet(
    lanes=32,
    fp8=(*_WEIGHTS_AS_ROWS, Tile(128, 64, 128, 4, 4), Tile(128, 128, 128, 8, 5)),
    decoding=(Tile(16, 64, 128, 4, 4), Tile(64, 64, 128, 4, 4)),
    sixteen_bit=(Tile(128, 128, 64, 8, 5),),
    convolving=(Tile(128, 64, 128, 8, 3), Tile(128, 128, 128, 8, 3)),
    # Below 128 rows Triton multiplies in bfloat16.
    scaled=(Tile(128, 128, 128, 8, 4),),
)
_AMPERE = TileSet(
    lanes=32,
    fp8=(Tile(16, 64, 128, 4, 5), Tile(64, 64, 128, 4, 4), Tile(128, 128, 128, 8, 3)),
    decoding=(Tile(16, 64, 128, 4, 4), Tile(64, 64, 64, 4, 5)),
    sixteen_bit=(Tile(128, 128, 64, 8, 3), Tile(128, 256, 32, 8, 4)),
    convolving=(Tile(64, 64, 128, 4, 3), Tile(128, 128, 128, 8, 3)),
)
# Only steps of 128 reach gfx950's double-rate instruction.
_CDNA = TileSet(
    lanes=64,
    fp8=(
        Tile(16, 32, 128, 2, 2),
        Tile(64, 64, 128, 4, 2),
        Tile(128, 128, 128, 4, 2),
        Tile(256, 128, 128, 8, 2),
    ),
    decoding=(Tile(16, 32, 128, 2, 2), Tile(64, 64, 64, 4, 2)),
    sixteen_bit=(Tile(128, 128, 64, 4, 2),),
    convolving=(Tile(64, 64, 128, 4, 2), Tile(128, 128, 128, 8, 2)),
)
_RDNA = TileSet(
    lanes=32,
    fp8=(Tile(16, 64, 128, 4, 2), Tile(64, 64, 128, 4, 2), Tile(128, 128, 128, 8, 2)),
    decoding=(Tile(16, 32, 64, 2, 2), Tile(64, 64, 64, 8, 2)),
    sixteen_bit=(Tile(128, 64, 32, 8, 2), Tile(128, 128, 32, 8, 2)),
    convolving=(Tile(64, 64, 128, 8, 2), Tile(128, 64, 64, 8, 2)),
)

TILE_SETS = {
    "ampere": _AMPERE,
    "ada": _AMPERE._replace(gated=Tile(64, 256, 128, 8, 3), scaled=_AMPERE.fp8),
    "hopper": _HOPPER,
    "blackwell": _BLACKWELL,
    "cdna2": _CDNA,
    "cdna3": _CDNA._replace(gated=Tile(128, 256, 128, 8, 2)),
    "cdna4": _CDNA._replace(gated=Tile(128, 256, 128, 8, 2), scaled=_CDNA.fp8),
    "rdna3": _RDNA,
    "rdna4": _RDNA._replace(gated=Tile(64, 256, 128, 8, 2)),
    "unknown": _RDNA,  # the smallest, which any card can hold
    # Triton's interpreter, whose time goes by the step and hardly by its size.
    "cpu": TileSet(
        32,
        (),
        (Tile(128, 128, 128, 16, 2),),
        (),
        (Tile(128, 64, 256, 16, 2),),
        gated=Tile(32, 256, 128, 16, 2),
    ),
}

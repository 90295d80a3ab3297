"""Finds writes to registers that one of Hopper's asynchronous products may still be reading.

A `wgmma` can take its left operand from registers. Before CUDA 13.3, ptxas reuses those too early
if a loop leaves such products in flight. The results are then wrong now and then, which a test on
a card can miss, so the machine code is searched.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_OPERAND_REGISTERS = 4
_MOST_GROUPS = 64  # more than a wait can leave in flight
_WIDTHS = ((r"\.128|^LDSM.*\.4$", 4), (r"\.64|\.WIDE|^CS2R$|^LDSM.*\.2$", 2), (r"", 1))

# For each register that is being read, how many groups of products have been committed since.
_InFlight = frozenset[tuple[int, int]]


class Instruction(NamedTuple):
    predicate: str
    mnemonic: str
    operands: str

    @property
    def target(self) -> int | None:
        """The index that a branch goes to. Every instruction has 16 bytes."""
        if not self.mnemonic.startswith("BRA"):
            return None
        return int(re.findall(r"0x\w+", self.operands)[-1], 16) // 16


def racing_writes(code: Sequence[Instruction]) -> int:
    """How many instructions do so, on any path through the code."""
    if not any(map(_registers_read, code)):
        return 0
    racing: set[int] = set()
    seen: set[tuple[int, _InFlight]] = set()
    waiting: list[tuple[int, _InFlight]] = [(0, frozenset())]
    while waiting:
        index, in_flight = state = waiting.pop()
        if state in seen or index == len(code):
            continue
        seen.add(state)
        if any(register in _registers_written(code[index]) for register, _ in in_flight):
            racing.add(index)
        after = _after(code[index], in_flight)
        waiting += [(each, after) for each in _successors(code[index], index)]
    return len(racing)


def _after(instruction: Instruction, in_flight: _InFlight) -> _InFlight:
    if instruction.mnemonic.startswith("WARPGROUP.DEPBAR"):
        left = int(instruction.operands.rpartition(",")[2], 16)
        return frozenset(each for each in in_flight if each[1] <= left)
    if "GMMA" not in instruction.mnemonic:
        return in_flight
    commits = "gsb0" in instruction.operands
    reading = in_flight | {(register, 0) for register in _registers_read(instruction)}
    return frozenset((register, min(age + commits, _MOST_GROUPS)) for register, age in reading)


def _successors(instruction: Instruction, index: int) -> Iterator[int]:
    if instruction.target is not None:
        yield instruction.target
    is_conditional = instruction.predicate or "," in instruction.operands
    if is_conditional or not instruction.mnemonic.startswith(("BRA", "EXIT")):
        yield index + 1


def _registers_read(instruction: Instruction) -> range:
    found = "GMMA" in instruction.mnemonic and re.match(r" *R\d+, R(\d+)", instruction.operands)
    return range(int(found[1]), int(found[1]) + _OPERAND_REGISTERS) if found else range(0)


def _registers_written(instruction: Instruction) -> range:
    mnemonic = instruction.mnemonic
    first = r" *\w+, R(\d+)" if mnemonic.startswith(("SHFL", "ATOM")) else r" *R(\d+)"
    if not (found := re.match(first, instruction.operands)):
        return range(0)
    width = next(width for pattern, width in _WIDTHS if re.search(pattern, mnemonic))
    return range(int(found[1]), int(found[1]) + width)

"""What the compiler made of a kernel, read from its AMD or NVIDIA assembly."""

from __future__ import annotations

import functools
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import triton

from fp8kit.check.wgmma_races import Instruction, racing_writes

_MATRIX = re.compile(r"v_mfma|v_wmma|\w*MMA\b")
_LOAD = re.compile(r"(buffer|global|flat)_load|LDG(STS)?\.")
_LOAD_BYTES = (
    (r"x4|b128|\.128", 16),
    (r"x3|b96", 12),
    (r"x2|b64|\.64", 8),
    (r"byte|[ui]8|[US]8", 1),
    (r"short|[uib]16|[US]16", 2),
    (r"", 4),
)


@dataclass(frozen=True)
class KernelFacts:
    name: str
    matrix_instructions: tuple[str, ...]
    registers: int
    spilled_bytes: int
    shared_bytes: int
    loop_length: int  # instructions in the innermost loop that multiplies; 0 if there is none
    loop_products: int  # the matrix instructions among them
    loop_load_widths: tuple[int, ...]  # the bytes of each load from global memory there
    vector_instructions: int = 0  # in all of an AMD kernel
    racing_writes: int = 0  # to registers that an asynchronous product may still be reading


class _Listing(NamedTuple):
    opcodes: list[str]
    jumps: list[tuple[int, int]]  # from, to
    registers: int
    spilled_bytes: int
    racing_writes: int = 0


@functools.cache
def inspect_kernel(kernel: Any) -> KernelFacts:
    if "amdgcn" in kernel.asm:
        listing = _amd_listing(kernel.asm["amdgcn"])
    else:
        listing = _nvidia_listing(kernel.asm["cubin"], multiplies="mma" in kernel.asm["ptx"])
    loops = [listing.opcodes[start : end + 1] for end, start in listing.jumps if start <= end]
    loop = min((each for each in loops if any(map(_MATRIX.match, each))), key=len, default=[])
    # Only the PTX shows that one of sm100's products takes scales.
    kind = ".block_scale" * bool(
        re.search(r"tcgen05\.mma\S*block_scale", kernel.asm.get("ptx", ""))
    )
    return KernelFacts(
        kernel.name,
        tuple(sorted({each + kind for each in listing.opcodes if _MATRIX.match(each)})),
        listing.registers,
        listing.spilled_bytes,
        kernel.metadata.shared,
        len(loop),
        len(list(filter(_MATRIX.match, loop))),
        tuple(_load_width(opcode) for opcode in loop if _LOAD.match(opcode)),
        sum(opcode.startswith("v_") for opcode in listing.opcodes),
        listing.racing_writes,
    )


def _load_width(opcode: str) -> int:
    return next(width for pattern, width in _LOAD_BYTES if re.search(pattern, opcode))


def _amd_listing(text: str) -> _Listing:
    opcodes: list[str] = []
    labels, branches = {}, []
    for line in text.partition("\n.Lfunc_end")[0].splitlines():
        match line.partition(";")[0].split():
            case [label] if label.endswith(":"):
                labels[label[:-1]] = len(opcodes)
            case [opcode, *operands] if not opcode.startswith("."):
                if "branch" in opcode:
                    branches.append((len(opcodes), operands[-1]))
                opcodes.append(opcode)
    spilled = 4 * _number(r"\.vgpr_spill_count:\s*", text)
    return _Listing(
        opcodes,
        [(index, labels[label]) for index, label in branches],
        _number(r"\.vgpr_count:\s*", text),
        max(spilled, _number(r"\.private_segment_fixed_size:\s*", text)),
    )


def _nvidia_listing(cubin: bytes, multiplies: bool) -> _Listing:
    usage = _cuobjdump(cubin, "-res-usage")
    stack = _number("STACK:", usage)
    # Disassembling takes as long as compiling, and tells only about products and the stack.
    text = _cuobjdump(cubin, "-sass") if multiplies or stack else ""
    code = nvidia_instructions(text)
    jumps = [(index, each.target) for index, each in enumerate(code) if each.target is not None]
    opcodes = [each.mnemonic for each in code]
    # Triton 3.9's LLVM may declare a slot that no instruction stores to or loads from.
    uses_stack = any(opcode.startswith(("STL", "LDL")) for opcode in opcodes)
    spilled = stack if uses_stack else 0
    return _Listing(opcodes, jumps, _number("REG:", usage), spilled, racing_writes(code))


def nvidia_instructions(text: str) -> list[Instruction]:
    lines = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(@\S+ )?([A-Z][\w.]*)(.*?);", text)
    return [Instruction(*each) for each in lines]


def _cuobjdump(cubin: bytes, option: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        command = [triton.knobs.nvidia.cuobjdump.path, option, path]
        done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise OSError(
            f"Triton's cuobjdump cannot read this target's code ({done.stderr.strip()}). "
            "Name a newer one with TRITON_CUOBJDUMP_PATH."
        )
    return done.stdout


def _number(prefix: str, text: str) -> int:
    return int(re.findall(prefix + r"(\d+)", text)[0])

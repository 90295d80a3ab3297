"""Makes a process without a GPU plan and compile as it would on one.

The real launchers run on CPU tensors, so Triton specialises each kernel just as a launch would.
This cannot be undone, and in Triton 3.6 the first target's FP8 converters stick: use one process
for each target, without TRITON_INTERPRET.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from fp8kit.devices import Architecture, let_cpu_stand_for
from fp8kit.plans.tiles import TILE_SETS


class Launch(NamedTuple):
    kernel: Any  # Triton's CompiledKernel
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]


@dataclass
class _DriverWithoutDevice:
    target: Any

    def get_current_target(self) -> Any:
        return self.target

    def get_current_device(self) -> Any:
        return self.target.arch  # Triton keys its kernels by this

    def get_current_stream(self, device: object) -> int:
        return 0


def pretend_to_be(architecture: Architecture, on_launch: Callable[[Launch], None]) -> None:
    """From now on each kernel is compiled and handed to `on_launch`, in place of being launched."""
    name, lanes = architecture.name, TILE_SETS[architecture.family].lanes
    target = GPUTarget(*(("hip", name) if architecture.is_amd else ("cuda", int(name[2:]))), lanes)
    triton.runtime.driver.set_active(_DriverWithoutDevice(target))
    let_cpu_stand_for(architecture)
    run = JITFunction.run

    def compile_only(self: Any, *arguments: Any, grid: Any, warmup: bool, **options: Any) -> None:
        on_launch(Launch(run(self, *arguments, grid=grid, warmup=True, **options), grid, arguments))

    JITFunction.run = compile_only

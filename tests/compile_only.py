"""Runs fp8kit's real launchers on CPU tensors, compiling each kernel for a GPU in place of
launching it. Use it in a process of its own, without Triton's interpreter."""

import re
import subprocess
import tempfile

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import fp8kit.backends
import fp8kit.devices


class _DriverWithoutDevice:
    def __init__(self, name):
        if name.startswith("sm"):
            self.target = GPUTarget("cuda", int(name[2:]), 32)
        else:
            self.target = GPUTarget("hip", name, 64 if name.startswith("gfx9") else 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return self.target.arch

    def get_current_stream(self, device):
        return 0


def pretend_to_be(name):
    """Returns a list, to which every launch from now on adds its compiled kernel."""
    compiled = []
    triton.runtime.driver.set_active(_DriverWithoutDevice(name))
    fp8kit.devices.CPU = fp8kit.devices.ARCHITECTURES[name]
    fp8kit.backends._check_triton = lambda *_: None
    run = JITFunction.run

    def compile_kernel(self, *args, warmup, **kwargs):
        compiled.append(run(self, *args, warmup=True, **kwargs))

    JITFunction.run = compile_kernel
    return compiled


def _cuobjdump(kernel, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, file.name], text=True)


def assembly(kernel):
    return kernel.asm["amdgcn"] if "amdgcn" in kernel.asm else _cuobjdump(kernel, "-sass")


def spills(kernel):
    if "amdgcn" in kernel.asm:
        return int(re.search(r"\.vgpr_spill_count:\s*(\d+)", kernel.asm["amdgcn"])[1])
    return int(re.search(r"STACK:(\d+)", _cuobjdump(kernel, "-res-usage"))[1])

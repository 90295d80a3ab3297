"""Runs fp8kit's real launchers on CPU tensors, compiling each kernel for a GPU in place of
launching it. `python compile_only.py TARGET WORKLOAD` prints what was compiled as JSON."""

import json
import re
import subprocess
import sys
import tempfile

import torch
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
        return subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, option, file.name], text=True
        )


def assembly(kernel):
    return kernel.asm["amdgcn"] if "amdgcn" in kernel.asm else _cuobjdump(kernel, "-sass")


def spills(kernel):
    if "amdgcn" in kernel.asm:
        return int(re.search(r"\.vgpr_spill_count:\s*(\d+)", kernel.asm["amdgcn"])[1])
    return int(re.search(r"STACK:(\d+)", _cuobjdump(kernel, "-res-usage"))[1])


def _operand(rows, k, block, dtype):
    # Uninitialised: no kernel runs.
    return fp8kit.quantize(torch.empty(rows, k, dtype=torch.bfloat16), dtype, block=block)


def _portable_cases(target):
    own = fp8kit.fp8_dtype(target)
    foreign = torch.float8_e5m2fnuz if own == torch.float8_e4m3fn else torch.float8_e4m3fn
    x = torch.empty(64, 1024, dtype=torch.bfloat16)
    fp8kit.cast(x, own)
    fp8kit.cast(x.double(), foreign, saturate=False)
    fp8kit.quantize(x, own, scale=1.0, pow2=True)
    fp8kit.quantize(x, own, block="tensor")
    yield "quantizers"
    with fp8kit.use_backend("portable"):
        for case, m, k, a_block, b_block, dtype in [
            ("own, rows", 4096, 1024, "row", "row", own),
            ("own, blocks", 4096, 1024, (1, 128), (128, 128), own),
            ("own, few rows", 1, 1024, "row", "row", own),
            ("unaligned", 1, 1000, "row", "row", own),
            ("foreign", 4096, 1024, "row", "row", foreign),
            ("narrow blocks", 1, 1024, "column", "row", own),
        ]:
            a, b = _operand(m, k, a_block, dtype), _operand(4096, k, b_block, dtype)
            yield "quantizers"
            fp8kit.gemm(a, b, bias=torch.empty(4096))
            yield case
        fp8kit.linear(x, b, recipe="weight_only")
        yield "weight only"


def _sweep_cases(compiled, recipe):
    layer = torch.nn.Linear(8192, 1280, dtype=torch.bfloat16)
    layer = fp8kit.nn.Linear.from_float(layer, recipe=recipe).requires_grad_(False)
    compiled.clear()
    x = torch.empty(4096, 8192, dtype=torch.bfloat16)
    for m in range(1, 4097):
        layer(x[:m])
        yield f"M = {m}"


def main(target, workload):
    compiled, report = pretend_to_be(target), {}
    cases = {
        "portable": _portable_cases(target),
        "sweep-epilogue": _sweep_cases(compiled, "rowwise"),
        "sweep-step": _sweep_cases(compiled, "blockwise"),
    }[workload]
    for case in cases:
        while compiled:
            kernel = compiled.pop()
            if kernel.hash not in report:
                matrix = re.findall(r"\b(?:v_mfma|v_wmma|\w+MMA\b)[\w.]*", assembly(kernel))
                report[kernel.hash] = {
                    "case": case,
                    "name": kernel.name,
                    "shared": kernel.metadata.shared,
                    "spills": spills(kernel),
                    "matrix_instructions": sorted(set(matrix)),
                }
    print(json.dumps(list(report.values())))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Every kernel compiles for one target of each family, to the instructions that it should."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import environment_without_interpreter

SHARED_MEMORY = {"sm90": 227, "sm80": 163, "sm89": 99, "sm100": 227, "gfx950": 160}
# The matrix instruction for the card's own format, and for operands decoded to float16.
INSTRUCTIONS = {
    "sm80": (r"HMMA", r"HMMA"),
    "sm89": (r"QMMA.*E4M3", r"HMMA"),
    "sm90": (r"QGMMA.*E4M3", r"HGMMA"),
    "sm100": (r"UTCQMMA", r"UTCHMMA"),
    "gfx90a": (r"v_mfma.*f16", r"v_mfma.*f16"),
    "gfx942": (r"v_mfma.*fp8_fp8", r"v_mfma.*f16"),
    "gfx950": (r"v_mfma.*(f8f6f4|fp8_fp8)", r"v_mfma.*f16"),
    "gfx1100": (r"v_wmma.*f16", r"v_wmma.*f16"),
    "gfx1201": (r"v_wmma.*fp8_fp8", r"v_wmma.*f16"),
}


def compile_report(target, workload):
    """One process for each target: in Triton 3.6 the first target's FP8 converters stick."""
    environment = environment_without_interpreter()
    script = Path(__file__).with_name("compile_only.py")
    done = subprocess.run(
        [sys.executable, script, target, workload], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


def uses(kernel, pattern):
    return any(re.match(pattern, name) for name in kernel["matrix_instructions"])


@pytest.mark.parametrize("target", INSTRUCTIONS)
def test_portable_kernels(target):
    own, decoded = INSTRUCTIONS[target]
    report = compile_report(target, "portable")
    assert {kernel["name"] for kernel in report} == {"_cast", "_quantize", "_tiled_product"}
    for kernel in report:
        assert kernel["shared"] <= 1024 * SHARED_MEMORY.get(target, 64), kernel
        if kernel["case"].startswith("own"):
            assert uses(kernel, own), kernel
        if kernel["case"].startswith("foreign"):
            assert uses(kernel, decoded), kernel


@pytest.mark.parametrize("scaling", ["epilogue", "step"])
def test_a_sweep_of_m_on_hopper_compiles_few_kernels_and_none_spills(scaling):
    report = compile_report("sm90", f"sweep-{scaling}")
    assert {kernel["name"] for kernel in report} == {
        "_quantize",
        "_skinny_product",
        "_persistent_product",
        "_sum_parts",
    }
    assert sum(kernel["name"] == "_quantize" for kernel in report) == 1
    assert len(report) <= 14
    for kernel in report:
        assert kernel["spills"] == 0, kernel
        assert kernel["shared"] <= 1024 * SHARED_MEMORY["sm90"], kernel
        if kernel["name"].endswith("product"):
            assert uses(kernel, "QGMMA"), kernel
            assert not uses(kernel, "HG?MMA"), kernel

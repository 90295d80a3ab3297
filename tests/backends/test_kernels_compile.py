"""Every kernel and plan compiles, for one target of each family, to what it should."""

import json
import re
from dataclasses import replace
from itertools import product

import pytest
import torch
import triton

from fp8kit.check.assembly import KernelFacts
from fp8kit.check.expectations import product_faults, resource_faults
from fp8kit.devices import ARCHITECTURES
from fp8kit.plans.plan import OperandLayout, Plan, Problem, Tile
from tests.support import run_python
from tests.support.compile_matrix import each_target_and_share

# The instruction for the card's own format at large M, and its shared memory in KiB.
TARGETS = {
    "sm90": (r"QGMMA.*E4M3", 227),
    "sm86": (r"HMMA", 99),
    "sm89": (r"QMMA.*E4M3", 99),
    "sm100": (r"UTCQMMA", 227),
    "gfx90a": (r"v_mfma_f32_16x16x16f16", 64),
    "gfx942": (r"v_mfma_f32_16x16x32_fp8_fp8", 64),
    "gfx950": (r"v_mfma_f32_16x16x128_f8f6f4", 160),
    "gfx1100": (r"v_wmma_f32_16x16x16_f16", 64),
    "gfx1201": (r"v_wmma_f32_16x16x16_fp8_fp8", 64),
}


def test_every_family_has_a_target_here():
    families = {row.family for row in ARCHITECTURES.values() if row.gpu}
    assert {ARCHITECTURES[name].family for name in TARGETS} == families


@each_target_and_share(TARGETS)
def test_check_passes_every_kernel(target, share):
    instruction, shared_kib = TARGETS[target]
    only = share(target)
    report = run_python("-m", "fp8kit", "check", "--target", target, "--only", only, "--json")
    kernels = json.loads(report)["kernels"]
    names = {"_cast", "_quantize", "_tiled_gemm", "_copy_operand", "_sum_parts"}
    names |= {
        "_both_ways",
        "_transpose",
        "_dequantize",
        "_list_tiles",
        "_sum_groups",
        "_pad_groups",
    }
    names |= {"_grouped_gemm", "_inverse_rms", "_logits", "_store_keys"}
    names |= {"_convolve", "_max_pool", "_finish", "_attend"}
    names |= {"_sort_slots", "_dispatch", "_combine", "_combine_gradients"}
    names |= {"_activate", "_activation_gradients", "_count_slots", "_fill_zeros"}
    names |= {"_activating_gemv", "_combining_gemv", "_quantize_activated", "_quantize_gated"}
    names |= {"_prepare_queries", "_prepare_keys", "_prepare_values", "_store_kv", "_join_splits"}
    names |= {"_paged_attention", "_attention", "_embed_positions"}
    if target == "sm90":
        names |= {"_skinny_gemm", "_persistent_gemm", "_streamed_logits", "_gemv"}
        names |= {"_persistent_attention"}
    assert {kernel["facts"]["name"] for kernel in kernels} == names
    for kernel in kernels:
        facts = kernel["facts"]
        assert facts["registers"] > 0, kernel
        if ", rows of 8192" in kernel["case"] and target in ("gfx942", "gfx950", "gfx1201"):
            assert 8 < kernel["element_instructions"] <= 16, kernel
        assert facts["spilled_bytes"] == facts["racing_writes"] == 0, kernel
        assert facts["shared_bytes"] <= 1024 * shared_kib, kernel
        if kernel["plan"] and kernel["case"].startswith(
            (
                "gemm: row scales",
                "grouped_gemm: row scales",
                "fused_moe: row scales",
                "logits: contiguous",
                "logits: pages of 64",
            )
        ):
            assert re.match(instruction, facts["matrix_instructions"][0]), kernel
        if ", 64 heads of 128" in kernel["case"] and facts["name"] == "_logits":  # not by TMA
            assert 16 in facts["loop_load_widths"], kernel
        if kernel["case"] == "gemm: odd K" and kernel["plan"] and "copied" not in kernel["plan"]:
            assert set(facts["loop_load_widths"]) == {1}, kernel


@pytest.mark.slow
def test_explain_says_whether_triton_uses_the_fp8_units_of_sm121():
    program = """if True:
        import torch, fp8kit
        from fp8kit.devices import known_gpu
        from fp8kit.check.stand_in import pretend_to_be

        data = torch.ones(64, 128).to(torch.float8_e4m3fn)
        a, launches = fp8kit.QTensor(data, torch.ones(()), "tensor"), []
        pretend_to_be(known_gpu("sm121"), launches.append)
        with fp8kit.use_backend("portable"):
            fp8kit.gemm(a, a)
        print(fp8kit.explain(a, a, target="sm121").fp8_units)
        print(".e4m3.e4m3" in launches[-1].kernel.asm["ptx"])
    """
    said, used = run_python("-c", program).split()
    assert said == used == str(not triton.__version__.startswith(("3.6.", "3.7.")))


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({}, None),
        ({"matrix_instructions": ("v_mfma_f32_16x16x16_f16",)}, "should multiply with"),
        ({"matrix_instructions": ()}, "should multiply with"),
        ({"spilled_bytes": 4}, "spills"),
        ({"racing_writes": 1}, "overwrites registers"),
        ({"shared_bytes": 65537}, "shared memory"),
        ({"loop_load_widths": (16,) * 7 + (8, 8)}, "fewer than 16 bytes"),
        ({"loop_length": 513}, "more than 8 instructions"),
    ],
)
def test_each_expectation_can_fail(change, fault):
    side = OperandLayout(torch.float8_e4m3fnuz, 1, None, True)
    plan = Plan("portable", True, "", "tiled", Tile(128, 128, 128, 4, 2))
    good = KernelFacts("", ("v_mfma_f32_16x16x32_fp8_fp8",), 200, 0, 65536, 512, 64, (16,) * 8)
    facts, card = replace(good, **change), ARCHITECTURES["gfx942"]
    faults = [
        *resource_faults(facts, card),
        *product_faults(facts, card, plan, Problem(4096, 4096, 4096, side, side)),
    ]
    assert [fault in each for each in faults] == [True] * bool(fault)


@pytest.mark.parametrize(
    ("target", "recipe"),
    [*product(("sm90", "sm89", "gfx942"), ["rowwise"]), ("sm90", "blockwise")],
)
@pytest.mark.slow
def test_a_sweep_of_m_compiles_few_kernels(target, recipe):
    kernels = json.loads(run_python("-m", "tests.support.compile_sweep", target, recipe, "dense"))
    assert sum(kernel["name"] == "_quantize" for kernel in kernels) == 1
    assert 4 <= len(kernels) <= 12
    assert not any(kernel["spills"] for kernel in kernels)
    for kernel in kernels:
        if kernel["name"] == "_tiled_gemm":
            # Triton likes to fold the float32 addition of each step back into the FP8 units.
            assert kernel["tile_additions"] == (target == "sm89")


@pytest.mark.slow
def test_grouped_training_compiles_few_kernels_for_any_number_of_tokens():
    kernels = json.loads(
        run_python("-m", "tests.support.compile_sweep", "gfx942", "rowwise", "grouped")
    )
    assert 10 <= len(kernels) <= 20
    assert not any(kernel["spills"] for kernel in kernels)


@pytest.mark.slow
@pytest.mark.parametrize(("target", "recipe"), [("gfx942", "blockwise"), ("sm90", "rowwise")])
def test_experts_compile_few_kernels_for_any_number_of_tokens(target, recipe):
    kernels = json.loads(run_python("-m", "tests.support.compile_sweep", target, recipe, "experts"))
    assert 10 <= len(kernels) <= 22
    assert not any(kernel["spills"] for kernel in kernels)

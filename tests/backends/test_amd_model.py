"""The code that Triton compiles for AMD cards, run on a CPU model of their instructions."""

import json
import shutil
from pathlib import Path

import pytest

import fp8kit
from tests.support import run_python
from tests.support.compile_matrix import each_target_and_share

TARGETS = ("gfx942", "gfx950", "gfx1201", "gfx1100", "gfx90a")


def run_on_model(target, pattern="", **environment):
    outcomes = json.loads(
        run_python("-m", "tests.support.amd_model", target, pattern, **environment)
    )
    assert outcomes
    assert all(each["launches"] for each in outcomes), [each["fault"] for each in outcomes]
    return outcomes


def run_with_mistake(folder, target, pattern, file, right, wrong):
    """On a copy of the package in which one piece of source is replaced."""
    source = shutil.copytree(Path(fp8kit.__file__).parent, folder / "fp8kit") / file
    text = source.read_text()
    assert text.count(right) == 1
    source.write_text(text.replace(right, wrong))
    return run_on_model(target, pattern, PYTHONPATH=str(folder))


@each_target_and_share(TARGETS)
def test_every_kernel_and_plan_gives_the_right_answer(target, share):
    outcomes = run_on_model(target, share(target))
    assert [each for each in outcomes if each["fault"]] == []
    operators = {"cast", "quantize", "gemm", "grouped_gemm", "transpose", "sum_groups"}
    operators |= {"logits", "store_paged_keys", "conv2d", "max_pool", "epilogue", "attention"}
    operators |= {"paged_attention"}
    operators |= {"fused_moe"} if share(target) else {"fused_moe", "fused_moe, whole"}
    assert {each["operator"] for each in outcomes} == operators
    covered = " ".join(f"{each['case']} {each['plan']}" for each in outcomes)
    for feature in ("row scales", "block scales", "preshuffled", "K split", "odd K", "weight only"):
        assert feature in covered
    assert "along K" in covered
    assert "both ways" in covered


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.slow
def test_a_scale_along_the_wrong_axis_fails(target, tmp_path):
    outcomes = run_with_mistake(
        tmp_path,
        target,
        "^gemm: row scales.*tile 64x64x",
        "backends/portable/gemms/tiled.py",
        right="sums *= _along_m(a_scale, CONFIG) * _along_n(b_scale, CONFIG)",
        wrong="sums *= _along_m(a_scale, CONFIG) * _along_m(b_scale, CONFIG)",
    )
    assert all(each["error"] > 0.1 for each in outcomes)


@pytest.mark.slow
def test_another_groups_scales_fail(tmp_path):
    outcomes = run_with_mistake(
        tmp_path,
        "gfx942",
        "grouped_gemm: (along K, )?row scales.*tile 64x64x",
        "backends/portable/gemms/grouped.py",
        right="else a_scales,\n                Scales(b_scales.ptr + offset(group,",
        wrong="else a_scales,\n                Scales(b_scales.ptr + offset(group * 0,",
    )
    assert [each["error"] > 0.1 for each in outcomes] == [True, True]


@pytest.mark.slow
def test_subnormals_that_gfx90a_would_flush_fail(tmp_path):
    (outcome,) = run_with_mistake(
        tmp_path, "gfx90a", "every e5m2 code$", "devices.py", ", flushes_subnormals=True", ""
    )
    assert outcome["error"] > 0.1


@pytest.mark.slow
def test_a_page_beyond_the_cache_is_caught(tmp_path):
    (outcome,) = run_with_mistake(
        tmp_path,
        "gfx1100",
        "logits: pages of 1,",
        "backends/portable/indexer/key_reading.py",
        right="inside = (page >= 0) & (page < pages)",
        wrong="inside = (page >= 0) & (page <= pages)",
    )
    assert "outside every tensor" in outcome["fault"]


@pytest.mark.slow
def test_a_load_beyond_an_operand_fails(tmp_path):
    (outcome,) = run_with_mistake(
        tmp_path,
        "gfx942",
        r"^gemm: row scales \(.*tile 16x",
        "backends/portable/parts/reading.py",
        right="mask=inside, other=0.0",
        wrong="mask=inside | True, other=0.0",
    )
    assert "outside every tensor" in outcome["fault"]

"""Every tile that a Hopper plan can name, on ragged shapes."""

import pytest
import torch
import triton

import fp8kit
import fp8kit.ops.gemm.dense
from fp8kit.plans.hopper_tiles import CANDIDATES, WITH_COLUMN_SCALES
from fp8kit.runtime import operators
from tests.support import (
    E4M3,
    E5M2,
    NAN,
    assert_grouped_product,
    assert_product,
    offsets_of,
    random_operand,
)

pytestmark = [pytest.mark.hopper, pytest.mark.ragged]
KINDS = {
    "row": ("epilogue", ("row", "row"), CANDIDATES["epilogue"]),
    "block": ("step", ((1, 128), (128, 128)), CANDIDATES["step"]),
    "column": ("step", ((1, 128), (1, 128)), WITH_COLUMN_SCALES),
}


@pytest.fixture(
    params=[(kind, each) for kind, (*_, candidates) in KINDS.items() for each in candidates],
    ids=lambda param: "{0}-{1.kernel}-{1.tile.m}x{1.tile.n}-{1.tile.stages}".format(*param),
)
def check(request, monkeypatch):
    kind, candidate = request.param
    scale_stage, blocks, _ = KINDS[kind]

    def check(shape, splits=1, out_dtype=torch.bfloat16, formats=(E4M3, E4M3), **options):
        plan = fp8kit.Plan(
            "hopper", True, "", candidate.kernel, candidate.tile, splits, scale_stage
        )
        monkeypatch.setattr(fp8kit.ops.gemm.dense, "plan_gemm", lambda *_: plan)
        m, n, k = shape
        a, b = (
            random_operand((rows, k), block, dtype, "cuda")
            for rows, block, dtype in zip((m, n), blocks, formats, strict=True)
        )
        bias = torch.randn(n, device="cuda")
        outs = [torch.full((m, n), NAN, device="cuda", dtype=out_dtype) for _ in range(2)]
        for out in outs:
            fp8kit.gemm(a, b, bias=bias, out_dtype=out_dtype, out=out, **options)
        assert_product(outs[0], a, b, bias, 2e-3 if options else 6e-4)
        assert torch.equal(*outs)

    return check


def test_ragged_edges_with_aligned_output_rows(check):
    """The last K takes runs of every length, in each of a program's tiles."""
    for shape in [
        (1, 72, 400),
        (67, 200, 144),
        (333, 136, 1424),
        (2053, 2056, 400),
        (2053, 2056, 2384),
    ]:
        check(shape)


@pytest.mark.parametrize("out_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_ragged_edges_with_unaligned_output_rows(check, out_dtype):
    for shape in [(1, 67, 400), (67, 201, 144), (2053, 2057, 1424)]:
        check(shape, out_dtype=out_dtype)


@pytest.mark.parametrize("splits", [2, 11])
def test_uneven_splits(check, splits):
    for shape in [(1, 67, 1424), (333, 777, 1424)]:
        check(shape, splits, torch.float16)


def test_fast_accumulation_of_mixed_formats(check):
    check((333, 136, 400), formats=(E5M2, E4M3), fast_accum=True)


@pytest.mark.parametrize("out_dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("n", [1536, 1520, 1872])
@pytest.mark.parametrize("kind", ["row", "block"])
def test_the_wide_tile_on_ragged_groups(kind, n, out_dtype):
    sizes = [1500, 0, 1, 63, 129, 2053]
    shapes = (sum(sizes) + 3, 400), (len(sizes), n, 400)
    a, b = (
        random_operand(shape, block, E4M3, "cuda")
        for shape, block in zip(shapes, KINDS[kind][1], strict=True)
    )
    offsets, bias = offsets_of(sizes, "cuda"), torch.randn(len(sizes), n, device="cuda")
    assert fp8kit.explain(a, b).tile[:2] == (128, 192)
    result = fp8kit.grouped_gemm(a, b, offsets, bias=bias, out_dtype=out_dtype)
    assert_grouped_product(result, a, b, offsets, bias)


def test_only_a_long_product_starts_late_and_it_compiles_nothing_more(monkeypatch):
    launcher, seen = triton.runtime.driver.active.launcher_cls, []
    launch = launcher.__call__

    def watched(self, x, y, z, stream, function, *rest):
        seen.append((function, self.launch_pdl))
        launch(self, x, y, z, stream, function, *rest)

    monkeypatch.setattr(launcher, "__call__", watched)
    monkeypatch.setattr(operators, "_DIRECT_MISSES", 1)
    b = random_operand((4096, 4096), "row", E4M3, "cuda")
    for m, starts_early in ((1024, True), (2048, False), (1024, True)):
        a = random_operand((m, 4096), "row", E4M3, "cuda")
        operators.forget_replays()
        direct, recorded = fp8kit.gemm(a, b), fp8kit.gemm(a, b)
        assert [each[1] for each in seen[-2:]] == [starts_early] * 2
        assert torch.equal(direct, recorded)
    assert len({function for function, _ in seen}) == 1

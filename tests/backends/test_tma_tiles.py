"""Every 16-bit tile that loads by TMA, on ragged shapes. Triton's interpreter runs them too."""

from dataclasses import replace

import pytest
import torch

import fp8kit
import fp8kit.ops.gemm.dense
from fp8kit import QTensor
from fp8kit.backends.portable.gemms.tiled import tiled_gemm
from fp8kit.devices import known_gpu
from fp8kit.ops.gemm.dense import dense_gemm
from fp8kit.ops.gemm.operands import as_operand
from fp8kit.plans.plan import OperandLayout, Problem
from fp8kit.plans.portable import dense_designs
from tests.conftest import HAS_GPU, KERNEL_DEVICE, SLOW_ON_INTERPRETER
from tests.support import E4M3, E4M3FNUZ, NAN, assert_product, inside_nans, random_operand

pytestmark = [pytest.mark.ragged, *[pytest.mark.hopper] * HAS_GPU]
KINDS = {
    "weight only": (torch.bfloat16, E4M3, None, "row"),
    "weight only, blocks": (torch.float16, E4M3, None, (128, 128)),
    "fnuz": (E4M3FNUZ, E4M3FNUZ, "row", "row"),
}


def designs(a_dtype, b_dtype, _, b_block):
    extents = (1, None) if b_block == "row" else b_block
    a, b = OperandLayout(a_dtype, 1, None, True), OperandLayout(b_dtype, *extents, True)
    plans = dense_designs(Problem(1, 16, 16, a, b), known_gpu("sm90"), False)
    return [plan for plan in plans if plan.tile.by_tma]


each_design = pytest.mark.parametrize(
    ("kind", "plan"),
    [
        pytest.param(kind, plan, id=f"{name}, {plan.summary.partition('tile ')[2]}")
        for name, kind in KINDS.items()
        for plan in designs(*kind)
    ],
)


@pytest.fixture
def run_with(monkeypatch):
    with fp8kit.use_backend("portable", fp8_units=False):
        yield lambda plan: monkeypatch.setattr(fp8kit.ops.gemm.dense, "plan_gemm", lambda *_: plan)


def operands(kind, m, n, k):
    """Both lie inside NaNs, which a load past an edge would bring in."""
    a_dtype, b_dtype, a_block, b_block = kind
    b = random_operand((n, k), b_block, b_dtype, KERNEL_DEVICE)
    b = QTensor(inside_nans(b.data, 1, 16), b.scale, b_block)
    if a_block is None:
        x = torch.randn(m, k, device=KERNEL_DEVICE).to(a_dtype)
        return torch.nn.functional.pad(x, (16, 16, 1, 1), value=NAN)[1:-1, 16:-16], b
    a = random_operand((m, k), a_block, a_dtype, KERNEL_DEVICE)
    return QTensor(inside_nans(a.data, 1, 16), a.scale, a_block), b


@each_design
@pytest.mark.parametrize(
    ("splits", "preshuffled"), [pytest.param(1, False, marks=SLOW_ON_INTERPRETER), (2, True)]
)
def test_ragged_edges(run_with, kind, plan, splits, preshuffled):
    run_with(replace(plan, splits=splits))
    a, b = operands(kind, plan.tile.m + 3, plan.tile.n + 16, 272)
    bias = torch.randn(b.shape[0], device=KERNEL_DEVICE)
    result = dense_gemm(a, b.preshuffle() if preshuffled else b, bias, torch.bfloat16)
    assert_product(result, a, b, bias)


@pytest.mark.parametrize("splits", [1, 2])
def test_a_tile_that_is_taller_than_the_input_writes_only_its_part(splits):
    """The rows below the last part show an overrun, which in another part would be overwritten."""
    kind = KINDS["weight only"]
    plan = next(each for each in designs(*kind) if each.tile[:2] == (128, 64))
    a, b = operands(kind, 70, 80, 272)
    frame = torch.full((splits * 70 + 64, 80), NAN, device=KERNEL_DEVICE)
    parts = frame[: splits * 70]
    tiled_gemm(as_operand(a), as_operand(b), None, parts, replace(plan, splits=splits), False)
    assert_product(parts.view(splits, 70, 80).sum(0), a, b)
    assert frame[splits * 70 :].isnan().all()


def test_more_parts_than_steps_are_refused_before_any_launch(run_with):
    kind = KINDS["weight only"]
    run_with(replace(next(each for each in designs(*kind) if each.tile.k == 256), splits=3))
    with pytest.raises(ValueError, match="more parts than K has steps"):
        dense_gemm(*operands(kind, 3, 80, 400), None, torch.bfloat16)


@pytest.mark.parametrize("margin", [16, 1], ids=["aligned", "unaligned"])
def test_the_persistent_tile_writes_only_its_result(run_with, margin):
    run_with(plan := designs(*KINDS["fnuz"])[-1])
    assert plan.tile.persistent
    a, b = operands(KINDS["fnuz"], 131, 144, 80)
    frame = torch.full((133, 144 + 2 * margin), NAN, dtype=torch.bfloat16, device=KERNEL_DEVICE)
    out = fp8kit.gemm(a, b, out=frame[1:-1, margin:-margin])
    assert_product(out, a, b)
    assert frame.isfinite().sum() == out.numel()


@pytest.mark.hopper
@each_design
def test_programs_that_share_an_sm_give_the_same_bits_each_time(run_with, kind, plan):
    """That is when a product waits longest to read its operands."""
    run_with(plan)
    a, b = operands(kind, 1029, 8208, 1040)
    first, *others = (dense_gemm(a, b, None, torch.bfloat16) for _ in range(8))
    assert_product(first, a, b)
    assert all(torch.equal(first, each) for each in others)

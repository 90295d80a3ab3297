import pytest
import torch

from fp8kit.bench.suites.moe import MODELS
from fp8kit.devices import known_gpu
from fp8kit.plans.gemm import PlanContext
from fp8kit.plans.grouped import GroupedProblem
from fp8kit.plans.moe import plan_few_tokens, plan_gate_up
from fp8kit.plans.plan import OperandLayout, Problem
from fp8kit.plans.selection import Preference
from tests.support import E4M3

BLOCK = (1, 128)
HOPPER = PlanContext(known_gpu("sm90"))


def problems(model, tokens):
    experts, top_k, hidden, inner = MODELS[model]
    layouts = OperandLayout(E4M3, 1, 128, True), OperandLayout(E4M3, 128, 128, True)
    return tuple(
        GroupedProblem(Problem(tokens * top_k, n, k, *layouts), experts, "m")
        for n, k in ((2 * inner, hidden), (hidden, inner))
    )


@pytest.mark.parametrize(("model", "most"), [("qwen3-30b-a3b", 4), ("mixtral-tp2", 2)])
def test_only_slots_that_seldom_share_an_expert_skip_the_sort(model, most):
    def tiles(tokens, blocks=(BLOCK, BLOCK), context=HOPPER):
        return plan_few_tokens(problems(model, tokens), blocks, tokens, context)

    assert [tokens for tokens in range(1, 20) if tiles(tokens)] == [*range(1, most + 1)]
    assert tiles(2, ("tensor", "tensor")) is None  # a scale then spans an expert's rows
    assert tiles(1, context=HOPPER._replace(preference=Preference("reference"))) is None


@pytest.mark.parametrize(
    ("model", "tokens", "kernel", "tile", "gathers"),
    [
        ("qwen3-30b-a3b", 512, "grouped", (64, 128), True),
        ("qwen3-30b-a3b", 8192, "gated", (128, 256), True),
        ("deepseek-v3-tp8", 2048, "gated", (128, 256), True),
        ("mixtral-tp2", 512, "grouped", (192, 128), False),
        ("mixtral-tp2", 8192, "gated", (128, 256), False),
    ],
)
def test_hopper_gathers_rows_that_few_tiles_read(model, tokens, kernel, tile, gathers):
    plan = plan_gate_up(problems(model, tokens)[0], True, BLOCK, HOPPER)
    assert (plan.kernel, plan.tile[:2], plan.gathers) == (kernel, tile, gathers)


def test_hopper_gates_only_what_fits_its_shared_memory():
    grouped = problems("qwen3-30b-a3b", 8192)[0]
    wide = grouped._replace(problem=grouped.problem._replace(out_dtype=torch.float32))
    assert plan_gate_up(grouped, True, None, HOPPER).kernel == "grouped"
    assert plan_gate_up(wide, True, BLOCK, HOPPER).kernel == "grouped"


@pytest.mark.parametrize("tokens", [64, 512, 8192])
@pytest.mark.parametrize("block", [(1, None), (1, 128), (64, 128)], ids=str)
def test_hopper_copies_rows_when_each_column_has_scales_along_k(block, tokens):
    grouped = problems("qwen3-30b-a3b", tokens)[0]
    problem = grouped.problem._replace(b=OperandLayout(E4M3, *block, True))
    plan = plan_gate_up(grouped._replace(problem=problem), True, BLOCK, HOPPER)
    assert (plan.backend, plan.kernel, plan.gathers) == ("hopper", "grouped", False)

"""Tuning of grouped products, layers of experts and attention."""

import itertools
import json
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch

import fp8kit
from fp8kit import QTensor, devices
from fp8kit.bench.harness import timing
from fp8kit.bench.suites.moe import MODELS
from fp8kit.bench.tune import calls
from fp8kit.bench.tune.calls import Workload, tune_call
from fp8kit.bench.tune.workloads import attention_workload
from fp8kit.formats import find_format
from fp8kit.plans.attention import plan_attention, plan_paged_attention
from fp8kit.plans.gemm import PlanContext
from fp8kit.plans.grouped import GroupedProblem, grouped_candidates, plan_grouped
from fp8kit.plans.moe import plan_few_tokens, plan_gate_up
from fp8kit.plans.plan import OperandLayout, Problem
from fp8kit.plans.selection import Preference, current_preference
from fp8kit.plans.tuning import Subject, Tuning, choice_of
from fp8kit.plans.tuning_file import read_tuning, tuning_for, write_tuning
from tests.conftest import HAS_GPU
from tests.plans.test_tuning import CARD, VERSION_2, is_tuned
from tests.support import run_python

TUNED = PlanContext(CARD, tuning=read_tuning(VERSION_2, CARD))
ROWS = OperandLayout(torch.float8_e4m3fnuz, 1, None, True)
EVERY_KIND = (
    "--grouped=3x70x64x128",
    "--experts=4x4x2x128x128",
    "--attention=1x2x1x150x64",
    "--attention=1x2x2x40x64",
    "--decode=1x4x1x600x64",
)


def products(slots, experts=8):
    sizes = (256, 256), (256, 128)
    return tuple(GroupedProblem(Problem(slots, *each, ROWS, ROWS), experts, "m") for each in sizes)


def test_a_grouped_plan_serves_down_to_half_its_rows_and_no_other_product(monkeypatch):
    monkeypatch.setattr(devices, "_cpu_row", CARD)
    monkeypatch.setattr("fp8kit.backends.tuning_for", lambda _: TUNED.tuning)

    def plan(rows, experts=8, k=128):
        a, b = (
            QTensor(torch.empty(shape, dtype=ROWS.dtype), torch.ones(()), "row")
            for shape in ((rows, k), (experts, 256, k))
        )
        return fp8kit.explain(a, b)

    assert [(plan(rows).tile.m, is_tuned(plan(rows))) for rows in (257, 512)] == [(256, True)] * 2
    others = plan(256), plan(513), plan(512, experts=9), plan(512, k=256)
    assert not any(map(is_tuned, others))
    assert not is_tuned(plan_grouped(products(512)[1]._replace(axis="k"), TUNED))


def test_a_gated_plan_is_used_only_where_the_layer_can_be_gated():
    gate_up = products(512)[0]
    assert plan_gate_up(gate_up, True, "row", PlanContext(CARD)).kernel == "grouped"
    assert plan_gate_up(gate_up, True, "row", TUNED).kernel == "gated"
    assert plan_gate_up(gate_up, False, "row", TUNED).kernel == "grouped"


def test_tuning_moves_the_border_between_gemvs_and_the_sort():
    def unsorted(context, block="row"):
        tokens = range(1, 20)
        return [n for n in tokens if plan_few_tokens(products(2 * n), (block,) * 2, n, context)]

    assert unsorted(PlanContext(CARD)) == [1, 2]
    assert unsorted(TUNED) == [1, 2, 5, 6, 7, 8]
    assert unsorted(TUNED, "tensor") == []


def test_attention_keeps_its_usual_tile_where_the_tuned_one_could_spill():
    assert plan_attention(128, 96, False, TUNED).tile[:2] == (128, 64)
    assert plan_attention(128, 128, True, TUNED).tile[:2] == (64, 64)
    assert not is_tuned(plan_attention(64, 64, False, TUNED))
    light, wrapped = (plan_paged_attention(4, 128, each, TUNED) for each in (True, False))
    assert (light.tile.n, light.occupancy, wrapped.tile.n, wrapped.occupancy) == (32, 8, 64, 16)
    assert not is_tuned(plan_paged_attention(8, 128, True, TUNED))


@dataclass(frozen=True, eq=False)
class Listening(Tuning):
    heard: list = field(default_factory=list)

    def choose(self, subject, usual, candidates):
        self.heard.append((subject, usual, list(candidates)))
        return usual


@pytest.mark.parametrize(
    ("name", "backend"),
    [(name, None) for name, row in devices.ARCHITECTURES.items() if row.gpu]
    + [("sm90", "portable")],
)
def test_the_usual_plan_is_a_candidate_and_the_file_can_name_each_of_them(name, backend, tmp_path):
    card = devices.ARCHITECTURES[name]
    own = find_format("e4m3", card.fnuz).dtype
    context = PlanContext(card, Preference(backend), tuning=Listening())
    row, runs = OperandLayout(own, 1, None, True), OperandLayout(own, 1, 128, True)
    recipes = {
        "row": (row, row),
        (1, 128): (runs, runs._replace(block_rows=128)),
        None: (OperandLayout(torch.bfloat16, None, None, True), row),
    }
    experts, top_k, hidden, inner = MODELS["qwen3-30b-a3b"]
    for tokens, block in itertools.product((1, 16, 4096), recipes):
        problems = tuple(
            GroupedProblem(Problem(tokens * top_k, *sizes, *recipes[block]), experts, "m")
            for sizes in ((2 * inner, hidden), (hidden, inner))
        )
        plan_few_tokens(problems, (block, block), tokens, context)
        plan_gate_up(problems[0], True, block, context)
        plan_grouped(problems[1], context)
    for size in (40, 128, 256):
        plan_attention(size, size, False, context)
        plan_paged_attention(4, size, True, context)

    heard = context.tuning.heard
    assert len(heard) == 30
    for _, usual, plans in heard:
        assert usual in plans
        assert len({*map(choice_of, plans)}) == len({each.summary for each in plans}) == len(plans)
    for place in range(max(len(plans) for *_, plans in heard)):
        choices = {subject: choice_of(plans[place % len(plans)]) for subject, _, plans in heard}
        write_tuning(tmp_path / "tuning.json", card, Tuning(choices))
        assert read_tuning(tmp_path / "tuning.json", card).choices == choices


def test_tuning_a_float16_layer_again_replaces_its_entry(tmp_path):
    """The file leaves out the result's type, so what is read back is another key."""
    grouped, path = products(512)[1], tmp_path / "tuning.json"
    subject = Subject("grouped_gemm", grouped.problem._replace(out_dtype=torch.float16), 8)
    stored = {}
    for choice in map(choice_of, grouped_candidates(grouped, PlanContext(CARD))):
        write_tuning(path, CARD, Tuning(stored | {subject: choice}))
        stored = read_tuning(path, CARD).choices
        assert list(stored.values()) == [choice]


def test_a_layer_is_tuned_beside_its_winners_and_a_wrong_plan_never_wins(monkeypatch):
    """GEMVs are usual here, and beat the sort unless both of its products have their best tiles."""
    problems = products(4)

    def layer():
        context = PlanContext(CARD, tuning=current_preference().tuning)
        if plan_few_tokens(problems, ("row", "row"), 2, context):
            return "gemv"
        plans = plan_gate_up(problems[0], True, "row", context), plan_grouped(problems[1], context)
        return plans[0].kernel, plans[1].tile.m

    def race(entrants, _):
        def time(result):
            return 3 if result == "gemv" else 2 + 2 * (result[0] != "gated") + 64 / result[1]

        return {name: (time(result := call()), result) for name, (call,) in entrants.items()}

    monkeypatch.setattr(calls, "race", race)
    down, gate_up, routing = tune_call(Workload([layer], lambda result: result[1] != 256), None)
    assert (down.winner.tile.m, [plan.tile.m for plan in down.wrong]) == (128, [256])
    assert gate_up.winner.kernel == "gated"
    assert (routing.default.kernel, routing.winner.kernel) == ("gemv", "sort")


def assert_tuned(report, card, has_gemvs=True):
    results = report["results"]
    of_layer = ["grouped_gemm", "gate_up"] + ["routing"] * has_gemvs
    expected = ["grouped_gemm", *of_layer, "attention", "paged_attention"]
    assert [each["operator"] for each in results] == expected
    assert results[-2]["call"] == "1x2x1x150x64 + 1x2x2x40x64"
    for each in results:
        times = each["microseconds"]
        assert (each["wrong"], each["default"] in times) == ([], True)
        assert times[each["winner"]] <= times[each["default"]]
    assert len(read_tuning(Path(report["file"]), card).choices) == len(results)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "layer"),
    [
        ("gfx942", "--recipe=blockwise"),
        ("gfx942", "--recipe=mxfp8"),
        ("gfx950", "--recipe=mxfp8"),
        ("gfx950", "--format=e5m2"),
        ("gfx1201", "--recipe=tensorwise --preshuffled --activations=float16"),
        ("gfx1100", "--recipe=weight_only"),
    ],
)
def test_every_candidate_runs_right_on_the_model_of_an_amd_card(target, layer, tmp_path):
    options = *EVERY_KIND, *layer.split(), "--json"
    file = str(tmp_path / "tuning.json")
    report = run_python("-m", "tests.support.amd_model.tune", target, *options, FP8KIT_TUNING=file)
    assert_tuned(json.loads(report), devices.ARCHITECTURES[target], "tensorwise" not in layer)


@pytest.mark.gpu
def test_every_candidate_runs_right_on_the_gpu(run, tmp_path, monkeypatch):
    monkeypatch.setenv("FP8KIT_TUNING", str(tmp_path / "tuning.json"))
    code, out, _ = run("tune", *EVERY_KIND, "--json")
    tuning_for.cache_clear()
    assert code == 0
    assert_tuned(json.loads(out), devices.architecture_of("cuda"))


def test_replays_follow_each_plan_that_is_timed(monkeypatch):
    """On the interpreter, whose calls are recorded and replayed as a GPU's are."""
    device, occupancies = torch.device("cuda" if HAS_GPU else "cpu"), set()
    monkeypatch.setattr(timing, "ROUNDS", 1)

    def splits(programs, most_keys, plan, processors):
        occupancies.add(plan.occupancy)
        return plan.occupancy // 8

    monkeypatch.setattr("fp8kit.backends.portable.attention.paged.key_splits", splits)
    with fp8kit.use_backend("portable"):
        (contest,) = tune_call(attention_workload("decode", [(1, 2, 1, 300, 32)], device), device)
    assert (occupancies, len(contest.microseconds)) == ({8, 16, 32}, 3)

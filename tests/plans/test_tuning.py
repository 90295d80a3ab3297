import json
from dataclasses import replace
from pathlib import Path
from typing import get_args

import pytest
import torch

import fp8kit
from fp8kit import QTensor, devices, explain
from fp8kit.bench.tune import dense
from fp8kit.ops.gemm.dense import launch_gemm
from fp8kit.plans.gemm import PlanContext, plan_gemm
from fp8kit.plans.plan import OperandLayout, Problem
from fp8kit.plans.tuning import Choice, Operator, Subject, Tuning, choice_of
from fp8kit.plans.tuning_file import read_tuning, tuning_for, tuning_path, write_tuning
from tests.support import assert_product, random_operand

# As released. They must stay as they are, and open whole in every later release.
VERSION_1, VERSION_2 = (Path(__file__).with_name(f"tuning_version_{each}.json") for each in (1, 2))
CARD = devices.ARCHITECTURES["gfx942"]


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("FP8KIT_TUNING", str(tmp_path / "tuning.json"))
    tuning_for.cache_clear()
    yield tmp_path / "tuning.json"
    tuning_for.cache_clear()


@pytest.fixture
def plan(monkeypatch):
    """Plans on the CPU, which stands for an MI300X."""
    monkeypatch.setattr(devices, "_cpu_row", CARD)

    def plan(m, n=1280, k=8192, block="row", backend="portable"):
        a, b = (
            QTensor(torch.empty(rows, k, dtype=torch.float8_e4m3fnuz), torch.ones(()), block)
            for rows in (m, n)
        )
        with fp8kit.use_backend(backend):
            return explain(a, b)

    return plan


def is_tuned(plan):
    return "fp8kit tune" in plan.reason


def test_a_version_1_file_opens_whole_and_loses_nothing_when_written_back(tmp_path):
    tuning, entries = read_tuning(VERSION_1, CARD), json.loads(VERSION_1.read_text())["entries"]
    assert len(tuning.choices) == len(entries) == 4
    write_tuning(copy := tmp_path / "new" / "copy.json", CARD, tuning)
    for old, new in zip(entries, json.loads(copy.read_text())["entries"], strict=True):
        assert (new["operator"], new["shape"]) == ("gemm", old["shape"])
        assert all(old[part].items() <= new[part].items() for part in ("a", "b", "plan"))
    assert read_tuning(copy, CARD).choices == tuning.choices
    assert [each.name for each in (tmp_path / "new").iterdir()] == ["copy.json"]


def test_a_version_2_file_opens_whole_and_is_written_back_the_same(tmp_path):
    tuning = read_tuning(VERSION_2, CARD)
    assert {each.operator for each in tuning.choices} == set(get_args(Operator))
    write_tuning(tmp_path / "copy.json", CARD, tuning)
    assert (tmp_path / "copy.json").read_text() == VERSION_2.read_text()


def test_a_file_opens_whole_under_a_triton_that_cannot_use_one_of_its_plans(tmp_path):
    card, side = devices.ARCHITECTURES["sm121"], OperandLayout(torch.float8_e4m3fn, 1, None, True)
    problem = Problem(64, 1280, 8192, side, side)
    choice = choice_of(plan_gemm(problem, PlanContext(replace(card, fp8_since_triton=None))))
    assert choice.fp8_units
    write_tuning(tmp_path / "old.json", card, Tuning(choices := {Subject("gemm", problem): choice}))
    too_old = replace(card, fp8_since_triton=(99, 0))
    assert read_tuning(tmp_path / "old.json", too_old).choices == choices


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_plans_use_the_file(path, plan, encoding):
    path.write_text(VERSION_1.read_text(), encoding)
    for m in (65, 128):
        assert (plan(m).tile[:3], plan(m).splits, is_tuned(plan(m))) == ((64, 64, 128), 1, True)


def test_other_products_keep_their_usual_plans(path, plan):
    path.write_text(VERSION_1.read_text())
    others = [plan(64), plan(129), plan(128, n=1296), plan(128, k=4096), plan(128, block=(1, 128))]
    assert not any(map(is_tuned, others))
    assert plan(128, backend="reference").backend == "reference"


def test_a_stored_vendor_choice_does_not_override_a_forced_backend(path, plan):
    path.write_text(VERSION_1.read_text())
    assert (plan(4096).backend, is_tuned(plan(4096))) == ("portable", False)


def test_each_card_has_its_own_file_by_default(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    assert tuning_path(CARD) == tmp_path / "fp8kit" / "tuning-gfx942-304.json"


def edited(change, file=VERSION_1):
    document = json.loads(file.read_text())
    change(document, document["entries"][-1])
    return json.dumps(document).encode()


def with_entry(name, **fields):
    def change(document, _):
        next(each for each in document["entries"] if each["operator"] == name).update(fields)

    return edited(change, VERSION_2)


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"", "not valid JSON"),
        (VERSION_1.read_bytes()[:-40], "not valid JSON"),
        (b"\x80\x04\x95pickle", "not valid JSON"),
        (b"[" * 100000, "not valid JSON"),
        (b"[1, 2]", "not written by fp8kit tune"),
        (b'{"name": "another tool"}', "not written by fp8kit tune"),
        (edited(lambda all, _: all.update(version=3)), "has version 3"),
        (edited(lambda all, _: all.update(architecture="sm90")), "is for sm90 with 304"),
        (edited(lambda all, _: all.update(processors=228)), "with 228 processors"),
        (edited(lambda all, _: all.update(entries={})), "no valid 'entries'"),
        (edited(lambda all, last: all["entries"].append(last)), "repeats a product, in entry 5"),
        (edited(lambda all, _: all["entries"].append(None)), "no valid 'shape', in entry 5"),
        (edited(lambda _, last: last.update(shape=[1, -2, 3])), "needs M, N and K"),
        (edited(lambda _, last: last["a"].update(dtype="int8")), "unknown dtype"),
        (edited(lambda _, last: last["b"].update(dtype="float16")), "needs an FP8 format"),
        (edited(lambda _, last: last["b"].update(block_cols=0)), "positive blocks"),
        (edited(lambda _, last: last["plan"].update(splits=999)), "does not have.*entry 4"),
        (edited(lambda _, last: last["plan"].update(tile=[7, 7, 7])), "does not have.*entry 4"),
        (edited(lambda _, last: last["plan"].update(backend="hopper")), "does not have"),
        (with_entry("gate_up", operator="conv2d"), "unknown operator, 'conv2d'"),
        (with_entry("gate_up", operator="grouped_gemm"), "does not have"),
        (with_entry("gate_up", groups=0), "no valid 'groups'"),
        (with_entry("gemm", groups=8), "no valid 'groups'"),
        (with_entry("attention", shape=[128, 128, 128]), "needs two sizes"),
        (with_entry("attention", shape=[256, 256]), "does not have"),
        (with_entry("paged_attention", shape=[4, 256]), "does not have"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_reported_once_and_none_of_it_is_used(path, plan, content, problem):
    path.write_bytes(content)
    with pytest.warns(UserWarning, match=f"tuning.json.*{problem}.*ignores it") as caught:
        assert not any(is_tuned(plan(m)) for m in (128, 127))
    assert len(caught) == 1
    assert path.read_bytes() == content


def test_a_named_file_that_is_missing_is_reported(path, plan):
    with pytest.warns(UserWarning, match="cannot be read: No such file"):
        plan(128)


def test_a_failed_write_leaves_the_old_file(path, monkeypatch):
    path.write_text("old")

    def disk_full(self, _):
        self.touch()
        raise OSError("No space left on device")

    monkeypatch.setattr(Path, "write_text", disk_full)
    with pytest.raises(OSError, match="No space"):
        write_tuning(path, CARD, Tuning())
    assert [each.read_text() for each in path.parent.iterdir()] == ["old"]


def test_a_plan_that_was_fastest_only_while_the_clock_was_high_does_not_win(monkeypatch):
    monkeypatch.setattr(devices, "_cpu_row", devices.ARCHITECTURES["sm90"])
    monkeypatch.setattr(dense, "vendor_trial", lambda _: None)
    operands = [
        QTensor(torch.empty(rows, 8192, dtype=torch.float8_e4m3fn), torch.ones(()), "row")
        for rows in (64, 1280)
    ]
    monkeypatch.setattr(dense, "_operands", lambda *_: operands)
    default, races = explain(*operands), []

    def race(plans, **_):
        races.append(plans)
        clock = 1.2 if default not in plans and len(races) <= 2 else 1
        return {plan: (10 if plan == default else 11) / clock for plan in plans}

    monkeypatch.setattr(dense, "_race_plans", race)
    (contest,) = dense.tune_gemm((64, 1280, 8192), None, torch.device("cpu"))
    assert min(contest.microseconds.values()) < 10
    assert contest.winner == default


@pytest.mark.gpu
def test_tune_stores_winners_that_plans_then_use(path, run):
    code, out, _ = run("tune", "--shape", "16x1280x2048", "--json")
    (result,) = json.loads(out)["results"]
    assert code == 0
    assert len(result["microseconds"]) > 2
    assert result["microseconds"][result["winner"]] <= result["microseconds"][result["default"]]
    code, out, _ = run("tune", "--shape=16x1280x2048", "--recipe=weight_only", "--preshuffled")
    assert code == 0
    assert str(path) in out.replace("\n", "")

    tuning_for.cache_clear()
    own = fp8kit.fp8_dtype("cuda")
    a, b = (random_operand((rows, 2048), "row", own, "cuda") for rows in (16, 1280))
    assert (explain(a, b).summary, is_tuned(explain(a, b))) == (result["winner"], True)
    assert is_tuned(explain(a.dequantize(torch.bfloat16), b.preshuffle()))
    assert_product(fp8kit.gemm(a, b), a, b)


@pytest.mark.gpu
def test_tune_does_not_overwrite_a_file_that_it_cannot_read(path, run):
    path.write_text("my notes")
    code, _, err = run("tune", "--shape", "16x256x256")
    assert (code, path.read_text()) == (1, "my notes")
    assert "Move it away" in err


@pytest.mark.gpu
def test_tune_stores_a_right_plan_in_place_of_a_wrong_one(path, run, monkeypatch):
    def wrong_if_split(plan, a, b, bias, out):
        launch_gemm(plan, a, b, bias, out)
        out.mul_(1 if plan.splits == 1 else 2)

    monkeypatch.setattr(dense, "launch_gemm", wrong_if_split)
    code, _, err = run("tune", "--shape", "16x1280x8192")
    (entry,) = json.loads(path.read_text())["entries"]
    assert (code, entry["plan"]["splits"]) == (1, 1)
    assert "gave a wrong result" in err


def test_a_file_tells_mxfp8_from_float32_scales_in_the_same_blocks(tmp_path):
    card, choices = devices.known_gpu("gfx950"), {}
    for microscaled in (False, True):
        side = OperandLayout(torch.float8_e4m3fn, 1, 32, True, False, microscaled)
        problem = Problem(256, 512, 1024, side, side)
        choices[Subject("gemm", problem)] = choice_of(plan_gemm(problem, PlanContext(card)))
    write_tuning(tmp_path / "tuning.json", card, Tuning(choices))
    assert len(set(choices.values())) == 2
    assert read_tuning(tmp_path / "tuning.json", card).choices == choices


@pytest.mark.parametrize(
    ("shape", "block", "tile", "copied"),
    [
        ((16, 1280, 8192), (1, None), (16, 64, 128), ""),
        ((256, 1280, 8192), (1, None), (128, 128, 64), ""),
        ((4096, 1280, 8192), (1, None), (128, 256, 64), "b"),
        ((2048, 151936, 4096), (128, 128), (64, 64, 128), ""),
    ],
)
def test_hoppers_stored_choices_for_16_bit_activations_still_open(
    tmp_path, shape, block, tile, copied
):
    card, a = devices.known_gpu("sm90"), OperandLayout(torch.bfloat16, None, None, True)
    problem = Problem(*shape, a, OperandLayout(torch.float8_e4m3fn, *block, True))
    choice = Choice("portable", "tiled", False, tile, copied, 1, 0)
    write_tuning(tmp_path / "tuning.json", card, Tuning({Subject("gemm", problem): choice}))
    tuning = read_tuning(tmp_path / "tuning.json", card)
    assert choice_of(plan_gemm(problem, PlanContext(card, tuning=tuning))) == choice

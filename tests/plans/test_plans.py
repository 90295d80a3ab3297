import random
import threading

import pytest
import torch

import fp8kit
from fp8kit import QTensor, explain
from fp8kit.bench.harness.shapes import STANDARD_GROUPS, STANDARD_PRODUCTS
from fp8kit.devices import ARCHITECTURES, known_gpu
from fp8kit.plans.gemm import PlanContext, candidate_plans, plan_gemm
from fp8kit.plans.gemv import plan_dense_gemv
from fp8kit.plans.plan import OperandLayout, Problem
from fp8kit.scales import Scaling
from tests.support import E4M3, E4M3FNUZ, E5M2, E5M2FNUZ, run_python


def operand(rows, k, block="row", dtype=E4M3):
    data = torch.empty(rows, k, dtype=dtype, device="meta")
    return QTensor(data, torch.empty((), device="meta"), block)


def plan(m, n, k, target, blocks=("row", "row"), dtype=E4M3):
    return explain(operand(m, k, blocks[0], dtype), operand(n, k, blocks[1], dtype), target=target)


def grouped_plan(groups, m, n, k, target, dtypes=(E4M3, E4M3)):
    weights = torch.empty(groups, n, k, dtype=dtypes[1], device="meta")
    weights = QTensor(weights, torch.empty((), device="meta"), "row")
    return explain(operand(m, k, "row", dtypes[0]), weights, target=target)


@pytest.mark.parametrize(
    ("target", "dtype", "backend", "fp8_units"),
    [
        ("gfx942", E4M3FNUZ, "portable", True),
        ("gfx942:sramecc+:xnack-", E4M3FNUZ, "portable", True),
        ("gfx940", E4M3FNUZ, "portable", False),
        ("gfx950", E4M3, "portable", True),
        ("gfx1201", E4M3, "portable", True),
        ("gfx90a", E4M3, "portable", False),
        ("gfx1100", E4M3, "portable", False),
        ("sm80", E4M3, "portable", False),
        ("sm89", E4M3, "portable", True),
        ("sm90", E4M3, "hopper", True),
        ("sm_90a", E4M3, "hopper", True),
        ("sm120", E4M3, "portable", True),
        ("gfx1030", E4M3, "portable", False),
        ("cpu", E4M3, "reference", False),
        (torch.device("cpu"), E4M3, "reference", False),
    ],
)
def test_each_target_has_its_format_and_its_path(target, dtype, backend, fp8_units):
    assert fp8kit.fp8_dtype(target) == dtype
    assert fp8kit.fp8_dtype(target, "e5m2") == (E5M2 if dtype == E4M3 else E5M2FNUZ)
    chosen = plan(64, 256, 256, target, dtype=dtype)
    assert (chosen.backend, chosen.fp8_units) == (backend, fp8_units)
    grouped = grouped_plan(4, 64, 256, 256, target, (dtype, dtype))
    assert (grouped.backend, grouped.fp8_units) == (backend, fp8_units)


@pytest.mark.parametrize("target", ["gfx950", "gfx1201"])
def test_amd_decodes_groups_of_e5m2_by_e4m3(target):
    assert not grouped_plan(4, 64, 256, 256, target, (E5M2, E4M3)).fp8_units


def test_a_grouped_tile_follows_the_mean_size_of_a_group():
    tiles = [grouped_plan(*shape, "sm90").tile[:2] for shape in STANDARD_GROUPS]
    assert tiles == [(128, 192)] * 4 + [(64, 128)] * 2
    assert grouped_plan(8, 32768, 1024, 4096, "sm90").tile[:2] == (192, 128)  # wastes no columns
    assert grouped_plan(8, 1024, 4096, 4096, "sm90").tile[:2] == (192, 128)  # holds 128 and a few
    assert grouped_plan(8, 2, 1024, 4096, "sm90").tile.n == 64  # or most SMs would be idle
    on_amd = [grouped_plan(*shape, "gfx950").tile.m for shape in STANDARD_GROUPS]
    assert min(on_amd[:4]) >= 128
    assert max(on_amd[4:]) <= 64


@pytest.mark.parametrize(("target", "backend"), [("sm90", "hopper"), ("gfx950", "portable")])
def test_unaligned_operands_are_copied_only_if_they_are_read_many_times(target, backend):
    large = plan(4096, 4096, 100, target)
    assert (large.backend, large.fp8_units, large.copied) == (backend, True, "ab")
    assert "aligned rows" in large.reason
    assert not plan(64, 16384, 4100, target).copied
    assert not plan(256, 256, 100, target).copied
    transposed = operand(4096, 8, "tensor").mT
    assert explain(transposed, operand(16384, 4096), target=target).copied == "a"


def test_hopper_takes_scales_for_each_column_and_step():
    chosen = plan(4096, 4096, 4096, "sm90", ((1, 128), (1, 128)))
    assert (chosen.backend, chosen.kernel) == ("hopper", "persistent")


@pytest.mark.parametrize(
    ("chosen", "fp8_units", "reason"),
    [
        (lambda: plan(8, 256, 100, "sm90"), True, "no multiple of 16"),
        (lambda: plan(8, 256, 256, "sm90", ((1, 32), "row")), True, "no multiple of 128"),
        (lambda: plan(8, 256, 256, "sm90", ("column", "row")), False, "float32"),
        (lambda: plan(8, 256, 256, "sm90", dtype=E4M3FNUZ), False, "do not read e4m3fnuz"),
        (lambda: plan(1, 15, 256, "sm90"), False, "fewer than 16 outputs"),
        (lambda: plan(8, 256, 256, "gfx942"), False, "do not read e4m3fn"),
        (lambda: plan(8, 256, 256, "gfx1030"), False, "gfx1030 has no FP8 units"),
    ],
)
def test_a_slower_path_says_why(chosen, fp8_units, reason):
    assert (chosen().backend, chosen().fp8_units) == ("portable", fp8_units)
    assert reason in chosen().reason


@pytest.mark.parametrize("blocks", [("row", "row"), ((1, 128), (128, 128))])
def test_hopper_has_a_kernel_for_few_rows_and_one_for_many(blocks):
    few, many = plan(1, 1280, 8192, "sm90", blocks), plan(8192, 1280, 8192, "sm90", blocks)
    assert (few.kernel, many.kernel, many.splits) == ("skinny", "persistent", 1)
    assert few.splits > 1


@pytest.mark.parametrize("blocks", [("row", "row"), ((1, 128), (128, 128))])
def test_large_products_get_wide_tiles(blocks):
    for m in range(2048, 16384, 256):
        assert plan(m, 1280, 8192, "sm90", blocks).tile.n >= 128


@pytest.mark.parametrize("shape", [(420, 7168, 20480), (425, 6912, 22784), (822, 2560, 13824)])
def test_long_sums_do_not_take_several_waves_of_the_shortest_tiles(shape):
    assert plan(*shape, "sm90").tile.m > 64


@pytest.mark.parametrize("blocks", [("row", "row"), ((1, 128), (128, 128))])
def test_no_layer_needs_more_than_ten_hopper_products(blocks):
    generator = random.Random(0)
    for _ in range(12):
        n, k = (16 * int(2 ** generator.uniform(0, 11)) for _ in range(2))
        rows = {int(2 ** (step / 12)) for step in range(17 * 12)}
        plans = [plan(m, n, k, "sm90", blocks) for m in rows]
        assert len({(each.kernel, each.tile, each.splits > 1) for each in plans}) <= 10


def test_a_hopper_tile_leaves_room_for_a_second_program_only_if_there_are_more_than_sms():
    for m in range(17, 330, 13):
        for n, k in [(1280, 8192), (8192, 1024), (28672, 4096)]:
            chosen = plan(m, n, k, "sm90")
            rows, cols, depth, _, stages, *_ = chosen.tile
            programs = -(-m // rows) * -(-n // cols) * chosen.splits
            has_room = 2 * stages * (rows + cols) * depth < 227 << 10
            assert has_room == (chosen.kernel == "skinny" and programs > 132)


def test_every_part_of_a_split_has_work_and_the_parts_stay_small():
    generator = random.Random(0)
    for _ in range(500):
        m, n, k = (int(2 ** generator.uniform(0, 16)) for _ in range(3))
        chosen = plan(m, n, k * 16, "sm90")
        assert 1 <= chosen.splits <= -(-k * 16 // 128)
        assert chosen.splits == 1 or 4 * chosen.splits * m * n <= 64 << 20


def test_use_backend_nests_and_restores():
    def backend():
        return plan(8, 256, 256, "sm90").backend

    with fp8kit.use_backend("portable"):
        with pytest.raises(KeyError), fp8kit.use_backend("reference"):
            raise KeyError(backend())
        assert backend() == "portable"
    assert backend() == "hopper"


def test_fp8_units_can_be_switched_off():
    with fp8kit.use_backend("hopper", fp8_units=False):
        chosen = plan(8, 256, 256, "sm90")
    assert (chosen.backend, chosen.fp8_units) == ("portable", False)


def test_a_backend_loads_in_a_thread_that_outlives_the_main_one():
    program = """if True:
        import threading, torch, triton
        from fp8kit import backends, devices

        backends.architecture_of = lambda _: devices.ARCHITECTURES["sm90"]
        triton.runtime.driver.set_active(object())

        def serve():
            threading.main_thread().join()
            print(backends.load_backend("hopper", torch.device("cuda:0")).__name__)

        threading.Thread(target=serve).start()
    """
    assert run_python("-c", program).strip() == "fp8kit.backends.hopper"


def test_one_threads_choice_does_not_reach_another():
    entered, leave = threading.Event(), threading.Event()

    def hold():
        with fp8kit.use_backend("reference"):
            entered.set()
            leave.wait(60)

    thread = threading.Thread(target=hold)
    thread.start()
    entered.wait(60)
    backend = plan(8, 256, 256, "sm90").backend
    leave.set()
    thread.join()
    assert backend == "hopper"


def test_the_environment_chooses_for_the_process(monkeypatch):
    monkeypatch.setenv("FP8KIT_BACKEND", "portable")
    assert plan(8, 256, 256, "sm90").backend == "portable"
    with fp8kit.use_backend("hopper"):
        assert plan(8, 256, 256, "sm90").backend == "hopper"
    monkeypatch.setenv("FP8KIT_BACKEND", "fastest")
    with pytest.raises(ValueError, match=r"FP8KIT_BACKEND must be one of .*got 'fastest'"):
        fp8kit.quantize(torch.ones(2, 2))


def test_a_forced_backend_that_cannot_serve_raises():
    with (
        fp8kit.use_backend("hopper"),
        pytest.raises(ValueError, match="needs an sm90 GPU; got cpu"),
    ):
        fp8kit.quantize(torch.ones(2, 2))


AMD_WITH_FP8 = ["gfx942", "gfx950", "gfx1200", "gfx1201"]
WITHOUT_FP8 = ["gfx90a", "gfx1100", "gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151", "sm86"]


@pytest.mark.parametrize("target", WITHOUT_FP8)
def test_cards_without_fp8_units_store_ocp_and_decode_it(target):
    assert fp8kit.fp8_dtype(target) == E4M3
    few, many = plan(16, 7424, 8192, target), plan(8192, 7424, 8192, target)
    assert "decoded to float16 in registers" in few.reason
    assert "decoded to float16 once" in many.reason


@pytest.mark.parametrize("target", AMD_WITH_FP8)
def test_amd_splits_k_for_few_rows_and_has_tall_tiles_for_many(target):
    own = fp8kit.fp8_dtype(target)
    assert plan(1, 1280, 8192, target, dtype=own).splits > 1
    for m, n, k in STANDARD_PRODUCTS:
        chosen = plan(m, n, k, target, dtype=own)
        assert chosen.fp8_units
        assert m < 1024 or chosen.tile.m >= 128


def test_a_foreign_format_says_what_it_costs_and_how_to_convert_it():
    reason = plan(8, 256, 256, "gfx942").reason
    assert "half their peak rate" in reason
    assert "to_format(torch.float8_e4m3fnuz)" in reason


@pytest.mark.parametrize("target", AMD_WITH_FP8)
def test_amd_decodes_mixed_kinds_because_triton_miscompiles_them(target):
    a, b = (operand(64, 256, dtype=fp8kit.fp8_dtype(target, kind)) for kind in ("e5m2", "e4m3"))
    assert not explain(a, b, target=target).fp8_units


@pytest.mark.parametrize("target", [name for name in ARCHITECTURES if name != "cpu"] + ["gfx1030"])
def test_every_plan_is_sound(target):
    generator = random.Random(0)
    pairs = [("row", "row"), ((1, 128), (128, 128)), ((96, 64), "row"), ((384, 128), "tensor")]
    for _ in range(150):
        m, n, k = (int(2 ** generator.uniform(0, 16)) for _ in range(3))
        k, blocks = k * generator.choice([1, 16]), generator.choice(pairs)
        a = operand(m, k, blocks[0], generator.choice([E4M3, E4M3FNUZ]))
        b = operand(n, k, blocks[1], a.dtype)
        if generator.random() < 0.3:
            a = torch.empty(m, k, dtype=torch.bfloat16, device="meta")
        chosen = explain(a, b, target=target)
        assert 1 <= chosen.splits <= -(-k // chosen.tile.k)
        assert not chosen.copied or (n if chosen.fp8_units and chosen.copied == "a" else m) > 64
        copied = k * (m * ("a" in chosen.copied) + n * ("b" in chosen.copied))
        assert copied * (1 if chosen.fp8_units else 2) <= 2**30
        assert 4 * (chosen.splits - 1) * (m - chosen.unsplit_rows) * n <= 256 << 20
        assert 0 <= chosen.unsplit_rows < m
        if isinstance(a, QTensor) and isinstance(a.block, tuple):
            assert chosen.unsplit_rows % a.block[0] == 0
            assert k <= a.block[1] or a.block[1] % chosen.tile.k == 0


@pytest.mark.parametrize(("n", "k"), [(1280, 8192), (1024, 4096)])
def test_a_layer_keeps_to_nine_products_and_a_gemv(n, k):
    side, context = (
        OperandLayout(torch.float8_e4m3fn, 1, None, True),
        PlanContext(known_gpu("sm90")),
    )
    plans = [plan_gemm(Problem(m, n, k, side, side), context) for m in range(16, 16385, 16)]
    kernels = {(plan.kernel, plan.tile, plan.splits > 1) for plan in plans}
    tile = plan_dense_gemv(Problem(1, n, k, side, side), Scaling(side.dtype), False, context)
    assert (tile is not None, len(kernels)) == (True, 9)


@pytest.mark.parametrize("m", [16, 48, 300, 4096])
def test_hopper_decodes_by_tma_but_reads_no_preshuffled_input_that_way(m):
    plain, context = OperandLayout(E4M3FNUZ, 1, None, True), PlanContext(known_gpu("sm90"))
    shuffled = plain._replace(preshuffled=True)
    assert plan_gemm(Problem(m, 1280, 8192, plain, shuffled), context).tile.by_tma
    plans = list(candidate_plans(Problem(m, 1280, 8192, shuffled, plain), context))
    assert plans
    assert all("a" in each.copied for each in plans if each.tile.by_tma)

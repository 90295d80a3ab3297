"""`fp8kit check` on a device, and the oracle's parts that it rests on."""

import math

import pytest
import torch

import fp8kit
from fp8kit.bench.harness.shapes import STANDARD_PRODUCTS
from fp8kit.check.cases.kernels import kernel_cases
from fp8kit.check.device_check import cases_for, run_case
from fp8kit.check.oracles import oracle
from fp8kit.devices import known_gpu
from tests.support import each_format, every_value, expected_codes, random_operand

GPU = torch.device("cuda", 0)
SHARDS = 24


@pytest.mark.gpu
@pytest.mark.parametrize("forced_plans", [pytest.param(True, marks=pytest.mark.ragged), False])
@pytest.mark.parametrize("shard", range(SHARDS))
def test_every_case_passes_on_this_card(shard, forced_plans):
    cases = [case for case in cases_for(GPU) if (case.plan is not None) == forced_plans]
    outcomes = [run_case(case, GPU) for case in cases[shard::SHARDS]]
    assert outcomes
    assert [each for each in outcomes if each.fault] == []


@pytest.mark.parametrize("target", ["sm90", "gfx942"])
def test_every_part_of_a_split_case_has_a_step(target):
    split = [
        case for case in kernel_cases(known_gpu(target)) if case.problem and case.plan.splits > 1
    ]
    assert split
    assert all((case.plan.splits - 1) * case.plan.tile.k < case.problem.k for case in split)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", STANDARD_PRODUCTS, ids=str)
def test_preshuffled_fnuz_with_row_scales_meets_aiters_measure(shape):
    m, n, k = shape
    a, b = (
        fp8kit.quantize(torch.randn(rows, k, device=GPU), torch.float8_e4m3fnuz) for rows in (m, n)
    )
    with fp8kit.use_backend("portable", fp8_units=False):
        result = fp8kit.gemm(a, b.preshuffle())
    close = torch.isclose(result.double(), oracle.product(a, b), rtol=0.01, atol=0.01)
    assert (~close).double().mean() <= 1e-4


@each_format
def test_the_oracle_rounds_as_ml_dtypes_does(dtype):
    x = every_value(torch.float16).float()
    expected = oracle.code_values(dtype)[expected_codes(x, dtype).int()]
    assert oracle.same_values(oracle.nearest_values(x, dtype), expected).all()


def test_the_oracle_reads_preshuffled_codes():
    weight = random_operand((2, 37, 100))
    assert torch.equal(oracle.values(weight.preshuffle()), oracle.values(weight))


def test_one_wrong_cell_shows_in_the_worst_error():
    a, b = random_operand((300, 64)), random_operand((300, 64))
    result = oracle.product(a, b).bfloat16()
    assert oracle.worst_error(result, a, b) == 0
    result[7, 9] *= 1.5
    assert oracle.worst_error(result, a, b) > 6e-3
    result[7, 9] = math.nan
    assert oracle.worst_error(result, a, b) == math.inf

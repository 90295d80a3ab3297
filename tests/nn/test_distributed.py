"""Two real processes over gloo. They start once and run everything in distributed_runs."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
import torch.nn.functional as F
from filelock import FileLock
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.testing import assert_close

import fp8kit
from fp8kit.check.oracles.oracle import relative_error
from tests.support import E4M3, expected_quantization, run_python
from tests.support.distributed_runs import data_parallel, tensor_parallel
from tests.support.distributed_runs.training import converted, plain_model, train

pytestmark = pytest.mark.slow
each_recipe = pytest.mark.parametrize("recipe", data_parallel.RECIPES)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """Gives both ranks' reports of a run."""
    root = tmp_path_factory.getbasetemp()
    # pytest-xdist's workers share the folder above their own, and so one pair of processes.
    folder = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "distributed"

    def run_rank(rank):
        variables = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
        run_python("-m", "tests.support.distributed_runs", str(folder), str(rank), **variables)

    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            folder.mkdir()
            with ThreadPoolExecutor() as pool:
                list(pool.map(run_rank, range(2)))
    results = [torch.load(folder / f"rank{rank}.pt", weights_only=False) for rank in range(2)]

    def reports(name):
        for each in results:
            if isinstance(each[name], Exception):
                raise each[name]
        return [each[name] for each in results]

    return reports


@cache
def one_process(recipe, batches=(0, 1)):
    return train(converted(plain_model(), recipe), batches)


def assert_shares_of(reports, expected):
    """Rank r took batches r, r + 2, ... of those that one process took in turn."""
    for rank, report in enumerate(reports):
        assert_close(report["gradients"], expected["gradients"], rtol=1e-5, atol=1e-7)
        assert_close(report["losses"], expected["losses"][:, rank::2], rtol=1e-3, atol=0)
    assert (expected["losses"][-1] < 0.95 * expected["losses"][0]).all()


def assert_same_training(report, expected):
    for key in ("losses", "gradients"):
        assert_close(report[key], expected[key], rtol=0, atol=0)


@pytest.mark.parametrize("run", ["ddp", "ddp, marked"])
def test_ddp_follows_one_process(ranks, run):
    assert_shares_of(ranks(run), one_process("rowwise"))


@each_recipe
@pytest.mark.parametrize("kind", ["fsdp", "gather"])
def test_fsdp_follows_one_process(ranks, kind, recipe):
    assert_shares_of(ranks(f"{kind}: {recipe}"), one_process(recipe))


@pytest.mark.parametrize("settings", data_parallel.SETTINGS)
def test_gathering_in_fp8_changes_no_bit(ranks, settings):
    for fp8, wide in zip(ranks(f"gather: {settings}"), ranks(f"fsdp: {settings}"), strict=True):
        assert (fp8["gathered"], wide["gathered"]) == ({"GatheredWeight"}, {"Parameter"})
        assert_same_training(fp8, wide)


@pytest.mark.parametrize("variant", data_parallel.VARIANTS)
def test_fp8_gathering_survives(ranks, variant):
    reports = ranks(f"variant: {variant}")
    assert all(report["gathered"] == {"GatheredWeight"} for report in reports)
    assert_shares_of(reports, one_process("blockwise"))


def test_gradients_accumulate_between_reductions(ranks):
    assert_shares_of(ranks("accumulated"), one_process("rowwise", (0, 1, 2, 3)))


def test_clipping_sees_the_norm_of_all_shards(ranks):
    expected = torch.cat([each.flatten() for each in one_process("rowwise")["gradients"]]).norm()
    assert_close(ranks("clipped norm"), [expected, expected], rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("recipe", "block"), [("rowwise", "row"), ("tensorwise", "tensor"), ("blockwise", (128, 128))]
)
def test_gathered_codes_are_those_of_the_whole_weight(ranks, recipe, block):
    for report in ranks(f"codes: {recipe}"):
        assert len(report) == 6
        for name, (stored, codes, scale) in report.items():
            weight = stored.mT if name == "experts.down" else stored
            own_block = "outer" if block == "tensor" and weight.ndim == 3 else block
            expected_codes, expected_scale = expected_quantization(weight, E4M3, own_block)
            assert torch.equal(codes, expected_codes), name
            assert torch.equal(scale, expected_scale), name


def test_one_byte_of_each_weight_is_sent_and_scales_ride_along(ranks):
    weights = 128 * 384
    for sent in ranks("traffic"):
        assert sent[None] == [("all-gather", 2 * weights)]
        assert sent["rowwise"] == [("all-gather", weights + 4 * 128)]
        assert sent["blockwise"] == [("all-gather", weights + 4 * 3)]
        assert sent["tensorwise"] == [("c10d.allreduce_.default", 4), ("all-gather", weights)]


def test_other_readers_of_a_gathered_weight_get_its_shape_or_an_error(ranks):
    for report in ranks("other readers"):
        shape, dtype, zeros = report["facts"]
        assert (shape, dtype) == ((4, 8), torch.float32)
        assert_close(zeros, torch.zeros(4, 8))
        for message in report["values"]:
            assert "fp8_all_gather=False" in message
        for message in report["settings"]:
            assert message.startswith("ValueError: weight was gathered")


def test_resuming_from_a_checkpoint_changes_no_bit(ranks):
    for report in ranks("resumed"):
        assert (report["types"], report["gathered"]) == ({torch.Tensor}, {"GatheredWeight"})
        assert_same_training(report["resumed"], report["uninterrupted"])


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_checkpoint_of_two_ranks_loads_into_one_unconverted_model(ranks):
    report, model = ranks("resumed")[0], plain_model()
    checkpoint.load({"model": model.state_dict()}, checkpoint_id=report["folder"])
    assert_close(dict(model.state_dict()), report["weights"], rtol=0, atol=0)
    assert not torch.equal(model.gate.weight, plain_model().gate.weight)
    assert not any(b"fp8kit" in file.read_bytes() for file in report["folder"].iterdir())


@pytest.mark.parametrize("name", tensor_parallel.PRODUCTS)
def test_a_product_of_dtensors_and_its_gradients_are_exact(ranks, name):
    *operands, grad = tensor_parallel.exact_operands(*tensor_parallel.PRODUCTS[name][0])
    x, weight, bias = (each.requires_grad_() for each in operands)
    if weight.ndim == 2:
        out = F.linear(x, weight, bias)
    else:
        groups = x.tensor_split(tensor_parallel.ENDS[:-1])
        out = torch.cat([F.linear(*each) for each in zip(groups, weight, bias, strict=True)])
    expected = [out, *torch.autograd.grad(out, operands, grad)]
    for report in ranks(f"product: {name}"):
        assert_close(report["values"], expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "out_weight_and_bias"),
    [
        ("columns", [Shard(2), Shard(0), Shard(0)]),
        ("even rows", [Partial(), Shard(1), Replicate()]),
        ("tokens", [Shard(1), Partial(), Partial()]),
    ],
)
def test_results_and_gradients_stay_on_their_ranks(ranks, name, out_weight_and_bias):
    assert ranks(f"product: {name}")[0]["placements"] == out_weight_and_bias


def test_shards_are_scaled_without_a_collective(ranks):
    assert ranks("traffic of shards") == [[], []]


def test_placements_that_cannot_be_served_raise(ranks):
    for expected, message in ranks("refusals")[0].items():
        assert expected in message


@cache
def one_block(recipe, batches):
    return train(fp8kit.prepare_training(tensor_parallel.Block(), recipe=recipe), batches, steps=6)


def assert_follows(report, expected, batch=0):
    """Shards have scales of their own, so FP8's rounding differs: by 4% in each product."""
    assert_close(report["losses"][:, 0], expected["losses"][:, batch], rtol=5e-3, atol=0)
    assert max(map(relative_error, report["gradients"], expected["gradients"])) < 0.1
    assert report["losses"][-1] < 0.9 * report["losses"][0]


@pytest.mark.parametrize("name", tensor_parallel.STYLES)
def test_pytorchs_parallel_styles_follow_one_process(ranks, name):
    for report in ranks(f"styles: {name}"):
        assert_follows(report, one_block(tensor_parallel.STYLES[name]["recipe"], (0,)))


@pytest.mark.parametrize("shape", tensor_parallel.MESHES, ids=str)
def test_fsdp_over_tensor_parallel_follows_one_process(ranks, shape):
    for rank, wide in enumerate(ranks(f"2-D: {shape}")):
        assert_follows(wide, one_block("blockwise", tuple(range(shape[0]))), rank // shape[1])
        for order in ("first", "last"):
            fp8 = ranks(f"2-D, marked {order}: {shape}")[rank]
            assert fp8["gathered"] == {"GatheredWeight"}
            assert_same_training(fp8, wide)


@pytest.mark.parametrize("routing", ["spread", "one rank idle"])
def test_the_expert_parallel_layer_matches_one_process(ranks, routing):
    reports = ranks(f"experts: {routing}")

    def joined(name, part):
        return torch.cat([report[name][part] for report in reports])

    x, up, down = (joined(name, 0).requires_grad_() for name in ("x", "up", "down"))
    router = reports[0]["router"][0].requires_grad_()
    shares, choices = F.linear(x, router).softmax(-1).topk(2)
    assert (choices.max() < 3) == (routing == "one rank idle")
    out = torch.zeros_like(x)
    for expert in choices.unique():
        tokens, slots = (choices == expert).nonzero().T
        rows = fp8kit.linear(F.gelu(fp8kit.linear(x[tokens], up[expert])), down[expert])
        out = out.index_add(0, tokens, rows * shares[tokens, slots, None])
    out.square().sum().backward()

    actual = [torch.cat([report["out"] for report in reports]), reports[1]["router"][1]]
    actual += [joined(name, 1) for name in ("x", "up", "down")]
    expected = [out.detach(), router.grad / 2, x.grad, up.grad / 2, down.grad / 2]
    assert max(map(relative_error, actual, expected)) < 1e-3


def test_the_expert_parallel_example_learns(ranks):
    first, second = ranks("experts: training")
    assert first == second
    assert first[-1] < 0.8 * first[0]


@pytest.mark.gpu
@each_recipe
def test_fp8_gathering_on_one_gpu_changes_no_bit(recipe, tmp_path):
    """With one rank FSDP2 calls both hooks and frees the codes, but copies in place of NCCL."""
    store = (tmp_path / "rendezvous").as_uri()
    dist.init_process_group("nccl", init_method=store, rank=0, world_size=1)
    try:
        options = {"mesh": init_device_mesh("cuda", (1,)), "mp_policy": data_parallel.BF16}
        reports = []
        for gather in (True, False):
            model = converted(plain_model(), recipe, gather=gather).cuda()
            for part in (model.dense, model.experts, model):
                fully_shard(part, **options, reshard_after_forward=True)
            reports.append(train(model, [0], device="cuda"))
            assert ("GatheredWeight" in data_parallel.gathered_types(model)) == gather
    finally:
        dist.destroy_process_group()
    assert_same_training(*reports)

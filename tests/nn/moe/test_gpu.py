"""What only a GPU can show of experts: real sizes, graphs, streams and huge tensors."""

import pytest
import torch

import fp8kit
from fp8kit.check.cases.case import worst_of
from fp8kit.check.oracles import moe_oracle, oracle
from tests.conftest import HAS_HOPPER
from tests.support import NAN, RECIPES
from tests.support.expert_layers import BLOCKS, SILU

pytestmark = pytest.mark.gpu
each_recipe = pytest.mark.parametrize("recipe", RECIPES[:3])
FP8_NOISE = 0.08  # six roundings to E4M3 leave 0.065


@pytest.fixture(autouse=True)
def _free_memory():
    yield
    torch.cuda.empty_cache()


@pytest.fixture(params=[pytest.param("hopper", marks=pytest.mark.hopper), "portable"])
def backend(request):
    with fp8kit.use_backend(request.param):
        yield


def skewed_layer(tokens, experts=16, top_k=4, hidden=512, inner=256):
    def normal(*shape):
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16)

    gate_up, down = normal(experts, 2 * inner, hidden), normal(experts, hidden, inner)
    ids = (experts * torch.rand(tokens, top_k, device="cuda") ** 3).long() - 1
    ids[:, 0], shares = ids[:, 0].abs(), 0.25 + torch.rand(tokens, top_k, device="cuda")
    return normal(tokens, hidden), gate_up.mul_(hidden**-0.5), down.mul_(inner**-0.5), ids, shares


def served(recipe, x, gate_up, down, ids, shares):
    weights = [fp8kit.quantize(each, block=BLOCKS[recipe][0]) for each in (gate_up, down)]
    return [fp8kit.fused_moe(x, *weights, ids, shares, recipe=recipe)]


def both_passes(mixture, x, gate_up, down, ids, shares):
    leaves = [each.detach().requires_grad_() for each in (x, gate_up, down, shares)]
    result = mixture(*leaves[:3], ids, leaves[3])
    return [result.detach(), *torch.autograd.grad(result, leaves, x.flip(1))]


def trained(recipe, *layer):
    return both_passes(lambda *arguments: fp8kit.fused_moe(*arguments, recipe=recipe), *layer)


def in_float64(x, gate_up, down, ids, shares):
    def mixture(x, gate_up, down, ids, shares):
        return moe_oracle.mixture(x, (gate_up, down), ids, shares, SILU)

    return both_passes(mixture, x.double(), gate_up.double(), down.double(), ids, shares.double())


def assert_each_row_is_close(found, exact):
    """One wrong row among thousands would not move the whole."""
    assert oracle.relative_error(found, exact) < FP8_NOISE
    assert ((found - exact).norm(dim=1) <= 3 * FP8_NOISE * exact.norm(dim=1)).all()


@each_recipe
@pytest.mark.parametrize(
    ("tokens", "inner"), [(1, 768), (3, 768), (40, 768), (300, 768), (9000, 768), (5000, 1152)]
)
def test_serving_at_real_sizes(backend, recipe, tokens, inner):
    layer = skewed_layer(tokens, experts=64, hidden=1024, inner=inner)
    wide = [each.double() if each.is_floating_point() else each for each in layer]
    exact = moe_oracle.mixture(wide[0], wide[1:3], *wide[3:], SILU)
    assert_each_row_is_close(served(recipe, *layer)[0], exact)


@each_recipe
@pytest.mark.parametrize("tokens", [300, 5000])
def test_training_at_real_sizes_gives_the_same_bits_on_every_run(backend, recipe, tokens):
    layer = skewed_layer(tokens)
    found, exact = trained(recipe, *layer), in_float64(*layer)
    assert_each_row_is_close(found[1], exact[1])
    assert worst_of(map(oracle.relative_error, found, exact)) < FP8_NOISE
    for _ in range(3):
        assert all(map(torch.equal, trained(recipe, *layer), found))


@each_recipe
@pytest.mark.parametrize(("run", "tokens"), [(served, 1), (served, 700), (trained, 700)])
def test_a_captured_call_sees_new_routes_and_values(backend, recipe, run, tokens):
    """Nor could it be captured if it waited for the device."""
    layer = skewed_layer(tokens)
    run(recipe, *layer)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = run(recipe, *layer)
    for one_id in (None, 15, -1):
        for tensor, new in zip(layer, skewed_layer(tokens), strict=True):
            tensor.copy_(new)
        if one_id is not None:
            layer[3].fill_(one_id)
        for tensor in replayed:
            tensor.fill_(NAN)
        graph.replay()
        assert all(map(torch.equal, replayed, run(recipe, *layer)))


def test_calls_run_on_two_streams_at_once(backend):
    layers, streams = [skewed_layer(4000) for _ in range(2)], [torch.cuda.Stream() for _ in "ab"]
    expected, found = [trained("rowwise", *layer) for layer in layers], []
    torch.cuda.synchronize()
    for _ in range(4):
        for stream, layer, wanted in zip(streams, layers, expected, strict=True):
            with torch.cuda.stream(stream):
                found.append((trained("rowwise", *layer), wanted))
    torch.cuda.synchronize()
    assert all(all(map(torch.equal, *pair)) for pair in found)


def assert_last_expert_is_right(hidden, inner):
    """Its rows lie past element 2^31, and it alone has the last tokens."""
    x, gate_up, down, ids, shares = layer = skewed_layer(66_000, 3, 8, hidden, inner)
    ids[:-200], ids[-200:] = ids[:-200] % 2, 2
    assert ids[:-200].numel() * max(hidden, 2 * inner) > 2**31
    exact = in_float64(x[-200:], gate_up, down, ids[-200:], shares[-200:])
    assert_each_row_is_close(served("blockwise", *layer)[0][-200:], exact[0])
    result, of_x, of_gate_up, of_down, of_shares = trained("rowwise", *layer)
    found = result[-200:], of_x[-200:], of_gate_up[2], of_down[2], of_shares[-200:]
    exact[2:4] = exact[2][2], exact[3][2]
    assert worst_of(map(oracle.relative_error, found, exact)) < 1.25 * FP8_NOISE


def test_more_than_2_to_the_31_elements():
    """One test, so that no two of these cases are on the card at once."""
    if torch.cuda.get_device_properties().total_memory < 30 << 30:
        pytest.skip("needs a GPU with 30 GiB")
    for backend in ["hopper"] * HAS_HOPPER + ["portable"]:
        for hidden, inner in ((4096, 128), (128, 2048)):
            with fp8kit.use_backend(backend):
                assert_last_expert_is_right(hidden, inner)
            torch.cuda.empty_cache()

import pytest
import torch
import torch.nn.functional as F

import fp8kit
from fp8kit import Recipe
from fp8kit.check.oracles import moe_oracle, oracle
from tests.support import NAN, RECIPES, assert_same, each_format
from tests.support.expert_layers import ACTIVATIONS, SILU, biases_for, frozen, layer, wide

pytestmark = pytest.mark.usefixtures("poisoned_allocations")
NAMES = ("x", "gate_up", "down", "shares", "gate_up_bias", "down_bias")


def leaves_of(tokens, device, **sizes):
    """The ids, and all that can get a gradient. Expert 1 gets no token, and some slots none."""
    x, gate_up, down, ids, shares = layer(tokens, device, **sizes)
    tensors = x, gate_up, down, shares, *biases_for(gate_up, down).values()
    ids = ids.masked_fill(ids == 1, -1)
    return ids, {name: each.requires_grad_() for name, each in zip(NAMES, tensors, strict=True)}


def gradient_for(x):
    """A GPU's generator gives other numbers, and a small layer's error varies with them."""
    return torch.randn(x.shape, dtype=x.dtype).to(x.device)


def fused(ids, x, gate_up, down, shares, **options):
    return fp8kit.fused_moe(x, gate_up, down, ids, shares, **options)


def unfused(ids, x, gate_up, down, shares, gate_up_bias, down_bias, activation=SILU, **options):
    """From `grouped_linear` and PyTorch's own steps."""
    count, top_k = gate_up.shape[0], ids.shape[1]
    owners, order = ids.masked_fill(ids < 0, count).flatten().sort(stable=True)
    offsets = torch.searchsorted(owners, torch.arange(count).to(ids), right=True, out_int32=True)
    rows = fp8kit.grouped_linear(x[order // top_k], gate_up, offsets, gate_up_bias, **options)
    rows = moe_oracle.activated(rows, activation).to(rows.dtype)
    rows = fp8kit.grouped_linear(rows, down, offsets, down_bias, **options)
    return (rows[order.argsort()].unflatten(0, ids.shape) * shares[..., None]).sum(1).to(x.dtype)


def both_passes(function, ids, leaves, grad, **options):
    wanted = {name: each for name, each in leaves.items() if getattr(each, "requires_grad", False)}
    result = function(ids, **leaves, **options)
    gradients = torch.autograd.grad(result, list(wanted.values()), grad)
    return {"result": result.detach(), **dict(zip(wanted, gradients, strict=True))}


def in_float64(ids, leaves, grad, activation=SILU, weigh_input=False):
    def mixture(ids, x, gate_up, down, shares, gate_up_bias, down_bias):
        biases = gate_up_bias, down_bias
        return moe_oracle.mixture(
            x, (gate_up, down), ids, shares, activation, biases, weigh_input=weigh_input
        )

    widened = {name: wide(each).requires_grad_() for name, each in leaves.items()}
    return both_passes(mixture, ids.cpu(), widened, wide(grad))


def errors_of(found, exact):
    return {name: oracle.relative_error(each.cpu(), exact[name]) for name, each in found.items()}


def assert_as_close_as_unfused(ids, leaves, activation=SILU, excess=(0.15, 0.5), **options):
    grad = gradient_for(leaves["x"])
    exact = in_float64(ids, leaves, grad, activation)
    found = both_passes(fused, ids, leaves, grad, activation=activation, **options)
    with fp8kit.use_backend("reference"):
        bounds = errors_of(
            both_passes(unfused, ids, leaves, grad, activation=activation, **options), exact
        )
    for name, error in errors_of(found, exact).items():
        # A router's weight has one number for each slot, so its error varies more by chance.
        assert error <= (1 + excess[name == "shares"]) * bounds[name] + 1e-5, name
        assert name == "result" or found[name].dtype == leaves[name].dtype
    return found


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("recipe", RECIPES)
def test_all_gradients_are_as_close_to_float64_as_unfused_ones(device, recipe, dtype):
    ids, leaves = leaves_of(100, device, dtype=dtype, top_k=4)
    found = assert_as_close_as_unfused(ids, leaves, recipe=recipe)
    assert not any(found[name][1].any() for name in NAMES if name not in ("x", "shares"))
    assert not found["shares"][ids < 0].any()


@pytest.mark.parametrize(
    "recipe",
    [Recipe(pow2=True), Recipe((32, 32), (1, 32)), Recipe("tensor", "row"), Recipe(amax_limit=8.0)],
    ids=["pow2", "32", "tensor-row", "limit"],
)
def test_other_recipes(device, recipe):
    assert_as_close_as_unfused(*leaves_of(64, device, hidden=64, inner=96), recipe=recipe)


@pytest.mark.parametrize("recipe", [*RECIPES[:3], pytest.param(Recipe(pow2=True), id="pow2")])
def test_a_large_layer_leaves_little_to_chance(fast_device, recipe):
    ids, leaves = leaves_of(512, fast_device, experts=16, hidden=256, inner=256)
    assert_as_close_as_unfused(ids, leaves, excess=(0.05, 0.2), recipe=recipe)


@each_format
def test_formats(fast_device, dtype):
    assert_as_close_as_unfused(*leaves_of(100, fast_device), dtype=dtype)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(device, name):
    activation = ACTIVATIONS[name]
    assert_as_close_as_unfused(*leaves_of(60, device, inner=80, parts=activation.parts), activation)


@pytest.mark.parametrize("block", ["row", "outer", (128, 128)], ids=str)
def test_gradients_pass_through_frozen_experts(device, block):
    ids, leaves = leaves_of(60, device)
    for name in ("gate_up", "down"):
        leaves[name] = frozen(leaves[name].detach(), block)
    assert_as_close_as_unfused(ids, leaves)


@pytest.mark.parametrize("name", NAMES)
def test_a_gradient_is_the_same_when_it_is_the_only_one(device, name):
    ids, leaves = leaves_of(9, device, hidden=48, inner=32)
    grad = gradient_for(leaves["x"])
    alone = {key: each if key == name else each.detach() for key, each in leaves.items()}
    assert_same(
        both_passes(fused, ids, alone, grad)[name], both_passes(fused, ids, leaves, grad)[name]
    )


@pytest.mark.parametrize("top_k", [1, 2])
def test_the_routers_weight_on_the_input(device, top_k):
    ids, leaves = leaves_of(60, device, top_k=top_k, hidden=64, inner=64)
    leaves["shares"].data[ids < 0] = NAN
    grad = gradient_for(leaves["x"])
    found = both_passes(fused, ids, leaves, grad, weigh_input=True)
    assert all(
        each < 0.09
        for each in errors_of(found, in_float64(ids, leaves, grad, weigh_input=True)).values()
    )


def test_a_function_as_activation_gets_its_own_gradient(device):
    ids, leaves = leaves_of(60, device, hidden=64, inner=64)
    grad, slope = fused(ids, **leaves).detach(), torch.ones((), device=device, requires_grad=True)
    result = fused(ids, **leaves, activation=lambda h: F.silu(h[:, :64]) * h[:, 64:] * slope)
    *gradients, of_slope = torch.autograd.grad(result, [*leaves.values(), slope], grad)
    without_bias = fused(ids, **leaves | {"down_bias": None}).detach()
    errors = errors_of(dict(zip(NAMES, gradients, strict=True)), in_float64(ids, leaves, grad))
    assert all(each < 0.09 for each in errors.values())
    assert float(of_slope) == pytest.approx(float((grad * without_bias).sum()), rel=0.1)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"recipe": "weight_only"},
        {"activation": lambda h: F.silu(h[:, :32]) * h[:, 32:]},
        {"weigh_input": True},
    ],
    ids=["fused", "steps", "function", "weighed input"],
)
@pytest.mark.parametrize("trains_x", [True, False])
def test_slots_with_no_expert_influence_nothing(device, options, trains_x):
    ids, leaves = leaves_of(12, device, hidden=48, inner=32)
    leaves["x"].requires_grad_(trains_x)
    ids[3], grad = -1, gradient_for(leaves["x"])
    clean = both_passes(fused, ids, leaves, grad, **options)
    leaves["x"].data[3], leaves["shares"].data[ids < 0], grad[3] = NAN, NAN, NAN
    for name, each in both_passes(fused, ids, leaves, grad, **options).items():
        assert torch.equal(each, clean[name]), name


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("empty", ["tokens", "experts", "top_k", "hidden", "inner"])
def test_any_size_may_be_zero(device, empty, recipe):
    ids, leaves = leaves_of(device=device, **{"tokens": 3, "hidden": 16, "inner": 16, empty: 0})
    found = both_passes(fused, ids, leaves, torch.ones_like(leaves["x"]), recipe=recipe)
    for name in ("x", "gate_up", "down", "gate_up_bias"):
        assert_same(found[name], torch.zeros_like(leaves[name]))
    assert all(each.isfinite().all() for each in found.values())


def test_float16_gradients_have_the_range_of_unfused_ones(device):
    ids, leaves = leaves_of(6, device, dtype=torch.float16, hidden=256, inner=16)
    leaves["shares"].data.fill_(2**-8)
    grad = 2**14 * gradient_for(leaves["x"]).sign()
    errors = errors_of(both_passes(fused, ids, leaves, grad), in_float64(ids, leaves, grad))
    assert all(error < 0.15 for error in errors.values())


def test_one_token(device):
    ids, leaves = leaves_of(1, device)
    ids[:], grad = torch.tensor([0, 2]), gradient_for(leaves["x"])
    errors = errors_of(both_passes(fused, ids, leaves, grad), in_float64(ids, leaves, grad))
    assert all(error < 0.1 for name, error in errors.items() if name != "shares")


def test_weights_that_are_stored_transposed_give_the_same_bits(device):
    ids, leaves = leaves_of(9, device, hidden=48, inner=32)
    grad = torch.ones((), device=device).expand(9, 48)
    turned = {name: leaves[name].mT.contiguous().mT for name in ("gate_up", "down")}
    found = both_passes(fused, ids, leaves | turned, grad)
    for name, each in both_passes(fused, ids, leaves, grad).items():
        assert_same(found[name], each)


def test_an_update_through_data_is_seen(device):
    ids, leaves = leaves_of(5, device, hidden=32, inner=16)
    leaves["down_bias"] = None
    before = fused(ids, **leaves)
    leaves["down"].data.mul_(2)
    assert_same(fused(ids, **leaves).detach(), 2 * before.detach())


@pytest.mark.parametrize("name", ["x", "gate_up", "down", "shares"])
def test_a_write_between_the_passes_raises(device, name):
    ids, leaves = leaves_of(5, device, hidden=32, inner=16)
    result = fused(ids, **leaves)
    with torch.no_grad():
        leaves[name].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_there_is_no_second_derivative():
    ids, leaves = leaves_of(5, "cpu", hidden=32, inner=16)
    (grad,) = torch.autograd.grad(
        fused(ids, **leaves).square().sum(), leaves["x"], create_graph=True
    )
    with pytest.raises(RuntimeError, match="once_differentiable"):
        grad.sum().backward()


@pytest.mark.parametrize("recipe", RECIPES[:3])
def test_little_more_than_the_first_product_is_kept(recipe):
    """In bf16 a layer also keeps a copy of each slot's token, its activation and its result."""
    ids, leaves = leaves_of(256, "cpu", dtype=torch.bfloat16, top_k=4, hidden=256, inner=128)
    kept = {}

    def pack(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        fused(ids, **leaves, recipe=recipe)
    given = {each.untyped_storage().data_ptr() for each in (ids, *leaves.values())}
    first_product = 256 * 4 * 256 * 2
    assert (
        first_product
        < sum(size for at, size in kept.items() if at not in given)
        < 1.05 * first_product
    )


@pytest.mark.parametrize(
    "kind",
    [
        "trained",
        "no gradient",
        *[pytest.param(each, marks=pytest.mark.slow) for each in ("frozen", "function", "steps")],
    ],
)
@pytest.mark.slow
def test_one_compiled_graph_serves_any_number_of_tokens(default_device, kind):
    torch.compiler.reset()
    options = {"activation": ACTIVATIONS["clamped-interleaved"]}
    if kind == "steps":
        options["recipe"] = "weight_only"
    if kind == "function":
        options = {"activation": lambda h: h[:, :32] * h[:, 32:]}

    def function(ids, **leaves):
        return fused(ids, **leaves, **options)

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (7, 2, 40):
        ids, leaves = leaves_of(tokens, default_device, experts=20, top_k=3, hidden=48, inner=32)
        if kind not in ("trained", "steps"):
            leaves |= {name: frozen(leaves[name].detach()) for name in ("gate_up", "down")}
        grad = gradient_for(leaves["x"])
        with torch.compiler.set_stance("default" if tokens == 7 else "fail_on_recompile"):
            if kind == "no gradient":
                with torch.no_grad():
                    assert_same(compiled(ids, **leaves), function(ids, **leaves))
                continue
            found = both_passes(compiled, ids, leaves, grad)
        for name, each in both_passes(function, ids, leaves, grad).items():
            assert_same(found[name], each)


def test_a_compiled_caller_may_tell_a_gate_by_the_shapes():
    def function(ids, **leaves):
        gated = leaves["gate_up"].shape[1] != leaves["down"].shape[2]
        return fused(ids, **leaves, activation=fp8kit.Activation(gated=gated))

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="eager")
    for parts in (1, 2):
        ids, leaves = leaves_of(5, "cpu", hidden=48, inner=32, parts=parts)
        assert_same(compiled(ids, **leaves).detach(), function(ids, **leaves).detach())


def test_inductor_gives_the_eager_bits(default_device):
    torch.compiler.reset()
    ids, leaves = leaves_of(20, default_device, hidden=48, inner=32)
    grad = gradient_for(leaves["x"])
    found = both_passes(torch.compile(fused, fullgraph=True), ids, leaves, grad)
    for name, each in both_passes(fused, ids, leaves, grad).items():
        assert_same(found[name], each)

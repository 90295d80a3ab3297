"""Cases for the kernels that take tokens to their experts and back, and for their activation."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from fp8kit.activations import ACTIVATIONS, Activation
from fp8kit.backends import backend_for
from fp8kit.backends.experts import ExpertRows, Order, Routing
from fp8kit.blocks import Block
from fp8kit.check.cases.case import Case, random_operand, random_values, share_wrong, worst_of
from fp8kit.check.oracles import moe_oracle, oracle
from fp8kit.ops.moe.activation import activation_gradients
from fp8kit.ops.moe.routing import combine, combine_gradients, dispatch, new_order, sort_into
from fp8kit.ops.quantize.both_ways import quantize_both_ways
from fp8kit.plans.plan import Tile
from fp8kit.scales import Scaling
from fp8kit.tensor import QTensor

ROUNDING_BOUND = 2**-7  # for results, as a whole, after two roundings to bfloat16
EXPERTS = 3

_COLS = 1040
_ACTIVATIONS = {
    **{name: ACTIVATIONS[name] for name in ("silu", "gelu", "gelu_tanh")},
    "clamped, interleaved": ACTIVATIONS["gpt_oss"]._replace(limit=1.0),
    "relu2 with no gate": Activation("relu2", gated=False),
}


def moe_cases(own: torch.dtype) -> Iterator[Case]:
    def case(
        name: str, error: Callable[..., float], *arguments: object, bound: float = 0.0
    ) -> Case:
        return Case("fused_moe", name, functools.partial(error, *arguments), bound)

    yield case("sorting", _sorting_error, 75, 4, 16)
    yield case("sorting after counting", _sorting_error, 131, 8, 300)
    yield case("dispatching floats", _dispatch_error)
    yield case("dispatching codes", _dispatched_codes_error, own)
    yield case("dispatching under static scales", _static_dispatch_error, own)
    for top_k in (2, 8):
        yield case(f"combining {top_k}", _combine_error, top_k, bound=ROUNDING_BOUND)
    for name, activation in _ACTIVATIONS.items():
        yield case(f"{name}, both passes", _activation_error, activation, bound=ROUNDING_BOUND)
    for block, cols in (("row", 768), ("row", 14336), ((1, 128), 272), ("static", 272)):
        yield case(f"activating {cols}, scales {block}", _quantized_error, own, block, cols)
    for name, activation in _ACTIVATIONS.items():
        yield case(f"{name}, measured", _measured_error, own, activation)
    for block in ("row", (1, 128)):
        yield case(f"both ways, gathered, block {block}", _gathered_error, own, block)


def routed(ids: Tensor, device: torch.device) -> tuple[Routing, Tensor, Tensor]:
    """A routing that is made without fp8kit's kernels; then the slot and the expert of each row
    that has one, in the order of those rows."""
    experts = ids.flatten().masked_fill(ids.flatten() < 0, EXPERTS)
    slots = experts.argsort(stable=True)
    order = experts.bincount(minlength=EXPERTS)[:EXPERTS].cumsum(0), slots, slots.argsort()
    on_device = Order(*[each.to(device, torch.int32) for each in order])
    slots = slots[experts[slots] < EXPERTS]
    return Routing(ids.to(device), None, EXPERTS, on_device), slots, experts[slots]


def some_ids(tokens: int, top_k: int) -> Tensor:
    """Expert 1 gets no token, expert 2 a few, and some slots have no expert."""
    cycle = torch.tensor([0, 2, 0, 0, -1, 0, 0])
    return cycle[torch.arange(tokens * top_k) % len(cycle)].view(tokens, top_k)


def empty_rows(
    routing: Routing, cols: int, dtype: torch.dtype, block: Block | str | None
) -> ExpertRows:
    """`block` may also be "static", or None for floats."""
    shape, device = (routing.slot_count, cols), routing.expert_ids.device
    data = torch.zeros(shape, dtype=torch.bfloat16 if block is None else dtype, device=device)
    if block is None:
        return ExpertRows(data)
    scaling = Scaling(dtype, block if isinstance(block, tuple) else "row")
    static = _static_scales(dtype).to(device) if block == "static" else None
    return ExpertRows(data, scaling.new_scales(data), scaling, static)


def share_of_wrong_codes(out: ExpertRows, floats: Tensor, experts: Tensor) -> float:
    """Of the sorted rows that have an expert, against what `floats` become."""
    assert out.scale is not None
    assert out.scaling is not None
    (dtype, block), floats = out.scaling[:2], floats[: len(experts)].cpu().float()
    if out.static_scale is None:
        extents = block if isinstance(block, tuple) else (1, floats.shape[1])
        expected = oracle.quantized_values(floats, dtype, *extents)
    else:
        scale = _static_scales(dtype)[experts, None]
        expected = oracle.nearest_values(floats / scale, dtype) * scale.double()
    return share_wrong(oracle.values(QTensor(out.data, out.scale, block))[: len(experts)], expected)


def _static_scales(dtype: torch.dtype) -> Tensor:
    return torch.tensor([0.7, 1.0, 3.0]) / oracle.top_of(dtype)


def _sorting_error(tokens: int, top_k: int, experts: int, device: torch.device) -> float:
    ids = (experts // 2 * (random_values((tokens, top_k), torch.float32, device) + 1)).long()
    table, height = [(7 * each) % (experts + 4) - 2 for each in range(experts + 4)], 3
    chosen = [table[each] if 0 <= each < len(table) else -1 for each in ids.flatten().tolist()]
    chosen = [each if 0 <= each < experts else experts for each in chosen]
    slots = sorted(range(len(chosen)), key=chosen.__getitem__)
    rows = sorted(range(len(chosen)), key=slots.__getitem__)
    offsets = [sum(each <= expert for each in chosen) for expert in range(experts)]
    tiles: list[list[int]] = []
    for expert, (start, end) in enumerate(itertools.pairwise([0, *offsets])):
        tiles += [[expert, start, end, len(tiles)]] * len(range(start, end, height))
    routing = Routing(ids, torch.tensor(table, device=device).int(), experts)
    *_, order, listed, _ = sort_into(new_order(routing), routing, Tile(height, 0, 0, 0, 0))
    assert order is not None
    assert listed is not None
    found = [each.tolist() for each in (*order, listed[1 : 1 + int(listed[0, 0])])]
    return float(found != [offsets, slots, rows, tiles])


def _dispatch_error(device: torch.device) -> float:
    routing, slots, _ = routed(some_ids(3, 8), device)
    x = random_values((3, _COLS), torch.bfloat16, device)
    expected = torch.cat([x[slots // 8], x.new_zeros(24 - len(slots), _COLS)])
    return share_wrong(dispatch(x, routing), expected)


def _dispatched_codes_error(dtype: torch.dtype, device: torch.device) -> float:
    routing, slots, _ = routed(some_ids(3, 8), device)
    x = random_operand(3, 2 * _COLS, dtype, (1, 32), device, seed=0)
    out = empty_rows(routing, 2 * _COLS, dtype, (1, 32))
    backend_for(device).dispatch(x.data, x.scale, routing, out)
    assert out.scale is not None
    found = oracle.values(QTensor(out.data, out.scale, (1, 32)))
    return share_wrong(found[: len(slots)], oracle.values(x)[slots // 8])


def _static_dispatch_error(dtype: torch.dtype, device: torch.device) -> float:
    routing, slots, experts = routed(some_ids(3, 3), device)
    x, out = (
        random_values((3, _COLS), torch.bfloat16, device),
        empty_rows(routing, _COLS, dtype, "static"),
    )
    backend_for(device).dispatch(x, None, routing, out)
    return share_of_wrong_codes(out, x[slots // 3], experts)


def _combine_error(top_k: int, device: torch.device) -> float:
    """With both gradients, and that of the weights again for rows that lie by expert."""
    routing, slots, experts = routed(some_ids(3, top_k), device)
    rows, grad = (random_values((each, _COLS), torch.bfloat16, device) for each in (3 * top_k, 3))
    weights = random_values((3, top_k), torch.float32, device)
    shared = random_values((EXPERTS, _COLS + 16), torch.bfloat16, device)[:, :_COLS]
    rows[len(slots) :] = torch.nan
    found = (
        combine(rows, weights, routing, torch.bfloat16),
        *combine_gradients(grad, rows, weights, routing, torch.bfloat16),
        combine_gradients(grad, shared, weights, routing, None, True)[1],
    )
    wide_rows, wide_weights = (each.cpu().double().requires_grad_() for each in (rows, weights))

    def mixed(terms: Tensor) -> Tensor:
        total = torch.zeros(3, _COLS, dtype=torch.float64)
        return total.index_add(0, slots // top_k, terms * wide_weights.flatten()[slots, None])

    result, wide_grad = mixed(wide_rows[: len(slots)]), grad.cpu().double()
    expected = (
        result.detach(),
        *torch.autograd.grad(result, (wide_rows, wide_weights), wide_grad),
        *torch.autograd.grad(mixed(shared.cpu().double()[experts]), wide_weights, wide_grad),
    )
    return _worst(found, expected)


def _activation_error(activation: Activation, device: torch.device) -> float:
    routing, slots, _ = routed(some_ids(4, 2), device)
    product = random_values((8, activation.parts * _COLS), torch.bfloat16, device)
    grad = random_values((8, _COLS), torch.bfloat16, device).flip(1)
    weights, dots = random_values((2, 4, 2), torch.float32, device)
    out = empty_rows(routing, _COLS, torch.bfloat16, None)
    backend_for(device).activate(product, activation, routing, out)
    of_product, weighed, of_weights, *_ = activation_gradients(
        product, grad, activation, weights, dots, routing, (True, True)
    )
    assert weighed is not None
    found = *(each[: len(slots)] for each in (out.data, weighed, of_product)), of_weights

    leaves = [each.cpu().double().requires_grad_() for each in (product[: len(slots)], weights)]
    values = moe_oracle.activated(leaves[0], activation)
    result = values * leaves[1].flatten()[slots, None]
    gradients = torch.autograd.grad(result, leaves, grad[: len(slots)].cpu().double())
    return _worst(found, (values, result, gradients[0], gradients[1] + dots.cpu()))


def _quantized_error(dtype: torch.dtype, block: Block, cols: int, device: torch.device) -> float:
    routing, _, experts = routed(some_ids(3, 2), device)
    product = random_values((6, 2 * cols), torch.bfloat16, device)
    floats, codes = (empty_rows(routing, cols, dtype, each) for each in (None, block))
    for out in (floats, codes):
        backend_for(device).activate(product, ACTIVATIONS["silu"], routing, out)
    return share_of_wrong_codes(codes, floats.data, experts)


def _measured_error(dtype: torch.dtype, activation: Activation, device: torch.device) -> float:
    """With the gradients' own maxima, the quantiser finds the scales that it would have found."""
    (routing, slots, _), scaling = routed(some_ids(20, 2), device), Scaling(dtype)
    width = 144 * activation.parts
    product, grad = (random_values((40, each), torch.bfloat16, device) for each in (width, 144))
    weights = random_values((20, 2), torch.float32, device)
    factors = random_values((EXPERTS, width), torch.float32, device).exp()
    grad[0, 0], grad[1, 1], grad[len(slots) :] = torch.inf, torch.nan, 1e6
    arguments = product, grad, activation, weights, None, routing, (True, True), False
    found, plain = activation_gradients(*arguments, factors), activation_gradients(*arguments)
    assert found.weights is not None
    assert plain.weights is not None
    errors = [float(not torch.allclose(found.weights, plain.weights, 1e-3, 1e-3, True))]
    for x, same, maxima, own in zip(
        found[:2], plain[:2], found.maxima, (factors, None), strict=True
    ):
        assert x is not None
        assert same is not None
        errors.append(share_wrong(x[: len(slots)], same[: len(slots)]))
        scales = []
        for given in (maxima, None):
            rows, columns = quantize_both_ways(
                x, routing.offsets, scaling, rows=own is not None, factors=own, maxima=given
            )
            assert columns is not None
            scales.append([columns.scale, *([rows.scale[: len(slots)]] if rows else [])])
        errors += map(share_wrong, *scales)
    return worst_of(errors)


def _gathered_error(dtype: torch.dtype, block: Block, device: torch.device) -> float:
    """Against the same quantiser on rows that PyTorch has gathered."""
    routing, slots, experts = routed(some_ids(100, 2), device)
    x, scaling = random_values((100, 592), torch.bfloat16, device), Scaling(dtype, block)
    found = quantize_both_ways(x, routing.offsets, scaling, routing=routing)
    expected = quantize_both_ways(x[slots // 2], routing.offsets, scaling)
    length = 128 * sum(max(1, -(-size // 128)) for size in experts.bincount().tolist())
    parts = []
    for rows, columns in (found, expected):
        assert columns is not None
        codes, scales = columns.data.view(torch.uint8), columns.scale
        used = scales[: EXPERTS if block == "row" else length // 128]
        parts.append((oracle.values(rows)[: len(slots)], codes[:, :length], used))
    return worst_of(map(share_wrong, *parts))


def _worst(found: tuple[Tensor | None, ...], expected: tuple[Tensor, ...]) -> float:
    pairs = zip(found, expected, strict=True)
    return worst_of(
        torch.nan if actual is None else oracle.relative_error(actual.cpu(), wanted.detach())
        for actual, wanted in pairs
    )

"""Float models with every kind of product, among the nodes that other runtimes rewrite."""

import random

import numpy as np

from tests.support.onnx.text import floats, model_of

SIZE = 6  # of every axis, so that any step can follow any other

# Each takes {x}, and perhaps an earlier value {e}, to {y}. It gives the ranks that it suits.
PRODUCTS = {
    "matmul": ("{y} = MatMul({x}, {y}_matrix)", "234"),
    "matmul and bias": ("{y}_ = MatMul({x}, {y}_matrix) {y} = Add({y}_, {y}_bias)", "234"),
    "weight first": ("{y}_ = MatMul({y}_matrix, {x}) {y} = Add({y}_bias, {y}_)", "234"),
    "stacked weight": ("{y}_ = MatMul({x}, {y}_cube) {y} = Add({y}_, {y}_bias)", "34"),
    "one channel": ("{y}_ = MatMul({x}, {y}_column) {y} = Add({y}_, {e})", "234"),
    "two activations": ("{y}_ = MatMul({x}, {e}) {y} = Div({y}_, two)", "234"),
    "attention": (
        "{y}_k = Transpose<perm = {swap}>({e}) {y}_s = MatMul({x}, {y}_k) {y}_d = Div({y}_s, two) "
        "{y}_m = Add({y}_d, mask) {y}_p = Softmax({y}_m) {y} = MatMul({y}_p, {e})",
        "234",
    ),
    "gemm": ("{y} = Gemm({x}, {y}_matrix, {y}_bias)", "2"),
    "turned gemm": ("{y} = Gemm<transA = 1, transB = 1, beta = 2.0>({x}, {y}_matrix, {e})", "2"),
    "gemm, weight first": ("{y} = Gemm<transA = 1>({y}_matrix, {x}, {y}_bias)", "2"),
    "flattened gemm": (
        "{y}_f = Flatten<axis = -1>({x}) {y}_ = Gemm<transB = 1>({y}_f, {y}_matrix, {y}_bias) "
        "{y} = Reshape({y}_, shape)",
        "34",
    ),
    "conv": ("{y} = Conv<pads = {pads}>({x}, {y}_filter)", "345"),
    "conv and bias": ("{y} = Conv<pads = {pads}>({x}, {y}_filter, {y}_bias)", "345"),
    "depthwise": ("{y} = Conv<group = 6, pads = {pads}>({x}, {y}_depthwise, {y}_bias)", "345"),
    "conv and norm": (
        "{y}_ = Conv<pads = {pads}>({x}, {y}_filter) "
        "{y} = BatchNormalization({y}_, {y}_gain, {y}_bias, {y}_bias, {y}_gain)",
        "34",
    ),
    "residual block": (
        "{y}_a = Conv<pads = {pads}>({x}, {y}_filter, {y}_bias) {y}_r = Relu({y}_a) "
        "{y}_b = Conv<pads = {pads}>({y}_r, {y}_filter) {y} = Add({y}_b, {x})",
        "34",
    ),
    "projected shortcut": (
        "{y}_a = Conv<group = 6, pads = {pads}>({x}, {y}_depthwise) "
        "{y}_b = Conv<pads = {pads}>({x}, {y}_filter, {y}_bias) {y} = Add({y}_b, {y}_a)",
        "34",
    ),
}
# MIGraphX puts a node of its own between these and their DequantizeLinear.
ODD_PRODUCTS = {
    "alpha": ("{y} = Gemm<alpha = 0.5>({x}, {y}_matrix, {y}_bias)", "2"),
    "vector": ("{y}_ = MatMul({x}, {y}_gain) {y} = Add({y}_, {e})", "234"),
    "vector first": (
        "{y}_ = MatMul({y}_gain, {x}) {y}_b = Add({y}_, {y}_bias) {y} = Add({y}_b, {e})",
        "234",
    ),
}
OTHERS = {
    "identity": ("{y} = Identity({x})", "2345"),
    "dropout": ("{y} = Dropout({x})", "2345"),
    "relu": ("{y} = Relu({x})", "2345"),
    "clip": ("{y} = Clip({x}, zero, two)", "2345"),
    "silu": ("{y}_ = Sigmoid({x}) {y} = Mul({x}, {y}_)", "2345"),
    "softmax": ("{y} = Softmax({x})", "2345"),
    "scale": ("{y} = Mul({x}, two)", "2345"),
    "norm": ("{y} = LayerNormalization({x}, {y}_gain, {y}_bias)", "2345"),
    "sum": ("{y} = Add({x}, {e})", "2345"),
    "where": ("{y} = Where(triangle, {x}, {e})", "2345"),
    "transpose": ("{y} = Transpose<perm = {swap}>({x})", "2345"),
    "rotate": ("{y} = Transpose<perm = {rotate}>({x})", "345"),
    "reshape": ("{y}_ = Flatten({x}) {y} = Reshape({y}_, shape)", "2345"),
    "squeeze": ("{y}_ = Unsqueeze({x}, first) {y} = Squeeze({y}_, first)", "2345"),
    "expand": ("{y} = Expand({x}, shape)", "2345"),
    "gather": ("{y} = Gather<axis = 1>({x}, backwards)", "2345"),
    "concat": (
        "{y}_a = Slice({x}, first, half, last) {y}_b = Slice({e}, first, half, last) "
        "{y}_r = Relu({y}_a) {y} = Concat<axis = -1>({y}_r, {y}_b)",
        "2345",
    ),
    "max pool": ("{y} = MaxPool<kernel_shape = {window}, pads = {pads}>({x})", "34"),
    "average pool": ("{y} = AveragePool<kernel_shape = {window}, pads = {pads}>({x})", "34"),
}
STEPS = PRODUCTS | ODD_PRODUCTS | OTHERS


def ranks_of(*steps):
    return [rank for rank in range(2, 6) if all(str(rank) in STEPS[each][1] for each in steps)]


def chain(steps, rank, *, dtype=np.float32, is_static=True, shown=(), earlier=None):
    """A model and its feeds. The results of the steps numbered in `shown` are outputs too."""
    axes = list(range(rank))
    lists = {"swap": [*axes[:-2], axes[-1], axes[-2]], "rotate": [0, *axes[2:], 1]}
    lists |= {"window": [3] * (rank - 2), "pads": [1] * (2 * rank - 4)}
    lines, values = [], {}
    for index, step in enumerate(steps):
        x, y, e = f"v{index}", f"v{index + 1}", f"v{earlier[index] if earlier else 0}"
        lines.append(STEPS[step][0].format(x=x, y=y, e=e, **lists))
        values |= {f"{y}_{name}": each for name, each in _weights(lists["window"], index).items()}
    triangle = np.tri(SIZE, dtype=bool)
    values |= {"zero": 0, "two": 2, "mask": np.where(triangle, 0, -1e4)}
    values = {name: np.asarray(each, dtype) for name, each in values.items()}
    indices = {"shape": [SIZE] * rank, "first": [0], "half": [SIZE // 2], "last": [-1]}
    indices |= {"backwards": range(SIZE)[::-1], "triangle": triangle}
    values |= {name: np.array(each) for name, each in indices.items()}

    sizes = [str(SIZE) if is_static else "batch", *[str(SIZE)] * (rank - 1)]
    kind = "float" if dtype == np.float32 else "float16"
    free = ", ".join("?" * rank)
    outputs = ", ".join(f"{kind}[{free}] v{index}" for index in sorted({*shown, len(steps)}))
    body = "\n".join(lines)
    text = f"g ({kind}[{', '.join(sizes)}] v0) => ({outputs}) {{ {body} }}"
    model = model_of(text, 17, **{name: each for name, each in values.items() if name in body})
    return model, {"v0": floats(*[SIZE] * rank, seed=99).astype(dtype)}


def _weights(window, seed):
    shapes = {"matrix": [SIZE] * 2, "cube": [SIZE] * 3, "column": [SIZE, 1], "bias": [SIZE]}
    shapes |= {"filter": [SIZE, SIZE, *window], "depthwise": [SIZE, 1, *window]}
    weights = {name: floats(*shape, seed=seed) / 3 for name, shape in shapes.items()}
    return weights | {"filter": weights["filter"] / 2, "gain": 1 + weights["bias"] ** 2}


def random_chain(seed, products=PRODUCTS | ODD_PRODUCTS, **options):
    chance = random.Random(seed)
    rank = chance.choice([2, 3, 4])
    kinds = [[each for each in table if rank in ranks_of(each)] for table in (products, OTHERS)]
    steps = [chance.choice(kinds[each]) for each in chance.sample([0, 0, 0, 1, 1, 1, 1, 1], 8)]
    return chain(
        steps,
        rank,
        is_static=chance.random() < 0.7,
        shown=[index for index in range(1, 8) if chance.random() < 0.15],
        earlier=[chance.randint(0, index) for index in range(8)],
        **options,
    )

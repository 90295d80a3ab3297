"""Arguments for `fused_moe`, and what it should give for them."""

import torch

import fp8kit
from fp8kit import Activation, QTensor
from fp8kit.check.oracles import moe_oracle, oracle

SILU = Activation()
GPT_OSS = Activation("silu", True, True, 7.0, 1.702, 1.0)
ACTIVATIONS = {
    "silu": SILU,
    "gelu": Activation("gelu"),
    "gelu_tanh": Activation("gelu_tanh"),
    "relu": Activation("relu"),
    "clamped": Activation(limit=0.75),
    "clamped-interleaved": GPT_OSS._replace(limit=1.0),
    "ungated-relu2": Activation("relu2", gated=False),
    "ungated-gelu-clamped": Activation("gelu", gated=False, limit=1.0),
}
BLOCKS = {
    "rowwise": ("row", "row"),
    "tensorwise": ("outer", "tensor"),
    "blockwise": ((128, 128), (1, 128)),
    "weight_only": ("row", None),
}


def layer(tokens, device, experts=3, top_k=2, hidden=144, inner=160, parts=2, dtype=torch.float32):
    """x, both weights, ids and the router's weights. Experts and tokens differ in size."""
    sizes = 2 ** torch.linspace(-1, 1, experts)[:, None, None]
    tensors = (
        torch.randn(tokens, hidden) * 2 ** torch.randn(tokens, 1).clamp(-1, 1),
        torch.randn(experts, parts * inner, hidden) * sizes * max(hidden, 1) ** -0.5,
        torch.randn(experts, hidden, inner) / sizes * max(inner, 1) ** -0.5,
    )
    x, gate_up, down = (each.to(device, dtype) for each in tensors)
    ids = torch.randint(max(experts, 1), (tokens, top_k)).to(device)
    return x, gate_up, down, ids, (0.25 + torch.rand(tokens, top_k)).to(device)


def biases_for(gate_up, down):
    made = (torch.randn(each.shape[:2]).to(each.device) for each in (gate_up, down))
    return dict(zip(("gate_up_bias", "down_bias"), made, strict=True))


def frozen(weight, block="row", dtype=None):
    with fp8kit.use_backend("reference"):
        return fp8kit.quantize(weight, dtype, block=block)


def wide(tensor):
    if tensor is None:
        return None
    return oracle.values(tensor if isinstance(tensor, QTensor) else tensor.detach()).cpu()


def expected(x, gate_up, down, ids, shares, block, activation=SILU, scales=(None, None), **options):
    """For frozen weights, with each product's input rounded in `block`, or by its static scale."""
    dtype = options.get("dtype") or gate_up.dtype

    def rounding(rows, which, expert):
        if scales[which] is not None:
            scale = torch.as_tensor(scales[which]).cpu().expand(gate_up.shape[0])[expert]
            return oracle.nearest_values(rows.float() / scale, dtype) * scale.double()
        if block is None:
            return rows
        extents = {"row": (1, rows.shape[1]), "tensor": rows.shape}.get(block, block)
        return oracle.quantized_values(rows, dtype, *extents).nan_to_num(0.0)

    biases = wide(options.get("gate_up_bias")), wide(options.get("down_bias"))
    stacks, weighs = (wide(gate_up), wide(down)), options.get("weigh_input", False)
    return moe_oracle.mixture(
        wide(x), stacks, ids.cpu(), wide(shares), activation, biases, rounding, weighs
    )


def assert_mixture(actual, wanted):
    """A short accumulator's error tips a few activations to the next code. One wrong rounding of
    them all would be 2.7% off."""
    tolerance = 0.02 if actual.is_cuda or actual.dtype != torch.float32 else 2e-3
    assert actual.shape == wanted.shape
    assert oracle.relative_error(actual.cpu(), wanted) <= tolerance

"""What `test_devices.py` runs in its worker."""

import contextlib
from unittest import mock

import torch
from layers import (
    EXPERTS,
    GATE_UP,
    HIDDEN,
    INNER,
    QKV,
    dense_checkpoint,
    dense_model,
    in_vllm,
    moe_checkpoint,
    moe_model,
    moe_result,
    quant_config,
)
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.utils.torch_utils import set_default_torch_dtype

# vLLM compiles once, for its largest batch, and then checks no guard.
TOKEN_COUNTS = (200, 1)
# Of a token's result. bfloat16 rounds a product by 0.2%, and FP8 an input by 2.6%.
LINEAR_ERROR = 0.008
# Rounding the first product moves some of the second one's inputs to the next FP8 value.
EXPERTS_ERROR, EXPERTS_MEAN_ERROR = 0.12, 0.025


def run(layers, device, convention, mode):
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad(), in_vllm():
        {"linear": linear_matches, "experts": experts_match}[layers](device, convention, mode)


def loaded(build, checkpoint, device):
    """The checkpoint's tensors stay on the CPU, as vLLM reads them."""
    for name, tensor in checkpoint.tensors.items():
        if name.endswith("bias"):
            checkpoint.tensors[name] = tensor.bfloat16()
    with torch.device(device), set_default_torch_dtype(torch.bfloat16):
        model = build(quant_config(checkpoint.convention.config))
    layers = model.load(checkpoint.tensors)
    assert {each.device.type for each in layers.parameters()} == {device}
    return layers


def results(function, widths, device, mode):
    """Inputs on the CPU, and what `function` gives for them."""
    if "compiled" in mode:
        function = torch.compile(
            function, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager",
            options={"guard_filter_fn": lambda guards: [False] * len(guards)},
        )  # fmt: skip
    for count in TOKEN_COUNTS:
        inputs = [torch.randn(count, width).bfloat16() for width in widths]
        buffers = [torch.randn_like(each, device=device) for each in inputs]
        for each in buffers:
            torch._dynamo.mark_dynamic(each, 0)
        function(*buffers)
        graph = torch.cuda.CUDAGraph() if "captured" in mode else None
        with contextlib.nullcontext() if graph is None else torch.cuda.graph(graph):
            replayed = function(*buffers)
        for buffer, each in zip(buffers, inputs, strict=True):
            buffer.copy_(each)
        found = function(*buffers)
        if graph is not None:
            graph.replay()
            torch.testing.assert_close(replayed, found, rtol=0, atol=0)
        assert {each.dtype for each in found} == {torch.bfloat16}
        yield inputs, [each.cpu().double() for each in found]


def errors(found, expected):
    return (found - expected).norm(dim=1) / expected.norm(dim=1)


def linear_matches(device, convention, mode):
    checkpoint = dense_checkpoint(convention)
    layers = loaded(dense_model, checkpoint, device)

    def forward(x, inner):
        return layers.qkv_proj(x), layers.gate_up_proj(x), layers.down_proj(inner)

    for (x, inner), found in results(forward, (HIDDEN, INNER), device, mode):
        cases = (x, QKV), (x, GATE_UP), (inner, ["m.down_proj"])
        for result, (rows, names) in zip(found, cases, strict=True):
            sizes = [len(checkpoint.values[name]) for name in names]
            expected = checkpoint.product(rows, names).split(sizes, 1)
            for name, *pair in zip(names, result.split(sizes, 1), expected, strict=True):
                worst = errors(*pair).max()
                assert worst < LINEAR_ERROR, f"{name} is off by {worst:.3g} at {len(x)} tokens"


def experts_match(device, convention, mode):
    checkpoint = moe_checkpoint(convention)
    # On a GPU the whole layer is this one operator, whose inside is not compiled.
    operator = torch.ops.vllm.moe_forward
    with mock.patch.object(MoERunner, "_select_forward", return_value=operator):
        experts = loaded(moe_model, checkpoint, device).experts

    def forward(x, logits):
        # No two experts tie, since devices would choose differently.
        order = torch.arange(EXPERTS, device=logits.device)
        return (experts(x, logits.float() + order / 9999),)

    for (x, logits), (found,) in results(forward, (HIDDEN, EXPERTS), device, mode):
        error = errors(found, moe_result(checkpoint, x, logits + torch.arange(EXPERTS) / 9999))
        message = f"off by {error.mean():.3g}, and by {error.max():.3g} at most, at {len(x)} tokens"
        assert error.max() < EXPERTS_ERROR, message
        assert len(x) == 1 or error.mean() < EXPERTS_MEAN_ERROR, message

"""Run with `TARGET RECIPE dense|grouped|experts`, it prints the kernels that a sweep of M needs."""

import json
import sys

import torch

import fp8kit
from fp8kit.check.assembly import inspect_kernel
from fp8kit.check.stand_in import pretend_to_be
from fp8kit.devices import known_gpu
from fp8kit.tensor import empty_quantized
from tests.support.expert_layers import BLOCKS

target, recipe, kind = sys.argv[1:]
kernels = {}
pretend_to_be(known_gpu(target), lambda launch: kernels.update({launch.kernel.hash: launch.kernel}))


def sweep_frozen_layer():
    layer = torch.nn.Linear(8192, 1280, dtype=torch.bfloat16)
    layer = fp8kit.nn.Linear.from_float(layer, recipe=recipe).requires_grad_(False)
    kernels.clear()
    x = torch.empty(16384, 8192, dtype=torch.bfloat16)
    for m in range(1, len(x) + 1):
        layer(x[:m])


def sweep_grouped_training():
    weight = torch.empty(4, 256, 256, dtype=torch.bfloat16, requires_grad=True)
    for m in (*range(1, 34), *range(34, 4097, 31)):
        x = torch.empty(m, 256, dtype=torch.bfloat16, requires_grad=True)
        result = fp8kit.grouped_linear(x, weight, torch.zeros(4, dtype=torch.int32), recipe=recipe)
        torch.autograd.grad(result, (x, weight), result)


def sweep_experts():
    block = BLOCKS[recipe][0]
    shapes = (16, 1536, 2048), (16, 2048, 768)
    weights = [empty_quantized(each, block, fp8kit.fp8_dtype("cpu"), "cpu") for each in shapes]
    x, ids = torch.empty(8192, 2048, dtype=torch.bfloat16), torch.zeros(8192, 4, dtype=torch.int64)
    for m in (*range(1, 300), *range(300, len(x) + 1, 31)):
        fp8kit.fused_moe(x[:m], *weights, ids[:m], x.new_empty(m, 4), recipe=recipe)


with fp8kit.use_backend("hopper" if target == "sm90" else "portable"):
    {"dense": sweep_frozen_layer, "grouped": sweep_grouped_training, "experts": sweep_experts}[
        kind
    ]()

report = [
    {
        "name": kernel.name,
        "spills": inspect_kernel(kernel).spilled_bytes,
        "tile_additions": sum(
            "arith.addf" in line and "x" in line.partition("tensor<")[2].partition("xf32")[0]
            for line in kernel.asm.get("ttir", "").partition("scf.yield")[0].splitlines()
        ),
    }
    for kernel in kernels.values()
]
print(json.dumps(report))

"""The example of expert parallelism."""

import runpy
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from tests.support.distributed_runs.training import whole

EXAMPLE = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "expert_parallel.py"))


def layer_step(starve_second_rank):
    layer = EXAMPLE["ExpertParallelLayer"](width=16, hidden=24, experts=6)
    torch.manual_seed(1 + dist.get_rank())
    x = torch.randn(9 + 4 * dist.get_rank(), 16)
    if starve_second_rank:
        x[:, 0] = 3
        layer.router.weight.data[3:, 0] = -3
    out = layer(x.requires_grad_())
    out.square().sum().backward()
    layer.average_gradients()
    tensors = {"x": x, "router": layer.router.weight, "up": layer.up, "down": layer.down}
    return {"out": whole(out)} | {
        name: (whole(each), whole(each.grad)) for name, each in tensors.items()
    }


RUNS = {
    "experts: spread": partial(layer_step, False),
    "experts: one rank idle": partial(layer_step, True),
    "experts: training": lambda: list(EXAMPLE["train"]("cpu", steps=12, width=16, tokens=64)),
}

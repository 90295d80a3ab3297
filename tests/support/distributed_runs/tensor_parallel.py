"""DTensor operands, PyTorch's parallel styles, and FSDP2 over them."""

from functools import cache, partial

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import fp8kit
from tests.support.distributed_runs.data_parallel import RECIPES, Collectives, mesh
from tests.support.distributed_runs.training import WIDTH, refusal, train, whole

WHOLE = Replicate()
# FP8 holds small integers exactly under scales that are powers of two.
EXACT = fp8kit.Recipe(pow2=True)
ENDS = [2, 2, 5]
# The shapes of x and the weight, and the placements of x, the weight and the bias.
DENSE, GROUPED = ((2, 5, 7), (3, 7)), ((5, 7), (3, 5, 7))
PRODUCTS = {
    "columns": (DENSE, WHOLE, Shard(0), Shard(0)),
    "columns of a split sequence": (DENSE, Shard(1), Shard(0), WHOLE),
    "columns of a partial sum": (DENSE, Partial(), Shard(0), Shard(0)),
    "one column": (((5, 7), (1, 7)), WHOLE, Shard(0), Shard(0)),
    "rows": (DENSE, Shard(2), Shard(1), WHOLE),
    "even rows": (((5, 6), (3, 6)), Shard(1), Shard(1), WHOLE),
    "rows of a whole input": (DENSE, WHOLE, Shard(1), Shard(0)),
    "one row": (((5, 1), (3, 1)), Shard(1), Shard(1), WHOLE),
    "vector": (((7,), (3, 7)), Shard(0), Shard(1), WHOLE),
    "tokens": (DENSE, Shard(1), WHOLE, WHOLE),
    "replicas": (DENSE, Shard(2), WHOLE, WHOLE),
    "grouped columns": (GROUPED, Shard(0), Shard(1), Shard(1)),
    "grouped rows": (GROUPED, Shard(1), Shard(2), WHOLE),
}


def exact_operands(x_shape, weight_shape):
    """x, the weight, the bias and the result's gradient."""
    generator = torch.Generator().manual_seed(0)
    shapes = x_shape, weight_shape, weight_shape[:-1], (*x_shape[:-1], weight_shape[-2])
    return [torch.randint(1, 8, shape, generator=generator) - 4.5 for shape in shapes]


def spread(tensor, placement):
    if placement.is_partial():
        return DTensor.from_local(tensor / 2, mesh(), [placement])
    return distribute_tensor(tensor, mesh(), [placement])


def product(shapes, *placements):
    *operands, grad = exact_operands(*shapes)
    x, weight, bias = operands = [
        spread(*each).requires_grad_() for each in zip(operands, placements, strict=True)
    ]
    if weight.ndim == 2:
        out = fp8kit.linear(x, weight, bias, recipe=EXACT)
    else:
        ends = spread(torch.tensor(ENDS, dtype=torch.int32), WHOLE)
        out = fp8kit.grouped_linear(x, weight, ends, bias, recipe=EXACT)
    out.full_tensor().backward(grad)
    return {
        "values": [whole(out), *(whole(each.grad) for each in operands)],
        "placements": [out.placements[0], weight.grad.placements[0], bias.grad.placements[0]],
    }


def refusals():
    x, weight, stack = torch.ones(4, 6), torch.ones(2, 6), torch.ones(2, 2, 6)
    ends = torch.tensor([1, 4], dtype=torch.int32)
    whole_x, columns, whole_stack = spread(x, WHOLE), spread(weight, Shard(0)), spread(stack, WHOLE)
    elsewhere = distribute_tensor(x, mesh_2d(2, 1)["tp"], [WHOLE])
    calls = {
        "TypeError: x must be a DTensor": lambda: fp8kit.linear(x, columns),
        "TypeError: weight must be a DTensor": lambda: fp8kit.linear(whole_x, weight),
        "TypeError: bias must be a DTensor": lambda: fp8kit.linear(whole_x, columns, x[0, :2]),
        "ValueError: x must be on the weight's mesh": lambda: fp8kit.linear(elsewhere, columns),
        "got Partial": lambda: fp8kit.linear(whole_x, spread(weight, Partial())),
        "got Shard(dim=0) for 3": lambda: fp8kit.grouped_linear(
            whole_x, spread(stack, Shard(0)), ends
        ),
        "ValueError: x must not be sharded": lambda: fp8kit.grouped_linear(
            spread(x, Shard(0)), whole_stack, ends
        ),
        "ValueError: offsets must be replicated": lambda: fp8kit.grouped_linear(
            whole_x, whole_stack, spread(ends, Shard(0))
        ),
        "ValueError: input_scale must be": lambda: fp8kit.linear(
            whole_x, columns, input_scale=torch.ones(4, 1)
        ),
    }
    return {expected: refusal(call) for expected, call in calls.items()}


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.norm = torch.nn.LayerNorm(WIDTH)
        self.up, self.down = torch.nn.Linear(WIDTH, 51), torch.nn.Linear(51, WIDTH)  # uneven
        torch.nn.init.normal_(self.down.bias)  # large enough to show if it is added twice

    def forward(self, x):
        return self.down(self.up(self.norm(x)).tanh())


def parallel(model, tp_mesh, sequence=False):
    if not sequence:
        return parallelize_module(
            model, tp_mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()}
        )
    plan = {
        "norm": SequenceParallel(sequence_dim=0),
        "up": ColwiseParallel(input_layouts=Shard(0), use_local_output=False),
        "down": RowwiseParallel(output_layouts=Shard(0), use_local_output=False),
    }
    model.register_forward_pre_hook(lambda _, args: args[0].chunk(2)[tp_mesh.get_local_rank()])
    model.register_forward_hook(lambda _, args, out: out.full_tensor())
    return parallelize_module(model, tp_mesh, plan)


def styles(recipe, convert_first=True, sequence=False, compiled=False):
    convert = partial(fp8kit.prepare_training, recipe=recipe, fp8_all_gather=compiled)
    split = partial(parallel, tp_mesh=mesh(), sequence=sequence)
    model = split(convert(Block())) if convert_first else convert(split(Block()))
    if compiled:
        model.compile(fullgraph=True, backend="aot_eager")
    return train(model, [0], steps=6)


def traffic():
    model = parallel(fp8kit.prepare_training(Block(), recipe="tensorwise"), mesh())
    x = spread(torch.ones(4, WIDTH), WHOLE)
    hidden = spread(torch.ones(4, 51), Shard(1))
    with Collectives() as collectives:
        model.up.forward(x), model.down.forward(hidden)
    return collectives.sent


@cache
def mesh_2d(*shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))


def fsdp_over_styles(shape, gather, convert_first=True):
    convert = partial(fp8kit.prepare_training, recipe="blockwise", fp8_all_gather=gather)
    split = partial(parallel, tp_mesh=mesh_2d(*shape)["tp"])
    model = split(convert(Block())) if convert_first else convert(split(Block()))
    fully_shard(model, mesh=mesh_2d(*shape)["dp"], reshard_after_forward=True)
    report = train(model, [dist.get_rank() // shape[1]], steps=6)
    model.unshard()
    weights = model.up.weight, model.down.weight
    return report | {"gathered": {type(each._local_tensor).__name__ for each in weights}}


STYLES = {
    **{recipe: {"recipe": recipe} for recipe in RECIPES},
    "converted last": {"recipe": "rowwise", "convert_first": False},
    "sequence": {"recipe": "rowwise", "sequence": True},
    "compiled": {"recipe": "rowwise", "sequence": True, "compiled": True},
}
MESHES = [(2, 1), (1, 2)]
RUNS = {
    **{f"product: {name}": partial(product, *each) for name, each in PRODUCTS.items()},
    **{f"styles: {name}": partial(styles, **each) for name, each in STYLES.items()},
    **{f"2-D: {shape}": partial(fsdp_over_styles, shape, False) for shape in MESHES},
    **{f"2-D, marked first: {shape}": partial(fsdp_over_styles, shape, True) for shape in MESHES},
    **{
        f"2-D, marked last: {shape}": partial(fsdp_over_styles, shape, True, False)
        for shape in MESHES
    },
    "refusals": refusals,
    "traffic of shards": traffic,
}

"""DDP, FSDP2 and distributed checkpoints."""

from functools import cache, partial

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.utils._python_dispatch import TorchDispatchMode

import fp8kit
from tests.support.distributed_runs.training import (
    TOKENS,
    WIDTH,
    converted,
    optimizer_for,
    plain_model,
    refusal,
    train,
    whole,
)

FNUZ = torch.float8_e4m3fnuz
RECIPES = ["rowwise", "tensorwise", "blockwise"]
BF16 = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
# Each is a conversion's settings and fully_shard's.
SETTINGS = {
    **{recipe: ({"recipe": recipe}, {}) for recipe in RECIPES},
    "tensorwise, FNUZ, bf16, kept": (
        {"recipe": "tensorwise", "dtype": FNUZ},
        {"mp_policy": BF16, "reshard_after_forward": False},
    ),
    "blockwise, FNUZ, bf16": ({"recipe": "blockwise", "dtype": FNUZ}, {"mp_policy": BF16}),
    "powers of two, second axis": (
        {"recipe": fp8kit.Recipe((8, 8), (1, 8), pow2=True)},
        {"shard_placement_fn": lambda p: Shard(int(p.ndim > 1 and p.shape[1] % 2 == 0))},
    ),
}


@cache
def mesh():
    return init_device_mesh("cpu", (2,))


def sharded(model, **options):
    for part in (model.dense, model.experts, model):
        fully_shard(part, mesh=mesh(), **{"reshard_after_forward": True} | options)
    return model


def own_batch():
    return [dist.get_rank()]


def ddp(gather):
    model = converted(plain_model(), gather=gather)
    return train(torch.nn.parallel.DistributedDataParallel(model), own_batch())


def fsdp(conversion, options, gather):
    model = sharded(converted(plain_model(), **conversion, gather=gather), **options)
    return train(model, own_batch()) | {"gathered": gathered_types(model)}


def gathered_types(model):
    parts = (model.dense, model.experts, model)
    for part in parts:
        part.unshard()
    types = {type(each).__name__ for each in model.parameters() if each.ndim > 1}
    for part in parts:
        part.reshard()
    return types


def accumulated():
    model = sharded(converted(plain_model(), gather=True))
    batches = [dist.get_rank(), dist.get_rank() + 2]
    return train(
        model, batches, before_batch=lambda batch: model.set_requires_gradient_sync(batch >= 2)
    )


def variant(name):
    """Another way to the same training as fsdp's, with the blockwise recipe."""
    convert = partial(converted, recipe="blockwise", gather=True)
    if name in ("to_empty", "assigned"):
        with torch.device("meta"):
            model = sharded(convert(plain_model()))
        if name == "to_empty":
            model.to_empty(device="cpu")
        model.load_state_dict(sharded(plain_model()).state_dict(), assign=name == "assigned")
    else:
        model = convert(plain_model())
        if name == "checkpointed":
            model.dense = checkpoint_wrapper(model.dense)
            model.experts = checkpoint_wrapper(model.experts)
        elif name == "compiled":
            model.experts.forward = torch.compile(
                model.experts.forward, fullgraph=True, backend="aot_eager"
            )
        sharded(model)
    if name == "evaluated":
        train(model, own_batch(), optimizer_for(model, lr=0), steps=1)
        with torch.inference_mode():
            model(torch.ones(TOKENS, WIDTH))
    optimizer = optimizer_for(model, fused=name == "fused", foreach=name == "foreach")
    return train(model, own_batch(), optimizer) | {"gathered": gathered_types(model)}


def gathered_codes(recipe):
    model = plain_model()
    with torch.no_grad():
        for weight in (model.dense.middle.weight, model.experts.up):
            weight[: (len(weight) + 1) // 2] = 0  # alone, this shard would choose a scale of 1
            weight[-1, -1], weight[-1, -2] = torch.nan, torch.inf
    weights = {name: whole(each) for name, each in model.named_parameters() if each.ndim > 1}
    fully_shard(converted(model, recipe, gather=True), mesh=mesh()).unshard()
    gathered = dict(model.named_parameters())
    return {
        name: (weight, whole(gathered[name].codes.view(torch.uint8)), whole(gathered[name].scale))
        for name, weight in weights.items()
    }


class Collectives(TorchDispatchMode):
    """Records the name of each collective, and the bytes that this rank puts in."""

    def __init__(self):
        super().__init__()
        self.sent = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "c10d" in func.namespace:
            is_gather = "allgather" in str(func)
            tensor = args[1] if is_gather else args[0][0]
            self.sent.append(("all-gather" if is_gather else str(func), tensor.nbytes))
        return func(*args, **kwargs or {})


def traffic():
    sent = {}
    for recipe in [None, *RECIPES]:
        layer = torch.nn.Linear(384, 256, bias=False, dtype=torch.bfloat16)
        fp8kit.prepare_training(layer, recipe=recipe or "rowwise", fp8_all_gather=bool(recipe))
        fully_shard(layer, mesh=mesh())
        with Collectives() as collectives:
            layer(torch.ones(2, 384, dtype=torch.bfloat16))
        sent[recipe] = collectives.sent
    return sent


def other_readers():
    layer = fp8kit.prepare_training(torch.nn.Linear(8, 4), fp8_all_gather=True)
    fully_shard(layer, mesh=mesh()).unshard()
    x, weight = torch.ones(2, 8), layer.weight
    return {
        "facts": (weight.shape, weight.dtype, torch.zeros_like(weight)),
        "values": [
            refusal(lambda: torch.nn.functional.linear(x, weight)),
            refusal(lambda: weight[0]),
            refusal(lambda: weight.view(8, 4)),
            refusal(lambda: weight.detach().mul_(2)),
            refusal(lambda: x[0] + weight),
        ],
        "settings": [
            refusal(lambda: fp8kit.linear(x, weight, recipe="tensorwise")),
            refusal(lambda: fp8kit.linear(x, weight, dtype=FNUZ)),
            refusal(lambda: fp8kit.linear(x[:, :4], weight.T)),
        ],
    }


def resumed(folder):
    def start():
        model = sharded(converted(plain_model(), "tensorwise", gather=True))
        return model, optimizer_for(model)

    def state_of(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    model, optimizer = start()
    train(model, own_batch(), optimizer, steps=2)
    state = state_of(model, optimizer)
    checkpoint.save(state, checkpoint_id=folder)
    moments = [each["exp_avg"] for each in state["optimizer"]["state"].values()]
    report = {
        "folder": folder,
        "types": {type(each.to_local()) for each in [*state["model"].values(), *moments]},
        "weights": {name: whole(each) for name, each in state["model"].items()},
        "uninterrupted": train(model, own_batch(), optimizer, steps=2),
    }

    model, optimizer = start()
    state = state_of(model, optimizer)
    checkpoint.load(state, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    report["resumed"] = train(model, own_batch(), optimizer, steps=2)
    return report | {"gathered": gathered_types(model)}


def clipped_norm():
    model = sharded(converted(plain_model(), gather=True))
    train(model, own_batch(), steps=1)
    return whole(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1))


VARIANTS = [
    "to_empty",
    "assigned",
    "checkpointed",
    "evaluated",
    "compiled",
    "fused",
    "foreach",
]


def runs(folder):
    return {
        "ddp": partial(ddp, False),
        "ddp, marked": partial(ddp, True),
        **{f"fsdp: {name}": partial(fsdp, *each, False) for name, each in SETTINGS.items()},
        **{f"gather: {name}": partial(fsdp, *each, True) for name, each in SETTINGS.items()},
        **{f"variant: {name}": partial(variant, name) for name in VARIANTS},
        **{f"codes: {recipe}": partial(gathered_codes, recipe) for recipe in RECIPES},
        "accumulated": accumulated,
        "traffic": traffic,
        "other readers": other_readers,
        "resumed": partial(resumed, folder / "checkpoint"),
        "clipped norm": clipped_norm,
    }

"""vLLM's own layers, built and loaded as one of its models would do it."""

import contextlib
import pickle

import torch
from ranks import vllm_config
from stored import CONVENTIONS, Checkpoint
from vllm.config import set_current_vllm_config
from vllm.distributed import get_tensor_model_parallel_world_size as rank_count
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.models.utils import AutoWeightsLoader, WeightsMapper

# Parts end inside blocks of 128, and two ranks cut inside them and share the one KV head.
HIDDEN, HEAD, HEADS, INNER = 256, 48, 4, 192
EXPERTS, EXPERT_INNER, TOKENS = 4, 128, 6
QKV = ["m.q_proj", "m.k_proj", "m.v_proj"]
GATE_UP = ["m.gate_proj", "m.up_proj"]


def quant_config(settings):
    kind = get_quantization_config("fp8kit")
    config = kind() if settings is None else kind.from_config(settings)
    config.packed_modules_mapping = {
        "qkv_proj": ["q_proj", "k_proj", "v_proj"],
        "gate_up_proj": ["gate_proj", "up_proj"],
    }
    return pickle.loads(pickle.dumps(config))  # as it reaches a worker


@contextlib.contextmanager
def in_vllm(expert_parallel=False):
    config = vllm_config(rank_count(), expert_parallel)
    with set_current_vllm_config(config), set_forward_context(None, config):
        yield config


class Model(torch.nn.Module):
    def __init__(self, config, **layers):
        super().__init__()
        self.quant_config, self.m = config, torch.nn.ModuleDict(layers)

    def load_weights(self, weights):
        stacked = {f"m.{each}_proj": ("m.qkv_proj", each) for each in "qkv"}
        stacked |= {name: ("m.gate_up_proj", shard) for shard, name in enumerate(GATE_UP)}
        mapper = WeightsMapper(orig_to_new_stacked=stacked)
        return AutoWeightsLoader(self).load_weights(weights, mapper=mapper)

    def load(self, tensors):
        """In a random order, as shards may give them."""
        items = list(tensors.items())
        self.load_weights(items[each] for each in torch.randperm(len(items)))
        for module in self.modules():
            if hasattr(module, "quant_method"):
                module.quant_method.process_weights_after_loading(module)
        return self.m


def dense_model(config):
    def options(name):
        return {"quant_config": config, "prefix": f"m.{name}", "return_bias": False}

    return Model(
        config,
        qkv_proj=linear.QKVParallelLinear(HIDDEN, HEAD, HEADS, 1, **options("qkv_proj")),
        gate_up_proj=linear.MergedColumnParallelLinear(
            HIDDEN, [INNER, INNER], bias=False, **options("gate_up_proj")
        ),
        down_proj=linear.RowParallelLinear(
            INNER, HIDDEN, input_is_parallel=False, **options("down_proj")
        ),
        replicated=linear.ReplicatedLinear(HIDDEN, 130, **options("replicated")),
    )


def dense_checkpoint(convention):
    checkpoint = Checkpoint(CONVENTIONS[convention])
    checkpoint.add("m.q_proj", HEADS * HEAD, HIDDEN, bias=True)
    # Requantised to the scale of its neighbours, this one would be all zeros.
    checkpoint.add("m.k_proj", HEAD, HIDDEN, bias=True, magnitude=2.0**-20)
    checkpoint.add("m.v_proj", HEAD, HIDDEN, bias=True)
    for name in GATE_UP:
        checkpoint.add(name, INNER, HIDDEN)
    checkpoint.add("m.down_proj", HIDDEN, INNER, bias=True)
    checkpoint.add("m.replicated", 130, HIDDEN, bias=True)
    return checkpoint


def moe_model(config, top_k=2, inner=EXPERT_INNER, **options):
    experts = FusedMoEFactory(
        EXPERTS, top_k, HIDDEN, inner, quant_config=config, prefix="m.experts",
        custom_routing_function=route, **options,
    )  # fmt: skip
    return Model(config, experts=experts)


def route(hidden_states, gating_output, topk, renormalize):
    """vLLM's own router is a compiled kernel."""
    weights, ids = gating_output.softmax(-1).topk(topk)
    return weights, ids.int()


def moe_checkpoint(convention, bias=False):
    checkpoint = Checkpoint(CONVENTIONS[convention])
    for expert in range(EXPERTS):
        checkpoint.add(f"m.experts.{expert}.gate_proj", EXPERT_INNER, HIDDEN, bias)
        checkpoint.add(f"m.experts.{expert}.up_proj", EXPERT_INNER, HIDDEN, bias)
        checkpoint.add(f"m.experts.{expert}.down_proj", HIDDEN, EXPERT_INNER, bias)
    return checkpoint


def moe_result(checkpoint, x, logits, cuts=1, top_k=2, weigh_input=False):
    weights, ids = route(x, logits, top_k, False)
    expected = torch.zeros(x.shape, dtype=torch.float64)
    for expert in range(EXPERTS):
        weight, name = (weights * (ids == expert)).sum(1, keepdim=True), f"m.experts.{expert}"
        rows = x * weight.clamp(min=1e-3) if weigh_input else x
        gate, up = checkpoint.product(rows, [f"{name}.gate_proj", f"{name}.up_proj"]).chunk(2, 1)
        result = checkpoint.product(gate * gate.sigmoid() * up, [f"{name}.down_proj"], cuts)
        expected += result * (weight > 0 if weigh_input else weight)
    return expected

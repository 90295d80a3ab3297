"""The parts of the vLLM plugin that need no vLLM, and so run on a GPU. See also tests/vllm/."""

import pickle

import pytest
import torch

import fp8kit
from fp8kit.check.oracles import oracle
from fp8kit.devices import architecture_of, known_gpu
from fp8kit.integrations.vllm.layer_plans import LayerPlan, LayerPlans
from fp8kit.integrations.vllm.parts import Share
from fp8kit.integrations.vllm.weight import LayerWeight
from fp8kit.recipes import RECIPES
from tests.support.microscaled import random_mx

FUSED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"]}
E4M3 = torch.float8_e4m3fn


def test_a_16_bit_model_keeps_its_routers_heads_and_skipped_layers():
    plans = LayerPlans({"quant_method": "fp8kit", "skip": ["visual", "layers.1"]})
    left = [
        "mlp.gate",
        "mlp.gate.wg",
        "mlp.shared_expert_gate",
        "mlp.router.layer",
        "score",
        "visual.proj",
        "layers.1.qkv_proj",
    ]
    quantised = ["mlp.gate_up_proj", "layers.11.qkv_proj"]
    assert [name for name in left + quantised if plans.for_linear(name, FUSED)] == quantised


@pytest.mark.parametrize(
    ("stored", "is_fp8"), [("0.down_proj.weight", False), ("0.down_proj._weight_qdata", True)]
)
def test_torchaos_tensors_tell_whether_its_config_covers_the_experts(stored, is_fp8):
    kind = {"_type": "Float8WeightOnlyConfig"}
    plans = LayerPlans({"quant_method": "torchao", "quant_type": {"default": kind}})
    plans.follow_torchaos_tensors([f"mlp.experts.{stored}", "mlp.shared_experts.up._weight_qdata"])
    plans = pickle.loads(pickle.dumps(plans))
    assert bool(plans.for_experts("mlp.experts", ["gate_proj", "up_proj"], "down_proj")) == is_fp8


def test_a_configs_names_follow_vllms_renaming():
    targets = [f"text.0.{name}" for name in ("q_proj", "k_proj", "v_proj")] + ["text.1.qkv_proj"]
    plans = LayerPlans(
        {"quant_method": "compressed-tensors", "config_groups": {"FP8_DYNAMIC": targets}}
    )
    plans.follow_renaming(lambda name: name.replace("text.", "model."))
    found = [plans.for_linear(f"model.{layer}.qkv_proj", FUSED) for layer in range(3)]
    assert found == [LayerPlan(RECIPES["rowwise"], False, False)] * 2 + [None]


class FirstRankOfTwo:
    """Stacks parts of 48 rows, and keeps the first half of K."""

    def loader(self, layer, receive):
        return receive

    def place(self, layer, target, source, key):
        target[48 * key : 48 * (key + 1)].copy_(source[:, : target.shape[1]])

    def describe(self, layer, key=None):
        return "layer"


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise", "blockwise"])
@pytest.mark.parametrize("quantizes_on_load", [False, True])
def test_fusing_and_cutting_change_no_value(default_device, recipe, quantizes_on_load):
    recipe, layer = RECIPES[recipe], torch.nn.Module()
    with torch.device(default_device):
        plan, share = LayerPlan(recipe, False, quantizes_on_load), Share((96, 192), 384, [48])
        weight = LayerWeight(layer, FirstRankOfTwo(), plan, share)
    parts = [torch.randn(48, 384), torch.randn(48, 384) * 2.0**-20]
    for key, part in enumerate(parts):
        stored = fp8kit.quantize(part, E4M3, block=recipe.weight_block)
        layer.weight.weight_loader(layer.weight, part if quantizes_on_load else stored.data, key)
        if not quantizes_on_load:
            layer.weight_scale.weight_loader(layer.weight_scale, stored.scale, key)
    weight.finish()

    extents = {"row": (1, 384), "tensor": (48, 384)}.get(recipe.weight_block, (128, 128))
    expected = torch.cat([oracle.quantized_values(part, E4M3, *extents) for part in parts])
    assert layer.weight.dtype == fp8kit.fp8_dtype(default_device)
    assert torch.equal(weight.quantized(layer).dequantize(torch.float64).cpu(), expected[:, :192])


def load_mx(weight, layer, first_byte):
    scale = torch.tensor([first_byte, 127], dtype=torch.uint8).expand(48, 2)
    layer.weight.weight_loader(layer.weight, torch.ones(48, 64).to(E4M3), 0)
    layer.weight_scale.weight_loader(layer.weight_scale, scale, 0)
    weight.finish()
    return weight.quantized(layer)


def test_a_reload_keeps_the_form_that_mx_weights_first_got(monkeypatch):
    monkeypatch.setattr("fp8kit.nn.frozen.regrouping.architecture_of", lambda _: known_gpu("sm90"))
    plan, layers = LayerPlan(RECIPES["mxfp8"], False, False), [torch.nn.Module() for _ in range(2)]
    first, second = (
        (LayerWeight(each, FirstRankOfTwo(), plan, Share((48, 64), 64, [])), each)
        for each in layers
    )
    with pytest.warns(UserWarning, match="layer keeps its MX scales"):
        assert load_mx(*first, 90).dequantize()[0, 0] == 2.0**-37
    assert load_mx(*first, 127).block == (1, 32)
    assert load_mx(*second, 127).block == "row"
    with pytest.raises(ValueError, match="cannot span its new values"):
        load_mx(*second, 90)


@pytest.mark.gpu
def test_mxfp4_is_widened_and_regrouped_on_the_card():
    layer, plan = torch.nn.Module(), LayerPlan(RECIPES["mxfp8"], False, False, "e2m1")
    with torch.device("cuda"):
        weight = LayerWeight(layer, FirstRankOfTwo(), plan, Share((48, 64), 128, []))
    codes, scale, values = random_mx((48, 128), 4)
    layer.weight_packed.weight_loader(layer.weight_packed, codes, 0)
    layer.weight_scale.weight_loader(layer.weight_scale, scale, 0)
    weight.finish()
    assert weight.recipe.is_regrouped != architecture_of(layer.weight.device).scaled_mma
    assert torch.equal(weight.quantized(layer).dequantize().cpu(), values[:, :64])


def test_a_weight_that_is_smaller_than_its_block_loads():
    layer, plan = torch.nn.Module(), LayerPlan(RECIPES["blockwise"], False, False)
    weight = LayerWeight(layer, FirstRankOfTwo(), plan, Share((48, 64), 64, []))
    layer.weight.weight_loader(layer.weight, torch.ones(48, 64).to(E4M3), 0)
    layer.weight_scale.weight_loader(layer.weight_scale, torch.full((1, 1), 0.25), 0)
    weight.finish()
    assert torch.equal(weight.quantized(layer).dequantize(), torch.full((48, 64), 0.25))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("recipe", "static"), [("rowwise", False), ("rowwise", True), ("blockwise", False)]
)
def test_a_captured_mixture_follows_new_tokens_and_routes(recipe, static):
    weights = [
        fp8kit.quantize(
            torch.randn(2, rows, 128, device="cuda") / 11, block=RECIPES[recipe].weight_block
        )
        for rows in (256, 128)
    ]
    scale = torch.tensor([0.01, 0.02], device="cuda") if static else None
    x = torch.randn(5, 128, dtype=torch.bfloat16, device="cuda")
    ids = torch.zeros(5, 1, dtype=torch.int32, device="cuda")
    arguments = x, *weights, ids, torch.ones(5, 1, device="cuda")
    options = {"gate_up_input_scale": scale, "down_input_scale": scale}
    fp8kit.fused_moe(*arguments, **options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = fp8kit.fused_moe(*arguments, **options)
    x.normal_()
    ids[::2] = 1
    graph.replay()
    assert torch.equal(replayed, fp8kit.fused_moe(*arguments, **options))

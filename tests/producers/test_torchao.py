import pytest
import torch
import torchao.quantization as ao
import transformers
from tiny_models import assert_loads, float_model

import fp8kit

Dynamic, WeightOnly = ao.Float8DynamicActivationFloat8WeightConfig, ao.Float8WeightOnlyConfig
SCHEMES = {
    "weights": (WeightOnly(), None),
    "weights in groups": (WeightOnly(granularity=ao.PerGroup(64)), None),
    "tensor": (Dynamic(), "tensor"),
    "row": (Dynamic(granularity=ao.PerRow()), "row"),
    "block": (Dynamic(granularity=[ao.PerBlock([1, 128]), ao.PerBlock([128, 128])]), (1, 128)),
}


@pytest.fixture(autouse=True)
def any_device(monkeypatch):
    """It asks for a card that can multiply, though it quantises in plain PyTorch."""
    monkeypatch.setattr(ao.quant_api, "_check_hardware_support", lambda granularity: None)


def quantize(family, config):
    float_model(family, "float", torch.bfloat16)
    settings = transformers.TorchAoConfig(config)
    model = transformers.AutoModelForCausalLM.from_pretrained("float", quantization_config=settings)
    model.save_pretrained("fp8")
    in_fp8 = [each for each in model.parameters() if isinstance(each, ao.Float8Tensor)]
    return [each.dequantize(torch.float32) for each in in_fp8]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_its_weights_are_ours(scheme):
    config, inputs = SCHEMES[scheme]
    assert_loads("fp8", "float", quantize("llama", config), inputs)


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"])
def test_experts_that_are_chosen_by_name(family):
    config = ao.FqnToConfig({r"re:.*experts\.(gate_up|down)_proj": WeightOnly()})
    assert_loads("fp8", "float", quantize(family, config), None)


def test_each_layer_gets_the_scheme_that_names_it():
    limited = Dynamic(granularity=ao.PerRow(), activation_value_ub=30.0)
    table = {
        "model.layers.0.mlp.up_proj": WeightOnly(),
        r"re:.*mlp\..*_proj": limited,
        r"re:.*o_proj": None,
        "_default": Dynamic(),
    }
    quantize("llama", ao.FqnToConfig(table))
    layer = fp8kit.from_pretrained("fp8").model.layers[0]
    assert layer.mlp.up_proj.recipe == fp8kit.Recipe("row", None)
    assert layer.mlp.down_proj.recipe == fp8kit.Recipe("row", "row", amax_limit=30)
    assert layer.self_attn.q_proj.recipe == fp8kit.Recipe("tensor", "tensor")
    assert type(layer.self_attn.o_proj) is torch.nn.Linear

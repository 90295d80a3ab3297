from dataclasses import replace

import pytest
import torch
import torchao.quantization as ao
import transformers
from tiny_models import E5M2_ERROR, FP4_ERROR, MX, assert_loads, float_model
from torchao.prototype.mx_formats import MXDynamicActivationMXWeightConfig
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.quantization.quantize_.common import KernelPreference

import fp8kit
from fp8kit import devices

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


def quantize(family, config, **sizes):
    float_model(family, "float", torch.bfloat16, **sizes)
    settings = transformers.TorchAoConfig(config)
    model = transformers.AutoModelForCausalLM.from_pretrained("float", quantization_config=settings)
    model.save_pretrained("fp8")
    in_fp8 = [each for each in model.parameters() if isinstance(each, (ao.Float8Tensor, MXTensor))]
    return [each.dequantize(torch.float32) for each in in_fp8]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_its_weights_are_ours(scheme):
    config, inputs = SCHEMES[scheme]
    assert_loads("fp8", "float", quantize("llama", config), inputs)


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"])
def test_experts_that_are_chosen_by_name(family):
    config = ao.FqnToConfig({r"re:.*experts\.(gate_up|down)_proj": WeightOnly()})
    assert_loads("fp8", "float", quantize(family, config), None)


def microscaled(dtype):
    return MXDynamicActivationMXWeightConfig(
        activation_dtype=dtype, weight_dtype=dtype, kernel_preference=KernelPreference.EMULATED
    )


@pytest.mark.parametrize(
    ("dtype", "coarseness"),
    [
        (torch.float8_e4m3fn, 1),
        (torch.float8_e5m2, E5M2_ERROR),
        (torch.float4_e2m1fn_x2, FP4_ERROR),
    ],
    ids=str,
)
def test_its_swizzled_mx_scales_are_put_in_order(dtype, coarseness):
    weights = quantize("llama", microscaled(dtype), intermediate_size=160)  # tiles are padded
    assert_loads("fp8", "float", weights, MX, coarseness=coarseness)


def test_microscaled_experts():
    config = ao.FqnToConfig(
        {r"re:.*experts\.(gate_up|down)_proj": microscaled(torch.float8_e4m3fn)}
    )
    assert_loads("fp8", "float", quantize("qwen3_moe", config), MX)


def test_e5m2_weights():
    weights = quantize("llama", WeightOnly(weight_dtype=torch.float8_e5m2))
    assert_loads("fp8", "float", weights, None, coarseness=E5M2_ERROR)


def test_fnuz_weights_are_exact_on_a_card_of_that_encoding_and_nearly_so_on_others(monkeypatch):
    weights = quantize("llama", WeightOnly(weight_dtype=torch.float8_e4m3fnuz))
    in_ocp = fp8kit.from_pretrained("fp8").model.layers[0].self_attn.q_proj.qweight
    assert in_ocp.dtype == torch.float8_e4m3fn
    assert ((in_ocp.dequantize() - weights[0]).abs() <= in_ocp.scale * 2.0**-10).all()
    monkeypatch.setattr(devices, "_cpu_row", replace(devices.architecture_of("cpu"), fnuz=True))
    assert_loads("fp8", "float", weights, None)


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

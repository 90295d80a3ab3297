import copy

import modelopt.torch.quantization as mtq
import pytest
import torch
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP4QTensor, MXFP8QTensor
from safetensors.torch import load_file
from tiny_models import FP4_ERROR, MX, TOKENS, assert_loads, each_family, float_model

import fp8kit

BLOCKS = "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"
INPUTS = {"FP8_DEFAULT_CFG": "tensor", "FP8_PER_CHANNEL_PER_TOKEN_CFG": "row", BLOCKS: None}


def export(model, config, is_calibrated=True):
    mtq.quantize(model, config, lambda model: model(TOKENS) if is_calibrated else None)
    export_hf_checkpoint(model, export_dir="fp8")


def dequantized(codes, scale, block):
    sizes = {-1: block, -2: block} if block else None
    if block:
        scale = scale.reshape(*codes.shape[:-2], codes.shape[-2] // block, -1)
    elif scale.ndim:
        scale = scale.view(-1, *[1] * (codes.ndim - 1))
    tensor = FP8QTensor(codes.shape, torch.float32, codes)
    return tensor.dequantize(torch.float32, scale=scale, block_sizes=sizes)


def microscaled(codes, scale):
    is_packed = codes.dtype == torch.uint8
    shape = (*codes.shape[:-1], codes.shape[-1] * (1 + is_packed))
    tensor = (MXFP4QTensor if is_packed else MXFP8QTensor)(shape, torch.float32, codes)
    scale = scale.view(-1, 1) if is_packed else scale
    return tensor.dequantize(torch.float32, scale=scale, block_sizes={-1: 32})


def their_weights(block=None):
    stored = load_file("fp8/model.safetensors")
    pairs = [
        (codes, stored[name + ("_scale" if codes.ndim == 2 else "_weight_scale")])
        for name, codes in stored.items()
        if codes.element_size() == 1 and not name.endswith("_scale")
    ]
    return [microscaled(*each) if block == MX else dequantized(*each, block) for each in pairs]


@each_family
@pytest.mark.parametrize("scheme", INPUTS)
def test_its_weights_are_ours(family, scheme):
    export(float_model(family, "float"), getattr(mtq, scheme))
    weights = their_weights(128 if scheme == BLOCKS else None)
    assert_loads("fp8", "float", weights, INPUTS[scheme], is_static=INPUTS[scheme] == "tensor")


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt_oss", "llama4_text"])
def test_its_mxfp8_weights_are_ours(family):
    export(float_model(family, "float"), mtq.MXFP8_DEFAULT_CFG, is_calibrated=False)
    assert_loads("fp8", "float", their_weights(MX), MX)


@pytest.mark.parametrize(
    ("family", "scheme", "inputs"),
    [("mixtral", "MXFP4_DEFAULT_CFG", MX), ("gpt_oss", "MXFP4_MLP_WEIGHT_ONLY_CFG", None)],
)
def test_its_mxfp4_weights_are_ours(family, scheme, inputs):
    export(float_model(family, "float"), getattr(mtq, scheme), is_calibrated=False)
    assert_loads("fp8", "float", their_weights(MX), inputs, coarseness=FP4_ERROR)


def test_mxfp4_with_static_inputs():
    model = float_model("llama", "float")
    mtq.quantize(model, mtq.W4A8_MXFP4_FP8_CFG)
    for name, module in model.named_modules():
        if name.endswith("proj.input_quantizer"):  # running its MX weights needs a GPU
            module.amax = torch.tensor(8.0)
    export_hf_checkpoint(model, export_dir="fp8")
    assert_loads("fp8", "float", their_weights(MX), "tensor", True, FP4_ERROR)


def test_blocks_of_another_size():
    config = copy.deepcopy(getattr(mtq, BLOCKS))
    for rule in config["quant_cfg"]:
        if "block_sizes" in (rule.get("cfg") or {}):
            rule["cfg"]["block_sizes"] = {-1: 64, -2: 64}
    export(float_model("llama", "float"), config)
    assert_loads("fp8", "float", their_weights(64), None)


def test_a_mix_of_fp8_schemes():
    config = copy.deepcopy(mtq.FP8_DEFAULT_CFG)
    for rule in mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG["quant_cfg"]:
        if rule["quantizer_name"] in ("*weight_quantizer", "*input_quantizer"):
            config["quant_cfg"].append(rule | {"quantizer_name": f"*mlp{rule['quantizer_name']}"})
    export(float_model("llama", "float"), config)
    layer = fp8kit.from_pretrained("fp8").model.layers[0]
    blocks = layer.self_attn.o_proj.recipe.input_block, layer.mlp.up_proj.recipe.input_block
    assert blocks == ("tensor", "row")

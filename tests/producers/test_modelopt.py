import copy

import modelopt.torch.quantization as mtq
import pytest
import torch
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor
from safetensors.torch import load_file
from tiny_models import TOKENS, assert_loads, each_family, float_model

import fp8kit

BLOCKS = "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"
INPUTS = {"FP8_DEFAULT_CFG": "tensor", "FP8_PER_CHANNEL_PER_TOKEN_CFG": "row", BLOCKS: None}


def export(model, config):
    mtq.quantize(model, config, lambda model: model(TOKENS))
    export_hf_checkpoint(model, export_dir="fp8")


def dequantized(codes, scale, block):
    sizes = {-1: block, -2: block} if block else None
    if block:
        scale = scale.reshape(len(codes) // block, -1)
    elif scale.ndim:
        scale = scale.view(-1, *[1] * (codes.ndim - 1))
    tensor = FP8QTensor(codes.shape, torch.float32, codes)
    return tensor.dequantize(torch.float32, scale=scale, block_sizes=sizes)


def their_weights(block=None):
    stored = load_file("fp8/model.safetensors")
    return [
        dequantized(codes, stored[name + ("_scale" if codes.ndim == 2 else "_weight_scale")], block)
        for name, codes in stored.items()
        if codes.dtype == torch.float8_e4m3fn
    ]


@each_family
@pytest.mark.parametrize("scheme", INPUTS)
def test_its_weights_are_ours(family, scheme):
    export(float_model(family, "float"), getattr(mtq, scheme))
    if scheme == BLOCKS and family in ("gpt_oss", "llama4_text"):
        # It stores these scales transposed, and divides by them as if they were not.
        with pytest.raises(ValueError, match="_proj_weight_scale must have shape"):
            fp8kit.from_pretrained("fp8")
        return
    weights = their_weights(128 if scheme == BLOCKS else None)
    assert_loads("fp8", "float", weights, INPUTS[scheme], is_static=INPUTS[scheme] == "tensor")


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

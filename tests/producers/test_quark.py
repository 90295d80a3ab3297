import pytest
import torch
from quark.torch import LLMTemplate, ModelQuantizer, export_safetensors
from quark.torch.utils.llm import preprocess_for_quantization
from tiny_models import FAMILIES, TOKENS, assert_loads, float_model

INPUTS = {"fp8": "tensor", "ptpc_fp8": "row"}


@pytest.mark.parametrize("family", [each for each in FAMILIES if each != "granitemoe"])
@pytest.mark.parametrize("scheme", INPUTS)
def test_its_weights_are_ours(family, scheme):
    model = float_model(family, "float")
    quantizer = ModelQuantizer(LLMTemplate.get(family.removesuffix("_text")).get_config(scheme))
    preprocess_for_quantization(model)
    model = quantizer.quantize_model(model, torch.utils.data.DataLoader(TOKENS))
    export_safetensors(quantizer.freeze(model), "fp8")
    weights = [
        each.weight_quantizer(each.weight)
        for each in model.modules()
        if getattr(each, "weight_quantizer", None) is not None
    ]
    assert_loads("fp8", "float", weights, INPUTS[scheme], is_static=scheme == "fp8")

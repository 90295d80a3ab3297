import pytest
import torch
from quark.torch import LLMTemplate, ModelQuantizer, export_safetensors
from quark.torch.kernel.hw_emulation import hw_emulation_interface as kernels
from quark.torch.quantization.config import config as specs
from quark.torch.utils.llm import preprocess_for_quantization
from tiny_models import E5M2_ERROR, FAMILIES, FP4_ERROR, MX, TOKENS, assert_loads, float_model

INPUTS = {"fp8": "tensor", "ptpc_fp8": "row"}


def export(family, scheme="fp8", weight=None, inputs=None):
    """`weight` and `inputs` replace the scheme's, for those that have no name."""
    model = float_model(family, "float")
    config = LLMTemplate.get(family.removesuffix("_text")).get_config(scheme)
    if weight is not None:
        config.global_quant_config = specs.QLayerConfig(
            weight=weight.to_quantization_spec(), input_tensors=inputs.to_quantization_spec()
        )
    quantizer = ModelQuantizer(config)
    preprocess_for_quantization(model)
    model = quantizer.quantize_model(model, torch.utils.data.DataLoader(TOKENS))
    model = quantizer.freeze(model)
    frozen = [each.weight.clone() for each in layers_of(model)]  # it has rounded them in place
    export_safetensors(model, "fp8")
    if isinstance(weight, specs.OCP_MXFP8E4M3Spec):  # it cannot read these back
        return frozen
    return [each.weight_quantizer(each.weight) for each in layers_of(model)]


def layers_of(model):
    return [each for each in model.modules() if getattr(each, "weight_quantizer", None) is not None]


@pytest.mark.parametrize("family", [each for each in FAMILIES if each != "granitemoe"])
@pytest.mark.parametrize("scheme", INPUTS)
def test_its_weights_are_ours(family, scheme):
    weights = export(family, scheme)
    assert_loads("fp8", "float", weights, INPUTS[scheme], is_static=scheme == "fp8")


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_e5m2_weights_and_inputs(family):
    spec = specs.FP8E5M2PerTensorSpec(is_dynamic=False)
    weights = export(family, weight=spec, inputs=spec)
    assert_loads("fp8", "float", weights, "tensor", True, E5M2_ERROR)


@pytest.mark.parametrize(
    ("family", "scheme", "inputs"),
    [
        ("qwen3_moe", "mxfp4", MX),
        ("llama", "mxfp4_weight_only", None),
        ("gpt_oss", "mxfp4_fp8", "tensor"),
    ],
)
def test_its_mxfp4_weights_are_ours(family, scheme, inputs):
    assert_loads("fp8", "float", export(family, scheme), inputs, inputs == "tensor", FP4_ERROR)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_its_mxfp8_weights_are_ours(family, monkeypatch):
    """Its export lacks only the cast of a group to E4M3. Names, scales and values are its own."""

    def cast(inputs, scale, **_):
        return (inputs / scale.repeat_interleave(32, -1)).to(torch.float8_e4m3fn)

    monkeypatch.setitem(kernels.DTYPE_TO_REAL_QUANTIZE_FUNCS, "fp8_e4m3", cast)
    weight, inputs = (
        specs.OCP_MXFP8E4M3Spec(ch_axis=-1, is_dynamic=each) for each in (False, True)
    )
    assert_loads("fp8", "float", export(family, weight=weight, inputs=inputs), MX, coarseness=1.2)

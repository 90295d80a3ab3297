import datasets
import pytest
import tokenizers
import torch
import transformers
from compressed_tensors.quantization import fake_quantize
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform import QuIPModifier, SpinQuantModifier
from tiny_models import FP4_ERROR, MX, TOKENS, assert_loads, each_family, float_model

import fp8kit

INPUTS = {"FP8": "tensor", "FP8_DYNAMIC": "row", "FP8_BLOCK": (1, 128)}


def compress(model, scheme, *first):
    ignore = ["lm_head", "re:.*gate$", "re:.*router.*"]
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, unk_token="a"))
    samples = {"input_ids": TOKENS.tolist(), "attention_mask": torch.ones_like(TOKENS).tolist()}
    oneshot(
        model=model,
        processor=transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="a"),
        recipe=[*first, QuantizationModifier(targets="Linear", scheme=scheme, ignore=ignore)],
        dataset=datasets.Dataset.from_dict(samples),
        num_calibration_samples=len(TOKENS),
    )
    weights = [
        fake_quantize(each.weight, each.weight_scale, None, each.quantization_scheme.weights)
        for each in model.modules()
        if hasattr(each, "weight_scale")
    ]
    with torch.no_grad():
        logits = model(TOKENS).logits
    model.save_pretrained("fp8")
    return weights, logits


@each_family
@pytest.mark.parametrize("scheme", INPUTS)
def test_its_weights_are_ours(family, scheme):
    weights, _ = compress(float_model(family, "float"), scheme)
    assert_loads("fp8", "float", weights, INPUTS[scheme], is_static=scheme == "FP8")


@pytest.mark.parametrize(
    ("family", "scheme"),
    [
        *((family, "MXFP8") for family in ("llama", "qwen3_moe", "gpt_oss", "llama4_text")),
        ("llama", "MXFP8A16"),
        ("llama", "MXFP4"),
        ("mixtral", "MXFP4A16"),
    ],
)
def test_its_microscaled_weights_are_ours(family, scheme):
    weights, _ = compress(float_model(family, "float"), scheme)
    coarseness = FP4_ERROR if "FP4" in scheme else 1.2  # its scales may clip
    assert_loads("fp8", "float", weights, None if "A16" in scheme else MX, coarseness=coarseness)


def test_nvfp4_is_refused():
    compress(float_model("llama", "float"), "NVFP4A16")
    with pytest.raises(ValueError, match=r"is float4 .* not as NVFP4"):
        fp8kit.from_pretrained("fp8")


@torch.no_grad()
def test_rotations_that_are_folded_into_the_weights():
    rotations = SpinQuantModifier(rotations=["R1", "R2"])
    _, expected = compress(float_model("llama", "float"), "FP8_DYNAMIC", rotations)
    found = fp8kit.from_pretrained("fp8")(TOKENS).logits
    assert (found - expected).norm() < 0.02 * expected.norm()


def test_rotations_of_activations_are_refused():
    rotations = QuIPModifier(transform_type="hadamard", transform_block_size=128)
    compress(float_model("llama", "float"), "FP8_DYNAMIC", rotations)
    with pytest.raises(ValueError, match=r"transform_config.*location is '(in|out)put'"):
        fp8kit.from_pretrained("fp8")

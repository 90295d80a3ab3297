"""Checkpoints with a linear layer for each expert, as llm-compressor and Quark write them."""

import pytest
import torch

import fp8kit
from tests.support.checkpoint_files import FP8, compressed_tensors, stored_tensors, write_folder
from tests.support.decoders import language_model

EXPERTS = "model.layers.0.mlp.experts"


def gpt_oss_in_layers(folder, *left_out):
    """And the float model that has the same weights."""
    model = language_model("gpt_oss", num_hidden_layers=1, layer_types=["full_attention"])
    tensors = {key: each for key, each in model.state_dict().items() if EXPERTS not in key}
    for layer, stack, rows in (
        ("gate_proj", "gate_up_proj", slice(0, None, 2)),
        ("up_proj", "gate_up_proj", slice(1, None, 2)),
        ("down_proj", "down_proj", slice(None)),
    ):
        weights, biases = (model.get_parameter(f"{EXPERTS}.{stack}{end}") for end in ("", "_bias"))
        for expert, weight in enumerate(weights.mT[:, rows]):
            scale = weight.abs().amax(1, keepdim=True) / 448
            codes, name = (weight / scale).to(FP8).contiguous(), f"{expert}.{layer}"
            weight.copy_(codes.float() * scale)
            own = {"weight": codes, "weight_scale": scale, "bias": biases[expert, rows].clone()}
            if name not in left_out:
                tensors |= {f"{EXPERTS}.{name}.{key}": each for key, each in own.items()}
    config = model.config.to_dict() | {"architectures": ["GptOssForCausalLM"]}
    return write_folder(folder, tensors, compressed_tensors(), **config), model


def test_they_are_joined_and_saved_again(tmp_path):
    folder, expected = gpt_oss_in_layers(tmp_path / "theirs")
    fp8kit.save_pretrained(fp8kit.from_pretrained(folder), tmp_path / "ours")
    assert stored_tensors(tmp_path / "ours")[f"{EXPERTS}.gate_up_proj"].dtype == FP8
    for each in (folder, tmp_path / "ours"):
        model = fp8kit.dequantize_model(fp8kit.from_pretrained(each))
        torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "left_out", [["3.down_proj"], ["1.up_proj"], [f"{each}.up_proj" for each in range(4)]]
)
def test_a_missing_layer_is_refused(tmp_path, left_out):
    folder, _ = gpt_oss_in_layers(tmp_path, *left_out)
    with pytest.raises(ValueError, match=r"do not fit together|contradicts the weights"):
        fp8kit.from_pretrained(folder)


def test_a_copy_that_transformers_would_misread_is_refused(tmp_path, run):
    folder, _ = gpt_oss_in_layers(tmp_path / "theirs")
    code, _, err = run("quantize", folder, tmp_path / "floats", "--to", "bf16")
    assert (code, "fp8kit.from_pretrained" in err) == (1, True)
    assert not (tmp_path / "floats").exists()

"""Weights that are stored in another format than OCP's E4M3."""

import pytest
import torch

from fp8kit import from_pretrained
from tests.support import assert_close
from tests.support.pretrained import Written, logits, pretend_to_be_gfx942


@pytest.mark.parametrize("is_fnuz", [False, True])
def test_e5m2_weights_and_static_scales_take_the_cards_encoding(tmp_path, monkeypatch, is_fnuz):
    written = Written(tmp_path, "mixtral", "quark-static")
    spec = {"dtype": "fp8_e5m2", "qscheme": "per_tensor"}
    layer = {"weight": spec, "input_tensors": spec}
    written.config["quantization_config"] = {"quant_method": "quark", "global_quant_config": layer}
    twin, scale = written.twin(), written.tensors["model.layers.0.self_attn.o_proj.input_scale"]
    codes = {key: each for key, each in written.tensors.items() if each.element_size() == 1}
    written.tensors |= {key: each.float().to(torch.float8_e5m2) for key, each in codes.items()}
    if is_fnuz:
        pretend_to_be_gfx942(monkeypatch)
    model = from_pretrained(written.write(), device_map="cpu")

    key, found = "model.layers.0.self_attn.o_proj.weight", model.model.layers[0].self_attn.o_proj
    assert found.qweight.dtype == (torch.float8_e5m2fnuz if is_fnuz else torch.float8_e5m2)
    expected = written.tensors[key].float() * written.tensors[f"{key}_scale"]
    assert torch.equal(found.qweight.dequantize(), expected)
    assert found.input_scale == scale * (2 if is_fnuz else 1)
    assert_close(logits(model), logits(twin), 0.2)

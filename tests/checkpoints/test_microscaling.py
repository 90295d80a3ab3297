"""MXFP8 and MXFP4 on disk. tests/producers has the same forms from the real tools."""

import pytest
import torch

import fp8kit
from fp8kit import Recipe
from fp8kit.checkpoints import (
    QuantizedLayer,
    open_checkpoint,
    packing,
    read_scheme,
    write_checkpoint,
)
from tests.support.checkpoint_files import (
    compressed_tensors,
    stored_config,
    stored_tensors,
    write_folder,
)
from tests.support.microscaled import FP4_VALUES, GROUPS, MINIMAX, MXFP4, random_mx

MXFP8 = Recipe((1, 32), (1, 32), pow2=True, microscaling=True)
WEIGHTS_ONLY = Recipe((1, 32), None, pow2=True, microscaling=True)
FP4_GROUPS = GROUPS | {"num_bits": 4}
DEEPSEEK = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
MODULE = "mlp.experts.0.up"


def quark(dtype, inputs="fp8_e4m3", **changes):
    spec = {"qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
    layer = {
        "weight": spec | {"dtype": dtype} | changes,
        "input_tensors": spec | {"dtype": inputs, "is_dynamic": True},
    }
    return {"quant_method": "quark", "global_quant_config": layer}


KIMI = compressed_tensors(FP4_GROUPS, format="mxfp4-pack-quantized")
FORMS = {
    "compressed-tensors": (compressed_tensors(GROUPS, GROUPS | {"dynamic": True}), 8, MXFP8),
    "a preset": ({**KIMI, "config_groups": {"MXFP8A16": ["Linear"]}}, 8, WEIGHTS_ONLY),
    "modelopt": ({"quant_method": "modelopt", "quant_algo": "MXFP8"}, 8, MXFP8),
    "quark": (quark("fp8_e4m3"), 8, MXFP8),
    "MiniMax": (MINIMAX, 8, MXFP8, "weight", "weight_scale_inv"),
    "Kimi-K3": (KIMI, 4, WEIGHTS_ONLY, "weight_packed"),
    "quark in FP4": (quark("fp4", "fp4"), 4, MXFP8),
    "DeepSeek-V4.1": (DEEPSEEK | {"expert_dtype": "fp4"}, 4, MXFP8, "weight", "scale"),
    "MiMo": (DEEPSEEK | {"store_dtype": "mxfp4"}, 4, MXFP8),
}


def write_layer(folder, form, changes=lambda codes, scale: (codes, scale)):
    def write(config, bits, recipe, weight="weight", scale_name="weight_scale"):
        codes, scale, values = random_mx((5, 96), bits)
        tensors = dict(zip((weight, scale_name), changes(codes, scale), strict=True))
        tensors = {f"{MODULE}.{key}": each for key, each in tensors.items() if each is not None}
        return write_folder(folder, tensors, config), recipe, values

    return write(*FORMS[form])


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_right_values(tmp_path, form):
    folder, recipe, values = write_layer(tmp_path, form)
    checkpoint = open_checkpoint(folder)
    layer = checkpoint.read_layer(MODULE)
    assert (layer.recipe, layer.weight.scale.dtype) == (recipe, torch.float8_e8m0fnu)
    assert torch.equal(layer.weight.dequantize(), values)
    assert sum(each.nbytes for each in checkpoint.tensors.values()) == 15 * (4 * FORMS[form][1] + 1)


def test_every_byte_is_widened_exactly_across_pieces(monkeypatch):
    monkeypatch.setattr(packing, "_BYTES_AT_ONCE", 100)
    found = packing.widened(torch.arange(256).to(torch.int8).view(2, 128)).float().flatten()
    expected = torch.tensor([[low, high] for high in FP4_VALUES for low in FP4_VALUES]).flatten()
    assert torch.equal(found.view(torch.int32), expected.view(torch.int32))


@pytest.mark.parametrize("form", ["compressed-tensors", "Kimi-K3"])
def test_a_scale_byte_of_zero_is_a_scale(tmp_path, form):
    def with_zeros(codes, scale):
        codes.view(torch.uint8)[0], scale[:2] = 0, 0
        return codes, scale

    weight = open_checkpoint(write_layer(tmp_path, form, with_zeros)[0]).read_layer(MODULE).weight
    values = weight.dequantize(torch.float64)
    assert not values[0].any()
    assert values[1].any()
    assert torch.equal(values[1], weight.data[1].double() * 2.0**-127)


@pytest.mark.parametrize("form", ["MiniMax", "Kimi-K3"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda codes, scale: (codes, None), "missing its scale"),
        (lambda codes, scale: (None, scale), "would go unused"),
        (lambda codes, scale: (codes, scale[:, :2].clone()), r"must have shape \(5, 3\)"),
        (lambda codes, scale: (codes, scale.T.contiguous()), r"must have shape \(5, 3\)"),
        (lambda codes, scale: (codes[:, :16].clone(), scale), r"must have shape \(5, 1\)"),
        (lambda codes, scale: (codes, scale.fill_(255)), "has nan"),
        (lambda codes, scale: (codes, scale.float()), "must hold powers of two"),
        (lambda codes, scale: (codes.view(torch.int32), scale), "int32|would go unused"),
    ],
)
def test_a_damaged_layer_is_named(tmp_path, form, changes, message):
    with pytest.raises(ValueError, match=message) as error:
        open_checkpoint(write_layer(tmp_path, form, changes)[0]).read_layer(MODULE)
    assert MODULE in str(error.value)


@pytest.mark.parametrize(
    ("blocks", "scales", "message"),
    [
        ((2, 3, 4, 8), (2, 3, 4), r"must have shape \(E, N, K / 32, 16\)"),
        ((2, 3, 4, 16), (2, 4, 3), r"must have shape \(2, 3, 4\)"),
        ((2, 3, 4, 16), None, "missing its scale"),
        (None, (2, 3, 4), "would go unused"),
    ],
)
def test_a_damaged_stack_of_gpt_oss_is_named(tmp_path, blocks, scales, message):
    tensors = {
        f"mlp.experts.down_proj_{name}": torch.ones(shape, dtype=torch.uint8)
        for name, shape in (("blocks", blocks), ("scales", scales))
        if shape
    }
    with pytest.raises(ValueError, match=message) as error:
        open_checkpoint(write_folder(tmp_path, tensors, MXFP4))
    assert "mlp.experts.down_proj" in str(error.value)


def test_deepseeks_key_for_fp4_is_passed_over_where_the_experts_are_fp8(tmp_path):
    tensors = {f"{MODULE}.weight": torch.ones(4, 64).to(torch.float8_e4m3fn)}
    tensors[f"{MODULE}.scale"] = torch.ones(1, 1)
    folder = write_folder(tmp_path, tensors, DEEPSEEK, expert_dtype="fp4")
    assert open_checkpoint(folder).read_layer(MODULE).weight.block == (128, 128)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (compressed_tensors(FP4_GROUPS | {"group_size": 16}), "NVFP4"),
        (compressed_tensors(GROUPS | {"num_bits": 6}), "float6"),
        (compressed_tensors(GROUPS | {"type": "int"}), "int8"),
        (quark("fp4", group_size=16), "only as MXFP4"),
        (quark("fp4", scale_format="e4m3"), "e4m3"),
        (quark("fp6_e2m3"), "fp6_e2m3"),
        (quark("fp4", "fp6_e2m3"), "fp6_e2m3"),
        (quark("fp8_e5m2"), "the format of its weight"),
        ({"quant_method": "modelopt", "quant_algo": "MXFP8", "group_size": 16}, "group_size"),
        (MINIMAX | {"weight_block_size": [128, 128]}, "weight_block_size"),
        (MINIMAX | {"moe_quant_algo": "NVFP4"}, "NVFP4"),
        (DEEPSEEK | {"moe_quant_algo": "NVFP4"}, "NVFP4"),
    ],
)
def test_other_narrow_schemes_are_refused_by_name(config, named):
    with pytest.raises(ValueError, match=named):
        read_scheme(config)


def write(folder, weight, recipe=MXFP8, convention="compressed-tensors"):
    with write_checkpoint(folder, {}, convention) as writer:
        writer.add_layer("up", QuantizedLayer(weight, recipe))
    return folder


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e4m3fnuz], ids=str)
@pytest.mark.parametrize("block", [(1, 32), "row"])
def test_mxfp8_is_written_as_compressed_tensors_has_it(tmp_path, block, dtype):
    weight = fp8kit.quantize(torch.randn(5, 64), dtype, block=block, pow2=True)
    folder = write(tmp_path / "out", weight, Recipe(block, block, pow2=True, microscaling=True))
    tensors, settings = stored_tensors(folder), stored_config(folder)["quantization_config"]
    scale = 2.0 ** (tensors["up.weight_scale"].repeat_interleave(32, 1) - 127.0)
    assert torch.equal(tensors["up.weight"].float() * scale, weight.dequantize())
    assert settings["format"] == "mxfp8-quantized"
    assert open_checkpoint(folder).read_layer("up").recipe == MXFP8


@pytest.mark.parametrize(
    ("options", "convention", "message"),
    [
        ({"block": (1, 32), "pow2": True}, "fp8", "Use compressed-tensors"),
        ({"block": (1, 32)}, "compressed-tensors", "of up must hold powers of two"),
        ({"block": (1, 33), "pow2": True}, "compressed-tensors", r"blocks of \(1, 32\)"),
    ],
)
def test_what_would_not_be_mxfp8_is_not_written(tmp_path, options, convention, message):
    with pytest.raises(ValueError, match=message):
        write(tmp_path / "out", fp8kit.quantize(torch.randn(5, 64), **options), MXFP8, convention)
    assert not (tmp_path / "out").exists()

import json
import math

import pytest
import torch

from fp8kit import Recipe
from fp8kit.checkpoints import open_checkpoint, read_scheme
from tests.support.checkpoint_files import CHANNELS, FP8, compressed_tensors, write_folder

# Ones of [192, 130], whose last blocks are short both ways. Each scale comes with the values that
# it gives to the elements [100, 100] and [191, 129], and with the sum.
ONE = torch.tensor(0.5), (0.5, 0.5, 12480)
ROWS = torch.arange(1.0, 193), (101, 192, 130 * 96 * 193)
GRID = torch.tensor([[1.0, 2], [3, 5]]), (1, 5, 16384 + 512 + 24576 + 640)
BYTES = torch.tensor([[127, 128], [126, 120]], dtype=torch.uint8), (1, 2**-7, 16384 + 512 + 4097)

BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
STATIC = {"quant_method": "fp8", "activation_scheme": "static"}
TENSOR = {**CHANNELS, "strategy": "tensor"}
TOKENS = {**CHANNELS, "strategy": "token", "dynamic": True}
GROUPS = {**TOKENS, "strategy": "group", "group_size": 128}
SQUARES = {**CHANNELS, "strategy": "block", "block_structure": [128, 128]}


def quark(weight, inputs, **more):
    layer = {
        "weight": {"dtype": "fp8_e4m3", "is_dynamic": False, **weight},
        "input_tensors": inputs and {"dtype": "fp8_e4m3", **inputs},
    }
    return {"quant_method": "quark", "global_quant_config": layer, **more}


def modelopt(algorithm, **more):
    return {"quant_method": "modelopt", "quant_algo": algorithm, **more}


def rotation(location):
    return {"config_groups": {"R1": {"apply": [{"location": location}]}}}


PER_TENSOR, PER_CHANNEL = {"qscheme": "per_tensor"}, {"qscheme": "per_channel"}
TENSORWISE, ROWWISE, BLOCKWISE = ("tensor", "tensor"), ("row", "row"), ((128, 128), (1, 128))
CASES = {
    "fp8": ({"quant_method": "fp8"}, TENSORWISE, ONE, (), "weight_scale", None),
    "fp8 static": (STATIC, TENSORWISE, ONE, (1,), "weight_scale", "input_scale"),
    "fp8 transformers": (STATIC, TENSORWISE, ONE, (), "weight_scale_inv", "activation_scale"),
    "fp8 block": (BLOCKS, BLOCKWISE, GRID, (2, 2), "weight_scale_inv", None),
    "fp8 MiniMax": (
        {**BLOCKS, "fmt": "float8_e4m3fn"},
        BLOCKWISE,
        GRID,
        (2, 2),
        "weight_scale_inv",
        None,
    ),
    "fp8 DeepSeek-V4": (BLOCKS, BLOCKWISE, BYTES, (2, 2), "scale", None),
    "fp8 Mistral": (STATIC, TENSORWISE, ONE, (), "qscale_weight", "qscale_act"),
    "ct folded rotation": (
        compressed_tensors(transform_config=rotation("weight_input")),
        ("row", None),
        ROWS,
        (192, 1),
        "weight_scale",
        None,
    ),
    "fp8 ue8m0": (
        {**BLOCKS, "scale_fmt": "ue8m0"},
        (*BLOCKWISE, True),
        BYTES,
        (2, 2),
        "weight_scale_inv",
        None,
    ),
    "ct static": (
        compressed_tensors(TENSOR, TENSOR),
        TENSORWISE,
        ONE,
        (1,),
        "weight_scale",
        "input_scale",
    ),
    "ct channel": (
        compressed_tensors(CHANNELS, TOKENS),
        ROWWISE,
        ROWS,
        (192, 1),
        "weight_scale",
        None,
    ),
    "ct weights": (compressed_tensors(), ("row", None), ROWS, (192, 1), "weight_scale", None),
    "ct block": (
        compressed_tensors(SQUARES, GROUPS),
        BLOCKWISE,
        GRID,
        (2, 2),
        "weight_scale",
        None,
    ),
    "fbgemm": (
        {"quant_method": "fbgemm_fp8"},
        (*ROWWISE, False, 1200),
        ROWS,
        (192, 1),
        "weight_scale",
        None,
    ),
    "quark static": (
        quark(PER_TENSOR, PER_TENSOR),
        TENSORWISE,
        ONE,
        (),
        "weight_scale",
        "input_scale",
    ),
    "quark channel": (
        quark(PER_CHANNEL, {**PER_CHANNEL, "is_dynamic": True}),
        ROWWISE,
        ROWS,
        (192,),
        "weight_scale",
        None,
    ),
    "quark block": (
        quark({"qscheme": "per_block", "block_size": [128, 128]}, None),
        ((128, 128), None),
        GRID,
        (2, 2),
        "weight_scale",
        None,
    ),
    "modelopt": (modelopt("FP8"), TENSORWISE, ONE, (), "weight_scale", "input_scale"),
    "modelopt channel": (
        modelopt("FP8_PER_CHANNEL_PER_TOKEN"),
        ROWWISE,
        ROWS,
        (192,),
        "weight_scale",
        None,
    ),
    "modelopt block": (
        modelopt("fp8_pb_wo"),
        ((128, 128), None),
        GRID,
        (2, 1, 2, 1),
        "weight_scale",
        None,
    ),
}


def layer(scale, name="weight_scale", shape=(192, 130), **more):
    tensors = {"weight": torch.ones(shape).to(FP8), name: scale, **more}
    return {f"mlp.up.{key}": value for key, value in tensors.items() if value is not None}


@pytest.mark.parametrize("case", CASES)
def test_every_convention_gives_the_right_values(case, tmp_path):
    config, recipe, (scale, expected), shape, scale_name, input_name = CASES[case]
    scale = scale.reshape(shape).bfloat16() if scale.is_floating_point() else scale
    tensors = layer(scale, scale_name, bias=torch.zeros(192))
    if input_name:
        tensors[f"mlp.up.{input_name}"] = torch.tensor([0.25])
    tensors["lm_head.weight"] = torch.ones(4, 4)  # which configs often do not list
    checkpoint = open_checkpoint(write_folder(tmp_path, tensors, config, shards=2))

    weight, found, input_scale = checkpoint.read_layer("mlp.up")
    values = weight.dequantize()
    assert (values[100, 100], values[191, 129], values.sum()) == expected
    assert found == Recipe(*recipe)
    assert (input_scale.tolist() if input_name else input_scale) == (0.25 if input_name else None)
    assert sorted(checkpoint.plain) == ["lm_head.weight", "mlp.up.bias"]


def test_modelopts_older_config_file_is_read(tmp_path):
    write_folder(tmp_path, layer(ONE[0], input_scale=torch.tensor(2.0)))
    settings = {"quantization": {"quant_algo": "FP8", "exclude_modules": ["lm_*"]}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(settings))
    checkpoint = open_checkpoint(tmp_path)
    assert checkpoint.read_layer("mlp.up").input_scale == 2
    assert checkpoint.scheme.layer("lm_head") is None


@pytest.mark.parametrize(
    "config",
    [
        {**BLOCKS, "ignored_layers": ["layers.1.mlp.gate"]},
        {**BLOCKS, "modules_to_not_convert": [r"layers\.1\..*gate"]},
        {"quant_method": "fbgemm_fp8", "modules_to_not_convert": ["1.mlp.gate"]},
        compressed_tensors(ignore=[r"re:layers\.1\..*gate$"]),
        compressed_tensors(ignore=["layers.1.mlp.gate"]),
        quark(PER_TENSOR, None, exclude=[r"re:.*\.1\.mlp.gate$"]),
        quark(PER_TENSOR, None, layer_quant_config={"*.1.*gate": {"weight": None}}),
        modelopt("FP8", ignore=["*.1.*gate"]),
    ],
)
def test_ignore_lists_take_no_more_than_they_name(config):
    scheme = read_scheme(config)
    assert scheme.layer("layers.1.mlp.gate") is None
    assert scheme.layer("layers.1.mlp.gate_proj") is not None
    assert scheme.layer("layers.11.mlp.gate") is not None


def test_a_name_comes_before_a_pattern_and_that_before_the_class():
    config = compressed_tensors()
    config["config_groups"]["FP8_BLOCK"] = ["re:mlp"]
    config["config_groups"]["one"] = {"targets": ["mlp.up"], "weights": TENSOR}
    blocks = [
        read_scheme(config).layer(name).recipe.weight_block for name in ("mlp.up", "mlp.down", "q")
    ]
    assert blocks == ["tensor", (128, 128), "row"]


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "awq"}, "awq"),
        ({"bits": 4}, "quant_method"),
        ({**BLOCKS, "expert_dtype": "int4"}, "int4"),
        ({**BLOCKS, "weight_block_size": [128]}, "weight_block_size"),
        ({**BLOCKS, "ignored_layers": "lm_head"}, "ignored_layers"),
        (compressed_tensors({**CHANNELS, "type": "int"}), "int8"),
        (compressed_tensors({**CHANNELS, "num_bits": 4}), "float4"),
        (compressed_tensors(CHANNELS, {**TOKENS, "type": "int"}), "input_activations is int8"),
        (compressed_tensors({**CHANNELS, "symmetric": False}), "symmetric"),
        (compressed_tensors(format="mxfp8-quantized"), "mxfp8"),
        (compressed_tensors(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24"),
        (compressed_tensors(transform_config={"config_groups": {"R1": {}}}), "transform_config"),
        (compressed_tensors(ignore=["re:("]), "not a valid pattern"),
        ({"quant_method": "compressed-tensors", "config_groups": {"W4A16": ["Linear"]}}, "W4A16"),
        ({"quant_method": "fbgemm_fp8", "activation_scale_ub": "high"}, "activation_scale_ub"),
        (quark({**PER_TENSOR, "dtype": "fp4"}, None), "fp4"),
        (quark({**PER_CHANNEL, "ch_axis": 1}, None), "ch_axis"),
        (compressed_tensors(transform_config=rotation("input")), "location is 'input'"),
        (compressed_tensors(transform_config={"transform_groups": {"R1": {}}}), "transform_groups"),
        (modelopt("NVFP4"), "NVFP4"),
        (modelopt("MIXED_PRECISION", quantized_layers={"up": {"quant_algo": "NVFP4"}}), "NVFP4"),
        (modelopt("MIXED_PRECISION"), "quantized_layers"),
        (modelopt("FP8_PB_WO", group_size="wide"), "group_size"),
        ({"quant_method": "torchao", "quant_type": {"default": {"_type": "Int4"}}}, "Int4"),
        ({"quant_method": "torchao", "quant_type": "int8_weight_only"}, "int8_weight_only"),
    ],
)
def test_an_unsupported_scheme_is_named(config, named, tmp_path):
    with pytest.raises(ValueError, match=named):
        open_checkpoint(write_folder(tmp_path, {"a.weight": torch.ones(2, 2)}, config))


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        (STATIC, layer(None), "missing its scale"),
        (STATIC, layer(ONE[0]), "missing its scale, mlp.up.input_scale"),
        (STATIC, layer(ONE[0], input_scale=torch.ones(2)), "one number"),
        (STATIC, layer(ONE[0], input_scale=torch.tensor(0.0)), "positive"),
        (STATIC, layer(ROWS[0], input_scale=torch.tensor(1.0)), "shape"),
        (BLOCKS, layer(ONE[0]), r"shape \(2, 2\)"),
        (BLOCKS, layer(GRID[0].flatten()), r"shape \(2, 2\)"),
        (BLOCKS, layer(GRID[0].int()), "int32"),
        (BLOCKS, layer(GRID[0] * math.inf), "finite"),
        (BLOCKS, layer(GRID[0] * math.nan), "finite"),
        (BLOCKS, layer(-GRID[0]), "positive"),
        (BLOCKS, layer(GRID[0] * 0), "positive"),
        (BLOCKS, layer(torch.full((2, 2), 255, dtype=torch.uint8)), "finite"),
        (BLOCKS, layer(GRID[0], input_scale=ONE[0]), "unused"),
        (BLOCKS, layer(GRID[0], weight_scale_inv=GRID[0] * 2), "unused"),
        (BLOCKS, layer(GRID[0], weight=torch.ones(192, 130)), "unused"),
        (BLOCKS, layer(GRID[0], weight=None), "unused"),
        (BLOCKS, layer(GRID[0], weight_zero_point=torch.ones(1)), "not zero"),
        (BLOCKS, layer(GRID[0], weight=torch.ones(192, 130).to(torch.float8_e5m2)), "e5m2"),
        ({**BLOCKS, "ignored_layers": ["mlp"]}, layer(GRID[0]), "leaves"),
        (compressed_tensors(), layer(torch.ones(1, 8), shape=(8, 8)), r"shape \(8, 1\)"),
        (None, layer(GRID[0]), "no quantization_config"),
    ],
)
def test_a_bad_scale_is_an_error_that_names_the_layer(config, tensors, message, tmp_path):
    with pytest.raises(ValueError, match=message) as error:
        open_checkpoint(write_folder(tmp_path, tensors, config)).read_layer("mlp.up")
    assert "mlp.up" in str(error.value)


def test_a_row_of_zeros_may_have_a_scale_of_zero(tmp_path):
    codes = torch.tensor([[0.0, -0.0], [1, 2]]).to(FP8)
    tensors = layer(torch.tensor([[0.0], [3]]), weight=codes)
    weight = (
        open_checkpoint(write_folder(tmp_path, tensors, compressed_tensors()))
        .read_layer("mlp.up")
        .weight
    )
    assert weight.dequantize().tolist() == [[0, 0], [3, 6]]
    assert weight.scale.min() > 0


def test_a_stack_of_experts_has_scales_for_each_expert(tmp_path):
    tensors = {
        "experts.down_proj": torch.ones(2, 3, 2).to(FP8),
        "experts.down_proj_scale_inv": torch.tensor([2.0, 3]),
        "experts.down_proj_activation_scale": torch.tensor([4.0, 5]),
    }
    stack = open_checkpoint(write_folder(tmp_path, tensors, STATIC)).read_layer("experts.down_proj")
    assert stack.weight.dequantize().sum((1, 2)).tolist() == [12, 18]
    assert stack.input_scale.tolist() == [4, 5]


def test_kv_cache_scales_are_reported_and_checked(tmp_path):
    names = ["a.k_scale", "b.kv_scale", "c.v_proj.v_scale", "d.k_proj.output_scale"]
    tensors = {name: torch.tensor(0.5) for name in names}
    assert sorted(open_checkpoint(write_folder(tmp_path, tensors, STATIC)).kv_scales) == names
    with pytest.raises(ValueError, match=r"a\.k_scale must hold positive"):
        open_checkpoint(write_folder(tmp_path, {"a.k_scale": torch.tensor(math.nan)}, STATIC))


def spoiled(value):
    """Copies of a JSON value with one of its parts, or all of it, of another type."""
    yield from (None, True, -1, 0.5, "x", [], [[]], {}, {"x": 1})
    if isinstance(value, dict):
        for key, part in value.items():
            yield from ({**value, key: other} for other in spoiled(part))


def test_a_value_of_any_wrong_type_gives_a_clear_error_or_a_scheme():
    refusals = set()
    for config, *_ in CASES.values():
        for each in spoiled(config):
            try:
                read_scheme(each).layer("mlp.up")
            except ValueError as error:
                refusals.add(str(error))
    assert len(refusals) > 100
    assert all("quantization_config" in message for message in refusals)

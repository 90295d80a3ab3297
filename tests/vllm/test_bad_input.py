import math

import pytest
import torch
from layers import (
    HIDDEN,
    TOKENS,
    dense_checkpoint,
    dense_model,
    in_vllm,
    moe_checkpoint,
    moe_model,
    quant_config,
)
from stored import E4M3, FP8, FP8_BLOCK, assert_matches, compressed

ROWWISE, STATIC, BLOCKS = "compressed-tensors", "fp8 static", "fp8 block"
ONE, BYTES = torch.tensor(1.0), torch.full((256, 6), 255, dtype=torch.uint8)


def without(*names):
    return dict.fromkeys(names)


def load_changed(convention, changes, **settings):
    is_moe = any("experts" in name for name in changes)
    checkpoint = (moe_checkpoint if is_moe else dense_checkpoint)(convention)
    tensors = checkpoint.tensors | {f"m.{name}": value for name, value in changes.items()}
    with in_vllm():
        config = checkpoint.convention.config
        model = (moe_model if is_moe else dense_model)(quant_config(config and config | settings))
        return model.load({name: value for name, value in tensors.items() if value is not None})


@pytest.mark.parametrize(
    ("convention", "changes", "message"),
    [
        (ROWWISE, without("k_proj.weight_scale"), r"m.qkv_proj \(shard k\) has .* no weight scale"),
        (ROWWISE, without("k_proj.weight"), r"m.qkv_proj \(shard k\) has a scale but no weight"),
        (ROWWISE, without("up_proj.weight", "up_proj.weight_scale"), "gate_up_proj is incomplete"),
        (ROWWISE, without("down_proj.weight", "down_proj.weight_scale"), "m.down_proj got no"),
        (STATIC, without("down_proj.input_scale"), "m.down_proj has an FP8 weight but no input"),
        (ROWWISE, {"down_proj.input_scale": ONE}, "input scale of m.down_proj would go unused"),
        (STATIC, {"down_proj.weight_scale_inv": ONE}, "m.down_proj must have weight_scale or"),
        (STATIC, {"k_proj.activation_scale": ONE}, r"\(shard k\) must have activation_scale or"),
        (STATIC, {"experts.1.up_proj.weight_scale_inv": ONE}, r"1, up\) must have .* has both"),
        (ROWWISE, {"down_proj.weight_zero_point": ONE}, "m.down_proj has a zero point"),
        (STATIC, {"down_proj.weight_scale": ONE * math.nan}, "m.down_proj must hold .* has nan"),
        (STATIC, {"v_proj.weight_scale": ONE * math.inf}, "m.qkv_proj must hold .* has inf"),
        (STATIC, {"v_proj.weight_scale": ONE * 0}, "m.qkv_proj must hold .* has 0"),
        (STATIC, {"v_proj.input_scale": -ONE}, r"input scale of m.qkv_proj \(shard v\) must hold"),
        (STATIC, {"v_proj.input_scale": torch.ones(2)}, r"\(shard v\) must be one number"),
        (BLOCKS, {"q_proj.weight_scale_inv": torch.ones(3, 2)}, r"q\) must have shape \(2, 2\)"),
        (BLOCKS, {"down_proj.weight": torch.ones(256, 256).to(E4M3)}, r"shape \(N, 192\)"),
        (BLOCKS, {"down_proj.weight": torch.ones(256, 192).char()}, "m.down_proj must be .* int8"),
        (BLOCKS, {"down_proj.weight": torch.ones(256, 192)}, "m.down_proj would go unused"),
        (BLOCKS, {"up_proj.weight": torch.ones(192, 256)}, "fuses m.gate_up_proj .* one type"),
        ("mxfp8", {"down_proj.weight_scale": BYTES}, "m.down_proj must hold .* has nan"),
        ("mxfp8", {"down_proj.weight_scale": BYTES / 85}, "m.down_proj must hold powers of two"),
        ("mxfp8", {"down_proj.weight": BYTES.repeat(1, 32)}, "m.down_proj must be .* got uint8"),
        ("mxfp4", {"down_proj.weight_scale": BYTES[:, :3]}, r"must have shape \(256, 6\)"),
        ("mxfp4", {"down_proj.weight_packed": BYTES}, r"shape \(N, 192\)"),
        ("mxfp4", without("experts.1.up_proj.weight_scale"), r"1, up\) has .* no weight scale"),
        ("16 bits", {"down_proj.weight": torch.ones(256, 192).to(E4M3)}, "m.down_proj must be"),
        ("16 bits", {"down_proj.weight_scale": torch.ones(256, 1)}, "m.down_proj has a scale, but"),
        (
            STATIC,
            without("experts.2.up_proj.weight_scale"),
            r"m.experts \(expert 2, up\) has an FP8 weight but no weight scale",
        ),
        (
            ROWWISE,
            without("experts.3.down_proj.weight", "experts.3.down_proj.weight_scale"),
            "m.experts is incomplete",
        ),
        (STATIC, {"experts.0.down_proj.weight_scale": ONE * math.nan}, "m.experts must hold"),
        (STATIC, {"experts.1.up_proj.weight": torch.ones(128, 256)}, r"1, up\) must be e4m3fn"),
    ],
)
def test_a_bad_tensor_is_an_error_that_names_its_layer(one_rank, convention, changes, message):
    with pytest.raises(ValueError, match=message):
        one_rank(load_changed, convention, changes)


@pytest.mark.parametrize(
    ("ignore", "message"),
    [
        (["m.down_proj"], "m.down_proj is stored in FP8, but the model's config leaves it out"),
        (["m.k_proj"], "must be quantised alike.* m.k_proj: 16 bits"),
    ],
)
def test_an_ignore_list_must_agree_with_the_tensors(one_rank, ignore, message):
    with pytest.raises(ValueError, match=message):
        one_rank(load_changed, ROWWISE, {}, ignore=ignore)


def wide_layer_matches(**settings):
    weight, x = torch.randn(130, HIDDEN), torch.randn(TOKENS, HIDDEN)
    changes = {"replicated.weight": weight, "replicated.weight_scale": None}
    layer = load_changed(ROWWISE, changes, **settings).replicated
    assert torch.equal(layer.weight, weight)
    if not settings:  # vLLM's own product needs its compiled kernels
        assert_matches(layer(x), x.double() @ weight.double().T + layer.bias)


@pytest.mark.parametrize("settings", [{}, {"ignore": ["m.replicated"]}], ids=["unlisted", "listed"])
def test_a_float_weight_without_scales_stays_as_it_is(one_rank, settings):
    one_rank(wide_layer_matches, **settings)


def build_experts(settings, backend="auto", **options):
    with in_vllm() as config:
        config.kernel_config.moe_backend = backend
        moe_model(quant_config(settings), **options)


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"quant_method": "awq"}, {}, "awq"),
        (compressed({"type": "int", "num_bits": 4}), {}, "int4"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, {}, "NVFP4"),
        ({"quant_method": "fp8kit", "recipe": "rows"}, {}, "recipe must be .* got 'rows'"),
        ({"quant_method": "fp8kit", "ignore": []}, {}, r"takes recipe and skip; got \['ignore'\]"),
        ({"quant_method": "fp8kit", "skip": ["down_proj"]}, {}, "m.experts must have all"),
        (FP8, {"backend": "triton"}, "moe_backend=triton"),
        (FP8_BLOCK, {"inner": 200}, "intermediate size of 200"),
    ],
)
def test_what_is_not_supported_is_named(one_rank, settings, options, message):
    with pytest.raises(ValueError, match=message):
        one_rank(build_experts, settings, **options)

import math
from unittest import mock

import pytest
import torch
from layers import Model, in_vllm, quant_config
from stored import FP8
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.models.utils import AutoWeightsLoader

CPU_BACKEND = "vllm.v1.attention.backends.cpu_attn.CPUAttentionBackend"


def check_loaded(scales, cache_dtype="fp8", expected=None):
    with (
        in_vllm() as config,
        mock.patch("fp8kit.integrations.vllm.kv_cache._logger") as logger,
        # Its kernels need a whole model's config and certain CPUs, and none runs here.
        mock.patch(f"{CPU_BACKEND}Impl"),
        mock.patch("vllm.platforms.cpu.CpuPlatform.get_attn_backend_cls", return_value=CPU_BACKEND),
    ):
        config.cache_config.cache_dtype = cache_dtype
        ours = quant_config(FP8)
        attention = Attention(
            2, 64, 1.0, cache_config=config.cache_config, quant_config=ours, prefix="m.attn"
        )
        model = Model(ours, self_attn=torch.nn.ModuleDict({"attn": attention}))
        tensors = [(f"m.self_attn.{name}", torch.tensor(value)) for name, value in scales.items()]
        AutoWeightsLoader(model).load_weights(tensors)
        model.load({})
    assert (attention._k_scale_float, attention._v_scale_float) == expected
    assert logger.warning_once.called == (cache_dtype == "auto")


@pytest.mark.parametrize(
    ("scales", "expected"),
    [
        ({"k_scale": 0.5, "v_scale": [0.25]}, (0.5, 0.25)),
        ({"k_proj.k_scale": 0.5, "v_proj.v_scale": 0.25}, (0.5, 0.25)),
        ({"k_proj.output_scale": 0.5, "v_proj.output_scale": 0.25}, (0.5, 0.25)),
        ({"kv_scale": 0.5}, (0.5, 0.5)),
    ],
)
def test_scales_reach_the_attention_under_every_name(one_rank, scales, expected):
    one_rank(check_loaded, scales, expected=expected)


def test_scales_that_a_16_bit_cache_does_not_use_are_reported(one_rank):
    one_rank(check_loaded, {"k_scale": 0.5, "v_scale": 0.25}, "auto", (1.0, 1.0))


@pytest.mark.parametrize(
    ("scales", "cache_dtype", "message"),
    [
        ({"k_scale": math.nan}, "fp8", "scale of m.attn must hold positive"),
        ({"k_scale": [0.5, 0.5]}, "fp8", "scale of m.attn must be one number"),
        ({"v_scale": 0.5}, "fp8", "m.attn has a v_scale but no k_scale"),
        ({"k_scale": 0.5}, "fp8_e5m2", "m.self_attn.attn.k_scale"),
    ],
)
def test_scales_that_cannot_be_used_are_errors(one_rank, scales, cache_dtype, message):
    with pytest.raises(ValueError, match=message):
        one_rank(check_loaded, scales, cache_dtype)

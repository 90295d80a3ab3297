"""`fp8kit.compat.torchao` beside torchao itself, which emulates its products on the CPU."""

import copy
import inspect
from dataclasses import replace

import pytest
import torch
from torchao.float8 import config, float8_ops, float8_scaling_utils, float8_utils
from torchao.float8 import float8_training_tensor as float8_tensor
from torchao.float8.float8_linear import Float8Linear
from torchao.float8.float8_linear_utils import convert_to_float8_training

from fp8kit.compat import torchao as ours

RECIPES = [each.value for each in config.Float8LinearRecipeName]


def step(layer, x, grad):
    x = x.clone().requires_grad_()
    (y := layer(x)).backward(grad)
    return y.detach(), x.grad, layer.weight.grad, layer.bias.grad


def decibels(actual, expected):
    return float(float8_utils.compute_error(expected.double(), actual.double()))


# FP8 itself leaves under 30 dB, so another scale or format cannot pass. In bfloat16 torchao rounds
# twice, and without powers of two a tie may go the other way.
@pytest.mark.parametrize(("dtype", "least"), [(torch.float32, 100), (torch.bfloat16, 42)])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_layer_gives_torchaos_results_and_gradients(recipe, dtype, least):
    plain = torch.nn.Linear(64, 48, dtype=dtype)
    x, grad = (torch.randn(2, 16, n) * 2 ** torch.randn(2, 16, 1) for n in (64, 48))
    settings = replace(config.Float8LinearConfig.from_recipe_name(recipe), emulate=True)
    theirs = Float8Linear.from_float(copy.deepcopy(plain), settings)
    settings = replace(ours.Float8LinearConfig.from_recipe_name(recipe), emulate=True)
    layer = ours.Float8Linear.from_float(plain, settings)

    found, expected = (step(each, x.to(dtype), grad.to(dtype)) for each in (layer, theirs))
    assert [each.dtype for each in found] == [each.dtype for each in expected]
    assert min(map(decibels, found, expected)) > least
    assert layer.linear_mm_config == theirs.linear_mm_config
    assert layer.extra_repr().split("cast_configs=")[1] + '"' in theirs.extra_repr()


@pytest.mark.parametrize("dtype", sorted(float8_utils.FP8_TYPES, key=str), ids=str)
@pytest.mark.parametrize("axis", [None, 0, -1])
@pytest.mark.parametrize("pow2", [False, True])
def test_a_cast_gives_torchaos_bytes_and_scales(dtype, axis, pow2):
    x = (torch.randn(3, 9, 40) * 8 ** torch.randn(3, 9, 1)).bfloat16()
    x[1, 2] = 0
    found, expected = (
        cast(
            x,
            dtype,
            None,
            scaling_granularity=kind("tensorwise" if axis is None else "axiswise"),
            axiswise_dim=axis,
            round_scales_to_power_of_2=pow2,
        )
        for cast, kind in (
            (ours.hp_tensor_to_float8_dynamic, ours.ScalingGranularity),
            (float8_scaling_utils.hp_tensor_to_float8_dynamic, config.ScalingGranularity),
        )
    )
    assert found._scale.equal(expected._scale)
    assert found._data.view(torch.uint8).equal(expected._data.view(torch.uint8))
    assert found.to_original_precision().equal(expected.to_original_precision().to(x.dtype))
    counts = float8_utils.fp8_tensor_statistics(expected, dtype)
    assert ours.fp8_tensor_statistics(found, dtype) == counts


def test_the_same_layers_are_converted():
    inner = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.ReLU(), torch.nn.Linear(16, 32))
    model = torch.nn.Sequential(inner, torch.nn.Linear(32, 16))
    kinds = [
        [type(each).__name__ for each in converted.modules()]
        for convert in (ours.convert_to_float8_training, convert_to_float8_training)
        for converted in [convert(copy.deepcopy(model), module_filter_fn=lambda _, n: n != "0.2")]
    ]
    assert kinds[0] == kinds[1]
    assert kinds[0].count("Float8Linear") == 2


@pytest.mark.parametrize(
    "theirs",
    [
        config.CastConfig,
        config.Float8LinearConfig,
        convert_to_float8_training,
        float8_ops.addmm_float8_unwrapped,
        float8_scaling_utils.hp_tensor_to_float8_dynamic,
        float8_tensor.Float8TrainingTensor,
        float8_tensor.ScaledMMConfig,
        float8_tensor.hp_tensor_and_scale_to_float8,
        float8_utils.tensor_to_scale,
    ],
    ids=lambda each: each.__name__,
)
def test_the_arguments_have_torchaos_names(theirs):
    names = [
        list(inspect.signature(f).parameters) for f in (getattr(ours, theirs.__name__), theirs)
    ]
    assert names[0] == names[1]

import copy
import dataclasses
import itertools

import pytest
import torch
from torch import nn

import fp8kit
from fp8kit.check.oracles import oracle
from fp8kit.compat import torchao
from fp8kit.compat.torchao import (
    CastConfig,
    Float8Linear,
    Float8LinearConfig,
    ScalingGranularity,
    ScalingType,
    convert_to_float8_training,
)
from tests.support import E4M3, E4M3FNUZ, E5M2, E5M2FNUZ, assert_same

BY_ROW = ScalingGranularity.AXISWISE
FNUZ_TWIN = {E4M3: E4M3FNUZ, E5M2: E5M2FNUZ}


def rounded(x, dtype, axis, pow2):
    """torchao's rule, with amax along `axis`, or over everything if that is None."""
    x, top = x.detach().float().cpu(), torch.finfo(dtype).max
    amax = x.abs().amax(() if axis is None else axis, keepdim=True)
    factor = (top / amax.double().clamp(min=1e-12)).float()
    if pow2:
        factor = factor.double().log2().floor().exp2().float()
    return (x * factor).clamp(-top, top).to(dtype).double() / factor.double()


def expected_products(recipe, x, w, dy, dtype, gradient_dtype):
    """The output and both gradients. Row scales follow the contracted axis."""

    def product(left, left_dtype, right, by_row=(True, True)):
        by_row = (False, False) if recipe == "tensorwise" else by_row
        left = rounded(left, left_dtype, 1 if by_row[0] else None, recipe != "tensorwise")
        return left @ rounded(right, dtype, 0 if by_row[1] else None, recipe != "tensorwise")

    y = product(x, dtype, w.T)
    if recipe == "rowwise_with_gw_hp":
        dw = (dy.T.double() @ x.detach().double()).cpu()
        return y, product(dy, gradient_dtype, w, (True, False)), dw
    return y, product(dy, gradient_dtype, w), product(dy.T, gradient_dtype, x)


def uneven(*shape, device):
    """Rows and columns so unlike in size that a scale along the wrong axis loses values."""
    rows, columns = (2.0 ** (-9 * torch.rand(size)) for size in shape[-2:])
    return (torch.randn(shape) * rows[:, None] * columns).to(device)


def assert_all_close(actual, expected):
    for each, wanted in zip(actual, expected, strict=True):
        tolerance = 6e-4 if each.is_cuda else 1e-6
        assert oracle.relative_error(each.detach().cpu(), wanted) < tolerance


def in_fnuz(config):
    changes = {}
    for name, cast in vars(config).items():
        if isinstance(cast, CastConfig):
            usual = E5M2 if name.startswith("cast_config_grad_output") else E4M3
            dtype = cast.target_dtype or usual
            changes[name] = dataclasses.replace(cast, target_dtype=FNUZ_TWIN.get(dtype, dtype))
    return dataclasses.replace(config, **changes)


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "rowwise_with_gw_hp"])
@pytest.mark.parametrize("fnuz", [False, True], ids=["own", "fnuz"])
@pytest.mark.parametrize("size", [1.0, 2.0**-53], ids=["ordinary", "under_the_floor"])
def test_layers_follow_torchaos_formulas(default_device, recipe, fnuz, size):
    config = Float8LinearConfig.from_recipe_name(recipe)
    dtypes = [fp8kit.fp8_dtype(default_device)] * 2
    if recipe == "tensorwise":
        dtypes[1] = fp8kit.fp8_dtype(default_device, "e5m2")
    if fnuz:
        config, dtypes = in_fnuz(config), [FNUZ_TWIN.get(each, each) for each in dtypes]
    layer = nn.Linear(50, 37, bias=False)
    layer.weight.data = uneven(37, 50, device=default_device)
    x = (uneven(45, 50, device=default_device) * size).requires_grad_()
    dy = uneven(45, 37, device=default_device)

    y = convert_to_float8_training(layer, config=config)(x.view(5, 9, 50)).view(45, 37)
    y.backward(dy)

    expected = expected_products(recipe, x, layer.weight, dy, *dtypes)
    assert_all_close((y, x.grad, layer.weight.grad), expected)


@pytest.mark.parametrize("dtype", [E4M3, E4M3FNUZ, E5M2])
def test_the_grouped_product_follows_them_for_ragged_and_empty_groups(default_device, dtype):
    ends = [19, 19, 20, 53]
    a = uneven(53, 40, device=default_device).requires_grad_()
    w = uneven(4, 27, 40, device=default_device).requires_grad_()
    dy = uneven(53, 27, device=default_device)
    offs = torch.tensor(ends, dtype=torch.int32, device=default_device)

    y = torchao._to_fp8_rowwise_then_scaled_grouped_mm(a, w.mT, offs, torch.float32, dtype)
    y.backward(dy)

    for group, (start, end) in enumerate(itertools.pairwise([0, *ends])):
        if start == end:
            assert not w.grad[group].any()
            continue
        rows = slice(start, end)
        expected = expected_products("rowwise", a[rows], w[group], dy[rows], dtype, dtype)
        assert_all_close((y[rows], a.grad[rows], w.grad[group]), expected)


def test_both_names_give_bf16_and_compile(default_device):
    a, b_t = (torch.randn(shape, device=default_device) for shape in [(9, 16), (2, 16, 8)])
    offs = torch.tensor([4, 9], dtype=torch.int32, device=default_device)
    own = fp8kit.fp8_dtype(default_device)
    expected = torchao._to_fp8_rowwise_then_scaled_grouped_mm(a, b_t, offs, float8_dtype=own)
    compiled = torch.compile(torchao._scaled_grouped_mm, fullgraph=True, backend="aot_eager")
    assert expected.dtype == torch.bfloat16
    assert_same(compiled(a, b_t, offs=offs), expected)


def test_the_input_is_rounded_to_autocasts_type_first(default_device):
    layer = convert_to_float8_training(nn.Linear(64, 8, device=default_device))
    x = torch.randn(32, 64, device=default_device)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    with torch.autocast(default_device, torch.bfloat16):
        assert layer(x).dtype == torch.bfloat16
        assert_same(layer(x), layer(x.bfloat16()))
        assert_same(compiled(x), layer(x))


def test_every_linear_that_the_filter_passes_is_converted():
    model = nn.ModuleDict({"embed": nn.Embedding(8, 8)})
    model.update({name: nn.Linear(8, 8) for name in ("router", "left", "lm_head")})
    model["lm_head"].weight = model["embed"].weight
    parameters, seen = dict(model.named_parameters(remove_duplicate=False)), []

    def passes(module, fqn):
        seen.append((module, fqn))
        return fqn != "left"

    assert convert_to_float8_training(model, module_filter_fn=passes) is model
    assert seen == [(model[name], name) for name in ("router", "left", "lm_head")]
    assert [name for name in model if type(model[name]) is Float8Linear] == ["router", "lm_head"]
    assert all(model.get_parameter(name) is each for name, each in parameters.items())
    torchao.precompute_float8_dynamic_scale_for_fsdp(model)


def test_a_layer_keeps_a_forward_of_its_own_with_a_warning():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.Sequential(nn.Linear(8, 8), Doubling(8, 8))
    with pytest.warns(UserWarning, match=r"Left in high precision: 1\."):
        convert_to_float8_training(model)
    assert [type(each) for each in model] == [Float8Linear, Doubling]


def test_the_all_gather_flag_marks_weights_with_torchaos_scale_rule():
    config = Float8LinearConfig(
        enable_fsdp_float8_all_gather=True, pad_inner_dim=True, emulate=True
    )
    layer = convert_to_float8_training(nn.Linear(8, 8), config=config)
    assert layer.weight.encoding.rules.amax_floor == 1e-12
    with pytest.raises(ValueError, match="same weight codes"):
        convert_to_float8_training(layer, config=Float8LinearConfig.from_recipe_name("rowwise"))
    assert layer.recipe.weight_block == "tensor"


def test_the_parallel_styles_take_torchaos_arguments():
    from fp8kit.compat.torchao.float8_tensor_parallel import PrepareFloat8ModuleInput

    style = PrepareFloat8ModuleInput(use_local_output=True, fwd_config_submodule_fqn="w1")
    assert style.use_local_output
    with pytest.raises(TypeError, match="float8_dtype must be"):
        PrepareFloat8ModuleInput(float8_dtype=E5M2)


def test_either_converter_takes_over_from_the_other():
    layer = convert_to_float8_training(fp8kit.prepare_training(nn.Linear(8, 8)))
    assert (type(layer), layer.rules.gradient_kind) == (Float8Linear, "e5m2")
    fp8kit.prepare_training(layer)
    assert (type(layer), layer.rules.gradient_kind) == (fp8kit.nn.TrainingLinear, "e4m3")
    assert type(fp8kit.quantize_model(convert_to_float8_training(layer))) is fp8kit.nn.Linear


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cast_config_weight": CastConfig(scaling_granularity=BY_ROW)}, "weight must be tensorw"),
        ({"cast_config_input": CastConfig(ScalingType.DISABLED)}, "input must be tensorwise"),
        ({"cast_config_input_for_grad_weight": CastConfig(ScalingType.DISABLED)}, "be disabled"),
        ({"cast_config_weight": CastConfig(target_dtype=E5M2)}, "one format for inputs"),
        ({"cast_config_weight": "rowwise"}, "must be a CastConfig"),
    ],
)
def test_a_config_that_cannot_be_honoured_raises(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Float8LinearConfig(**options)


def test_bad_input_raises():
    rowwise = Float8LinearConfig.from_recipe_name(torchao.Float8LinearRecipeName.ROWWISE)
    with pytest.raises(ValueError, match="needs tensorwise weights"):
        dataclasses.replace(rowwise, enable_fsdp_float8_all_gather=True)
    with pytest.raises(ValueError, match="recipe_name must be one of tensorwise, "):
        Float8LinearConfig.from_recipe_name("blockwise")
    with pytest.raises(TypeError, match="config must be a Float8LinearConfig"):
        convert_to_float8_training(nn.Linear(8, 8), config="rowwise")
    a, offs = torch.ones(4, 8), torch.tensor([2, 4], dtype=torch.int32)
    with pytest.raises(ValueError, match=r"B_t \(E, K, N\).*\(2, 6, 8\)"):
        torchao._scaled_grouped_mm(a, torch.ones(2, 6, 8), offs)
    with pytest.raises(TypeError, match=r"offs\.dtype must be"):
        torchao._scaled_grouped_mm(a, torch.ones(2, 8, 6), offs.long())


@pytest.mark.parametrize("name", ["tensorwise", "rowwise", "rowwise_with_gw_hp"])
def test_from_float_is_a_converted_layer_on_the_same_parameters(fast_device, name):
    config, plain = Float8LinearConfig.from_recipe_name(name), torch.nn.Linear(40, 24)
    layer = torchao.Float8Linear.from_float(plain.to(fast_device), config)
    assert type(plain) is torch.nn.Linear
    assert (layer.weight is plain.weight, layer.bias is plain.bias) == (True, True)
    converted = convert_to_float8_training(copy.deepcopy(plain), config=config)
    x = torch.randn(7, 40, device=fast_device)
    results = [each(x) for each in (layer, converted)]
    assert_same(results[0].detach(), results[1].detach())
    sum(each.square().sum() for each in results).backward()
    assert_same(plain.weight.grad, converted.weight.grad)
    assert layer.config == converted.config == config


def test_from_float_marks_only_its_own_weight_for_the_all_gather():
    plain, config = torch.nn.Linear(4, 4), Float8LinearConfig(enable_fsdp_float8_all_gather=True)
    layer = torchao.Float8Linear.from_float(plain, config)
    assert type(plain.weight) is torch.nn.Parameter
    assert hasattr(layer.weight, "fsdp_pre_all_gather")


def dynamic(x, axis=None):
    granularity = torchao.ScalingGranularity("tensorwise" if axis is None else "axiswise")
    return torchao.hp_tensor_to_float8_dynamic(
        x, torchao.e4m3_dtype, None, scaling_granularity=granularity, axiswise_dim=axis
    )


def test_training_tensors_multiply_by_their_values(fast_device):
    x, w = (torch.randn(shape, device=fast_device) for shape in ((2, 3, 41), (5, 41)))
    a, b = dynamic(x, -1).reshape(6, 41), dynamic(w, -1)
    values = [each._data.double() / each._scale for each in (a, b)]
    assert oracle.relative_error(values[0], x.double().view(6, 41)) < 0.04
    assert oracle.relative_error(a @ b.t(), values[0] @ values[1].T) < 1e-3


def test_codes_never_move_under_another_scale():
    a, b, rows = dynamic(torch.randn(4, 4)), dynamic(torch.randn(4, 4)), dynamic(torch.eye(4), -1)
    for call in (
        lambda: torch.cat([a, b]),
        lambda: a.copy_(b),
        lambda: a.copy_(torch.ones(4, 4)),
        lambda: a.index_put_((torch.arange(4),), b),
        lambda: rows.split(2),
        lambda: rows.reshape(2, 8),
    ):
        with pytest.raises(RuntimeError, match="scale"):
            call()
    with pytest.raises(ValueError, match="axiswise_dim must be the axis of the sum"):
        rows @ rows

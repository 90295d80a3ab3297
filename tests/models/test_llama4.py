"""Llama 4's experts, frozen and trained. transformers' own block, in float64, is the oracle."""

import copy
import io
import warnings

import accelerate
import peft
import pytest
import torch
from transformers.models.llama4 import modeling_llama4 as llama4

import fp8kit
from fp8kit import conversion_report, dequantize_model, prepare_training, quantize_model
from fp8kit.check.oracles import oracle
from fp8kit.nn.moe import layer
from tests.support import E4M3, assert_close, assert_same
from tests.support.llama4 import BLOCK, EXPERTS, build, build_block, routed_inputs
from tests.support.moe import logits, tokens_for

CONVERTERS = [quantize_model, prepare_training]


def results(block, x, grad):
    """Both outputs, and the gradients of the input, the router and any float experts."""
    x = x.clone().requires_grad_()
    out, router_logits = block(x)
    stacks = [each for each in block.experts.parameters() if each.requires_grad]
    gradients = torch.autograd.grad(out, [x, block.router.weight, *stacks], grad.to(out))
    return [out.detach(), router_logits.detach(), *gradients]


def tokens(device="cpu"):
    return torch.randn(2, 35, 32).to(device), torch.randn(70, 32).to(device)


def pickled(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("convert", CONVERTERS)
@pytest.mark.parametrize(
    ("top_k", "recipe", "hidden_act"),
    [
        (1, "rowwise", "silu"),
        (2, "blockwise", "silu"),
        (1, "tensorwise", "silu"),
        (2, "rowwise", "mish"),
    ],
)
def test_the_block_and_its_gradients_are_near_the_float_one(
    default_device, convert, top_k, recipe, hidden_act
):
    block, (x, grad) = (
        build_block(default_device, top_k, hidden_act=hidden_act),
        tokens(default_device),
    )
    expected, router_logits = results(copy.deepcopy(block).double(), x.double(), grad), block(x)[1]
    actual = results(convert(block, recipe=recipe), x, grad)
    assert len(actual) == (4 if convert is quantize_model else 6)
    assert_same(actual.pop(1), router_logits.detach())
    for each, wanted in zip(actual, (expected[0], *expected[2:]), strict=False):
        assert 0.01 < oracle.relative_error(each, wanted) < 0.1


@pytest.mark.parametrize("top_k", [1, 3])
@pytest.mark.parametrize("part", ["", "experts"])
def test_only_the_weights_rounding_sets_it_apart(top_k, part):
    """Converted alone, experts are called in the block's own way."""
    block, (x, _) = build_block(top_k=top_k), tokens()
    block.router.weight.data[1:] = block.router.weight.data[1]  # ties
    quantize_model(block.get_submodule(part), recipe="weight_only")
    with torch.no_grad():
        actual = block(x)[0]
        dequantize_model(block.experts)
        assert_close(actual, block(x)[0].double(), 1e-5)
        assert type(dequantize_model(block)) is llama4.Llama4TextMoe
        assert type(block.experts) is llama4.Llama4TextExperts
        assert_close(actual, block(x)[0].double(), 1e-5)


@pytest.mark.parametrize("convert", CONVERTERS)
def test_only_routed_tokens_are_multiplied(convert, monkeypatch):
    rows, fused = [], layer.fused_passes
    monkeypatch.delattr(layer, "separate_steps")
    monkeypatch.setattr(
        layer, "fused_passes", lambda x, *rest: rows.append(len(x)) or fused(x, *rest)
    )
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model = convert(build(top_k=2))
    expected = logits(model)
    for each in (copy.deepcopy(model), pickled(model)):
        assert_same(logits(each), expected)
    assert rows == [24 * 2] * 3
    (router_logits,) = model.model(tokens_for(model), output_router_logits=True).router_logits
    assert router_logits.shape == (24, 4)


@pytest.mark.parametrize("convert", CONVERTERS)
def test_the_block_compiles_to_one_graph(convert):
    block, (x, grad) = convert(build_block(), skip="shared_expert"), tokens()
    expected = results(block, x, grad)
    block.compile(fullgraph=True, backend="eager")
    for actual, wanted in zip(results(block, x, grad), expected, strict=True):
        assert_same(actual, wanted)


def test_replays_follow_the_routing(device):
    block = quantize_model(build_block(device), recipe="weight_only")
    twin = dequantize_model(copy.deepcopy(block)).double()
    with torch.no_grad():
        for x in torch.randn(2, 3, 32).to(device):
            assert_close(block(x)[0], twin(x.double())[0], 0.015)


@pytest.mark.gpu
@pytest.mark.parametrize("convert", CONVERTERS)
def test_nothing_waits_for_the_device(convert):
    block, inputs = convert(build_block("cuda", 2)), tokens("cuda")
    expected = results(block, *inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = results(block, *inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for each, wanted in zip(actual, expected, strict=True):
        assert_same(each, wanted)


@pytest.mark.parametrize("convert", CONVERTERS)
def test_autocast_gives_the_float_blocks_types(convert):
    block, (x, grad) = build_block(), tokens()
    with torch.autocast("cpu"):
        expected = results(block, x, grad)
        actual = results(convert(block), x, grad)
    for each, wanted in zip(actual, expected, strict=False):
        assert each.dtype == wanted.dtype
        assert oracle.relative_error(each, wanted.double()) < 0.1


@pytest.mark.parametrize("changed", ["", "router", "experts"])
def test_a_forward_of_its_own_is_kept(changed):
    block, (x, _) = build_block(), tokens()
    module = block.get_submodule(changed)

    class Changed(type(module)):
        def forward(self, x):
            result = super().forward(2 * x)
            return (result[1].sigmoid(), result[1]) if changed == "router" else result

    module.__class__ = Changed
    expected = block(x)[0].detach().double()
    quantize_model(block, recipe="weight_only")
    assert hasattr(block.experts, "down_proj_data") == (changed != "experts")
    assert_close(block(x)[0].detach(), expected, 0.1)


@pytest.mark.parametrize("is_prepared", [False, True])
def test_calibration_sees_each_experts_own_weighed_tokens(is_prepared):
    block, x = build_block(top_k=2), torch.randn(300, 32)
    x[:, 0], block.router.weight.data[3, 0] = 1, -50  # the last expert gets no token
    *seen, _ = routed_inputs(block, x, 2)
    with pytest.warns(UserWarning, match="1 of 4 experts got fewer"):
        quantize_model(
            prepare_training(block) if is_prepared else block, dtype=E4M3, calibration=[x]
        )
    for name, inputs in zip(("gate_up_proj", "down_proj"), zip(*seen, strict=True), strict=True):
        amax = [each.abs().max() for each in inputs]
        assert_close(
            block.experts.input_scale_of(name), torch.stack([*amax, max(amax)]) / 448, 1e-5
        )


def test_a_prepared_model_is_frozen_and_then_ordinary_again():
    model = build()
    kinds = [type(each) for each in model.modules()]
    expected = logits(prepare_training(prepare_training(model, recipe="blockwise")))
    assert any(
        "trains in FP8" in each.reason
        for each in conversion_report(model).left
        if each.module == EXPERTS
    )
    assert_same(logits(quantize_model(model)), expected)
    names = [each.weight for each in conversion_report(model).converted if each.module == EXPERTS]
    assert names == ["gate_up_proj", "down_proj"]
    assert [type(each) for each in dequantize_model(model).modules()] == kinds


@pytest.mark.filterwarnings("ignore:.*calibration tokens")
@pytest.mark.parametrize("skip", [None, "experts"])
def test_a_state_dict_loads_whole_into_a_calibrated_model(skip):
    source, target = build(), build()
    options = {"calibration": [tokens_for(source)]}
    quantize_model(source, skip=skip, **options)
    quantize_model(target, **options).load_state_dict(source.state_dict())
    assert_same(logits(target), logits(quantize_model(source)))


def test_an_offloaded_model_gives_the_same_logits():
    model = quantize_model(build())
    expected = logits(model)
    accelerate.cpu_offload(model.model.layers[0], torch.device("cpu"))
    assert model.get_submodule(EXPERTS).down_proj_data.is_meta
    assert_same(logits(model), expected)


@pytest.mark.parametrize(
    "inner", [24, 32]
)  # a square weight would take an adapter either way round
def test_an_adapter_of_the_float_experts_fits_the_frozen_ones(inner):
    frozen = quantize_model(build(intermediate_size=inner), recipe="weight_only")
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(
        r=2, target_modules=[], target_parameters=targets, init_lora_weights=False
    )
    before = logits(frozen)
    twin = peft.get_peft_model(dequantize_model(copy.deepcopy(frozen)), config)
    model = peft.get_peft_model(frozen, config)
    peft.set_peft_model_state_dict(model, peft.get_peft_model_state_dict(twin))
    expected = logits(twin).double()
    assert oracle.relative_error(before, expected) > 0.01
    assert_close(logits(model), expected, 1e-5)
    merged = fp8kit.merge_adapters(model)
    assert type(merged.get_submodule(BLOCK)) is llama4.Llama4TextMoe
    assert_close(logits(merged), expected, 1e-5)

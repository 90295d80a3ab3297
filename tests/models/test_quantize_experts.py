"""quantize_model on mixtures of experts, its report, and the way back."""

import copy
import json

import accelerate
import pytest
import torch
import transformers
from torch import nn

import fp8kit
from fp8kit import conversion_report, dequantize_model, prepare_training, quantize_model
from fp8kit.check.oracles import oracle
from tests.support import E4M3, RECIPES, assert_same
from tests.support.moe import OtherExperts, build, experts_of, logits


def reasons(model):
    return {entry.module: entry.reason for entry in conversion_report(model).left}


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_experts_are_frozen_and_the_model_generates(default_device, name, recipe):
    model = build(name, default_device)
    expected = logits(model)
    quantize_model(model, recipe=recipe, dtype=E4M3)
    assert experts_of(model).down_proj_data.dtype == E4M3
    assert 0 < oracle.relative_error(logits(model), expected.double()) < 0.1
    prompt = torch.ones(1, 2, dtype=torch.int64, device=default_device)
    assert model.generate(prompt, max_new_tokens=2, min_new_tokens=2).shape == (1, 4)


@pytest.mark.parametrize(("recipe", "block"), [("tensorwise", (24, 32)), ("rowwise", (1, 32))])
def test_gate_and_up_are_scaled_apart(recipe, block):
    experts = experts_of(build("mixtral"))
    experts.gate_up_proj.data[:, 24:] *= 2.0**-16
    expected = [oracle.quantized_values(each, E4M3, *block) for each in experts.gate_up_proj.data]
    actual = oracle.values(quantize_model(experts, recipe=recipe).qweight_of("gate_up_proj"))
    assert_same(actual, torch.stack(expected))


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise", "blockwise"])
@pytest.mark.parametrize("on_meta", [False, True])
def test_a_state_dict_with_float_experts_loads_whole(name, recipe, on_meta):
    source = quantize_model(build(name), recipe=recipe, skip="experts")
    state = copy.deepcopy(source.state_dict())
    target = quantize_model(build(name, "meta" if on_meta else "cpu"), recipe=recipe)
    target.load_state_dict(state, assign=on_meta)
    assert state.keys() == source.state_dict().keys()
    expected = quantize_model(source, recipe=recipe).state_dict()
    assert target.state_dict().keys() == expected.keys()
    for key, value in target.state_dict().items():
        assert_same(value.float(), expected[key].float())


@pytest.mark.parametrize("gather", [False, True])
def test_prepared_experts_are_frozen_with_the_same_results(gather):
    model = prepare_training(build("gpt_oss"), fp8_all_gather=gather)
    expected = logits(model)
    assert_same(logits(quantize_model(model)), expected)
    assert "model.layers.0.mlp.experts.down_proj_data" in model.state_dict()
    assert type(experts_of(model).down_proj_data) is nn.Parameter


def test_skipped_prepared_experts_go_on_training():
    model = prepare_training(build("mixtral"))
    expected = logits(model)
    quantize_model(model, skip="experts")
    assert_same(logits(model), expected)
    assert experts_of(model).down_proj.requires_grad
    assert reasons(model)["model.layers.0.mlp.experts"] == "named by skip, and trains in FP8"


def test_a_refusal_of_experts_converts_nothing():
    model = build("mixtral")
    accelerate.cpu_offload(experts_of(model), torch.device("cpu"))
    with pytest.raises(ValueError, match=r"experts\.gate_up_proj is offloaded"):
        quantize_model(model)
    assert conversion_report(model).converted == ()


def test_the_report_gives_each_weight_with_its_reason():
    model = quantize_model(build("mixtral").bfloat16(), skip="o_proj")
    report = conversion_report(copy.deepcopy(model))
    assert reasons(model) == {
        "model.embed_tokens": "not a linear layer",
        "model.layers.0.self_attn.o_proj": "named by skip",
        "model.layers.0.mlp.gate": "a router",
        "lm_head": "the output head",
    }
    data = json.loads(json.dumps(report.to_dict()))
    assert len(data["converted"]) == 5
    assert data["converted"][-1] == {
        "module": "model.layers.0.mlp.experts",
        "weight": "down_proj",
        "dtype": "e4m3fn",
        "bytes": 3 * 32 * (24 + 4),
        "weight_block": "row",
        "input_scale": "dynamic",
        "reason": None,
        "notes": [],
    }
    assert data["left"][0]["bytes"] == 96 * 32 * 2


def test_the_report_names_every_other_reason():
    model = nn.ModuleDict({name: nn.Linear(4, 4) for name in ("tied", "normed", "plain")})
    model["embed"], model["lazy"] = nn.Embedding(4, 4), nn.LazyLinear(4)
    model["experts"] = OtherExperts()
    model["tied"].weight = model["embed"].weight
    nn.utils.parametrizations.weight_norm(model["normed"])
    assert reasons(model)["plain"] == "not converted"
    assert reasons(quantize_model(model)) == {
        "tied": "its weight is tied",
        "normed": "it has a forward, state or computed weight of its own",
        "lazy": "it has a forward, state or computed weight of its own",
        "embed": "not a linear layer",
        "experts": "these experts do not run through transformers' experts interface",
    }


def test_the_printed_report_gives_like_layers_one_line():
    model = nn.Sequential(*(nn.Linear(500, 400) for _ in range(3)))
    assert str(conversion_report(quantize_model(model, skip="1"))).splitlines() == [
        "Converted: 2 weights, 0.4 MB",
        "  *.weight (x2)  e4m3fn, row scales, dynamic input scale",
        "Left: 1 weight, 0.8 MB",
        "  1.weight  float32, named by skip",
    ]


def test_the_report_works_on_a_loaded_model(tmp_path):
    model = quantize_model(build("mixtral"), skip="o_proj")
    fp8kit.save_pretrained(model, tmp_path)
    loaded = fp8kit.from_pretrained(tmp_path)
    assert conversion_report(loaded).converted == conversion_report(model).converted
    assert reasons(loaded) == reasons(model) | {
        "model.layers.0.self_attn.o_proj": "the checkpoint does not quantise it"
    }


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss", "gpt2"])
def test_dequantising_gives_an_ordinary_model_with_the_codes_values(name, tmp_path):
    model = build(name)
    kinds, keys = [type(each) for each in model.modules()], set(model.state_dict())
    expected = logits(quantize_model(model, recipe="weight_only"))
    assert dequantize_model(model) is model
    assert ([type(each) for each in model.modules()], set(model.state_dict())) == (kinds, keys)
    assert all(each.requires_grad for each in model.parameters())
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(logits(loaded), expected)


def test_dequantising_takes_skip_patterns():
    model = dequantize_model(quantize_model(build("mixtral")), skip="self_attn")
    assert reasons(model)["model.layers.0.mlp.experts"] == "dequantised"
    assert len(conversion_report(model).converted) == 4


@pytest.mark.parametrize("convert", [quantize_model, prepare_training])
def test_routers_and_gates_are_left_but_not_an_mlps_gate(convert):
    def layers(*names):
        return nn.ModuleDict({name: nn.Linear(4, 4) for name in names})

    moe = layers("experts", "gate", "router", "shared_expert_gate")
    model = convert(nn.ModuleDict({"moe": moe, "mlp": layers("gate")}))
    left = [name for name, each in model.named_modules() if type(each) is nn.Linear]
    assert left == ["moe.gate", "moe.router", "moe.shared_expert_gate"]

import copy

import accelerate
import pytest
import torch
import transformers
from torch import nn

import fp8kit
from fp8kit import quantize_model
from fp8kit.check.oracles import oracle
from tests.support import RECIPES, assert_same

SIZES = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 2}
MODELS = {
    "llama": lambda: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**SIZES, intermediate_size=144, num_attention_heads=4)
    ),
    "gpt2": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES, n_head=4)),
    "falcon": lambda: transformers.FalconForCausalLM(
        transformers.FalconConfig(**SIZES, num_attention_heads=4)
    ),
    "mamba": lambda: transformers.MambaForCausalLM(transformers.MambaConfig(**SIZES)),
    "t5": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(
            vocab_size=96, d_model=64, d_ff=128, d_kv=16, num_layers=2, decoder_start_token_id=0
        )
    ),
}


def converted_names(model):
    named = model.named_modules(remove_duplicate=False)
    return [name for name, module in named if isinstance(module, fp8kit.nn.Linear)]


def stack(count=2):
    return nn.Sequential(*(nn.Linear(16, 16) for _ in range(count)))


@torch.no_grad()
def logits(model, tokens):
    extra = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    return model(tokens, **extra).logits


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("recipe", RECIPES)
def test_transformers_models_keep_working(default_device, name, recipe):
    model = MODELS[name]().to(default_device).eval()
    tokens = torch.randint(96, (2, 12), device=default_device)
    expected = logits(model, tokens)
    assert quantize_model(model, recipe=recipe) is model
    assert len(converted_names(model)) >= 8
    assert type(model.lm_head) is nn.Linear
    assert 0 < oracle.relative_error(logits(model, tokens), expected.double()) < 0.15
    assert model.generate(tokens, max_new_tokens=2, min_new_tokens=2, do_sample=False).ndim == 2


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("whole_block", [False, True])
def test_pytorchs_attention_keeps_working(default_device, mode, whole_block):
    block = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).to(default_device).eval()
    x = torch.randn(2, 7, 64, device=default_device)

    def run():
        return (block(x) if whole_block else block.self_attn(x, x, x)[0]).detach()

    expected = run()
    assert converted_names(quantize_model(block)) == ["self_attn.out_proj", "linear1", "linear2"]
    with mode():
        assert 0 < oracle.relative_error(run(), expected.double()) < 0.05


def test_heads_ties_and_special_layers_are_left_alone():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.ModuleDict({"embed": nn.Embedding(16, 16), "special": Doubling(16, 16)})
    model.update({name: nn.Linear(16, 16) for name in ("plain", "tied", "normed", "lm_head")})
    model["tied"].weight = model["embed"].weight
    nn.utils.parametrizations.weight_norm(model["normed"])
    assert converted_names(quantize_model(model)) == ["plain"]
    assert converted_names(quantize_model(model, convert_head=True)) == ["plain", "lm_head"]
    assert model["tied"].weight is model["embed"].weight


@pytest.mark.parametrize(
    ("skip", "left"),
    [
        ("mlp.1", ["mlp.1"]),
        (["1"], ["attn.1", "mlp.1"]),
        (("attn",), ["attn.0", "attn.1"]),
        ({"a*.0", "mlp.11"}, ["attn.0", "mlp.11"]),
        (lambda name, module: name.endswith("0"), ["attn.0", "mlp.0", "mlp.10"]),
    ],
)
def test_skip_takes_names_patterns_and_functions(skip, left):
    model = quantize_model(nn.ModuleDict({"attn": stack(), "mlp": stack(12)}), skip=skip)
    assert [name for name, module in model.named_modules() if type(module) is nn.Linear] == left


def test_routers_and_layers_with_more_to_them_are_left_alone():
    moe = nn.ModuleDict({"gate": nn.Linear(16, 2), "experts": stack(1)})
    model = nn.ModuleDict({"moe": moe, "router": stack(), "classification_head": stack()})
    model.update({name: nn.Linear(16, 16) for name in ("gate", "wrapped", "masked")})
    model["wrapped"].forward = lambda x: x
    model["masked"].register_buffer("mask", torch.ones(16))
    assert converted_names(quantize_model(model)) == ["moe.experts.0", "gate"]


def test_converting_nothing_warns():
    with pytest.warns(UserWarning, match="no layer to convert"):
        quantize_model(nn.Sequential(nn.ReLU()))


@pytest.mark.parametrize("part", ["model", "model.layers"])
def test_transformers_does_not_save_a_model_of_which_a_part_was_converted(tmp_path, part):
    model = MODELS["llama"]()
    quantize_model(model.get_submodule(part))
    with pytest.raises(RuntimeError, match=r"fp8kit\.save_pretrained"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_skip_pattern_that_matches_nothing_warns():
    with pytest.warns(UserWarning, match="'lm_haed' matches no module"):
        quantize_model(stack(), skip=["lm_haed"])


def test_a_layer_used_twice_stays_one_layer_and_keeps_its_hooks():
    layer, calls = nn.Linear(16, 16), []
    layer.register_forward_hook(lambda module, *_: calls.append(module))
    model = quantize_model(nn.Sequential(layer, layer))
    model(torch.ones(1, 16))
    assert converted_names(model) == ["0", "1"]
    assert calls == [model[0], model[0]]


def test_converting_twice_changes_nothing():
    model, x = quantize_model(stack()), torch.randn(3, 16)
    expected = model(x).detach()
    assert_same(quantize_model(model, recipe="tensorwise")(x).detach(), expected)


def test_a_refusal_converts_nothing():
    model = stack(3)
    model[1].double()
    with pytest.raises(TypeError, match=r"1\.weight\.dtype must be .*got torch.float64"):
        quantize_model(model)
    assert converted_names(model) == []


def test_an_offloaded_model_is_refused_but_a_converted_one_can_be_offloaded():
    cpu, x = torch.device("cpu"), torch.randn(3, 16)
    with pytest.raises(ValueError, match=r"0\.weight is offloaded"):
        quantize_model(accelerate.cpu_offload(stack(), cpu))
    model = quantize_model(stack())
    expected = model(x).detach()
    assert_same(accelerate.cpu_offload(model, cpu, offload_buffers=True)(x).detach(), expected)


def test_accelerates_hooks_move_to_the_new_layer():
    class Zeroing(accelerate.hooks.ModelHook):
        def post_forward(self, module, output):
            return output * 0

    model = stack(1)
    accelerate.hooks.add_hook_to_module(model[0], Zeroing())
    assert converted_names(quantize_model(model)) == ["0"]
    assert not model(torch.ones(1, 16)).any()


def test_model_dtype_never_becomes_fp8():
    class Projector(transformers.PreTrainedModel):
        def __init__(self):
            super().__init__(transformers.PretrainedConfig())
            self.projection = nn.Linear(16, 16, bias=False)

    model = quantize_model(Projector().bfloat16())
    assert converted_names(model) == ["projection"]
    assert model.dtype == torch.bfloat16
    assert model.half().dtype == torch.float16


def test_save_pretrained_raises_and_a_state_dict_round_trips(tmp_path):
    model, other = (quantize_model(MODELS["gpt2"]().eval()) for _ in range(2))
    for each in (model, model.transformer, copy.deepcopy(model)):
        with pytest.raises(RuntimeError, match="state_dict"):
            each.save_pretrained(tmp_path)
    assert list(tmp_path.iterdir()) == []
    torch.save(model.state_dict(), tmp_path / "state.pt")
    other.load_state_dict(torch.load(tmp_path / "state.pt"))
    tokens = torch.randint(96, (2, 12))
    assert_same(logits(other, tokens), logits(model, tokens))

import copy
import io
import warnings

import accelerate
import pytest
import torch
import torch.distributed as dist
import transformers
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, use_experts_implementation

import fp8kit
from fp8kit import prepare_training
from fp8kit.check.oracles import oracle
from fp8kit.nn import TrainingLinear
from tests.support import assert_same, llama4
from tests.support.moe import OtherExperts

SIZES = {"vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
MOE = SIZES | {"intermediate_size": 24, "num_key_value_heads": 2, "head_dim": 16}
EVERY_EXPERT = {"num_experts_per_tok": 3}  # so that rounding cannot pick another
CONFIGS = {
    "mixtral": lambda: transformers.MixtralConfig(**MOE, **EVERY_EXPERT, num_local_experts=3),
    "qwen3_moe": lambda: transformers.Qwen3MoeConfig(
        **MOE, **EVERY_EXPERT, num_experts=3, moe_intermediate_size=24
    ),
    "gpt_oss": lambda: transformers.GptOssConfig(**MOE, **EVERY_EXPERT, num_local_experts=3),
    "gpt2": lambda: transformers.GPT2Config(**SIZES, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0),
    "falcon": lambda: transformers.FalconConfig(**SIZES),
}
LAYOUTS = {
    "default": {},
    "gpt_oss": {"is_transposed": True, "has_bias": True, "is_concatenated": False},
    "ungated": {"has_gate": False, "has_bias": True},
    "normed": {"is_transposed": True, "has_post_expert_norm": True},
}


def build(name, device="cpu"):
    return transformers.AutoModelForCausalLM.from_config(CONFIGS[name]()).to(device)


def stack(count=2):
    return nn.Sequential(*(nn.Linear(16, 16) for _ in range(count)))


def converted_names(model):
    return [
        name
        for name, module in model.named_modules()
        if hasattr(module, "recipe") or hasattr(module, "fp8_settings")
    ]


def results(model, tokens):
    """The logits and each parameter's gradient."""
    model.zero_grad()
    logits = model(tokens, use_cache=False).logits
    nn.functional.cross_entropy(logits.float().mT, tokens.flip(1)).backward()
    return [logits.detach(), *(each.grad for each in model.parameters())]


def assert_all_same(actual, expected):
    for each, wanted in zip(actual, expected, strict=True):
        assert_same(each, wanted)


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    ("name", "gather"), [*((name, False) for name in CONFIGS), ("gpt2", True), ("gpt_oss", True)]
)
def test_transformers_models_train_in_fp8_and_keep_all_they_hold(
    default_device, name, gather, tmp_path
):
    model, tokens = build(name, default_device), torch.randint(96, (2, 12), device=default_device)
    expected = results(model, tokens)

    def held():
        parameters = model.named_parameters(remove_duplicate=False)
        return [(key, id(each)) for key, each in (*parameters, *model.named_modules())]

    before, state = held(), copy.deepcopy(model.state_dict())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert prepare_training(model, fp8_all_gather=gather) is model
    assert held() == before
    assert_all_same(model.state_dict().values(), state.values())
    assert len(converted_names(model)) == (4 if name in ("gpt2", "falcon") else 5)
    assert type(model.lm_head) is nn.Linear

    actual = results(model, tokens)
    for each, wanted in zip(actual, expected, strict=True):
        assert 0 < oracle.relative_error(each, wanted.double()) < 0.25
    for duplicate in (copy.deepcopy(model), pickled(model)):
        assert_all_same(results(duplicate, tokens), actual)

    model.save_pretrained(tmp_path)
    assert "fp8" not in (tmp_path / "config.json").read_text()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_all_same(loaded.state_dict().values(), state.values())


@pytest.mark.parametrize("name", ["gpt2", "gpt_oss"])
def test_weights_stored_as_k_by_n_are_scaled_for_each_output(name):
    model = prepare_training(build(name))
    x = torch.randn(5, 32)
    if name == "gpt2":
        layer = model.transformer.h[0].attn.c_proj
        assert isinstance(layer, transformers.Conv1D)
        assert not isinstance(layer, nn.Linear)
        nn.init.normal_(layer.bias)
        assert_same(layer(x), fp8kit.linear(x, layer.weight.T.contiguous(), layer.bias))
    else:
        experts = model.model.layers[0].mlp.experts
        hidden = experts._apply_gate(fp8kit.linear(x, experts.gate_up_proj[1].T))
        actual = experts(x, torch.ones(5, 1, dtype=torch.int64), torch.ones(5, 1))
        torch.testing.assert_close(actual, fp8kit.linear(hidden, experts.down_proj[1].T))


def make_experts(flags, act_fn=nn.Sigmoid):
    """Five experts in any of the interface's layouts. Their own `forward` is the oracle.

    A sigmoid takes separate steps. It is not zero at zero, so a stray row shows.
    """
    has_gate, is_transposed = flags.get("has_gate", True), flags.get("is_transposed", False)
    up = "gate_up_proj" if has_gate else "up_proj"

    class Experts(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.act_fn = act_fn()
            for name, (n, k) in {up: (24 * (1 + has_gate), 32), "down_proj": (32, 24)}.items():
                shape = (5, k, n) if is_transposed else (5, n, k)
                setattr(self, name, nn.Parameter(torch.randn(shape) / k**0.5))
                if flags.get("has_bias"):
                    setattr(self, f"{name}_bias", nn.Parameter(torch.randn(5, n)))
            if flags.get("has_post_expert_norm"):
                self.shift = nn.Parameter(torch.randn(5, 32))

        def _apply_gate(self, x):
            gate, up = x.chunk(2, -1) if self.is_concatenated else (x[:, ::2], x[:, 1::2])
            return self.act_fn(gate) * up

        def _apply_post_expert_norm(self, x, ids):
            return nn.functional.rms_norm(x, (32,), eps=1e-6) + self.shift[ids]

        def apply_one(self, name, expert, x):
            weight = getattr(self, name)[expert]
            bias = getattr(self, f"{name}_bias")[expert] if self.has_bias else 0
            return x @ (weight if is_transposed else weight.T) + bias

        def forward(self, x, ids, weights):
            total = 0
            for expert in range(5):
                y = self.apply_one(up, expert, x)
                y = self._apply_gate(y) if has_gate else self.act_fn(y)
                y = self.apply_one("down_proj", expert, y)
                if flags.get("has_post_expert_norm"):
                    y = self._apply_post_expert_norm(y, expert)
                total = total + y * weights.where(ids == expert, 0).sum(1, keepdim=True)
            return total

    decorate = use_experts_implementation(**flags) if flags else use_experts_implementation
    return decorate(Experts)(transformers.PretrainedConfig(experts_implementation="eager"))


def routed_tokens(device):
    """Expert 1 gets no token, and 5 and 6 are other ranks' experts."""
    ids = torch.tensor([0, 2, 3, 4, 5, 6])[torch.rand(70, 6).argsort()[:, :3]]
    weights = torch.rand(70, 3).masked_fill(ids >= 5, torch.nan)
    return [each.to(device) for each in (torch.randn(70, 32), ids, weights, torch.randn(70, 32))]


def experts_results(experts, x, ids, weights, grad):
    x, weights = x.clone().requires_grad_(), weights.clone().requires_grad_()
    y = experts(x, ids, weights)
    return [y.detach(), *torch.autograd.grad(y, [x, weights, *experts.parameters()], grad)]


@pytest.mark.parametrize(
    ("layout", "act_fn"),
    [
        *((layout, nn.Sigmoid) for layout in LAYOUTS),
        *((layout, nn.SiLU) for layout in LAYOUTS if layout != "normed"),  # a norm is never fused
    ],
)
@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise", "blockwise", "weight_only"])
def test_experts_of_every_layout_match_a_plain_loop(default_device, layout, recipe, act_fn):
    if LAYOUTS[layout].keys() - use_experts_implementation.__kwdefaults__.keys():
        pytest.skip("this transformers has no such layout")
    experts, inputs = (
        make_experts(LAYOUTS[layout], act_fn).to(default_device),
        routed_tokens(default_device),
    )
    expected = experts_results(experts, *inputs)
    actual = experts_results(prepare_training(experts, recipe=recipe), *inputs)
    errors = [
        oracle.relative_error(*pair)
        for pair in zip(actual, map(torch.Tensor.double, expected), strict=True)
    ]
    assert errors[0] > 1e-3
    assert all(error < 0.08 for error in errors)
    assert not actual[2][inputs[1] >= 5].any()
    assert not any(gradient[1].any() for gradient in actual[3:])


def test_experts_take_no_tokens_and_a_nan_stays_in_its_token(default_device):
    experts = prepare_training(make_experts({}).to(default_device))
    inputs = routed_tokens(default_device)
    empty = experts_results(experts, *(each[:0] for each in inputs))
    assert empty[0].shape == (0, 32)
    assert not any(each.any() for each in empty)
    inputs[0][7, 3] = torch.nan
    for rows in experts_results(experts, *inputs)[:2]:
        assert rows.isnan().any(1).nonzero().tolist() == [[7]]


@pytest.mark.parametrize("act_fn", [nn.Sigmoid, nn.SiLU])
def test_experts_neither_wait_for_the_device_nor_sum_by_scattering(act_fn):
    """The compiled graphs hold all but fp8kit's own operators, and fix every shape."""
    called = set()

    def record(graph, _):
        called.update(str(node.target) for node in graph.graph.nodes)
        return make_boxed_func(graph.forward)

    experts = prepare_training(make_experts(LAYOUTS["gpt_oss"], act_fn))
    inputs = routed_tokens("cpu")
    compiled = torch.compile(experts, fullgraph=True, backend=aot_autograd(fw_compiler=record))
    assert_all_same(experts_results(compiled, *inputs), experts_results(experts, *inputs))
    assert ("fp8kit.mix_experts.default" in called) == (act_fn is nn.SiLU)
    assert ("aten.sigmoid.default" in called) == (act_fn is nn.Sigmoid)
    for word in ("index_add", "index_put", "scatter_add", "scatter_reduce", "scalar_dense"):
        assert not [name for name in called if word in name]


@pytest.mark.gpu
@pytest.mark.parametrize("act_fn", [nn.Sigmoid, nn.SiLU])
def test_experts_give_the_same_bits_each_time_without_a_sync(act_fn):
    experts = prepare_training(make_experts(LAYOUTS["gpt_oss"], act_fn).cuda())
    inputs = [each.repeat(100, 1) for each in routed_tokens("cuda")]
    expected = experts_results(experts, *inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        repeats = [experts_results(experts, *inputs) for _ in range(5)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for actual in repeats:
        assert_all_same(actual, expected)


def test_skipped_experts_and_a_model_with_the_same_config_are_unchanged():
    config = CONFIGS["mixtral"]()
    config.num_hidden_layers = 2
    model, other = (transformers.MixtralForCausalLM(config) for _ in range(2))
    tokens = torch.randint(96, (2, 12))
    routed = torch.randn(4, 32), torch.randint(3, (4, 2)), torch.rand(4, 2)
    first, second = (layer.mlp.experts for layer in model.model.layers)
    expected = other(tokens).logits, first(*routed), second(*routed)
    prepare_training(model, skip="layers.1")
    model.set_experts_implementation(config._experts_implementation)
    assert_same(other(tokens).logits, expected[0])
    assert not first(*routed).equal(expected[1])
    assert_same(second(*routed), expected[2])
    assert model.generate(tokens, max_new_tokens=2, min_new_tokens=2).shape == (2, 14)


def test_unpickled_experts_register_themselves(monkeypatch):
    experts = prepare_training(build("mixtral").model.layers[0].mlp)
    x = torch.randn(1, 4, 32)
    expected = experts(x)
    monkeypatch.delitem(ALL_EXPERTS_FUNCTIONS._global_mapping, "fp8kit")
    assert_same(pickled(experts)(x), expected)


def test_experts_outside_the_interface_warn():
    model = nn.ModuleDict({"layer": nn.Linear(4, 4), "experts": OtherExperts()})
    with pytest.warns(UserWarning, match=r"high precision: experts\."):
        prepare_training(model)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        prepare_training(model, skip="experts")


@pytest.mark.parametrize("name", ["mixtral", "gpt2"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_autocast_and_checkpointing_give_the_same_float32_gradients(
    default_device, name, reentrant
):
    model = prepare_training(build(name, default_device))
    tokens, types = torch.randint(96, (2, 12), device=default_device), set()
    for layer in model.modules():
        if hasattr(layer, "recipe"):
            layer.register_forward_hook(lambda _, __, y: types.add(y.dtype))
    model.forward = torch.autocast(default_device, torch.bfloat16)(model.forward)
    expected = results(model, tokens)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_all_same(results(model, tokens), expected)
    assert types == {torch.bfloat16}
    assert {each.dtype for each in expected[1:]} == {torch.float32}


@pytest.mark.parametrize(
    ("name", "device", "backend"),
    [
        ("mixtral", "cpu", "aot_eager"),
        ("gpt2", "cpu", "aot_eager"),
        *(
            pytest.param(name, "cuda", "inductor", marks=pytest.mark.gpu)
            for name in ("mixtral", "gpt_oss", "gpt2")
        ),
    ],
)
@pytest.mark.slow
def test_whole_models_compile_to_one_graph(name, device, backend):
    torch.compiler.reset()
    model, tokens = prepare_training(build(name, device)), torch.randint(96, (2, 12), device=device)
    expected = results(model, tokens)
    actual = results(torch.compile(model, fullgraph=True, backend=backend), tokens)
    for each, wanted in zip(actual, expected, strict=True):
        # Inductor's last bits differ, which moves a few values to the next FP8 code.
        tolerance = 0.05 if backend == "inductor" else 1e-5
        assert oracle.relative_error(each, wanted.double()) < tolerance


def test_an_earlier_fused_optimisers_update_is_seen(default_device):
    model, tokens = (
        build("mixtral", default_device),
        torch.randint(96, (2, 12), device=default_device),
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)
    fresh = copy.deepcopy(model)
    before = results(prepare_training(model), tokens)
    optimizer.step()
    fresh.load_state_dict(model.state_dict())
    after = results(model, tokens)
    assert_all_same(after, results(prepare_training(fresh), tokens))
    assert not after[0].equal(before[0])


def test_one_layer_keeps_its_hooks_and_takes_the_newest_recipe():
    layer, x, calls = nn.Linear(16, 8), torch.randn(3, 16), []
    layer.register_forward_hook(lambda module, *_: calls.append(module))
    layer.bias.requires_grad_(False)
    for options in (
        {},
        {"recipe": "tensorwise", "dtype": torch.float8_e5m2},
        {"recipe": "blockwise"},
    ):
        assert type(prepare_training(layer, **options)) is TrainingLinear
        assert_same(layer(x), fp8kit.linear(x, layer.weight, layer.bias, **options))
    assert calls == [layer] * 3
    assert (layer.weight.requires_grad, layer.bias.requires_grad) == (True, False)


def test_ties_are_converted_but_not_heads_or_routers():
    model = nn.ModuleDict({"experts": stack(), "gate": nn.Linear(16, 2), "head": nn.Linear(16, 4)})
    first, second = model["experts"]
    second.weight = first.weight
    prepare_training(torch.compile(model, backend="eager"))
    assert converted_names(model) == ["experts.0", "experts.1"]
    assert second.weight is first.weight
    assert converted_names(prepare_training(model, convert_head=True))[2:] == ["head"]


def test_only_converted_weights_that_are_not_tied_are_gathered_in_fp8():
    model = nn.ModuleDict({"gpt2": build("gpt2"), "moe": build("gpt_oss"), "tied": stack()})
    model["tied"][1].weight = model["tied"][0].weight
    prepare_training(model, fp8_all_gather=True, skip=["self_attn", "attn", "c_proj"])
    prepare_training(model, recipe="tensorwise")
    marks = {
        name: (each.encoding.recipe.weight_block, each.encoding.transposed)
        for name, each in model.named_parameters()
        if hasattr(each, "fsdp_pre_all_gather")
    }
    experts = "moe.model.layers.0.mlp.experts"
    names = (
        "gpt2.transformer.h.0.mlp.c_fc.weight",
        f"{experts}.gate_up_proj",
        f"{experts}.down_proj",
    )
    assert marks == dict.fromkeys(names, ("tensor", True))
    assert {type(each) for each in model.state_dict().values()} == {torch.Tensor}


@pytest.fixture
def mesh(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def test_sharded_layers_are_converted_but_not_frozen_or_gathered_in_fp8(mesh):
    model, x = stack(), torch.randn(3, 16)
    expected = prepare_training(copy.deepcopy(model))(x)
    parallelize_module(model[0], mesh, ColwiseParallel())
    fully_shard(model[1], mesh=mesh)
    with pytest.warns(UserWarning, match="no layer to convert"):
        fp8kit.quantize_model(model)
    with pytest.raises(ValueError, match=r"before fully_shard.*1\.weight"):
        prepare_training(model, fp8_all_gather=True)
    assert converted_names(model) == []
    assert_same(prepare_training(model)(x), expected)
    assert isinstance(model[1], FSDPModule)


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss", "llama4"])
@pytest.mark.parametrize("gather", [False, True])
def test_sharded_experts_train_as_whole_ones_do(mesh, name, gather):
    model, tokens = llama4.build() if name == "llama4" else build(name), torch.randint(96, (2, 12))
    expected = results(prepare_training(copy.deepcopy(model)), tokens)
    prepare_training(model, fp8_all_gather=gather)
    for module in (
        *(each for key, each in model.named_modules() if key.endswith("experts")),
        model,
    ):
        fully_shard(module, mesh=mesh)
    logits, *gradients = results(model, tokens)
    assert_all_same([logits, *(each.full_tensor() for each in gradients)], expected)


class Constant(nn.Linear):
    def reset_parameters(self):
        nn.init.constant_(self.weight, 2)


def test_a_subclass_on_the_meta_device_keeps_its_methods():
    with torch.device("meta"):
        layer = prepare_training(prepare_training(Constant(2, 1, bias=False)))
        assert layer(torch.ones(3, 2)).shape == (3, 1)
    layer = pickled(layer).to_empty(device="cpu")
    layer.reset_parameters()
    assert isinstance(layer, Constant)
    assert layer(torch.tensor([448.0, 17.0])).item() == pytest.approx(2 * (448 + 16))


@pytest.mark.parametrize("name", ["gpt2", "falcon"])
def test_quantize_model_freezes_a_prepared_model(name):
    model, tokens = build(name), torch.randint(96, (2, 12))
    expected = fp8kit.quantize_model(copy.deepcopy(model), recipe="blockwise")
    prepare_training(model, fp8_all_gather=name == "gpt2")
    fp8kit.quantize_model(model, recipe="blockwise")
    assert model.state_dict().keys() == expected.state_dict().keys()
    assert_same(model(tokens).logits, expected(tokens).logits)


def test_pytorchs_encoder_runs_in_fp8_wherever_it_says_so():
    block = nn.TransformerEncoderLayer(32, 2, 48, dropout=0, batch_first=True)
    model, x = nn.TransformerEncoder(block, 1).eval(), torch.randn(2, 5, 32)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    with pytest.warns(UserWarning, match=r"high precision: layers.0.self_attn.out_proj\."):
        prepare_training(model)
    assert converted_names(model) == ["layers.0.linear1", "layers.0.linear2"]
    expected = model(x, src_key_padding_mask=padding)
    with torch.no_grad():
        torch.testing.assert_close(model(x, src_key_padding_mask=padding), expected)


def test_a_layer_under_accelerates_hook_runs_in_fp8():
    layer, x = nn.Linear(16, 8), torch.randn(3, 16)
    accelerate.hooks.add_hook_to_module(layer, accelerate.hooks.ModelHook())
    assert_same(prepare_training(layer)(x), fp8kit.linear(x, layer.weight, layer.bias))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"1\.weight\.dtype must be .*got torch.float64"),
        ({"skip": "1", "recipe": "rows"}, "recipe must be"),
        ({"skip": "1", "dtype": torch.float16}, "dtype must be"),
        ({"skip": [1]}, "skip must be"),
    ],
)
def test_a_refusal_converts_nothing(options, message):
    model = stack(3)
    model[1].double()
    with pytest.raises((TypeError, ValueError), match=message):
        prepare_training(model, **options)
    assert converted_names(model) == []


def test_a_weight_that_cannot_be_marked_is_refused_before_any_is():
    model = stack()
    y = model[1](torch.ones(16, requires_grad=True)).sum()
    with pytest.raises(ValueError, match=r"1\.weight must not be in use"):
        prepare_training(model, fp8_all_gather=True)
    assert type(model[0].weight) is nn.Parameter
    y.backward()
    model[0].requires_grad_(False)
    assert converted_names(prepare_training(model, fp8_all_gather=True)) == ["0", "1"]


def test_mambas_time_step_projection_is_not_claimed():
    model = transformers.MambaModel(transformers.MambaConfig(**SIZES))
    with pytest.warns(UserWarning, match=r"high precision: layers.0.mixer.dt_proj\."):
        assert len(converted_names(prepare_training(model))) == 3


def test_converting_nothing_warns():
    with pytest.warns(UserWarning, match="no layer to convert"):
        prepare_training(nn.ReLU())

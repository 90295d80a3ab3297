"""transformers' experts take the fused passes only where those compute what their own code does."""

import copy
import io

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from transformers.activations import ACT2FN
from transformers.integrations.moe import use_experts_implementation

import fp8kit
from fp8kit import Activation, dequantize_model, prepare_training, quantize_model
from fp8kit.integrations.transformers.experts.activation import find_activation
from fp8kit.models import frozen_experts
from fp8kit.nn.moe import layer
from tests.support import assert_close, assert_same
from tests.support.moe import build, experts_of, logits, routed_tokens

KERNEL_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@use_experts_implementation
class Experts(nn.Module):
    """`gate` is a function of the module, the gates and the ups."""

    def __init__(self, config, gate, **attributes):
        super().__init__()
        self.gate_up_proj = nn.Parameter(torch.randn(3, 48, 32))  # products reach past the limits
        self.down_proj = nn.Parameter(torch.randn(3, 32, 24))
        for name, value in {"gate": gate, **attributes}.items():
            setattr(self, name, value)

    def _apply_gate(self, x):
        return self.gate(self, *x.chunk(2, -1))

    def forward(self, x, ids, weights):
        return sum(
            self._apply_gate(x @ first.T) @ second.T * weights.where(ids == e, 0).sum(1)[:, None]
            for e, (first, second) in enumerate(zip(self.gate_up_proj, self.down_proj, strict=True))
        )


def plain(self, gate, up):
    return self.act_fn(gate) * up


def clamped_before(self, gate, up):
    return functional.silu(gate.clamp(max=self.limit)) * up.clamp(-self.limit, self.limit)


def clamped_after(self, gate, up):
    return functional.silu(gate).clamp(max=self.limit) * up.clamp(-self.limit, self.limit)


def shifted(self, gate, up):
    gate, up = gate.clamp(max=self.swiglu_limit), up.clamp(-self.swiglu_limit, self.swiglu_limit)
    return (up + 1) * gate * torch.sigmoid(self.swiglu_alpha * gate)


def make(gate=plain, act_fn="silu", **attributes):
    config = transformers.PretrainedConfig(experts_implementation="eager")
    act_fn = ACT2FN[act_fn] if isinstance(act_fn, str) else act_fn
    return Experts(config, gate, act_fn=act_fn, **attributes)


def hooked():
    experts = make()
    experts.act_fn.register_forward_hook(lambda *_: None)
    return experts


def scaled(self, gate, up):
    return self.factor * plain(self, gate, up)


CASES = {
    "silu": (make, Activation()),
    "in place": (lambda: make(lambda _, g, u: functional.silu(g.clone(), True) * u), Activation()),
    "gelu": (lambda: make(act_fn="gelu"), Activation("gelu")),
    "gelu_new": (lambda: make(act_fn="gelu_new"), Activation("gelu_tanh")),
    "gelu_pytorch_tanh": (lambda: make(act_fn="gelu_pytorch_tanh"), Activation("gelu_tanh")),
    "quick_gelu": (lambda: make(act_fn="quick_gelu"), Activation(alpha=1.702)),
    "relu": (lambda: make(act_fn="relu"), Activation("relu")),
    "relu2": (lambda: make(act_fn="relu2"), Activation("relu2")),
    "limit": (lambda: make(clamped_before, limit=3), Activation(limit=3.0)),
    "huge limit": (lambda: make(clamped_before, limit=1e12), Activation(limit=1e12)),
    "unused numbers": (lambda: make(limit=3.0, alpha=2.0), Activation()),
    "shifted": (
        lambda: make(shifted, swiglu_limit=5.0, swiglu_alpha=1.5),
        Activation(limit=5.0, alpha=1.5, shift=1.0),
    ),
    "another function": (lambda: make(act_fn="mish"), None),
    "clipped gelu": (lambda: make(act_fn="gelu_10"), None),
    "limit after": (lambda: make(clamped_after, limit=7.0), None),
    "unnamed limit": (lambda: make(lambda m, g, u: plain(m, g, u.clamp(max=6e4))), None),
    "floor": (lambda: make(lambda m, g, u: plain(m, g.clamp(min=-7), u), limit=7.0), None),
    "up first": (lambda: make(lambda m, g, u: plain(m, u, g)), None),
    "other gradient": (lambda: make(lambda _, g, u: g * g.sigmoid().detach() * u), None),
    "parameter": (lambda: make(scaled, factor=nn.Parameter(torch.ones(()))), None),
    "buffer": (lambda: make(scaled, factor=nn.Buffer(torch.ones(()))), None),
    "tensor": (lambda: make(scaled, factor=torch.ones(())), None),
    "parameter of a part": (lambda: make(act_fn=nn.PReLU(init=0)), None),
    "hook": (hooked, None),
    "dropout": (lambda: make(act_fn=nn.Sequential(nn.SiLU(), nn.Dropout())).eval(), None),
}


@pytest.mark.parametrize("case", CASES)
def test_an_activation_is_taken_only_if_it_is_the_modules_own(default_device, case):
    build_experts, expected = CASES[case]
    experts, routed = build_experts().to(default_device), routed_tokens(default_device)
    modes, state = [each.training for each in experts.modules()], torch.get_rng_state()
    assert find_activation(experts) == expected
    assert torch.get_rng_state().equal(state)
    assert [each.training for each in experts.modules()] == modes

    with torch.no_grad():
        actual = quantize_model(experts, recipe="weight_only")(*routed)
        wanted = dequantize_model(experts)(*routed)
    assert_close(actual, wanted.double(), 1e-5 if default_device == "cpu" else 0.015)


@pytest.mark.parametrize(
    "mode", [lambda: torch.device("meta"), torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_modes_do_not_reach_the_trial(mode):
    with mode():
        assert find_activation(make(act_fn="gelu_new").bfloat16()) == Activation("gelu_tanh")


def pickled(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("way", ["frozen", "trained", "loaded"])
def test_common_models_and_their_copies_take_the_fused_passes(name, way, monkeypatch, tmp_path):
    monkeypatch.delattr(layer, "separate_steps")
    model = (prepare_training if way == "trained" else quantize_model)(build(name))
    expected = logits(model)
    if way == "loaded":
        fp8kit.save_pretrained(model, tmp_path)
        model = fp8kit.from_pretrained(tmp_path, device_map="cpu")
    for each in (model, copy.deepcopy(model), pickled(model)):
        assert_same(logits(each), expected)
    model(torch.ones(1, 2, dtype=torch.int64)).logits.sum().backward()


@pytest.mark.parametrize("convert", [quantize_model, prepare_training])
def test_a_copy_calls_its_own_activation_and_compiles(convert):
    original, routed = convert(make(act_fn=nn.PReLU())), routed_tokens()
    experts, before = copy.deepcopy(original), original(*routed).detach()
    nn.init.ones_(original.act_fn.weight)
    assert not original(*routed).equal(before)
    result = torch.compile(experts, fullgraph=True, backend="eager")(*routed)
    assert_same(result.detach(), before)
    result.sum().backward()
    assert experts.act_fn.weight.grad.abs() > 0


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
def test_a_repeated_frozen_call_is_one_replay(recipe, monkeypatch):
    experts = quantize_model(experts_of(build("gpt_oss", KERNEL_DEVICE)), recipe=recipe)
    first, second = routed_tokens(KERNEL_DEVICE), routed_tokens(KERNEL_DEVICE)
    with fp8kit.use_backend("portable"):
        expected = experts(*second).detach()  # the biases want gradients, so this goes another way
        with torch.no_grad():
            experts(*first)
            monkeypatch.delattr(frozen_experts, "run_experts")
            assert_close(
                experts(*second), expected.double(), 1e-5 if KERNEL_DEVICE == "cpu" else 0.015
            )

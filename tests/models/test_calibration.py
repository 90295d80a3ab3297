import copy
import warnings

import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fp8kit import Recipe, conversion_report, quantize_model
from fp8kit.check.oracles import oracle
from tests.support import E4M3FNUZ, INF, NAN, assert_same
from tests.support.moe import build, experts_of, logits, tokens_for


class Forked(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.unused = nn.Linear(2, 2), nn.Linear(2, 2)

    def forward(self, x, factor=1):
        return self.used(input=x * factor)


def stack():
    return nn.Sequential(nn.Linear(2, 2), nn.Dropout(), nn.BatchNorm1d(2), nn.Linear(2, 2))


def rows(*values):
    return torch.tensor(values, dtype=torch.float32).view(-1, 2)


def notes(model):
    return {each.module: each.notes for each in conversion_report(model).converted if each.notes}


@pytest.mark.parametrize(
    ("options", "scale"),
    [
        ({}, 3 / 448),
        ({"recipe": "blockwise"}, 3 / 448),
        ({"dtype": E4M3FNUZ}, 3 / 224),
        ({"recipe": Recipe(pow2=True)}, 2**-7),
        ({"recipe": Recipe(amax_limit=2)}, 2 / 448),
    ],
)
def test_the_largest_input_of_all_batches_sets_the_scale(options, scale):
    batches = [rows(1, 2), rows(0.5, -3, 1, 1), rows(), rows(2, 0)]
    layer = quantize_model(nn.Linear(2, 2), calibration=iter(batches), **options)
    assert_same(layer.input_scale, scale)
    assert conversion_report(layer).converted[0].input_scale == "static"


def test_scales_come_from_the_float_model_in_evaluation_mode():
    model, x = stack(), torch.randn(8, 2)
    model[2].eval()
    amax = copy.deepcopy(model).eval()[:3](x).abs().max().detach()
    quantize_model(model, calibration=[x])
    assert_same(model[3].input_scale, amax / 448)
    assert [each.training for each in model] == [True, True, False, True]
    assert not model[0]._forward_pre_hooks


@pytest.mark.parametrize(
    "batches",
    [
        [rows(1, -6)],
        [(rows(1, -2), 3)],
        [[rows(1, -2), 3, torch.tensor([99])]],
        [{"factor": 3, "x": rows(1, -2)}],
        [transformers.BatchEncoding({"x": rows(1, -6)})],
        DataLoader(TensorDataset(rows(1, 1, 1, -6))),
        TensorDataset(rows(1, 1, 1, -6)),
    ],
)
def test_batches_take_the_usual_forms(default_device, batches):
    model = quantize_model(Forked().to(default_device), skip="unused", calibration=batches)
    assert_same(model.used.input_scale, 6 / oracle.top_of(model.used.weight_data.dtype))


@pytest.mark.parametrize(
    ("x", "scale", "note"),
    [(rows(NAN, 2, -INF, 1), 2 / 448, "NaN or infinity"), (rows(0, NAN), None, "no usable input")],
)
def test_unusable_inputs_are_left_out_and_named(x, scale, note):
    with pytest.warns(UserWarning, match=f"^used: .*{note}"):
        model = quantize_model(Forked(), skip="unused", calibration=[x])
    assert note in notes(model)["used"][-1]
    assert model.used.input_scale == (scale and torch.tensor(scale))


def test_a_layer_that_is_never_reached_stays_dynamic():
    with pytest.warns(UserWarning, match="^unused: calibration never reached it"):
        model = quantize_model(Forked(), calibration=[rows(1, 2)])
    assert [each.input_scale for each in conversion_report(model).converted] == [
        "static",
        "dynamic",
    ]
    assert list(notes(model)) == ["unused"]


def test_each_expert_gets_its_own_scale_and_rare_ones_the_largest():
    config = transformers.MixtralConfig(hidden_size=32, intermediate_size=24, num_local_experts=4)
    experts = transformers.models.mixtral.modeling_mixtral.MixtralExperts(config)
    for parameter in experts.parameters():
        nn.init.normal_(parameter)
    ids = torch.tensor([0] * 64 + [1] * 64 + [2] * 3)
    x = torch.randn(131, 32) * torch.tensor([1, 10, 0.1])[ids, None]
    inner = []
    for expert in range(2):
        gate, up = (x[ids == expert] @ experts.gate_up_proj.data[expert].T).chunk(2, -1)
        inner.append((oracle.activation(gate) * up).abs().max())
    with pytest.warns(UserWarning, match="2 of 4 experts got fewer than 64 .*: 2, 3"):
        quantize_model(experts, calibration=[(x, ids[:, None], torch.ones(131, 1))])
    outer = [x[ids == expert].abs().max() for expert in range(2)]
    for name, amax in (("gate_up_proj", outer), ("down_proj", inner)):
        expected = torch.stack(amax)[[0, 1, 1, 1]].float() / 448
        torch.testing.assert_close(experts.input_scale_of(name), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss", "gpt2"])
def test_a_calibrated_model_is_near_the_float_one_and_its_state_loads(default_device, name):
    model = build(name, default_device)
    expected, batch = logits(model), {"input_ids": tokens_for(model).cpu()}
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        quantize_model(model, recipe="tensorwise", calibration=[batch] * 3)
    assert {each.input_scale for each in conversion_report(model).converted} == {"static"}
    assert 0 < oracle.relative_error(logits(model), expected.double()) < 0.1
    other = quantize_model(build(name, default_device), recipe="tensorwise")
    other.load_state_dict(model.state_dict())
    assert_same(logits(other), logits(model))


def test_pytorchs_encoder_is_calibrated_on_padded_batches():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1)
    batch = {"src": torch.randn(2, 3, 8), "src_key_padding_mask": torch.eye(3)[1:].cumsum(1) > 0}
    with pytest.warns(UserWarning, match="out_proj: calibration never reached it"):
        quantize_model(model, calibration=[batch])
    assert 1 / 448 < model.layers[0].linear1.input_scale < 8**0.5 / 448  # after a LayerNorm


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"calibration": []}, ValueError, "at least one batch"),
        ({"calibration": rows(1, 2)}, TypeError, "iterable of batches; got Tensor"),
        ({"calibration": {"input": rows(1, 2)}}, TypeError, "iterable of batches; got dict"),
        ({"calibration": 5}, TypeError, "iterable of batches; got int"),
        ({"calibration": [rows(1, 2), "text"]}, TypeError, "batch 2 must be .*Tokenise"),
        ({"calibration": [rows(1, 2), torch.ones(1, 3)]}, RuntimeError, "cannot be multiplied"),
        ({"calibration": [rows(1, 2)], "recipe": "weight_only"}, ValueError, "must be None"),
        ({"calibration": [rows(1, 2)], "skip": "*"}, ValueError, "would go unused"),
    ],
)
def test_a_failed_calibration_changes_nothing(options, error, message):
    model = stack()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(error, match=message):
        quantize_model(model, **options)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(each.training and not each._forward_pre_hooks for each in model.modules())


def test_a_model_without_values_cannot_be_calibrated():
    with pytest.raises(ValueError, match="to be calibrated; model is on meta"):
        quantize_model(experts_of(build("mixtral", "meta")), calibration=[rows(1, 2)])

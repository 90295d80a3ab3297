"""A weight that is marked for FP8 all-gather is, without FSDP2, the parameter that it was."""

import copy
import io

import pytest
import torch
from torch.nn import Linear, Parameter
from torch.testing import assert_close

import fp8kit
from fp8kit.nn.all_gather import gather_in_fp8
from fp8kit.recipes import TrainingRules
from tests.support.distributed_runs.training import converted, optimizer_for, plain_model, train


def is_marked(weight):
    return isinstance(weight, Parameter) and hasattr(weight, "fsdp_pre_all_gather")


def marked_layer():
    return fp8kit.prepare_training(Linear(6, 4), fp8_all_gather=True)


def saved(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize("kind", ["fused", "foreach"])
def test_it_trains_to_the_same_bits(default_device, kind):
    reports = []
    for gather in (True, False):
        model = converted(plain_model(), gather=gather).to(default_device)
        assert is_marked(model.experts.up) == is_marked(model.gate.weight) == gather
        optimizer = optimizer_for(model, **{kind: True})
        report = train(model, [0], optimizer, device=default_device)
        report["norm"] = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=True)
        reports.append(report | {"state": optimizer.state_dict()["state"]})
        assert b"fp8kit" not in saved([model.state_dict(), optimizer.state_dict()])
    assert_close(*reports, rtol=0, atol=0)


def test_the_object_its_gradient_hooks_and_attributes_stay():
    weight, calls = Parameter(torch.ones(2, 3)), []
    weight.grad, weight.note = torch.ones(2, 3), "kept"
    weight.register_hook(lambda grad: 2 * grad)
    weight.register_post_accumulate_grad_hook(calls.append)
    address = weight.data_ptr()
    gather_in_fp8(weight, "rowwise", None)
    weight.sum().backward()
    assert is_marked(weight)
    assert (weight.note, weight.data_ptr(), len(calls)) == ("kept", address, 1)
    assert weight.grad.tolist() == [[3.0] * 3] * 2


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda model: torch.load(io.BytesIO(saved(model)), weights_only=False)],
    ids=["deepcopy", "pickle"],
)
def test_a_copy_keeps_marks_and_ties_and_has_its_own_memory(duplicate):
    model = torch.nn.ModuleList([marked_layer(), marked_layer()])
    model[1].weight = model[0].weight
    clone, x = duplicate(model), torch.randn(3, 6)
    assert is_marked(clone[0].weight)
    assert clone[0].weight is clone[1].weight
    assert torch.equal(clone[0](x), model[0](x))
    torch.nn.init.zeros_(clone[0].weight)
    assert torch.equal(clone[0](x)[0], clone[0].bias)
    assert model[0].weight.all()
    assert type(clone.state_dict()["0.weight"]) is torch.Tensor


def test_every_way_of_writing_it_is_seen():
    layer, x = marked_layer(), torch.ones(6)
    layer.bias = None
    writes = [
        lambda value: layer.weight.data.fill_(value),
        lambda value: setattr(layer.weight, "data", torch.full((4, 6), value)),
        lambda value: layer.weight.detach()[:].fill_(value),
        lambda value: layer.load_state_dict({"weight": torch.full((4, 6), value)}),
        lambda value: layer.load_state_dict({"weight": torch.full((4, 6), value)}, assign=True),
        lambda value: layer.bfloat16().state_dict()["weight"].fill_(value),
    ]
    for value, write in enumerate(writes, 1):
        write(float(value))
        assert is_marked(layer.weight)
        assert layer.weight.tolist() == [[value] * 6] * 4
        assert_close(layer(x), torch.full((4,), 6.0 * value))


def test_it_keeps_its_mark_in_inference_mode():
    layer, x = marked_layer(), torch.randn(3, 6)
    expected = layer(x)
    with torch.inference_mode():  # FSDP2 may pad or move a shard there
        assert torch.equal(layer(x), expected)
        assert hasattr(layer.weight.narrow(0, 0, 2).to(torch.bfloat16), "fsdp_pre_all_gather")


def test_other_code_gets_plain_values_and_gradients():
    layer, ids = marked_layer(), torch.tensor([1, 1])
    rows = torch.nn.functional.embedding(ids, layer.weight)
    rows.sum().backward()
    assert type(rows) is type(layer.weight.grad) is torch.Tensor
    assert (rows.detach().numpy() == layer.weight.detach().numpy()[1]).all()
    assert layer.weight.grad[:, 0].tolist() == [0, 2, 0, 0]


@pytest.mark.parametrize(
    ("error", "words", "arguments"),
    [
        (TypeError, "torch.nn.Parameter", {"parameter": torch.ones(2, 2)}),
        (ValueError, r"\[N, K\]", {"parameter": Parameter(torch.ones(2))}),
        (ValueError, "recipe", {"recipe": "rows"}),
        ((TypeError, ValueError), "dtype", {"dtype": torch.float16}),
        (ValueError, "same weight codes", {"rules": TrainingRules(backward_weight_block="column")}),
    ],
)
def test_bad_arguments_leave_it_unmarked(error, words, arguments):
    good = {"parameter": Parameter(torch.ones(2, 2)), "recipe": "rowwise", "dtype": None}
    with pytest.raises(error, match=words):
        gather_in_fp8(**good | arguments)
    assert not is_marked(good["parameter"])

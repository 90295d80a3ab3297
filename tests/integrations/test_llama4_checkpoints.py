"""Llama 4 on disk, where FP8 experts have a layer each and float ones are stacks."""

import pytest
import torch
import transformers
from safetensors.torch import save_file

from fp8kit import Recipe, dequantize_model, from_pretrained, quantize_model, save_pretrained
from tests.support import assert_close, assert_same
from tests.support.checkpoint_files import stored_config
from tests.support.llama4 import EXPERTS, build
from tests.support.pretrained import (
    TOKENS,
    Written,
    assert_same_weights,
    fp8_keys,
    logits,
    random_layer,
    stored_tensors,
)

pytest.importorskip("compressed_tensors")
pytestmark = pytest.mark.filterwarnings("ignore:(Plain transformers does not|Only fp8kit) load")
Llama4 = transformers.Llama4ForCausalLM
SKIPS = [[], ["layers.1.*.experts"], ["experts"]]


def written_by(way, run, root, model, convention, recipe, skip):
    """It leaves `model` converted."""
    model.save_pretrained(root / "source")
    quantize_model(model, recipe=recipe, skip=skip)
    if way == "save_pretrained":
        save_pretrained(model, root / "out", convention=convention)
    else:
        options = ["--to", convention, "--recipe", recipe, *(f"--skip={each}" for each in skip)]
        status, _, errors = run("quantize", root / "source", root / "out", *options)
        assert status == 0, errors
    return root / "out"


def assert_same_state(model, other):
    state, expected = model.state_dict(), other.state_dict()
    assert state.keys() == expected.keys()
    for key, value in state.items():
        assert_same(value.float(), expected[key].float())


@pytest.mark.parametrize("way", ["command", "save_pretrained"])
@pytest.mark.parametrize("skip", SKIPS, ids=str)
def test_under_compressed_tensors_plain_transformers_reads_it_too(way, skip, run, tmp_path):
    model = build(num_hidden_layers=2, num_local_experts=11)  # 10 sorts before 2 as text
    folder = written_by(way, run, tmp_path, model, "compressed-tensors", "weight_only", skip)
    assert all(each.ndim < 3 for each in stored_tensors(folder).values())
    loaded = from_pretrained(folder, device_map="cpu")
    assert_same_state(loaded, model)
    assert [type(each) for each in loaded.modules()] == [type(each) for each in model.modules()]
    assert_close(logits(Llama4.from_pretrained(folder)), logits(model), 1e-5)


@pytest.mark.parametrize("way", ["command", "save_pretrained"])
@pytest.mark.parametrize("skip", SKIPS, ids=str)
def test_under_fp8_it_refuses_all_but_float_experts(way, skip, run, tmp_path):
    model = build(num_hidden_layers=2)
    folder = written_by(way, run, tmp_path, model, "fp8", "blockwise", skip)
    assert_same_state(from_pretrained(folder, device_map="cpu"), model)
    has_stacks = any(each.ndim == 3 for each in stored_tensors(folder).values())
    assert has_stacks == (skip == ["experts"])
    if has_stacks:
        assert_same_weights(model, Llama4.from_pretrained(folder))
    else:
        with pytest.raises(ValueError, match="only under compressed-tensors"):
            Llama4.from_pretrained(folder)


@pytest.mark.parametrize("skip", SKIPS, ids=str)
def test_the_command_gives_experts_the_form_that_each_output_needs(skip, run, tmp_path):
    model = build(num_hidden_layers=2).bfloat16()
    source = written_by("save_pretrained", run, tmp_path, model, "fp8", "blockwise", skip)
    for to in ("compressed-tensors", "fp8"):
        assert run("quantize", source, tmp_path / to, "--to", to)[0] == 0
        assert_same_state(from_pretrained(source := tmp_path / to, device_map="cpu"), model)
    assert stored_tensors(source).keys() == stored_tensors(tmp_path / "out").keys()
    assert (
        run("quantize", tmp_path / "compressed-tensors", tmp_path / "wide", "--to", "bf16")[0] == 0
    )
    assert_same_state(Llama4.from_pretrained(tmp_path / "wide"), dequantize_model(model))


@pytest.mark.filterwarnings("ignore:.*calibration tokens")
def test_static_scales_are_saved_for_each_expert(tmp_path):
    model = quantize_model(build(), recipe="tensorwise", calibration=[TOKENS])
    model.get_submodule(EXPERTS).down_proj_input_scale.mul_(torch.arange(1, 5))
    save_pretrained(model, tmp_path)
    assert_same_state(from_pretrained(tmp_path, device_map="cpu"), model)


def test_a_mix_of_recipes_and_float_experts_is_known_without_the_head(tmp_path):
    model = build(num_hidden_layers=3)
    quantize_model(model.model.layers[0].feed_forward, recipe=Recipe((8, 8), None))
    save_pretrained(quantize_model(model, recipe="weight_only", skip="layers.1"), tmp_path)
    plain = transformers.Llama4TextModel.from_pretrained(tmp_path)
    assert_close(logits(plain), logits(model.model), 1e-5)


def test_float_stacks_under_compressed_tensors_load_as_they_are(tmp_path):
    written = Written(tmp_path, "llama4", "compressed-weights")
    model = from_pretrained(written.folder, device_map="cpu")
    assert model.get_submodule(EXPERTS).down_proj.dtype == torch.float32
    assert_close(logits(model), logits(written.twin()), 1e-5)


def test_fp8_stacks_are_frozen(tmp_path):
    written = Written(tmp_path, "llama4", "fp8-block")
    twin = written.twin()
    for key in (f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.down_proj"):
        stack = twin.get_parameter(key).data
        layers = [random_layer("x", stack.shape[1:], written.form) for _ in stack]
        stack.copy_(torch.stack([values for _, values in layers]))
        for suffix in ("", "_scale_inv"):
            written.tensors[key + suffix] = torch.stack([t["x.weight" + suffix] for t, _ in layers])
    model = from_pretrained(written.write(), device_map="cpu")
    assert f"{EXPERTS}.down_proj_data" in fp8_keys(model)
    assert_same_weights(model, twin)


@pytest.fixture
def published(tmp_path):
    """A checkpoint with a layer for each expert, as Meta's, and a float model of its values."""
    written = Written(tmp_path, "llama4", "compressed-weights")
    twin = written.twin()
    del written.tensors[f"{EXPERTS}.gate_up_proj"], written.tensors[f"{EXPERTS}.down_proj"]
    stacks = twin.get_submodule(EXPERTS).parameters()
    for index, (gate_up, down) in enumerate(zip(*stacks, strict=True)):
        for name, weight in zip(("gate", "up", "down"), (*gate_up.chunk(2, 1), down), strict=True):
            module = f"{EXPERTS}.{index}.{name}_proj"
            tensors, values = random_layer(module, weight.T.shape, written.form)
            written.tensors.update(tensors)
            weight.data.copy_(values.T)
    return written.write(), twin


def test_a_published_checkpoint_keeps_a_module_for_each_expert(published, tmp_path):
    folder, twin = published
    for _ in range(2):
        with pytest.warns(UserWarning, match="each multiplies every token"):
            model = from_pretrained(folder, device_map="cpu")
        assert f"{EXPERTS}.1.up_proj.weight_data" in fp8_keys(model)
        assert_close(logits(model), logits(twin), 1e-5)
        save_pretrained(model, folder := tmp_path / "again")


@pytest.mark.filterwarnings("error:This Llama 4")
def test_on_request_its_experts_are_stacked_and_stay_so(published, tmp_path):
    folder, twin = published
    model = from_pretrained(folder, device_map="cpu", experts_implementation="fp8kit")
    assert f"{EXPERTS}.gate_up_proj_data" in fp8_keys(model)
    assert_same_weights(model, twin)
    assert_close(logits(model), logits(twin), 1e-5)
    save_pretrained(model, tmp_path / "again")
    assert_same_weights(from_pretrained(tmp_path / "again", device_map="cpu"), twin)


def test_it_becomes_a_float_checkpoint_with_stacks(published, run, tmp_path):
    folder, twin = published
    assert run("quantize", folder, tmp_path / "wide", "--to", "bf16")[0] == 0
    loaded = Llama4.from_pretrained(tmp_path / "wide", dtype=torch.bfloat16)
    assert_same_state(loaded, twin.bfloat16())


def test_a_missing_expert_is_refused(tmp_path):
    save_pretrained(quantize_model(build()), tmp_path)
    tensors = {k: t for k, t in stored_tensors(tmp_path).items() if ".experts.2." not in k}
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="contradicts the weights"):
        from_pretrained(tmp_path, device_map="cpu")


@pytest.mark.parametrize(
    ("convention", "block", "is_refused"),
    [
        ("compressed-tensors", (8, 8), True),
        ("compressed-tensors", (1, 8), False),
        ("fp8", (1, 8), True),
        ("fp8", (16, 8), False),
    ],
)
def test_servers_refuse_blocks_that_split_a_head(tmp_path, convention, block, is_refused):
    model = quantize_model(build(), recipe=Recipe(block, (1, 8)))
    save_pretrained(model, tmp_path, convention=convention)
    method = stored_config(tmp_path)["quantization_config"]["quant_method"]
    assert method == "fp8kit-" * is_refused + convention

"""Adapters that transformers or diffusers add to a frozen model, and the advice in our errors."""

import copy
import gc
import io
import weakref

import peft
import pytest
import torch
import transformers

import fp8kit
from fp8kit import conversion_report, dequantize_model, merge_adapters, quantize_model
from fp8kit.check.oracles import oracle
from tests.support import assert_same
from tests.support.diffusers_models import denoise, denoiser
from tests.support.moe import build, logits, tokens_for


def lora(**options):
    options = {"target_modules": ["v_proj"], "init_lora_weights": False} | options
    return peft.LoraConfig(r=4, **options)


@pytest.fixture(params=["converted", "loaded"])
def base(request, tmp_path):
    model = quantize_model(build("llama"), recipe="weight_only")
    if request.param == "converted":
        return model
    fp8kit.save_pretrained(model, tmp_path / "base")
    return fp8kit.from_pretrained(tmp_path / "base")


@pytest.mark.parametrize("keep_fp8", [False, True])
def test_the_way_that_a_refused_checkpoint_names_works(base, keep_fp8, tmp_path):
    without = logits(base)
    base.add_adapter(lora(modules_to_save=["norm"]))
    expected = logits(base)
    with pytest.raises(ValueError, match=r"fp8kit\.merge_adapters"):
        fp8kit.save_pretrained(base, tmp_path / "merged")
    assert merge_adapters(base, keep_fp8=keep_fp8) is base
    with pytest.raises(RuntimeError, match=r"fp8kit\.save_pretrained"):
        base.save_pretrained(tmp_path / "merged")
    fp8kit.save_pretrained(base, tmp_path / "merged")
    actual = logits(fp8kit.from_pretrained(tmp_path / "merged"))
    tolerance = 0.1 * oracle.relative_error(without, expected.double()) if keep_fp8 else 1e-5
    assert oracle.relative_error(actual, expected.double()) < tolerance
    base.add_adapter(lora())  # the name is free again


def test_the_active_one_of_several_adapters_is_merged():
    model = quantize_model(build("mixtral"), recipe="weight_only")
    model.add_adapter(lora(target_modules=[], target_parameters=["experts.down_proj"]), "first")
    model.add_adapter(lora(), "second")
    model.set_adapter("first")
    expected = logits(model)
    torch.testing.assert_close(logits(merge_adapters(model)), expected)
    assert not any("lora" in key for key in model.state_dict())


def test_trainer_saves_the_adapter(base, tmp_path):
    fresh = copy.deepcopy(base)
    base.add_adapter(lora(init_lora_weights=True))
    arguments = transformers.TrainingArguments(
        tmp_path / "run", max_steps=2, save_steps=1, learning_rate=0.05, use_cpu=True
    )
    data = [{"input_ids": row, "labels": row} for row in tokens_for(base)]
    transformers.Trainer(base, arguments, train_dataset=data).train()
    assert not torch.allclose(logits(base.eval()), logits(fresh), atol=1e-3)
    fresh.load_adapter(tmp_path / "run" / "checkpoint-2")
    assert_same(logits(fresh), logits(base))


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, pickled])
def test_a_copy_saves_its_own_adapter(clone, tmp_path):
    model = quantize_model(build("llama"))
    other = clone(model)
    other.add_adapter(lora())
    other.save_pretrained(tmp_path)
    assert_same(logits(peft.PeftModel.from_pretrained(model, tmp_path)), logits(other))


def test_a_converted_model_is_freed_without_the_garbage_collector():
    model = quantize_model(build("llama"))
    gc.collect()
    alive = weakref.ref(model)
    del model
    assert alive() is None


def test_a_diffusers_model_is_merged_into_floats_and_saved_by_diffusers(tmp_path):
    model = quantize_model(denoiser(), recipe="weight_only")
    model.add_adapter(lora(target_modules=["to_v"]))
    expected = denoise(model)
    torch.testing.assert_close(denoise(merge_adapters(model)), expected)
    dequantize_model(model).save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    torch.testing.assert_close(denoise(loaded), expected)
    assert loaded.config["_fp8kit_dequantized"] is True


def test_the_way_that_a_refused_initialisation_names_works():
    model = quantize_model(build("llama"), recipe="weight_only")
    expected, config = logits(model), lora(init_lora_weights="pissa")
    with pytest.raises(RuntimeError, match=r"fp8kit\.dequantize_model"):
        peft.get_peft_model(model, config)
    tuned = peft.get_peft_model(dequantize_model(model), config)
    quantize_model(tuned, recipe="weight_only")
    assert len(conversion_report(tuned).converted) == 7
    assert oracle.relative_error(logits(tuned), expected.double()) < 0.02

"""MX checkpoints, gpt-oss's stacks and torchao's names, in vLLM's own models."""

import json

import pytest
import torch
import transformers
from ranks import in_new_process
from test_engine import (
    SIZES,
    assert_same_logits,
    method_without_the_flag,
    served,
    tiny_gpt_oss,
    tiny_moe,
)
from twins import random_stack, rewrite
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.quantization import get_quantization_config

import fp8kit

MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}


def test_a_saved_mxfp8_model_gives_the_logits_that_it_gave_before(tmp_path):
    model = fp8kit.quantize_model(tiny_moe(), recipe="mxfp8")
    with pytest.warns(UserWarning, match="Plain transformers does not"):
        fp8kit.save_pretrained(model, tmp_path)
    logits, layers = in_new_process(served, tmp_path)
    assert [plan.recipe.microscaling for plan in layers.values()] == [True] * 3
    assert_same_logits(logits, model)


@pytest.mark.filterwarnings("ignore:Plain transformers does not")
def test_minimaxs_form_is_not_taken_for_vllms_own_method_of_that_name(tmp_path):
    model = fp8kit.quantize_model(tiny_moe(), recipe="mxfp8")
    fp8kit.save_pretrained(model, tmp_path)
    settings = {"quant_method": "mxfp8", "ignored_layers": ["lm_head", "mlp.gate"]}
    rewrite(tmp_path, settings, lambda name, each: {name.replace("_scale", "_scale_inv"): each})
    assert_same_logits(in_new_process(served, tmp_path)[0], model)


def stock_schemes(folder):
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    config = get_quantization_config(method_without_the_flag(folder)[0]).from_config(settings)
    found = {}
    for name in ("self_attn.o_proj", "mlp.down_proj"):
        parts = config.get_scheme_dict(torch.nn.Linear(1, 1), f"model.layers.0.{name}")
        with set_current_vllm_config(EngineArgs(str(folder)).create_engine_config()):
            scheme = config._get_scheme_from_parts(
                parts["weights"], parts["input_activations"], format=parts["format"]
            )
        found[name] = type(scheme).__name__
    return found


def test_stock_vllm_takes_our_mxfp8_layers_for_that_and_no_others(tmp_path):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))
    fp8kit.quantize_model(model, recipe="mxfp8", skip="mlp")
    fp8kit.save_pretrained(fp8kit.quantize_model(model, recipe="weight_only"), tmp_path)
    assert in_new_process(stock_schemes, tmp_path) == {
        "self_attn.o_proj": "CompressedTensorsW8A8Mxfp8",
        "mlp.down_proj": "CompressedTensorsW8A16Fp8",
    }


def test_gpt_oss_is_served(tmp_path):
    torch.manual_seed(0)
    model = tiny_gpt_oss().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(std=0.2)
    model.save_pretrained(tmp_path)

    def packed(name, tensor):
        if not name.endswith("_proj"):
            return {name: tensor}
        tensors, values = random_stack(name, *tensor.mT.shape)
        model.get_parameter(name).copy_(values)
        return tensors

    rewrite(tmp_path, MXFP4, packed)
    logits, layers = in_new_process(served, tmp_path)
    assert list(layers) == ["model.layers.0.mlp.experts.routed_experts"]
    assert_same_logits(logits, model)


def swizzled(scale):
    """By cuBLAS's formula for the place of a scale in its tile."""
    rows, runs = torch.meshgrid(*map(torch.arange, scale.shape), indexing="ij")
    down, across = -(-scale.shape[0] // 128), -(-scale.shape[1] // 4)
    tiles = rows // 128 * across + runs // 4
    result = torch.zeros(down * across * 512, dtype=torch.uint8)
    result[tiles * 512 + rows % 32 * 16 + rows % 128 // 32 * 4 + runs % 4] = scale
    return result.view(32 * down, 16 * across).view(torch.float8_e8m0fnu)


@pytest.mark.parametrize(
    ("recipe", "kind"),
    [("weight_only", "Float8WeightOnlyConfig"), ("mxfp8", "MXDynamicActivationMXWeightConfig")],
)
def test_torchaos_checkpoints_are_served(tmp_path, recipe, kind):
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)).eval()
    fp8kit.save_pretrained(fp8kit.quantize_model(model, recipe=recipe), tmp_path)

    def renamed(name, tensor):
        module = name.rpartition(".")[0]
        if name.endswith("_scale"):
            return {f"{module}._weight_scale": swizzled(tensor) if recipe == "mxfp8" else tensor}
        return {f"{module}._weight_qdata" if tensor.element_size() == 1 else name: tensor}

    settings = {"quant_method": "torchao", "quant_type": {"default": {"_type": kind}}}
    rewrite(tmp_path, settings, renamed)
    logits, layers = in_new_process(served, tmp_path)
    assert len(layers) == 4
    assert_same_logits(logits, model)


def test_torchaos_stacks_of_experts_are_served(tmp_path):
    model = fp8kit.quantize_model(tiny_moe(), recipe="weight_only", skip="self_attn")
    fp8kit.save_pretrained(model, tmp_path)
    experts, prefix = model.model.layers[0].mlp.experts, "model.layers.0.mlp.experts"
    stacks = {}
    for name in experts.weight_names:
        weight = experts.qweight_of(name)
        stacks |= {f"{prefix}._{name}_qdata": weight.data, f"{prefix}._{name}_scale": weight.scale}
    table = {r"re:.*experts\.(gate_up|down)_proj": {"_type": "Float8WeightOnlyConfig"}}
    kind = {"_type": "FqnToConfig", "_data": {"fqn_to_config": table}}
    settings = {"quant_method": "torchao", "quant_type": {"default": kind}}
    rewrite(tmp_path, settings, lambda name, each: stacks if prefix in name else {name: each})
    assert_same_logits(in_new_process(served, tmp_path)[0], model)

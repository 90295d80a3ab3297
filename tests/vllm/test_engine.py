"""Whole models through vLLM's `LLM`, which finds the plugin by its entry point."""

import sys

import pytest
import torch
import transformers
from ranks import in_new_process
from safetensors.torch import save_file
from vllm import LLM, SamplingParams
from vllm.engine.arg_utils import EngineArgs
from vllm.plugins import load_general_plugins

import fp8kit

PROMPT = [3, 14, 15, 92, 65, 35]
SIZES = {
    "vocab_size": 128, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1,
    "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "initializer_range": 0.2,
}  # fmt: skip


def engine(model, **options):
    return LLM(
        str(model), quantization="fp8kit", dtype="float32", enforce_eager=True, max_model_len=64,
        kv_cache_memory_bytes=2**24, compilation_config={"custom_ops": ["none"]}, **options,
    )  # fmt: skip


def fp8_layers(model):
    return {
        name: getattr(each.quant_method, "plan", None) or each.quant_method.plans[0]
        for name, each in model.named_modules()
        if any(p.element_size() == 1 and p.numel() for p in each.parameters(recurse=False))
    }


def continue_texts(model, prompts):
    llm = engine(model)
    outputs = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=3))
    return [each.outputs[0].text for each in outputs], len(llm.apply_model(fp8_layers)[0])


@pytest.mark.download
def test_smollm2_generates_sensible_text():
    prompts = ["The capital of France is", "Monday, Tuesday, Wednesday,"]
    texts, layers = in_new_process(continue_texts, "HuggingFaceTB/SmolLM2-135M-Instruct", prompts)
    assert layers == 30 * 4
    assert texts[0].startswith(" Paris")
    assert texts[1].startswith(" Thursday, Friday")


def tiny_moe():
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(
        **SIZES, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32
    )
    return transformers.Qwen3MoeForCausalLM(config).eval()


def tiny_gpt_oss():
    sizes = SIZES | {"head_dim": 64, "layer_types": ["full_attention"]}
    config = transformers.GptOssConfig(**sizes, num_local_experts=3, num_experts_per_tok=2)
    return transformers.GptOssForCausalLM(config).eval()


def tiny_qwen3_next():
    config = transformers.Qwen3NextConfig(
        **SIZES, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32,
        shared_expert_intermediate_size=32, layer_types=["full_attention"],
    )  # fmt: skip
    return transformers.Qwen3NextForCausalLM(config).eval()


def generated(folder, count, **options):
    """The tokens after PROMPT, their logits, and the FP8 layers."""
    llm, seen = engine(folder, skip_tokenizer_init=True, **options), []
    (model,) = llm.apply_model(lambda model: model)
    processor = getattr(model, "language_model", model).logits_processor
    processor.register_forward_hook(lambda *call: seen.append(call[-1][0].tolist()))
    greedy = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
    (result,) = llm.generate({"prompt_token_ids": PROMPT}, greedy)
    return list(result.outputs[0].token_ids), seen, fp8_layers(model)


def served(folder, **options):
    _, (logits,), layers = generated(folder, 1, **options)
    return logits, layers


def assert_same_logits(logits, model):
    expected = model(torch.tensor([PROMPT])).logits[0, -1]
    torch.testing.assert_close(torch.tensor(logits), expected, rtol=0, atol=1e-4)


def test_a_saved_mixture_of_experts_gives_the_logits_that_it_gave_before(tmp_path):
    model = fp8kit.quantize_model(tiny_moe(), skip=["o_proj"])
    fp8kit.save_pretrained(model, tmp_path)
    logits, layers = in_new_process(served, tmp_path)
    assert [name.split(".", 3)[3] for name in layers] == [
        "self_attn.qkv_proj",
        "mlp.experts.routed_experts",
    ]
    assert_same_logits(logits, model)


def test_a_16_bit_model_is_quantised_as_quantize_model_does_it(tmp_path):
    model, settings = tiny_moe(), {"recipe": "weight_only", "skip": ["o_proj"]}
    model.save_pretrained(tmp_path)
    overrides = {"quantization_config": {"quant_method": "fp8kit", **settings}}
    logits, layers = in_new_process(served, tmp_path, hf_overrides=overrides)
    assert [plan.recipe.input_block for plan in layers.values()] == [None, None]
    assert_same_logits(logits, fp8kit.quantize_model(model, **settings))


def test_a_shared_experts_gate_is_left_as_vllm_needs_it(tmp_path):
    torch.manual_seed(0)
    model = fp8kit.quantize_model(tiny_qwen3_next())
    fp8kit.save_pretrained(model, tmp_path)
    assert_same_logits(in_new_process(served, tmp_path)[0], model)


def test_extra_weights_beside_the_model_are_not_taken_for_a_shard(tmp_path):
    model = fp8kit.quantize_model(tiny_moe())
    save_file({"lm_head.weight": torch.ones(128, 64)}, tmp_path / "old_head.safetensors")
    fp8kit.save_pretrained(model, tmp_path)
    assert_same_logits(in_new_process(served, tmp_path)[0], model)


def refusal(function, folder):
    """As text, because vLLM's errors cannot be pickled."""
    with pytest.raises(ValueError, match="fp8kit") as raised:
        function(folder)
    return str(raised.value)


@pytest.mark.filterwarnings("ignore:Only fp8kit loads")
@pytest.mark.parametrize("convention", ["compressed-tensors", "fp8"])
def test_stacks_of_experts_are_refused_with_the_plugin_and_without(tmp_path, convention):
    sizes = SIZES | {"intermediate_size": 128}
    config = transformers.GraniteMoeConfig(**sizes, num_local_experts=2, num_experts_per_tok=2)
    model = fp8kit.quantize_model(transformers.GraniteMoeForCausalLM(config), recipe="blockwise")
    fp8kit.save_pretrained(model, tmp_path, convention=convention)
    stock = in_new_process(refusal, method_without_the_flag, tmp_path)
    assert f"Unknown quantization method: fp8kit-{convention}" in stock
    assert "fp8kit.from_pretrained" in in_new_process(refusal, served, tmp_path)


@pytest.mark.filterwarnings("ignore:Plain transformers does not")
def test_what_only_transformers_must_refuse_is_served(tmp_path):
    model = fp8kit.quantize_model(tiny_moe(), recipe=fp8kit.Recipe("tensor", "row"))
    fp8kit.save_pretrained(model, tmp_path, convention="fp8")
    assert in_new_process(method_without_the_flag, tmp_path)[0] == "fp8"
    assert_same_logits(in_new_process(served, tmp_path)[0], model)


def method_without_the_flag(folder):
    load_general_plugins()
    ours = {name for name in sys.modules if name.startswith("fp8kit.integrations.vllm.")}
    return EngineArgs(str(folder)).create_model_config().quantization, ours


def test_nothing_changes_without_the_flag(tmp_path):
    fp8kit.save_pretrained(fp8kit.quantize_model(tiny_moe()), tmp_path)
    method, imported = in_new_process(method_without_the_flag, tmp_path)
    assert method == "compressed-tensors"
    assert {name.rpartition(".")[2] for name in imported} == {"config", "layer_plans"}

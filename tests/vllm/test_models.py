"""Architectures that vLLM loads in ways of their own, generating against transformers."""

import sys
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import sparse_attention
import torch
import transformers
from ranks import in_new_process
from stored import CONVENTIONS, FP8
from test_engine import (
    PROMPT,
    SIZES,
    assert_same_logits,
    generated,
    served,
    tiny_gpt_oss,
    tiny_qwen3_next,
)
from twins import Twin, as_layers, as_stack, biases_apart, rewrite

import fp8kit

PROJECTIONS = r"_proj$"


def in_blocks(height, convention="fp8 block", **settings):
    """DeepSeek's form, in blocks that are small enough for a tiny weight to have several."""
    config = FP8 | {"weight_block_size": [height, 32], **settings}
    return replace(CONVENTIONS[convention], config=config, block=(height, 32), inputs=32)


def assert_generates_as(twin, folder, fp8_layers, generate=generated):
    tokens, logits, layers = in_new_process(generate, folder, 3)
    assert len(layers) == fp8_layers
    expected = twin.logits(PROMPT + tokens[:-1])[-3:]
    torch.testing.assert_close(torch.tensor(logits), expected, rtol=0, atol=1e-4)
    assert tokens == expected.argmax(1).tolist()


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("kind", "settings", "convention"),
    [
        pytest.param("Falcon", {"multi_query": True}, CONVENTIONS["fp8 block"], id="one block"),
        pytest.param("Falcon", {"multi_query": True}, in_blocks(48), id="multi-query"),
        pytest.param("Falcon", {"multi_query": False}, in_blocks(48), id="blocks across heads"),
        # Six rows of scales, which vLLM would take for those of q, k and v of two heads.
        pytest.param("Falcon", {"multi_query": False}, in_blocks(36), id="a block for each head"),
        pytest.param("Falcon", {"multi_query": False}, CONVENTIONS["mxfp8"], id="mxfp8"),
        pytest.param("Bloom", {}, in_blocks(36), id="Bloom"),
    ],
)
def test_scales_follow_the_rows_that_a_model_reorders(tmp_path, kind, settings, convention):
    sizes = {name: each for name, each in SIZES.items() if name != "head_dim"}
    config = getattr(transformers, f"{kind}Config")(**sizes, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.transformer.h[0].mlp.dense_4h_to_h.weight.data.zero_()  # the two Blooms' GELUs differ
    twin = Twin(model, tmp_path, convention, "query_key_value")
    assert_generates_as(twin, tmp_path, 1)


def tiny_sparse(kind, **settings):
    """Each token attends to the three that the indexer picks."""
    sizes = {name: each for name, each in SIZES.items() if name != "head_dim"}
    sizes |= {"num_hidden_layers": 2, "num_key_value_heads": 2}
    config = getattr(transformers, f"{kind}Config")(
        **sizes, first_k_dense_replace=1, n_routed_experts=4, num_experts_per_tok=2, n_group=1,
        topk_group=1, moe_intermediate_size=32, q_lora_rank=32, kv_lora_rank=32, v_head_dim=16,
        qk_nope_head_dim=16, qk_rope_head_dim=8, index_head_dim=48, index_n_heads=16, index_topk=3,
        rms_norm_eps=1e-6, topk_method="noaux_tc", scoring_func="sigmoid", **settings,
    )  # fmt: skip
    return transformers.AutoModelForCausalLM.from_config(config)


def generated_sparsely(*arguments):
    sparse_attention.install()
    return generated(*arguments)


DEEPSEEK = partial(tiny_sparse, "DeepseekV32")
GLM = partial(tiny_sparse, "GlmMoeDsa", indexer_rope_interleave=True)
LATENT = r"(?<!weights)_proj(_with_mqa)?$|wq_b"


@pytest.mark.parametrize(
    ("build", "convention", "stored"),
    [
        (DEEPSEEK, in_blocks(32, "fp8 ue8m0", scale_fmt="ue8m0"), f"{LATENT}|wk"),
        (GLM, in_blocks(32), f"{LATENT}|wk"),
        (GLM, CONVENTIONS["compressed-tensors"], f"{LATENT}|wk|weights_proj"),
        (DEEPSEEK, CONVENTIONS["16 bits"], LATENT),
        (GLM, CONVENTIONS["16 bits"], LATENT),
    ],
    ids=["DeepSeek-V3.2", "GLM-5", "all of an indexer", "DeepSeek-V3.2 on load", "GLM-5 on load"],
)
def test_models_with_an_indexer_generate(tmp_path, build, convention, stored):
    twin = Twin(build(), tmp_path, convention, stored, wide="wk|weights_proj|kv_b_proj")
    assert_generates_as(twin, tmp_path, 15, generated_sparsely)


def test_a_shared_experts_gate_that_is_stored_in_fp8_is_decoded(tmp_path):
    model, convention = tiny_qwen3_next(), CONVENTIONS["compressed-tensors"]
    twin = Twin(model, tmp_path, convention, "_proj$|shared_expert_gate", wide="shared_expert_gate")
    assert_generates_as(twin, tmp_path, 5)


def tiny_llama4(is_multimodal=False):
    config = transformers.Llama4TextConfig(
        **SIZES | {"num_attention_heads": 4}, intermediate_size_mlp=96, num_local_experts=4,
        attn_temperature_tuning=False, pad_token_id=0,
    )  # fmt: skip
    if not is_multimodal:
        return transformers.Llama4ForCausalLM(config)
    vision = transformers.Llama4VisionConfig(
        hidden_size=32, intermediate_size=128, num_hidden_layers=1, num_attention_heads=1,
        vision_output_dim=32, projector_input_dim=32, projector_output_dim=32, image_size=28,
    )  # fmt: skip
    config = transformers.Llama4Config(text_config=config, vision_config=vision)
    return transformers.Llama4ForConditionalGeneration(config)


@pytest.mark.parametrize(
    ("convention", "stacks"),
    [
        pytest.param(CONVENTIONS["16 bits"], as_stack, id="on load"),
        pytest.param(CONVENTIONS["compressed-tensors"], as_layers, id="Meta's"),
        pytest.param(CONVENTIONS["mxfp8, MiniMax's"], as_stack, id="mxfp8"),
        pytest.param(in_blocks(48), as_layers, id="blocks across heads"),
        pytest.param(
            replace(in_blocks(32), names=("weight_scale",)), as_stack, id="a block for each head"
        ),
    ],
)
def test_llama_4_generates(tmp_path, convention, stacks):
    twin = Twin(tiny_llama4(), tmp_path, convention, PROJECTIONS, stacks=stacks)
    assert_generates_as(twin, tmp_path, 5)


def generated_without_images(*arguments):
    # It needs torchvision, which would have to be built for this very PyTorch.
    sys.modules["transformers.models.llama4.image_processing_llama4"] = mock.Mock()
    return generated(*arguments, language_model_only=True)


def test_modelopts_multimodal_llama_4_generates(tmp_path):
    twin = Twin(tiny_llama4(True), tmp_path, CONVENTIONS["modelopt"], "language.*_proj$")
    assert_generates_as(twin, tmp_path, 5, generated_without_images)


@pytest.mark.parametrize(
    ("convention", "parts"),
    [
        pytest.param(CONVENTIONS["16 bits"], None, id="on load"),
        pytest.param(CONVENTIONS["modelopt"], None, id="ModelOpt's"),
        pytest.param(CONVENTIONS["quark, dynamic"], ["gate_up_proj"], id="Quark's"),
        pytest.param(in_blocks(32), ["gate_proj", "up_proj"], id="gate and up apart"),
    ],
)
def test_gpt_oss_generates(tmp_path, convention, parts):
    stacks = partial(as_layers, interleaved=True, apart=len(parts) == 2) if parts else as_stack
    twin = Twin(tiny_gpt_oss(), tmp_path, convention, PROJECTIONS, stacks=stacks)
    rewrite(tmp_path, None, partial(biases_apart, parts))
    assert_generates_as(twin, tmp_path, 3)


@pytest.mark.filterwarnings("ignore:Only fp8kit loads", "ignore:Plain transformers does not")
@pytest.mark.parametrize(
    ("build", "settings", "convention"),
    [
        (tiny_gpt_oss, {"recipe": "rowwise"}, "compressed-tensors"),
        (tiny_gpt_oss, {"recipe": "blockwise"}, "fp8"),
        (tiny_llama4, {"recipe": "rowwise"}, "compressed-tensors"),
    ],
    ids=["gpt-oss by row", "gpt-oss in blocks", "Llama 4"],
)
def test_what_fp8kit_saved_gives_the_logits_that_it_gave_before(
    tmp_path, build, settings, convention
):
    model = fp8kit.quantize_model(build().eval(), **settings)
    fp8kit.save_pretrained(model, tmp_path, convention=convention)
    assert_same_logits(in_new_process(served, tmp_path)[0], model)

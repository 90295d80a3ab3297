"""MX checkpoints, gpt-oss's stacks and torchao's names, in vLLM's own models."""

import json

import pytest
import torch
import transformers
from layers import EXPERTS, HIDDEN, TOKENS, in_vllm, quant_config, route
from ranks import in_new_process
from safetensors.torch import load_file, save_file
from stored import assert_matches, random_fp4
from test_engine import SIZES, assert_same_logits, method_without_the_flag, served, tiny_moe
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.models.gpt_oss import GptOssModel, GptOssRoutedExperts

import fp8kit

MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}
PREFIX = "layers.0.mlp.experts"


def rewrite(folder, settings, change):
    """`change` gives the tensors that take the place of each."""
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        tensors |= change(name, tensor.clone())
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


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


def test_mx_scales_follow_the_rows_that_a_model_reorders(tmp_path):
    torch.manual_seed(0)
    sizes = {key: each for key, each in SIZES.items() if key != "head_dim"}
    config = transformers.FalconConfig(**sizes, multi_query=False)
    model = fp8kit.quantize_model(transformers.FalconForCausalLM(config).eval(), recipe="mxfp8")
    fp8kit.save_pretrained(model, tmp_path)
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


def random_stack(name, experts, rows, columns):
    """As gpt-oss stores it, and its values as [E, N, K]."""
    blocks, values = random_fp4(experts, rows, columns // 32, 32)
    scales = torch.randint(119, 124, blocks.shape[:-1], dtype=torch.uint8)
    values = values * 2.0 ** (scales[..., None] - 127.0)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, values.flatten(2)


def test_gpt_oss_is_served(tmp_path):
    torch.manual_seed(0)
    sizes = SIZES | {"head_dim": 64, "layer_types": ["full_attention"]}
    config = transformers.GptOssConfig(**sizes, num_local_experts=3, num_experts_per_tok=2)
    model = transformers.GptOssForCausalLM(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(std=0.2)
    model.save_pretrained(tmp_path)

    def packed(name, tensor):
        if not name.endswith("_proj"):
            return {name: tensor}
        tensors, values = random_stack(name, *tensor.mT.shape)
        model.get_parameter(name).copy_(values.mT)
        return tensors

    rewrite(tmp_path, MXFP4, packed)
    logits, layers = in_new_process(served, tmp_path)
    assert list(layers) == ["model.layers.0.mlp.experts.routed_experts"]
    assert_same_logits(logits, model)


def gpt_oss_experts_match(expert_parallel):
    inner, tensors, values = 128, {}, []
    for name, shape in (("gate_up_proj", (2 * inner, HIDDEN)), ("down_proj", (HIDDEN, inner))):
        stored, weight = random_stack(f"{PREFIX}.{name}", EXPERTS, *shape)
        tensors |= stored | {f"{PREFIX}.{name}_bias": (bias := torch.randn(EXPERTS, shape[0]))}
        values.append((weight.double(), bias))
    x, logits = torch.randn(TOKENS, HIDDEN), torch.randn(TOKENS, EXPERTS)
    with in_vllm(expert_parallel):
        config = quant_config(MXFP4)
        experts = FusedMoEFactory(
            EXPERTS, 2, HIDDEN, inner, quant_config=config, prefix=PREFIX, has_bias=True,
            activation="swigluoai", custom_routing_function=route,
            routed_experts_cls=GptOssRoutedExperts,
        )  # fmt: skip
        parameters = dict(experts.named_parameters(PREFIX))
        for name, tensor in config.get_checkpoint_weight_mapper().apply(tensors.items()):
            assert GptOssModel._try_load_streamed_expert(name, tensor, parameters, set())
        experts.routed_experts.quant_method.process_weights_after_loading(experts.routed_experts)
        found = experts(x, logits)

    (first, first_bias), (second, second_bias) = values
    product = x.double() @ first.mT + first_bias[:, None]
    gate, up = product[..., ::2].clamp(max=7), product[..., 1::2].clamp(-7, 7)
    results = (gate * (1.702 * gate).sigmoid() * (up + 1)) @ second.mT + second_bias[:, None]
    weights, ids = route(x, logits, 2, False)
    weights = torch.zeros(TOKENS, EXPERTS).scatter(1, ids.long(), weights)
    assert_matches(found, (results * weights.T[..., None]).sum(0))


@pytest.mark.parametrize("expert_parallel", [False, True])
def test_gpt_osss_experts_are_cut_among_ranks(two_ranks, expert_parallel):
    two_ranks(gpt_oss_experts_match, expert_parallel)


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

import copy
import json

import accelerate
import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import fp8kit
from fp8kit import QTensor, conversion_report, dequantize_model, merge_adapters, quantize_model
from fp8kit.check.oracles import oracle
from fp8kit.models.changed_weights import requantize
from tests.support import E4M3, assert_close, assert_same, each_format, random_operand
from tests.support.moe import build, experts_of, logits, tokens_for

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out is set to")

STACKS = ["experts.gate_up_proj", "experts.down_proj"]
ADAPTERS = {
    "lora": ("llama", {"target_modules": "all-linear"}),
    "dora": ("llama", {"target_modules": ["v_proj", "down_proj"], "use_dora": True}),
    "conv1d": ("gpt2", {"target_modules": ["c_proj"], "use_dora": True}),
    "parameter": ("llama", {"target_modules": ["q_proj"], "target_parameters": ["v_proj.weight"]}),
    "experts": ("mixtral", {"target_modules": ["v_proj"], "target_parameters": STACKS}),
    "transposed": ("gpt_oss", {"target_modules": [], "target_parameters": STACKS}),
}
each_adapter = pytest.mark.parametrize("kind", ADAPTERS)


def adapted(base, kind="lora", size=0.02):
    """With the same random adapter each time."""
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, **ADAPTERS[kind][1])).eval()
    generator = torch.Generator().manual_seed(1)
    for name, parameter in sorted(model.named_parameters()):
        if "lora_A" in name or "lora_B" in name:
            values = torch.randn(parameter.shape, generator=generator)
            parameter.data.copy_(values * (size if "lora_B" in name else 0.1))
    return model


def frozen_and_float(kind, recipe="weight_only", device="cpu"):
    """A frozen model, and a float one with the values of its codes, which the oracle decodes."""
    plain = build(ADAPTERS[kind][0], device)
    frozen = quantize_model(copy.deepcopy(plain), recipe=recipe)
    for entry in conversion_report(frozen).converted:
        values = oracle.values(frozen.get_submodule(entry.module).qweight_of(entry.weight))
        is_transposed = kind == "conv1d" or (kind == "transposed" and values.ndim == 3)
        plain.get_parameter(entry.name).data.copy_(values.mT if is_transposed else values)
    return frozen, plain


def loss_of(model):
    return model(tokens_for(model), labels=tokens_for(model), use_cache=False).loss


def gradients(model):
    model.zero_grad()
    loss_of(model).backward()
    return {name: each.grad for name, each in model.named_parameters() if each.requires_grad}


@each_adapter
@pytest.mark.parametrize(("recipe", "tolerance"), [("weight_only", 1e-4), ("rowwise", 0.1)])
def test_gradients_are_those_of_the_float_model(default_device, kind, recipe, tolerance):
    frozen, plain = frozen_and_float(kind, recipe, default_device)
    actual, expected = gradients(adapted(frozen, kind)), gradients(adapted(plain, kind))
    assert actual.keys() == expected.keys()
    if default_device != "cpu":  # float32 inputs may be multiplied in 16 bits there
        tolerance = max(tolerance, 0.02)
    for name, gradient in expected.items():
        assert gradient.any()
        assert_close(actual[name], gradient.double(), tolerance)


def test_a_layers_gradients_match_the_oracle(fast_device):
    model = adapted(quantize_model(build("llama", fast_device)))
    layer = model.base_model.model.model.layers[0].mlp.up_proj
    x, grad = torch.randn(9, 32, device=fast_device), torch.randn(9, 24, device=fast_device)
    a, b = layer.lora_A.default.weight, layer.lora_B.default.weight
    y = layer(x.requires_grad_())
    actual = y.detach(), *torch.autograd.grad(y, [x, a, b], grad)

    weight, dtype = oracle.values(layer.base_layer.qweight).cpu(), layer.base_layer.qweight.dtype
    x, a, b, grad = (each.detach().cpu().double() for each in (x, a, b, grad))
    y = oracle.quantized_values(x, dtype, 1, 32) @ weight.T + 2 * x @ a.T @ b.T  # alpha / r is 2
    expected = y, grad @ (weight + 2 * b @ a), 2 * (grad @ b).T @ x, 2 * grad.T @ x @ a.T
    for each, wanted in zip(actual, expected, strict=True):
        assert_close(each, wanted)


@pytest.mark.parametrize("kind", ["lora", "experts"])
def test_the_loss_falls_and_the_adapter_saves_and_loads(default_device, kind, tmp_path):
    base = quantize_model(build(ADAPTERS[kind][0], default_device).bfloat16())
    model = adapted(copy.deepcopy(base), kind, size=0)
    optimizer, first = torch.optim.Adam(model.parameters(), 0.02), loss_of(model).item()
    for _ in range(8):
        gradients(model)
        optimizer.step()
    assert loss_of(model).item() < first - 0.15
    model.save_pretrained(tmp_path)
    with model.disable_adapter():
        assert_same(logits(model), logits(base))
    assert_same(logits(peft.PeftModel.from_pretrained(base, tmp_path)), logits(model))


@pytest.mark.parametrize("kind", ["lora", "experts"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_changes_no_gradient(kind, reentrant):
    model = adapted(quantize_model(build(ADAPTERS[kind][0])), kind).train()
    expected = gradients(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    torch.testing.assert_close(gradients(model), expected, rtol=0, atol=0)


@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "w1", "w2", "w3"]])
def test_peft_finds_the_same_targets_as_in_the_float_model(targets):
    found = [
        peft.get_peft_model_state_dict(
            peft.get_peft_model(each, peft.LoraConfig(target_modules=targets))
        ).keys()
        for each in frozen_and_float("experts")
    ]
    assert found[0] == found[1]


def test_a_frozen_layer_lists_its_float_weight_to_nothing_but_pefts_search():
    model = quantize_model(build("llama"))
    config = peft.LoraConfig(target_modules=["v_proj"], target_parameters=["v_proj.weight"])
    layer = model.model.layers[0].self_attn.v_proj
    with pytest.raises(ValueError, match="not also targeted with `target_modules`"):
        peft.get_peft_model(model, config)
    assert list(dict(layer.named_parameters(recurse=False))) == ["weight_data"]


def test_replicated_layers_share_their_codes():
    config = peft.LoraConfig(target_modules=["v_proj"], layer_replication=[(0, 1), (0, 1)])
    frozen, plain = (peft.get_peft_model(each, config) for each in frozen_and_float("lora"))
    first, second = (each.mlp.up_proj for each in frozen.base_model.model.model.layers)
    assert first.weight_data is second.weight_data
    torch.testing.assert_close(loss_of(frozen), loss_of(plain))


@each_adapter
@pytest.mark.parametrize("route", ["merge_and_unload", "merge_adapter"])
@pytest.mark.parametrize("safe_merge", [False, True])
def test_pefts_own_merges_raise_and_name_the_way(kind, route, safe_merge):
    model = adapted(frozen_and_float(kind)[0], kind)
    expected = logits(model)
    with pytest.raises(RuntimeError, match=r"fp8kit\.merge_adapters"):
        getattr(model, route)(safe_merge=safe_merge)
    assert_same(logits(model), expected)
    torch.testing.assert_close(logits(merge_adapters(model)), expected)


@each_adapter
@pytest.mark.parametrize(
    "merge", [merge_adapters, lambda m: dequantize_model(m).merge_and_unload()]
)
def test_a_merge_into_float_weights_equals_pefts_on_the_float_model(kind, merge):
    frozen, plain = frozen_and_float(kind)
    merged, expected = merge(adapted(frozen, kind)), adapted(plain, kind).merge_and_unload()
    assert merged is frozen
    torch.testing.assert_close(logits(merged), logits(expected))
    torch.testing.assert_close(dequantize_model(merged).state_dict(), expected.state_dict())


@each_adapter
def test_a_merge_in_fp8_keeps_a_small_adapter_on_average(default_device, kind):
    got, wanted = [], []
    for recipe in ("rowwise", "tensorwise", "blockwise"):  # together, for a steadier average
        frozen, plain = frozen_and_float(kind, recipe, default_device)
        report, before = conversion_report(frozen), copy.deepcopy(plain.state_dict())
        merge_adapters(adapted(frozen, kind, size=6e-4), keep_fp8=True)
        assert conversion_report(frozen) == report
        exact = adapted(plain, kind, size=6e-4).merge_and_unload()
        for changes, model in ((got, dequantize_model(frozen)), (wanted, exact)):
            after = model.state_dict()
            changes += [(after[key] - before[key]).flatten() for key in before]
    got, wanted = torch.cat(got), torch.cat(wanted)
    assert (got @ wanted / (wanted @ wanted)).item() == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("recipe", ["tensorwise", "blockwise"])
def test_a_loaded_model_is_tuned_merged_in_fp8_and_saved(recipe, tmp_path):
    fp8kit.save_pretrained(quantize_model(build("mixtral"), recipe=recipe), tmp_path / "base")
    model = adapted(fp8kit.from_pretrained(tmp_path / "base"), "experts", size=0.2)
    expected = logits(model)
    merged = merge_adapters(model, keep_fp8=True)
    assert oracle.relative_error(logits(merged), expected.double()) < 0.1
    fp8kit.save_pretrained(merged, tmp_path / "merged")
    loaded = fp8kit.from_pretrained(tmp_path / "merged")
    assert_same(experts_of(loaded).gate_up_proj + 0, experts_of(merged).gate_up_proj + 0)


def test_a_loaded_model_merged_into_float_weights_is_an_ordinary_one(tmp_path):
    fp8kit.save_pretrained(quantize_model(build("llama")), tmp_path / "base")
    merged = merge_adapters(adapted(fp8kit.from_pretrained(tmp_path / "base")))
    merged.save_pretrained(tmp_path / "merged")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert_same(logits(loaded), logits(merged))


def share_kept(model, before, exact):
    """How much of the change from `before` to `exact` a frozen model has."""
    after = dequantize_model(model).state_dict()
    got, wanted = (
        torch.cat([(each[key] - before[key]).flatten() for key in before])
        for each in (after, exact)
    )
    return (got @ wanted / (wanted @ wanted)).item()


def reloaded(model, folder):
    model.save_pretrained(folder)
    assert json.loads((folder / "config.json").read_text())["fp8kit_dequantized"] is True
    return type(model).from_pretrained(folder)


def dequantize_and_merge(model):
    return dequantize_model(model).merge_and_unload()


@pytest.mark.parametrize("kind", ["lora", "conv1d", "experts", "transposed"])
@pytest.mark.parametrize("merge", [merge_adapters, dequantize_and_merge])
@pytest.mark.parametrize("is_saved", [False, True])
def test_quantising_a_merged_model_again_keeps_the_adapter(kind, merge, is_saved, tmp_path):
    frozen, plain = frozen_and_float(kind, "rowwise")
    merged = dequantize_model(merge(adapted(frozen, kind, size=6e-4)))
    exact = copy.deepcopy(merged.state_dict())
    model = quantize_model(reloaded(merged, tmp_path) if is_saved else merged)
    assert not hasattr(model.config, "fp8kit_dequantized")
    assert share_kept(model, plain.state_dict(), exact) == pytest.approx(1, abs=0.25)


def test_a_small_change_between_dequantising_and_quantising_is_kept():
    model = dequantize_model(quantize_model(nn.Linear(256, 256)))
    before = copy.deepcopy(model.state_dict())
    model.weight.data += 1e-4 * torch.randn(256, 256)
    exact = copy.deepcopy(model.state_dict())
    assert share_kept(quantize_model(model), before, exact) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("change", [lambda weight: weight, nn.init.normal_])
def test_weights_that_are_unchanged_or_wholly_new_are_rounded_to_nearest(change):
    model = dequantize_model(quantize_model(nn.Linear(256, 256, dtype=torch.bfloat16)))
    expected = fp8kit.quantize(change(model.weight.data))
    assert_same(oracle.values(quantize_model(model).qweight), oracle.values(expected))


def test_a_merged_layer_that_was_skipped_once_keeps_its_adapter_later():
    base = quantize_model(nn.Sequential(nn.Linear(256, 256)))
    before = dequantize_model(copy.deepcopy(base)).state_dict()
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["0"]))
    nn.init.normal_(base[0].lora_B.default.weight, std=1e-3)
    with pytest.warns(UserWarning, match="no layer to convert"):
        merged = quantize_model(merge_adapters(model), skip="0")
    exact = copy.deepcopy(merged.state_dict())
    assert share_kept(quantize_model(merged), before, exact) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    ("name", "saved"), [("llama", "down_proj"), ("llama", "mlp"), ("mixtral", "experts")]
)
def test_frozen_layers_in_modules_to_save_train_their_weights(name, saved, tmp_path):
    frozen, plain = frozen_and_float("lora" if name == "llama" else "experts")
    config = peft.LoraConfig(target_modules=["v_proj"], modules_to_save=[saved])
    model, twin = (peft.get_peft_model(copy.deepcopy(each), config) for each in (frozen, plain))
    actual, expected = (
        {key: grad for key, grad in gradients(each).items() if "modules_to_save" in key}
        for each in (model, twin)
    )
    torch.testing.assert_close(actual, expected)
    torch.optim.SGD(model.parameters(), 1).step()
    model.save_pretrained(tmp_path)
    assert_same(logits(peft.PeftModel.from_pretrained(frozen, tmp_path)), logits(model))


def test_an_adapter_whose_copy_was_stored_frozen_still_loads(tmp_path):
    frozen, _ = frozen_and_float("lora")
    config = peft.LoraConfig(
        target_modules=["v_proj"], modules_to_save=["down_proj"], init_lora_weights=False
    )
    model = peft.get_peft_model(copy.deepcopy(frozen), config)
    model.save_pretrained(tmp_path)
    state = safetensors.torch.load_file(file := tmp_path / "adapter_model.safetensors")
    state = {key: each.clone() for key, each in state.items() if "down_proj.weight" not in key}
    for key, each in frozen.state_dict().items():  # as fp8kit 0.1.0 wrote them
        if "down_proj.weight_" in key:
            state[f"base_model.model.{key}"] = each
    safetensors.torch.save_file(state, file)
    assert_same(logits(peft.PeftModel.from_pretrained(frozen, tmp_path)), logits(model))


def test_a_change_below_half_a_step_is_right_on_average_and_repeatable():
    old = QTensor(torch.ones(100, 100).to(E4M3), torch.ones(()), "tensor")
    values = oracle.values(requantize(old, torch.full((100, 100), 1.03)))
    assert values.unique().tolist() == [1, 1.125]
    assert values.mean().item() == pytest.approx(1.03, abs=0.002)
    assert_same(oracle.values(requantize(old, torch.full((100, 100), 1.03))), values)


@each_format
def test_unchanged_values_stay_exact_and_no_value_saturates(dtype):
    old = fp8kit.quantize(oracle.values(random_operand((4, 200))).float(), dtype)
    old.data[3], old.scale[3] = 0, 1
    values = oracle.values(old).float()
    values[1, 0], values[3] = 3 * values[1].abs().max(), 1e-9
    new = requantize(old, values)
    assert_same(new.scale[:3] / old.scale[:3], [[1], [4], [1]])
    assert_same(oracle.values(new)[::2], oracle.values(old)[::2])
    torch.testing.assert_close(
        oracle.values(new)[1::2, 0].float(), values[1::2, 0], rtol=0.25, atol=0
    )


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, ValueError, r"up_proj\.lora_A\.default\.weight must be finite"),
        ({"adapter_names": ["other"]}, ValueError, r"some of \['default'\]; got \['other'\]"),
        ({"adapter_names": "default"}, TypeError, "must be a list"),
        ({"model": nn.Linear(2, 2)}, TypeError, "must be a PeftModel"),
    ],
)
def test_a_refused_merge_changes_nothing(options, error, message):
    model = adapted(quantize_model(build("llama")))
    model.base_model.model.model.layers[0].mlp.up_proj.lora_A.default.weight.data[0, 0] = torch.nan
    before = conversion_report(model)
    with pytest.raises(error, match=message):
        merge_adapters(**{"model": model} | options)
    assert conversion_report(model) == before


def test_only_the_named_adapters_are_merged_and_other_layers_stay_fp8():
    model = adapted(frozen_and_float("lora")[0])
    model.add_adapter("other", peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    model.set_adapter("other")
    expected = logits(model)
    model.set_adapter("default")
    merged = merge_adapters(model, adapter_names=["other"])
    torch.testing.assert_close(logits(merged), expected)
    assert len(conversion_report(merged).converted) == 6


@pytest.mark.parametrize(
    "config",
    [
        peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[], init_ia3_weights=False),
        peft.LoHaConfig(target_modules=["v_proj"], init_weights=False),
    ],
    ids=["ia3", "loha"],
)
def test_other_kinds_of_adapter_merge_and_unload(config):
    base = frozen_and_float("lora")[0]
    model = peft.get_peft_model(copy.deepcopy(base), config).eval()
    expected = logits(model)
    assert_same(logits(copy.deepcopy(model).unload()), logits(base))
    with pytest.raises(RuntimeError, match=r"fp8kit\.merge_adapters"):
        model.merge_adapter()
    torch.testing.assert_close(logits(merge_adapters(model)), expected)


@each_adapter
def test_converting_a_peft_model_leaves_its_adapters_trainable(kind, forget_patches):
    frozen, plain = frozen_and_float(kind)
    model = adapted(plain, kind)
    forget_patches()
    actual = gradients(quantize_model(model, recipe="weight_only"))
    assert len(conversion_report(model).converted) == len(conversion_report(frozen).converted)
    torch.testing.assert_close(actual, gradients(adapted(frozen, kind)))


@pytest.mark.parametrize("use", [logits, merge_adapters])
def test_target_parameters_on_a_frozen_conv1d_is_refused(use):
    config = peft.LoraConfig(target_modules=[], target_parameters=["attn.c_proj.weight"])
    with pytest.raises(ValueError, match="Name the layer in target_modules"):
        use(peft.get_peft_model(quantize_model(build("gpt2")), config))


def test_a_model_prepared_for_kbit_training_merges_into_float32():
    base = peft.prepare_model_for_kbit_training(frozen_and_float("lora")[0].bfloat16())
    model = adapted(base)
    expected = logits(model)
    torch.testing.assert_close(logits(merge_adapters(model)), expected)


def test_a_model_prepared_for_kbit_training_takes_an_adapter_on_a_parameter():
    base = peft.prepare_model_for_kbit_training(frozen_and_float("lora")[0].bfloat16())
    without, model = logits(base), adapted(base, "parameter")
    change = logits(model) - without
    # PEFT rounds the adapter's product to the bfloat16 that the frozen weight still reports.
    assert_close(change, (logits(merge_adapters(model)) - without).double(), 2**-8)


def test_a_model_with_a_frozen_head_that_was_tied_merges():
    base = build("gpt2")
    model = adapted(quantize_model(base, recipe="weight_only", convert_head=True), "conv1d")
    expected = logits(model)
    torch.testing.assert_close(logits(merge_adapters(model)), expected)


def test_an_offloaded_model_is_reported_on_but_not_merged():
    base = quantize_model(build("llama"))
    report = conversion_report(base)
    base = accelerate.cpu_offload(base, torch.device("cpu"))
    assert conversion_report(base) == report
    with pytest.raises(ValueError, match="weight_data is offloaded"):
        merge_adapters(peft.get_peft_model(base, peft.LoraConfig()))


def test_a_state_dict_with_frozen_adapters_still_loads():
    source, target = (quantize_model(adapted(build("llama"))) for _ in range(2))
    layers = [model.base_model.model.model.layers[0].mlp.up_proj for model in (source, target)]
    layers[0].lora_A.default = fp8kit.nn.Linear.from_float(layers[0].lora_A.default)
    target.load_state_dict(source.state_dict())
    expected = oracle.values(layers[0].lora_A.default.qweight)
    assert_same(layers[1].lora_A.default.weight.detach(), expected)


def test_an_adapter_that_is_frozen_in_mxfp8_loads_as_its_values():
    source, target = (quantize_model(adapted(build("llama"))) for _ in range(2))
    adapters = source.base_model.model.model.layers[0].mlp.up_proj.lora_A
    expected = oracle.microscaled_values(adapters.default.weight.detach(), torch.float8_e4m3fn)
    adapters.default = fp8kit.nn.Linear.from_float(
        adapters.default, recipe="mxfp8", dtype=torch.float8_e4m3fn
    )
    target.load_state_dict(source.state_dict())
    key = "base_model.model.model.layers.0.mlp.up_proj.lora_A.default.weight"
    assert_same(target.get_parameter(key).detach(), expected.float())


def test_a_frozen_adapter_with_unknown_blocks_is_not_passed_over():
    source, target = (quantize_model(adapted(build("llama"))) for _ in range(2))
    adapters = source.base_model.model.model.layers[0].mlp.up_proj.lora_A
    recipe = fp8kit.Recipe((1, 8), (1, 8))
    adapters.default = fp8kit.nn.Linear.from_float(adapters.default, recipe=recipe)
    state = source.state_dict()
    target.load_state_dict(state)
    key = "base_model.model.model.layers.0.mlp.up_proj.lora_A.default.weight"
    assert_same(target.get_parameter(key).detach(), oracle.values(adapters.default.qweight))
    del state[key]  # its recipe
    with pytest.raises(ValueError, match=r"lora_A\.default\.weight_scale must be scaled as in"):
        target.load_state_dict(state, strict=False)

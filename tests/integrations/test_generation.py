import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers
import triton

import fp8kit
from fp8kit.check.oracles import attention_oracle
from fp8kit.integrations.transformers.generation import families, session, steps, warm_up
from fp8kit.integrations.transformers.generation.cache_layers import StoredLayer
from tests.support import RECIPES
from tests.support.decoders import (
    FAMILIES,
    cache_of,
    generate,
    language_model,
    logits_error,
    prompts,
)
from tests.support.saved_models import llama, save

FUSED, CACHE, GRAPH = "fused decoding", "FP8 KV cache", "replayed steps"
each_family = pytest.mark.parametrize("family", FAMILIES)


def reasons(model):
    return {each.feature: each.reason for each in fp8kit.conversion_report(model).features}


@pytest.fixture(autouse=True)
def short_warm_up(request, monkeypatch):
    if "compile_nothing" not in request.node.name:
        monkeypatch.setattr(warm_up, "_SHAPES", ())


@pytest.fixture
def unrounded(monkeypatch):
    """Prepares a float model so that nothing is rounded, and it must equal the model's own code."""
    exact = attention_oracle.attention
    monkeypatch.setattr(
        steps, "attention", lambda q, *rest, **own: exact(q, *rest, **own).to(q.dtype)
    )
    return lambda model: fp8kit.prepare_generation(copy.deepcopy(model), kv_cache=None)


def test_every_family_is_tested():
    tested = {type(language_model(each).model).__name__ for each in FAMILIES}
    assert tested == set(families.FAMILIES)


@each_family
def test_the_fused_decoder_computes_what_the_model_does(unrounded, default_device, family):
    model, inputs = (
        unrounded(language_model(family, default_device)),
        prompts(13, 4, device=default_device),
    )
    assert logits_error(model, inputs, generate(model, inputs, 8)) < 1e-4
    assert reasons(model)[FUSED] is None


@each_family
def test_a_quantised_model_keeps_its_logits(default_device, family):
    dtype = torch.bfloat16 if default_device == "cuda" else torch.float32
    experts = {"num_experts_per_tok": 4} if family != "phimoe" else {}  # so that none is a near tie
    model = fp8kit.quantize_model(language_model(family, default_device, dtype, **experts))
    inputs = prompts(13, 4, 20, device=default_device)
    output = generate(fp8kit.prepare_generation(model), inputs)
    assert 0 < logits_error(model, inputs, output) < (0.12 if experts else 0.3)
    no_graph = None if default_device == "cuda" else "it is not on a GPU"
    assert reasons(model) == {FUSED: None, CACHE: None, GRAPH: no_graph}


@pytest.mark.parametrize("recipe", [*RECIPES, "static"])
def test_any_recipe(default_device, recipe):
    model, inputs = language_model(device=default_device), prompts(9, device=default_device)
    options = (
        {"calibration": [prompts(200, device=default_device)]}
        if recipe == "static"
        else {"recipe": recipe}
    )
    fp8kit.prepare_generation(fp8kit.quantize_model(model, **options))
    assert logits_error(model, inputs, generate(model, inputs)) < 0.12


@pytest.mark.parametrize("kv_cache", ["fp8", None])
def test_a_cache_grows_and_a_window_goes_round(default_device, kv_cache, monkeypatch):
    monkeypatch.setattr(session, "_MOST_ROOM", 3)
    model = fp8kit.prepare_generation(language_model("qwen2", default_device), kv_cache=kv_cache)
    inputs = prompts(60, 55, device=default_device)
    output = generate(model, inputs, 75)
    assert logits_error(model, inputs, output) < 0.06
    assert [each.store.layout.places for each in cache_of(output).layers] == [128, 192]


def test_the_cache_takes_little_more_than_half_of_bf16s_memory():
    model = fp8kit.prepare_generation(language_model(head_dim=128, num_hidden_layers=1))
    (layer,) = cache_of(generate(model, prompts(1024 - 2), 2)).layers
    stored = layer.store.cache.nbytes
    assert stored <= 0.54 * 2 * (layer.keys.numel() + layer.values.numel())


def test_keys_with_a_large_bias_keep_their_digits():
    """As Qwen2.5's have, in the channels that RoPE hardly turns."""
    model = language_model("qwen2", rope_parameters={"rope_type": "default", "rope_theta": 1e9})
    for layer in model.model.layers:
        layer.self_attn.k_proj.bias.view(2, 2, 16)[:, :, -2:] = 150
    inputs = prompts(20)
    assert logits_error(model, inputs, generate(fp8kit.prepare_generation(model), inputs)) < 0.06


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_k": 5, "num_return_sequences": 2},
        {"num_beams": 3},
        {"repetition_penalty": 1.5, "eos_token_id": list(range(40, 60))},
        {"prefill_chunk_size": 1},
        {"guidance_scale": 2.0},
        {"use_cache": False},
        {"cache_implementation": "static", "disable_compile": True},
        {"output_hidden_states": True},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_give_the_tokens_of_the_ordinary_way(unrounded, default_device, options):
    original, results = language_model("qwen2", default_device), []
    inputs = prompts(11, *[7] * ("guidance_scale" not in options), device=default_device)
    for model in (original, prepared := unrounded(original)):
        torch.manual_seed(1)
        results.append(generate(model, inputs, **options).sequences)
    assert torch.equal(*results)
    is_fused = next(iter(options)) in (
        "do_sample",
        "num_beams",
        "repetition_penalty",
        "prefill_chunk_size",
    )
    assert (reasons(prepared)[FUSED] is None) == is_fused


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_guessed_tokens_are_taken_back(unrounded, family):
    original, inputs = language_model(family), prompts(12)
    inputs["input_ids"][0, 6:] = inputs["input_ids"][0, :6]
    guessed = generate(unrounded(original), inputs, 10, prompt_lookup_num_tokens=3)
    assert torch.equal(guessed.sequences, generate(original, inputs, 10).sequences)


def test_embeddings_a_streamer_and_a_stopping_rule(unrounded):
    class Streamer(list):
        put, end = list.append, lambda self: None

    original, inputs, streamer = language_model(), prompts(5), Streamer()
    expected = generate(original, inputs).sequences[:, 5:8]
    embedded = original.get_input_embeddings()(inputs["input_ids"])
    rule = transformers.StoppingCriteriaList(
        [lambda tokens, _: torch.tensor([tokens.shape[1] == 3])]
    )
    output = generate(
        unrounded(original), {"inputs_embeds": embedded}, streamer=streamer, stopping_criteria=rule
    )
    assert torch.equal(output.sequences, expected)
    assert torch.equal(torch.stack(streamer[1:], 1), expected)


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
@pytest.mark.parametrize(("lengths", "is_fused"), [((3, 3), True), ((3, 1), False)])
def test_a_second_turn_goes_on_from_the_cache(default_device, family, lengths, is_fused):
    """Also if other calls came between, and if padding lies between the turns."""
    model = language_model(family, default_device, num_experts_per_tok=4)
    fp8kit.prepare_generation(fp8kit.quantize_model(model, recipe="weight_only"))
    first = prompts(14, 9, device=default_device)
    output, more = generate(model, first), prompts(*lengths, device=default_device)
    generate(model, prompts(14, 14, device=default_device))
    masks = (
        first["attention_mask"],
        torch.ones_like(output.sequences[:, 14:]),
        more["attention_mask"],
    )
    inputs = {
        "input_ids": torch.cat([output.sequences, more["input_ids"]], 1),
        "attention_mask": torch.cat(masks, 1),
    }
    for cache in (copy.deepcopy(cache_of(output)), cache_of(output)):
        assert logits_error(model, inputs, generate(model, inputs, past_key_values=cache)) < 0.06
        assert (reasons(model)[FUSED] is None) == is_fused


def test_a_cache_of_the_users_is_filled_in_place():
    model, inputs, cache = (
        fp8kit.prepare_generation(language_model()),
        prompts(6),
        transformers.DynamicCache(),
    )
    output = generate(model, inputs, past_key_values=cache)
    assert (cache.get_seq_length(), type(cache.layers[0])) == (11, StoredLayer)
    cache.batch_repeat_interleave(2)
    cache.crop(-1)
    logits = model(output.sequences[:, -2:-1].expand(2, 1), past_key_values=cache).logits[:, 0]
    assert (logits - output.logits[-1]).norm() < 0.06 * logits.norm()


def _zero_in_place(cache):
    for layer in cache.layers:
        layer.values[:, :, -5:].zero_()
    return cache


def _negate(cache):
    cache.layers[0].keys = -cache.layers[0].keys
    return cache


def _record(cache):
    cache.activate_past_recording()
    return cache


@pytest.mark.parametrize("edit", [_zero_in_place, _negate, _record, transformers.DynamicCache])
def test_changes_to_a_returned_cache_stay(unrounded, edit):
    original, inputs, more, logits = language_model("qwen2"), prompts(12), prompts(3), []
    for model in (original, unrounded(original)):
        output = generate(model, inputs)
        tokens = {"input_ids": torch.cat([output.sequences, more["input_ids"]], 1)}
        logits.append(generate(model, tokens, past_key_values=edit(cache_of(output))).logits)
    torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-4)


def test_a_window_that_only_the_cache_has_is_kept(unrounded):
    original, inputs = language_model(sliding_window=5), prompts(12)
    found, expected = (generate(each, inputs).logits for each in (unrounded(original), original))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_a_cache_is_pickled():
    cache = cache_of(generate(fp8kit.prepare_generation(language_model()), prompts(9)))
    other = pickle.loads(pickle.dumps(cache))
    assert type(other.layers[0]) is StoredLayer
    assert torch.equal(other.layers[1].keys, cache.layers[1].keys)


@pytest.mark.parametrize("family", ["qwen2", "gpt_oss"])
def test_a_float16_cache_does_not_overflow(default_device, family):
    model = language_model(family, default_device, torch.float16)
    for layer in model.model.layers:
        layer.self_attn.q_proj.bias[:] = layer.self_attn.k_proj.bias[:] = 50
    fp8kit.prepare_generation(model, kv_cache=None)
    assert generate(model, prompts(9, device=default_device)).logits[-1].isfinite().all()


def test_a_loop_of_the_users_may_change_its_mask(unrounded):
    def loop(model, input_ids, **_):
        cache, mask = transformers.DynamicCache(), torch.ones(1, 10, dtype=torch.int64)
        model(input_ids, mask[:, :9], None, cache)
        mask[:, 2:6] = 0
        return model(input_ids[:, :1], mask, None, cache).logits

    original, inputs = language_model(), prompts(9)
    models = original, unrounded(original)
    torch.testing.assert_close(
        *(each.generate(**inputs, max_new_tokens=2, custom_generate=loop) for each in models)
    )


def test_an_early_exit_gets_stores_of_its_own(unrounded, default_device):
    original, inputs = language_model(device=default_device), prompts(9, device=default_device)
    model, expected = unrounded(original), generate(original, inputs, 12).sequences
    for options in ({}, {"assistant_early_exit": 1}, {}):
        assert torch.equal(generate(model, inputs, 12, **options).sequences, expected)


def _own_attention(model, monkeypatch):
    sdpa = transformers.AttentionInterface()["sdpa"]
    transformers.AttentionInterface.register(
        "sharper", lambda module, q, *rest, **own: sdpa(module, 3 * q, *rest, **own)
    )
    model.set_attn_implementation("sharper")


def _patched_class(model, monkeypatch):
    monkeypatch.setattr(type(model.model.layers[0].mlp), "forward", lambda mlp, x: x)


def _no_head_norm(model, monkeypatch):
    model.model.layers[1].self_attn.q_norm = torch.nn.Identity().eval()


def _wrapped_embedding(model, monkeypatch):
    model.model.embed_tokens = torch.nn.Sequential(model.model.embed_tokens).eval()


@pytest.mark.parametrize(
    "change", [_own_attention, _patched_class, _no_head_norm, _wrapped_embedding]
)
def test_code_of_the_users_is_not_passed_over(change, monkeypatch):
    model, inputs = fp8kit.prepare_generation(language_model("qwen3")), prompts(9)
    change(model, monkeypatch)
    assert logits_error(model, inputs, generate(model, inputs)) < 1e-4
    assert reasons(model)[FUSED] is not None


def test_a_ring_refuses_to_go_back_to_what_it_has_lost():
    model = fp8kit.prepare_generation(language_model("mistral"))
    cache = cache_of(generate(model, prompts(200), 2))
    cache.crop(-64)
    with pytest.raises(RuntimeError, match="cannot go back from 137 tokens to 73"):
        cache.crop(-64)


def test_changed_weights_and_batches_are_followed(default_device):
    model = fp8kit.prepare_generation(language_model(device=default_device))
    with torch.inference_mode():  # what this call leaves is written to outside that mode
        generate(model, prompts(9, device=default_device))
    for change, lengths in [
        (lambda: model.model.layers[0].mlp.up_proj.weight.neg_(), (5,)),
        (lambda: setattr(model.model.layers[1].self_attn, "scaling", 0.01), (9,)),
        (lambda: fp8kit.quantize_model(model), (9,)),
        (lambda: None, (3, 70, 1)),
    ]:
        change()
        inputs = prompts(*lengths, device=default_device)
        assert logits_error(model, inputs, generate(model, inputs)) < 0.12


def test_adapters_and_hooks_are_not_passed_over(unrounded, default_device):
    model, inputs = (
        unrounded(language_model(device=default_device)),
        prompts(7, device=default_device),
    )
    settings = peft.LoraConfig(target_modules=["k_proj", "down_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(model, settings).eval()
    assert logits_error(model, inputs, generate(adapted, inputs)) < 1e-4
    assert reasons(model)[FUSED] is None
    assert reasons(model)[GRAPH] is not None
    model.model.layers[0].register_forward_hook(lambda *given: -given[2])
    assert logits_error(model, inputs, generate(adapted, inputs)) < 1e-4
    assert "layers.0 has a hook" in str(fp8kit.conversion_report(model))


def test_a_prepared_model_is_copied_pickled_and_freed(default_device, tmp_path):
    model = fp8kit.prepare_generation(fp8kit.quantize_model(language_model(device=default_device)))
    expected = generate(model, inputs := prompts(7, device=default_device)).logits[-1]
    torch.save(model, tmp_path / "model")
    for other in (copy.deepcopy(model), torch.load(tmp_path / "model", weights_only=False)):
        assert torch.equal(generate(other, inputs).logits[-1], expected)
    decoder = weakref.ref(model.model)
    del model
    gc.collect()
    assert decoder() is None


def test_threads_share_a_model(default_device):
    model = fp8kit.prepare_generation(language_model(device=default_device))
    batches = [prompts(length, device=default_device) for length in (5, 9, 7, 9)]
    expected = [generate(model, each).logits[-1] for each in batches]
    with ThreadPoolExecutor(2) as pool:
        found = pool.map(lambda each: generate(model, each).logits[-1], batches)
        assert all(map(torch.equal, found, expected))


def test_a_pipeline_uses_it(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(save(llama(), tmp_path))
    model = fp8kit.prepare_generation(language_model())
    model.fp8_features.clear()
    pipeline = transformers.pipeline("text-generation", model, tokenizer=tokenizer, device="cpu")
    pipeline("a b", max_new_tokens=2)
    assert reasons(model)[FUSED] is None


def test_another_model_keeps_working_and_is_told_what_it_lacks():
    model, inputs = language_model("gpt2"), prompts(9, 4)
    with pytest.warns(UserWarning, match="only FP8 attention: .* no fused decoder for GPT2"):
        fp8kit.prepare_generation(model)
    assert logits_error(model, inputs, generate(model, inputs)) < 0.1
    assert reasons(model)["FP8 attention"] is None
    assert "no fused decoder" in reasons(model)[CACHE]


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="kv_cache must be 'fp8' or None; got 'int8'"):
        fp8kit.prepare_generation(language_model(), kv_cache="int8")
    with pytest.raises(TypeError, match="that has `generate`; got LlamaModel"):
        fp8kit.prepare_generation(language_model().model)


def test_warming_up_changes_no_result(monkeypatch):
    model, inputs = fp8kit.prepare_generation(language_model("gemma3_text")), prompts(5)
    expected = generate(model, inputs).logits[-1]
    monkeypatch.setattr(warm_up, "_SHAPES", ((2, 3, True), (1, 5, False)))
    warm_up.warm_up(session.Session(model, model.fp8_generation, 0))
    assert torch.equal(generate(model, inputs).logits[-1], expected)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_later_calls_compile_nothing_and_keep_the_graph(family, monkeypatch):
    model = language_model(family, "cuda", torch.bfloat16, hidden_size=512, head_dim=128)
    fp8kit.prepare_generation(fp8kit.quantize_model(model))
    compiled, graphs = [], []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda fn, **_: compiled.append(fn.name)
    )
    for lengths in ((300,), (17,), (256,), (1,), (1000, 33, 7), (3000,)):
        generate(model, prompts(*lengths, device="cuda"))
        graphs.append(model.fp8_generation.spare[0][0].graph)
    assert compiled == []
    assert [each is graphs[0] for each in graphs] == [True] * 4 + [False] * 2

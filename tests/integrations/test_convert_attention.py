import copy
import pickle
import random

import pytest
import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention

import fp8kit
from fp8kit.check.oracles import attention_oracle, oracle
from fp8kit.models import attention as routing
from fp8kit.models.attention_masks import pattern_of
from tests.support import run_python
from tests.support.decoders import generate, language_model, prompts
from tests.support.diffusers_models import DENOISERS, denoise, denoiser, step

SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 97}


@pytest.fixture
def calls(monkeypatch):
    """The options of each call of `attention`, which is exact here, so that no fault hides."""
    found = []

    def exact(q, k, v, **options):
        found.append(options)
        return attention_oracle.attention(q, k, v, **options).to(q.dtype)

    monkeypatch.setattr(routing, "attention", exact)
    with torch.no_grad():
        yield found


def reasons(model):
    return [each.reason for each in fp8kit.conversion_report(model).features]


def assert_same_states(original, converted, inputs):
    expected, found = (each(**inputs)[0] for each in (original, converted))
    real = inputs["attention_mask"].bool() if inputs["attention_mask"].ndim == 2 else ...
    torch.testing.assert_close(found[real], expected[real], rtol=1e-4, atol=1e-4)


def encoder(kind, **options):
    config = transformers.AutoConfig.for_model(kind, **SMALL, intermediate_size=64, **options)
    return transformers.AutoModel.from_config(config).eval()


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen2", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("padding", ["none", "left", "right"])
def test_a_decoders_masks_and_options_reach_attention(calls, family, padding):
    original, inputs = language_model(family), prompts(20, 20 if padding == "none" else 6)
    inputs = {name: each.flip(1) if padding == "right" else each for name, each in inputs.items()}
    model = fp8kit.convert_attention(copy.deepcopy(original))
    assert_same_states(original, model, inputs)
    assert (len(calls), reasons(model)) == (2, [None, None])


@pytest.mark.parametrize(
    "options", [{}, {"cache_implementation": "static"}, {"prefill_chunk_size": 5}], ids=str
)
def test_generate_gives_the_same_tokens(calls, options):
    original, inputs = language_model("qwen2"), prompts(14, 9)
    model = fp8kit.convert_attention(copy.deepcopy(original))
    assert torch.equal(*(generate(each, inputs, **options).sequences for each in (original, model)))
    assert (len(calls), reasons(model)) == (6 if "prefill_chunk_size" in options else 2, [None] * 2)


def test_an_encoder_with_padding_and_a_skipped_layer(calls):
    original = encoder("bert")
    model = fp8kit.convert_attention(copy.deepcopy(original), skip="layer.0")
    assert_same_states(
        original, model, {name: each.flip(1) for name, each in prompts(9, 4).items()}
    )
    assert (len(calls), reasons(model)) == (1, ["named by skip", None])
    assert "Without:" in str(fp8kit.conversion_report(model))


@pytest.mark.parametrize(
    ("mask", "reason"),
    [
        (torch.tensor([[1, 1, 0, 1, 1, 1]]), "more than a causal window"),
        (torch.linspace(-1, 0, 36).view(1, 1, 6, 6), "adds a bias"),
    ],
)
def test_a_mask_that_it_cannot_express_is_served_as_before(calls, mask, reason):
    original = language_model()
    model = fp8kit.convert_attention(copy.deepcopy(original))
    assert_same_states(original, model, prompts(6) | {"attention_mask": mask})
    assert not calls
    assert all(reason in each for each in reasons(model))


def test_a_window_to_both_sides_is_not_taken_for_a_causal_one(calls):
    tokens = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep")}
    original = encoder("modernbert", local_attention=4, **tokens)
    model = fp8kit.convert_attention(copy.deepcopy(original))
    assert_same_states(original, model, prompts(12))
    assert [each is None for each in reasons(model)] == [True, False]


@pytest.mark.filterwarnings("ignore:convert_attention found no layer")
def test_a_position_bias_is_never_dropped(calls):
    config = transformers.T5Config(
        vocab_size=97, d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=2
    )
    original = transformers.T5EncoderModel(config).eval()
    model = fp8kit.convert_attention(copy.deepcopy(original))
    assert_same_states(original, model, prompts(7))
    assert not calls
    assert all(reasons(model))


def test_models_that_choose_by_the_implementations_name_still_find_it():
    model = fp8kit.convert_attention(language_model())
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_weights_that_are_asked_for_are_given(calls, family):
    model = language_model(family)
    model.set_attn_implementation("eager")
    output = fp8kit.convert_attention(model)(**prompts(6), output_attentions=True)
    assert ([each.shape[2:] for each in output.attentions], calls) == ([(6, 6)] * 2, [])


def test_a_bias_on_all_of_a_sequences_keys_hides_none(calls):
    original, inputs = encoder("bert"), prompts(6, 6)
    original.set_attn_implementation("eager")
    inputs["attention_mask"][1] = 0
    model = fp8kit.convert_attention(copy.deepcopy(original))
    torch.testing.assert_close(model(**inputs)[0], original(**inputs)[0])


def test_training_keeps_its_gradients():
    original, inputs = language_model().requires_grad_(), prompts(6)
    model = fp8kit.convert_attention(copy.deepcopy(original))
    for each in (original, model):
        each(**inputs).logits.square().sum().backward()
    assert all(
        torch.equal(a.grad, b.grad)
        for a, b in zip(original.parameters(), model.parameters(), strict=True)
    )
    assert reasons(model) == ["in a call, gradients were on"] * 2


@pytest.mark.parametrize("seed", range(40))
def test_a_masks_pattern_gives_what_the_mask_does(seed):
    """Every other mask has one cell changed, and may then have no pattern."""
    draw = random.Random(seed)
    queries, keys, window = draw.randint(2, 6), draw.randint(6, 12), draw.randint(1, 12)
    ages = torch.arange(queries)[:, None] + draw.randint(0, keys - queries) - torch.arange(keys)
    bounds = torch.tensor([sorted(draw.sample(range(keys + 1), 2)) for _ in range(2)])[
        :, None, None
    ]
    mask = (torch.arange(keys) >= bounds[..., :1]) & (torch.arange(keys) < bounds[..., 1:])
    mask = mask & ((ages >= 0) & (ages < window) | (seed % 5 == 0))
    mask[draw.randrange(2), 0, draw.randrange(queries), draw.randrange(keys)] ^= bool(seed % 2)
    pattern = pattern_of(mask if seed % 3 else torch.where(mask, 0, -1e4), 2, queries, keys)
    if isinstance(pattern, str):
        assert seed % 2
        return
    q, k, v = (torch.randn(2, 1, rows, 4).double() for rows in (queries, keys, keys))
    found = attention_oracle.attention(
        q, k[:, :, : pattern.keys], v[:, :, : pattern.keys], **pattern.options
    )
    torch.testing.assert_close(found, scaled_dot_product_attention(q, k, v, mask))


def test_a_diffusion_model(calls):
    original = denoiser()
    model = fp8kit.convert_attention(copy.deepcopy(original))
    torch.testing.assert_close(denoise(model), denoise(original))
    assert (len(calls), reasons(model)) == (1, [None])


def test_diffusers_masks_and_other_processors(calls):
    from diffusers.models.attention_processor import Attention, AttnProcessor

    original, x = Attention(16, heads=2, dim_head=8), torch.randn(2, 5, 16)
    layer, mask = fp8kit.convert_attention(copy.deepcopy(original)), torch.zeros(2, 1, 5)
    mask[1, :, 3:] = -10000
    torch.testing.assert_close(layer(x, attention_mask=mask), original(x, attention_mask=mask))
    layer.set_processor(AttnProcessor())
    torch.testing.assert_close(layer(x), original(x))
    assert len(calls) == 1
    assert "did not use PyTorch's attention" in reasons(layer)[0]


@pytest.mark.parametrize("library", ["transformers", "diffusers"])
@torch.no_grad()
def test_it_is_rounded_little_and_compiles_whole(library):
    tokens = prompts(9)["input_ids"]
    original, run = (
        (denoiser(), denoise)
        if library == "diffusers"
        else (language_model(), lambda model: model(tokens).logits)
    )
    model = fp8kit.convert_attention(copy.deepcopy(original))
    assert 0 < oracle.relative_error(run(model), run(original).double()) < 0.06
    # PyTorch 2.11 tells a compiled model that it is exported, so transformers makes a mask.
    probe = torch.compile(lambda x: x + torch.compiler.is_exporting(), backend="eager")
    has_mask = library == "transformers" and bool(probe(torch.zeros(())))
    compiled = run(torch.compile(model, fullgraph=True, backend="eager"))
    if has_mask:
        assert all("inside a graph" in each for each in reasons(model))
        assert oracle.relative_error(compiled, run(original).double()) < 1e-5
    else:
        assert torch.equal(compiled, run(model))


@torch.no_grad()
def test_a_mask_in_a_compiled_model_is_served_as_before():
    original, inputs = language_model(), prompts(9, 4)
    model = fp8kit.convert_attention(copy.deepcopy(original))
    assert_same_states(original, torch.compile(model, fullgraph=True, backend="eager"), inputs)
    assert all("inside a graph" in each for each in reasons(model))


@pytest.mark.slow
def test_a_pickled_model_is_converted_in_another_process(tmp_path):
    model, tokens = fp8kit.convert_attention(language_model()), torch.arange(9)[None]
    (tmp_path / "model").write_bytes(pickle.dumps(model))
    program = "import pickle, sys, torch; model = pickle.load(open(sys.argv[1], 'rb'))\n"
    program += "print(float(model(torch.arange(9)[None]).logits.sum()))"
    assert float(run_python("-c", program, tmp_path / "model")) == pytest.approx(
        float(model(tokens).logits.sum()), abs=1e-2
    )


def test_a_model_without_attention_is_told():
    with pytest.warns(UserWarning, match="found no layer to convert"):
        fp8kit.convert_attention(torch.nn.Linear(2, 2))


@pytest.mark.parametrize(
    ("queries", "keys", "size", "is_slower"),
    [
        (1024, 1024, 128, False),
        (512, 512, 128, True),
        (4096, 77, 64, True),
        (1024, 1024, 256, True),
    ],
)
@pytest.mark.parametrize("always", [False, True])
def test_a_gpu_keeps_16_bits_where_they_are_faster(
    calls, default_device, queries, keys, size, is_slower, always
):
    from diffusers.models.attention_processor import Attention

    layer = Attention(16, 16, heads=1, dim_head=size).to(default_device)
    inputs = [torch.randn(1, count, 16, device=default_device) for count in (queries, keys)]
    expected = layer(*inputs)
    torch.testing.assert_close(fp8kit.convert_attention(layer, always=always)(*inputs), expected)
    is_left = is_slower and default_device == "cuda" and not always
    assert (len(calls), "16 bits are faster" in str(reasons(layer))) == (not is_left, is_left)


@pytest.mark.parametrize("name", DENOISERS)
@pytest.mark.slow
def test_a_denoiser_compiles_whole_with_fp8_attention(name):
    graphs = []

    def record(graph, _):
        graphs.append(graph.code)
        return graph

    torch.compiler.reset()
    model = fp8kit.convert_attention(DENOISERS[name]())
    expected = step(model)
    model.compile(backend=record, fullgraph=True)
    assert torch.equal(step(model), expected)
    assert "fp8kit" in graphs[0]
    assert "scaled_dot_product_attention" not in graphs[0]

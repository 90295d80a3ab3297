"""What writing a checkpoint replaces, keeps and carries along, in both ways of writing."""

import json
import shutil

import pytest
import tokenizers
import torch
import transformers

from fp8kit import from_pretrained, quantize_model, save_pretrained
from tests.support.checkpoint_files import snapshot, stored_tensors, write_folder
from tests.support.pretrained import Written, build, word_tokenizer


def saved(folder, tokenizer=None):
    build("llama").save_pretrained(folder)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    return folder


def converted(folder):
    return quantize_model(transformers.AutoModelForCausalLM.from_pretrained(folder))


def put(folder, *names, text="mine"):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def names_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def source(tmp_path):
    return saved(tmp_path / "source", word_tokenizer())


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture(params=["command", "save_pretrained"])
def write(request, run):
    """Quantises a folder in one of the two ways. A refusal is a ValueError in both."""

    def write(source, out, **options):
        if request.param == "save_pretrained":
            return save_pretrained(converted(source), out, **options)
        status, _, errors = run("quantize", source, out, *["--overwrite"] * bool(options))
        if status:
            raise ValueError(errors)

    return write


# What may be replaced


def fp8_beside_the_original(folder):
    save_pretrained(quantize_model(build("llama")), folder)
    torch.save(build("llama").state_dict(), folder / "pytorch_model.bin")


WEIGHT = {"a.weight": torch.ones(2, 2)}
NOT_EARLIER_OUTPUTS = {
    "float": saved,
    "gptq": lambda folder: write_folder(folder, WEIGHT, {"quant_method": "gptq", "bits": 4}),
    "float under an FP8 config": lambda folder: write_folder(
        folder, WEIGHT, {"quant_method": "fp8"}
    ),
    "another program's config": lambda folder: put(folder, "config.json", text='{"port": 80}'),
    "a config that is no JSON": lambda folder: put(folder, "config.json"),
    "weights alone": lambda folder: put(folder, "model.safetensors"),
    "Mistral's weights": lambda folder: put(folder, "consolidated.safetensors"),
    "FP8 beside the original": fp8_beside_the_original,
}


@pytest.mark.parametrize("kind", NOT_EARLIER_OUTPUTS)
def test_fp8_replaces_anything_but_fp8_only_on_request(source, out, write, kind):
    NOT_EARLIER_OUTPUTS[kind](out)
    before = snapshot(out)
    with pytest.raises(ValueError, match=r"would be lost.*overwrite"):
        write(source, out)
    assert snapshot(out) == before
    write(source, out, overwrite=True)
    assert "pytorch_model.bin" not in names_in(out)
    assert from_pretrained(out).config.model_type == "llama"


def test_fp8_replaces_any_programs_fp8(source, tmp_path, write):
    folder = Written(tmp_path, form="fp8-static", shards=2).folder
    write(source, folder)
    assert [path.name for path in folder.glob("model*")] == ["model.safetensors"]


def test_bf16_replaces_only_what_fp8kit_wrote(source, out, tmp_path, run):
    def widen(folder, *options):
        return run("quantize", out, folder, "--to", "bf16", *options)[0]

    run("quantize", source, out)
    wide, published = tmp_path / "wide", Written(tmp_path).folder
    assert (widen(wide), widen(wide)) == (0, 0)
    trained = transformers.AutoModelForCausalLM.from_pretrained(wide)
    trained.save_pretrained(tmp_path / "trained")
    shutil.copytree(tmp_path / "trained", wide, dirs_exist_ok=True)
    before = snapshot(tmp_path)
    assert [widen(folder) for folder in (source, published, wide)] == [1, 1, 1]
    assert snapshot(tmp_path) == before
    assert widen(source, "--overwrite") == 0
    assert torch.bfloat16 in {tensor.dtype for tensor in stored_tensors(source).values()}


def test_a_users_files_outlive_a_new_output(source, out, write):
    put(source, "1_Pooling/config.json", text="{}")
    write(source, out)
    mine = ("vocab.csv", "vocab.txt", "chat_template.bak", "tokenizer_notes.json", "merges.txt")
    mine += ("README.md", "1_Pooling/notes.md", "results/config.json")
    put(out, *mine)
    write(source, out)
    write(saved(out.with_name("other"), word_tokenizer()), out)
    assert [(out / name).read_text() for name in mine] == ["mine"] * len(mine)
    assert "1_Pooling/config.json" not in names_in(out)


def test_a_users_file_is_not_replaced_by_the_sources(source, out, write):
    put(source, "notes.txt", text="first")
    write(source, out)
    put(source, "notes.txt", text="second")
    write(source, out)
    assert (out / "notes.txt").read_text() == "second"
    put(out, "notes.txt")
    with pytest.raises(ValueError, match=r"notes\.txt that differs"):
        write(source, out)
    assert (out / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["tokenizer_config.json", "chat_template.jinja"])
def test_the_command_does_not_undo_a_users_change_to_the_tokenizer(source, out, run, name):
    run("quantize", source, out)
    put(out, name)
    status, _, errors = run("quantize", source, out)
    assert (status, name in errors, (out / name).read_text()) == (1, True, "mine")


def test_saving_in_place_does_not_adopt_a_users_files(source, out):
    save_pretrained(converted(source), out)
    put(out, "notes.txt")
    save_pretrained(from_pretrained(out), out)
    assert "tokenizer.json" in names_in(out)
    save_pretrained(converted(saved(out.with_name("other"), other_tokenizer())), out)
    assert "notes.txt" in names_in(out)


def test_the_earlier_models_side_files_go_with_it(source, out, tmp_path, write):
    stale = ("modules.json", "2_Dense/config.json", "preprocessor_config.json", "own.py")
    put(earlier := saved(tmp_path / "earlier"), *stale, text="{}")
    write(earlier, out)
    assert names_in(out) >= set(stale)
    write(source, out)
    assert names_in(out) == names_in(source)
    assert not (out / "2_Dense").exists()


# What is carried


CARRIED = (
    *("1_Pooling/config.json", "2_Dense/model.safetensors", "sparse_linear.pt", "LICENSE"),
    *(
        "mtp.safetensors",
        "additional_chat_templates/tools.jinja",
        "code/optimizer.py",
        "code/__init__.py",
    ),
)
LEFT = {
    "onnx": "onnx/model.onnx",
    "original": "original/params.json",
    "checkpoint-500": "checkpoint-500/model.safetensors",
    ".git": ".git/config.json",
    **{name: name for name in ("pytorch_model.bin", "model.fp16.safetensors", "optimizer.pt")},
    **{name: name for name in ("consolidated.safetensors", "train.csv", "README.md")},
    "data": "data/private.json",
    "trainer_state.json": "trainer_state.json",
}


def test_subfolders_and_extra_weights_travel(source, out, run):
    expected = names_in(source) | {*CARRIED, "model.safetensors.index.json"}
    put(source, *CARRIED, *LEFT.values(), text="{}")
    shutil.copy(source / "model.safetensors", source / "backup.safetensors")
    printed = run("quantize", source, out)[1].partition("Copied:")[2].partition("\n")[0]
    assert names_in(out) == expected
    assert all(name in printed for name in CARRIED)


def test_saving_takes_the_sources_settings_but_not_its_other_weights(source, out):
    """The model in memory may have moved on from them."""
    expected = names_in(source) | {"1_Pooling/config.json"}
    put(source, "1_Pooling/config.json", "2_Dense/model.safetensors", "head.pt", text="{}")
    save_pretrained(converted(source), out)
    assert names_in(out) == expected


def test_a_source_that_is_all_links_is_followed(source, out, tmp_path, run):
    put(source, "modeling_own.py")
    (links := tmp_path / "links").mkdir()
    for path in source.iterdir():
        (links / path.name).symlink_to(path)
    run("quantize", links, out)
    assert names_in(out) == names_in(source)


def test_a_model_in_a_subfolder_takes_nothing_from_its_parent(source, out):
    build("wide").save_pretrained(source / "sub")
    model = transformers.AutoModelForCausalLM.from_pretrained(source, subfolder="sub")
    save_pretrained(quantize_model(model), out)
    assert names_in(out) == names_in(source / "sub")


def test_other_safetensors_files_are_kept_out_of_the_model_by_an_index(source, out, write):
    write(source, out)
    put(out, "head.safetensors")
    write(source, out)
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert set(index["weight_map"].values()) == {"model.safetensors"}


def test_the_command_names_all_that_it_leaves(source, tmp_path, run):
    put(source, *CARRIED, *LEFT.values(), text="{}")
    put(tmp_path, "secret.txt")
    (source / "link.txt").symlink_to(tmp_path / "secret.txt")
    (source / "loop").symlink_to(source)
    saved(source / "copy")
    for _ in range(2):  # the second time, the output is among the source's files
        report = json.loads(run("quantize", source, source / "fp8", "--json")[1])
        assert report["files_left"].keys() == {*LEFT, "link.txt", "loop", "copy"}
    assert not {"fp8", "copy", "link.txt"} & {path.name for path in (source / "fp8").iterdir()}
    printed = run("quantize", source, source / "fp8")[1]
    assert all(name in printed for name in report["files_left"])


@pytest.mark.download
def test_a_sentence_transformer_from_the_hub_embeds_as_it_did(out, run):
    library = pytest.importorskip("sentence_transformers")
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["A cat sat.", "FP8 has eight bits."]
    status, printed, _ = run("quantize", name, out)
    assert (status, "README.md" in printed) == (0, True)
    before, after = (
        library.SentenceTransformer(str(each), device="cpu").encode(texts, convert_to_tensor=True)
        for each in (name, out)
    )
    assert (before * after).sum(1).min() > 0.99


# Whose tokenizer


def other_tokenizer():
    words = tokenizers.models.WordLevel({f"w{i}": 95 - i for i in range(96)}, "w0")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))


def changed_tokenizer():
    tokenizer = word_tokenizer()
    tokenizer.add_tokens(["new"])
    tokenizer.chat_template = "{{ messages }}"
    return tokenizer


def tokenizer_in(folder):
    found = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    return found.convert_tokens_to_ids("w5"), len(found), found.chat_template


OWN, CHANGED = (5, 96, None), (5, 97, "{{ messages }}")


@pytest.mark.parametrize("make", [other_tokenizer, changed_tokenizer])
def test_an_earlier_models_tokenizer_is_replaced(source, out, tmp_path, write, make):
    write(saved(tmp_path / "earlier", make()), out)
    write(source, out)
    assert tokenizer_in(out) == OWN


def test_a_sibling_with_the_same_embedding_gets_its_own_tokenizer(source, out, tmp_path, write):
    chat = shutil.copytree(source, tmp_path / "chat")
    changed_tokenizer().save_pretrained(chat)
    for folder, expected in [(source, OWN), (chat, CHANGED), (source, OWN)]:
        write(folder, out)
        assert tokenizer_in(out) == expected


def test_a_tokenizer_that_lacks_the_sources_chat_template_is_refused(out, tmp_path):
    word_tokenizer().save_pretrained(out)
    with pytest.raises(ValueError, match="another model's tokenizer"):
        save_pretrained(converted(saved(tmp_path / "chat", changed_tokenizer())), out)


def test_a_tokenizer_that_was_given_is_not_lost_after_more_training(source, out):
    model = converted(source)
    save_pretrained(model, out, tokenizer=changed_tokenizer())
    model.get_input_embeddings().weight.data += 1
    with pytest.raises(ValueError, match="Pass this model's as tokenizer"):
        save_pretrained(model, out)
    assert tokenizer_in(out) == CHANGED


def test_a_tokenizer_that_was_given_with_another_model_goes_with_it(source, out, write):
    save_pretrained(quantize_model(build("llama")), out, tokenizer=other_tokenizer())
    write(source, out)
    assert tokenizer_in(out) == OWN


@pytest.mark.parametrize("with_model", [False, True])
def test_a_strange_tokenizer_that_a_user_put_there_is_refused(source, out, with_model):
    if with_model:
        save_pretrained(quantize_model(build("llama")), out)
    other_tokenizer().save_pretrained(out)
    before, model = snapshot(out), converted(source)
    with pytest.raises(ValueError, match="another model's tokenizer"):
        save_pretrained(model, out)
    assert snapshot(out) == before
    save_pretrained(model, out, overwrite=True)
    assert tokenizer_in(out) == OWN


def test_a_model_from_nowhere_does_not_inherit_a_tokenizer(source, out):
    save_pretrained(converted(source), out)
    model = quantize_model(build("llama"))
    with pytest.raises(ValueError, match="another model's tokenizer"):
        save_pretrained(model, out)
    save_pretrained(model, out, overwrite=True)
    assert not list(out.glob("tokenizer*"))


@pytest.mark.parametrize("has_source", [False, True])
def test_this_models_tokenizer_stays_until_another_is_given(source, out, has_source):
    model = converted(source) if has_source else quantize_model(build("llama"))
    changed_tokenizer().save_pretrained(out)
    for options in ({}, {}, {"tokenizer": changed_tokenizer()}, {}):
        save_pretrained(model, out, **options)
        assert tokenizer_in(out) == CHANGED
    save_pretrained(model, out, tokenizer=word_tokenizer())
    assert tokenizer_in(out) == OWN

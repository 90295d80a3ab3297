import json
import os
import resource
import signal

import pytest
import torch

import fp8kit
from fp8kit import Recipe, staging
from fp8kit.checkpoints import QuantizedLayer, open_checkpoint, write_checkpoint
from fp8kit.checkpoints.text import open_text
from tests.support.checkpoint_files import (
    FP8,
    compressed_tensors,
    snapshot,
    stored_config,
    stored_tensors,
    write_folder,
    write_index,
)

INDEX = "model.safetensors.index.json"


@pytest.fixture
def folder(tmp_path):
    tensors = {"é.weight": torch.ones(4, 4).to(FP8), "é.weight_scale": torch.full((4, 1), 2.0)}
    return write_folder(tmp_path / "model", tensors, compressed_tensors(), shards=2)


def total(folder):
    return open_checkpoint(folder).read_layer("é").weight.dequantize().sum()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_configs_and_indexes_are_read_as_people_save_them(folder, encoding):
    for path in (folder / "config.json", folder / INDEX):
        text = json.dumps(json.loads(path.read_text()), indent=1, ensure_ascii=False)
        path.write_bytes(f"\n{text}\n\n".replace("\n", "\r\n").encode(encoding))
    assert total(folder) == 32
    with open_text(folder / INDEX) as file:
        assert file.read() == f"\n{text}\n\n"


@pytest.mark.parametrize("name", ["config.json", INDEX])
@pytest.mark.parametrize("content", [b"", b"[]", b'{"a": 1,}', b'{"\xe9": 1}', b"[" * 10**5])
def test_a_file_that_is_no_json_object_is_named(folder, name, content):
    (folder / name).write_bytes(content)
    with pytest.raises(ValueError, match=name):
        open_checkpoint(folder)


@pytest.mark.parametrize(("name", "limit"), [("config.json", 2**24), (INDEX, 10**8)])
def test_a_file_above_its_limit_is_refused(folder, name, limit):
    os.truncate(folder / name, limit + 1)
    with pytest.raises(ValueError, match=f"{name} must be at most {limit:,} bytes"):
        open_checkpoint(folder)


@pytest.mark.parametrize("name", ["best.safetensors", "model.fp16.safetensors"])
def test_a_config_that_names_other_weights_is_refused(folder, name):
    config = stored_config(folder)
    (folder / "config.json").write_text(json.dumps(config | {"transformers_weights": INDEX}))
    assert total(folder) == 32
    (folder / "config.json").write_text(json.dumps(config | {"transformers_weights": name}))
    with pytest.raises(ValueError, match=f"puts the weights in {name}"):
        open_checkpoint(folder)


def test_a_header_above_the_limit_is_refused(folder):
    (folder / "part-0.safetensors").write_bytes((10**8 + 1).to_bytes(8, "little"))
    os.truncate(folder / "part-0.safetensors", 2 * 10**8)
    with pytest.raises(ValueError, match=r"part-0.*Git LFS pointer.*header too large"):
        open_checkpoint(folder)


@pytest.mark.parametrize("length", [0, 5, 20, -1])
def test_a_truncated_shard_is_named_with_its_layer(folder, length):
    shard = folder / "part-1.safetensors"
    shard.write_bytes(shard.read_bytes()[:length])
    with pytest.raises(ValueError, match=r"part-1\.safetensors is truncated.*é\.weight_scale"):
        open_checkpoint(folder)


def test_a_shard_that_shrinks_after_opening_is_an_error(folder):
    checkpoint, shard = open_checkpoint(folder), folder / "part-0.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(ValueError, match="truncated"):
        checkpoint.read_layer("é")


def test_more_shards_than_a_process_may_open_are_read(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 20, limits[1]))
    try:
        with write_checkpoint(tmp_path, {}, None, max_shard_bytes=1) as out:
            for number in range(40):
                out.add(str(number), torch.tensor(number))
        checkpoint = open_checkpoint(tmp_path)
        assert [checkpoint.read(str(number)) for number in range(40)] == list(range(40))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_tensor_that_was_read_does_not_follow_its_file(folder):
    shard, weight = folder / "part-0.safetensors", open_checkpoint(folder).read("é.weight")
    with shard.open("r+b") as file:
        file.write(bytes(shard.stat().st_size))
    assert weight.float().sum() == 16


def test_shards_must_be_as_the_index_says(folder):
    write_index(folder, {"é.weight": "part-0.safetensors", "b": "part-1.safetensors"})
    with pytest.raises(ValueError, match=r"puts b in part-1\.safetensors"):
        open_checkpoint(folder)
    (folder / "part-1.safetensors").write_bytes((folder / "part-0.safetensors").read_bytes())
    with pytest.raises(ValueError, match=r"é\.weight is in both"):
        open_checkpoint(folder)
    (folder / "part-0.safetensors").unlink()
    with pytest.raises(ValueError, match=r"part-0\.safetensors is missing.*é\.weight"):
        open_checkpoint(folder)


@pytest.mark.parametrize("way", ["../out", "sub/../../out", "..\\out", "{}/out", "link"])
def test_an_index_cannot_point_outside_its_folder(folder, tmp_path, way):
    (folder / "link").symlink_to((folder / "part-1.safetensors").rename(tmp_path / "out"))
    write_index(folder, {"é.weight": "part-0.safetensors", "é.weight_scale": way.format(tmp_path)})
    with pytest.raises(ValueError, match="points outside its folder"):
        open_checkpoint(folder)


def test_a_name_is_found_through_the_links_of_the_hubs_cache(folder, tmp_path):
    repository, commit = tmp_path / "cache" / "models--some--model", "0" * 40
    for part in (f"snapshots/{commit}", "blobs", "refs"):
        (repository / part).mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    for file in list(folder.iterdir()):
        file.rename(repository / "blobs" / file.name)
        (repository / "snapshots" / commit / file.name).symlink_to(f"../../blobs/{file.name}")
    hub = {"cache_dir": tmp_path / "cache", "local_files_only": True}
    assert open_checkpoint("some/model", **hub).read_layer("é").weight.dequantize().sum() == 32
    with pytest.raises(ValueError, match="some/other is not a folder"):
        open_checkpoint("some/other", **hub)

    blob = repository / "blobs" / "part-1.safetensors"
    blob.symlink_to(blob.rename(tmp_path / "cache" / "private"))
    with pytest.raises(ValueError, match="points outside its folder"):
        open_checkpoint("some/model", **hub)


def test_a_pickle_is_read_only_on_request_and_only_for_its_tensors(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    torch.save({"a": torch.ones(2)}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match="allow_pickle"):
        open_checkpoint(tmp_path)
    assert open_checkpoint(tmp_path, allow_pickle=True).read("a").tolist() == [1, 1]
    torch.save({"a": Recipe()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match="more than tensors"):
        open_checkpoint(tmp_path, allow_pickle=True)


def test_the_library_reads_what_is_written(tmp_path):
    tensors = {
        "odd": torch.arange(3, dtype=torch.uint8),
        "strided": torch.randn(4, 6).bfloat16().T[::2],
        "scalar": torch.tensor(7),
        "empty": torch.ones(0, 3),
        "flags": torch.tensor([True, False]),
        "wide": torch.randn(9, dtype=torch.float64),
    }
    with write_checkpoint(tmp_path, {}, None, max_shard_bytes=64) as out:
        for name, tensor in tensors.items():
            out.add(name, tensor)
    assert len(list(tmp_path.glob("model-0000?-of-00002.safetensors"))) == 2
    torch.testing.assert_close(stored_tensors(tmp_path), tensors, rtol=0, atol=0)
    with torch.device("meta"):
        read = {name: open_checkpoint(tmp_path).read(name) for name in tensors}
    torch.testing.assert_close(read, tensors, rtol=0, atol=0)


@pytest.mark.parametrize("convention", ["compressed-tensors", "fp8"])
@pytest.mark.filterwarnings("ignore:Plain transformers does not")
def test_fnuz_is_written_as_ocp_with_the_same_values(tmp_path, convention):
    codes = torch.tensor([[0x38, 0x7E]], dtype=torch.uint8).view(torch.float8_e4m3fnuz)
    weight = fp8kit.QTensor(codes, torch.tensor(4.0), "tensor")
    with write_checkpoint(tmp_path, {}, convention) as out:
        out.add_layer("a", QuantizedLayer(weight, Recipe("tensor", "tensor"), torch.tensor(6.0)))
    stored = stored_tensors(tmp_path)
    assert stored["a.weight"].dtype == FP8
    assert (stored["a.weight"].float() * stored["a.weight_scale"]).tolist() == [[2, 896]]
    assert stored["a.input_scale"] == 3


def write_layers(folder, recipes, convention="compressed-tensors", dtype=FP8):
    with write_checkpoint(folder, {}, convention) as out:
        for name, recipe in recipes.items():
            weight = fp8kit.quantize(torch.ones(4, 4), dtype, block=recipe.weight_block)
            out.add_layer(name, QuantizedLayer(weight, recipe))


@pytest.mark.filterwarnings("ignore:Plain transformers does not")
def test_layers_may_differ_where_the_convention_allows_it(tmp_path):
    recipes = {
        "a": Recipe((2, 2), (1, 2)),
        "b": Recipe("tensor", "tensor"),
        "c": Recipe((1, 2), None),
    }
    write_layers(tmp_path, recipes)
    assert {name: open_checkpoint(tmp_path).read_layer(name).recipe for name in recipes} == recipes
    with pytest.raises(ValueError, match="a and b differ"):
        write_layers(tmp_path, recipes, "fp8")


def test_what_a_convention_cannot_hold_is_said(tmp_path):
    with pytest.raises(ValueError, match=r"a cannot be written.*per tensor or in blocks"):
        write_layers(tmp_path, {"a": Recipe()}, "fp8")
    with pytest.raises(ValueError, match="a is e5m2"):
        write_layers(tmp_path, {"a": Recipe()}, dtype=torch.float8_e5m2)


@pytest.mark.parametrize(
    ("convention", "recipe"),
    [
        ("compressed-tensors", Recipe(amax_limit=1200)),
        ("compressed-tensors", Recipe((2, 2), (1, 2), pow2=True)),
        ("fp8", Recipe((2, 2), "row", amax_limit=3.5)),
        ("fp8", Recipe((2, 2), (1, 4), pow2=True)),
    ],
)
def test_a_recipe_that_the_convention_has_no_words_for_comes_back(tmp_path, convention, recipe):
    write_layers(tmp_path, {"a": recipe}, convention)
    assert open_checkpoint(tmp_path).read_layer("a").recipe == recipe


def rewrite(folder, midway=lambda: None):
    with write_checkpoint(folder, {"new": True}, None, max_shard_bytes=1, overwrite=True) as out:
        out.add("a", torch.tensor([1.0]))
        out.add("b", torch.tensor([2.0]))
        midway()


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_new_output_replaces_the_weights_and_keeps_other_files(
    tmp_path, monkeypatch, can_exchange
):
    if not can_exchange:
        monkeypatch.setattr(staging, "_exchange", lambda *_: False)
    folder = write_folder(tmp_path / "model", {"old": torch.ones(1)})
    (folder / "notes").mkdir()
    (folder / "notes" / "config.json").write_text("mine")
    rewrite(folder)
    assert (sorted(stored_tensors(folder)), stored_config(folder)) == (["a", "b"], {"new": True})
    assert (folder / "notes" / "config.json").read_text() == "mine"
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_kill_leaves_the_earlier_output_and_the_next_run_clears_up(folder, tmp_path):
    before = snapshot(folder)
    if (child := os.fork()) == 0:
        try:
            rewrite(folder, lambda: os.kill(os.getpid(), signal.SIGKILL))
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert snapshot(folder) == before
    rewrite(folder)
    assert list(tmp_path.iterdir()) == [folder]


def test_two_writers_do_not_mix(folder):
    def second_writer():
        with pytest.raises(ValueError, match="Another process"):
            rewrite(folder)

    rewrite(folder, second_writer)
    assert open_checkpoint(folder).plain == ["a", "b"]


def test_links_and_pipes_among_a_users_files_do_not_stop_a_write(folder):
    (folder / "gone").symlink_to("nowhere")
    (folder / "loop").symlink_to(".")
    os.mkfifo(folder / "pipe")
    rewrite(folder)
    assert [os.readlink(folder / name) for name in ("gone", "loop")] == ["nowhere", "."]
    assert (folder / "pipe").is_fifo()


def test_an_output_that_a_kill_left_between_two_renames_is_put_back(folder):
    before, work = snapshot(folder), folder.with_name(".model.fp8kit-partial")
    (work / "new").mkdir(parents=True)
    folder.rename(work / "old")
    with pytest.raises(ZeroDivisionError):
        rewrite(folder, lambda: 1 / 0)
    assert (snapshot(folder), work.exists()) == (before, False)

import errno
import json
import os
import pickle
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from fp8kit.cli import quantize_onnx
from fp8kit.onnx.files.batches import read_batches
from fp8kit.onnx.quantizer import saving
from fp8kit.onnx.quantizer.saving import save_model
from tests.support.onnx.quantized import (
    batches,
    fp8_products,
    in_the_first_form,
    mlp,
    quantized,
    run_by_default,
    stored,
)
from tests.support.onnx.text import floats, model_of


def files_in(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


def taking(ports):
    return model_of(f"g ({ports}) => (float y) {{ y = Constant<value = float {{1}}>() }}")


@pytest.mark.parametrize(
    ("ports", "arrays", "expected"),
    [
        ("float[n, 3] a, float[n] b", {"a": (10, 3), "b": (10,)}, [[(8, 3), (8,)], [(2, 3), (2,)]]),
        ("float[2, 3] a, float b", {"a": (4, 3), "b": ()}, [[(2, 3), ()]] * 2),
        ("float[t, 2] a, float[1] b", {"a": (3, 9, 2), "b": (3, 1)}, [[(9, 2), (1,)]] * 3),
        ("float[t, 2] a, float[1] b", {"a": (9, 2), "b": (1,)}, [[(9, 2), (1,)]]),
        ("float[n, n] a", {"a": (9, 9)}, [[(9, 9)]]),
        ("float[n, t] a", {"10/a": (1, 5), "2/a": (9, 4)}, [[(9, 4)], [(1, 5)]]),
    ],
)
def test_a_file_is_cut_into_batches_that_the_model_takes(ports, arrays, expected, tmp_path):
    arrays = {name: np.asarray(floats(*shape)) for name, shape in arrays.items()}
    np.savez_compressed(tmp_path / "data.npz", **arrays)
    read = read_batches(tmp_path / "data.npz", taking(ports))
    assert [[each.shape for each in batch.values()] for batch in read] == expected
    if "a" in arrays:
        assert b"".join(batch["a"].tobytes() for batch in read) == arrays["a"].tobytes()


def test_batches_are_read_for_a_model_that_is_given_by_its_path(tmp_path):
    np.savez(tmp_path / "data.npz", a=floats(4, 3))
    (tmp_path / "model.onnx").write_bytes(taking("float[2, 3] a").SerializeToString())
    read = read_batches(tmp_path / "data.npz", str(tmp_path / "model.onnx"))
    assert [batch["a"].shape for batch in read] == [(2, 3)] * 2


@pytest.mark.parametrize(
    ("ports", "arrays", "message"),
    [
        ("float[n] a, float[n] b", {"a": 4}, "lacks the input 'b'"),
        ("float[n] a", {"a": 4, "labels": 4}, "has 'labels'"),
        ("float[n] a, float[n] b", {"0/a": 4, "0/b": 4, "1/a": 4}, "Batch 1 of .* lacks"),
        ("float[n] a, float[n] b", {"a": 4, "b": 5}, "equally many samples"),
        ("float[3] a", {"a": 4}, "a multiple of 3 samples"),
        ("float[n] a", {"a": 0}, "at least one sample"),
        ("float[n] a", {}, "at least one sample"),
    ],
)
def test_arrays_that_do_not_fit_are_named(ports, arrays, message, tmp_path):
    np.savez(tmp_path / "data.npz", **{name: floats(size) for name, size in arrays.items()})
    with pytest.raises(ValueError, match=message):
        read_batches(tmp_path / "data.npz", taking(ports))


class LeavesAMark:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_pickle_is_never_loaded(tmp_path):
    path, mark = tmp_path / "data.npz", LeavesAMark(tmp_path / "mark")
    for write in (
        lambda: path.write_bytes(pickle.dumps(mark)),
        lambda: np.savez(path, x=[mark]),
        lambda: torch.save(mark, path),
    ):
        write()
        with pytest.raises(ValueError, match=r"pickle.* never loaded"):
            read_batches(path, mlp())
    assert not mark.path.exists()


def test_a_damaged_file_is_named(tmp_path):
    np.savez(path := tmp_path / "data.npz", x=floats(64, 32))
    whole = path.read_bytes()
    for content in (b"", whole[:-40], whole[:900] + b"\0\0\0\0" + whole[904:]):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"data\.npz (is damaged|must be a \.npz file)"):
            read_batches(path, mlp())


@pytest.fixture
def model():
    return quantized(mlp(), batches(4, 32))


def test_a_model_too_large_for_one_file_gets_external_data(model, tmp_path, monkeypatch):
    model.graph.initializer.append(onnx.helper.make_tensor("listed", 1, [2000], floats(2000)))
    before, path, feeds = model.SerializeToString(), tmp_path / "out.onnx", batches(4, 32)[0]
    monkeypatch.setattr(saving, "LARGEST_FILE", len(before) - 1)

    assert save_model(model, path) == [path, tmp_path / "out.onnx.data"]
    assert model.SerializeToString() == before
    onnx.checker.check_model(path, full_check=True)
    np.testing.assert_array_equal(stored(onnx.load(path))["listed"], floats(2000))
    np.testing.assert_array_equal(run_by_default(path, feeds), run_by_default(model, feeds))


def test_an_earlier_output_goes_with_its_data_and_nothing_else_does(model, tmp_path):
    path = tmp_path / "out.onnx"
    save_model(model, path, external_data=True)
    path.rename(tmp_path / "kept.onnx")
    for expected in (["out.onnx.1.data"], ["out.onnx.2.data"], ["out.onnx.1.data"], []):
        save_model(model, path, external_data=bool(expected))
        assert set(files_in(tmp_path)) == {"kept.onnx", "out.onnx.data", "out.onnx", *expected}


@pytest.mark.parametrize("copy", ["backup.onnx", "out.onnx.bak"])
def test_data_that_a_copy_of_the_earlier_output_needs_stays(copy, model, tmp_path):
    save_model(model, path := tmp_path / "out.onnx", external_data=True)
    (tmp_path / copy).write_bytes(path.read_bytes())
    save_model(quantized(mlp(), batches(4, 32), skip="first"), path, external_data=True)
    assert stored(onnx.load(tmp_path / copy, "protobuf"))["w1_fp8"].tobytes() == (
        stored(model)["w1_fp8"].tobytes()
    )


def with_external_data(path):
    onnx.save(mlp(), path, save_as_external_data=True, location=f"{path.name}.data")


def in_int8(path):
    text = "g (float[2] x) => (float[2, 2] y) { y = DequantizeLinear(w, scale) }"
    onnx.save(model_of(text, w=np.ones((2, 2), np.int8), scale=np.array(1, np.float32)), path)


NO_FP8_MODELS = {
    "float model": lambda path: onnx.save(mlp(), path),
    "float model with external data": with_external_data,
    "int8 model": in_int8,
    "text": lambda path: path.write_text("the only copy of my notes"),
    "weights": lambda path: path.write_bytes(floats(500).tobytes()),
}


@pytest.mark.parametrize("write", NO_FP8_MODELS.values(), ids=NO_FP8_MODELS)
def test_what_is_no_fp8_model_is_replaced_only_on_request(write, model, tmp_path):
    write(path := tmp_path / "out.onnx")
    before = files_in(tmp_path)
    with pytest.raises(ValueError, match=r"out\.onnx is .* would be lost.*overwrite=True"):
        save_model(model, path)
    assert files_in(tmp_path) == before
    save_model(model, path, overwrite=True)
    assert files_in(tmp_path) == {"out.onnx": model.SerializeToString()}


def test_an_fp8_model_or_an_empty_file_is_replaced(model, tmp_path):
    foreign, path = in_the_first_form(model), tmp_path / "out.onnx"
    foreign.graph.ClearField("metadata_props")
    with pytest.warns(UserWarning, match="Nothing was quantised"):
        all_left = quantized(mlp(), batches(4, 32), skip="*")
    for earlier in (onnx.ModelProto(), in_the_first_form(model), foreign, all_left):
        path.write_bytes(earlier.SerializeToString())
        save_model(model, path)
        assert onnx.load(path) == model

    save_model(mlp(), path)
    onnx.save(foreign, path)
    with pytest.raises(ValueError, match="an FP8 model that fp8kit did not make"):
        save_model(mlp(), path)
    assert onnx.load(path) == foreign


@pytest.mark.parametrize("external_data", [False, True])
def test_a_full_disk_leaves_the_earlier_output(model, external_data, tmp_path):
    save_model(model, path := tmp_path / "out.onnx", external_data=True)
    before, limits = files_in(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"out\.onnx"):
            save_model(model, path, external_data=external_data)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert files_in(tmp_path) == before


def test_a_failure_between_the_two_files_leaves_the_earlier_output(model, tmp_path, monkeypatch):
    save_model(model, path := tmp_path / "out.onnx", external_data=True)
    before = files_in(tmp_path)

    def replace(source, target):
        if target == path:
            raise OSError(errno.ENOSPC, "No space left on device")
        os.rename(source, target)

    monkeypatch.setattr(Path, "replace", replace)
    with pytest.raises(OSError, match="No space left"):
        save_model(model, path, external_data=True)
    assert files_in(tmp_path) == before


KILLED = """
import os, signal, sys
from fp8kit.onnx.files import loading as files
from fp8kit.onnx.quantizer import saving
os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
saving.save_model(files.load_model(sys.argv[1]), sys.argv[1], external_data=True)
"""


def test_a_kill_leaves_the_earlier_output_and_the_next_run_clears_up(model, tmp_path):
    save_model(model, path := tmp_path / "out.onnx", external_data=True)
    before = files_in(tmp_path)
    assert subprocess.run([sys.executable, "-c", KILLED, path]).returncode == -signal.SIGKILL
    assert files_in(tmp_path) == {**before, ".out.onnx.fp8kit-partial": False}
    save_model(model, path)
    assert list(files_in(tmp_path)) == ["out.onnx"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(mlp(17), "model.onnx", save_as_external_data=True, location="out.onnx.data")
    np.savez("data.npz", x=floats(20, 32))
    return tmp_path


def test_the_command_writes_what_the_function_gives(run, folder):
    before = files_in(folder)
    arguments = ["--target", "gfx942", "--skip", "first", "--percentile", 99.9, "--batch-size", 20]
    status, output, _ = run("quantize", *COMMAND, *arguments, "--device", "cpu", "--json")

    report, written = json.loads(output), onnx.load("out.onnx")
    options = {"target": "gfx942", "skip": ["first"], "percentile": 99.9}
    assert status == 0
    assert written == quantized("model.onnx", [{"x": floats(20, 32)}], **options)
    assert (report["dtype"], report["quantized"]) == ("e4m3fnuz", fp8_products(written))
    assert (report["left"], report["files"]) == ({"first": "named in skip"}, ["out.onnx"])
    assert files_in(folder) == {**before, "out.onnx": written.SerializeToString()}


COMMAND = ["model.onnx", "out.onnx", "--calibration", "data.npz"]


@pytest.mark.parametrize("write", NO_FP8_MODELS.values(), ids=NO_FP8_MODELS)
def test_the_command_refuses_a_loss_before_it_calibrates(write, run, folder, monkeypatch):
    write(folder / "other.onnx")
    before, command = files_in(folder), ["quantize", "model.onnx", "other.onnx", *COMMAND[2:]]
    with monkeypatch.context() as patch:
        patch.setattr(quantize_onnx, "quantize", lambda *_, **__: pytest.fail("It began its work."))
        status, _, errors = run(*command)
    assert (status, "--overwrite" in errors, files_in(folder)) == (1, True, before)
    assert run(*command, "--overwrite")[0] == run(*command)[0] == 0
    assert fp8_products(onnx.load("other.onnx")) == ["first", "second"]


@pytest.mark.parametrize(
    ("arguments", "note"),
    [
        (["--target", "gfx942"], None),
        (["--target", "sm90", "--dtype", "e5m2"], None),
        (["--target", "gfx950"], "on gfx950 it multiplies in float32"),
        (["--target", "gfx950", "--dtype", "e4m3fn"], "MIGraphX cannot parse e4m3fn."),
    ],
)
def test_the_command_says_what_migraphx_makes_of_the_file(arguments, note, run, folder):
    notes = json.loads(run("quantize", *COMMAND, *arguments, "--json")[1])["notes"]
    assert [note in each for each in notes] == [True] * bool(note)
    assert ("MIGraphX" in run("quantize", *COMMAND, *arguments)[1]) == bool(note)


def test_the_command_says_if_the_file_needs_a_later_onnxruntime(run, folder):
    text = "g (float[n, 32] x) => (float[n, 8] y) { h = RMSNormalization(x, g) y = MatMul(h, w) }"
    onnx.save(model_of(text, 23, g=floats(32), w=floats(32, 8)), "model.onnx")
    assert "onnxruntime needs release 1.24" in run("quantize", *COMMAND)[1]


def test_the_command_says_what_it_left(run, folder):
    status, output, errors = run("quantize", *COMMAND, "--dtype", "e5m2", "--min-sqnr", 21.5)
    assert (status, errors) == (0, "")
    assert "1 of 2 products are in e5m2, with 76.2% of the product FLOPs" in output
    assert "second harm: it makes" in " ".join(output.split())
    _, output, _ = run("quantize", *COMMAND, "--no-measure")
    assert "2 of 2 products" in output
    assert "dB" not in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (COMMAND[:2], "needs --calibration"),
        ([*COMMAND, "--to", "compressed-tensors"], "--to is for checkpoints"),
        ([*COMMAND, "--allow-pickle"], "--allow-pickle is for checkpoints"),
        ([".", "out", "--calibration", "data.npz"], "--calibration is for ONNX files"),
        ([".", "out", "--no-measure"], "--no-measure is for ONNX files"),
        ([*COMMAND, "--dtype", "int8"], "--dtype must be one of e4m3fn"),
        ([*COMMAND, "--no-measure", "--min-sqnr", 30], "--min-sqnr needs the measurement"),
        ([*COMMAND, "--batch-size", 0], "batch size must be 1 or more"),
        ([*COMMAND, "--skip", "third"], "'third'"),
        (["absent.onnx", *COMMAND[1:]], "absent.onnx"),
        ([*COMMAND[:3], "absent.npz"], "absent.npz"),
        (["model.onnx", "./model.onnx", *COMMAND[2:]], "would replace a file that is read"),
        (["model.onnx", "out.onnx.data", *COMMAND[2:]], "would replace a file that is read"),
        (["model.onnx", "data.npz", *COMMAND[2:]], "would replace a file that is read"),
        (["model.onnx", "model.onnx", *COMMAND[2:], "--overwrite"], "replace a file that is read"),
        (["model.onnx", ".", *COMMAND[2:]], "must be a file"),
        (["model.onnx", "data.npz/out.onnx", *COMMAND[2:]], "not a folder"),
    ],
)
def test_the_command_refuses_and_changes_nothing(arguments, message, run, folder):
    before = files_in(folder)
    status, output, errors = run("quantize", *arguments)
    assert (status, output) == (1, "")
    assert message in errors
    assert files_in(folder) == before


@pytest.mark.parametrize(
    "arguments",
    [["quantize", *COMMAND], ["verify", "model.onnx", "model.onnx", "--inputs", "data.npz"]],
)
def test_data_of_another_type_gives_one_line(arguments, run, folder):
    np.savez("data.npz", x=np.ones((4, 32)))
    status, output, errors = run(*arguments)
    assert (status, output, errors.count("\n")) == (1, "", 1)
    assert "'x' must be float32; got float64" in errors


def test_data_that_the_source_shares_with_the_earlier_output_stays(run, folder):
    Path("out.onnx").write_bytes(Path("model.onnx").read_bytes())
    assert run("quantize", *COMMAND, "--overwrite")[0] == 0
    assert stored(onnx.load("model.onnx"))["w1"].tobytes() == stored(mlp())["w1"].tobytes()

import json
import socket
import subprocess
import sys

import pytest
import torch
import typer.main

import fp8kit
import fp8kit.backends.reference
from fp8kit import cli
from fp8kit.bench.harness.gemm_race import Entrant, with_row_scales
from fp8kit.bench.suites import gemm as gemm_bench
from fp8kit.bench.suites import logits as logits_bench
from fp8kit.nn import backward_pass
from tests.support import environment_without_interpreter
from tests.support.saved_models import TEXT, llama, save


def python(*arguments, **environment):
    inherited = environment_without_interpreter()
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, env=inherited | environment, capture_output=True, text=True, timeout=300
    )
    return done.returncode, done.stdout, done.stderr


def assert_one_line(outcome, expected):
    code, out, err = outcome
    assert (code, out) == (1, "")
    assert err.count("\n") == 1
    assert err.startswith("error: ")
    assert expected in err


def test_importing_needs_only_pytorch():
    code, out, _ = python("-c", "import sys, fp8kit; print(*sys.modules)")
    assert code == 0
    assert not {"triton", "transformers", "onnx", "matplotlib", "typer", "rich"} & set(out.split())


def test_portable_on_a_cpu_says_that_it_needs_the_interpreter():
    code, _, err = python(
        "-c", "import fp8kit, torch; fp8kit.quantize(torch.ones(2))", FP8KIT_BACKEND="portable"
    )
    assert code == 1
    assert "needs tensors on a GPU; got cpu" in err


def test_info(run):
    code, out, _ = run("info", "--json")
    report = json.loads(out)
    assert code == 0
    assert report["versions"]["fp8kit"] == fp8kit.__version__
    assert len(report["devices"]) == torch.cuda.device_count() + 1
    assert report["devices"][-1]["formats"] == ["e4m3fn", "e5m2"]
    assert report["devices"][-1]["backends"] == ["reference"]
    assert "e4m3fn, e5m2" in run("info")[1]


def test_bench_gemm_checks_times_and_plots(run, tmp_path):
    chart = tmp_path / "chart.png"
    code, out, _ = run(
        "bench", "gemm", "--shape", "4x64x128", "--shape", "3, 50, 100", "--json", "--plot", chart
    )
    report = json.loads(out)
    assert code == 0
    assert [result["shape"] for result in report["results"]] == [[4, 64, 128], [3, 50, 100]]
    assert ("CPU" in report["method"]) != torch.cuda.is_available()
    for result in report["results"]:
        for name in ("fp8kit row", "fp8kit block", "bf16"):
            assert result["entrants"][name]["microseconds"] > 0
            assert 0 < result["entrants"][name]["error"] < 3e-3
    refused = report["results"][1]["entrants"]["torch block"]
    assert refused["microseconds"] is None
    assert refused["note"]
    assert chart.read_bytes().startswith(b"\x89PNG")


def test_bench_fails_on_a_wrong_result_and_gives_it_no_ratio(run, monkeypatch):
    wrong = Entrant(with_row_scales, lambda a, b: fp8kit.gemm(a, b) * 1.02)
    monkeypatch.setitem(gemm_bench._ENTRANTS, "fp8kit row", wrong)
    code, out, err = run("bench", "gemm", "--shape", "4x64x128")
    assert code == 1
    assert "WRONG" in out
    assert out.count("fp8kit row") == 1
    assert "fp8kit row gave a wrong result" in err


def test_bench_grouped(run):
    code, out, _ = run("bench", "grouped", "--shape", "5x48x32x128", "--json")
    (result,) = json.loads(out)["results"]
    assert code == 0
    for name in ("fp8kit row", "fp8kit block", "bf16"):
        assert 0 < result["entrants"][name]["error"] < 3e-3


def test_bench_training_checks_dense_and_grouped_layers(run):
    code, out, _ = run(
        "bench", "training", "--shape", "1x256x64x128", "--shape", "2x512x64x128", "--json"
    )
    assert code == 0
    for result in json.loads(out)["results"]:
        *ours, bf16 = result["entrants"].values()
        assert [0.03 < each["error"] < 0.042 for each in ours] == [True] * 3
        assert bf16["error"] < 3e-3


def test_bench_training_fails_on_a_wrong_gradient(run, monkeypatch):
    right = backward_pass.multiply_columns
    monkeypatch.setattr(backward_pass, "multiply_columns", lambda *each: right(*each) * 1.03)
    code, _, err = run("bench", "training", "--shape", "2x64x64x64")
    assert code == 1
    assert "fp8kit rowwise gave a wrong result" in err


def test_bench_logits_counts_only_the_cells_inside_the_windows(run):
    code, out, _ = run("bench", "logits", "--shape", "1x4x100", "--shape", "3x2x70", "--json")
    one, three = (result["entrants"] for result in json.loads(out)["results"])
    assert code == 0
    assert set(one) - set(three) == {"fp8kit contiguous"}
    assert all(each["correct"] for each in [*one.values(), *three.values()])
    assert one["fp8kit contiguous"]["operations"] == 2 * 64 * 128 * (97 + 98 + 99 + 100)
    assert three["fp8kit paged"]["moved_bytes"] == 3 * 70 * 132


def test_bench_logits_fails_on_a_wrong_result(run, monkeypatch):
    right = logits_bench.mqa_logits
    monkeypatch.setattr(logits_bench, "mqa_logits", lambda *each: right(*each) * 1.002)
    code, out, err = run("bench", "logits", "--shape", "1x4x100", "--shape", "2x1x9")
    assert (code, out.count("WRONG"), out.count("GB/s")) == (1, 1, 2)
    assert "fp8kit contiguous gave a wrong result" in err


def test_bench_quantize(run):
    code, out, _ = run("bench", "quantize", "--shape", "8x256")
    assert (code, out.count("GB/s")) == (0, 20)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (("bench", "gemm", "--shape", "4x64"), "must be MxNxK"),
        (("bench", "gemm", "--shape", "0x64x64"), "positive integers"),
        (("bench", "gemm", "--plot", "chart.doc"), "--plot must end in an image type"),
        (("bench", "gemm", "--plot", "no/folder/chart.png"), "folder that exists"),
        (("bench", "quantize", "--shape", "100000000x100000000"), "out of memory"),
        (("bench", "logits", "--shape", "64x64"), "must be BxSxT"),
        (("bench", "grouped", "--shape", "64x64x64"), "must be ExMxNxK"),
        (("bench", "training", "--shape", "2x65x64x64"), "M must be a multiple of 16"),
        (("demo", "--text", "no-such-file"), "error: no-such-file: No such file or directory."),
        (("bench", "gemm", "--compare", "old.json"), "error: old.json: No such file or directory."),
        (("verify", ".", "--recipe", "rowwise", "--inputs", "x.npz"), "must be a safetensors file"),
    ],
)
def test_bad_options_give_one_line(run, arguments, expected):
    assert_one_line(run(*arguments), expected)


@pytest.mark.parametrize(
    "command", ["demo", "quantize . out", "verify .", "tune", "bench model", "bench diffusion"]
)
def test_a_mistyped_recipe_names_the_flag_and_the_choices(run, command):
    assert_one_line(run(*command.split(), "--recipe", "row"), "--recipe must be one of rowwise,")


@pytest.mark.parametrize(
    ("package", "command", "wanted"),
    [
        ("transformers", "demo", "'fp8kit[transformers]'"),
        ("onnx", "quantize a.onnx b.onnx", "'fp8kit[onnx]'"),
        ("diffusers", "bench diffusion", "'fp8kit[diffusers]'"),
        ("matplotlib", "bench gemm --plot chart.png", "'fp8kit[plot]'"),
        ("peft", "bench model --case lora-64", "peft"),
    ],
)
def test_a_missing_package_gives_one_line(run, monkeypatch, package, command, wanted):
    monkeypatch.setitem(sys.modules, package, None)
    assert_one_line(run(*command.split()), f"needs {package}: pip install {wanted}")


def test_check_on_a_forced_backend_without_triton_gives_one_line(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setenv("FP8KIT_BACKEND", "portable")
    assert_one_line(run("check", "--device", "cpu"), "needs Triton")


def commands(command, *words):
    yield words
    for name, each in getattr(command, "commands", {}).items():
        yield from commands(each, *words, name)


@pytest.mark.parametrize("words", list(commands(typer.main.get_command(cli.app))), ids=" ".join)
def test_help_cuts_no_summary_short_and_asks_for_no_list(run, monkeypatch, words):
    monkeypatch.setenv("COLUMNS", "80")
    code, out, _ = run(*words, "-h")
    assert code == 0
    assert "..." not in out.partition("Commands:")[2]
    assert "list[" not in out  # a repeated option takes one value each time


def test_a_folder_that_is_no_model_gives_one_line(run, tmp_path):
    assert_one_line(run("demo", tmp_path), f"cannot load '{tmp_path}'")


def test_the_demo_takes_no_quantised_model_for_an_original(run, tmp_path):
    config = {"model_type": "llama", "quantization_config": {"quant_method": "fp8"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_one_line(run("demo", tmp_path), "is quantised already")


@pytest.mark.slow
def test_no_network_gives_one_line(tmp_path):
    with socket.socket() as closed:  # bound but not listening, so it refuses every connection
        closed.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{closed.getsockname()[1]}"
        outcome = python(
            "-c",  # as `-m fp8kit`, without the Hub client's pauses between its retries
            "import time; time.sleep = lambda _: None; from fp8kit.cli import main; main()",
            "demo",
            HF_ENDPOINT=endpoint,
            HF_HUB_CACHE=str(tmp_path),
            NO_PROXY="127.0.0.1",
        )
    assert_one_line(outcome, "check the name and the network")


def test_the_demo_says_when_a_folder_has_no_tokenizer(run, tmp_path):
    llama().save_pretrained(tmp_path)
    assert_one_line(run("demo", tmp_path), "has no tokenizer that loads")


@pytest.mark.download
def test_a_prompt_that_is_too_long_gives_one_line(run, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("A short text.")
    assert_one_line(run("demo", "--text", text, "--prompt", "word " * 9000), "must fit the model's")


@pytest.mark.download
def test_the_demo_shrinks_a_real_model_and_keeps_its_quality(run):
    code, out, _ = run("demo", "--json", "--new-tokens", 8)
    report = json.loads(out)
    before, after = report["before"], report["after"]
    assert code == 0
    assert after["bytes"] < 0.62 * before["bytes"]
    assert before["perplexity"] != after["perplexity"]
    assert after["perplexity"] < 1.05 * before["perplexity"]
    assert "Paris" in before["answer"]
    assert "Paris" in after["answer"]
    assert sum(each["calls"] for each in report["ran_on"]) >= report["layers"] == 210
    assert report["features"]["fused decoding"] is report["features"]["FP8 KV cache"] is None
    assert (after["tokens_per_second"] is not None) == torch.cuda.is_available()


def test_check_reports_every_operator_and_the_versions(run):
    code, out, _ = run("check", "--device", "cpu", "--json")
    report = json.loads(out)
    assert (code, report["passed"]) == (0, True)
    operators = {"cast", "quantize", "gemm", "linear", "linear, trained", "grouped_linear, trained"}
    operators |= {"conv2d", "max_pool", "epilogue", "attention"}
    operators |= {"logits", "store_paged_keys", "paged_attention", "fused_moe, whole"}
    assert {each["operator"] for each in report["cases"]} == operators
    assert report["versions"]["torch"] == torch.__version__


def test_check_also_times_products_for_a_report(run, default_device):
    options = "check", "--device", default_device, "--only", "^cast", "--speed"
    code, out, _ = run(*options, "--json")
    entrants = json.loads(out)["speed"][-1]["entrants"]
    assert code == 0
    assert ("fp8kit portable" in entrants) == (default_device == "cuda")
    for name in ("fp8kit default", "bf16"):
        assert (entrants[name]["correct"], entrants[name]["microseconds"] > 0) == (True, True)
    text = run(*options)[1]
    assert (
        text.index(torch.__version__) < text.index("agree with float64") < text.index("torch row")
    )
    assert "cannot take --speed" in run("check", "--target", "gfx942", "--speed")[2]


def test_check_fails_on_a_wrong_product_and_lists_the_other_cases_too(run, monkeypatch):
    real = fp8kit.backends.reference.gemm

    def ignoring_row_scales(a, b, *rest):
        if b.preshuffled:
            raise RuntimeError("no kernel image")
        real(a, b._replace(scale=b.scale[:1, :1], block_rows=None, block_cols=None), *rest)

    monkeypatch.setattr(fp8kit.backends.reference, "gemm", ignoring_row_scales)
    code, out, err = run("check", "--device", "cpu")
    assert code == 1
    assert "FAILED gemm: 67x201x100, row scales (reference backend, matmul kernel): error" in out
    assert "preshuffled: RuntimeError: no kernel image" in out
    assert "FAILED quantize" not in out
    assert "cases failed" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", "--target", "gfx924"], "gfx90a, gfx942, gfx950, gfx1100"),
        (["check", "--target", "cpu"], "must be one of sm80"),
        (["check", "--target", "gfx942", "--device", "cpu"], "not both"),
        (["check", "--only", "("], "--only must be a regular expression"),
        (["check", "--target", "sm90", "--only", "conv3d"], "--only must match a case"),
        (["check", "--device", "cuda:99"], "--device must be one of"),
        (["tune", "--shape", "16x256x256", "--device", "cpu"], "tune needs a GPU"),
        (["tune"], "tune needs one of --shape, --grouped"),
        (["tune", "--grouped", "16x256x256"], "a shape must be ExMxNxK"),
        (["tune", "--experts", "4x2x3x64x64"], "K at most E"),
        (["tune", "--attention", "1x3x2x64x64"], "H must be a multiple of G"),
        (["tune", "--decode", "1x4x2x64x512"], "must have 1 to 256 elements"),
        (["tune", "--shape", "16x256"], "a shape must be MxNxK"),
        (["tune", "--shape", "16x256x256", "--format", "int8"], "--format must be one of e4m3fn"),
    ],
)
def test_check_and_tune_name_a_bad_option(run, arguments, message):
    assert_one_line(run(*arguments), message)


@pytest.mark.gpu
def test_on_a_gpu_the_demo_gives_tokens_a_second(run, tmp_path):
    (text := tmp_path / "text.txt").write_text(TEXT)
    folder = save(llama(), tmp_path / "model")
    code, out, _ = run("demo", folder, "--text", text, "--prompt", "a b", "--new-tokens", 4)
    assert (code, "tokens a second" in out, "with replayed steps" in out) == (0, True, True)

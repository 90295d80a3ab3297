import math
import re
import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_moe.py"


def test_both_runs_learn_and_stay_close(default_device, tmp_path, capsys):
    plot = tmp_path / "loss.png"
    arguments = ["--steps", "3", "--held-out", "8", "--device", default_device, "--plot", str(plot)]
    runpy.run_path(str(EXAMPLE))["main"](arguments)
    bf16, fp8 = map(float, re.search(r"bf16 (\S+), FP8 (\S+),", capsys.readouterr().out).groups())
    assert bf16 < math.log(256) - 0.3
    assert 0 < abs(fp8 / bf16 - 1) < 0.01
    assert plot.read_bytes().startswith(b"\x89PNG")

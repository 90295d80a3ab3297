import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "indexer.py"


def test_the_indexer_finds_the_keys_that_queries_seek(default_device, capsys):
    runpy.run_path(str(EXAMPLE))["main"](default_device, prompt_lengths=(130, 3))
    long_prompt, short_prompt, long_step, short_step = capsys.readouterr().out.splitlines()
    assert "130 of 130" in long_prompt
    assert "3 of 3" in short_prompt
    assert "seeks 43 and attends to [43, " in long_step
    assert "seeks 1 and attends to [1, " in short_step
    assert short_step.count("-1") == 4

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/models.md",
        "docs/loading.md",
        "docs/checkpoints.md",
        "docs/accuracy.md",
        "docs/amd.md",
        "docs/moving.md",
        "docs/training.md",
        "docs/fused.md",
        "docs/indexer.md",
        "docs/convolution.md",
        "docs/onnx.md",
        "docs/onnx-running.md",
        "docs/onnx-operators.md",
    ],
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert examples
    monkeypatch.chdir(tmp_path)
    for example in examples:
        exec(example, {})

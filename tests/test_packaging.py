from pathlib import Path

import pytest
from packaging.requirements import Requirement

from fp8kit.checks import check_version
from fp8kit.cli.options import EXTRAS
from tests.support import run_python

try:
    import tomllib
except ModuleNotFoundError:  # on Python 3.10, pytest brings it under this name
    import tomli as tomllib


PROJECT = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]


def test_each_extra_that_a_command_suggests_has_the_missing_package():
    for package, extra in EXTRAS.items():
        assert package in {
            Requirement(each).name for each in PROJECT["optional-dependencies"][extra]
        }


def test_no_requirement_can_replace_a_users_pytorch_or_triton():
    for lines in (PROJECT["dependencies"], *PROJECT["optional-dependencies"].values()):
        for requirement in map(Requirement, lines):
            assert "triton" not in requirement.name
            assert requirement.name != "torch" or not requirement.specifier


def test_vendor_builds_pass_the_version_check_and_old_ones_do_not():
    check_version("PyTorch", "2.11.0a0+rocm7.1.git1234", (2, 11))
    with pytest.raises(ImportError, match=r"2\.11 or later; found 2\.9\.1"):
        check_version("PyTorch", "2.9.1+rocm7.1", (2, 11))


def test_the_command_runs_without_any_extra():
    program = """
import sys
for name in ("onnx", "transformers", "diffusers", "accelerate", "safetensors", "matplotlib"):
    sys.modules[name] = None
from fp8kit.cli import main
sys.argv = ["fp8kit", "info"]
main()
"""
    assert "reference" in run_python("-c", program)

"""The `fp8kit` command. Each command parses, calls and prints."""

from __future__ import annotations

import warnings

import torch
import typer

from fp8kit.cli import bench, check, demo, info, quantize, tune, verify
from fp8kit.cli.output import fail, print_warning

app = typer.Typer(
    help="One FP8 stack for every GPU.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(demo.demo)
app.command()(info.info)
app.command()(check.check)
app.command()(tune.tune)
app.command()(quantize.quantize)
app.command()(verify.verify)
app.add_typer(bench.app, name="bench")


def main() -> None:
    try:
        with warnings.catch_warnings():
            warnings.showwarning = print_warning  # type: ignore[assignment]
            app(prog_name="fp8kit")
    except (ValueError, TypeError, ImportError) as error:
        fail(str(error))
    except OSError as error:
        names = " -> ".join(str(each) for each in (error.filename, error.filename2) if each)
        fail(f"{names}: {error.strerror}." if names else str(error))
    except RuntimeError as error:
        # On a CPU, running out of memory has no class of its own.
        if not isinstance(error, torch.OutOfMemoryError) and "allocate memory" not in str(error):
            raise
        fail(f"out of memory: {error}")

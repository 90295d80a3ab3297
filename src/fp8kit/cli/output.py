"""What the commands share: reports go to standard output, progress and errors to standard error."""

from __future__ import annotations

import importlib.util
import json
import sys
from collections.abc import Iterable
from typing import Annotated, NoReturn, TypeVar

import torch
import typer
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Column, Table

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
DeviceOption = Annotated[str | None, typer.Option(help="Such as cuda:1; default: the first GPU.")]

_Step = TypeVar("_Step")


def report_console(width_in_a_pipe: int = 120) -> Console:
    width = None if sys.stdout.isatty() else width_in_a_pipe
    return Console(width=width, markup=False, emoji=False, highlight=False)


def progress_console() -> Console:
    return Console(stderr=True)


def with_progress(steps: Iterable[_Step], label: str, total: int | None = None) -> Iterable[_Step]:
    console = progress_console()
    return track(
        steps, label, total, console=console, transient=True, disable=not console.is_terminal
    )


def table(*headings: str, numeric: bool = False) -> Table:
    """Cells fold in a narrow terminal, because a number that is cut short misleads."""
    columns = [
        Column(heading, justify="right" if numeric else "left", overflow="fold")
        for heading in headings
    ]
    return Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)


def print_json(report: object) -> None:
    # NaN and infinity are not JSON, so they become null.
    print(json.dumps(json.loads(json.dumps(report), parse_constant=lambda _: None), indent=2))


def fail(message: str) -> NoReturn:
    print(f"error: {' '.join(message.split())}", file=sys.stderr)
    raise SystemExit(1)


def require_extra(package: str, extra: str, user: str) -> None:
    if importlib.util.find_spec(package) is None:
        fail(f"{user} needs {package}, from fp8kit's [{extra}] extra: pip install {package}")


def best_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def chosen_device(name: str | None) -> torch.device:
    if name is None or (name == "cuda" and torch.cuda.is_available()):
        return best_device()
    known = [*(f"cuda:{index}" for index in range(torch.cuda.device_count())), "cpu"]
    if name not in known:
        raise ValueError(f"--device must be one of {', '.join(known)}; got {name!r}.")
    if name != "cpu":
        torch.cuda.set_device(name)  # graphs and events belong to the current one
    return torch.device(name)

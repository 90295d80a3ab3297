"""Printing. Reports go to standard output, and progress and errors to standard error."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable
from typing import Any, NoReturn, TypeVar

from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Column, Table
from rich.text import Text

from fp8kit.checks import printable

_Step = TypeVar("_Step")


class _PlainConsole(Console):
    """Each string that it prints, alone or in a table, is one line of text, whatever it holds."""

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)


def report_console(width_in_a_pipe: int = 120) -> Console:
    width = None if sys.stdout.isatty() else width_in_a_pipe
    return _PlainConsole(width=width, markup=False, emoji=False, highlight=False)


def progress_console() -> Console:
    return _PlainConsole(stderr=True)


def print_progress(line: str) -> None:
    progress_console().print(line, highlight=False, markup=False, soft_wrap=True)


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


def print_warning(message: object, *_: object) -> None:
    """It takes the place of `warnings.showwarning`."""
    _print_notice("warning", str(message))


def fail(message: str) -> NoReturn:
    _print_notice("error", message)
    raise SystemExit(1)


def _print_notice(kind: str, message: str) -> None:
    print(f"{kind}: {printable(' '.join(message.split()))}", file=sys.stderr)

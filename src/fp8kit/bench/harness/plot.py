"""A chart of a product benchmark: each entrant's speed as a multiple of bf16's."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from fp8kit.bench.harness.results import ShapeResult, is_ours
from fp8kit.blocks import ceil_div

_BASELINE = "bf16"
_PANELS_ACROSS = 3


def check_plot_path(path: Path) -> None:
    """Called before the benchmark, so that a bad path does not cost a run."""
    if path.suffix.lower().lstrip(".") not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"--plot must end in an image type such as .png or .svg; got '{path}'.")
    if not path.parent.is_dir() or path.is_dir():
        raise ValueError(f"--plot must be a file in a folder that exists; got '{path}'.")


def plot_speedups(results: Sequence[ShapeResult], title: str, path: Path) -> None:
    layers: dict[tuple[int, ...], list[ShapeResult]] = {}
    for result in results:
        layers.setdefault(result.shape[1:], []).append(result)
    across, down = min(len(layers), _PANELS_ACROSS), ceil_div(len(layers), _PANELS_ACROSS)
    figure = Figure(figsize=(4 * across + 1.5, 3.6 * down), layout="constrained")
    first = None
    for position, ((n, k), group) in enumerate(layers.items(), start=1):
        axes = figure.add_subplot(down, across, position, sharey=first)
        first = first or axes
        group.sort(key=lambda result: result.shape)
        for name in group[0].entrants:
            speedups = [result.speedup(name, _BASELINE) or float("nan") for result in group]
            style = "o-" if is_ours(name) else ":" if name == _BASELINE else ".--"
            axes.plot(speedups, style, label=name, markersize=4)
        axes.set_xticks(range(len(group)), [str(each.shape[0]) for each in group], rotation=60)
        axes.set(title=f"N = {n}, K = {k}", xlabel="M")
        axes.grid(alpha=0.25)
    assert first is not None
    first.set(ylabel="speed, as a multiple of bf16's", ylim=(0, None))
    figure.legend(*first.get_legend_handles_labels(), loc="outside right center")
    figure.suptitle(title)
    figure.savefig(path, dpi=110)

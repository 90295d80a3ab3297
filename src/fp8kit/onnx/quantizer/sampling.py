"""The part of the calibration data on which harm is measured."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TypeVar

from fp8kit.onnx.quantizer.calibration import Feeds

_MOST_KEPT = 16
_MOST_CUT = 4  # each batch costs the host time, and rounds the weights again

_Item = TypeVar("_Item")


class Sample:
    """A few batches, spread evenly over a stream of unknown length."""

    def __init__(self, batched_inputs: Collection[str]) -> None:
        """`batched_inputs` share a first axis of any size, along which a batch can be cut."""
        self.batched_inputs = list(batched_inputs)
        self.batches: list[Feeds] = []
        self.seen, self._step = 0, 1

    def add(self, feeds: Feeds) -> None:
        if self.seen % self._step == 0:
            self.batches.append(feeds)
        if len(self.batches) > _MOST_KEPT:
            self.batches, self._step = self.batches[::2], self._step * 2
        self.seen += 1

    def part(self, size: float) -> Sequence[Feeds]:
        """About as much as `size` batches, and at least one row."""
        if size >= len(self.batches):
            return self.batches
        if not self.batched_inputs or size >= _MOST_CUT:
            return _spread(self.batches, int(size))
        rows = int(size * sum(map(self._rows, self.batches)) / len(self.batches))
        chosen = _spread([each for each in self.batches if self._rows(each)], min(rows, _MOST_CUT))
        return [self._cut(feeds, round(rows / len(chosen))) for feeds in chosen]

    def _rows(self, feeds: Feeds) -> int:
        return len(feeds[self.batched_inputs[0]])

    def _cut(self, feeds: Feeds, count: int) -> Feeds:
        rows = _spread(range(self._rows(feeds)), count)
        return {**feeds, **{name: feeds[name][rows] for name in self.batched_inputs}}


def _spread(items: Sequence[_Item], count: int) -> list[_Item]:
    count = min(max(count, 1), len(items))
    return [items[index * len(items) // count] for index in range(count)]

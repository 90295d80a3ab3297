"""What kernels know of the session that runs them."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor

from fp8kit.onnx.graph import Node
from fp8kit.onnx.tensors import torch_dtype


@dataclass(eq=False)
class Context:
    """`device` takes results that have no data input. `float_dtype` stands for float32."""

    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    float_dtype: torch.dtype = torch.float32
    _indexers: dict[str, int] = field(default_factory=dict, init=False)
    _faults: dict[torch.device, Tensor] = field(default_factory=dict, init=False)

    def dtype(self, stated: int | torch.dtype) -> torch.dtype:
        """The type that holds values of the file's type."""
        dtype = stated if isinstance(stated, torch.dtype) else torch_dtype(stated)
        return self.float_dtype if dtype == torch.float32 else dtype

    def positions(self, indices: Tensor, size: int, node: Node) -> tuple[Tensor, Tensor | None]:
        """`indices` as int64 from 0 to `size` - 1, and on a GPU a mask of those out of range.

        There a bad index cannot be seen without waiting, and would stop every later kernel of the
        process. So it is moved into range, and left for `check_indices` to report.
        """
        indices = indices.long()
        if not indices.numel():
            return indices, None
        if not size:
            raise ValueError(f"{node.op} cannot index an empty axis.")
        if not indices.is_cpu:
            return self._positions_without_waiting(indices, size, node)
        lowest, highest = (int(each) for each in indices.aminmax())
        if lowest < -size or highest >= size:
            raise ValueError(
                f"{node.op}'s indices must be from {-size} to {size - 1}; "
                f"got {highest if highest >= size else lowest}."
            )
        return indices % size if lowest < 0 else indices, None

    def _positions_without_waiting(
        self, indices: Tensor, size: int, node: Node
    ) -> tuple[Tensor, Tensor]:
        if indices.device not in self._faults:
            with torch.inference_mode(False):
                self._faults[indices.device] = indices.new_zeros(())
        number = self._indexers.setdefault(f"{node.op} node {node.name!r}", len(self._indexers) + 1)
        clamped = indices.clamp(-size, size - 1)
        bad = clamped != indices
        self._faults[indices.device].masked_fill_(bad.any(), number)
        return clamped % size, bad

    def check_indices(self) -> None:
        """Raises if an index was out of range on a GPU since the last check. Waits for it."""
        for fault in self._faults.values():
            if number := int(fault):
                fault.zero_()
                raise ValueError(
                    f"{list(self._indexers)[number - 1]} got an index outside its data. "
                    "Check the model's integer inputs, such as token ids."
                )

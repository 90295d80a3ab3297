"""Runs a file's own nodes one by one, for those who need to see or change what passes between."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fp8kit.onnx.files.loading import ModelSource, load_model
from fp8kit.onnx.files.reading import read_graph
from fp8kit.onnx.graph import Graph
from fp8kit.onnx.runtime.assembly import assemble
from fp8kit.onnx.runtime.feeds import checked_feeds
from fp8kit.onnx.runtime.folding import constant_limit, fold
from fp8kit.onnx.runtime.placement import session_device
from fp8kit.onnx.runtime.precision import plain_arithmetic
from fp8kit.onnx.runtime.program import Intercept


class Interpreter:
    """Nothing is fused, folded or narrowed. `graph` is what it runs."""

    def __init__(
        self, model: ModelSource | Graph, device: torch.device | str | None = None
    ) -> None:
        self.device = session_device(device)
        self.graph = model if isinstance(model, Graph) else read_graph(load_model(model))
        with plain_arithmetic(self.device):
            fold(self.graph, constant_limit(self.graph), keep_fp8=True)  # only for its limit
            self._assembly = assemble(self.graph, self.device, torch.float32)

    def run(
        self, feeds: Mapping[str, Any], intercept: Intercept | None = None
    ) -> dict[str, Tensor]:
        """The graph's outputs, on the device.

        `intercept(node, inputs, kernel)` stands in for the kernel of each node of the main graph,
        Constant aside. It must not change its inputs. Shapes and small constants are on the CPU.
        """
        tensors, program = checked_feeds(feeds, self.graph.inputs), self._assembly.program
        with plain_arithmetic(self.device):
            try:
                results = program.run(self._assembly.bind(tensors, program), intercept)
            finally:
                self._assembly.check_indices()
            return {
                port.name: result.clone(memory_format=torch.contiguous_format)
                for port, result in zip(self.graph.outputs, results, strict=True)
            }

"""Runs an ONNX model on PyTorch, with the interface of onnxruntime's InferenceSession."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from onnx import TensorProto
from torch import Tensor

from fp8kit.checks import OUTPUT_DTYPES, check_dtype
from fp8kit.onnx import fusion
from fp8kit.onnx.files.element_types import infer_types
from fp8kit.onnx.files.loading import ModelSource, load_model
from fp8kit.onnx.files.reading import overridable_ports, read_graph
from fp8kit.onnx.graph import Graph, Port
from fp8kit.onnx.runtime.assembly import assemble
from fp8kit.onnx.runtime.executor import Executor
from fp8kit.onnx.runtime.feeds import checked_feeds, output_positions
from fp8kit.onnx.runtime.folding import constant_limit, fold
from fp8kit.onnx.runtime.placement import session_device
from fp8kit.onnx.runtime.precision import plain_arithmetic
from fp8kit.onnx.runtime.widening import mark_wide_nodes
from fp8kit.onnx.tensors import onnx_type, to_array


class NodeArg(NamedTuple):
    """An input or output as onnxruntime describes it, with a `type` such as "tensor(float)"."""

    name: str
    type: str
    shape: list[int | str | None]


class Session:
    """A model that is ready to run on one device: by default the GPU, if there is one.

    `model` is a path, bytes or a ModelProto, which is not changed. One with external data needs its
    path. A file that is damaged or unsupported raises ValueError here.

    `float_dtype` is the type that the file's float32 values are computed in. Feeds and results keep
    the file's types, and masks, positions and scales stay in float32. So may an If, Loop or Scan
    that carries them, whose products then do not run in FP8. Without `fuse`, each node runs by
    itself and nothing is multiplied in FP8. Without `replay`, no device graph is made. `fp8_nodes`
    names the file's nodes that are computed in FP8.

    Threads and streams may share a session, and their runs take turns. Inputs with a stored default
    are folded as constants, so a run that feeds another set of them first prepares the model again.
    """

    def __init__(
        self,
        model: ModelSource,
        device: torch.device | str | int | None = None,
        *,
        float_dtype: torch.dtype = torch.float32,
        fuse: bool = True,
        replay: bool = True,
    ) -> None:
        check_dtype("float_dtype", float_dtype, OUTPUT_DTYPES)
        self.device, self.float_dtype = session_device(device), float_dtype
        self._fuse, self._replay = fuse, replay
        self._lock = threading.RLock()
        self._last_work: torch.cuda.Event | None = None

        model = load_model(model)
        graph, self._overridable = read_graph(model), overridable_ports(model)
        del model  # a second copy of the weights
        self._inputs, self._outputs = graph.inputs, graph.outputs
        self._original = graph if self._overridable else None
        self._overriding: dict[tuple[str, ...], Executor] = {}
        with self._turn():
            self._usual, self.fp8_nodes = self._prepare(graph)
        self._last = self._usual

    def get_inputs(self) -> list[NodeArg]:
        return [_described(port) for port in self._inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [_described(port) for port in self._outputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [_described(port) for port in self._overridable]

    @property
    def replayed(self) -> bool:
        """Whether the last run was the replay of a device graph."""
        return self._last.replayed

    @property
    def why_no_replay(self) -> str | None:
        """None if feeds of shapes that have been seen before are run as a device graph."""
        if why_no_replay := self._usual.assembly.why_no_replay:
            return why_no_replay
        if self.device.type != "cuda":
            return "the session is on the CPU"
        return None if self._replay else "replay is turned off"

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]
    ) -> list[NDArray[Any]]:
        """The named outputs, or all of them, as new arrays.

        Every output is computed. FP8 and bfloat16 come in ml_dtypes' types. A feed of the wrong
        type, rank or size is refused, and so is a symbolic dimension with two sizes, which
        onnxruntime lets pass. An index out of range raises a ValueError that names the node.
        """
        with self._turn() as capturing:
            if capturing:
                raise ValueError("run waits for the device; in a capture, use run_tensors.")
            try:
                results = self.run_tensors(output_names, input_feed)
            finally:  # or a run that failed could leave its bad index to the next
                self._last.assembly.check_indices()
        return [to_array(result) for result in results]

    def run_tensors(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]
    ) -> list[Tensor]:
        """As `run`, but it gives new tensors on the device, and does not wait for them.

        On a GPU, floats that are gathered with an index out of range are NaN, and so is all that
        such a scatter gives. For integers, call `check_indices`.

        It can be captured in a graph of your own, once it has run outside with the same shapes. The
        session must outlive that graph, whose replays do not take turns with its runs.
        """
        positions = output_positions(output_names, self._outputs)
        feeds = checked_feeds(input_feed, self._inputs, self._overridable)
        with self._turn() as capturing:
            self._last = executor = self._executor_for(feeds)
            results = executor.run_in_capture(feeds) if capturing else executor.run(feeds)
            return [self._own_copy(results[at], self._outputs[at]) for at in positions]

    def check_indices(self) -> None:
        """Waits for the device, and raises if `run_tensors` met an index out of range on it."""
        with self._turn():
            self._last.assembly.check_indices()

    @contextmanager
    def _turn(self) -> Iterator[bool]:
        """Puts runs in one order, on the host and on the device. Tells if the caller captures."""
        with self._lock:
            if self.device.type != "cuda":
                yield False
                return
            with torch.cuda.device(self.device):
                if torch.cuda.is_current_stream_capturing():
                    yield True
                    return
                stream = torch.cuda.current_stream()
                if self._last_work is not None:
                    stream.wait_event(self._last_work)
                try:
                    yield False
                finally:
                    self._last_work = stream.record_event(self._last_work)

    def _prepare(self, graph: Graph) -> tuple[Executor, list[str]]:
        limit, graph = constant_limit(graph), graph.pruned()
        with plain_arithmetic(self.device):
            graph, types = fold(graph, limit, keep_fp8=self._fuse), {}
            if self.float_dtype != torch.float32:
                mark_wide_nodes(graph, types := infer_types(graph))
            if self._fuse:
                graph = fusion.fuse(graph, self.device, self.float_dtype)
                graph = fold(graph, limit, keep_fp8=False)
            narrowable = {name for name, dtype in types.items() if dtype == torch.float32}
            assembly = assemble(graph, self.device, self.float_dtype, narrowable)
        return Executor(assembly, self.device, self._replay), _fp8_nodes(graph)

    def _executor_for(self, feeds: Mapping[str, Tensor]) -> Executor:
        """Initializers are folded, so to feed some takes a graph in which they are inputs."""
        ports = [port for port in self._overridable if port.name in feeds]
        if not (self._original and ports):
            return self._usual
        if (names := tuple(port.name for port in ports)) not in self._overriding:
            graph = self._original
            constants = {name: x for name, x in graph.constants.items() if name not in names}
            graph = replace(graph, constants=constants, inputs=[*graph.inputs, *ports])
            self._overriding = {names: self._prepare(graph)[0]}
        return self._overriding[names]

    def _own_copy(self, result: Tensor, port: Port) -> Tensor:
        return result.to(port.dtype, memory_format=torch.contiguous_format, copy=True)


def _fp8_nodes(graph: Graph) -> list[str]:
    return list(dict.fromkeys(name for node in graph.all_nodes for name in node.fp8_nodes))


def _described(port: Port) -> NodeArg:
    element = TensorProto.DataType.Name(onnx_type(port.dtype)) if port.dtype else "undefined"
    return NodeArg(port.name, f"tensor({element.lower()})", list(port.shape or ()))

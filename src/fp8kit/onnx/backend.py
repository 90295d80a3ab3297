"""ONNX's backend interface over `Session`. The module itself serves as the backend."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, defs, helper
from onnx.backend import base

from fp8kit.onnx.operators.registry import NEWEST_OPSET
from fp8kit.onnx.runtime.session import Session
from fp8kit.onnx.tensors import onnx_type, to_tensor

__all__ = ["Backend", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_DEVICE = re.compile(r"CPU(?::0)?|CUDA(?::(\d+))?")


class PreparedModel(base.BackendRep):
    def __init__(self, session: Session) -> None:
        self.session = session
        names = [port.name for port in session.get_outputs()]
        self._results = base.namedtupledict("Outputs", names)

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """`inputs` is one array, a list in the model's order, or a mapping by name.

        The result can be indexed by position and by name.
        """
        if options:
            raise TypeError(f"run takes no options; got {', '.join(options)}.")
        feeds = _by_name([port.name for port in self.session.get_inputs()], inputs)
        return self._results(*self.session.run(None, feeds))


class Backend(base.Backend):
    """`device` is "CPU", "CUDA" or "CUDA:1", on ROCm too. Other keywords go to `Session`."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        named = _DEVICE.fullmatch(device)
        if named is None or device.startswith("CPU"):
            return named is not None
        return int(named[1] or 0) < torch.cuda.device_count()

    @classmethod
    def is_compatible(cls, model: ModelProto, device: str = "CPU", **options: Any) -> bool:
        """Whether `prepare` would succeed."""
        try:
            cls.prepare(model, device, **options)
        except ValueError:
            return False
        return True

    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **options: Any) -> PreparedModel:
        if not cls.supports_device(device):
            raise ValueError(
                f"device must be 'CPU', or 'CUDA' or 'CUDA:n' for one of this machine's "
                f"{torch.cuda.device_count()} GPUs; got {device!r}."
            )
        # ONNX's test runner hands a case's tolerances to the backend as well.
        options = {name: value for name, value in options.items() if name not in ("rtol", "atol")}
        where = "cpu" if device.startswith("CPU") else device.lower()
        return PreparedModel(Session(model, where, **options))

    @classmethod
    def run_model(
        cls, model: ModelProto, inputs: Any, device: str = "CPU", **options: Any
    ) -> tuple[Any, ...]:
        return cls.prepare(model, device, **options).run(inputs)

    @classmethod
    def run_node(
        cls,
        node: NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        """Runs it at `opset_version`, or else at the newest. `outputs_info` is not needed."""
        opset = options.pop("opset_version", min(NEWEST_OPSET, defs.onnx_opset_version()))
        feeds = _by_name([name for name in node.input if name], inputs)
        ports = [
            helper.make_tensor_value_info(name, onnx_type(value.dtype), value.shape)
            for name, value in feeds.items()
        ]
        results = [ValueInfoProto(name=name) for name in node.output if name]
        graph = helper.make_graph([node], node.op_type, ports, results)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])
        return cls.run_model(model, feeds, device, **options)


def _by_name(names: Sequence[str], inputs: Any) -> dict[str, torch.Tensor]:
    if isinstance(inputs, (np.ndarray, np.generic, torch.Tensor, TensorProto)):
        inputs = [inputs]
    if not isinstance(inputs, Mapping):
        if len(inputs) != len(names):
            raise ValueError(f"inputs must have a value for each of {names}; got {len(inputs)}.")
        inputs = dict(zip(names, inputs, strict=True))
    feeds = {}
    for name, value in inputs.items():
        try:
            feeds[name] = to_tensor(value)
        except TypeError as error:
            raise TypeError(f"input {name!r}: {error}") from None
    return feeds


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device

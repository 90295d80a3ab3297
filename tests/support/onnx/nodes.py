"""Models of one ONNX node, written once for every opset."""

from typing import NamedTuple

import numpy as np
import onnxruntime
from onnx import ValueInfoProto, defs, helper, numpy_helper

from fp8kit.onnx import Session

OPSETS = range(11, 29)
MISSING_IN_OLD_ONNXRUNTIME = {"DeformConv", "Swish", "TensorScatter"}
FAULTY_IN_OLD_ONNXRUNTIME = {"AveragePool", "LayerNormalization", "ReduceSum", "RotaryEmbedding"}

onnxruntime.set_default_logger_severity(3)


class Stored(NamedTuple):
    """An input that the file holds."""

    value: np.ndarray


def stored(values, dtype=np.float32):
    return Stored(np.array(values, dtype))


class Case:
    """Arrays are fed. A keyword is an attribute or a stored input, as the opset has it."""

    def __init__(self, op, *inputs, outputs=1, opsets=OPSETS, **settings):
        self.op, self.inputs, self.outputs, self.settings = op, inputs, outputs, settings
        self.opsets = opsets

    def __repr__(self):
        shapes = [f"{x.dtype}{list(x.shape)}" for x in self.inputs if isinstance(x, np.ndarray)]
        return f"{self.op}({', '.join(shapes)}, {self.settings})"

    def versions(self):
        """One opset for each definition of the operator that has all the settings."""
        found = {}
        for opset in self.opsets:
            if defs.has(self.op, opset):
                schema = defs.get_schema(self.op, opset)
                known = {*schema.attributes, *(formal.name for formal in schema.inputs)}
                if known.issuperset(self.settings):
                    found.setdefault(schema.since_version, opset)
        return list(found.values())

    def model(self, opset=None):
        """The model and its feeds."""
        opset = opset or self.versions()[-1]
        schema = defs.get_schema(self.op, opset)
        inputs = list(self.inputs)
        for formal in schema.inputs[len(inputs) :]:
            value = self.settings.get(formal.name)
            if value is None and formal.option == defs.OpSchema.FormalParameterOption.Single:
                value = stored([])
            inputs.append(stored(value, np.int64) if type(value) in (list, int) else value)
        while inputs and inputs[-1] is None:
            inputs.pop()
        named = {f"in{place}": x for place, x in enumerate(inputs)}
        feeds = {name: x for name, x in named.items() if isinstance(x, np.ndarray)}
        outputs = [f"out{place}" for place in range(self.outputs)]
        attributes = {key: x for key, x in self.settings.items() if key in schema.attributes}
        names = ["" if x is None else name for name, x in named.items()]
        graph = helper.make_graph(
            [helper.make_node(self.op, names, outputs, "tested", **attributes)],
            self.op,
            [
                helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
                for n, x in feeds.items()
            ],
            [ValueInfoProto(name=name) for name in outputs],
            [numpy_helper.from_array(x.value, n) for n, x in named.items() if type(x) is Stored],
        )
        imports = [helper.make_opsetid("", opset)]
        return helper.make_model(graph, opset_imports=imports, ir_version=10), feeds

    def run(self, device="cpu", opset=None, **options):
        model, feeds = self.model(opset)
        return Session(model, device, **options).run(None, feeds)


def in_onnxruntime(model, feeds):
    """None if it has no kernel for this opset or type."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )
    except Exception as error:
        if any(words in str(error) for words in ("NOT_IMPLEMENTED", "official support")):
            return None
        raise
    return session.run(None, feeds)

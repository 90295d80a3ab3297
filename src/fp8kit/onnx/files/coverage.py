"""Whether the runner has all that a model uses, judged before any of its tensors is converted."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from onnx import FunctionProto, ModelProto, NodeProto, defs

from fp8kit.checks import printable
from fp8kit.onnx.files.fields import schema_of
from fp8kit.onnx.files.loading import STANDARD_DOMAINS, check_nesting
from fp8kit.onnx.files.tensorrt import standard_node
from fp8kit.onnx.operators import OPERATORS
from fp8kit.onnx.operators.registry import NEWEST_OPSET, OLDEST_OPSET

CONTROL_FLOW = ("If", "Loop", "Scan")
MOST_NODES = 1_000_000  # with every function call expanded

FunctionKey = tuple[str, str, str]


def functions_of(model: ModelProto) -> dict[FunctionKey, FunctionProto]:
    return {(each.domain, each.name, each.overload): each for each in model.functions}


def function_key(node: NodeProto) -> FunctionKey:
    return node.domain, node.op_type, node.overload


def standard_opset(owner: ModelProto | FunctionProto) -> int | None:
    versions = [each.version for each in owner.opset_import if each.domain in STANDARD_DOMAINS]
    return max(versions, default=None)


def check_coverage(model: ModelProto) -> None:
    survey = _Survey(model)
    nodes = survey.count_nodes(model.graph.node, standard_opset(model), 0)
    faults = list(survey.opset_faults)
    if survey.unsupported:
        listed = ", ".join(
            f"{printable(str(op))} ({count} node{'s' * (count > 1)})"
            for op, count in sorted(survey.unsupported.items())
        )
        faults.append(f"the model has operators that fp8kit does not support: {listed}.")
    if nodes > MOST_NODES:
        faults.append(
            f"the model has {nodes:,} nodes once its functions are expanded; the limit is "
            f"{MOST_NODES:,}."
        )
    if faults:
        raise ValueError(" Also, ".join(faults))


class _Survey:
    def __init__(self, model: ModelProto) -> None:
        self.functions = functions_of(model)
        self.unsupported: Counter[str] = Counter()
        self.opset_faults: dict[str, None] = {}
        self.sizes: dict[FunctionKey, int] = {}
        self.calling: list[FunctionKey] = []

    def count_nodes(self, nodes: Iterable[NodeProto], opset: int | None, depth: int) -> int:
        check_nesting(depth)
        count = 0
        for node in nodes:
            count += 1
            if (key := function_key(node)) in self.functions:
                count += self._function_size(key, opset, depth)
            else:
                standard, own_opset = standard_node(node)
                self._judge(standard, own_opset or opset)
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    count += self.count_nodes(attribute.g.node, opset, depth + 1)
        return count

    def _function_size(self, key: FunctionKey, opset: int | None, depth: int) -> int:
        function = self.functions[key]
        if key in self.calling:
            raise ValueError(f"function {function.name!r} calls itself, which ONNX does not allow.")
        if key not in self.sizes:
            self.calling.append(key)
            opset = standard_opset(function) or opset
            self.sizes[key] = self.count_nodes(function.node, opset, depth + 1)
            self.calling.pop()
        return self.sizes[key]

    def _judge(self, node: NodeProto, opset: int | None) -> None:
        op = node.op_type
        if node.domain not in STANDARD_DOMAINS:
            self.unsupported[f"{node.domain}.{op}"] += 1
            return
        if op not in OPERATORS and op not in (*CONTROL_FLOW, "Constant"):
            self.unsupported[op] += 1
        elif opset is None:
            self.opset_faults["the model is truncated, or names no standard opset."] = None
        elif not _means_what_we_run(op, opset):
            newest = min(NEWEST_OPSET, defs.onnx_opset_version())
            self.opset_faults[
                f"the model uses opset {opset}; fp8kit runs opsets {OLDEST_OPSET} to {newest}. "
                "Export it again, or convert it with onnx.version_converter."
            ] = None
        elif schema_of(op, opset) is None:
            self.unsupported[f"{op} at opset {opset}"] += 1


def _means_what_we_run(op: str, opset: int) -> bool:
    """An opset outside our range will do for an operator that is defined the same there."""
    if not 0 < opset <= defs.onnx_opset_version():
        return False
    nearest = min(max(opset, OLDEST_OPSET), NEWEST_OPSET)
    theirs, ours = schema_of(op, opset), schema_of(op, nearest)
    return (theirs and theirs.since_version) == (ours and ours.since_version)

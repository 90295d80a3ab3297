"""One node in place of several, which it still runs one by one for shapes that it does not take.

Ranks are known only at run time. A residual may then turn out to broadcast, for one.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from fp8kit.backends.epilogues import Results
from fp8kit.onnx.fusion.editing import Editor
from fp8kit.onnx.graph import Node
from fp8kit.onnx.operators import Context, kernel_for
from fp8kit.onnx.runtime.program import named_outputs

Fused = Callable[[Mapping[str, Tensor]], Results | None]


def merge(editor: Editor, nodes: Sequence[Node], outputs: list[str], fused: Fused) -> Node:
    """`fused` gets the nodes' inputs by name. It gives values, codes or both, as `outputs` are."""
    made = {name for node in nodes for name in node.outputs}
    reads = dict.fromkeys(name for node in nodes for name in node.reads if name not in made)
    context = Context(editor.device, editor.float_dtype)
    steps = [(node, node.kernel or kernel_for(node, context)) for node in nodes]

    def kernel(*inputs: Tensor) -> list[Tensor | None]:
        given = dict(zip(reads, inputs, strict=True))
        if (results := fused(given)) is not None:
            return [each for each in results if each is not None]
        values: dict[str, Tensor | None] = {"": None, **given}
        for node, step in steps:
            found = step(*(values[name] for name in node.inputs))
            values.update(zip(node.outputs, named_outputs(node.outputs, found), strict=True))
        return [values[name] for name in outputs]

    op = "+".join(node.op for node in nodes)
    products = tuple(name for node in nodes for name in node.fp8_nodes)
    merged = Node(op, nodes[0].name, list(reads), outputs, kernel=kernel, fp8_nodes=products)
    editor.replace(nodes, merged)
    return merged

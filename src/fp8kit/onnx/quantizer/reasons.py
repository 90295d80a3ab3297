"""Why a product is left in high precision, whatever harm it would do."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from difflib import get_close_matches
from fnmatch import fnmatchcase

from fp8kit.checks import OUTPUT_DTYPES
from fp8kit.formats import dtype_name
from fp8kit.onnx.graph import Graph
from fp8kit.onnx.quantizer.calibration import Observer
from fp8kit.onnx.quantizer.products import PRODUCTS, Product, scores_a_vocabulary

SKIPPED = "named in skip"
HEAD = "a vocabulary head"
NESTED = "in a subgraph, which calibration does not enter"


def nested_products(graph: Graph) -> list[str]:
    return [each.name for node in graph.nodes for each in node.inner_nodes if each.op in PRODUCTS]


def skipped_nodes(skip: Iterable[str] | str | None, names: Collection[str]) -> set[str]:
    """Each entry is a node's name, or else a pattern with * and ?."""
    if skip is not None and not isinstance(skip, Iterable):
        raise TypeError(f"skip must be a list of node names; got {type(skip).__name__}.")
    skipped = set()
    for entry in [skip] if isinstance(skip, str) else skip or ():
        if not isinstance(entry, str):
            raise TypeError(f"skip must hold node names; got {entry!r}.")
        matches = [entry] if entry in names else [n for n in names if fnmatchcase(n, entry)]
        if not matches:
            near = [name for name in names if entry in name] or get_close_matches(entry, names, 1)
            hint = f" Did you mean {near[0]!r}? A * stands for any text." if near else ""
            raise ValueError(
                f"skip has {entry!r}, which names no MatMul, Gemm, Conv or shortcut.{hint}"
            )
        skipped.update(matches)
    return skipped


def is_head(product: Product, seen: Observer, tables: Iterable[str]) -> bool:
    """For a product whose values reach no other. `tables` names the model's embeddings."""
    name, is_weight, axis = product.operands[1]
    if product.op == "Conv" or not is_weight or axis is None or name not in seen.constants:
        return False
    weight = seen.constants[name]
    if weight.ndim != 2 or not weight.numel():
        return False
    shapes = [tuple(seen.constants[each].shape) for each in tables if each in seen.constants]
    return scores_a_vocabulary(weight.shape[axis], weight.numel() // weight.shape[axis], shapes)


def why_not_fp8(product: Product, seen: Observer) -> str | None:
    if all(operand.is_weight for operand in product.operands):
        return "a product of constants, which is computed once"
    if product.name not in seen.dtypes:
        return "no output needs it"
    if (dtype := seen.dtypes[product.name]) not in OUTPUT_DTYPES:
        return f"a product in {dtype_name(dtype)}"
    if not seen.flops[product.name]:
        return "it was empty in calibration"
    if any(not is_weight and not seen.ranges[name].amax for name, is_weight, _ in product.operands):
        return "an input was all zeros in calibration, which gives no scale"
    return None

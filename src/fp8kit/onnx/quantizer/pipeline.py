"""quantize: prepare a model, calibrate it, choose what to leave, and rewrite the rest."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any, Literal

import torch
from onnx import ModelProto

from fp8kit.checks import checked_number
from fp8kit.devices import Target, architecture_of, fp8_dtype
from fp8kit.formats import Format, dtype_name, format_of
from fp8kit.onnx.files.batches import batched_inputs
from fp8kit.onnx.files.loading import ModelSource, copy_of, load_model
from fp8kit.onnx.quantizer import conversion, preparing, reasons
from fp8kit.onnx.quantizer.calibration import Feeds, Observer, checked_batches
from fp8kit.onnx.quantizer.choice import Choice, choose
from fp8kit.onnx.quantizer.harm import Meter
from fp8kit.onnx.quantizer.products import embedding_tables, find_products, last_products, units_of
from fp8kit.onnx.quantizer.ranking import MOST_TRIALS
from fp8kit.onnx.quantizer.report import QuantizationReport, attach_report
from fp8kit.onnx.quantizer.rewriting import rewrite
from fp8kit.onnx.quantizer.sampling import Sample
from fp8kit.onnx.quantizer.scales import choose_scales
from fp8kit.onnx.quantizer.shortcuts import find_shortcuts, worthwhile
from fp8kit.onnx.runtime.interpreter import Interpreter

MIN_SQNR = {"e4m3": 20.0, "e5m2": 14.0}  # a bit of mantissa is worth 6 dB

# FLOPs for ranking the products, and for each check: about 40 s and 5 s of one CPU core.
_RANKING_WORK, _CHECKING_WORK = 2e12, 2.5e11


def quantize(
    model: ModelSource,
    calibration: Iterable[Mapping[str, Any]],
    *,
    target: Target = None,
    dtype: torch.dtype | None = None,
    percentile: float | None = None,
    skip: Iterable[str] | str | None = None,
    min_sqnr: float | Literal["auto"] | None = "auto",
    quantize_heads: bool = False,
    quantize_shortcuts: bool = True,
    device: torch.device | str | None = None,
) -> ModelProto:
    """A copy of `model` whose MatMul, Gemm and Conv nodes read FP8, as standard Q/DQ at opset 21.

    `calibration` gives {input name: array} for each batch. It runs once, on `device`, so a
    generator will do. Empty data is refused, as is NaN or infinity in the data or in a product's
    operand; a mask may hold -inf. So is a model whose products are quantised already. An
    activation's scale comes from its largest magnitude, or from that `percentile` of those that are
    not zero.

    The format is `dtype`, or else the E4M3 for `target`, which by default is this machine: FNUZ for
    every AMD card, since MIGraphX parses no other, and OCP for the rest.

    With `quantize_shortcuts`, a float32 shortcut that is added to a quantised convolution's result
    is read in FP8 too, if nothing else needs its float value. A transformer's residual stream is
    not.

    These stay in high precision, and `quantization_report` tells which and why:

    - The nodes in `skip`, by name or by a pattern with *. A shortcut goes by the name of its Add,
      and a node without a name by its operator and position: "MatMul_12". A name that matches
      nothing is an error.
    - Vocabulary heads, unless `quantize_heads` is set. A head feeds no other product and widens its
      input, to as many outputs as an embedding has rows, or eightfold to at least 10,000.
    - Products in a subgraph, of integers or float64, or of two constants, those that no output
      needs, and those whose input was empty or all zeros throughout calibration.
    - The nodes that make most noise for their FLOPs, until each output reaches `min_sqnr` decibels:
      20 by default, or 14 in E5M2. With None, noise is not measured. For a label, an index or a
      mask, the scores that decide it are measured. Up to a fifth of the FLOPs may also be left to
      reach the aim without the logits' mean and, with 16 products or more, to gain a margin of 1.5
      dB for new inputs. Nothing in this is random.

    Older opsets and local functions are converted by onnx, and the outputs compared on the first
    batch. A newer opset stays if onnx cannot convert it.
    """
    own_dtype = torch.float8_e4m3fnuz if architecture_of(target).is_amd else fp8_dtype(target)
    fmt = format_of(own_dtype if dtype is None else dtype)
    percentile, floor = _checked_percentile(percentile), _checked_floor(min_sqnr, fmt)
    model, interpreter, batches = _prepared(load_model(model), calibration, device)
    graph, fed = model.graph, [port.name for port in interpreter.graph.inputs]

    products = {product.name: product for product in find_products(graph, fed)}
    nested = reasons.nested_products(interpreter.graph)
    sums = {shortcut.name: shortcut for shortcut in find_shortcuts(graph)}
    skipped = reasons.skipped_nodes(skip, [*products, *nested, *sums])
    tables = embedding_tables(graph, fed)
    needed = {node.name for node in interpreter.graph.pruned().nodes}
    live = {name: product for name, product in products.items() if name in needed}
    seen = Observer(
        live,
        sums if quantize_shortcuts else {},
        skipped,
        tables,
        with_histograms=percentile is not None,
    )
    sample = Sample(batched_inputs(model))
    for feeds in batches:
        seen.start_batch()
        interpreter.run(feeds, seen)
        sample.add(feeds)

    heads = {name for name in last_products(graph) if reasons.is_head(products[name], seen, tables)}
    left = dict.fromkeys(() if quantize_heads else heads, reasons.HEAD)
    left |= dict.fromkeys(skipped, reasons.SKIPPED) | dict.fromkeys(nested, reasons.NESTED)
    for name, product in products.items():
        if name not in left and (reason := reasons.why_not_fp8(product, seen)):
            left[name] = reason

    limits = {name: each.limit(percentile) for name, each in seen.ranges.items()}
    open_ones = [product for name, product in products.items() if name not in left]
    possible = worthwhile(seen.shortcuts.values(), products.keys() - left.keys())
    shortcuts = [
        each for each in possible if each.name not in left and limits.get(each.operand.name)
    ]
    scales = choose_scales(open_ones, shortcuts, limits, seen.constants, fmt)
    shares = _flop_shares(seen, aside=heads.intersection(left))
    sqnr = None
    if floor is not None and open_ones:
        meter = Meter(interpreter, open_ones, shortcuts, scales, fmt)
        units = {unit: sum(shares[name] for name in unit) for unit in units_of(graph, open_ones)}
        units |= {(shortcut.name,): 0.0 for shortcut in shortcuts}
        choice = _measured(meter, units, floor, sample, seen.flops.total())
        left |= choice.left
        sqnr = choice.sqnr if math.isfinite(choice.sqnr) else None

    chosen = {
        product: seen.dtypes[product.name] for product in open_ones if product.name not in left
    }
    possible = worthwhile(possible, products.keys() - left.keys())
    shortcuts = [each for each in shortcuts if each in possible and each.name not in left]
    rewrite(graph, chosen, shortcuts, scales, seen.constants, fmt)
    report = QuantizationReport(
        dtype=dtype_name(fmt.dtype),
        quantized=[product.name for product in chosen],
        left={name: left[name] for name in (*products, *nested) if name in left},
        fp8_share=min(1.0, math.fsum(shares[product.name] for product in chosen)),
        batches=sample.seen,
        sqnr=sqnr,
        shortcuts=[each.name for each in shortcuts],
        left_shortcuts={each.name: left[each.name] for each in possible if each.name in left},
    )
    attach_report(model, report)
    if not chosen:
        warnings.warn(f"Nothing was quantised: {report}", stacklevel=2)
    return copy_of(model)  # protobuf frees the float weights only with their model


def _checked_percentile(percentile: float | None) -> float | None:
    if percentile is not None and not 50 <= checked_number("percentile", percentile) <= 100:
        raise ValueError(f"percentile must be from 50 to 100, such as 99.99; got {percentile}.")
    return percentile


def _checked_floor(min_sqnr: float | str | None, fmt: Format) -> float | None:
    if min_sqnr is None:
        return None
    floor = MIN_SQNR[fmt.kind] if min_sqnr == "auto" else checked_number("min_sqnr", min_sqnr)
    if not 0 <= floor <= 100:
        raise ValueError(f"min_sqnr must be from 0 to 100 decibels, or None; got {min_sqnr}.")
    return floor


def _prepared(
    source: ModelProto, calibration: Iterable[Mapping[str, Any]], device: torch.device | str | None
) -> tuple[ModelProto, Interpreter, Iterator[Feeds]]:
    interpreter = Interpreter(source, device)
    preparing.check_not_quantized(interpreter.graph)
    batches = checked_batches(calibration, interpreter.graph.inputs)
    first = next(batches)
    model = preparing.named_copy(source)
    if conversion.convert(model, interpreter.graph):
        expected = interpreter.run(first)
        del interpreter
        interpreter = Interpreter(model, device)
        conversion.check_unchanged(interpreter.run(first), expected)
    return model, interpreter, chain([first], batches)


def _flop_shares(seen: Observer, aside: set[str]) -> dict[str, float]:
    flops = {
        name: seen.flops[name]
        for name, product in seen.products.items()
        if name not in aside and not all(operand.is_weight for operand in product.operands)
    }
    total = sum(flops.values())
    return {name: count / total for name, count in flops.items() if count}


def _measured(
    meter: Meter, shares: Mapping[tuple[str, ...], float], floor: float, sample: Sample, flops: int
) -> Choice:
    batch_flops = flops / sample.seen
    # A trial computes only what follows its product: half of the model, on average.
    ranking = _RANKING_WORK / (batch_flops * min(len(shares), MOST_TRIALS) / 2)
    checking = _CHECKING_WORK / batch_flops
    few, many = sample.part(min(ranking, checking)), sample.part(checking)
    try:
        return choose(meter, shares, floor, few, many)
    except ValueError:
        if not sample.batched_inputs or few is sample.batches:
            raise
    sample.batched_inputs.clear()  # some exports declare a free batch size, and fix it inside
    return _measured(meter, shares, floor, sample, flops)

"""What the quantiser did to a model. The model carries it, so that a saved file can tell too."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from onnx import ModelProto

from fp8kit.checks import printable
from fp8kit.onnx.files.loading import ModelSource, load_model

_KEY = "fp8kit.quantization"


@dataclass(frozen=True, repr=False)
class QuantizationReport:
    dtype: str
    quantized: list[str]  # the products' names
    left: dict[str, str]  # why each of the others is in high precision
    fp8_share: float  # of the products' FLOPs on the calibration data, vocabulary heads aside
    batches: int
    sqnr: float | None  # of the worst output on a sample of that data, in dB, if it was measured
    shortcuts: list[str] = field(default_factory=list)  # the Adds that read theirs in FP8
    left_shortcuts: dict[str, str] = field(default_factory=dict)  # those that could, and why not

    def to_dict(self) -> dict[str, Any]:
        """Plain data, fit for JSON."""
        return asdict(self)

    def summary(self) -> str:
        count = f"{len(self.quantized)} of {len(self.quantized) + len(self.left)} products"
        text = f"{count} are in {self.dtype}, with {self.fp8_share:.1%} of the product FLOPs."
        if self.shortcuts or self.left_shortcuts:
            total = len(self.shortcuts) + len(self.left_shortcuts)
            text += f" So are {len(self.shortcuts)} of {total} shortcuts."
        if self.sqnr is not None:
            text += f" The worst output has {self.sqnr:.1f} dB on calibration data."
        return text

    def __repr__(self) -> str:
        left = self.left | self.left_shortcuts
        lines = [printable(f"  left {name}: {reason}") for name, reason in left.items()]
        return "\n".join([self.summary(), *lines])


def quantization_report(model: ModelSource) -> QuantizationReport:
    """Which products `quantize` left in high precision, and why. Printing it gives a summary."""
    stored = {entry.key: entry.value for entry in load_model(model).graph.metadata_props}
    if _KEY not in stored:
        raise ValueError("model must be one that fp8kit.onnx.quantize made; it holds no report.")
    try:
        return QuantizationReport(**json.loads(stored[_KEY]))
    except (TypeError, ValueError) as error:
        raise ValueError(f"The model's report, {_KEY!r}, cannot be read: {error}") from None


def has_report(model: ModelProto) -> bool:
    return any(entry.key == _KEY for entry in model.graph.metadata_props)


def attach_report(model: ModelProto, report: QuantizationReport) -> None:
    entries = model.graph.metadata_props
    entry = next((each for each in entries if each.key == _KEY), None) or entries.add(key=_KEY)
    entry.value = json.dumps(report.to_dict())

"""ResNet-50 and BERT-base with random weights, as pairs of ONNX models. Nothing is downloaded."""

from __future__ import annotations

import io
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from fp8kit.bench.suites.onnx import Rivals
from fp8kit.onnx.files.loading import load_model
from fp8kit.onnx.quantizer import quantize

_CALIBRATION_SAMPLES = 8

_Feeds = dict[str, Tensor]


class _Size(NamedTuple):
    batch: int
    length: int  # of an image's side, or of a row of tokens
    config: Mapping[str, Any] = {}


def build_rivals(
    name: str, device: torch.device, small: bool = False, batch: int | None = None
) -> Rivals:
    kind = _KINDS[name]
    size = kind.small if small else kind.full
    with torch.random.fork_rng([]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model = kind.build(size)
        calibration = kind.inputs(_CALIBRATION_SAMPLES, size.length)
        feeds = kind.inputs(batch or size.batch, size.length)
    original = load_model(export(model, kind.inputs(2, size.length), kind.output))
    quantized = quantize(original, [calibration], skip=kind.left_out, min_sqnr=None, device=device)
    return Rivals(f"small {name}" if small else name, original, quantized, feeds)


def export(model: nn.Module, inputs: Mapping[str, Tensor], output: str, **settings: Any) -> bytes:
    """One output of a transformers model. The batch, and the number of tokens, may vary."""
    batch, tokens = {0: "batch"}, {0: "batch", 1: "tokens"}
    axes = {name: batch if each.is_floating_point() else tokens for name, each in inputs.items()}
    axes[output] = tokens if tokens in axes.values() else batch
    file = io.BytesIO()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # the tracer warns of each check of a shape
        torch.onnx.export(
            _OneOutput(model, list(inputs), output, settings).eval(),
            tuple(inputs.values()),
            file,  # type: ignore[arg-type]
            dynamo=False,
            opset_version=17,
            input_names=list(inputs),
            output_names=[output],
            dynamic_axes=axes,
        )
    return file.getvalue()


class _OneOutput(nn.Module):
    def __init__(
        self, model: nn.Module, inputs: list[str], output: str, settings: Mapping[str, Any]
    ) -> None:
        super().__init__()
        self.model, self.inputs, self.output, self.settings = model, inputs, output, settings

    def forward(self, *tensors: Tensor) -> Any:
        arguments = dict(zip(self.inputs, tensors, strict=True))
        return self.model(**arguments, **self.settings)[self.output]


def _resnet(size: _Size) -> nn.Module:
    config = transformers.ResNetConfig(num_labels=1000, **size.config)
    model: nn.Module = transformers.ResNetForImageClassification(config)
    for name, norm in model.named_modules():
        if isinstance(norm, nn.BatchNorm2d):
            # As after training, a block adds little to its shortcut; else noise grows with depth.
            ends_a_block = name.endswith("layer.2.normalization")
            norm.weight.uniform_(0.8, 1.2).mul_(0.2 if ends_a_block else 1)
            norm.bias.normal_(0, 0.1)
            norm.momentum = 1.0
    model.train()(**_images(_CALIBRATION_SAMPLES, size.length))  # sets the norms' statistics
    return model


def _images(count: int, side: int) -> _Feeds:
    """Each has its own colour, patches and grain. Plain noise would give all the same logits."""
    pixels = torch.randn(count, 3, 1, 1)
    for cells in (4, 16, side):
        pattern = torch.rand(count, 1, 1, 1) ** 2 * torch.randn(count, 3, cells, cells)
        pixels = pixels + nn.functional.interpolate(pattern, side)
    return {"pixel_values": pixels}


def _bert(size: _Size) -> nn.Module:
    config = transformers.BertConfig(attn_implementation="eager", **size.config)
    model: nn.Module = transformers.BertModel(config, add_pooling_layer=False)
    for name, values in model.named_parameters():
        if values.ndim == 1:  # a bias of zeros would hide a kernel that drops it
            values.add_(torch.randn_like(values), alpha=0.02)
        elif name.startswith("encoder"):
            # Flat attention or large additions to the shortcut would make all tokens alike.
            gain = 1.3 if "query" in name or "key" in name else 0.4 if "output" in name else 1
            values.mul_(gain / values.shape[1] ** 0.5 / config.initializer_range)
    return model


def _tokens(count: int, length: int) -> _Feeds:
    lengths = torch.randint(length // 2, length + 1, (count, 1))
    mask = (torch.arange(length) < lengths).long()
    return {"input_ids": torch.randint(1, 1000, (count, length)) * mask, "attention_mask": mask}


class _Kind(NamedTuple):
    build: Callable[[_Size], nn.Module]
    inputs: Callable[[int, int], _Feeds]
    output: str
    full: _Size
    small: _Size
    left_out: tuple[str, ...]  # what the quantiser leaves in high precision with trained weights


_KINDS = {
    "resnet50": _Kind(
        _resnet,
        _images,
        "logits",
        _Size(64, 224),
        _Size(4, 64, {"depths": [3, 2], "hidden_sizes": [64, 256]}),
        (
            "*/embedder/embedder/*",
            "*/stages.0/layers.0/*",
            "*/stages.0/layers.1/layer/layer.2/*",
            "*/stages.0/layers.2/Add",
            "*/stages.1/layers.0/layer/layer.2/*",
            "*/classifier.1/*",
        ),
    ),
    "bert": _Kind(
        _bert,
        _tokens,
        "last_hidden_state",
        _Size(64, 128),
        _Size(
            4,
            32,
            {
                "num_hidden_layers": 2,
                "hidden_size": 256,
                "num_attention_heads": 4,
                "intermediate_size": 1024,
                "vocab_size": 1000,
            },
        ),
        (),
    ),
}

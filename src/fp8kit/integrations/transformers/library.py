"""transformers' record: its layers, heads and experts, and the guard on its own saving."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.nn import Module

from fp8kit.integrations.model_guards import (
    TRANSFORMERS_CLASS,
    first_frozen,
    is_marked,
    keep_dtype,
    models_in,
    save_unless_frozen,
)
from fp8kit.integrations.patching import wrap
from fp8kit.integrations.transformers.attention import attention_layers, route_attention
from fp8kit.integrations.transformers.experts.interface import INTERFACE
from fp8kit.integrations.transformers.experts.llama4 import LLAMA4, adapt_blocks
from fp8kit.models.libraries import Library, class_name, is_instance
from fp8kit.nn.frozen.read_only import ReadOnlyWeight

IMPORTED_WITH = "transformers.modeling_utils.PreTrainedModel"
QUANT_METHOD = "fp8kit"
DEQUANTIZED_KEY = "fp8kit_dequantized"


def patch() -> None:
    from transformers.modeling_utils import PreTrainedModel

    wrap(PreTrainedModel, "save_pretrained", _save_pretrained)
    ReadOnlyWeight._is_hf_initialized = True  # type: ignore[attr-defined]  # or it would write to it


def _save_pretrained(save: Callable[..., Any], model: Module, /, *args: Any, **kwargs: Any) -> Any:
    if getattr(model, "_hf_peft_config_loaded", False):  # it then saves only the adapter
        return save(model, *args, **kwargs)
    return save_unless_frozen(save, model, *args, **kwargs)


def _guard(model: Module) -> None:
    """A model with no FP8 layer left becomes an ordinary one again."""
    for each in models_in(model, TRANSFORMERS_CLASS):
        keep_dtype(each)
        if first_frozen(each) is not None:  # its class may have a `save_pretrained` of its own
            wrap(type(each), "save_pretrained", _save_pretrained)
        elif getattr(each, "quantization_method", None) == QUANT_METHOD:
            for part in models_in(each, TRANSFORMERS_CLASS):
                vars(part.config).pop("_is_quantized", None)
            each.hf_quantizer.remove_quantization_config(each)


def _heads(model: Module) -> list[Module]:
    heads = [each.get_output_embeddings() for each in models_in(model, TRANSFORMERS_CLASS)]
    return [head for head in heads if head is not None]


def _bypasses(parent: Module, name: str) -> bool:
    """Mamba's block does, and its kin."""
    classes = map(class_name, type(parent).__mro__)
    return name == "dt_proj" and any(
        each.startswith("transformers.") and each.endswith("Mixer") for each in classes
    )


def _mark_dequantized(model: Module) -> None:
    for each in models_in(model, TRANSFORMERS_CLASS):
        setattr(each.config, DEQUANTIZED_KEY, True)


def _unmark_dequantized(model: Module) -> None:
    """Only a whole model, since a part shares its config with the rest."""
    if is_instance(model, TRANSFORMERS_CLASS):
        for each in models_in(model, TRANSFORMERS_CLASS):
            vars(each.config).pop(DEQUANTIZED_KEY, None)


LIBRARY = Library(
    linear_classes=("transformers.Conv1D", "transformers.FalconLinear"),
    transposed_classes=("transformers.Conv1D",),
    experts=(INTERFACE, LLAMA4),
    heads=_heads,
    bypasses=_bypasses,
    is_from_fp8_checkpoint=lambda module: bool(getattr(module, "hf_quantizer", None)),
    attention_layers=attention_layers,
    route_attention=route_attention,
    adapt_callers=adapt_blocks,
    guard=_guard,
    mark_dequantized=_mark_dequantized,
    unmark_dequantized=_unmark_dequantized,
    was_dequantized=partial(is_marked, DEQUANTIZED_KEY),
)

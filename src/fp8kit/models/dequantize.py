"""dequantize_model: frozen FP8 layers and experts become float ones again."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from fp8kit.formats import FP8_DTYPES
from fp8kit.models import changed_weights, libraries, report
from fp8kit.models.frozen_experts import FrozenExperts
from fp8kit.models.layer_kinds import replaced_class, transposed_base
from fp8kit.models.layer_selection import ModelOrPipeline, Named, Skip, select_modules, skip_rule
from fp8kit.models.layer_swap import check_replaceable, replace_layer
from fp8kit.models.pipelines import as_module, models_of
from fp8kit.nn import Linear
from fp8kit.nn.frozen.module import FrozenModule


def dequantize_model(model: ModelOrPipeline, *, skip: Skip = None) -> ModelOrPipeline:
    """Give each frozen layer the float weight that its codes stand for, in place.

    The weight gets the model's dtype, and is trainable unless the model has PEFT adapters.
    `skip` is as in `quantize_model`.

    Weights that are then changed a little are rounded stochastically when `quantize_model` or
    `fp8kit quantize` freezes them again. This call sets `fp8kit_dequantized` in the model's config,
    so that also holds for a model that was saved and loaded in between.
    """
    whole = as_module(model)
    is_skipped = skip_rule(skip, whole)
    chosen = select_modules(whole, lambda module: isinstance(module, FrozenModule), is_skipped)
    check_replaceable(whole, chosen, "Dequantise")
    for each in models_of(whole):
        own = {module: chosen.pop(module) for module in each.modules() if module in chosen}
        _dequantize(whole, each, own)
    return model


def _dequantize(whole: Module, model: Module, chosen: Named) -> None:
    """`chosen` has layers of `model`, by their names in `whole`, which may be its pipeline."""
    is_trainable = not any(
        library.is_adapter(module) for library in libraries.LIBRARIES for module in model.modules()
    )
    dtype = widened_dtype(model)
    if chosen:
        libraries.mark_dequantized(model)
    while chosen:  # popped, so that the codes are freed one layer at a time
        module, names = chosen.popitem()
        assert isinstance(module, FrozenModule)
        weights = {name: module.dequantized(name, dtype) for name in module.weight_names}
        thawed = thaw(whole, names, module, weights, "dequantised")
        for name in weights:
            thawed.get_parameter(name).requires_grad_(is_trainable)
        changed_weights.note_unchanged(thawed)
    libraries.guard(model)


def widened_dtype(model: Module) -> torch.dtype | None:
    """float32, if the rest of the model was cast to it behind the frozen layers' back.

    PEFT's `prepare_model_for_kbit_training` does that.
    """
    parts = libraries.adapter_parts(model)
    dtypes = {
        parameter.dtype
        for module in model.modules()
        if module not in parts
        for parameter in module.parameters(recurse=False)
    }
    return torch.float32 if dtypes - set(FP8_DTYPES) == {torch.float32} else None


def thaw(
    model: Module,
    names: list[str],
    frozen: FrozenModule,
    weights: Mapping[str, Tensor],
    reason: str,
) -> Module:
    """Put the float `weights`, shaped as the read-only ones are, in the place of the codes."""
    thawed: Module
    if isinstance(frozen, FrozenExperts):
        thawed = frozen.thaw(weights)
    else:
        assert isinstance(frozen, Linear)
        thawed = float_layer(
            weights["weight"], frozen.bias, transposed_base(replaced_class(frozen))
        )
        replace_layer(model, names, frozen, thawed)
        thawed = thawed if names[0] else model
    for note in ("fp8_notes", changed_weights.CHECKSUM):
        vars(thawed).pop(note, None)
    report.note_left(thawed, reason)
    return thawed


def float_layer(
    weight: Tensor, bias: Parameter | None, transposed_class: type | None = None
) -> Module:
    """`weight` is [N, K]. The layer shares `bias`."""
    out_features, in_features = weight.shape
    layer: Module
    with torch.device("meta"):
        if transposed_class is not None:
            layer, weight = transposed_class(out_features, in_features), weight.T.contiguous()
        else:
            layer = torch.nn.Linear(in_features, out_features)
    layer.register_parameter("weight", Parameter(weight, requires_grad=False))
    layer.register_parameter("bias", bias)
    return layer

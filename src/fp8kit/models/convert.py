"""quantize_model: a model's linear layers and experts become frozen FP8 ones."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from itertools import product
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import Module

from fp8kit.checks import OUTPUT_DTYPES, check_tensor
from fp8kit.formats import check_format_or_none
from fp8kit.models import changed_weights, frozen_on_load, libraries, report
from fp8kit.models.calibration import Calibrated, calibrate, check_batches
from fp8kit.models.changed_weights import keep_change
from fp8kit.models.expert_freezing import freeze_experts, quantized_stacks
from fp8kit.models.layer_kinds import is_transposed_linear, product_weights
from fp8kit.models.layer_selection import (
    ModelOrPipeline,
    Named,
    ReasonsToLeave,
    Skip,
    SkipRule,
    select_modules,
    skip_rule,
)
from fp8kit.models.layer_swap import check_replaceable, close_fast_paths, replace_layer
from fp8kit.models.pipelines import as_module, models_of
from fp8kit.nn import Linear
from fp8kit.nn.frozen.module import FrozenModule
from fp8kit.recipes import Recipe, checked_recipe


def quantize_model(
    model: ModelOrPipeline,
    *,
    recipe: Recipe | str = "rowwise",
    dtype: torch.dtype | None = None,
    skip: Skip = None,
    calibration: Iterable[Any] | None = None,
    convert_head: bool = False,
) -> ModelOrPipeline:
    """Freeze each `torch.nn.Linear`, GPT-2 `Conv1D` and transformers' experts in FP8, in place.

    Layers keep their hooks, and a call that raises has changed nothing. `dtype` is the format, by
    default the E4M3 of each weight's device. So move the model to its GPU first, but convert it
    before offloading it with accelerate. `conversion_report(model)` says what was done, and why.

    These are left as they are:

    - the output head, unless `convert_head` is set. That is what transformers calls the output
      embeddings, and the model's own children named `head`, `*_head`, `classifier`, `score`,
      `qa_outputs`, `embed_out` or `logits_proj`;
    - routers: a `router`, a `shared_expert_gate`, and a `gate` beside `experts`;
    - layers whose weight is tied, computed or a DTensor, or that have a `forward` or state of their
      own;
    - stacked experts outside transformers' experts interface, such as DBRX's, except Llama 4's;
    - PEFT's adapters and `modules_to_save`, and sentence-transformers' `Dense`;
    - a diffusers model's embedders, its output projection (which counts as its head) and what it
      keeps in float32, and all models of a pipeline but its denoisers and text encoders;
    - whatever `skip` names. It holds patterns such as "layers.0" and "*_proj", or is a function of
      (name, module). A pattern matches whole parts of a dotted name, so "mlp" takes everything
      below any `mlp`. In a pipeline, names begin with their model's, as in "transformer.blocks.0".

    With `calibration`, an iterable of batches, inputs get static scales. The float model runs on
    them once, in evaluation mode, and a layer's largest input, padding included, sets its scale. A
    batch is a tensor, a dict of keywords, or a tuple of arguments, less those that `forward` has no
    place for. Tensors are moved to the model's device. Give a transformers model dicts, since it
    would take a label for its attention mask. For a pipeline, a batch is a prompt, a list of
    prompts or a dict of keywords. Three cases give a warning and a note in the report: a layer that
    is never called or sees only zeros stays dynamic, an expert that gets fewer than 64 tokens takes
    the largest scale of its layer, and NaN and infinity are left out.

    A model from `prepare_training` can be frozen too. Its layers that are left go on quantising
    their weights on each call. Weights that were FP8 and have changed a little since, as by a
    merged adapter, are rounded stochastically, so that the change stays.

    `help(fp8kit.nn)` describes the frozen layers and experts.
    """
    whole, recipe = as_module(model), checked_recipe(recipe)
    check_format_or_none(dtype)
    _quantize(whole, recipe, dtype, skip_rule(skip, whole), calibration, convert_head)
    return model


def _quantize(
    model: Module,
    recipe: Recipe,
    dtype: torch.dtype | None,
    is_skipped: SkipRule,
    calibration: Iterable[Any] | None,
    convert_head: bool,
) -> None:
    reasons = ReasonsToLeave(model, convert_head)
    left_by_default = reasons.left_by_default()

    def is_possible(module: Module) -> bool:
        return reasons.of(module) is None

    # Checks, calibration and warnings come first, so that a refusal changes nothing.
    chosen = select_modules(model, is_possible, is_skipped)
    _check_weights(chosen)
    check_replaceable(model, chosen, "Convert")
    calibrated = {}
    if calibration is not None:
        _check_calibration(calibration, recipe, chosen)
        calibrated = calibrate(model, chosen, calibration, recipe, dtype)
        _warn_of(calibrated, chosen)
    if not chosen and not any(isinstance(module, FrozenModule) for module in model.modules()):
        warnings.warn(
            "quantize_model found no layer to convert; conversion_report says why.", stacklevel=3
        )

    skipped = [each for each in model.modules() if is_possible(each) and each not in chosen]
    changed = changed_weights.find_changed(model, [*chosen, *skipped])
    if changed.isdisjoint(skipped):
        for library, each in product(libraries.LIBRARIES, models_of(model)):
            library.unmark_dequantized(each)
    for module in skipped:
        if report.why_left(module) != report.MERGED:
            report.note_left(module, "named by skip")
    while chosen:  # popped, so that each float weight is freed as soon as it is converted
        module, names = chosen.popitem()
        scales, notes = calibrated.pop(module, Calibrated({}, []))
        weights = _float_weights(module) if module in changed else {}
        changed.discard(module)
        frozen = _freeze(model, names, module, recipe, dtype, scales)
        changed_weights.round_into(frozen, weights, keep_change)
        for text in notes:
            report.note(frozen, text)
    close_fast_paths(model, [each for each in model.modules() if isinstance(each, Linear)])
    for each in models_of(model):
        frozen_on_load.allow(each, left_by_default, recipe, dtype)
    libraries.guard(model)


def _check_weights(chosen: Named) -> None:
    for module, names in chosen.items():
        for name in product_weights(module):
            check_tensor(f"{names[0] or 'model'}.{name}", getattr(module, name), OUTPUT_DTYPES)


def _check_calibration(calibration: object, recipe: Recipe, chosen: Named) -> None:
    check_batches(calibration)
    if recipe.input_block is None:
        raise ValueError(f"calibration must be None when inputs are not quantised; got {recipe}.")
    if not chosen:
        raise ValueError("calibration would go unused: the model has no float layer to convert.")
    for module, names in chosen.items():
        if any(parameter.is_meta for parameter in module.parameters(recurse=False)):
            raise ValueError(
                f"model must hold its weights to be calibrated; {names[0] or 'model'} is on meta."
            )


def _warn_of(calibrated: Mapping[Module, Calibrated], names: Named) -> None:
    noted = [(names[module][0], each.notes) for module, each in calibrated.items() if each.notes]
    if noted:
        name, notes = noted[0]
        more = f" conversion_report lists {len(noted) - 1} more layers." if noted[1:] else ""
        warnings.warn(f"{name or 'model'}: {'; '.join(notes)}.{more}", stacklevel=4)


def _float_weights(module: Any) -> dict[str, Tensor]:
    """As a frozen layer shows them, and without any mark for the FP8 all-gather."""
    if is_transposed_linear(module):
        return {"weight": module.weight.data.T}
    return {name: getattr(module, name).data for name in product_weights(module)}


def _freeze(
    model: Module,
    names: list[str],
    module: Any,
    recipe: Recipe,
    dtype: torch.dtype | None,
    input_scales: dict[str, Tensor],
) -> FrozenModule:
    if libraries.experts_interface(module):
        stacks = quantized_stacks(module, recipe, dtype)
        return freeze_experts(module, stacks, recipe=recipe, input_scales=input_scales)
    layer = Linear.from_weight(_float_weights(module)["weight"], recipe=recipe, dtype=dtype)
    layer.bias = module.bias  # the same parameter, so that its ties hold
    layer.input_scale = input_scales.get("weight")
    replace_layer(model, names, module, layer)
    return layer if names[0] else cast(Linear, model)

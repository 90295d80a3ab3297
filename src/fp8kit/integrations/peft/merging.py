"""merge_adapters: PEFT's adapters go into a frozen model's weights, and none is lost."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from fp8kit.integrations.peft.library import is_wrapper
from fp8kit.integrations.peft.target_parameters import check_orientation
from fp8kit.models import changed_weights, libraries, report
from fp8kit.models.dequantize import float_layer, thaw, widened_dtype
from fp8kit.models.layer_selection import select_modules
from fp8kit.models.layer_swap import check_replaceable
from fp8kit.models.pipelines import as_module
from fp8kit.nn import Linear
from fp8kit.nn.frozen.module import FrozenModule


def merge_adapters(
    model: Any, *, keep_fp8: bool = False, adapter_names: Sequence[str] | None = None
) -> Any:
    """PEFT's `merge_and_unload` for a model with frozen FP8 weights. It returns the base model.

    Layers with an adapter become float layers that hold the sum. With `keep_fp8` they stay FP8, and
    the sum is rounded stochastically: to nearest, most of a small adapter would vanish.
    `adapter_names` defaults to the active adapters. `model` is a PeftModel, or has its adapters
    from `add_adapter` or `load_adapter`, or is a pipeline after `load_lora_weights`.

    A layer that becomes float takes twice the memory. The stochastic rounding is the same on each
    run. PEFT's own `merge_and_unload` and `merge_adapter` raise on a frozen weight.
    """
    if hasattr(model, "merge_and_unload"):
        return _merge(model, keep_fp8, adapter_names)
    if any(library.components(model) for library in libraries.LIBRARIES):
        _merge_in_pipeline(as_module(model), keep_fp8, adapter_names)
        return model
    modules = model.modules() if isinstance(model, Module) else []
    owner: Any = next((each for each in modules if "peft_config" in vars(each)), None)
    if owner is None or not any(map(is_wrapper, owner.modules())):
        raise TypeError(
            "model must be a PeftModel that can merge, or have adapters from add_adapter; "
            f"got a {type(model).__name__} with none."
        )
    _merge(_tuner_around(owner), keep_fp8, adapter_names)
    if hasattr(owner, "_hf_peft_config_loaded"):
        owner._hf_peft_config_loaded = False
    return model


def _merge_in_pipeline(whole: Module, keep_fp8: bool, names: Sequence[str] | None) -> None:
    """An adapter may be for only some of its models."""
    owners: list[Any] = [each for each in whole.children() if any(map(is_wrapper, each.modules()))]
    if not owners:
        raise TypeError("model must have adapters; got a pipeline with none.")
    known = {name: None for each in owners for name in each.peft_config}
    if names is not None:
        _check_names(names, known)
    for each in owners:
        own = None if names is None else [name for name in names if name in each.peft_config]
        if own != []:
            merge_adapters(each, keep_fp8=keep_fp8, adapter_names=own)


def _tuner_around(model: Any) -> Module:
    """`add_adapter` drops the tuner that can merge, and making one would reset the adapters."""
    from peft import PEFT_TYPE_TO_TUNER_MAPPING

    wrappers: Iterable[Any] = filter(is_wrapper, model.modules())
    active = list({name: None for wrapper in wrappers for name in wrapper.active_adapters})
    config = next(iter(model.peft_config.values()))
    tuner: Any = object.__new__(PEFT_TYPE_TO_TUNER_MAPPING[config.peft_type])
    Module.__init__(tuner)
    tuner.model, tuner.peft_config, tuner.active_adapter = model, model.peft_config, active
    return cast(Module, tuner)


def _merge(model: Any, keep_fp8: bool, adapter_names: Sequence[str] | None) -> Module:
    chosen = _checked_names(model, adapter_names)
    wrappers: dict[Module, list[Any]] = {}
    wrapper: Any
    for wrapper in filter(is_wrapper, model.modules()):
        check_orientation(wrapper)
        wrappers.setdefault(wrapper.get_base_layer(), []).append(wrapper)
    layers = select_modules(
        model, lambda each: isinstance(each, FrozenModule) and each in wrappers, lambda *_: False
    )
    check_replaceable(model, layers, "Merge adapters into")
    _check_finite(model, chosen)

    widened = widened_dtype(model)
    if layers and not keep_fp8:
        libraries.mark_dequantized(model)
    while layers:  # popped, so that the codes are freed one layer at a time
        frozen, names = layers.popitem()
        assert isinstance(frozen, FrozenModule)
        store = None if keep_fp8 else partial(_thaw, model, names, widened or frozen.compute_dtype)
        merge_layer(frozen, wrappers.pop(frozen), chosen, store)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All adapters are already merged")
        base: Module = model.merge_and_unload(safe_merge=True, adapter_names=chosen)
    libraries.guard(base)
    return base


def merge_layer(
    frozen: FrozenModule,
    wrappers: list[Any],
    adapter_names: list[str] | None,
    store: Callable[[FrozenModule, dict[str, Tensor]], None] | None = None,
) -> None:
    """PEFT merges into a float32 stand-in, so every kind of adapter keeps its own arithmetic.

    Without `store`, the sums are rounded into the layer's codes.
    """
    stand_in, merged_before = _stand_in(frozen), _count_merged(wrappers)
    (innermost,) = (each for each in wrappers if each.base_layer is frozen)
    innermost.base_layer = stand_in
    try:
        for wrapper in wrappers:
            wrapper.merge(safe_merge=True, adapter_names=adapter_names)
    finally:  # even after an error, what PEFT marked as merged must be in the weights
        innermost.base_layer = frozen
        if _count_merged(wrappers) > merged_before:
            sums = {name: getattr(stand_in, name).data for name in frozen.weight_names}
            (store or changed_weights.round_into)(frozen, sums)


def _thaw(
    model: Module,
    names: list[str],
    dtype: torch.dtype,
    frozen: FrozenModule,
    sums: dict[str, Tensor],
) -> None:
    thaw(model, names, frozen, {name: each.to(dtype) for name, each in sums.items()}, report.MERGED)


def _stand_in(frozen: FrozenModule) -> Module:
    if isinstance(frozen, Linear):
        return float_layer(frozen.dequantized("weight", torch.float32), frozen.bias)
    stand_in = Module()
    for name in frozen.weight_names:
        weight = frozen.dequantized(name, torch.float32)
        stand_in.register_parameter(name, Parameter(weight, requires_grad=False))
    return stand_in


def _checked_names(model: Any, adapter_names: Sequence[str] | None) -> list[str]:
    """PEFT skips a name that it does not know, and then unloads every adapter."""
    if adapter_names is None:
        return list(model.active_adapters)
    _check_names(adapter_names, model.peft_config)
    return list(adapter_names)


def _check_names(names: Sequence[str], known: Collection[str]) -> None:
    if isinstance(names, str):
        raise TypeError(f"adapter_names must be a list of names; got {names!r}.")
    if not names or not set(names) <= set(known):
        raise ValueError(f"adapter_names must be some of {list(known)}; got {names!r}.")


def _check_finite(model: Module, adapter_names: list[str]) -> None:
    for name, parameter in model.named_parameters():
        is_chosen = not set(name.split(".")).isdisjoint(adapter_names)
        if is_chosen and parameter.element_size() > 1 and not parameter.isfinite().all():
            raise ValueError(f"{name} must be finite to be merged; it holds NaN or infinity.")


def _count_merged(wrappers: list[Any]) -> int:
    return sum(len(wrapper.merged_adapters) for wrapper in wrappers)

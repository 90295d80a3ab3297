"""`fuse_lora` and `unfuse_lora` on frozen layers, which stay in FP8.

Subtracting an adapter would round each weight once more. So PEFT's layer keeps the earlier codes on
the CPU, until it is unfused or unloaded.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import Module

from fp8kit.integrations.diffusers.offloading import check_not_on_disk
from fp8kit.integrations.patching import wrap
from fp8kit.integrations.peft.library import is_wrapper
from fp8kit.integrations.peft.merging import merge_layer
from fp8kit.models.layer_swap import check_holds_weights
from fp8kit.nn import Linear


def patch_models() -> None:
    from diffusers.loaders.peft import PeftAdapterMixin

    wrap(PeftAdapterMixin, "fuse_lora", _fuse_lora)


def patch_text_encoders() -> None:
    from diffusers.loaders import lora_base

    wrap(lora_base, "fuse_text_encoder_lora", _fuse_lora)


# diffusers imports each only with a model or a pipeline that takes adapters.
PATCHES = {
    "diffusers.loaders.peft.PeftAdapterMixin": patch_models,
    "diffusers.loaders.lora_base.fuse_text_encoder_lora": patch_text_encoders,
}


def _fuse_lora(fuse: Callable[..., Any], model: Module, /, *args: Any, **kwargs: Any) -> Any:
    """diffusers scales each adapter, and calls its layer's `merge`."""
    layers: dict[str, Any] = dict(model.named_modules())
    layers = {
        name: each
        for name, each in layers.items()
        if is_wrapper(each) and isinstance(each.base_layer, Linear)
    }
    for name, layer in layers.items():
        check_holds_weights(name, layer.base_layer, "Fuse adapters into")
    if layers:
        check_not_on_disk(model, "Fuse adapters into")
    for layer in layers.values():
        vars(layer)["merge"] = partial(_merge, layer)
    try:
        return fuse(model, *args, **kwargs)
    finally:
        for layer in layers.values():
            vars(layer).pop("merge", None)


def _merge(layer: Any, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
    del vars(layer)["merge"]
    earlier = {name: each.to("cpu", copy=True) for name, each in _state(layer.base_layer).items()}
    try:
        merge_layer(layer.base_layer, [layer], adapter_names)
    finally:
        if layer.merged:
            vars(layer).setdefault("unmerge", partial(_unmerge, layer, earlier))


def _unmerge(layer: Any, earlier: dict[str, Tensor]) -> None:
    if not isinstance(layer.base_layer, Linear):  # it was dequantised since
        del vars(layer)["unmerge"]
        layer.unmerge()
        return
    state = _state(layer.base_layer)
    if any(each.is_meta for each in state.values()) or _forms(state) != _forms(earlier):
        raise ValueError(
            "The adapter cannot be unfused: its layer was offloaded, or regrouped for a card, "
            "since. Unfuse it before that, or load the model again."
        )
    for name, each in state.items():
        each.copy_(earlier[name])
    layer.merged_adapters.clear()
    del vars(layer)["unmerge"]


def _state(layer: Module) -> dict[str, Tensor]:
    return {name: each.data for name, each in (*layer.named_parameters(), *layer.named_buffers())}


def _forms(state: dict[str, Tensor]) -> dict[str, object]:
    return {name: each.shape for name, each in state.items()}

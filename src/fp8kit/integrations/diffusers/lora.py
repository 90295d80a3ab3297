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
    for name, layer in layers.items():
        vars(layer)["merge"] = partial(_merge, model, name, layer)
    try:
        return fuse(model, *args, **kwargs)
    finally:
        for layer in layers.values():
            vars(layer).pop("merge", None)


def _merge(
    model: Module,
    name: str,
    layer: Any,
    safe_merge: bool = False,
    adapter_names: list[str] | None = None,
) -> None:
    del vars(layer)["merge"]
    state = layer.base_layer.state_dict()
    earlier = {key: each.to("cpu", copy=True) for key, each in state.items()}
    try:
        merge_layer(layer.base_layer, [layer], adapter_names)
    finally:
        if layer.merged:
            vars(layer).setdefault("unmerge", partial(_unmerge, model, name, layer, earlier))


def _unmerge(model: Module, name: str, layer: Any, earlier: dict[str, Tensor]) -> None:
    if not isinstance(layer.base_layer, Linear):  # it was dequantised since
        del vars(layer)["unmerge"]
        layer.unmerge()
        return
    check_holds_weights(name, layer.base_layer, "Unfuse adapters from")
    check_not_on_disk(model, "Unfuse adapters from")
    layer.base_layer.load_state_dict(earlier)  # which regroups them, if it has moved to a card
    layer.merged_adapters.clear()
    del vars(layer)["unmerge"]

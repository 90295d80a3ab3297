"""An FP8 checkpoint or single file becomes a diffusers model, one tensor at a time."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.nn import Module

from fp8kit.checkpoints import Checkpoint, QuantizedLayer
from fp8kit.checkpoints.comfyui.names import DENOISER_PREFIX
from fp8kit.checkpoints.comfyui.reading import SingleFile
from fp8kit.checks import OUTPUT_DTYPES, check_dtype
from fp8kit.devices import fp8_dtype
from fp8kit.formats import FORMATS, input_scale_ratio
from fp8kit.integrations.diffusers import configs
from fp8kit.integrations.diffusers.layers import IN_FLOAT32, is_kept_in_float32, kept_layers
from fp8kit.integrations.diffusers.library import IS_LOADED
from fp8kit.integrations.diffusers.stored import StoredModel, single_file_entry
from fp8kit.integrations.transformers.loading import not_fp8, pop_dtype
from fp8kit.models import libraries, report
from fp8kit.models.layer_kinds import is_plain_linear
from fp8kit.models.layer_swap import replace_layer
from fp8kit.nn import Linear

_SPREAD = ("auto", "balanced", "balanced_low_0", "sequential")
_NO_EFFECT = ("low_cpu_mem_usage", "use_safetensors", "trust_remote_code", "disable_mmap")
_PLACING = ("max_memory", "offload_folder")


def load_model(
    checkpoint: Checkpoint, model_class: type | None, hub: dict[str, Any], options: dict[str, Any]
) -> Any:
    """`hub` is for fetching a single file's config."""
    given, dtype = options.pop("config", None), pop_dtype(options)
    device_map = options.pop("device_map", None)
    placing = {name: options.pop(name, None) for name in _PLACING}
    if unknown := sorted(options.keys() - _NO_EFFECT):
        raise ValueError(
            f"fp8kit.from_pretrained does not take {unknown[0]} for a diffusers model."
        )
    if dtype != "auto":
        check_dtype("dtype", dtype, OUTPUT_DTYPES)
    if not checkpoint.layers:
        raise not_fp8(checkpoint.path, "diffusers")

    found_class = configs.model_class_of(checkpoint.config, model_class, checkpoint.path)
    stored = StoredModel(checkpoint, _prefix(checkpoint, found_class))
    if given is not None:
        config = configs.given_config(found_class, given, hub)
    else:
        config = checkpoint.config or configs.inferred_config(found_class, stored, hub)
    model = configs.empty_model(found_class, config, torch.float32 if dtype == "auto" else dtype)
    if isinstance(checkpoint, SingleFile):
        stored.take_names_of(model)
    if spare := stored.check_fit(model):
        warnings.warn(
            f"{found_class.__name__} does not use {report.first_few(spare)}.", stacklevel=3
        )
    if dtype == "auto":
        keys = [key for key, _ in model.named_parameters() if not is_kept_in_float32(model, key)]
        dtype = commonest_dtype(each for key in keys for each in stored.stored_dtypes(key))
        model = configs.empty_model(found_class, config, dtype)

    is_spread = isinstance(device_map, Mapping) or device_map in _SPREAD
    device = None if is_spread or device_map is None else checked_device(device_map)
    _fill(model.eval(), stored, dtype, device)
    vars(model)[IS_LOADED] = True
    libraries.guard(model)
    return _dispatch(model, device_map, **placing) if is_spread else model


def commonest_dtype(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    counts = Counter(each for each in dtypes if each in OUTPUT_DTYPES)
    return max(counts, key=counts.__getitem__, default=torch.bfloat16)


def checked_device(device_map: Any) -> torch.device:
    try:
        return torch.device(device_map)
    except (RuntimeError, TypeError):
        raise ValueError(f"device_map must name a device here; got {device_map!r:.80}.") from None


def _prefix(checkpoint: Checkpoint, model_class: type) -> str:
    """A single file may hold the text encoders and the VAE too."""
    is_denoiser = single_file_entry(model_class).get("default_subfolder") != "vae"
    has_prefix = any(name.startswith(DENOISER_PREFIX) for name in checkpoint.tensors)
    return DENOISER_PREFIX if is_denoiser and has_prefix else ""


def _fill(model: Any, stored: StoredModel, dtype: torch.dtype, device: torch.device | None) -> None:
    # A single file is cast whole, so it does not say that the inputs of these layers can bear FP8.
    kept = dict(kept_layers(model)) if isinstance(stored.checkpoint, SingleFile) else {}
    floats, frozen, dequantized = {}, {}, []
    for key in model.state_dict():
        path, _, leaf = key.rpartition(".")
        module, is_fp8 = model.get_submodule(path), stored.is_fp8(key)
        own_dtype = torch.float32 if is_kept_in_float32(model, key) else dtype
        if is_fp8 and kept.get(module) != IN_FLOAT32:
            if leaf == "weight" and is_plain_linear(module) and (layer := stored.read_layer(key)):
                if module in kept and layer.input_scale is None:
                    layer = layer._replace(recipe=replace(layer.recipe, input_block=None))
                frozen[path] = _frozen(layer, own_dtype, device)
                continue
            dequantized.append(key)
            report.note_left(module, "the model has no FP8 layer for it")
        tensor = stored.read(key)
        own_dtype = own_dtype if tensor.is_floating_point() else tensor.dtype
        floats[key] = tensor.to(device, own_dtype).contiguous().clone()  # or a part keeps its whole
    model.load_state_dict(floats, strict=False, assign=True)
    for path, linear in frozen.items():
        old = model.get_submodule(path)
        linear.bias = old.bias
        replace_layer(model, [path], old, linear)
    if device is not None:
        Module.to(model, device)  # the buffers that are not stored
    if dequantized:
        warnings.warn(
            f"The model has no FP8 layer for {report.first_few(dequantized)}. Those weights were "
            "dequantised, and their inputs are not quantised.",
            stacklevel=4,
        )


def _frozen(layer: QuantizedLayer, dtype: torch.dtype, device: torch.device | None) -> Linear:
    """In the encoding of `device`. Without one, a model is about to move to the GPU."""
    weight, recipe, input_scale = layer
    encoding = fp8_dtype(device, FORMATS[weight.dtype].kind)
    if input_scale is not None:
        input_scale = (input_scale * input_scale_ratio(weight.dtype, encoding)).to(device)
    if encoding != weight.dtype:  # which takes a CPU long
        weight = weight.to(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    weight = weight.to_format(encoding).to(device or "cpu")
    return Linear(weight, recipe=recipe, input_scale=input_scale, compute_dtype=dtype)


def _dispatch(model: Any, device_map: Any, max_memory: Any, offload_folder: Any) -> Any:
    import accelerate
    from accelerate.utils import get_balanced_memory

    if isinstance(device_map, str):
        whole = {"no_split_module_classes": model._no_split_modules}
        if device_map != "sequential":
            low_zero = device_map == "balanced_low_0"
            max_memory = get_balanced_memory(model, max_memory, low_zero=low_zero, **whole)
        device_map = accelerate.infer_auto_device_map(model, max_memory, **whole)
    return accelerate.dispatch_model(model, dict(device_map), offload_dir=offload_folder)

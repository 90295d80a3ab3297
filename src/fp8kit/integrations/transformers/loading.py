"""An FP8 checkpoint of any convention becomes a transformers model."""

from __future__ import annotations

import os
import warnings
from pathlib import Path
from typing import Any

from fp8kit.checkpoints import Checkpoint
from fp8kit.checkpoints.comfyui.reading import SingleFile
from fp8kit.checkpoints.file_names import ADAPTER_CONFIG
from fp8kit.checkpoints.hub import download_more, hub_files
from fp8kit.formats import E4M3FN
from fp8kit.integrations.transformers.experts.interface import IMPLEMENTATION
from fp8kit.models.report import first_few

_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download", "subfolder")
_UNSUPPORTED = (
    *("quantization_config", "state_dict", "gguf_file", "variant", "proxies", "adapter_kwargs"),
    *("code_revision", "tp_plan", "tp_size", "device_mesh", "distributed_config"),
)


def pop_hub_options(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name in _HUB_OPTIONS if (value := options.pop(name, None)) is not None}


def pop_dtype(options: dict[str, Any]) -> Any:
    older = options.pop("torch_dtype", None)
    return options.pop("dtype", None) or older or "auto"


def not_fp8(name: object, library: str) -> ValueError:
    return ValueError(
        f"{name} has no FP8 weights. Load it with {library} and call fp8kit.quantize_model, or "
        "convert it with `fp8kit quantize`."
    )


def load_model(
    checkpoint: Checkpoint,
    name_or_path: str | os.PathLike[str],
    model_class: type | None,
    allow_pickle: bool,
    options: dict[str, Any],
    is_whole: bool = False,
) -> Any:
    """It uses up `options`. With `is_whole`, no weight may be missing even for a `model_class`."""
    from fp8kit.integrations.transformers.pretrained import configs, fit, quantizer

    for name in _UNSUPPORTED:
        if options.pop(name, None) is not None:
            raise ValueError(f"fp8kit.from_pretrained does not take {name}.")
    if checkpoint.scheme is None or not checkpoint.layers:
        raise not_fp8(name_or_path, "transformers")
    if is_file := isinstance(checkpoint, SingleFile):
        _check_single_file(checkpoint, options)

    trusted = bool(options.pop("trust_remote_code", False))
    wants_info = options.pop("output_loading_info", False)
    dtype = pop_dtype(options)
    request = quantizer.Request(checkpoint, options.pop("key_mapping", None))
    if options.get("experts_implementation") == IMPLEMENTATION:  # float experts cannot run on it
        request.stacks_experts = bool(options.pop("experts_implementation"))
    config, options = configs.model_config(checkpoint, trusted, options)
    found_class = configs.find_model_class(checkpoint, config, model_class, trusted)
    dtype = configs.stored_dtype(checkpoint, config) if dtype == "auto" else dtype
    config = configs.config_for(found_class, config)
    if found_class.can_generate() and options.get("generation_config") is None and not is_file:
        options["generation_config"] = configs.generation_config(checkpoint)

    try:
        model, info = found_class.from_pretrained(
            None,  # so that every file goes through our reader and its checks
            config=config,
            state_dict=request.state,
            quantization_config=quantizer.Fp8kitConfig(checkpoint.scheme.convention, request),
            dtype=dtype,
            output_loading_info=True,
            **options,
        )
    except Exception:
        if not request.state:  # the config may be to blame, and this says how
            configs.built_empty(checkpoint, found_class, config)
        raise
    model.name_or_path = model.config.name_or_path = os.fspath(name_or_path)
    needed = [key for key in info["missing_keys"] if not fit.matches_any(key, fit.OFTEN_MISSING)]
    if needed and (is_whole or is_file):
        raise ValueError(f"{name_or_path} lacks {first_few(sorted(needed))}.")
    if needed and model_class is None:
        missing = first_few(sorted(needed))
        raise ValueError(
            f"{name_or_path} lacks {missing}. If those are meant to start from random values, "
            f"pass model_class={found_class.__name__}."
        )
    if not is_file and (checkpoint.folder / ADAPTER_CONFIG).exists():  # as transformers does
        _load_adapter(model, checkpoint.folder, allow_pickle)
    _report(request)
    return (model, info) if wants_info else model


def _check_single_file(checkpoint: Checkpoint, options: dict[str, Any]) -> None:
    if options.get("config") is None:
        raise ValueError(f"{checkpoint.path} is a single file, so it needs its model's config.")
    for layer in checkpoint.layers.values():
        if checkpoint.tensors[layer.weight].dtype != E4M3FN.dtype:
            raise ValueError(f"Unsupported scheme: {layer.weight} of a transformers model is E5M2.")


def _load_adapter(model: Any, folder: Path, allow_pickle: bool) -> None:
    download_more(folder, [name for name in hub_files(folder) if name.startswith("adapter_model.")])
    if not (allow_pickle or (folder / "adapter_model.safetensors").exists()):
        raise ValueError(
            f"{folder} has an {ADAPTER_CONFIG}, but no adapter_model.safetensors. A pickle is read "
            "only with allow_pickle=True."
        )
    model.load_adapter(str(folder))


def _report(request: Any) -> None:
    checkpoint, notes = request.checkpoint, []
    if request.dequantized:
        notes.append(
            f"The model has no FP8 layer for {first_few(sorted(request.dequantized))}. Those "
            "weights were dequantised, and their inputs are not quantised."
        )
    if request.has_unstacked_experts:
        notes.append(
            "This Llama 4 has a module for each expert, and each multiplies every token. To stack "
            f"them and multiply only routed tokens, pass experts_implementation={IMPLEMENTATION!r}."
        )
    if checkpoint.kv_scales:
        unused = first_few(sorted(checkpoint.kv_scales))
        notes.append(
            f"transformers' cache is not FP8, so it does not use {unused}. These KV-cache "
            "scales are kept in model.hf_quantizer.kv_scales, and saved again."
        )
    for note in notes:
        warnings.warn(note, stacklevel=4)

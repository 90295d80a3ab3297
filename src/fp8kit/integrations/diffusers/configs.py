"""The class and config of a diffusers model, and the model that they describe, with no weights."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fp8kit.checkpoints import read_json, without_quantization
from fp8kit.checkpoints.comfyui.names import DENOISER_PREFIX
from fp8kit.checkpoints.file_names import CONFIG
from fp8kit.integrations.diffusers.stored import StoredModel, single_file_entry

Tensors = Mapping[str, Tensor]
_WAN_WIDTHS, _WAN_HEAD, _FLUX_HEAD, _SD3_HEAD = (1536, 3072, 5120), 128, 128, 64
_SDXL = {
    "sample_size": 128,
    "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
    "up_block_types": ["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
    "block_out_channels": [320, 640, 1280],
    "transformer_layers_per_block": [1, 2, 10],
    "attention_head_dim": [5, 10, 20],
    "cross_attention_dim": 2048,
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
}


def find_class(library: str, name: object) -> type | None:
    """As a pipeline's index names it. `library` may also be a folder of diffusers' pipelines."""
    import diffusers

    if library == "transformers":
        import transformers

        owner = transformers
    else:
        owner = diffusers if library == "diffusers" else getattr(diffusers.pipelines, library, None)
    found = getattr(owner, name, None) if isinstance(name, str) else None
    return found if isinstance(found, type) else None


def model_class_of(config: Mapping[str, Any], wanted: type | None, where: Path) -> Any:
    import diffusers

    found = wanted
    if wanted in (None, diffusers.AutoModel):
        found = find_class("diffusers", config.get("_class_name"))
        if found is None:
            raise ValueError(
                f"diffusers has no class {config.get('_class_name')!r}, which {where} names. Pass "
                "model_class."
            )
    if not (isinstance(found, type) and issubclass(found, diffusers.ModelMixin)):
        raise TypeError(f"model_class must be a model of diffusers for {where}; got {found}.")
    return found


def empty_model(model_class: Any, config: Mapping[str, Any], dtype: torch.dtype) -> Any:
    """Buffers that are not stored get their values, as in diffusers' own loader."""
    from accelerate import init_empty_weights

    default = torch.get_default_dtype()
    try:
        torch.set_default_dtype(dtype)
        with init_empty_weights():
            return model_class.from_config(without_quantization(config))
    except ImportError:
        raise
    except Exception as error:  # a config with a wrong value fails in any way at all
        raise ValueError(
            f"The {model_class.__name__} of this config cannot be built: "
            f"{type(error).__name__}: {error}"
        ) from error
    finally:
        torch.set_default_dtype(default)


def given_config(model_class: Any, config: object, hub: dict[str, Any]) -> dict[str, Any]:
    """Settings, their file, the folder of a model or of its pipeline, or a name on the Hub."""
    if isinstance(config, Mapping):
        return dict(config)
    if not isinstance(config, (str, os.PathLike)):
        raise TypeError(f"config must be a dict, a path or a name on the Hub; got {config!r:.80}.")
    path, default = (
        Path(config).expanduser(),
        single_file_entry(model_class).get("default_subfolder"),
    )
    subfolders = [hub["subfolder"]] if "subfolder" in hub else [default or "", ""]
    for file in (path, *(path / each / CONFIG for each in subfolders)):
        if file.is_file():
            return read_json(file)
    if path.exists() or isinstance(config, os.PathLike) or path.suffix == ".json":
        raise ValueError(f"config must be a {CONFIG}, or a folder that holds one; got {path}.")
    try:
        return dict(model_class.load_config(config, **hub | {"subfolder": subfolders[0]}))
    except OSError as error:
        raise ValueError(
            f"The config of {config} is not on disk, and the Hub did not give it. Pass its "
            f"{CONFIG} as config. {error}"
        ) from error


def inferred_config(model_class: Any, stored: StoredModel, hub: dict[str, Any]) -> dict[str, Any]:
    """From the shapes, where a family has its other settings in common; else from the Hub."""
    from diffusers.loaders import single_file_utils

    tensors = stored.tensors
    if infer := _FAMILIES.get(model_class.__name__):
        own = tensors if "proj_out.weight" in tensors else stored.converted(model_class, {})
        try:
            config = infer(own)
        except (KeyError, IndexError, ValueError):
            config = None
    else:
        prefixed = tensors | {DENOISER_PREFIX + name: each for name, each in tensors.items()}
        kind = single_file_utils.infer_diffusers_model_type(prefixed)
        if model_class.__name__ == "UNet2DConditionModel" and _is_sdxl(tensors):
            return _SDXL | {"in_channels": tensors["input_blocks.0.0.weight"].shape[1]}
        config = None
        if kind != "v1" or "input_blocks.0.0.weight" in tensors:  # its answer for any unknown file
            place = single_file_utils.fetch_diffusers_config(prefixed)
            config = given_config(
                model_class, place.pop("pretrained_model_name_or_path"), hub | place
            )
    if config is None:
        raise ValueError(
            f"The tensors of {stored.checkpoint.path} do not tell which {model_class.__name__} it "
            f"is. Pass config: its {CONFIG}, a dict, or its pipeline's folder or name on the Hub."
        )
    return config


def _is_sdxl(tensors: Tensors) -> bool:
    key = "middle_block.1.transformer_blocks.9.attn2.to_k.weight"
    return key in tensors and tensors[key].shape == (1280, 2048)


def _count(tensors: Tensors, blocks: str) -> int:
    return len({name.split(".")[1] for name in tensors if name.startswith(f"{blocks}.")})


def _flux(tensors: Tensors) -> dict[str, Any] | None:
    width, channels = tensors["x_embedder.weight"].shape
    if tensors["transformer_blocks.0.attn.norm_q.weight"].shape != (_FLUX_HEAD,):
        return None
    return {
        "in_channels": channels,
        "out_channels": tensors["proj_out.weight"].shape[0],
        "num_layers": _count(tensors, "transformer_blocks"),
        "num_single_layers": _count(tensors, "single_transformer_blocks"),
        "num_attention_heads": width // _FLUX_HEAD,
        "joint_attention_dim": tensors["context_embedder.weight"].shape[1],
        "pooled_projection_dim": tensors["time_text_embed.text_embedder.linear_1.weight"].shape[1],
        "guidance_embeds": "time_text_embed.guidance_embedder.linear_1.weight" in tensors,
    }


def _wan(tensors: Tensors) -> dict[str, Any] | None:
    width, channels, *patch = tensors["patch_embedding.weight"].shape
    if width not in _WAN_WIDTHS:  # no shape gives the number of heads
        return None
    image = tensors.get("condition_embedder.image_embedder.norm1.weight")
    places = tensors.get("condition_embedder.image_embedder.pos_embed")
    return {
        "patch_size": patch,
        "num_attention_heads": width // _WAN_HEAD,
        "in_channels": channels,
        "out_channels": tensors["proj_out.weight"].shape[0] // math.prod(patch),
        "text_dim": tensors["condition_embedder.text_embedder.linear_1.weight"].shape[1],
        "freq_dim": tensors["condition_embedder.time_embedder.linear_1.weight"].shape[1],
        "ffn_dim": tensors["blocks.0.ffn.net.2.weight"].shape[1],
        "num_layers": _count(tensors, "blocks"),
        "image_dim": None if image is None else image.shape[0],
        "added_kv_proj_dim": width if "blocks.0.attn2.add_k_proj.weight" in tensors else None,
        "pos_embed_seq_len": None if places is None else places.shape[1],
    }


def _sd3(tensors: Tensors) -> dict[str, Any] | None:
    width, channels, patch, _ = tensors["pos_embed.proj.weight"].shape
    if width != _SD3_HEAD * (layers := _count(tensors, "transformer_blocks")):  # a head for each
        return None
    return {
        "patch_size": patch,
        "in_channels": channels,
        "out_channels": tensors["proj_out.weight"].shape[0] // patch**2,
        "num_layers": layers,
        "num_attention_heads": layers,
        "joint_attention_dim": tensors["context_embedder.weight"].shape[1],
        "caption_projection_dim": width,
        "pooled_projection_dim": tensors["time_text_embed.text_embedder.linear_1.weight"].shape[1],
        "pos_embed_max_size": math.isqrt(tensors["pos_embed.pos_embed"].shape[1]),
        "dual_attention_layers": [
            each
            for each in range(layers)
            if f"transformer_blocks.{each}.attn2.to_q.weight" in tensors
        ],
        "qk_norm": "rms_norm" if "transformer_blocks.0.attn.norm_q.weight" in tensors else None,
    }


_FAMILIES: dict[str, Callable[[Tensors], dict[str, Any] | None]] = {
    "FluxTransformer2DModel": _flux,
    "WanTransformer3DModel": _wan,
    "SD3Transformer2DModel": _sd3,
}

"""from_pretrained and save_pretrained, which hand a model to the code for its library."""

from __future__ import annotations

import os
from typing import Any

from fp8kit.checkpoints.conventions import check_writable
from fp8kit.checkpoints.file_names import is_of_diffusers
from fp8kit.checkpoints.opening import locate, open_path
from fp8kit.checkpoints.writer import SHARD_BYTES
from fp8kit.integrations.diffusers import loading as diffusers_loading
from fp8kit.integrations.diffusers import pipelines
from fp8kit.integrations.diffusers import saving as diffusers_saving
from fp8kit.integrations.diffusers.layers import MODEL_CLASS, PIPELINE_CLASS
from fp8kit.integrations.diffusers.offloading import check_not_on_disk
from fp8kit.integrations.model_guards import TRANSFORMERS_CLASS, first_frozen
from fp8kit.integrations.sentence_transformers import pretrained as embeddings
from fp8kit.integrations.sentence_transformers.library import is_model_class
from fp8kit.integrations.transformers import loading, saving
from fp8kit.models.libraries import is_instance, is_subclass
from fp8kit.models.pipelines import as_module
from fp8kit.nn.distributed.local_parts import is_distributed


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    *,
    model_class: type | None = None,
    allow_pickle: bool = False,
    **transformers_kwargs: Any,
) -> Any:
    """Load a folder, a single file or a Hub model whose weights are FP8, and keep them so.

    It gives a transformers, diffusers or sentence-transformers model, or a pipeline. The class is
    the one that its config names, unless `model_class` gives another, or an Auto class. A single
    file needs `model_class`, and `config` unless its shapes tell that. Other keywords, such as
    `device_map` and `dtype`, mean what they do in the model's library.
    """
    options = dict(transformers_kwargs)
    hub = loading.pop_hub_options(options)
    if is_model_class(model_class):
        return embeddings.load_model(name_or_path, model_class, allow_pickle, hub, options)
    variant = options.get("variant")
    path = locate(name_or_path, allow_pickle=allow_pickle, variant=variant, **hub)
    if pipelines.is_pipeline(path):
        download = pipelines.Download(name_or_path, allow_pickle, options.pop("variant", None), hub)
        return pipelines.load_pipeline(path, download, model_class, options)
    if model_class is None and path.is_dir() and (saved := embeddings.saved_class(path)):
        return embeddings.load_model(name_or_path, saved, allow_pickle, hub, options)

    checkpoint = open_path(path, allow_pickle, variant)
    if path.is_file() and (model_class is None or is_subclass(model_class, PIPELINE_CLASS)):
        raise ValueError(
            f"{path} is a single file, so model_class must be the class of one model in it, such "
            "as diffusers.FluxTransformer2DModel. Give the result to its pipeline."
        )
    if is_of_diffusers(checkpoint.config) or is_subclass(model_class, MODEL_CLASS):
        options.pop("variant", None)
        return diffusers_loading.load_model(checkpoint, model_class, hub, options)
    return loading.load_model(checkpoint, name_or_path, model_class, allow_pickle, options)


def save_pretrained(
    model: Any,
    folder: str | os.PathLike[str],
    *,
    convention: str = "compressed-tensors",
    tokenizer: Any = None,
    max_shard_bytes: int = SHARD_BYTES,
    overwrite: bool = False,
) -> None:
    """Write a model or pipeline that has FP8 layers, in OCP, whole or not at all.

    `convention` is "compressed-tensors" or "fp8". `tokenizer` is for a transformers model, and may
    also be a processor. Without one, `folder` keeps its tokenizer if that is this model's, and else
    gets that of the model's source. A model in `folder` that is not FP8 is replaced only with
    `overwrite`.
    """
    model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper
    _check_model(model)
    check_writable(convention)
    if is_instance(model, TRANSFORMERS_CLASS):
        saving.save_model(model, folder, convention, tokenizer, max_shard_bytes, overwrite)
    elif tokenizer is not None:
        raise ValueError(f"tokenizer is for transformers models; got a {type(model).__name__}.")
    elif is_instance(model, PIPELINE_CLASS):
        pipelines.save_pipeline(model, folder, convention, max_shard_bytes, overwrite)
    elif is_instance(model, MODEL_CLASS):
        diffusers_saving.save_model(model, folder, convention, max_shard_bytes, overwrite)
    else:
        embeddings.save_model(model, folder, convention, max_shard_bytes, overwrite)


def _check_model(model: Any) -> None:
    is_known = is_model_class(type(model)) or any(
        is_instance(model, each) for each in (TRANSFORMERS_CLASS, MODEL_CLASS, PIPELINE_CLASS)
    )
    whole = as_module(model) if is_known or is_instance(model, "torch.Module") else None
    for name, module in whole.named_modules() if whole is not None else ():
        if "base_layer" in module._modules:
            raise ValueError(
                f"{name} has an adapter, which a checkpoint cannot hold. Save the adapter with "
                "PEFT, or call fp8kit.merge_adapters first."
            )
    if whole is None or not is_known:
        raise TypeError(
            f"model must be a transformers model; got {type(model).__name__}. Those of diffusers "
            "and sentence-transformers will do too. Save any other through its state_dict()."
        )
    if first_frozen(whole) is None:
        raise ValueError(
            "model has no frozen FP8 layer. Save it with its own save_pretrained, or call "
            "fp8kit.quantize_model first."
        )
    check_not_on_disk(whole, "Save")
    for name, parameter in whole.named_parameters():
        if is_distributed(parameter):
            raise ValueError(f"model must be whole in this process, but {name} is sharded.")

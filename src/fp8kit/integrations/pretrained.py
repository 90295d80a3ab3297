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
    the one that its config names, unless `model_class` gives another, or an Auto class. Other
    keywords, such as `device_map` and `dtype`, mean what they do in the model's library. No pickle
    is read without `allow_pickle`, and no code of the model's runs without `trust_remote_code`.
    Inputs are quantised as the checkpoint says. Weights take the encoding of the first GPU in
    `device_map`, or else of the current GPU.

    For a transformers model:

    - Offloaded weights stay FP8, and a `device_map` with "disk" needs an `offload_folder`.
    - `quantization_config`, `state_dict`, `gguf_file`, `variant`, `proxies`, `code_revision`,
      `adapter_kwargs` and transformers' tensor parallelism are refused. Plain transformers goes on
      using its own quantisers in the same process.
    - Where transformers stacks, joins or splits matrices, each row keeps its codes and scale, in
      smaller blocks if need be. Each expert keeps its static input scale, and joined matrices take
      the larger of theirs.
    - An FP8 layer that the model lacks raises ValueError, unless the class ignores it, as some do
      their multi-token prediction layers. So does a missing weight, unless `model_class` is given:
      it then starts from random values, as a new head should.
    - An FP8 embedding, router or other weight that has no FP8 layer here is dequantised, with a
      warning that names it. A PEFT adapter beside the weights is loaded, as in transformers.
    - KV-cache scales are not used, which a warning says. They are kept in
      `model.hf_quantizer.kv_scales`, and are saved again.
    - Meta's FP8 Llama 4 loads with a layer for each expert's matrix, as adapters made for it
      expect. Each multiplies every token, and a warning says so. `experts_implementation="fp8kit"`
      stacks them without changing a weight. What fp8kit wrote from stacks loads as stacks.

    A pipeline takes components as keywords, such as `vae=`, and its `device_map` is one device. Its
    models get the denoiser's stored type, or keep their own if `save_pretrained` wrote them.
    `dtype={"vae": torch.float32}` sets one apart.

    A single file needs `model_class`, and `config` unless its shapes tell that. `config` is a dict,
    a config.json, or a pipeline's folder or name on the Hub. Flux.1, Wan, SD3 and SDXL need none,
    and no network. Other models that diffusers recognises get theirs from the Hub. A text encoder's
    E4M3 file loads with its transformers class and config. Weights stay FP8, but for convolutions
    and what the model keeps in float32. Inputs take the file's scale, or else one for each token.
    They stay in floats where the file asks for `full_precision_matrix_mult`, and, without a scale,
    in E5M2 layers, embedders and the output projection.

    A sentence-transformers folder from `fp8kit quantize` loads as a transformers model, unless
    `model_class` is SentenceTransformer or CrossEncoder. Other keywords are then that class's.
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

    `convention` is "compressed-tensors" or "fp8". The model may be offloaded, and `folder` may be
    the FP8 one that it came from. A model there that is not FP8 is replaced only with `overwrite`,
    as `checkpoints.write_checkpoint` describes. Saving, loading and saving again changes no value.
    A model with PEFT adapters is refused: save those with PEFT, or merge them first.

    Tensors get the names that the architecture's checkpoints have, with a layer for each expert.
    Experts that have no such names, as in gpt-oss and Granite, are written as stacks, which only
    fp8kit loads.

    `tokenizer` is for a transformers model, and may also be a processor. Without one, the
    tokenizer, configs, licence and code of the model's source come along, from disk or the Hub's
    cache. Nothing is downloaded, no other weights are copied, and a model whose vocabulary was
    resized takes nothing. The folder keeps a tokenizer that you saved for this model, with new
    tokens or not, and one that came with an earlier output of another model is replaced. Where only
    you can tell whose it is, saving is refused: pass `tokenizer`.

    The `save_pretrained` methods of transformers and diffusers raise on a converted model, because
    those libraries could not load the result. They work after `dequantize_model`. That of
    transformers also works after `add_adapter`, where it saves only the adapter, as `Trainer` does.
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

"""The names that transformers, diffusers and their kin give to a model's files."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
SAFETENSORS, PICKLE, INDEX_SUFFIX = "model.safetensors", "pytorch_model.bin", ".index.json"
PIPELINE_INDEX = "model_index.json"  # diffusers' list of a pipeline's components
MODELOPT_CONFIG, ADAPTER_CONFIG = "hf_quant_config.json", "adapter_config.json"
CHAT_TEMPLATES = "additional_chat_templates"
MODULES = "modules.json"  # sentence-transformers' list of subfolders, such as 1_Pooling
# The tokenizer, the configs, the licence and the model's own code.
SETTINGS_FILES = (
    *("*.json", "*.yaml", "*.txt", "*.jinja", "*.py", "LICENSE*", "NOTICE*"),
    *("*.model", "*.model.v*", "*.spm", "*.tiktoken", "*.codes", "*.tokenizer"),
)
_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "spiece.model", "sentencepiece.model", "sentencepiece.bpe.model"),
    *("spm.model", "tekken.json", "chat_template.jinja", "chat_template.json"),
)
_PROCESSOR_FILES = (
    *("preprocessor_config.json", "processor_config.json"),
    *("video_preprocessor_config.json", "audio_tokenizer_config.json"),
)
# With a variant, such as fp16, or without. vLLM prefers Mistral's `consolidated` to the others.
_WEIGHTS_FILE = re.compile(
    r"((model|consolidated|diffusion_pytorch_model)(\.\w+)?(-\d+-of-\d+)?\.safetensors"
    r"|(diffusion_)?pytorch_model(\.\w+)?(-\d+-of-\d+)?\.bin)(\.index(\.\w+)?\.json)?"
)


def is_of_diffusers(config: Mapping[str, Any]) -> bool:
    return "_class_name" in config and "model_type" not in config


def weights_names(config: Mapping[str, Any]) -> tuple[str, str]:
    """What the config's library calls a file of safetensors, and a pickle."""
    if is_of_diffusers(config):
        return "diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin"
    return SAFETENSORS, PICKLE


def with_variant(name: str, variant: str | None) -> str:
    """Such as model.fp16.safetensors, or model.safetensors.index.fp16.json."""
    stem, _, suffix = name.rpartition(".")
    return f"{stem}.{variant}.{suffix}" if variant else name


def is_weights_file(name: str) -> bool:
    """Whether it holds or describes weights, and so is outdated once they are written anew."""
    return name == MODELOPT_CONFIG or _WEIGHTS_FILE.fullmatch(name) is not None


def tokenizer_files(folder: Path) -> set[str]:
    """A user may call anything vocab.txt, so such a name alone is not enough."""
    names = _present(folder, _TOKENIZER_FILES)
    if len(byte_pairs := _present(folder, ("vocab.json", "merges.txt"))) == 2:
        names |= byte_pairs
    for name, unknown_token in (("vocab.txt", b"[UNK]"), ("vocab.json", b'"<unk>"')):
        if (folder / name).is_file() and unknown_token in (folder / name).read_bytes():
            names.add(name)
    templates = (folder / CHAT_TEMPLATES).glob("*.jinja")
    return names | {f"{CHAT_TEMPLATES}/{path.name}" for path in templates}


def processor_files(folder: Path) -> set[str]:
    """The settings for images, video and sound."""
    return _present(folder, _PROCESSOR_FILES)


def standard_side_files(folder: Path) -> set[str]:
    """Those that transformers would load with any weights that are put beside them."""
    return (
        tokenizer_files(folder) | processor_files(folder) | _present(folder, (GENERATION_CONFIG,))
    )


def _present(folder: Path, names: tuple[str, ...]) -> set[str]:
    return {name for name in names if (folder / name).is_file()}

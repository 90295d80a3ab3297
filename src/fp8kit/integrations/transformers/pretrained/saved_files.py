"""A saved model's tokenizer and other side files: those given, its source's or the folder's."""

from __future__ import annotations

import filecmp
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from transformers import AutoTokenizer
from transformers.dynamic_module_utils import custom_object_save

from fp8kit.checkpoints import CheckpointWriter, read_json
from fp8kit.checkpoints.earlier_output import EarlierOutput
from fp8kit.checkpoints.file_names import (
    CONFIG,
    GENERATION_CONFIG,
    processor_files,
    tokenizer_files,
)
from fp8kit.checkpoints.side_files import SideFiles
from fp8kit.integrations.transformers.pretrained.preprocessors import load_preprocessor

_SIZES = ("vocab_size", "hidden_size", "n_embd", "d_model", "num_attention_heads")


def add_side_files(writer: CheckpointWriter, model: Any, tokenizer: Any) -> None:
    earlier, source = writer.earlier, _source_folder(model)
    is_in_place = source is not None and source.resolve() == earlier.folder.resolve()
    is_same_model = is_in_place or _holds_model(earlier, model)
    copies = source is not None and tokenizer is None and not is_in_place
    if is_same_model and not copies:
        earlier.outdated -= earlier.unchanged.keys()
    if tokenizer is not None:
        tokenizer.save_pretrained(writer.folder)

    # Each set of files comes whole from one place, because two of them would mix.
    not_copied = {GENERATION_CONFIG}
    for files_of in (tokenizer_files, processor_files):
        found, own = files_of(earlier.folder), files_of(source) if source else set()
        is_replaced = files_of(writer.folder) or (copies and found <= earlier.copied)
        own_folder = source if own else None
        if found and not is_replaced and _stay(earlier, found, model, own_folder, is_same_model):
            earlier.outdated -= found
            not_copied |= own
        else:
            earlier.outdated |= found
    if source and copies:
        writer.copied = SideFiles(source, earlier.folder).copy_to(writer.folder, not_copied)

    if model.can_generate() or not is_same_model:
        earlier.outdated.add(GENERATION_CONFIG)
    if model.can_generate():
        model.generation_config.save_pretrained(writer.folder)
    if model._auto_class is not None:
        custom_object_save(model, writer.folder)
    earlier.check_side_files(writer.folder)


def _holds_model(earlier: EarlierOutput, model: Any) -> bool:
    """By its embedding, which quantising leaves as it is. Close kin may pass for it."""
    if earlier.model is None:
        return False
    floats = (each for each in model.parameters() if each.element_size() > 1 and not each.is_meta)
    largest = max(floats, key=lambda each: each.numel(), default=None)
    return largest is not None and any(
        earlier.model.read(name).to(largest).equal(largest)
        for name in earlier.model.plain
        if earlier.model.tensors[name].shape == largest.shape
    )


def _stay(
    earlier: EarlierOutput, found: set[str], model: Any, source: Path | None, is_same_model: bool
) -> bool:
    """Whether the folder's tokenizer or processor is this model's. If unclear, it raises."""
    folder, is_tokenizer = earlier.folder, found == tokenizer_files(earlier.folder)
    if source and not any(filecmp.cmpfiles(folder, source, found, shallow=False)[1:]):
        return True
    beside_another = earlier.holds_model and not is_same_model
    fits = _tokenizer_fits(folder, model, source) if is_tokenizer else not beside_another
    if fits and not beside_another:  # it was saved for this one, perhaps with new tokens
        return True
    came_with_another = beside_another and found <= earlier.unchanged.keys()
    if not (earlier.overwrite or (came_with_another and fits is False)):
        kind = "tokenizer" if is_tokenizer else "processor"
        earlier.refuse(f"what may be another model's {kind}", "Pass this model's as tokenizer")
    return False


def _tokenizer_fits(folder: Path, model: Any, source: Path | None) -> bool | None:
    """Whether it has all that the source's has, or else suits the model. None if it won't load."""
    try:
        found = load_preprocessor(AutoTokenizer, folder, str(folder))
        own = load_preprocessor(AutoTokenizer, source, str(source)) if source else None
    except ValueError:  # as one with code of its own
        return None
    config = model.config.get_text_config()
    if own is None:
        return bool(found.vocab_size <= getattr(config, "vocab_size", found.vocab_size))
    endings = getattr(config, "eos_token_id", None)
    endings = [own.eos_token_id, *(endings if isinstance(endings, list) else [endings])]
    return (
        own.get_vocab().items() <= found.get_vocab().items()
        and found.eos_token_id in endings
        and bool(found.chat_template or not own.chat_template)
    )


def _source_folder(model: Any) -> Path | None:
    """A model knows neither its subfolder nor the folder that its name was relative to."""
    folder = _named_folder(model)
    with suppress(ValueError):
        stored = read_json(folder / CONFIG) if folder else {}
        sizes = {key: stored[key] for key in _SIZES if key in stored}
        if all(getattr(model.config, key, size) == size for key, size in sizes.items()):
            return folder
    return None


def _named_folder(model: Any) -> Path | None:
    """Nothing is downloaded."""
    name = getattr(getattr(model, "hf_quantizer", None), "folder", model.name_or_path)
    if not name or Path(name, CONFIG).is_file():
        return Path(name) if name else None
    try:
        revision = getattr(model.config, "_commit_hash", None)
        cached = try_to_load_from_cache(str(name), CONFIG, revision=revision)
    except HFValidationError:  # a folder that is gone
        return None
    return Path(cached).parent if isinstance(cached, str) else None

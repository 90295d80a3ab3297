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

from fp8kit.checkpoints import CheckpointWriter
from fp8kit.checkpoints.earlier_output import EarlierOutput
from fp8kit.checkpoints.file_names import (
    CONFIG,
    GENERATION_CONFIG,
    processor_files,
    tokenizer_files,
)
from fp8kit.checkpoints.side_files import find_side_files
from fp8kit.integrations.pretrained.preprocessors import load_preprocessor


def add_side_files(writer: CheckpointWriter, model: Any, tokenizer: Any) -> None:
    earlier, source = writer.earlier, _source_folder(model)
    is_in_place = source is not None and source.resolve() == earlier.folder.resolve()
    is_same_model = is_in_place or _holds_model(earlier, model)
    if is_in_place or (is_same_model and source is None):
        earlier.outdated -= earlier.unchanged.keys()
    if tokenizer is not None:
        tokenizer.save_pretrained(writer.folder)

    # Each set of files comes whole from one place, because two of them would mix.
    not_copied = {GENERATION_CONFIG}
    for files_of in (tokenizer_files, processor_files):
        found, given = files_of(earlier.folder), files_of(writer.folder)
        own = files_of(source) if source else set()
        is_outdated = source and not is_same_model and found <= earlier.unchanged.keys()
        keeps = bool(found) and not (given or is_outdated)
        keeps = keeps and _belong_to_model(earlier, found, source if own else None, is_same_model)
        earlier.outdated = earlier.outdated - found if keeps else earlier.outdated | found
        not_copied |= own if keeps or given else set()
    if source is not None and not is_in_place:
        written = (path.relative_to(writer.folder).as_posix() for path in writer.folder.rglob("*"))
        find_side_files(source, earlier.folder).copy_to(writer.folder, not_copied.union(written))

    if model.can_generate() or not is_same_model:
        earlier.outdated.add(GENERATION_CONFIG)
    if model.can_generate():
        model.generation_config.save_pretrained(writer.folder)
    if model._auto_class is not None:
        custom_object_save(model, writer.folder)
    earlier.check_side_files(writer.folder)


def _holds_model(earlier: EarlierOutput, model: Any) -> bool:
    """Two models do not share an embedding, and quantising leaves it as it is."""
    if earlier.model is None:
        return False
    floats = (each for each in model.parameters() if each.element_size() > 1 and not each.is_meta)
    largest = max(floats, key=lambda each: each.numel(), default=None)
    return largest is not None and any(
        earlier.model.read(name).to(largest).equal(largest)
        for name in earlier.model.plain
        if earlier.model.tensors[name].shape == largest.shape
    )


def _belong_to_model(
    earlier: EarlierOutput, found: set[str], source: Path | None, is_same_model: bool
) -> bool:
    """Whether these files of the folder should stay. It raises if only the user can tell."""
    folder = earlier.folder
    if source and not any(filecmp.cmpfiles(folder, source, found, shallow=False)[1:]):
        return True
    is_tokenizer = found == tokenizer_files(folder)
    if is_same_model or not earlier.holds_model:  # saved for this one, perhaps with new tokens
        if source is None or not is_tokenizer or _tokenizers_agree(folder, source, exactly=False):
            return True
    elif source and is_tokenizer and _tokenizers_agree(folder, source, exactly=True):
        return True
    if not earlier.overwrite:
        kind = "tokenizer" if is_tokenizer else "processor"
        earlier.refuse(f"what seems to be another model's {kind}", "Pass this model's as tokenizer")
    return False


def _tokenizers_agree(folder: Path, source: Path, exactly: bool) -> bool:
    """Whether each of the source's tokens has the same id in the folder's."""
    with suppress(ValueError):  # one with code of its own cannot be compared
        found = load_preprocessor(AutoTokenizer, folder, str(folder))
        own = load_preprocessor(AutoTokenizer, source, str(source))
        if not exactly:
            return bool(own.get_vocab().items() <= found.get_vocab().items())
        return bool(_behaviour(found) == _behaviour(own))
    return False


def _behaviour(tokenizer: Any) -> tuple[object, ...]:
    return tokenizer.get_vocab(), tokenizer.special_tokens_map, tokenizer.chat_template


def _source_folder(model: Any) -> Path | None:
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

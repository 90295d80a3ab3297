"""Which of a folder's files are weights, and which travel with them."""

from __future__ import annotations

import json
import re
import shutil
from fnmatch import fnmatchcase
from pathlib import Path

from fp8kit.checkpoints.text import read_text

SAFETENSORS, PICKLE, INDEX_SUFFIX = "model.safetensors", "pytorch_model.bin", ".index.json"
MODELOPT_CONFIG, ADAPTER_CONFIG = "hf_quant_config.json", "adapter_config.json"
# The tokenizer, the configs, the licence and the model's own code.
SIDE_FILES = (
    *("*.json", "*.txt", "*.jinja", "*.py", "LICENSE*", "NOTICE*"),
    *("*.model", "*.model.v*", "*.spm", "*.tiktoken", "*.codes"),
)
_TOKENIZER_FILES = (
    *("tokenizer*.json", "tokenizer.model", "spiece.model", "vocab.*", "merges.txt"),
    *("added_tokens.json", "special_tokens_map.json", "chat_template.*"),
)
_WEIGHTS_FILE = re.compile(
    r"(model(-\d+-of-\d+)?\.safetensors|pytorch_model(-\d+-of-\d+)?\.bin)(\.index\.json)?"
)


def is_weights_file(name: str) -> bool:
    """Whether it holds or describes weights, and so is outdated once they are written anew."""
    return name == MODELOPT_CONFIG or _WEIGHTS_FILE.fullmatch(name) is not None


def is_tokenizer_file(name: str) -> bool:
    return any(fnmatchcase(name, glob) for glob in _TOKENIZER_FILES)


def tokenizer_files(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*") if is_tokenizer_file(path.name)]


def copy_side_files(source: Path, target: Path) -> None:
    """Text arrives as plain UTF-8, because its readers take neither a BOM nor UTF-16."""
    for path in source.iterdir():
        if not (_is_side_file(path.name) and path.is_file()):
            continue
        if path.suffix in (".json", ".jinja", ".txt") and not _is_plain_utf8(path):
            (target / path.name).write_bytes(read_text(path).encode())
        else:
            shutil.copyfile(path, target / path.name)


def _is_side_file(name: str) -> bool:
    if is_weights_file(name) or name.endswith(INDEX_SUFFIX) or name.startswith("."):
        return False
    return any(fnmatchcase(name, glob) for glob in SIDE_FILES)


def _is_plain_utf8(path: Path) -> bool:
    """If so, its bytes are kept: a carriage return in a vocabulary may be a token."""
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4)) == "utf-8"

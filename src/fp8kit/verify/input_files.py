"""The user's text, audio and tensors."""

from __future__ import annotations

from pathlib import Path

import torch
from torch import Tensor

from fp8kit.checkpoints.shard import ShardReader
from fp8kit.checkpoints.text import check_size, open_text


def clean_text(text: str) -> str:
    """Without blank lines or spaces at the ends of lines, which an editor adds unseen."""
    return "\n".join(line.rstrip() for line in text.split("\n") if line.strip())


def read_passage(path: Path) -> str:
    check_size(path)
    with open_text(path) as file:
        text = clean_text(file.read())
    if not text or "\0" in text:
        raise ValueError(f"{path} must hold text; it is {'binary' if text else 'empty'}.")
    return text


def read_audio(path: Path, rate: int) -> Tensor:
    """One channel of `rate` samples a second, with full scale at 1."""
    import soundfile

    try:
        with path.open("rb") as file:  # the library would not say why it cannot open one
            samples, stored_rate = soundfile.read(file, dtype="float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        raise ValueError(f"{path} must be audio, such as WAV: {error.error_string}") from None
    if (frames := len(samples)) < stored_rate / 10:
        raise ValueError(f"{path} must hold a tenth of a second or more; got {frames} samples.")
    spectrum = torch.fft.rfft(torch.from_numpy(samples).mean(1), norm="forward")
    result: Tensor = torch.fft.irfft(spectrum, round(frames * rate / stored_rate), norm="forward")
    return result


def read_tensors(path: Path) -> dict[str, Tensor]:
    tensors = {name: stored.read() for name, stored in ShardReader().list_tensors(path).items()}
    if not tensors or not all(each.numel() for each in tensors.values()):
        raise ValueError(f"{path} must hold one or more tensors, and no empty one.")
    return tensors

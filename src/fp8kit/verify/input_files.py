"""The user's text, audio and tensors."""

from __future__ import annotations

import wave
from pathlib import Path

import torch
from torch import Tensor

from fp8kit.checkpoints import read_text
from fp8kit.checkpoints.shard import list_safetensors

TEXT_LIMIT = 16 * 2**20


def clean_text(text: str) -> str:
    """Without blank lines or spaces at the ends of lines, which an editor adds unseen."""
    return "\n".join(line.rstrip() for line in text.split("\n") if line.strip())


def read_passage(path: Path) -> str:
    text = clean_text(read_text(path, TEXT_LIMIT))
    if not text or "\0" in text:
        raise ValueError(f"{path} must hold text; it is {'binary' if text else 'empty'}.")
    return text


def read_audio(path: Path, rate: int) -> Tensor:
    """A PCM WAV file as one channel of `rate` samples a second, in [-1, 1]."""
    try:
        with wave.open(str(path)) as file:
            channels, width, stored_rate, frames = file.getparams()[:4]
            content = file.readframes(frames)
    except (wave.Error, EOFError) as error:
        cause = str(error) or "it ends early"
        raise ValueError(f"{path} must be a PCM WAV file: {cause}.") from None
    frames = len(content) // (channels * width)  # a streamed file's header does not know
    if not stored_rate or frames < stored_rate / 10:
        raise ValueError(f"{path} must hold a tenth of a second or more; got {frames} samples.")
    digits = torch.frombuffer(bytearray(content), dtype=torch.uint8)
    digits = digits[: frames * channels * width].view(frames, channels, width)
    fractions = digits.float() @ 256.0 ** torch.arange(1 - width, 1) / 128  # in [0, 2)
    # Samples of one byte have an offset. Wider ones are in two's complement.
    samples = fractions - 1 if width == 1 else fractions - 2 * (digits[..., -1] >= 128)
    return _resampled(samples.mean(1), round(frames * rate / stored_rate))


def _resampled(samples: Tensor, count: int) -> Tensor:
    spectrum = torch.fft.rfft(samples, norm="forward")
    result: Tensor = torch.fft.irfft(spectrum, count, norm="forward")
    return result


def read_tensors(path: Path) -> dict[str, Tensor]:
    tensors = {name: stored.read() for name, stored in list_safetensors(path).items()}
    if not tensors or not all(each.numel() for each in tensors.values()):
        raise ValueError(f"{path} must hold one or more tensors, and no empty one.")
    return tensors

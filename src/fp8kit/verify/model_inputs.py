"""What each kind of model is run on.

Text is UTF-8 or UTF-16, of up to 16 MiB. A causal model reads it in windows of up to 1024 tokens,
and others in pieces of 400 characters. A masked language model has every seventh token masked, and
is judged on those. Audio is any format that soundfile reads, mixed to one channel and cut into
pieces of up to 30 s. An encoder-decoder is judged along the original's greedy answer, of up to 128
tokens. In a file of tensors, padded positions count like any other.
"""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from fp8kit.verify import language_model
from fp8kit.verify.input_files import clean_text, read_audio, read_tensors
from fp8kit.verify.model_pair import Original

_PIECE_CHARACTERS, _PIECE_SECONDS = 400, 30
_MASKED_TOKENS = slice(1, -1, 7)  # about the 15% of training, and never the first or last
_LONGEST_PIECE, _LONGEST_ANSWER = 512, 128  # tokens


class Batch(NamedTuple):
    arguments: dict[str, Any]
    next_tokens: Tensor | None = None  # for a perplexity
    scored: slice | None = None  # the positions whose logits count, if not all do


class Inputs(NamedTuple):
    description: str
    batches: Sequence[Batch]


def text_inputs(original: Original, text: str | None) -> Inputs:
    """`None` stands for the package's sample."""
    model = original.model
    if model.main_input_name != "input_ids":
        option = "--audio or --inputs" if _hears(model) else "--inputs"
        raise ValueError(f"{original.name} takes {model.main_input_name}, not text: give {option}.")
    tokenizer = original.tokenizer(transformers.AutoTokenizer)
    source = "the sample text" if text is None else "text"
    text = text or clean_text(language_model.sample_text())
    if model.can_generate() and not model.config.is_encoder_decoder:
        tokens = language_model.tokenize(tokenizer, text)
        batches = [
            Batch({"input_ids": piece[None, :-1], "use_cache": False}, piece[1:])
            for piece in language_model.windows(model, tokens)
        ]
        return Inputs(f"{len(tokens)} tokens of {source}", batches)

    batches = [_piece(model, tokenizer, each) for each in textwrap.wrap(text, _PIECE_CHARACTERS)]
    count = sum(batch.arguments["input_ids"].numel() for batch in batches)
    return Inputs(f"{count} tokens of {source}", batches)


def audio_inputs(original: Original, paths: Sequence[Path]) -> Inputs:
    model = original.model
    if not _hears(model):
        raise ValueError(f"{original.name} takes {model.main_input_name}, not audio.")
    extractor = original.preprocessor(transformers.AutoFeatureExtractor)
    rate = extractor.sampling_rate
    recordings = [read_audio(path, rate) for path in paths]
    pieces = [
        piece.numpy()
        for samples in recordings
        # Of equal lengths, since a last piece of a few samples is too short for some models.
        for piece in samples.tensor_split((len(samples) - 1) // (_PIECE_SECONDS * rate) + 1)
    ]
    batches = [
        _batch(model, extractor(piece, sampling_rate=rate, return_tensors="pt")) for piece in pieces
    ]
    return Inputs(f"{sum(map(len, recordings)) / rate:.1f} s of audio", batches)


def tensor_inputs(original: Original, paths: Sequence[Path]) -> Inputs:
    """Each file is a batch, with a tensor for each argument of the model's `forward`."""
    model, batches = original.model, []
    known = inspect.signature(model.forward).parameters
    for path in paths:
        tensors = read_tensors(path)
        if unknown := tensors.keys() - known.keys():
            raise ValueError(
                f"{path} must hold arguments of the model, such as {model.main_input_name}; "
                f"got {min(unknown)}."
            )
        try:
            batches.append(_batch(model, tensors))
            with torch.no_grad():
                model(**on_model(model, batches[-1].arguments))
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, LookupError, TypeError, ValueError, AttributeError) as error:
            raise ValueError(f"{original.name} does not run on {path}: {error}") from error
    return Inputs(", ".join(path.name for path in paths), batches)


def _hears(model: Any) -> bool:
    return model.main_input_name in ("input_features", "input_values")


def _piece(model: Any, tokenizer: Any, text: str) -> Batch:
    longest = min(tokenizer.model_max_length, language_model.context_length(model), _LONGEST_PIECE)
    encoded = tokenizer(text, truncation=True, max_length=longest, return_tensors="pt")
    known = inspect.signature(model.forward).parameters
    arguments = {name: tensor for name, tensor in encoded.items() if name in known}
    if not type(model).__name__.endswith("ForMaskedLM") or tokenizer.mask_token_id is None:
        return _batch(model, arguments)
    arguments["input_ids"][:, _MASKED_TOKENS] = tokenizer.mask_token_id
    return Batch(arguments, scored=_MASKED_TOKENS)


def on_model(model: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    def moved(tensor: Tensor) -> Tensor:
        return tensor.to(model.device, model.dtype if tensor.is_floating_point() else None)

    return {
        name: moved(value) if isinstance(value, Tensor) else value
        for name, value in arguments.items()
    }


def _batch(model: Any, tensors: Mapping[str, Tensor]) -> Batch:
    """A decoder is fed the original's own greedy answer, so that both models see the same."""
    arguments = dict(tensors)
    has_decoder = model.config.is_encoder_decoder and model.can_generate()
    if has_decoder and "decoder_input_ids" not in arguments:
        answer = model.generate(
            **on_model(model, arguments),
            max_new_tokens=min(_LONGEST_ANSWER, language_model.context_length(model) // 2),
            do_sample=False,
            num_beams=1,
            return_dict_in_generate=True,  # or Whisper leaves out the tokens that it starts with
        )
        arguments["decoder_input_ids"] = answer.sequences[:, :-1]
    return Batch(arguments)

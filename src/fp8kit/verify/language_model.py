"""Loading a causal language model, and measuring what quantising does to it."""

from __future__ import annotations

import logging
import math
import sys
import time
from collections.abc import Iterator
from importlib import resources
from typing import Any

import torch
import transformers
from torch import Tensor

from fp8kit.nn import Linear

_LONGEST_WINDOW = 1024


def sample_text() -> str:
    """Some pages of general English, written by a model for this package."""
    return resources.files("fp8kit.verify").joinpath("sample_text.txt").read_text("utf-8")


def silence_logs() -> None:
    """transformers and the Hub's client report progress and each retry on standard error."""
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity(logging.CRITICAL)
    logging.getLogger("huggingface_hub").setLevel(logging.CRITICAL)


def load(name: str) -> tuple[Any, Any]:
    """A float model, in the type that it was saved in, and its tokenizer."""
    if getattr(_loaded(transformers.AutoConfig, name), "quantization_config", None):
        raise ValueError(f"{name} is quantised already; give a model with float weights.")
    model = _loaded(transformers.AutoModelForCausalLM, name, dtype="auto")
    return model.eval(), _loaded(transformers.AutoTokenizer, name)


def _loaded(auto_class: Any, name: str, **options: Any) -> Any:
    try:
        return auto_class.from_pretrained(name, **options)
    except Exception as error:  # the Hub, its HTTP client and each file reader have their own
        cause = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        if auto_class is transformers.AutoTokenizer:
            fault = f"{name!r} has no tokenizer that loads; save one beside the model"
        else:
            fault = (
                f"cannot load {name!r} as a causal language model; check the name and the network"
            )
        raise ValueError(f"{fault}. ({cause})") from error


def weight_bytes(model: torch.nn.Module, float_dtype: torch.dtype) -> int:
    """Codes and scales as they are, and other parameters as `float_dtype` would hold them."""
    layers = [module for module in model.modules() if isinstance(module, Linear)]
    parameters = sum(
        each.numel() * (1 if each.element_size() == 1 else float_dtype.itemsize)
        for each in model.parameters()
    )
    return parameters + sum(layer.weight_scale.nbytes for layer in layers)


def tokenize(tokenizer: Any, text: str) -> Tensor:
    tokens: Tensor = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    if len(tokens) < 2:
        raise ValueError(f"the text must have 2 or more tokens; got {len(tokens)}.")
    return tokens


def context_length(model: Any) -> int:
    config = model.config.get_text_config()
    names = ("max_position_embeddings", "max_target_positions")  # the second is Whisper's
    lengths = [getattr(config, name, None) or 0 for name in names]
    return next((length for length in lengths if length > 0), sys.maxsize)


def windows(model: Any, tokens: Tensor) -> Iterator[Tensor]:
    """They overlap by one token, so that each token is predicted once."""
    window = min(_LONGEST_WINDOW, context_length(model))
    for start in range(0, len(tokens) - 1, window):
        yield tokens[start : start + window + 1]


@torch.no_grad()
def perplexity(model: Any, tokens: Tensor) -> float:
    total = 0.0
    for piece in windows(model, tokens.to(model.device)):
        logits = model(piece[None, :-1], use_cache=False).logits[0].float()
        total += float(torch.nn.functional.cross_entropy(logits, piece[1:], reduction="sum"))
    return math.exp(total / (len(tokens) - 1))


@torch.no_grad()
def timed_answer(
    model: Any, tokenizer: Any, prompt: str, new_tokens: int
) -> tuple[str, float | None]:
    """The greedy reply, through any chat template; and on a GPU, the tokens made in a second."""
    if tokenizer.chat_template:
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}],
            add_generation_prompt=True,
            return_tensors="pt",
            return_dict=True,
        )
    else:
        inputs = tokenizer(prompt, return_tensors="pt")
    length, longest = inputs["input_ids"].shape[1], context_length(model)
    if length + new_tokens > longest:
        raise ValueError(
            f"the prompt and the answer must fit the model's {longest} tokens; "
            f"got {length} and {new_tokens}."
        )
    options = {**inputs.to(model.device), "max_new_tokens": new_tokens, "do_sample": False}
    reply = tokenizer.decode(model.generate(**options)[0, length:], skip_special_tokens=True)
    if model.device.type != "cuda":
        return str(reply).strip(), None
    start = time.perf_counter()
    model.generate(**options, min_new_tokens=new_tokens).cpu()
    return str(reply).strip(), new_tokens / (time.perf_counter() - start)

"""Tiny saved models with their tokenizers, and inputs for them."""

import math
import wave

import tokenizers
import torch
import transformers

TEXT = "a river runs to the sea\nand bread needs salt é\n" * 3
WORDS = ["<unk>", "<mask>", "\n", " ", *sorted(set(TEXT.split()))]
SIZES = {"vocab_size": len(WORDS), "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT_SIZES = SIZES | {"hidden_size": 32, "intermediate_size": 48, "initializer_range": 0.15}
CONTEXT = 40


def llama(**changes):
    sizes = TEXT_SIZES | {"max_position_embeddings": CONTEXT} | changes
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))


def mixtral():
    experts = {"num_key_value_heads": 2, "num_local_experts": 2, "num_experts_per_tok": 2}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**TEXT_SIZES, **experts))


def bert(model_class):
    return model_class(transformers.BertConfig(**TEXT_SIZES))


def whisper():
    sizes = {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
    }
    tokens = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos")}
    config = transformers.WhisperConfig(
        **sizes, **tokens, vocab_size=16, d_model=32, decoder_start_token_id=1,
        max_source_positions=50, max_target_positions=8, begin_suppress_tokens=None,
    )  # fmt: skip
    return transformers.WhisperForConditionalGeneration(config)


def save(model, folder):
    """Every word, space and line end is a token, so that a stray one shows."""
    model.save_pretrained(folder)
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"\s"), "isolated")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, mask_token="<mask>")
    tokenizer.save_pretrained(folder)
    return folder


def tone(rate, count):
    return 0.5 * torch.sin(2 * math.pi * 440 / rate * torch.arange(count, dtype=torch.float64))


def save_tone(path, rate=22050, width=2, channels=1):
    """Half a second."""
    levels = (tone(rate, rate // 2) * 2 ** (8 * width - 1)).round().long() + 128 * (width == 1)
    with wave.open(str(path), "wb") as file:
        file.setparams((channels, width, rate, 0, "NONE", ""))
        samples = [each.to_bytes(width, "little", signed=width > 1) for each in levels.tolist()]
        file.writeframes(b"".join(each * channels for each in samples))
    return path

"""A published sentence encoder, before and after `quantize_model`."""

import os
import re
from pydoc_data.topics import topics

import pytest
import torch
import transformers

import fp8kit
from fp8kit.verify.plan_log import count_plans

# A folder can stand in for the name on a machine without a network.
MODEL = os.environ.get("FP8KIT_TEST_ENCODER", "sentence-transformers/all-MiniLM-L6-v2")


def real_sentences(count):
    """From the Python language reference, which comes with every interpreter."""
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    found = list(dict.fromkeys(re.findall(r"(?<=\. )[A-Z][a-z ,]{40,200}\.", text)))
    return found[:: len(found) // count][:count]


@torch.no_grad()
def embed(model, tokenizer, sentences):
    inputs = tokenizer(sentences, padding=True, return_tensors="pt").to(model.device)
    states = model(**inputs).last_hidden_state.float()
    return (states * inputs.attention_mask[..., None]).sum(1)


@pytest.mark.download
@pytest.mark.parametrize(
    ("device", "dtype", "kernels"),
    [
        ("cpu", torch.float32, {("reference", "matmul")}),
        pytest.param(
            "cuda",
            torch.bfloat16,
            {("hopper", "skinny"), ("hopper", "persistent")},
            marks=pytest.mark.hopper,
        ),
    ],
    ids=["reference", "hopper"],
)
def test_embeddings_stay_close_to_the_originals(device, dtype, kernels):
    model = transformers.AutoModel.from_pretrained(MODEL, dtype=dtype).to(device)
    tokenizer, sentences = transformers.AutoTokenizer.from_pretrained(MODEL), real_sentences(100)
    original = embed(model, tokenizer, sentences)

    with count_plans(fp8kit.quantize_model(model)) as calls:
        together = embed(model, tokenizer, sentences)
        singly = torch.cat([embed(model, tokenizer, [sentence]) for sentence in sentences])

    assert len(sentences) == 100
    assert set(calls) == kernels
    for quantized in (together, singly):
        cosines = torch.cosine_similarity(quantized, original)
        print(f"{device}: mean cosine {cosines.mean():.4f}, lowest {cosines.min():.4f}")
        assert cosines.mean() >= 0.995
        assert cosines.min() >= 0.98

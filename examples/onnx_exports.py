"""Five published models as ONNX files with a dynamic batch, for onnx_accuracy.py."""

from pathlib import Path

import torch
import transformers
from huggingface_hub import hf_hub_download

from fp8kit.bench.suites.onnx_models import export

MODELS = {
    "resnet50": "microsoft/resnet-50",
    "bert": "google-bert/bert-base-cased",
    "distilgpt2": "distilbert/distilgpt2",
    "whisper": "openai/whisper-tiny",
    "minilm": "Xenova/all-MiniLM-L6-v2",  # published as ONNX, at opset 11
}


def onnx_file(name):
    """Its bytes."""

    def load(kind):
        return kind.from_pretrained(MODELS[name], attn_implementation="eager")

    def tokens(*names):
        return {each: torch.ones(2, 8, dtype=torch.int64) for each in names}

    text = tokens("input_ids", "attention_mask")
    if name == "resnet50":
        model = load(transformers.AutoModelForImageClassification)
        return export(model, {"pixel_values": torch.zeros(2, 3, 224, 224)}, "logits")
    if name == "bert":
        return export(load(transformers.AutoModel), text, "last_hidden_state")
    if name == "distilgpt2":
        return export(load(transformers.AutoModelForCausalLM), text, "logits", use_cache=False)
    if name == "whisper":
        model = load(transformers.AutoModelForSpeechSeq2Seq)
        transcript = tokens("decoder_input_ids", "decoder_attention_mask")
        inputs = {"input_features": torch.zeros(2, 80, 3000), **transcript}
        return export(model, inputs, "logits", use_cache=False)
    return Path(hf_hub_download(MODELS[name], "onnx/model.onnx")).read_bytes()

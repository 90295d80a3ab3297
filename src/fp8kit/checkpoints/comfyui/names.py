"""What ComfyUI calls the tensors of a single file."""

from __future__ import annotations

import re

import torch

CONVENTION = "comfyui"
SUFFIXES = (".safetensors", ".sft")
FORMATS = {"float8_e4m3fn": torch.float8_e4m3fn, "float8_e5m2": torch.float8_e5m2}
# A layer's settings are JSON: in the file's metadata, in a row of bytes beside its weight, or both.
METADATA, SETTINGS = "_quantization_metadata", "comfy_quant"
FLOAT_INPUTS = "full_precision_matrix_mult"
# The earlier form has no settings, only this tensor. With two elements it stands for FLOAT_INPUTS.
MARKER = "scaled_fp8"
WEIGHT_SCALES, INPUT_SCALES = ("weight_scale", "scale_weight"), ("input_scale", "scale_input")

DENOISER_PREFIX = "model.diffusion_model."
_PREFIX = re.compile(
    r"(model\.diffusion_model\.|model\.model\.|net\.|vae\.|first_stage_model\.|cond_stage_model\."
    r"|text_encoders\.\w+\.|conditioner\.embedders\.\d+\.)?"
)


def prefix_of(name: str) -> str:
    """That of the tensor's model, in a file that may also hold its text encoders and VAE."""
    found = _PREFIX.match(name)
    return found[0] if found else ""

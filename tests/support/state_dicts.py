"""Small frozen models, and forms of their state dicts."""

import huggingface_hub
import safetensors.torch
import torch
from torch import nn

from fp8kit import quantize_model
from tests.support.moe import build, tokens_for


class Small(nn.Module, huggingface_hub.PyTorchModelHubMixin):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 16, bias=False), nn.Linear(16, 8)

    def forward(self, x):
        return self.second(self.first(x))


def through_safetensors(state, folder):
    safetensors.torch.save_file(state, folder / "state.safetensors")
    return safetensors.torch.load_file(folder / "state.safetensors")


def without_recipes(state):
    """As fp8kit 0.1.0 wrote it."""
    return {key: each for key, each in state.items() if each.dtype != torch.uint8}


def calibrated(name):
    model = build(name)
    return quantize_model(model, calibration=[{"input_ids": tokens_for(model)}] * 3)

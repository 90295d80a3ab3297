"""A tiny diffusion transformer."""

import diffusers
import torch


def denoiser():
    return diffusers.SD3Transformer2DModel(
        sample_size=4,
        in_channels=4,
        out_channels=4,
        num_layers=1,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=16,
        caption_projection_dim=16,
        pooled_projection_dim=16,
    ).eval()


@torch.no_grad()
def denoise(model):
    x = torch.linspace(-1, 1, 64)
    return model(x.view(1, 4, 4, 4), x.view(1, 4, 16), x[None, :16], torch.tensor([3])).sample

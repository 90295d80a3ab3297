"""Random MX weights as they are stored, with values that owe fp8kit nothing."""

import torch

FP4_VALUES = (0.0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)
GROUPS = {
    "type": "float",
    "num_bits": 8,
    "strategy": "group",
    "group_size": 32,
    "scale_dtype": "torch.uint8",
}
MINIMAX = {"quant_method": "mxfp8", "activation_scheme": "dynamic", "weight_block_size": [1, 32]}
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}


def random_mx(shape, bits):
    """Codes, scale bytes and values, of a weight's usual size. Scales differ by up to 2^3."""
    if bits == 4:
        halves = torch.randint(16, shape)
        codes = (halves[..., ::2] + 16 * halves[..., 1::2]).to(torch.uint8)
        values, least = torch.tensor(FP4_VALUES)[halves], 118
    else:
        codes = (torch.randn(shape) * 64).to(torch.float8_e4m3fn)
        values, least = codes.float(), 113
    scale = torch.randint(least, least + 4, (*shape[:-1], shape[-1] // 32), dtype=torch.uint8)
    return codes, scale, values * 2.0 ** (scale.repeat_interleave(32, -1) - 127.0)

"""Random layers as each convention stores them, with float64 answers that owe fp8kit nothing."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

import torch

from fp8kit.check.oracles import oracle

E4M3 = torch.float8_e4m3fn
WHOLE = 10**6  # a block's extent along an axis that it spans
TENSOR, ROW, BLOCK, MX = (WHOLE, WHOLE), (1, WHOLE), (128, 128), (1, 32)
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@dataclass
class Convention:
    """`inputs` is "static", None, or how many elements of a token share a scale."""

    config: dict | None
    block: tuple[int, int]
    inputs: int | str | None
    on_disk: Callable | None  # from a grid of scales; None for a 16-bit model
    names: tuple[str, str] = ("weight_scale", "input_scale")
    pow2: bool = False
    amax_limit: float = math.inf
    packed_name: str | None = None  # of a weight in FP4
    dtype: torch.dtype = E4M3


def compressed(weights, inputs=None, **more):
    fp8 = {"type": "float", "num_bits": 8}
    group = {"targets": ["Linear"], "weights": fp8 | weights}
    group["input_activations"] = inputs and fp8 | inputs
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, **more}


def quark(weight, inputs, dynamic, dtype="fp8_e4m3", **more):
    layer = {
        "weight": {"dtype": dtype, "qscheme": weight, "is_dynamic": False, **more},
        "input_tensors": {"dtype": dtype, "qscheme": inputs, "is_dynamic": dynamic, **more},
    }
    return {"quant_method": "quark", "global_quant_config": layer}


def as_byte(grid):
    return (grid.log2() + 127).to(torch.uint8)


def random_fp4(*shape):
    """Its bytes, and their values."""
    codes = torch.randint(16, shape)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8), FP4_VALUES[codes]


FP8 = {"quant_method": "fp8"}
FP8_STATIC = FP8 | {"activation_scheme": "static"}
FP8_BLOCK = FP8 | {"weight_block_size": [128, 128]}
INVERSE_NAMES = ("weight_scale_inv", "activation_scale")
PER_TOKEN = {"strategy": "token", "dynamic": True}
MX_GROUPS = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
CONVENTIONS = {
    "fp8 static": Convention(FP8_STATIC, TENSOR, "static", torch.squeeze),
    "fp8 static, transformers' names": Convention(
        FP8_STATIC, TENSOR, "static", torch.squeeze, INVERSE_NAMES
    ),
    "fp8 dynamic": Convention(FP8, TENSOR, WHOLE, torch.flatten),
    "fp8 block": Convention(FP8_BLOCK, BLOCK, 128, torch.clone, INVERSE_NAMES),
    "fp8 ue8m0": Convention(
        FP8_BLOCK | {"scale_fmt": "ue8m0"}, BLOCK, 128, as_byte, INVERSE_NAMES, pow2=True
    ),
    "compressed-tensors": Convention(
        compressed({"strategy": "channel"}, PER_TOKEN), ROW, WHOLE, torch.Tensor.bfloat16
    ),
    "compressed-tensors, weights only": Convention(
        compressed({"strategy": "channel"}), ROW, None, torch.clone
    ),
    "fbgemm": Convention(
        {"quant_method": "fbgemm_fp8", "activation_scale_ub": 2.0},
        ROW, WHOLE, torch.clone, amax_limit=2.0,
    ),
    "quark": Convention(quark("per_channel", "per_tensor", False), ROW, "static", torch.flatten),
    "quark, dynamic": Convention(
        quark("per_channel", "per_channel", True), ROW, WHOLE, torch.flatten
    ),
    "modelopt": Convention(
        {"quant_method": "modelopt", "quant_algo": "FP8"}, TENSOR, "static", torch.squeeze
    ),
    "modelopt block": Convention(
        {"quant_method": "modelopt", "quantization": {"quant_algo": "FP8_PB_WO"}},
        BLOCK, None, lambda grid: grid[:, None, :, None],
    ),
    "quark e5m2": Convention(
        quark("per_tensor", "per_tensor", False, "fp8_e5m2"),
        TENSOR, "static", torch.squeeze, dtype=torch.float8_e5m2,
    ),
    "mxfp8": Convention(
        compressed(MX_GROUPS, MX_GROUPS | {"dynamic": True}), MX, 32, as_byte, pow2=True
    ),
    "mxfp8, MiniMax's": Convention(
        {"quant_method": "mxfp8"}, MX, 32, as_byte, INVERSE_NAMES, pow2=True
    ),
    "mxfp8, ModelOpt's": Convention(
        {"quant_method": "modelopt", "quant_algo": "MXFP8"}, MX, 32, as_byte, pow2=True
    ),
    "mxfp4": Convention(
        compressed(MX_GROUPS | {"num_bits": 4}),
        MX, None, as_byte, pow2=True, packed_name="weight_packed",
    ),
    "mxfp4, Quark's": Convention(
        quark("per_group", "per_group", True, "fp4", group_size=32, scale_format="e8m0"),
        MX, 32, as_byte, pow2=True, packed_name="weight",
    ),
    "16 bits to mxfp8": Convention(
        {"quant_method": "fp8kit", "recipe": "mxfp8"}, MX, 32, None, pow2=True
    ),
    "16 bits": Convention(None, ROW, WHOLE, None),
    "16 bits to blocks": Convention(
        {"quant_method": "fp8kit", "recipe": "blockwise"}, BLOCK, 128, None
    ),
}  # fmt: skip


@dataclass
class Checkpoint:
    convention: Convention
    tensors: dict = field(default_factory=dict)
    values: dict = field(default_factory=dict)
    input_format: ClassVar = E4M3

    def add(self, name, rows, columns, bias=False, magnitude=1.0):
        kind, weight = self.convention, torch.randn(rows, columns)
        if bias:
            self.tensors[f"{name}.bias"] = torch.randn(rows) * magnitude
        if kind.on_disk is None:
            self.tensors[f"{name}.weight"] = weight = (weight * magnitude / 16).bfloat16()
            self.values[name] = (
                self.rounded(weight.float(), [name])
                if kind.pow2
                else oracle.quantized_values(weight, E4M3, *kind.block)
            )
            return
        owners = torch.arange(rows) // kind.block[0], torch.arange(columns) // kind.block[1]
        grid = 2 ** torch.empty(owners[0][-1] + 1, owners[1][-1] + 1).uniform_(-12, -9) * magnitude
        grid = 2 ** grid.log2().round() if kind.pow2 else grid.bfloat16().float()
        if kind.packed_name:
            self.tensors[f"{name}.{kind.packed_name}"], codes = random_fp4(rows, columns)
            grid = grid * 16
        else:
            self.tensors[f"{name}.weight"] = codes = (weight * 64).to(kind.dtype)
        self.tensors[f"{name}.{kind.names[0]}"] = kind.on_disk(grid)
        self.values[name] = codes.double() * grid[owners[0]][:, owners[1]]
        if kind.inputs == "static":
            self.tensors[f"{name}.{kind.names[1]}"] = torch.empty(()).uniform_(0.004, 0.02)

    def product(self, x, names, cuts=1):
        """Of fused layers. Each of `cuts` ranks quantises its own share of K."""
        pieces = [self.rounded(each, names, cuts) for each in x.float().chunk(cuts, dim=1)]
        x = torch.cat(pieces, dim=1).double()
        results = [x @ self.values[n].T + self.tensors.get(f"{n}.bias", 0) for n in names]
        return torch.cat(results, dim=1)

    def rounded(self, x, names, cuts=1):
        kind = self.convention
        if kind.inputs is None:
            return x
        if kind.inputs == "static":
            scale = max(self.tensors[f"{name}.{kind.names[1]}"] for name in names)
        else:
            is_cut = cuts > 1 and kind.inputs != WHOLE
            width = math.gcd(kind.inputs, x.shape[1]) if is_cut else kind.inputs
            scale = (oracle.block_amax(x, 1, width).clamp(max=kind.amax_limit) / 448).float()
            scale = 2 ** scale.log2().ceil() if kind.pow2 else scale
        dtype = self.input_format if kind.dtype == E4M3 else kind.dtype
        scale = scale * (oracle.top_of(kind.dtype) / oracle.top_of(dtype))
        return oracle.nearest_values(x / scale, dtype) * scale.double()


def assert_matches(actual, expected):
    """Each output against its own size, so that a small shard cannot hide behind a large one."""
    error = (actual.double() - expected).abs() / expected.abs().amax(0)
    assert error.max() < 2e-5

"""Whose FP8 conversions a device's kernels use. AMD's are first tried on the card itself."""

import math
from contextvars import Context

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from fp8kit import encoding
from fp8kit.backends.portable.parts import codec
from fp8kit.backends.portable.parts.floats import INTERPRETED
from fp8kit.devices import architecture_of
from fp8kit.formats import FORMATS, Format, dtype_name
from fp8kit.runtime import launcher

_SAMPLES = tl.constexpr(2048)


def can_try(device: torch.device) -> bool:
    """Whether it has AMD's conversions. Triton's interpreter has none."""
    card = architecture_of(device)
    return card.is_amd and card.fp8_units and not INTERPRETED


def converter_of(device: torch.device) -> int:
    """All give the same bytes. The trial waits for the device, so a capture may come too early."""
    card = architecture_of(device)
    if not can_try(device):
        return int(codec.NVIDIA.value if card.exact_convert else codec.INTEGERS.value)
    if device.type == "cuda":  # or else kernels are only being compiled for the card
        is_early = device not in _faults and torch.cuda.is_current_stream_capturing()
        if is_early or conversion_fault(device):
            return int(codec.INTEGERS.value)
    return int(codec.AMD_OCP.value + card.fnuz)


_faults: dict[torch.device, str] = {}


def conversion_fault(device: torch.device) -> str:
    """What an AMD card's conversions got wrong, or nothing."""
    if device not in _faults:
        own = [each for each in FORMATS.values() if each.fnuz == architecture_of(device).fnuz]
        with _disable_current_modes():  # such as fake tensors, under which nothing would run
            found = [Context().run(_fault_in, each, device) for each in own]  # unrecorded
        _faults[device] = "; ".join(filter(None, found))
    return _faults[device]


@triton.jit
def _convert(floats, codes, encoded, decoded, FORMAT: tl.constexpr, CONVERTER: tl.constexpr):
    places = tl.arange(0, _SAMPLES)
    tl.store(encoded + places, codec.encode(tl.load(floats + places), FORMAT, True, CONVERTER))
    tl.store(decoded + places, codec.decode_natively(tl.load(codes + places), FORMAT, CONVERTER))
    words = tl.load(codes.to(tl.pointer_type(tl.int32)) + tl.arange(0, _SAMPLES // 4)[None, :])
    values = codec.decode_words_natively(words, FORMAT, CONVERTER)
    tl.store(decoded + _SAMPLES + places[None, :], values)


def _fault_in(fmt: Format, device: torch.device) -> str:
    places = torch.arange(_SAMPLES.value, device="cpu")
    codes = (places // 4 + places % 4).to(torch.uint8)  # each in every byte of a word
    values = encoding.decode(codes.view(fmt.dtype))
    floats = _codes_and_ties(values)
    encoded, decoded = codes.to(device, copy=True), values.repeat(2).neg().to(device)
    converter = codec.AMD_OCP.value + fmt.fnuz
    launcher(_convert, 1)(floats.to(device), codes.to(device), encoded, decoded, fmt, converter)
    if not encoded.cpu().equal(encoding.encode(floats, fmt).view(torch.uint8)):
        return f"they round otherwise to {dtype_name(fmt.dtype)}"
    if not torch.allclose(decoded.cpu(), values.repeat(2), 0, 0, equal_nan=True):
        return f"they misread {dtype_name(fmt.dtype)}"
    return ""


def _codes_and_ties(values: Tensor) -> Tensor:
    """With the float32 on each side of them, and what lies beyond the format."""
    grid = values[values.isfinite()].unique()
    beyond = grid.new_tensor([math.inf, math.nan, 0.0, 1e-40, 1e-30, 1e30])
    exact = torch.cat([grid, (grid[1:] + grid[:-1]) / 2, beyond, -beyond])
    near = torch.cat([exact, *(exact.nextafter(side * beyond[0]) for side in (1, -1))])
    return torch.nn.functional.pad(near, (0, _SAMPLES.value - len(near)))

"""Resize, one axis at a time, or in one kernel where PyTorch's interpolation is the same."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8kit.onnx.operators.arguments import along, axes_in, ints
from fp8kit.onnx.operators.dtypes import at_least_float32, bits, saturated
from fp8kit.onnx.operators.registry import operator

Mapping = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
Policy = Literal["stretch", "not_larger", "not_smaller"]

_CENTRED = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
_LINEAR_MODES = {3: "linear", 4: "bilinear", 5: "trilinear"}


@dataclass(frozen=True)
class _Stretch:
    """What happens to one axis. `start` and `end` are the fractions of it that are cropped out."""

    axis: int
    old: int
    new: int
    scale: float
    start: float
    end: float

    @property
    def changes(self) -> bool:
        return (self.new, self.scale, self.start, self.end) != (self.old, 1, 0, 1)

    def sources(self, mapping: Mapping, device: torch.device) -> Tensor:
        """Where each new element lies on the old axis.

        Rounding to float32 restores the ties and whole numbers that a scale such as 0.6 stands for.
        """
        places = torch.arange(self.new, dtype=torch.float64, device=device)
        if mapping in ("align_corners", "tf_crop_and_resize"):
            if self.new > 1:
                places = places / (self.new - 1)
            elif mapping == "tf_crop_and_resize":
                places = places + 0.5
            return ((self.start + places * (self.end - self.start)) * (self.old - 1)).float()
        if mapping == "asymmetric":
            return (places / self.scale).float()
        if mapping == "pytorch_half_pixel" and self.new == 1:
            return places.float()
        centres = (places + 0.5) / self.scale
        if mapping == "half_pixel_symmetric":
            centres = centres + (self.old - self.new / self.scale) / 2
        return centres.float() if mapping == "tf_half_pixel_for_nn" else centres.float() - 0.5


@operator("Resize", host_inputs=(1, 2, 3))
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: Mapping = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Policy = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Tensor:
    """Interpolated integers are rounded to nearest, where onnxruntime drops the fraction."""
    mapping = coordinate_transformation_mode
    crops = mapping == "tf_crop_and_resize"
    stretches = _stretches(x, axes, roi if crops else None, scales, sizes, keep_aspect_ratio_policy)
    shape = list(x.shape)
    for each in stretches:
        shape[each.axis] = each.new
    if not math.prod(shape):
        return x.new_empty(shape)
    if not antialias and (same := _in_pytorch(x, stretches, mapping, mode, nearest_mode)):
        corners = None if mode == "nearest" else mapping == "align_corners"
        return F.interpolate(x, shape[2:], mode=same, align_corners=corners)

    y = x if mode == "nearest" else at_least_float32(x)
    sources = {each: each.sources(mapping, x.device) for each in stretches}
    for each, places in sources.items():
        if mode == "nearest":
            taken = _rounded(places, nearest_mode).long().clamp(0, each.old - 1)
            y = bits(y).index_select(each.axis, taken).view(x.dtype)
        else:
            narrowing = min(each.scale, 1) if antialias else 1
            cubic = cubic_coeff_a if mode == "cubic" else None
            y = _filtered(y, each.axis, places, narrowing, cubic, exclude_outside)
    for each, places in sources.items() if crops else ():
        outside = along((places < 0) | (places > each.old - 1), each.axis, x.ndim)
        y = torch.where(outside, extrapolation_value, at_least_float32(y))
    return saturated(y, x.dtype)


def _stretches(
    x: Tensor,
    axes: Sequence[int],
    roi: Tensor | None,
    scales: Tensor | None,
    sizes: Tensor | None,
    policy: Policy,
) -> list[_Stretch]:
    """For each axis that changes."""
    chosen = axes_in(axes, x.ndim)
    old, new, count = [x.shape[axis] for axis in chosen], ints(sizes), len(chosen)
    factors = [] if scales is None else scales.tolist()
    if sorted([len(new), len(factors)]) != [0, count] or not all(0 < f < math.inf for f in factors):
        raise ValueError(
            f"Resize needs {count} positive scales or {count} sizes; got {factors} and {new}."
        )
    bounds = [0.0] * count + [1.0] * count if roi is None or not roi.numel() else roi.tolist()
    if len(bounds) != 2 * count:
        raise ValueError(f"Resize needs a roi of {2 * count} numbers; got {bounds}.")
    if scales is not None and factors:
        new = ints(torch.tensor(old, device="cpu") * scales.float())  # in float32, 10 * 0.7 is 7
    else:
        factors = [after / before if before else 1 for before, after in zip(old, new, strict=True)]
        if policy != "stretch":
            factors = [min(factors) if policy == "not_larger" else max(factors)] * count
            new = [math.floor(size * factors[0] + 0.5) for size in old]
    rows = zip(chosen, old, new, factors, bounds[:count], bounds[count:], strict=True)
    return [each for row in rows if (each := _Stretch(*row)).changes]


def _in_pytorch(
    x: Tensor, stretches: list[_Stretch], mapping: Mapping, mode: str, rounding: Rounding
) -> str | None:
    """The mode of `F.interpolate` that gives the same result, if there is one."""
    if not (x.is_floating_point() and x.ndim in _LINEAR_MODES and stretches):
        return None
    if any(each.axis < 2 or each.new == 1 for each in stretches):
        return None
    if not all(math.isclose(each.new, each.old * each.scale, rel_tol=1e-12) for each in stretches):
        return None
    if mode == "linear" and mapping in (*_CENTRED, "align_corners"):
        return _LINEAR_MODES[x.ndim]
    centred = mapping in _CENTRED and rounding.startswith("round")
    repeats = centred or (mapping, rounding) == ("asymmetric", "floor")
    if mode == "nearest" and repeats and all(each.new % each.old == 0 for each in stretches):
        return "nearest-exact"
    return None


def _rounded(places: Tensor, rounding: Rounding) -> Tensor:
    if rounding == "round_prefer_floor":
        return (places - 0.5).ceil()
    if rounding == "round_prefer_ceil":
        return (places + 0.5).floor()
    return places.floor() if rounding == "floor" else places.ceil()


def _filtered(
    x: Tensor, axis: int, places: Tensor, narrowing: float, cubic: float | None, inside_only: int
) -> Tensor:
    """Weighted sums of the neighbours of `places`. The filter is 1 / `narrowing` times as wide."""
    size, radius = x.shape[axis], math.ceil((1 if cubic is None else 2) / narrowing)
    taps = places.floor() + torch.arange(1 - radius, radius + 1, device=x.device)[:, None]
    far = (taps - places).abs().to(x.dtype) * narrowing
    if cubic is None:
        weights = (1 - far).clamp(min=0)
    else:
        inner = ((cubic + 2) * far - (cubic + 3)) * far * far + 1
        outer = (((far - 5) * far + 8) * far - 4) * cubic
        weights = torch.where(far <= 1, inner, outer).masked_fill(far >= 2, 0)
    if inside_only:
        weights = weights.masked_fill((taps < 0) | (taps >= size), 0)
    weights = weights / weights.sum(0)
    terms = (
        x.index_select(axis, tap) * along(weight, axis, x.ndim)
        for tap, weight in zip(taps.long().clamp(0, size - 1), weights, strict=True)
    )
    return sum(terms, start=next(terms))

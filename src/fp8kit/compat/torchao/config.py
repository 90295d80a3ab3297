"""torchao's configuration classes, and the recipe and rules that each configuration means."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple

import torch

from fp8kit.blocks import Block
from fp8kit.checks import check_dtype
from fp8kit.devices import fp8_dtype
from fp8kit.formats import FORMATS, FP8_DTYPES, find_format
from fp8kit.recipes import Recipe, TrainingRules

AMAX_FLOOR = 1e-12
TORCHAO_RULES = TrainingRules(full_range=True, amax_floor=AMAX_FLOOR)


def check_type(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__} from {__package__}; got {value!r:.80}.")


class ScalingType(Enum):
    DYNAMIC = "dynamic"
    DISABLED = "disabled"


class ScalingGranularity(Enum):
    TENSORWISE = "tensorwise"
    AXISWISE = "axiswise"


class Float8LinearRecipeName(Enum):
    TENSORWISE = "tensorwise"
    ROWWISE = "rowwise"
    ROWWISE_WITH_GW_HP = "rowwise_with_gw_hp"


@dataclass(frozen=True)
class CastConfig:
    """How one operand is quantised. `target_dtype=None` is the device's usual format for it.

    All operands are tensorwise or all axiswise, but for the two exceptions of `rowwise_with_gw_hp`,
    and inputs and weights share a format. Anything else raises.
    """

    scaling_type: ScalingType = ScalingType.DYNAMIC
    scaling_granularity: ScalingGranularity = ScalingGranularity.TENSORWISE
    target_dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        check_type("scaling_type", self.scaling_type, ScalingType)
        check_type("scaling_granularity", self.scaling_granularity, ScalingGranularity)
        if self.target_dtype is not None:
            check_dtype("target_dtype", self.target_dtype, FP8_DTYPES)


@dataclass(frozen=True)
class Float8GemmConfig:
    """It changes nothing: sums are always float32."""

    use_fast_accum: bool = False  # it permits a short accumulator, which is never used here


class ScaledMMConfig(NamedTuple):
    """A record of one product's settings, none of which changes its result here."""

    emulate: bool = False
    use_fast_accum: bool = False
    fp8_output: bool = False  # torchao does not read it either
    pad_inner_dim: bool = False


class LinearMMConfig(NamedTuple):
    output: ScaledMMConfig = ScaledMMConfig(use_fast_accum=True)
    grad_input: ScaledMMConfig = ScaledMMConfig()
    grad_weight: ScaledMMConfig = ScaledMMConfig()


@dataclass(frozen=True)
class Float8LinearConfig:
    """Its default is the tensorwise recipe. One that cannot be honoured raises when it is made.

    Any shape and device is served, so `pad_inner_dim` and `emulate` have nothing to change.
    `force_recompute_fp8_weight_in_bwd` changes nothing either.
    """

    cast_config_input: CastConfig = CastConfig()
    cast_config_input_for_grad_weight: CastConfig | None = None
    cast_config_weight: CastConfig = CastConfig()
    cast_config_weight_for_grad_input: CastConfig | None = None
    cast_config_grad_output: CastConfig = CastConfig()
    cast_config_grad_output_for_grad_weight: CastConfig | None = None
    gemm_config_output: Float8GemmConfig = Float8GemmConfig(use_fast_accum=True)
    gemm_config_grad_input: Float8GemmConfig = Float8GemmConfig()
    gemm_config_grad_weight: Float8GemmConfig = Float8GemmConfig()
    enable_fsdp_float8_all_gather: bool = False
    pad_inner_dim: bool = False
    emulate: bool = False
    force_recompute_fp8_weight_in_bwd: bool = False
    round_scales_to_power_of_2: bool = False

    def __post_init__(self) -> None:
        for first, second in _CAST_FIELDS:
            if getattr(self, second) is None:
                object.__setattr__(self, second, getattr(self, first))
            for name in (first, second):
                check_type(name, getattr(self, name), CastConfig)
        translate(self)

    @staticmethod
    def from_recipe_name(recipe_name: Float8LinearRecipeName | str) -> Float8LinearConfig:
        names = [each.value for each in Float8LinearRecipeName]
        if not isinstance(recipe_name, Float8LinearRecipeName) and recipe_name not in names:
            raise ValueError(f"recipe_name must be one of {', '.join(names)}; got {recipe_name!r}.")
        name = Float8LinearRecipeName(recipe_name)
        if name is Float8LinearRecipeName.TENSORWISE:
            return Float8LinearConfig()

        by_row = CastConfig(
            scaling_granularity=ScalingGranularity.AXISWISE, target_dtype=fp8_dtype()
        )
        rowwise = Float8LinearConfig(
            cast_config_input=by_row,
            cast_config_weight=by_row,
            cast_config_grad_output=by_row,
            round_scales_to_power_of_2=True,
        )
        if name is Float8LinearRecipeName.ROWWISE:
            return rowwise
        wide = CastConfig(ScalingType.DISABLED)
        return replace(
            rowwise,
            cast_config_input_for_grad_weight=wide,
            cast_config_weight_for_grad_input=CastConfig(),
            cast_config_grad_output_for_grad_weight=replace(wide, target_dtype=fp8_dtype()),
        )


_CAST_FIELDS = (
    ("cast_config_input", "cast_config_input_for_grad_weight"),
    ("cast_config_weight", "cast_config_weight_for_grad_input"),
    ("cast_config_grad_output", "cast_config_grad_output_for_grad_weight"),
)


def translate(config: Float8LinearConfig) -> tuple[Recipe, torch.dtype | None, TrainingRules]:
    """The recipe, format and rules that quantise as `config` says."""
    casts = {name: getattr(config, name) for pair in _CAST_FIELDS for name in pair}
    scalings = {name: _granularity(cast) for name, cast in casts.items()}
    is_rowwise = config.cast_config_input.scaling_granularity is ScalingGranularity.AXISWISE
    is_wide = scalings["cast_config_input_for_grad_weight"] == "disabled"
    usual = "axiswise" if is_rowwise else "tensorwise"
    for name, scaling in scalings.items():
        allowed = {usual}
        if name.endswith("for_grad_input"):
            allowed = {usual, "tensorwise"}
        elif name.endswith("for_grad_weight") and is_wide:
            allowed = {"disabled"}
        if scaling not in allowed:
            raise ValueError(
                f"{name} must be {' or '.join(sorted(allowed))}, to go with the other operands; "
                f"got {scaling}."
            )
    if config.enable_fsdp_float8_all_gather and is_rowwise:
        raise ValueError("enable_fsdp_float8_all_gather needs tensorwise weights; got axiswise.")

    dtype, gradient_kind = _formats(casts)
    by_column = scalings["cast_config_weight_for_grad_input"] == "axiswise"
    rules = replace(
        TORCHAO_RULES,
        gradient_kind=gradient_kind,
        backward_weight_block="column" if by_column else "tensor" if is_rowwise else None,
        wide_weight_gradient=is_wide,
    )
    block: Block = "row" if is_rowwise else "tensor"
    return Recipe(block, block, config.round_scales_to_power_of_2), dtype, rules


def summary(config: Float8LinearConfig) -> str:
    """How the input, the weight and the output's gradient are cast, in torchao's shorthand."""
    parts = []
    for second, labels in enumerate((("i", "w", "go"), ("i_gw", "w_gi", "go_gw"))):
        for label, names in zip(labels, _CAST_FIELDS, strict=True):
            cast = getattr(config, names[second])
            if not second or cast != getattr(config, names[0]):
                usual = "e5m2" if label.startswith("go") else "e4m3"
                kind = usual if cast.target_dtype is None else FORMATS[cast.target_dtype].kind
                axis = "axs" if cast.scaling_granularity is ScalingGranularity.AXISWISE else "ten"
                parts.append(f"{label}:{cast.scaling_type.value[:3]}_{axis}_{kind}")
    return ",".join(parts)


def _granularity(cast: CastConfig) -> str:
    is_disabled = cast.scaling_type is ScalingType.DISABLED
    return "disabled" if is_disabled else cast.scaling_granularity.value


def _formats(casts: dict[str, CastConfig]) -> tuple[torch.dtype | None, str]:
    """The format of inputs and weights, if the encoding is given, and the gradients' kind."""
    used = {
        name: cast.target_dtype for name, cast in casts.items() if _granularity(cast) != "disabled"
    }
    encodings = {FORMATS[dtype].fnuz for dtype in used.values() if dtype is not None}
    forward_kinds, gradient_kinds = set(), set()
    for name, dtype in used.items():
        if name.startswith("cast_config_grad_output"):
            gradient_kinds.add("e5m2" if dtype is None else FORMATS[dtype].kind)
        else:
            forward_kinds.add("e4m3" if dtype is None else FORMATS[dtype].kind)
    if max(len(encodings), len(forward_kinds), len(gradient_kinds)) > 1:
        raise ValueError(
            "target_dtype must be one format for inputs and weights and one for gradients, both "
            f"OCP or both FNUZ; got {used}."
        )
    dtype = find_format(forward_kinds.pop(), encodings.pop()).dtype if encodings else None
    return dtype, gradient_kinds.pop()

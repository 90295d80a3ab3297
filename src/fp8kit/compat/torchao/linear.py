"""convert_to_float8_training and its layer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from fp8kit.checks import OUTPUT_DTYPES, check_tensor
from fp8kit.compat.torchao.config import (
    Float8LinearConfig,
    LinearMMConfig,
    ScaledMMConfig,
    check_type,
    summary,
    translate,
)
from fp8kit.models.layer_selection import Model, select_modules
from fp8kit.models.training import convert_chosen
from fp8kit.nn import Linear, TrainingLinear
from fp8kit.nn.all_gather import gather_in_fp8, keep_state_plain
from fp8kit.tensor import QTensor


class Float8Linear(TrainingLinear):
    """A layer under torchao's rules, which round the input to autocast's type first.

    `config` is optional. torchao's own `quantize_` cannot convert the layer, and
    `fp8kit.quantize_model` can.
    """

    float_class = torch.nn.Linear
    config = Float8LinearConfig()

    def __init__(self, *args: Any, config: Float8LinearConfig | None = None, **kwargs: Any) -> None:
        """The other arguments are those of `torch.nn.Linear`."""
        super().__init__(*args, **kwargs)
        self._follow(_checked_config(config))

    @classmethod
    def from_float(
        cls, mod: torch.nn.Linear, config: Float8LinearConfig | None = None
    ) -> Float8Linear:
        """A new layer on the parameters of `mod`, which stays as it is."""
        if not isinstance(mod, torch.nn.Linear) or isinstance(mod, Linear):
            raise TypeError(f"mod must be a torch.nn.Linear; got {type(mod).__name__}.")
        check_tensor("mod.weight", mod.weight, OUTPUT_DTYPES)
        config = _checked_config(config)
        layer = cls(mod.in_features, mod.out_features, bias=False, device="meta")
        layer.weight, layer.bias = mod.weight, mod.bias
        if config.enable_fsdp_float8_all_gather:  # marking would change the parameter of `mod`
            layer.weight = Parameter(mod.weight.detach(), mod.weight.requires_grad)
        layer._follow(config)
        return layer

    @property
    def linear_mm_config(self) -> LinearMMConfig:
        config = self.config
        gemms = (
            config.gemm_config_output,
            config.gemm_config_grad_input,
            config.gemm_config_grad_weight,
        )
        return LinearMMConfig(*[
            ScaledMMConfig(config.emulate, each.use_fast_accum, False, config.pad_inner_dim)
            for each in gemms
        ])  # fmt: skip

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, cast_configs={summary(self.config)}"

    def _follow(self, config: Float8LinearConfig) -> None:
        self.config = config
        self.recipe, self.fp8_dtype, self.rules = translate(config)
        if config.enable_fsdp_float8_all_gather:
            gather_in_fp8(self.weight, self.recipe, self.fp8_dtype, self.rules, False)
            keep_state_plain(self)

    def forward(self, input: Tensor | QTensor) -> Tensor:
        device_type = input.device.type
        if (
            isinstance(input, Tensor)
            and not input.is_meta
            and torch.is_autocast_enabled(device_type)
        ):
            input = input.to(torch.get_autocast_dtype(device_type))
        return super().forward(input)


def convert_to_float8_training(
    module: Model,
    *,
    module_filter_fn: Callable[[Module, str], bool] | None = None,
    config: Float8LinearConfig | None = None,
) -> Model:
    """Convert, in place, each `torch.nn.Linear` for which `module_filter_fn(layer, name)` holds.

    Heads and routers are converted too, as in torchao. A layer with its own `forward` or state, or
    that its parent never calls, is left with a warning.
    """
    if not isinstance(module, Module):
        raise TypeError(f"module must be a torch.nn.Module; got {type(module).__name__}.")
    if module_filter_fn is not None and not callable(module_filter_fn):
        raise TypeError(
            f"module_filter_fn must be a function of (module, name); got {module_filter_fn!r:.80}."
        )
    config = _checked_config(config)
    chosen = select_modules(
        module,
        lambda each: isinstance(each, torch.nn.Linear) and not isinstance(each, Linear),
        lambda name, each: module_filter_fn is not None and not module_filter_fn(each, name),
    )
    recipe, dtype, rules = translate(config)
    gathers = config.enable_fsdp_float8_all_gather
    convert_chosen(module, chosen, recipe, dtype, rules, gathers, Float8Linear)
    for layer in chosen:
        if isinstance(layer, Float8Linear):
            layer.config = config
    return module


def precompute_float8_dynamic_scale_for_fsdp(module: Module) -> None:
    """There is nothing to prepare: each weight's scale is found when it is gathered."""


def _checked_config(config: Float8LinearConfig | None) -> Float8LinearConfig:
    if config is None:
        return Float8LinearConfig()
    check_type("config", config, Float8LinearConfig)
    return config

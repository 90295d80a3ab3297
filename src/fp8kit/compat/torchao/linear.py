"""convert_to_float8_training and its layer."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import Module

from fp8kit.compat.torchao.config import Float8LinearConfig, translate
from fp8kit.models.layer_selection import Model, select_modules
from fp8kit.models.training import convert_chosen
from fp8kit.nn import Linear, TrainingLinear
from fp8kit.tensor import QTensor


class Float8Linear(TrainingLinear):
    """A layer under torchao's rules, which round the input to autocast's type first."""

    float_class = torch.nn.Linear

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
    """Convert, in place, each `torch.nn.Linear` for which `module_filter_fn(layer, name)` holds."""
    if not isinstance(module, Module):
        raise TypeError(f"module must be a torch.nn.Module; got {type(module).__name__}.")
    if module_filter_fn is not None and not callable(module_filter_fn):
        raise TypeError(
            f"module_filter_fn must be a function of (module, name); got {module_filter_fn!r:.80}."
        )
    if config is None:
        config = Float8LinearConfig()
    if not isinstance(config, Float8LinearConfig):
        raise TypeError(
            f"config must be a Float8LinearConfig from {__package__}; got {config!r:.80}."
        )
    chosen = select_modules(
        module,
        lambda each: isinstance(each, torch.nn.Linear) and not isinstance(each, Linear),
        lambda name, each: module_filter_fn is not None and not module_filter_fn(each, name),
    )
    recipe, dtype, rules = translate(config)
    gathers = config.enable_fsdp_float8_all_gather
    convert_chosen(module, chosen, recipe, dtype, rules, gathers, Float8Linear)
    return module


def precompute_float8_dynamic_scale_for_fsdp(module: Module) -> None:
    """There is nothing to prepare: each weight's scale is found when it is gathered."""

"""A Linear whose weight is frozen in FP8."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from fp8kit.checks import OUTPUT_DTYPES, check_dtype, check_tensor
from fp8kit.devices import format_on
from fp8kit.formats import dtype_name
from fp8kit.nn.forward_pass import Forward
from fp8kit.nn.frozen.module import FrozenModule
from fp8kit.nn.frozen.state import Record, stored_weight
from fp8kit.nn.functional import checked_forward, recipe_or_default, with_gradients
from fp8kit.ops.gemm.checks import check_bias_and_out_dtype, check_quantized
from fp8kit.ops.quantize.plain import given_scale, quantize_as
from fp8kit.recipes import OWN_RULES, Recipe, checked_recipe
from fp8kit.runtime import replayed
from fp8kit.tensor import QTensor


class Linear(FrozenModule, torch.nn.Linear):
    """A drop-in `torch.nn.Linear` that stores FP8 codes and multiplies in FP8.

    Its state is `weight_data`, `weight_scale`, its recipe, and any `input_scale` and `bias`.
    `qweight` is the weight as a QTensor, and `weight` a read-only view in `compute_dtype`.
    """

    weight_names = ("weight",)
    weight_data: Parameter
    weight_scale: Tensor
    input_scale: Tensor | None

    def __init__(
        self,
        qweight: QTensor,
        bias: Tensor | None = None,
        *,
        recipe: Recipe | str | None = None,
        input_scale: Tensor | float | None = None,
        compute_dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        torch.nn.Module.__init__(self)  # not Linear's, which would allocate a float weight
        check_quantized("qweight", qweight)
        if qweight.ndim != 2:
            raise ValueError(f"qweight must have shape (N, K); got {tuple(qweight.shape)}.")
        check_dtype("compute_dtype", compute_dtype, OUTPUT_DTYPES)
        check_bias_and_out_dtype(qweight, bias, compute_dtype)
        self.recipe = recipe_or_default(recipe, qweight)
        if self.recipe.weight_block != qweight.block:
            raise ValueError(
                f"qweight must have the recipe's weight block, {self.recipe.weight_block!r}; "
                f"got {qweight.block!r}."
            )
        if input_scale is not None:
            if self.recipe.input_block is None:
                raise ValueError("input_scale must be None when the input is not quantised.")
            input_scale = given_scale("input_scale", input_scale, qweight.data, "tensor", False)
        self.out_features, self.in_features = qweight.shape
        self.compute_dtype = compute_dtype

        # First, because a model's dtype is often taken from its first float parameter.
        self.register_parameter(
            "bias", None if bias is None else Parameter(bias.detach().clone(), bias.requires_grad)
        )
        self._register_frozen(
            "weight",
            _dense_copy(qweight.unshuffle().data),
            _dense_copy(qweight.scale),
            None if input_scale is None else _dense_copy(input_scale),
        )
        self.fit_to_card()

    @classmethod
    def from_float(
        cls,
        linear: torch.nn.Linear,
        *,
        recipe: Recipe | str = "rowwise",
        dtype: torch.dtype | None = None,
    ) -> Linear:
        """An FP8 copy of `linear`, which is left as it is. `dtype` is the format."""
        if not isinstance(linear, torch.nn.Linear) or isinstance(linear, Linear):
            raise TypeError(
                f"linear must be a torch.nn.Linear with a float weight; got {linear!r:.80}."
            )
        return cls.from_weight(linear.weight, linear.bias, recipe=recipe, dtype=dtype).train(
            linear.training
        )

    @classmethod
    def from_weight(
        cls,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        recipe: Recipe | str = "rowwise",
        dtype: torch.dtype | None = None,
    ) -> Linear:
        """A layer from a float weight of shape [N, K]."""
        check_tensor("weight", weight, OUTPUT_DTYPES)
        recipe = checked_recipe(recipe)
        scaling = OWN_RULES.weight(recipe, format_on(weight.device, dtype).dtype)
        qweight = quantize_as(weight.contiguous(), scaling)
        return cls(qweight, bias, recipe=recipe, compute_dtype=weight.dtype)

    @property
    def qweight(self) -> QTensor:
        return stored_weight(self.weight_data, self.weight_scale, self.recipe.weight_block)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self._read_only("weight", self._project)

    def forward(self, input: Tensor | QTensor) -> Tensor:
        held = self._parameters
        return self._project(input, held["bias"] if "bias" in held else self.bias)  # noqa: SIM401

    def recipe_of(self, name: str) -> Recipe:
        return self.recipe

    def set_recipe(self, name: str, record: Record) -> None:
        self.recipe = record.recipe

    def extra_repr(self) -> str:
        return (
            f"{super().extra_repr()}, format={dtype_name(self.weight_data.dtype)}, "
            f"weight_block={self.recipe.weight_block!r}, input_block={self.recipe.input_block!r}"
        )

    def _project(self, x: Tensor | QTensor, bias: Tensor | None) -> Tensor:
        # As `linear`, less the making of `qweight`. Module finds its tensors only after Python has
        # searched in vain, which takes longer than a launch.
        parameters, buffers = self._parameters, self._buffers
        try:
            held = parameters["weight_data"], buffers["weight_scale"], buffers["input_scale"]
        except KeyError:  # a wrapper has made attributes of them
            held = self.weight_data, self.weight_scale, self.input_scale
        result, kept = forward = _forward(x, *held, bias, self.recipe, self.compute_dtype)
        return result if kept is None else with_gradients(forward, x, None, bias)


@replayed
def _forward(
    x: Tensor | QTensor,
    codes: Any,
    scale: Any,
    input_scale: Tensor | None,
    bias: Tensor | None,
    recipe: Recipe,
    compute_dtype: torch.dtype,
) -> Forward:
    weight = stored_weight(codes, scale, recipe.weight_block)
    if isinstance(x, QTensor):
        return checked_forward(x, weight, None, bias, None, recipe, codes.dtype, compute_dtype)
    return checked_forward(x, weight, None, bias, input_scale, recipe, codes.dtype, None)


def _dense_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)

"""A Linear whose weight is frozen in FP8."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from fp8kit.checks import FLOAT_DTYPES, OUTPUT_DTYPES, check_dtype, check_tensor
from fp8kit.formats import dtype_name
from fp8kit.nn.functional import project
from fp8kit.nn.layer_state import adapt_state, is_inside_save_pretrained, refuse_save_pretrained
from fp8kit.nn.read_only import ReadOnlyWeight, refuse_write
from fp8kit.ops.gemm import check_epilogue
from fp8kit.ops.operands import check_quantized
from fp8kit.ops.quantize import given_scale, quantize
from fp8kit.ops.repeats import run_or_repeat
from fp8kit.recipes import Recipe, checked_recipe, recipe_for
from fp8kit.tensor import QTensor

_INTEGER_OF_SIZE = {1: torch.uint8, 4: torch.int32}


class Linear(torch.nn.Linear):
    """A drop-in `torch.nn.Linear` that stores FP8 codes and multiplies in FP8.

    Its state is `weight_data`, `weight_scale`, and `input_scale` and `bias` if it has them.
    `qweight` is the weight as a QTensor, and `weight` a read-only view in `compute_dtype`.
    """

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
        check_epilogue(qweight, bias, compute_dtype)
        self.recipe = recipe_for(qweight.block) if recipe is None else checked_recipe(recipe)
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

        # First, because transformers takes a model's dtype from its first float parameter.
        self.register_parameter(
            "bias", None if bias is None else Parameter(bias.detach().clone(), bias.requires_grad)
        )
        self.weight_data = Parameter(_dense_copy(qweight.unshuffle().data), requires_grad=False)
        self.register_buffer("weight_scale", _dense_copy(qweight.scale))
        self.register_buffer(
            "input_scale", None if input_scale is None else _dense_copy(input_scale)
        )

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
        qweight = quantize(weight.contiguous(), dtype, block=recipe.weight_block, pow2=recipe.pow2)
        return cls(qweight, bias, recipe=recipe, compute_dtype=weight.dtype)

    @property
    def qweight(self) -> QTensor:
        return QTensor(self.weight_data, self.weight_scale, self.recipe.weight_block)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        if torch.compiler.is_compiling():
            # Dynamo cannot make the subclass; it drops these values again if nothing reads them.
            return self._dequantized()
        return ReadOnlyWeight.create(
            self._dequantized, self._project, self.weight_data, self.compute_dtype
        )

    def forward(self, input: Tensor | QTensor) -> Tensor:
        return self._project(input, self.bias)

    def extra_repr(self) -> str:
        return (
            f"{super().extra_repr()}, format={dtype_name(self.weight_data.dtype)}, "
            f"weight_block={self.recipe.weight_block!r}, input_block={self.recipe.input_block!r}"
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            refuse_write()
        super().__setattr__(name, value)

    def _dequantized(self) -> Tensor:
        return self.qweight.dequantize(self.compute_dtype).detach()

    def _project(self, x: Tensor | QTensor, bias: Tensor | None) -> Tensor:
        # As in `linear`, but a repeat is spared the making of `qweight`.
        operands = x, self.weight_data, self.weight_scale, bias, self.input_scale
        settings = "layer", self.recipe, self.compute_dtype
        return run_or_repeat(lambda: self._check_and_project(x, bias), operands, settings)

    def _check_and_project(self, x: Tensor | QTensor, bias: Tensor | None) -> Tensor:
        is_quantized = isinstance(x, QTensor)
        return project(
            x,
            self.qweight,
            None,
            bias,
            recipe=self.recipe,
            dtype=self.weight_data.dtype,
            input_scale=None if is_quantized else self.input_scale,
            out_dtype=self.compute_dtype if is_quantized else None,
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Linear:
        """Let `.to()`, `.half()` and the like move codes and scales, but never convert them."""
        protected = (self.weight_data, self.weight_scale, self.input_scale)
        compute_dtype = fn(self.weight_scale.new_empty(0, dtype=self.compute_dtype)).dtype
        check_dtype("The dtype of an fp8kit.nn.Linear", compute_dtype, FLOAT_DTYPES)

        def apply(tensor: Tensor) -> Tensor:
            if not any(tensor is each for each in protected):
                return fn(tensor)
            bits = tensor.detach().view(_INTEGER_OF_SIZE[tensor.element_size()])
            result = fn(bits)
            if result.dtype != bits.dtype:  # `.type()` converts integers too
                result = bits.to(result.device)
            return result.view(tensor.dtype)

        super()._apply(apply, recurse)
        self.compute_dtype = compute_dtype
        return self

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        if is_inside_save_pretrained():
            refuse_save_pretrained()
        super()._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        adapt_state(state_dict, prefix, self.qweight, self.recipe, self.input_scale is not None)
        if self.input_scale is None and prefix + "input_scale" in state_dict:
            self.input_scale = self.weight_scale.new_empty(())
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _dense_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)

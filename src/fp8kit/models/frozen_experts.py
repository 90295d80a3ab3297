"""Frozen experts: each weight is one QTensor of [E, N, K], whose matrices keep their own scales."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from fp8kit.blocks import Block, block_extents
from fp8kit.checks import OUTPUT_DTYPES, check_tensor
from fp8kit.devices import format_on
from fp8kit.formats import dtype_name
from fp8kit.models.layer_swap import change_class, combined_class
from fp8kit.nn.frozen.module import FrozenModule
from fp8kit.nn.frozen.state import Record, check_stored_shape, keys_of
from fp8kit.nn.mixture import Projection
from fp8kit.ops.quantize.plain import quantize
from fp8kit.recipes import Recipe
from fp8kit.tensor import QTensor, empty_quantized

# From rows that are sorted by expert, and each row's expert, a term to add to their product.
AddedProduct = Callable[[Tensor, Tensor], Tensor]


class StackLayout(NamedTuple):
    """Each expert has `parts` matrices along N, such as gate and up, scaled apart in `block`.

    Where no such block fits the stack, scales are repeated over a finer one, which loses nothing.
    """

    block: Block
    parts: int = 1

    def stack_block(self, shape: Sequence[int]) -> Block:
        part_rows = shape[1] // self.parts
        if self.block == "tensor":
            return "outer" if self.parts == 1 else "row"
        if self.block in ("row", "outer"):
            return "row"
        if self.parts == 1:
            return self.block
        rows, cols = self.block if isinstance(self.block, tuple) else (part_rows, 1)
        return math.gcd(rows, part_rows), cols

    def empty(
        self, shape: Sequence[int], dtype: torch.dtype, device: torch.device | str
    ) -> QTensor:
        return empty_quantized(shape, self.stack_block(shape), dtype, device)

    def write(self, stack: QTensor, expert: int, part: int, matrix: QTensor) -> None:
        data, scale = self._slices(stack, expert, part)
        if (matrix.shape, matrix.block, matrix.dtype) != (data.shape, self.block, data.dtype):
            raise ValueError(
                f"matrix must have shape {tuple(data.shape)}, block {self.block!r} and format "
                f"{data.dtype}; got {matrix}."
            )
        data.copy_(matrix.unshuffle().data)
        repeated = torch.atleast_2d(matrix.scale).repeat_interleave(self._repeats(stack), 0)
        scale.copy_(repeated[: len(scale)])

    def read(self, stack: QTensor, expert: int, part: int) -> QTensor:
        """A view of what `write` was given."""
        data, scale = self._slices(stack, expert, part)
        return QTensor(data, scale[:: self._repeats(stack)], self.block)

    def quantize(
        self,
        weights: Tensor,
        dtype: torch.dtype | None,
        pow2: bool = False,
        device: torch.device | None = None,
    ) -> QTensor:
        """One matrix at a time, so that a large stack needs no large temporaries."""
        device = device or weights.device
        stack = self.empty(weights.shape, format_on(device, dtype).dtype, device)
        for expert, weight in enumerate([] if weights.is_meta else weights.detach()):
            for part, matrix in enumerate(weight.chunk(self.parts)):
                matrix = matrix.to(device).contiguous()
                codes = quantize(matrix, stack.dtype, block=self.block, pow2=pow2)
                self.write(stack, expert, part, codes)
        return stack

    def _slices(self, stack: QTensor, expert: int, part: int) -> tuple[Tensor, Tensor]:
        if stack.block != self.stack_block(stack.shape):
            raise ValueError(
                f"stack must have block {self.stack_block(stack.shape)!r} to hold {self.parts} "
                f"matrices of block {self.block!r} for each expert; got {stack}."
            )
        data, scale = stack.data.detach()[expert], stack.scale[expert]
        return data.chunk(self.parts)[part], scale.chunk(self.parts)[part]

    def _repeats(self, stack: QTensor) -> int:
        """How many rows of the stack's scales stand for one row of a matrix's."""
        part_rows = stack.shape[1] // self.parts
        own = block_extents(self.block, stack.shape[1:])[0] or part_rows
        return own // (block_extents(stack.block, stack.shape)[1] or part_rows)


class FrozenExperts(FrozenModule):
    """A library's subclass adds `forward`, and goes before the class of its float experts.

    A weight's recipe says how each gate, up or down matrix is scaled on its own. The block of its
    stack may be finer: see `StackLayout`.
    """

    recipes: dict[str, Recipe]
    stack_blocks: dict[str, Block]
    added_products: dict[str, Sequence[AddedProduct]]
    float_class: type

    @classmethod
    def take_over(
        cls,
        experts: Any,
        qweights: Mapping[str, QTensor],
        recipes: dict[str, Recipe],
        input_scales: Mapping[str, Tensor],
        compute_dtype: torch.dtype,
    ) -> FrozenExperts:
        """Replace the float weights that `recipes` names. Contiguous tensors are not copied."""
        for name in recipes:
            delattr(experts, name)
        classes: tuple[type, type] = cls, type(experts)
        change_class(experts, combined_class(*classes, "Frozen"))
        frozen: FrozenExperts = experts
        frozen.weight_names, frozen.recipes = tuple(recipes), recipes
        frozen.stack_blocks = {name: qweights[name].block for name in recipes}
        frozen.compute_dtype, frozen.added_products = compute_dtype, {}
        for name in recipes:
            weight, scale = qweights[name].unshuffle(), input_scales.get(name)
            frozen._register_frozen(
                name,
                weight.data.detach().contiguous(),
                weight.scale.detach().contiguous(),
                None if scale is None else scale.detach().contiguous(),
            )
        return frozen

    def thaw(self, weights: Mapping[str, Tensor]) -> Module:
        """Undo `take_over`, with these float weights."""
        for name in self.weight_names:
            for key in keys_of(name):
                delattr(self, key)
        for name in ("weight_names", "recipes", "compute_dtype", "stack_blocks", "added_products"):
            delattr(self, name)
        change_class(self, self.float_class)
        for name, weight in weights.items():
            self.register_parameter(name, Parameter(weight, requires_grad=False))
        return self

    def multiply(
        self, name: str, rows: Tensor, offsets: Tensor, ids: Tensor, bias: Tensor | None
    ) -> Tensor:
        weight, recipe, scale = self.qweight_of(name), self.recipes[name], self.input_scale_of(name)
        result = Projection(weight, recipe, scale, bias).multiply(rows, offsets, ids)
        for product in self.added_products.get(name, ()):
            result = result + product(rows, ids)
        return result

    @contextmanager
    def adding(self, name: str, products: Sequence[AddedProduct]) -> Iterator[None]:
        """For adapters, whose change to a weight cannot be added to its codes."""
        self.added_products[name] = products
        try:
            yield
        finally:
            del self.added_products[name]

    def recipe_of(self, name: str) -> Recipe:
        return self.recipes[name]

    def set_recipe(self, name: str, record: Record) -> None:
        self.recipes[name], self.stack_blocks[name] = record.recipe, record.scale_block

    def stored_layout(self, name: str) -> StackLayout:
        """A checkpoint with stacked experts may have scaled gate and up as one matrix."""
        stack, layout = self.qweight_of(name), self._layout(name)
        if layout.stack_block(stack.shape) == stack.block:
            return layout
        return StackLayout("tensor" if stack.block == "outer" else stack.block)

    def extra_repr(self) -> str:
        return "\n".join(
            f"{name}: format={dtype_name(self.qweight_of(name).dtype)}, "
            f"weight_block={recipe.weight_block!r}, input_block={recipe.input_block!r}"
            for name, recipe in self.recipes.items()
        )

    def _layout(self, name: str) -> StackLayout:
        """The one in which this weight would be quantised."""
        raise NotImplementedError

    def _block_of(self, name: str) -> Block:
        return self.stack_blocks[name]

    def _adapt_float_weight(self, state: dict[str, Any], prefix: str, name: str) -> None:
        """A state dict may have FP8 layers beside float experts, which are quantised here."""
        key, keys, current = prefix + name, keys_of(name, prefix), self.qweight_of(name)
        if keys.data in state or keys.scale in state:
            raise ValueError(f"The state dict must have {key} or its FP8 form; it has both.")
        check_tensor(key, state[key], OUTPUT_DTYPES)
        check_stored_shape(key, state[key], self._read_only(name).shape)
        weights = state.pop(key).mT if self.is_transposed else state.pop(key)
        device = weights.device if current.data.is_meta else current.device
        pow2 = self.recipes[name].pow2
        stack = self.stored_layout(name).quantize(weights, current.dtype, pow2, device)
        state[keys.data], state[keys.scale] = stack.data, stack.scale

"""One FP8 weight of a vLLM layer, from its parameters through loading to the product."""

from __future__ import annotations

import math
import warnings
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from fp8kit.blocks import Block, ceil_div
from fp8kit.checkpoints import checked_weight
from fp8kit.checkpoints.packing import PACKED_DTYPES, widened
from fp8kit.checkpoints.scheme import kind_when_read, with_weight_block
from fp8kit.checks import OUTPUT_DTYPES
from fp8kit.devices import fp8_dtype
from fp8kit.encoding import plain_scale
from fp8kit.formats import E8M0_NAN, FORMATS, dtype_name, find_format, input_scale_ratio
from fp8kit.integrations.vllm.layer_plans import LayerPlan
from fp8kit.integrations.vllm.parts import SCALE_NAMES, Part, Share
from fp8kit.nn.frozen.regrouping import fit_to_card, needs_regrouping
from fp8kit.nn.frozen.state import stored_weight
from fp8kit.ops.quantize.plain import quantize
from fp8kit.tensor import QTensor

_UNPLACED = -math.inf
_DUMMY_SCALE = 2.0**-40  # for random codes, and for padding, where it must not be the largest

# Takes a parameter, a tensor of the checkpoint, and the key of the part to which that belongs.
Receive = Callable[[Parameter, Tensor, Any], None]


class Layout(Protocol):
    """How vLLM loads a kind of layer."""

    def loader(self, layer: Any, receive: Receive) -> Callable[..., object]:
        """`receive`, with the signature that vLLM calls."""

    def place(self, layer: Any, target: Tensor, source: Tensor, key: Any) -> None:
        """Copy this rank's share of a whole matrix to where its part lies in `target`."""

    def describe(self, layer: Any, key: Any = None) -> str:
        """The layer or one of its parts, for a message."""


class LayerWeight:
    """The parameter `<stem>weight` of `layer`, and the scales that go with it.

    The parameters that bear the checkpoint's names for scales are empty, and only lead to a loader.
    The scales that are used are `<stem>scale_of_weight` and `<stem>scale_of_input`, which keep
    their addresses on a reload. `recipe` is that of the product: MX weights may be regrouped.
    """

    def __init__(
        self, layer: Module, layout: Layout, plan: LayerPlan, share: Share, stem: str = ""
    ) -> None:
        self.plan, self.recipe = plan, share.recipe_for(plan.recipe)
        self._placed_recipe, self._is_loaded = self.recipe, False
        self._layer = weakref.proxy(layer)  # vLLM keeps the loaders in a table of its own
        self._layout, self._share, self._stem = layout, share, stem
        self._parts: dict[Any, Part] = {}
        self.rows_may_move = False  # out of their blocks, each with its own scales

        is_fnuz = FORMATS[fp8_dtype(torch.get_default_device())].fnuz
        dtype = find_format(kind_when_read(plan.element), is_fnuz).dtype
        self._register("weight", torch.empty(share.shape, dtype=dtype), self._receive_weight)
        if plan.element == "e2m1":  # compressed-tensors' name for it
            empty = torch.empty(0, dtype=torch.uint8)
            packed = self._register("weight_packed", empty, self._receive_packed)
            # A reload keeps the old weights of a layer for which it has counted no element.
            packed.output_dim, packed.weight_loader_numel = 0, 1
        block = plan.recipe.weight_block
        # vLLM warns of each tensor whose type its parameter cannot hold exactly.
        scale_dtype = torch.uint8 if plan.recipe.microscaling else torch.float32
        for name, field in SCALE_NAMES.items():
            empty = torch.empty(0, dtype=scale_dtype if field == "weight_scale" else torch.float32)
            parameter = self._register(name, empty, partial(self._receive_scale, name))
            # A reload finishes a layer once it has counted all elements, and must wait for these.
            parameter.weight_loader_numel = 0 if plan.quantizes_on_load else 1
            if field == "weight_scale" and _height(block) == 1:
                parameter.output_dim = 0  # for models that split or reorder a weight's rows
            if field == "weight_scale" and block not in ("row", "tensor"):
                parameter.quant_method = "block"  # for models that transpose their experts

    def movable_scale(self, name: str, scale: Tensor, rows: int) -> Tensor:
        """The stored scale of a part of so many rows, in a form that can be reordered with them."""
        block = self.plan.recipe.weight_block
        if not isinstance(block, tuple):
            return scale
        self.rows_may_move = True
        self._layer.get_parameter(self._stem + name.rpartition(".")[2]).output_dim = 0
        part = Part(name.rpartition(".")[0], (rows, self._share.whole_width), weight_scale=scale)
        return part.weight_scale_by_row(block, block[1]).contiguous()

    def quantized(self, layer: Module) -> QTensor:
        codes, scale = (getattr(layer, self._stem + name) for name in ("weight", "scale_of_weight"))
        return stored_weight(codes, scale, self.recipe.weight_block)

    def input_scale(self, layer: Module) -> Tensor | None:
        """One number, or one for each expert."""
        return getattr(layer, f"{self._stem}scale_of_input") if self.plan.static_input else None

    def finish(self, is_dummy: bool = False) -> None:
        """Check and place the scales. Dummy weights arrive without any."""
        parts, self._parts = self._parts, {}
        codes, name = self._tensor("weight"), self._layout.describe(self._layer)
        if not parts and (codes.dtype not in FORMATS or self._has_scales()):
            return
        if not parts and not is_dummy:
            raise ValueError(
                f"{name} got no weight. The checkpoint lacks it, or the model loads it in a way "
                "that fp8kit cannot follow."
            )
        for part in parts.values():
            part.check_complete(self.plan)
        if (self._placed(parts, Part.ones_by_row) == _UNPLACED).any():
            raise ValueError(f"{name} is incomplete: the checkpoint lacks some of its weights.")
        stored = next((part.dtype for part in parts.values()), codes.dtype)
        if stored not in FORMATS:
            return

        block, scale_dtype = self._placed_recipe.weight_block, self._placed_recipe.scale_dtype
        height, width = block if isinstance(block, tuple) else (1, codes.shape[-1])
        by_row = partial(
            Part.weight_scale_by_row, block=self.plan.recipe.weight_block, width=width,
            rows_may_move=self.rows_may_move,
        )  # fmt: skip
        by_rows = self._placed(parts, by_row, ceil_div(codes.shape[-1], width))
        if (scale := _one_row_for_each_block(by_rows, height)) is None:
            if self._is_loaded or not self.rows_may_move:
                raise ValueError(
                    f"vLLM cuts {name} inside its blocks, where its sizes show no cut."
                )
            scale, block = by_rows, (1, width)
            self.recipe = self._placed_recipe = with_weight_block(self._placed_recipe, block)
        _check_and_encode(f"The weight scale of {name}", codes, stored, scale, block, scale_dtype)
        scale = self._fit_to_card(name, QTensor(codes, scale.to(scale_dtype), block))
        self._keep("scale_of_weight", plain_scale(scale))
        if self.plan.static_input:
            # Fused parts share their input, so the largest scale serves them all.
            largest = self._placed(parts, Part.input_scale_by_row).amax((-2, -1))
            self._keep("scale_of_input", largest * input_scale_ratio(stored, codes.dtype))

    def _fit_to_card(self, name: str, weight: QTensor) -> Tensor:
        """The scales for the codes, which it may change. A reload keeps the first load's form."""
        was_loaded, self._is_loaded = self._is_loaded, True
        if was_loaded and not self.recipe.is_regrouped:
            return weight.scale
        if fitted := fit_to_card(weight, self._placed_recipe, weight.device):
            rows, self.recipe = fitted
            weight.data.copy_(rows.data)
            return rows.scale
        if was_loaded:
            raise ValueError(
                f"{name} runs with a scale for each row, which cannot span its new values. "
                "Start vLLM anew on these weights."
            )
        if needs_regrouping(weight, self.recipe, weight.device):
            warnings.warn(
                f"{name} keeps its MX scales, which is slow on this card, because a scale for each "
                "row cannot span its values.",
                stacklevel=2,
            )
        return weight.scale

    def _placed(
        self, parts: dict[Any, Part], by_row: Callable[[Part], Tensor], columns: int = 1
    ) -> Tensor:
        """Each part's `by_row`, laid out as the weight is."""
        shape, device = (*self._share.shape[:-1], columns), self._tensor("weight").device
        first = _UNPLACED if parts else _DUMMY_SCALE
        grid = torch.full(shape, first, dtype=torch.float32, device=device)
        grid[..., shape[-2] - self._share.padding :, :] = _DUMMY_SCALE
        for key, part in parts.items():
            self._layout.place(self._layer, grid, by_row(part), key)
        return grid

    def _tensor(self, name: str) -> Tensor:
        return self._layer.get_parameter(self._stem + name).data  # type: ignore[no-any-return]

    def _has_scales(self) -> bool:
        return hasattr(self._layer, f"{self._stem}scale_of_weight")

    def _register(self, name: str, data: Tensor, receive: Receive) -> Any:
        parameter: Any = Parameter(data, requires_grad=False)
        parameter.weight_loader = self._layout.loader(self._layer, receive)
        self._layer.register_parameter(self._stem + name, parameter)
        return parameter

    def _keep(self, name: str, scale: Tensor) -> None:
        if (earlier := getattr(self._layer, self._stem + name, None)) is None:
            self._layer.register_parameter(self._stem + name, Parameter(scale, requires_grad=False))
        else:
            earlier.data.copy_(scale)

    def _part(self, key: Any) -> Part:
        if not self._parts and self._has_scales():
            # Until `finish`, old scales would make new codes look like an answer.
            scale = self._tensor("scale_of_weight")
            scale.fill_(math.nan if scale.is_floating_point() else E8M0_NAN)
        return self._parts.setdefault(key, Part(self._layout.describe(self._layer, key)))

    def _receive_scale(self, name: str, _: Parameter, scale: Tensor, key: Any) -> None:
        part = self._part(key)
        if self.plan.quantizes_on_load:
            raise ValueError(f"{part.name} has a scale, but the model's config says it is not FP8.")
        part.receive_scale(name, scale)

    def _receive_packed(self, _: Parameter, weight: Tensor, key: Any) -> None:
        self._receive_weight(self._layer.get_parameter(f"{self._stem}weight"), weight, key)

    def _receive_weight(self, parameter: Parameter, weight: Tensor, key: Any) -> None:
        part = self._part(key)
        if self.plan.element == "e2m1" and weight.dtype in PACKED_DTYPES and weight.ndim:
            weight = widened(weight.to(parameter.device))
        self._check_weight(part.name, weight)
        if self.plan.quantizes_on_load and parameter.is_meta:  # a reload is counting elements
            weight = torch.empty_like(weight, dtype=parameter.dtype, device="meta")
        elif self.plan.quantizes_on_load:
            recipe = self.plan.recipe
            weight = weight.to(parameter.device).contiguous()
            whole = quantize(weight, parameter.dtype, block=recipe.weight_block, pow2=recipe.pow2)
            weight, part.weight_scale = whole.data, whole.scale
        other = next((each for each in self._parts.values() if each.dtype is not None), part)
        if other.dtype not in (None, weight.dtype):
            raise ValueError(
                f"vLLM fuses {other.name} and {part.name}, so they must have one type; "
                f"got {other.dtype} and {weight.dtype}."
            )
        part.shape, part.dtype = weight.shape, weight.dtype
        if weight.dtype in FORMATS:
            weight = weight.view(parameter.dtype)  # the bytes; `finish` gives them their meaning
        elif parameter.dtype in FORMATS:  # configs seldom list every layer that they leave out
            parameter.data = torch.zeros_like(parameter.data, dtype=self._layer.params_dtype)
        self._layout.place(self._layer, parameter.data, weight, key)

    def _check_weight(self, name: str, weight: Tensor) -> None:
        if weight.ndim != 2 or weight.shape[1] != self._share.whole_width:
            raise ValueError(
                f"The weight of {name} must have shape (N, {self._share.whole_width}); "
                f"got {tuple(weight.shape)}."
            )
        allowed: tuple[torch.dtype, ...] = OUTPUT_DTYPES
        if not self.plan.quantizes_on_load:
            kind = kind_when_read(self.plan.element)
            own = [each.dtype for each in FORMATS.values() if each.kind == kind]
            own = list(PACKED_DTYPES) + own if self.plan.element == "e2m1" else own
            allowed = (*own, *(() if self._stem else allowed))
        if weight.dtype not in allowed:
            raise ValueError(
                f"The weight of {name} must be {' or '.join(map(dtype_name, allowed))}, going by "
                f"the model's config; got {dtype_name(weight.dtype)}."
            )


def _height(block: Block) -> int | None:
    return block[0] if isinstance(block, tuple) else 1 if block == "row" else None


def _one_row_for_each_block(scale: Tensor, height: int) -> Tensor | None:
    """None if the rows of a block differ."""
    firsts = scale[..., ::height, :].clone(memory_format=torch.contiguous_format)
    repeated = firsts.repeat_interleave(height, dim=-2)[..., : scale.shape[-2], :]
    return firsts if torch.equal(repeated.nan_to_num(), scale.nan_to_num()) else None


def _check_and_encode(
    name: str,
    codes: Tensor,
    stored: torch.dtype,
    scale: Tensor,
    block: Block,
    scale_dtype: torch.dtype,
) -> None:
    """Move `stored` bytes to the encoding of `codes`, in place and an expert at a time."""
    for matrix, grid in zip(codes, scale, strict=True) if codes.ndim == 3 else [(codes, scale)]:
        own = checked_weight(name, matrix.view(stored), grid, block, scale_dtype)
        own = own.to_format(codes.dtype)
        grid.copy_(own.scale.clone())  # it may be a view of the grid
        if stored != codes.dtype:
            matrix.copy_(own.data)

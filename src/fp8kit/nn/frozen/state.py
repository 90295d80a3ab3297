"""A frozen weight's entries in a state dict, and checks on what others would misread silently.

Its recipe is JSON in a row of bytes, under the key that the float weight had. No weight has that
shape, so the float model's loaders refuse it. Without it they would find a key missing, which many
allow, and run on the weights that they had.
"""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor

from fp8kit.blocks import Block, checked_block, scale_shape
from fp8kit.checks import FLOAT_DTYPES, check_tensor
from fp8kit.encoding import is_usable_scale, plain_scale
from fp8kit.formats import E8M0, E8M0_NAN, FORMATS, FP8_DTYPES, find_format, input_scale_ratio
from fp8kit.nn.frozen.regrouping import fit_to_card
from fp8kit.recipes import Recipe
from fp8kit.tensor import QTensor

_LENGTH = 256  # always the same, for loaders that read into a state dict in place


class Record(NamedTuple):
    recipe: Recipe
    scale_block: Block  # in a stack of experts, it may be finer than the recipe's
    has_input_scale: bool

    @staticmethod
    def of_mx(recipe: Recipe) -> Record:
        """In either form, an MXFP8 weight has its recipe's blocks and no static input scale."""
        return Record(recipe, recipe.weight_block, False)

    def to_tensor(self) -> Tensor:
        text = json.dumps(self._asdict() | {"recipe": asdict(self.recipe)}, default=float)
        return torch.tensor(list(text.ljust(_LENGTH).encode()), dtype=torch.uint8, device="cpu")

    @staticmethod
    def from_tensor(key: str, tensor: Tensor) -> Record:
        try:
            record = Record(**json.loads(bytes(tensor.tolist())))
            recipe = Recipe(**record.recipe)  # type: ignore[arg-type]
            return Record(recipe, checked_block(record.scale_block), record.has_input_scale)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"{key} must hold an FP8 layer's recipe, but it is damaged or from a later "
                f"fp8kit: {error}"
            ) from error


def is_record(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.dtype == torch.uint8 and value.ndim == 1


class Keys(NamedTuple):
    """The names under which one frozen weight is registered and stored."""

    data: str
    scale: str
    input_scale: str


def keys_of(name: str, prefix: str = "") -> Keys:
    input_scale = "input_scale" if name == "weight" else f"{name}_input_scale"
    return Keys(f"{prefix}{name}_data", f"{prefix}{name}_scale", prefix + input_scale)


def stored_weight(data: Tensor, scale: Tensor, block: Block) -> QTensor:
    """Offloading may take parameters and leave buffers, and the two must share a device."""
    scale = scale.view(E8M0) if scale.dtype == torch.uint8 else scale
    return QTensor(data, scale.to("meta") if data.is_meta else scale, block)


def adapt_state(
    state: dict[str, Any], prefix: str, name: str, current: QTensor, own: Record
) -> Record | None:
    """Convert one weight's entries to the encoding of `current`, or raise before any is loaded.

    It raises with `strict=False` too, because half of a quantised weight is a wrong weight. It
    takes the weight's record out of `state`, and gives `own` for a weight that has none.
    """
    keys, record_key = keys_of(name, prefix), prefix + name
    found = [key for key in (record_key, *keys) if key in state]
    if not found:
        return None
    stored = state.pop(record_key, None)
    record = own if stored is None or stored.is_meta else Record.from_tensor(record_key, stored)
    missing = [key for key in (keys if record.has_input_scale else keys[:2]) if key not in state]
    if missing:
        raise ValueError(f"The state dict has {' and '.join(found)} but no {' or '.join(missing)}.")
    if keys.input_scale in state and record.recipe.input_block is None:
        raise ValueError(
            f"{keys.input_scale} would go unused: this layer does not quantise its input."
        )

    data, block = state[keys.data], record.scale_block
    check_tensor(keys.data, data, FP8_DTYPES)
    check_stored_shape(keys.data, data, current.shape)
    scale, shape = state[keys.scale], torch.Size(scale_shape(block, data.shape))
    scale = checked_scale(keys.scale, scale, shape, record.recipe.scale_dtype)
    # E4M3 and E5M2 give different answers, so only the encoding follows the layer.
    dtype = find_format(FORMATS[data.dtype].kind, FORMATS[current.dtype].fnuz).dtype
    loaded = stored_weight(data, scale, block).to_format(dtype)
    if keys.input_scale in state:
        scale = checked_scale(keys.input_scale, state[keys.input_scale], current.shape[:-2])
        state[keys.input_scale] = scale * input_scale_ratio(data.dtype, dtype)
    if fitted := fit_to_card(
        loaded, record.recipe, data.device if current.data.is_meta else current.device
    ):
        loaded, recipe = fitted
        record = Record.of_mx(recipe)
    state[keys.data], state[keys.scale] = loaded.data, plain_scale(loaded.scale)
    return record._replace(has_input_scale=keys.input_scale in state)


def check_stored_shape(key: str, tensor: Tensor, shape: torch.Size) -> None:
    if tensor.shape != shape:
        raise ValueError(
            f"{key} must have shape {tuple(shape)} in this layer; got {tuple(tensor.shape)}. "
            "Was it saved from another model, or with another recipe?"
        )


def checked_scale(
    key: str, stored: Tensor, shape: torch.Size, dtype: torch.dtype = torch.float32
) -> Tensor:
    """As a layer holds scales of `dtype`."""
    if dtype == E8M0:
        check_tensor(key, stored, (torch.uint8,))
        check_stored_shape(key, stored, shape)
        if not stored.is_meta and (stored == E8M0_NAN).any():
            raise ValueError(f"{key} must hold numbers; it has the byte {E8M0_NAN}, which is NaN.")
        return stored
    check_tensor(key, stored, FLOAT_DTYPES)
    scale = stored.float()
    if scale.numel() == 1:
        scale = scale.reshape(()).expand(shape).contiguous()
    check_stored_shape(key, scale, shape)
    if not scale.is_meta and not is_usable_scale(scale).all():
        raise ValueError(f"{key} must hold positive, finite, normal numbers; some are not.")
    return scale

"""What a quantisation config says, in terms that are the same for every convention."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from torch import Tensor

from fp8kit.blocks import MX_BLOCK, Block
from fp8kit.recipes import Recipe
from fp8kit.tensor import QTensor

Element = Literal["e4m3", "e5m2", "e2m1"]  # of a stored weight; the last is widened to the first


@dataclass(frozen=True)
class LayerScheme:
    """How one layer is stored. Its scales go by one of the given names, beside `weight`."""

    recipe: Recipe
    static_input: bool = False
    weight_scale_names: tuple[str, ...] = ("weight_scale",)
    input_scale_names: tuple[str, ...] = ("input_scale",)
    element: Element = "e4m3"

    def weight_scales_of(self, weight: str) -> list[str]:
        """The whole names, for a weight such as `mlp.up.weight` or `experts.down_proj`."""
        names = _beside(weight, self.weight_scale_names)
        if weight.endswith(".weight"):
            return names
        return [*(name.replace(f"{weight}_weight", weight) for name in names), *names]

    def input_scales_of(self, weight: str) -> list[str]:
        return _beside(weight, self.input_scale_names)


def kind_when_read(element: Element) -> str:
    return "e4m3" if element == "e2m1" else element


def with_weight_block(recipe: Recipe, block: Block) -> Recipe:
    """In any other block, MX scales are ordinary powers of two."""
    return replace(
        recipe, weight_block=block, microscaling=recipe.microscaling and block == MX_BLOCK
    )


def _beside(weight: str, names: tuple[str, ...]) -> list[str]:
    prefix = weight.removesuffix("weight") if weight.endswith(".weight") else f"{weight}_"
    return [prefix + name for name in names]


@dataclass(frozen=True)
class Scheme:
    """`layer(module)` is the scheme of the linear layer of that name, or None if it is left out.

    Configs seldom list heads and routers, so where a checkpoint's tensors are at hand, they
    decide: a float weight without scales is not quantised.
    """

    convention: str
    layer: Callable[[str], LayerScheme | None]
    usual_name: Callable[[str], str] = str  # of a stored tensor
    swizzles_scales: bool = False  # MX scales may lie in cuBLAS's tiles


class QuantizedLayer(NamedTuple):
    """A weight as [N, K], or a stack of experts', with the static scale of its input if any."""

    weight: QTensor
    recipe: Recipe
    input_scale: Tensor | None = None


@dataclass
class Contents:
    """What has been written, for a convention to describe."""

    layers: dict[LayerScheme, list[str]] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)
    kv_scales: dict[str, int] = field(default_factory=dict)  # the number of elements in each
    aliases: dict[str, set[str]] = field(default_factory=dict)  # a layer's names in loaders' models
    dequantize_on_load: bool = False  # transformers is right only if it decodes as it loads

    def other_names(self) -> dict[LayerScheme | None, list[str]]:
        """The aliases of each scheme's layers, and under None of the ignored ones.

        A name that could also mean a layer which is stored in another way is left out.
        """
        groups: dict[LayerScheme | None, list[str]] = {None: self.ignored}
        groups.update(self.layers.items())
        meanings: dict[str, set[LayerScheme | None]] = {}
        for scheme, modules in groups.items():
            for module in modules:
                for name in (module, *self.aliases.get(module, ())):
                    meanings.setdefault(name, set()).add(scheme)
        return {
            scheme: sorted({name for name in meanings if meanings[name] == {scheme}} - {*modules})
            for scheme, modules in groups.items()
        }


def layer_name(weight: str, ndim: int) -> str:
    """A matrix goes by its module. A stack goes by its tensor, since its module has several."""
    return weight.removesuffix(".weight") if ndim == 2 else weight

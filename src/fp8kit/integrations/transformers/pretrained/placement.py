"""Fitting a model on the meta device to a checkpoint: its FP8 layers, and what to load into it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from fp8kit.checkpoints import Checkpoint
from fp8kit.encoding import plain_scale
from fp8kit.integrations.transformers.experts.stacks import is_transposed, layout_of, weight_names
from fp8kit.integrations.transformers.pretrained.fit import check_places, matches_any
from fp8kit.integrations.transformers.pretrained.routes import Route, find_routes, numbered_rows
from fp8kit.integrations.transformers.pretrained.stored_weight import Source, StoredWeight
from fp8kit.models.expert_freezing import freeze_experts
from fp8kit.models.layer_kinds import is_plain_linear
from fp8kit.models.layer_swap import replace_layer
from fp8kit.models.libraries import experts_interface
from fp8kit.models.report import note
from fp8kit.nn import Linear
from fp8kit.nn.frozen.module import FrozenModule
from fp8kit.nn.frozen.state import Keys, keys_of
from fp8kit.recipes import RECIPES
from fp8kit.tensor import QTensor, empty_quantized

WIDENED = "widened from MXFP4, to 1.9 times the memory"


class LazyTensor:
    """What transformers' loader uses of a tensor that is still on disk."""

    def __init__(self, read: Callable[[], Tensor], may_be_cast: bool) -> None:
        self._read, self._may_be_cast = read, may_be_cast

    def __getitem__(self, _: object) -> Tensor:
        return self._read()

    def is_floating_point(self) -> bool:
        return self._may_be_cast


class Placement:
    """It changes `model`, and `state` then has the checkpoint's tensors under the model's keys.

    `dequantized` names the FP8 weights that the model has no FP8 layer for.
    """

    def __init__(
        self, model: Any, checkpoint: Checkpoint, dtype: torch.dtype, key_mapping: Any = None
    ) -> None:
        self.state: dict[str, LazyTensor] = {}
        self.dequantized: list[str] = []
        self._model, self._checkpoint, self._dtype = model, checkpoint, dtype
        self._modules = {layer.weight: module for module, layer in checkpoint.layers.items()}
        self._shapes = {name: tensor.shape for name, tensor in checkpoint.tensors.items()}

        self._float_state = model.state_dict()
        in_fp8 = []
        for route in find_routes(model, [*checkpoint.plain, *self._modules], key_mapping):
            if route.sources.keys().isdisjoint(self._modules):
                self._add_plain(route)
            elif self._has_place(route):
                in_fp8.append(route)
        self._routes = check_places(model, checkpoint, in_fp8)  # by target
        for name, module in list(model.named_modules()):
            if is_plain_linear(module):
                self._freeze_linear(name, module)
            elif experts_interface(module):
                self._freeze_experts(name, module)
        for target, route in self._routes.items():
            self.dequantized.append(target)
            self.state[target] = LazyTensor(partial(self._read_float, route, target), True)

    def _add_plain(self, route: Route) -> None:
        dtype = self._checkpoint.tensors[next(iter(route.sources))].dtype
        for target in route.target_shapes(self._shapes):
            read = partial(self._read_float, route, target)
            self.state[target] = LazyTensor(read, dtype.is_floating_point)

    def _has_place(self, route: Route) -> bool:
        """It raises for FP8 weights that have none, unless the model's class ignores them."""
        if route.first_target in self._float_state:
            return True
        if matches_any(route.first_target, self._model._keys_to_ignore_on_load_unexpected or ()):
            return False
        layer = next(self._modules[name] for name in route.sources if name in self._modules)
        raise ValueError(
            f"The FP8 layer {layer} and its scales would go unused: "
            f"{type(self._model).__name__} has no {route.first_target}."
        )

    def _freeze_linear(self, name: str, layer: Any) -> None:
        target = f"{name}.weight"
        stored = self._stored_weight(target)
        if stored is None or target in self._model.all_tied_weights_keys.values():
            return
        recipe = stored.recipe()
        frozen = Linear(
            empty_quantized(
                stored.shape, recipe.weight_block, stored.dtype_like(self._dtype), "meta"
            ),
            layer.bias,
            recipe=recipe,
            input_scale=_meta_scale(()) if stored.has_input_scale else None,
            compute_dtype=self._float_dtype(target),
        )
        if target in self._model.all_tied_weights_keys:
            _untie(self._model, target)
        replace_layer(self._model, [name], layer, frozen)
        self._expect(name, frozen, {"weight": stored})

    def _float_dtype(self, target: str) -> torch.dtype:
        """T5 casts an input to the type of the weight, which is float32 where float16 overflows."""
        dtype: torch.dtype = self._float_state[target].dtype
        kept = [each.replace("*", ".*") for each in self._model._get_dtype_plan(dtype)]
        return torch.float32 if matches_any(target, kept) else dtype

    def _freeze_experts(self, prefix: str, experts: Any) -> None:
        stacks, recipes, input_scales, found = {}, {}, {}, {}
        for name in weight_names(experts):
            stored = self._stored_weight(f"{prefix}.{name}", is_transposed(experts))
            if stored is None:
                return
            recipes[name] = stored.recipe(layout_of(experts, name, RECIPES["rowwise"]).parts)
            layout = layout_of(experts, name, recipes[name])
            stacks[name] = layout.empty(stored.shape, stored.dtype_like(self._dtype), "meta")
            found[name] = stored
            if stored.has_input_scale:
                input_scales[name] = _meta_scale(stored.shape[:1])
        frozen = freeze_experts(experts, stacks, recipe=recipes, input_scales=input_scales)
        self._expect(prefix, frozen, found)

    def _stored_weight(self, target: str, transposed: bool = False) -> StoredWeight | None:
        """None unless `target` is made of whole rows of FP8 layers that are scaled alike."""
        route = self._routes.get(target)
        if route is None or not route.sources.keys() <= self._modules.keys():
            return None
        modules = [self._modules[name] for name in route.sources]
        if len({self._checkpoint.layers[module].scheme for module in modules}) > 1:
            return None
        transposes = route.transposes(self._shapes)
        if transposes is not None:
            source = Source(self._checkpoint, modules[0], transposes != transposed)
            rows = numbered_rows({target: source.outline().shape})[target][..., 0]
            return StoredWeight([source], rows)
        moved = route.source_rows(target, self._shapes, transposed)
        sources = [Source(self._checkpoint, module) for module in modules]
        return None if moved is None else StoredWeight(sources, moved)

    def _expect(self, prefix: str, frozen: FrozenModule, weights: dict[str, StoredWeight]) -> None:
        for name, stored in weights.items():
            del self._routes[f"{prefix}.{name}"]
            keys = keys_of(name, f"{prefix}.")
            parts = _Parts(keys, stored, frozen.qweight_of(name))
            for key in keys if stored.has_input_scale else keys[:2]:
                self.state[key] = LazyTensor(partial(parts.take, key), may_be_cast=False)
        if any(stored.is_widened for stored in weights.values()):
            note(frozen, WIDENED)

    def _read_float(self, route: Route, target: str) -> Tensor:
        def read(name: str) -> Tensor:
            if name not in self._modules:
                return self._checkpoint.read(name)
            return self._checkpoint.read_layer(self._modules[name]).weight.dequantize()

        return route.convert(read)[target].contiguous()


class _Parts:
    """A weight's tensors are read together, but asked for one by one, from several threads."""

    def __init__(self, keys: Keys, stored: StoredWeight, like: QTensor) -> None:
        self._keys, self._read = keys, partial(stored.read, like.block, like.dtype)
        self._scale_dtype = like.scale.dtype
        self._waiting: dict[str, Any] = {}
        self._lock = threading.Lock()

    def take(self, key: str) -> Tensor:
        with self._lock:
            if key not in self._waiting:
                weight, input_scale = self._read()
                tensors = (
                    weight.data,
                    plain_scale(weight.scale.to(self._scale_dtype)),
                    input_scale,
                )
                self._waiting = dict(zip(self._keys, tensors, strict=True))
            tensor: Tensor = self._waiting.pop(key)
        return tensor


def _untie(model: Any, key: str) -> None:
    """Keep transformers from tying a weight, such as an FP8 head's, to the float embedding."""
    for prefix, each in model.named_modules():
        if isinstance(each, PreTrainedModel) and key.startswith(start := prefix and f"{prefix}."):
            for table in ("all_tied_weights_keys", "_tied_weights_keys"):
                ties = dict(getattr(each, table) or {})  # a copy, since it may be the class's
                if ties.pop(key.removeprefix(start), None):
                    setattr(each, table, ties)


def _meta_scale(shape: tuple[int, ...]) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="meta")

"""Tensors with no values, which note what is done to them so that it can be done later.

diffusers renames and cuts up a single file's tensors all at once, and knows nothing of scales. On
these it reads nothing, and each result's steps can be run on a weight's codes and on its scales.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

Read = Callable[[str], Tensor]  # a stored tensor, by name

_MOVES = frozenset(
    (
        *("__getitem__", "chunk", "split", "narrow", "unbind", "cat", "concat", "stack", "flip"),
        *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"),
        *("t", "transpose", "permute", "contiguous", "clone", "detach"),
    )
)


class Traced(Tensor):
    origins: frozenset[str]  # the stored tensors that it is made of
    is_moved: bool  # each element is one of theirs, with no arithmetic
    compute: Callable[[Read], Tensor]

    @staticmethod
    def stored(name: str, shape: tuple[int, ...]) -> Traced:
        outline = torch.empty(shape, dtype=torch.float32, device="meta")
        return _traced(outline, frozenset([name]), True, lambda read: read(name))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call, name = (args, kwargs or {}), func.__name__
        if name in ("__setitem__", "__set__") or (name.endswith("_") and not name.endswith("__")):
            raise NotImplementedError(f"it changes a weight in place, with {name}")
        inputs = [each for each in pytree.tree_leaves(call) if isinstance(each, Traced)]
        origins = frozenset().union(*(each.origins for each in inputs))
        is_moved = name in _MOVES and all(each.is_moved for each in inputs)

        def compute(index: int, read: Read) -> Any:
            values, options = pytree.tree_map_only(Traced, lambda each: each.compute(read), call)
            return pytree.tree_leaves(func(*values, **options))[index]

        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **call[1])
            leaves, form = pytree.tree_flatten(result)
            if not any(isinstance(leaf, Tensor) for leaf in leaves):
                return result
            traced = [
                _traced(leaf.detach(), origins, is_moved, partial(compute, index))
                for index, leaf in enumerate(leaves)
            ]
        return pytree.tree_unflatten(traced, form)


def _traced(
    outline: Tensor, origins: frozenset[str], is_moved: bool, compute: Callable[[Read], Tensor]
) -> Traced:
    traced = outline.as_subclass(Traced)
    traced.origins, traced.is_moved, traced.compute = origins, is_moved, compute
    return traced

"""Marking weights, so that FSDP2 gathers them in FP8."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from fp8kit.checks import OUTPUT_DTYPES, check_tensor
from fp8kit.formats import check_format_or_none
from fp8kit.nn.distributed.local_parts import local_part, with_local_part
from fp8kit.nn.distributed.master_weight import MasterWeight
from fp8kit.nn.distributed.shard_codes import encoding_for
from fp8kit.recipes import OWN_RULES, Recipe, TrainingRules, checked_recipe


def gather_in_fp8(
    parameter: Tensor,
    recipe: Recipe | str,
    dtype: torch.dtype | None,
    rules: TrainingRules = OWN_RULES,
    transposed: bool = False,
) -> None:
    """Mark a weight, in place, so that FSDP2 sends it as FP8. Without FSDP2 nothing changes.

    It is [N, K] or [E, N, K], or with `transposed` [..., K, N]. Only `linear`, `grouped_linear` and
    `fused_moe` may use it, with these same settings: while it is gathered it has no high-precision
    values, and any other use raises. Give its module to `keep_state_plain`.

    Each rank quantises its shard before every all-gather, to the codes and scales that the whole
    weight would get. It works with uneven and empty shards, `shard_placement_fn`, gradient
    accumulation, activation checkpointing, compiled blocks, and a model built on the meta device.
    `reshard_after_forward` must be a bool, because FSDP2 cannot reshard such a weight to a smaller
    mesh.

    On W ranks, the scales ride in the all-gather for:

    - [N, K] if N is a multiple of W (rowwise) or of 128 W (blockwise);
    - [K, N], as in GPT-2, if K is a multiple of 128 W (blockwise);
    - a stack of E experts if E is a multiple of W.

    Any other weight, and one that is sharded along a later axis, first costs an all-reduce of one
    float32 for each of its scales.
    """
    check_tensor("parameter", parameter, OUTPUT_DTYPES)
    local = local_part(parameter)
    if not isinstance(parameter, Parameter) or type(local) not in (Tensor, Parameter, MasterWeight):
        raise TypeError(
            "parameter must be a torch.nn.Parameter that holds a plain tensor or a DTensor of "
            f"one; got {type(local).__name__}."
        )
    if parameter.ndim not in (2, 3):
        raise ValueError(
            f"parameter must be [N, K] or [E, N, K]; got shape {tuple(parameter.shape)}."
        )
    check_format_or_none(dtype)
    encoding = encoding_for(checked_recipe(recipe), dtype, rules, transposed)

    if isinstance(local, MasterWeight):
        local.encoding = encoding
    elif local is not parameter:
        parameter._local_tensor = MasterWeight(local.detach(), encoding)  # type: ignore[attr-defined]
    else:
        _become(parameter, MasterWeight(parameter.detach(), encoding))


def keep_state_plain(module: Module) -> None:
    """Keep the marks of `module`'s own weights out of its state dict, and on through a load."""
    if _unmark_state not in module._state_dict_hooks.values():
        module.register_state_dict_post_hook(_unmark_state)
        module.register_load_state_dict_pre_hook(_mark_assigned_state)


def _become(parameter: Tensor, marked: MasterWeight) -> None:
    """The object stays, since optimisers and tied layers hold it."""
    replacement = Parameter(marked, parameter.requires_grad)
    vars(replacement).update(vars(parameter))
    torch.utils.swap_tensors(parameter, replacement)
    parameter.grad = replacement.grad
    # Hooks stay with the object, but autograd only learns of them when they are set.
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(parameter, name)) is not None:
            setattr(parameter, name, hooks)


def _unmark_state(module: Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    for name, parameter in module._parameters.items():
        value = state.get(prefix + name)
        if value is not parameter and isinstance(local_part(value), MasterWeight):  # not keep_vars
            state[prefix + name] = with_local_part(value, local_part(value).plain.detach())


def _mark_assigned_state(
    module: Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any
) -> None:
    if not metadata.get("assign_to_params_buffers"):
        return
    for name, parameter in module._parameters.items():
        current, value = local_part(parameter), state.get(prefix + name)
        if isinstance(current, MasterWeight) and type(local_part(value)) in (Tensor, Parameter):
            marked = MasterWeight(local_part(value).detach(), current.encoding)
            state[prefix + name] = with_local_part(value, marked)

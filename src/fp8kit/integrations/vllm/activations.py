"""From the activation in vLLM's config of a layer of experts to `fused_moe`'s.

Each activation takes only these settings:

- `silu`: `swiglu_limit`.
- `gelu`, `gelu_tanh` and `relu2`, and those and `silu` with `_no_mul`, which have no gate: none.
- `swigluoai`: only its own, which are 7, 1.702 and 1. Except in gpt-oss, gate and up must be stored
  as one matrix with their rows in turn, and several ranks need expert parallel.
- `swigluoai_uninterleave`: `swiglu_limit`, which it needs, `swiglu_alpha` and `swiglu_beta`.
- `swiglustep`: `swiglu_limit`.
- `situ`: `activation_situ_beta`, which it needs, and `activation_situ_linear_beta`.

The last two run in PyTorch, between separate products.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import functional

from fp8kit.activations import ACTIVATIONS, Activation

_GATED = ("silu", "gelu", "gelu_tanh", "relu2")
_STEP_LIMIT = 7.0
# The values that change nothing. vLLM's own kernels disagree on whether any other applies to an
# activation that does not take that setting.
_NEUTRAL = {
    "swiglu_limit": 0.0,
    "swiglu_alpha": 1.0,
    "swiglu_beta": 0.0,
    "activation_situ_beta": None,
    "activation_situ_linear_beta": None,
}


def activation_of(moe: Any) -> Activation | Callable[[Tensor], Tensor] | None:
    """None if vLLM gives this name with these settings no single meaning."""
    name, limit, alpha, beta = (
        moe.activation.value, moe.swiglu_limit, moe.swiglu_alpha, moe.swiglu_beta
    )  # fmt: skip
    if name == "silu" and limit is not None and limit > 0:
        return Activation(limit=limit) if _takes_only(moe, "swiglu_limit") else None
    if (function := name.removesuffix("_no_mul")) in _GATED:
        return Activation(function, gated=function == name) if _takes_only(moe) else None
    if name == "situ":
        gate_bound, up_bound = moe.activation_situ_beta, moe.activation_situ_linear_beta
        if gate_bound and _takes_only(moe, "activation_situ_beta", "activation_situ_linear_beta"):
            return partial(_situ, gate_bound, up_bound)
        return None

    takes = ["swiglu_limit", *([] if name == "swiglustep" else ["swiglu_alpha", "swiglu_beta"])]
    is_positive = all(each is None or each > 0 for each in (limit, alpha))
    if not (is_positive and _takes_only(moe, *takes)):
        return None
    if name == "swiglustep":
        return partial(_swiglu_step, limit or _STEP_LIMIT)
    if name == "swigluoai_uninterleave" and limit is not None:
        return Activation(limit=limit, alpha=alpha or 1.0, shift=beta or 0.0)
    fixed = ACTIVATIONS["gpt_oss"]
    pairs = (limit, fixed.limit), (alpha, fixed.alpha), (beta, fixed.shift)
    is_fixed = all(given in (None, own) for given, own in pairs)
    return fixed if name == "swigluoai" and is_fixed else None


def describe_activation(moe: Any) -> str:
    given = [f"{name}={value}" for name in _NEUTRAL if (value := getattr(moe, name)) is not None]
    return " and ".join([f"activation={moe.activation.value}", *given])


def _takes_only(moe: Any, *names: str) -> bool:
    return all(
        name in names or getattr(moe, name) in (None, neutral) for name, neutral in _NEUTRAL.items()
    )


def _swiglu_step(limit: float, product: Tensor) -> Tensor:
    """It clamps the gate after SiLU, where an `Activation` does so before."""
    gate, up = product.float().chunk(2, dim=1)
    return (functional.silu(gate).clamp(max=limit) * up.clamp(-limit, limit)).to(product.dtype)


def _situ(gate_bound: float, up_bound: float | None, product: Tensor) -> Tensor:
    gate, up = product.float().chunk(2, dim=1)
    if up_bound is not None and up_bound > 0:
        up = (up / up_bound).tanh() * up_bound
    return ((gate / gate_bound).tanh() * gate_bound * gate.sigmoid() * up).to(product.dtype)

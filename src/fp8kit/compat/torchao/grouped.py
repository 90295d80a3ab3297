"""torchao's differentiable grouped product."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from fp8kit.checks import OUTPUT_DTYPES, check_device, check_dtype, check_tensor
from fp8kit.compat.torchao.config import TORCHAO_RULES
from fp8kit.devices import fp8_dtype
from fp8kit.formats import FORMATS, FP8_DTYPES
from fp8kit.nn.functional import project
from fp8kit.recipes import Recipe

_RECIPE = Recipe("row", "row", pow2=True)
_RULES = {
    kind: replace(TORCHAO_RULES, gradient_kind=kind, backward_weight_block="column")
    for kind in ("e4m3", "e5m2")
}


def _to_fp8_rowwise_then_scaled_grouped_mm(
    A: Tensor,
    B_t: Tensor,
    offs: Tensor,
    out_dtype: torch.dtype | None = torch.bfloat16,
    float8_dtype: torch.dtype = torch.float8_e4m3fn,
    pad_token_groups_for_grouped_mm: bool = True,
) -> Tensor:
    """Each group of the rows of `A` [M, K] times its matrix of `B_t` [E, K, N].

    All three products are in `float8_dtype`. Groups of any size work, so none is ever padded. The
    operands may have any strides.
    """
    check_dtype("float8_dtype", float8_dtype, FP8_DTYPES)
    _check_operands(A, B_t, offs)
    return project(
        A,
        B_t.mT,
        offs,
        None,
        recipe=_RECIPE,
        dtype=float8_dtype,
        out_dtype=torch.bfloat16 if out_dtype is None else out_dtype,
        rules=_RULES[FORMATS[float8_dtype].kind],
    )


def _scaled_grouped_mm(
    A: Tensor,
    B_t: Tensor,
    offs: Tensor,
    out_dtype: torch.dtype | None = torch.bfloat16,
    float8_dtype: torch.dtype | None = None,
    pad_token_groups_for_grouped_mm: bool = True,
) -> Tensor:
    """The same under its earlier name, where the format defaults to the device's own."""
    if float8_dtype is None:
        check_tensor("A", A, OUTPUT_DTYPES)
        float8_dtype = fp8_dtype(A.device)
    return _to_fp8_rowwise_then_scaled_grouped_mm(A, B_t, offs, out_dtype, float8_dtype)


def _check_operands(A: Tensor, B_t: Tensor, offs: Tensor) -> None:
    check_tensor("A", A, OUTPUT_DTYPES)
    check_tensor("B_t", B_t, OUTPUT_DTYPES)
    check_tensor("offs", offs, (torch.int32,))
    check_device("B_t", B_t.device, "A", A.device)
    check_device("offs", offs.device, "A", A.device)
    if A.ndim != 2 or B_t.ndim != 3 or A.shape[1] != B_t.shape[1] or offs.shape != B_t.shape[:1]:
        raise ValueError(
            "A must have shape (M, K), B_t (E, K, N) and offs (E,); "
            f"got {tuple(A.shape)}, {tuple(B_t.shape)} and {tuple(offs.shape)}."
        )

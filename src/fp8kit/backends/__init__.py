"""Backends trust their caller: `ops` has checked the arguments and `plans` has chosen."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import Protocol, cast

import torch
from torch import Tensor

from fp8kit.activations import Activation
from fp8kit.backends.arguments import (
    BothWays,
    Factors,
    Given,
    Groups,
    Operand,
    Prologue,
    Quantized,
    QuantizingProduct,
)
from fp8kit.backends.attention import HeadNorms, KVPages, PagedQueries, Prompt, Softmax
from fp8kit.backends.epilogues import Attention, Epilogue, Pair, Results, Scaled, Window
from fp8kit.backends.experts import Activated, ActivationGradients, ExpertRows, Routing
from fp8kit.backends.keys import Keys, Windows
from fp8kit.checks import check_version
from fp8kit.devices import architecture_of
from fp8kit.formats import Format
from fp8kit.plans.gemm import PlanContext
from fp8kit.plans.gemv import GemvTile
from fp8kit.plans.plan import Plan
from fp8kit.plans.selection import Preference, current_preference, select_backend
from fp8kit.plans.tuning_file import tuning_for
from fp8kit.scales import Scaling


class Backend(Protocol):
    """What a backend exports; `vendor` has only `gemm`. Outputs are allocated and not empty."""

    def cast(self, x: Tensor, out: Tensor, fmt: Format, saturate: bool) -> None:
        """Encode one-dimensional `x` into `out`."""

    def quantize(
        self, x: Tensor, out: Quantized, scaling: Scaling, given: Given, prologue: Prologue
    ) -> None:
        """Quantise what `prologue` makes of `x`, [batch, rows, cols]. No block spans batches."""

    def quantize_activated(
        self, parts: Sequence[Tensor], activations: Sequence[str], out: Quantized, scaling: Scaling
    ) -> None:
        """Quantise by row the matrices that lie side by side, each after its activation."""

    def dequantize(self, source: Operand, out: Tensor) -> None:
        """Write the values of a matrix to contiguous `out`, as `QTensor.dequantize` gives them."""

    def gemm(
        self, a: Operand, b: Operand, bias: Tensor | None, out: Tensor, plan: Plan, fast_accum: bool
    ) -> None:
        """Write `a @ b.T + bias` to `out`, [M, N], of any strides."""

    def grouped_gemm(
        self,
        a: Operand,
        b: Operand,
        groups: Groups,
        bias: Tensor | None,
        out: Tensor,
        plan: Plan,
        fast_accum: bool,
    ) -> None:
        """Write each group's product to `out`, which is contiguous.

        If it is [M, N], the groups are rows of `a`, and rows in no group become zeros. If it is
        [groups, M, N], they are padded ranges of K in both operands.
        """

    def quantize_both_ways(self, x: Tensor, groups: Groups | None, wanted: BothWays) -> None:
        """Rows in no group are not read, and their results are not written."""

    def quantize_gated(
        self, inputs: Sequence[Tensor], activation: Activation, wanted: Sequence[BothWays]
    ) -> None:
        """Of a gate and up, `activation(gate) * up`. With its gradient as a third, their two.

        The values are rounded to the inputs' type. The block is "row" or "tensor".
        """

    def transpose_codes(self, source: Operand, out: Tensor, factors: Factors | None) -> None:
        """Write the codes of `source`, [batch, rows, cols], to `out`, [batch, cols, rows].

        Floats are encoded with their scales. `factors.rows`, [batch, rows], gets the scale of each
        row that has a finite element other than zero, or else 0. `factors.one` gets 1.
        """

    def pad_groups(self, codes: Tensor, groups: Groups, out: Tensor) -> None:
        """Copy `codes`, whose columns are in groups, into the layout of `BothWays.by_column`."""

    def sum_groups(self, x: Tensor, groups: Groups, out: Tensor) -> None:
        """Write the float32 sum of each group's rows to a row of `out`."""

    def sort_slots(self, routing: Routing) -> None:
        """Write its order, and its table if it has one. There is at least one slot."""

    def dispatch(self, x: Tensor, scale: Tensor | None, routing: Routing, out: ExpertRows) -> None:
        """Copy each token to its rows: codes with their `scale`, or floats, which a static scale
        may encode. Floats with no expert become zeros."""

    def combine(self, rows: Tensor, weights: Tensor | None, routing: Routing, out: Tensor) -> None:
        """Sum those of each token's rows that have an expert, times their weights, in float32."""

    def combine_gradients(
        self,
        grad: Tensor,
        rows: Tensor | None,
        by_expert: bool,
        weights: Tensor | None,
        routing: Routing,
        out: tuple[Tensor | None, Tensor | None],
    ) -> None:
        """Those of `combine`'s rows and weights. With `by_expert`, each expert has one row."""

    def activate(
        self, product: Tensor, activation: Activation, routing: Routing, out: ExpertRows
    ) -> None:
        """`product` is contiguous, and `plan_activation` has a tile for the block."""

    def activation_gradients(
        self,
        product: Tensor,
        grad: Tensor,
        activation: Activation,
        weights: Tensor | None,
        bias_dots: Tensor | None,
        factors: Tensor | None,
        routing: Routing,
        out: ActivationGradients,
    ) -> None:
        """`grad` is the activation's, before the router's `weights`. `bias_dots` is the part of
        their gradient that comes from the second product's bias. `factors` are those of
        `BothWays` for the first result, and come only if `out` has room for maxima."""

    def mqa_logits(
        self, q: Tensor, keys: Keys, weights: Tensor, windows: Windows, out: Tensor, plan: Plan
    ) -> None:
        """Write every cell of `out`, [B * n, width], whose rows are contiguous.

        `q` is [B, n, H, D] and `weights` [B, n, H]. Without a table of pages, B is 1.
        """

    def store_keys(self, x: Tensor, slots: Tensor, cache: Keys, scaling: Scaling) -> None:
        """Quantise each row of `x` into its slot, if the cache has that slot."""

    def convolve(
        self,
        x: Scaled,
        weight: Scaled,
        bias: Tensor | None,
        window: Window,
        epilogue: Epilogue,
        out: Results,
        plan: Plan,
    ) -> None:
        """`x` is NCHW, of any strides. `weight`, OIHW, and `out` are dense with channels last."""

    def max_pool(
        self, x: Tensor, kernel: Pair, window: Window, epilogue: Epilogue, out: Results
    ) -> None:
        """Laid out as for `convolve`. Of the epilogue it takes only the encoding."""

    def attend(self, attention: Attention, epilogue: Epilogue, out: Results, plan: Plan) -> None:
        """Of the epilogue it takes only the encoding."""

    def prompt_attention(self, prompt: Prompt, softmax: Softmax, out: Tensor, plan: Plan) -> None:
        """Quantise and attend. `out` is [B, H, S, width], and its rows are contiguous."""

    def paged_attention(
        self, queries: PagedQueries, pages: KVPages, softmax: Softmax, out: Tensor, plan: Plan
    ) -> None:
        """`out` is contiguous. The cache and the table have a page."""

    def store_kv(
        self, k: Tensor, v: Tensor, slots: Tensor, pages: KVPages, are_static: tuple[bool, bool]
    ) -> None:
        """Quantise each token into its slot, if the cache has it. Static scales are only read."""

    def embed_positions(
        self, x: Tensor, cos: Tensor, sin: Tensor, norms: HeadNorms | None, out: Tensor
    ) -> None:
        """As the operator of that name. `out` is contiguous."""

    def finish(self, x: Tensor, epilogue: Epilogue, out: Results) -> None:
        """An epilogue alone, on dense tensors of the same strides."""


class KernelBackend(Backend, Protocol):
    def expert_gemm(
        self,
        a: Operand,
        b: Operand,
        bias: Tensor | None,
        routing: Routing,
        gathers: bool,
        out: Tensor | Activated,
        plan: Plan,
    ) -> None:
        """`grouped_gemm` for rows that, with `gathers`, lie in `a` by token.

        Rows with no expert are not written. A "gated" plan writes the activation.
        """


class PortableBackend(KernelBackend, Protocol):
    def gemv(self, x: Tensor, product: QuantizingProduct, out: Tensor, tile: GemvTile) -> None:
        """The product of one row of floats. Both it and `out` are contiguous, here and below."""

    def activating_gemv(
        self,
        x: Tensor,
        product: QuantizingProduct,
        activation: Activation,
        routing: Routing,
        out: Tensor,
        tile: GemvTile,
    ) -> None:
        """From tokens to a row for each slot that has an expert. The routing needs no order."""

    def combining_gemv(
        self,
        x: Tensor,
        product: QuantizingProduct,
        weights: Tensor | None,
        routing: Routing,
        out: Tensor,
        tile: GemvTile,
    ) -> None:
        """From those rows to tokens, as `combine` sums them."""


class HopperBackend(KernelBackend, Protocol):
    def joined_gemm(self, a: Operand, weights: Sequence[Operand], out: Tensor, plan: Plan) -> None:
        """The skinny products of `a` with several weights, side by side in `out`."""

    def encoding_gemm(
        self,
        a: Operand,
        b: Operand,
        bias: Tensor | None,
        epilogue: Epilogue,
        out: Tensor,
        plan: Plan,
    ) -> None:
        """The persistent product, unsplit, with an activation. It writes codes in aligned rows."""


def preference_for(device: torch.device) -> Preference:
    preference = current_preference()
    if device.type == "meta":
        preference = Preference("reference")
    elif device.type not in ("cpu", "cuda") and preference.backend != "reference":
        raise ValueError(
            f"tensors must be on the CPU or on a CUDA or ROCm GPU; got {device}. "
            "use_backend('reference') runs plain PyTorch on other devices."
        )
    return preference


def plan_context(device: torch.device) -> PlanContext:
    """Without the vendor's trial, which only dense products need."""
    architecture, preference = architecture_of(device), preference_for(device)
    return PlanContext(
        architecture, preference, None, preference.tuning or tuning_for(architecture)
    )


def backend_for(device: torch.device) -> Backend:
    """The whole plan of an operator that has one kernel on each backend."""
    return load_backend(select_backend(architecture_of(device), preference_for(device)), device)


def load_kernels(name: str, device: torch.device) -> KernelBackend:
    return cast(KernelBackend, load_backend(name, device))


def load_portable(device: torch.device) -> PortableBackend:
    return cast(PortableBackend, load_backend("portable", device))


def load_hopper(device: torch.device) -> HopperBackend:
    return cast(HopperBackend, load_backend("hopper", device))


@functools.cache
def load_backend(name: str, device: torch.device) -> Backend:
    """Import a backend on first use, so that `import fp8kit` does not need Triton."""
    load = functools.partial(importlib.import_module, f"fp8kit.backends.{name}")
    if name in ("portable", "hopper"):
        triton = check_triton()
        if not architecture_of(device).gpu and not triton.knobs.runtime.interpret:
            raise ValueError(
                f"backend {name!r} needs tensors on a GPU; got {device}. To run it on Triton's "
                "interpreter, set TRITON_INTERPRET=1 before Python starts."
            )
        if device.type == "cuda":
            _start_triton(triton, meanwhile=load)
    return cast(Backend, load())


def _start_triton(triton: ModuleType, meanwhile: Callable[[], object]) -> None:
    """Before its first kernel Triton builds its driver and hashes its own files. Neither holds
    Python's lock, so side by side they shorten the wait for the first product."""
    with ThreadPoolExecutor() as pool:
        # No pool takes work once the main thread has ended. The first launch then does it, as it
        # does again whatever failed here.
        with contextlib.suppress(RuntimeError):
            pool.submit(lambda: triton.runtime.driver.active)
            pool.submit(triton.runtime.cache.triton_key)
        meanwhile()


def check_triton() -> ModuleType:
    try:
        triton = importlib.import_module("triton")
    except ModuleNotFoundError:
        raise ImportError(
            "every backend but 'reference' needs Triton, which comes with PyTorch's CUDA and ROCm "
            "builds for Linux. Elsewhere: pip install triton, or on Windows triton-windows"
        ) from None
    check_version("Triton", triton.__version__, (3, 6))
    return triton

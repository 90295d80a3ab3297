"""Kernels that can take over the nodes that follow them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from fp8kit.backends.epilogues import NO_EPILOGUE, Epilogue, Results


class Tail(NamedTuple):
    """What a head does after its own work."""

    bias: Tensor | None = None  # along the last axis
    epilogue: Epilogue = NO_EPILOGUE
    wants_values: bool = True

    def fits(self, shape: Sequence[int]) -> bool:
        """Whether neither the bias nor the residual broadcasts in a way that kernels lack."""
        residual, bias = self.epilogue.residual, self.bias
        if bias is not None and (len(shape) < bias.ndim or shape[-1] != bias.numel()):
            return False
        return residual is None or residual.shape == tuple(shape)


class Head(ABC):
    takes_bias = takes_residual_codes = False
    takes_residual = takes_late_residual = takes_encoding = True

    def takes_activation(self, activation: Epilogue) -> bool:
        return True

    @abstractmethod
    def run(self, inputs: Sequence[Tensor], tail: Tail) -> Results | None:
        """None if the tail does not fit these inputs. An empty one always does."""

    def __call__(self, *inputs: Tensor) -> Tensor:
        results = self.run(inputs, Tail())
        assert results is not None
        return results.either

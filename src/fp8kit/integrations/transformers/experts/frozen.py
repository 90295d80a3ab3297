"""What transformers' experts have in common when they are frozen."""

from __future__ import annotations

from torch import Tensor
from torch.nn import Module

from fp8kit.integrations.transformers.experts import stacks
from fp8kit.integrations.transformers.experts.activation import find_activation
from fp8kit.models.frozen_experts import FrozenExperts, Steps
from fp8kit.models.stack_layout import StackLayout


class FrozenStacks(FrozenExperts):
    """Put before the experts' own class, whose activation, biases and norms stay in use."""

    down_proj_data: Tensor

    # The one that a class lacks raises AttributeError, as it should.
    gate_up_proj = property(lambda self: self._read_only("gate_up_proj"))
    up_proj = property(lambda self: self._read_only("up_proj"))
    down_proj = property(lambda self: self._read_only("down_proj"))

    @staticmethod
    def _steps_of(experts: Module) -> Steps:
        up, down = stacks.weight_names(experts)
        return Steps(
            stacks.is_transposed(experts),
            (stacks.bias_name(experts, up), stacks.bias_name(experts, down)),
            find_activation(experts),
            stacks.has_norm(experts),
        )

    def _activate(self, rows: Tensor) -> Tensor:
        return stacks.activate(self, rows)

    def _normalize(self, rows: Tensor, ids: Tensor) -> Tensor:
        return stacks.normalize(self, self.down_proj_data.shape[0], rows, ids)

    def _layout(self, name: str) -> StackLayout:
        return stacks.layout_of(self, name, self.recipes[name])

"""A checkpoint's KV-cache scales, which vLLM's attention applies."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.nn import Parameter
from vllm.logger import init_logger
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod

from fp8kit.checkpoints import checked_scale_values

_logger = init_logger("vllm.fp8kit")  # vLLM prints only the loggers below its own


class Fp8KitKVCacheMethod(BaseKVCacheMethod):
    """vLLM's own takes a bad scale for an absent one, and says nothing when scales go unused."""

    def __init__(self, config: object, name: str) -> None:
        super().__init__(config)
        self._name = name

    def create_weights(self, layer: Any) -> None:
        super().create_weights(layer)
        for scale in (layer.q_scale, layer.k_scale, layer.v_scale, layer.prob_scale):
            scale.weight_loader = self._load

    def process_weights_after_loading(self, layer: Any) -> None:
        if layer.v_scale > 0 > layer.k_scale:  # a lone k_scale is the old kv_scale, and serves both
            raise ValueError(f"{self._name} has a v_scale but no k_scale.")
        if layer.k_scale > 0 and not layer.kv_cache_dtype.startswith("fp8"):
            _logger.warning_once(
                "The checkpoint's KV-cache scales are loaded but not used, because the cache is "
                "not FP8. To use them, pass --kv-cache-dtype fp8."
            )
        super().process_weights_after_loading(layer)

    def _load(self, param: Parameter, loaded_weight: Tensor) -> None:
        name = f"A KV-cache scale of {self._name}"
        if loaded_weight.numel() != 1:
            raise ValueError(f"{name} must be one number; got shape {tuple(loaded_weight.shape)}.")
        param.data.copy_(checked_scale_values(name, loaded_weight).reshape(()))

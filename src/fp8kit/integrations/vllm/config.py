"""What vLLM asks of a quantisation method: its name, and a method for each layer."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch.nn import Module
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from fp8kit.checks import OUTPUT_DTYPES
from fp8kit.integrations.vllm.layer_plans import METHOD, LayerPlans


class Fp8KitConfig(QuantizationConfig):
    # vLLM's default also drops KV-cache scales for which it finds no place.
    _ignore_unexpected_suffixes = (".q_zero_point", ".k_zero_point", ".v_zero_point")

    def __init__(self, settings: dict[str, Any] | None = None) -> None:
        """vLLM gives no `settings` for a model without a `quantization_config`."""
        super().__init__()
        self.plans = LayerPlans({"quant_method": METHOD} if settings is None else settings)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Fp8KitConfig:
        return cls(config)

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: object = None
    ) -> str | None:
        return METHOD if user_quant == METHOD else None

    def get_name(self) -> str:
        return METHOD

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return list(OUTPUT_DTYPES)

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []  # vLLM reads hf_quant_config.json into the model's config by itself

    @staticmethod
    def get_cache_scale_mapper() -> Any:
        from vllm.model_executor.models.utils import WeightsMapper

        quark_names = {f".{each}_proj.output_scale": f".attn.{each}_scale" for each in "qkv"}
        quark_names[".prob_output_scale"] = ".attn.prob_scale"
        usual_names = QuantizationConfig.get_cache_scale_mapper()
        return WeightsMapper(orig_to_new_suffix=quark_names) | usual_names

    def get_checkpoint_weight_mapper(self) -> Any:
        from vllm.model_executor.models.utils import WeightsMapper

        from fp8kit.integrations.vllm.streams import with_wide_layers_decoded

        transforms = [partial(with_wide_layers_decoded, self.plans)]
        usual = QuantizationConfig.get_checkpoint_weight_mapper()
        return WeightsMapper(weights_transforms=transforms) | usual

    def maybe_update_config(
        self, model_name: str, hf_config: object = None, revision: str | None = None
    ) -> None:
        self.plans.check_model_type(getattr(hf_config, "model_type", None))
        if self.plans.convention == "torchao":
            from vllm.transformers_utils.config import get_safetensors_params_metadata

            names = get_safetensors_params_metadata(model_name, revision=revision)
            self.plans.follow_torchaos_tensors(names)

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self.plans.follow_renaming(hf_to_vllm_mapper.map_name)

    def get_quant_method(self, layer: Module, prefix: str) -> Any:
        from vllm.model_executor.layers.fused_moe import RoutedExperts
        from vllm.model_executor.layers.linear import LinearBase

        from fp8kit.integrations.vllm.kv_cache import Fp8KitKVCacheMethod
        from fp8kit.integrations.vllm.linear import Fp8KitLinearMethod, WideLinearMethod
        from fp8kit.integrations.vllm.models import wrap_imported_models
        from fp8kit.integrations.vllm.moe import Fp8KitMoEMethod
        from fp8kit.integrations.vllm.streams import rename_torchaos_tensors

        wrap_imported_models()
        if self.plans.convention == "torchao":
            rename_torchaos_tensors()
        if isinstance(layer, LinearBase):
            plan = self.plans.for_linear(prefix, self.packed_modules_mapping)
            return WideLinearMethod() if plan is None else Fp8KitLinearMethod(plan)
        if isinstance(layer, RoutedExperts):
            plans = self.plans.for_experts(
                prefix,
                [layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name],
                layer.ckpt_down_proj_name,
            )
            return None if plans is None else Fp8KitMoEMethod(layer, *plans)
        # Attention layers have no common class. vLLM takes no scales for an E5M2 cache.
        if getattr(layer, "kv_cache_dtype", None) not in (None, "fp8_e5m2"):
            return Fp8KitKVCacheMethod(self, prefix)
        return None

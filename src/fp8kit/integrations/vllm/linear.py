"""vLLM's linear layers: column, row, merged and QKV."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.linear import (
    LinearMethodBase,
    UnquantizedLinearMethod,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.parameter import ChannelQuantScaleParameter, ModelWeightParameter

from fp8kit.formats import FORMATS
from fp8kit.integrations.vllm.layer_plans import LayerPlan
from fp8kit.integrations.vllm.parts import SCALE_NAMES, Share
from fp8kit.integrations.vllm.weight import LayerWeight, Receive
from fp8kit.nn.functional import linear
from fp8kit.tensor import QTensor


def loads_dummy_weights() -> bool:
    return bool(get_current_vllm_config().load_config.load_format == "dummy")


def keep_loaders_on_reload(layer: Any) -> None:
    """vLLM would replay their copies. Its gpt-oss refuses such a layer while it is being built."""
    layer.quantizes_on_load = True


class Fp8KitLinearMethod(LinearMethodBase):
    def __init__(self, plan: LayerPlan) -> None:
        self.plan = plan
        self.uses_meta_device = plan.quantizes_on_load  # to vLLM, "takes 16-bit weights"
        self._is_dummy = loads_dummy_weights()

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        shape = (sum(output_partition_sizes), input_size_per_partition)
        cuts = output_partition_sizes[:-1] if shape[0] == output_size else output_partition_sizes
        share = Share(shape, input_size, cuts, getattr(layer, "padding_size", 0))
        self.weight = LayerWeight(layer, _LinearLayout(), self.plan, share)
        layer.weight.output_dim, layer.weight.input_dim = 0, 1
        # Latent attention reads this weight by multiplying an identity, which a static scale
        # would round or saturate.
        self._scales_each_token = self.plan.static_input and layer.prefix.endswith("kv_b_proj")

    def process_weights_after_loading(self, layer: Any) -> None:
        self.weight.finish(self._is_dummy)
        keep_loaders_on_reload(layer)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if layer.weight.dtype not in FORMATS:
            return torch.nn.functional.linear(x.to(layer.weight.dtype), layer.weight, bias)
        weight, recipe = self.weight.quantized(layer), self.weight.recipe
        if x.dtype in FORMATS:  # latent attention's cached values, which have no scale
            if recipe.input_block is not None:
                codes = QTensor(x, x.new_ones((len(x), 1), dtype=torch.float32), "row")
                return linear(codes, weight, bias, out_dtype=layer.params_dtype)
            if FORMATS[x.dtype].kind == "e5m2":  # vLLM casts even a 16-bit cache to such a weight
                raise ValueError(
                    f"vLLM has rounded the input of {layer.prefix} to E5M2, but the checkpoint "
                    "does not quantise inputs. Store this layer in E4M3 or 16 bits."
                )
            x = x.to(layer.params_dtype)
        input_scale = self.weight.input_scale(layer)
        if self._scales_each_token:
            recipe, input_scale = replace(recipe, input_block="row"), None
        return linear(x, weight, bias, recipe=recipe, dtype=weight.dtype, input_scale=input_scale)


class WideLinearMethod(UnquantizedLinearMethod):
    """vLLM's own 16-bit layer, which would take FP8 codes for values."""

    def create_weights(self, layer: Any, *sizes: Any, **attributes: Any) -> None:
        name, load = layer.prefix, attributes["weight_loader"]

        def refuse(*_: object) -> None:
            raise ValueError(f"{name} is stored in FP8, but the model's config leaves it out.")

        def load_unless_fp8(param: Parameter, loaded_weight: Tensor, *key: Any) -> None:
            (refuse if loaded_weight.dtype in FORMATS else load)(param, loaded_weight, *key)

        attributes["weight_loader"] = load_unless_fp8
        super().create_weights(layer, *sizes, **attributes)
        for scale_name in SCALE_NAMES:
            parameter: Any = Parameter(torch.empty(0), requires_grad=False)
            parameter.weight_loader = refuse
            layer.register_parameter(scale_name, parameter)


register_weight_loader_v2_supported_method(WideLinearMethod)


class _LinearLayout:
    """A part's key is vLLM's shard id, or None for the whole layer."""

    def loader(self, layer: Any, receive: Receive) -> Callable[..., object]:
        def load(param: Parameter, loaded_weight: Tensor, loaded_shard_id: Any = None) -> None:
            receive(param, loaded_weight, loaded_shard_id)

        return load

    def place(self, layer: Any, target: Tensor, source: Tensor, key: Any) -> None:
        load = getattr(layer, "weight_loader_v2", None) or layer.weight_loader
        if source.shape[1] == target.shape[1]:
            view = ChannelQuantScaleParameter(data=target, output_dim=0, weight_loader=load)
        else:
            view = ModelWeightParameter(data=target, output_dim=0, input_dim=1, weight_loader=load)
        view.tp_rank, view.tp_size = layer.tp_rank, layer.tp_size
        load(view, source, *(() if key is None else (key,)))

    def describe(self, layer: Any, key: Any = None) -> str:
        return f"{layer.prefix}{'' if key is None else f' (shard {key})'}"

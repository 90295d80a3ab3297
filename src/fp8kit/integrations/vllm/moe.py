"""vLLM's routed experts. vLLM itself routes, runs shared experts and sums over ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase

from fp8kit.checks import INDEX_DTYPES
from fp8kit.integrations.vllm.activations import activation_of, describe_activation
from fp8kit.integrations.vllm.layer_plans import LayerPlan
from fp8kit.integrations.vllm.linear import keep_loaders_on_reload, loads_dummy_weights
from fp8kit.integrations.vllm.parts import Share
from fp8kit.integrations.vllm.weight import LayerWeight, Receive
from fp8kit.nn.moe.layer import fused_moe

_PROJECTIONS = {"w1": "gate", "w3": "up", "w2": "down"}
_UNSUPPORTED_FIELDS = (
    "qat_activation_key",
    "intermediate_pad",
    "tp_shard_with_padding",
    "is_lora_enabled",
)


class Fp8KitMoEMethod(FusedMoEMethodBase):
    def __init__(self, layer: Any, gate_up: LayerPlan, down: LayerPlan) -> None:
        super().__init__(layer.moe_config)
        activation = activation_of(self.moe)
        options = _unsupported_options(layer, gate_up)
        if activation is None:
            options.insert(0, describe_activation(self.moe))
        if activation is None or options:
            raise ValueError(f"fp8kit cannot run {layer.layer_name} with {', '.join(options)}.")
        self.plans, self._activation = (gate_up, down), activation
        self.uses_meta_device = down.quantizes_on_load  # to vLLM, "takes 16-bit weights"
        self._is_dummy = loads_dummy_weights()

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        inner, parts = intermediate_size_per_partition, 2 if self.moe.is_act_and_mul else 1
        is_whole = parts == 1 and inner == self.moe.intermediate_size
        shares = {
            "w13_": Share(
                (num_experts, parts * inner, hidden_size), hidden_size, [] if is_whole else [inner]
            ),
            "w2_": Share((num_experts, hidden_size, inner), self.moe.intermediate_size, []),
        }
        self.weights, layout = {}, _GptOssLayout() if is_of_gpt_oss(layer) else _ExpertsLayout()
        for plan, (stem, share) in zip(self.plans, shares.items(), strict=True):
            self.weights[stem] = LayerWeight(layer, layout, plan, share, stem)
            self.weights[stem].rows_may_move = is_of_gpt_oss(layer)
            if self.moe.has_bias:
                bias: Any = Parameter(torch.zeros(share.shape[:2], dtype=params_dtype), False)
                bias.weight_loader = layout.bias_loader(attributes["weight_loader"])
                layer.register_parameter(f"{stem}bias", bias)
        if _is_interleaved(self.moe):
            layer.load_weights = partial(_load_interleaved, layer.load_weights, layer.layer_name)

    def process_weights_after_loading(self, layer: Any) -> None:
        for weight in self.weights.values():
            weight.finish(self._is_dummy)
        keep_loaders_on_reload(layer)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """It describes scales to vLLM's own kernels, none of which runs."""

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: object = None,
        shared_experts_input: Tensor | None = None,
    ) -> Tensor:
        gate_up, down = self.weights["w13_"], self.weights["w2_"]
        return fused_moe(
            x,
            gate_up.quantized(layer),
            down.quantized(layer),
            topk_ids if topk_ids.dtype in INDEX_DTYPES else topk_ids.long(),  # a model's own router
            topk_weights,
            gate_up_bias=getattr(layer, "w13_bias", None),
            down_bias=getattr(layer, "w2_bias", None),
            activation=self._activation,
            recipe=(gate_up.recipe, down.recipe),
            expert_map=layer.expert_map,
            gate_up_input_scale=gate_up.input_scale(layer),
            down_input_scale=down.input_scale(layer),
            weigh_input=layer.apply_router_weight_on_input,
        )


def is_of_gpt_oss(layer: Any) -> bool:
    return type(layer).__name__ == "GptOssRoutedExperts"


def _unsupported_options(layer: Any, gate_up: LayerPlan) -> list[str]:
    moe, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    options = [f"{name}={getattr(moe, name)}" for name in _UNSUPPORTED_FIELDS if getattr(moe, name)]
    if _is_interleaved(moe) and parallel.tp_size > 1 and not is_of_gpt_oss(layer):
        # vLLM cuts each half of the rows for itself, which parts them from their columns of down.
        options.append("activation=swigluoai under tensor parallel without expert parallel")
    if moe.moe_backend != "auto":
        options.append(f"moe_backend={moe.moe_backend}")
    has_own_exchange = parallel.use_all2all_kernels and not parallel.use_ag_rs_all2all_kernels
    if has_own_exchange or parallel.use_passthrough_all2all:
        options.append(f"all2all_backend={parallel.all2all_backend}")
    if layer.expert_map_manager.num_fused_shared_experts:
        options.append("fused shared experts")
    block = gate_up.recipe.weight_block
    is_ragged = isinstance(block, tuple) and moe.intermediate_size % block[0]
    has_halves = moe.is_act_and_mul and not is_of_gpt_oss(layer)
    if is_ragged and has_halves and not gate_up.quantizes_on_load:
        # vLLM halves the scales of a gate and up that are stored as one, wherever a block ends.
        options.append(f"blocks of {block} on an intermediate size of {moe.intermediate_size}")
    return options


def _is_interleaved(moe: Any) -> bool:
    return bool(moe.activation.value == "swigluoai")


def _load_interleaved(
    load: Callable[..., Any], layer_name: str, weights: Iterable[tuple[str, Tensor]]
) -> Any:
    """Only their names tell a gate and an up from the two halves of one interleaved matrix."""

    def checked() -> Iterator[tuple[str, Tensor]]:
        for name, weight in weights:
            if {"gate_proj", "up_proj", "w1", "w3"} & set(name.split(".")):
                raise ValueError(
                    f"{layer_name} has activation=swigluoai, so its gate and up must be stored as "
                    f"one matrix with their rows in turn; got {name}."
                )
            yield name, weight

    return load(checked())


class _ExpertsLayout:
    """A part's key is its expert's id among all ranks, and vLLM's name for its projection."""

    projections = _PROJECTIONS

    def loader(self, layer: Any, receive: Receive) -> Callable[..., object]:
        def load(
            param: Parameter,
            loaded_weight: Tensor,
            weight_name: str,
            shard_id: str,
            expert_id: int,
            return_success: bool = False,
        ) -> bool:
            if shard_id not in self.projections:
                raise ValueError(
                    f"{layer.layer_name} is loaded in a way that fp8kit cannot follow, as "
                    f"shard {shard_id!r}."
                )
            is_local: bool = layer.expert_map_manager.map_global_to_local(expert_id) >= 0
            if is_local:
                receive(param, loaded_weight, (expert_id, shard_id))
            return is_local

        load.supports_moe_loading = True  # type: ignore[attr-defined]
        return load

    def bias_loader(self, load: Callable[..., object]) -> Callable[..., object]:
        return load

    def place(self, layer: Any, target: Tensor, source: Tensor, key: Any) -> None:
        """vLLM cuts a matrix along K only if it takes it for a weight."""
        view: Any = Parameter(target, requires_grad=False)
        view.quant_method = "channel"
        kind = "weight_scale" if source.shape[1] == target.shape[2] else "weight"
        layer.weight_loader(view, source, kind, shard_id=key[1], expert_id=key[0])

    def describe(self, layer: Any, key: Any = None) -> str:
        names = self.projections | ({} if layer.moe_config.is_act_and_mul else {"w1": "up"})
        part = "" if key is None else f" (expert {key[0]}, {names[key[1]]})"
        return f"{layer.layer_name}{part}"


class _GptOssLayout(_ExpertsLayout):
    """The rows of gate and up lie in turn, whether they are stored so or apart."""

    projections = _PROJECTIONS | {"w13": "gate and up"}

    def bias_loader(self, load: Callable[..., object]) -> Callable[..., object]:
        def load_bias(
            param: Parameter, loaded_weight: Tensor, weight_name: str, shard_id: str, **more: Any
        ) -> object:
            view, shard_id = _rows_of_shard(param.data, shard_id)
            return load(view, loaded_weight, weight_name, shard_id, **more)

        return load_bias

    def place(self, layer: Any, target: Tensor, source: Tensor, key: Any) -> None:
        """Its loader takes a matrix as [K, N], and would leave the rest of a larger target."""
        view, shard = _rows_of_shard(target, key[1])
        ranks = 1 if shard == "gpt_oss_w2" else layer.moe_config.moe_parallel_config.tp_size
        if len(source) != (rows := view.shape[1] * ranks):
            raise ValueError(
                f"{self.describe(layer, key)} must have {rows} rows; got {len(source)}."
            )
        layer.weight_loader(view, source.T, "weight", shard_id=shard, expert_id=key[0])


def _rows_of_shard(stack: Tensor, shard: str) -> tuple[Parameter, str]:
    """With the name that vLLM's gpt-oss has for it."""
    if shard in ("w1", "w3"):
        stack = stack[:, int(shard == "w3") :: 2]
    return Parameter(stack, requires_grad=False), "gpt_oss_w2" if shard == "w2" else "gpt_oss_w13"

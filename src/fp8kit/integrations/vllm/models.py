"""Where one of vLLM's models handles a tensor itself, before any hook of a method is asked.

Each wrapper changes only what is bound for one of our layers.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from fp8kit.integrations.patching import wrap
from fp8kit.integrations.vllm.linear import Fp8KitLinearMethod
from fp8kit.integrations.vllm.moe import Fp8KitMoEMethod
from fp8kit.integrations.vllm.stacks import ExpertTensor, load_experts
from fp8kit.integrations.vllm.streams import Stream

Load = Callable[[Any, Stream], set[str]]

_FUSED_SCALE = re.compile(r"(.*\.query_key_value)\.weight_scale(_inv)?")
_QUERY_OR_KEY_SCALE = re.compile(r"(.*)\.([qk])_proj\.weight_scale(_inv)?")


def wrap_imported_models() -> None:
    """A model that is being built has been imported."""
    wrappers: list[tuple[str, str, str, Callable[..., Any]]] = [
        ("models.bloom", "BloomModel", "load_weights", _load_fused_heads),
        ("models.falcon", "FalconModel", "load_weights", _load_fused_heads),
        ("models.gpt_oss", "GptOssForCausalLM", "load_weights", _load_with_stacks),
        ("models.llama4", "Llama4ForCausalLM", "load_weights", _load_llama4),
        ("layers.quantization.dequant_linear", "DequantLinearMethod", "wrap", _decode_unless_ours),
    ]
    for module, name, method, wrapper in wrappers:
        if owner := getattr(sys.modules.get(f"vllm.model_executor.{module}"), name, None):
            wrap(owner, method, wrapper)


def _decode_unless_ours(original: Callable[..., bool], owner: type, layer: Any) -> bool:
    """It would look for the scales in our empty parameters. Now it builds a 16-bit layer."""
    return not isinstance(layer.quant_method, Fp8KitLinearMethod) and original(owner, layer)


def _load_fused_heads(original: Load, model: Any, weights: Stream) -> set[str]:
    """It sorts the rows of each head's q, k and v, and of whatever bears a like name."""

    def by_row(name: str, tensor: Tensor) -> Tensor:
        match = _FUSED_SCALE.fullmatch(name)
        if match is None or (layer := _layer(model, match[1], Fp8KitLinearMethod)) is None:
            return tensor
        rows = (layer.total_num_heads + 2 * layer.total_num_kv_heads) * layer.head_size
        return _movable_scale(layer, name, tensor, rows)

    return original(model, ((name, by_row(name, tensor)) for name, tensor in weights))


def _load_llama4(original: Load, model: Any, weights: Stream) -> set[str]:
    """It reorders the rows within each head of q and k, and of their scales under one name."""

    def by_row(name: str, tensor: Tensor) -> Tensor:
        match = _QUERY_OR_KEY_SCALE.fullmatch(name)
        layer = match and _layer(model, f"{match[1]}.qkv_proj", Fp8KitLinearMethod)
        if match is None or layer is None:
            return tensor
        heads = layer.total_num_heads if match[2] == "q" else layer.total_num_kv_heads
        tensor = _movable_scale(layer, name, tensor, heads * layer.head_size)
        if match[3]:
            _, tensor = model.permute_qk_weight_for_rotary(name.removesuffix("_inv"), tensor)
        return tensor

    return _load_with_stacks(original, model, ((n, by_row(n, tensor)) for n, tensor in weights))


def _load_with_stacks(original: Load, model: Any, weights: Stream) -> set[str]:
    """It would cut a stack of experts for vLLM's own kernels."""
    loaded: set[str] = set()

    def others() -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            stored = ExpertTensor.named(name)
            path = stored and f"{stored.experts}.routed_experts"
            if stored and path and (layer := _layer(model, path, Fp8KitMoEMethod)):
                loaded.add(f"{path}.{load_experts(layer, stored, tensor)}")
            else:
                yield name, tensor

    return original(model, others()) | loaded


def _movable_scale(layer: Any, name: str, scale: Tensor, rows: int) -> Tensor:
    method: Fp8KitLinearMethod = layer.quant_method
    return method.weight.movable_scale(name, scale, rows)


def _layer(model: Any, path: str, method: type) -> Any:
    try:
        layer = model.get_submodule(path)
    except AttributeError:  # as in another stage of a pipeline
        return None
    return layer if isinstance(getattr(layer, "quant_method", None), method) else None

"""fp8kit in transformers' table of quantisers, under a name that no checkpoint has."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from fp8kit.checkpoints import Checkpoint
from fp8kit.devices import fp8_dtype
from fp8kit.integrations.accelerate import device_hook
from fp8kit.integrations.transformers.library import QUANT_METHOD
from fp8kit.integrations.transformers.pretrained.llama4_layers import unstack_experts
from fp8kit.integrations.transformers.pretrained.placement import LazyTensor, Placement
from fp8kit.integrations.transformers.pretrained.stored_layers import frozen_weights
from fp8kit.models import libraries
from fp8kit.nn.frozen.module import FrozenModule
from fp8kit.nn.frozen.state import keys_of


@dataclass
class Request:
    """One call's checkpoint. The quantiser fills in the rest once the model is built."""

    checkpoint: Checkpoint
    key_mapping: Any = None
    stacks_experts: bool = False  # even if the checkpoint was saved from a module for each
    has_unstacked_experts: bool = False
    state: dict[str, LazyTensor] = field(default_factory=dict)
    dequantized: list[str] = field(default_factory=list)


@register_quantization_config(QUANT_METHOD)
class Fp8kitConfig(QuantizationConfigMixin):
    """`convention` is that of the checkpoint which the model came from."""

    def __init__(
        self, convention: str | None = None, request: Request | None = None, **_: object
    ) -> None:
        self.quant_method, self.convention, self.request = QUANT_METHOD, convention, request


@register_quantizer(QUANT_METHOD)
class Fp8kitQuantizer(HfQuantizer):
    """A loaded model keeps it as `hf_quantizer`, with the checkpoint's `folder` and `kv_scales`."""

    is_trainable = True  # with adapters; transformers refuses a quantised model without them
    is_compileable = True

    def __init__(self, quantization_config: Fp8kitConfig, **_: object) -> None:
        super().__init__(quantization_config, pre_quantized=True)
        request = quantization_config.request
        del quantization_config.request  # the model's config, which holds it, is copied and printed
        if request is None:
            raise ValueError(f"quant_method {QUANT_METHOD!r} is only for fp8kit.from_pretrained.")
        checkpoint, self._request = request.checkpoint, request
        self.folder: Path = checkpoint.folder.absolute()
        self.kv_scales: dict[str, Tensor] = {
            name: checkpoint.read(name) for name in checkpoint.kv_scales
        }

    def is_serializable(self) -> bool:
        return True  # or transformers would refuse before us, without saying what to do

    def update_weight_conversions(self, *_: object) -> list[Any]:
        """None is left to do, because the request's state has the model's own keys."""
        return []

    def _process_model_before_weight_loading(
        self, model: Any, device_map: Any = None, **_: object
    ) -> None:
        request, dtype = self._request, fp8_dtype(_main_device(device_map))
        if not request.stacks_experts:
            request.has_unstacked_experts = unstack_experts(model, request.checkpoint)
        with torch.device("cpu"):  # transformers has made meta the default
            placement = Placement(model, request.checkpoint, dtype, request.key_mapping)
        request.state.update(placement.state)
        request.dequantized = placement.dequantized
        self._hiding = model.register_state_dict_post_hook(_hide_records)

    def _process_model_after_weight_loading(self, model: Any, **_: object) -> None:
        self._hiding.remove()
        del self._request, self._hiding
        model._weight_conversions = None  # for a later save: the architecture's own
        for module in [each for each in model.modules() if isinstance(each, FrozenModule)]:
            module.fit_to_card()
            for name in module.weight_names:
                # transformers makes every float parameter that it loads trainable.
                module.get_parameter(keys_of(name).data).requires_grad_(False)
        _tie_on_disk(model)
        libraries.guard(model)


def _hide_records(model: Any, state: dict[str, Any], prefix: str, _: object) -> None:
    """The layers have their recipes already, and transformers would miss these entries."""
    for key in frozen_weights(model):
        state.pop(prefix + key, None)


def _tie_on_disk(model: Any) -> None:
    """transformers lists an offloaded weight under both its names only if it read the files."""
    for pair in model.all_tied_weights_keys.items():
        for key, other in (pair, pair[::-1]):
            hook = device_hook(model.get_submodule(key.rpartition(".")[0]))
            weights: Any = getattr(hook, "weights_map", None)
            index = weights.dataset.index if hasattr(weights, "dataset") else {}
            if other in index:
                index.setdefault(key, index[other])


def _main_device(device_map: Any) -> torch.device | str | int | None:
    """Where offloaded layers run too. Without a map, a model is about to move to the GPU."""
    if not isinstance(device_map, dict):
        return None
    return next((each for each in device_map.values() if str(each) not in ("cpu", "disk")), "cpu")

"""The experts of gpt-oss and Llama 4, from each form on disk to one matrix at a time.

A stack lies as [E, K, N], but for MXFP4's blocks. One expert's own layer lies as [N, K].
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fp8kit.checkpoints.packing import check_blocks
from fp8kit.integrations.vllm.moe import is_of_gpt_oss

# vLLM's multimodal Llama 4 has given ModelOpt's scales its own names by now.
_NAME = re.compile(
    r"(?P<experts>.*\.experts)\.(?:routed_experts\.)?(?:(?P<expert>\d+)\.|(?P<own>w13|w2)_(?=\w+_scale))?"
    r"(?(own)|(?P<projection>(?:gate_up|gate|up|down)_proj)(?:[._]|$))(?P<kind>\w*)"
)
_PROJECTIONS = {"w13": "gate_up_proj", "w2": "down_proj"}
_SHARDS = {
    "gate_proj": ["w1"],
    "up_proj": ["w3"],
    "gate_up_proj": ["w1", "w3"],
    "down_proj": ["w2"],
}
_GPT_OSS_SHARDS = _SHARDS | {"gate_up_proj": ["w13"]}
_KINDS = {
    "": "weight",
    "blocks": "weight",
    "scale": "weight_scale",
    "scales": "weight_scale",
    "scale_inv": "weight_scale_inv",
}


class ExpertTensor(NamedTuple):
    name: str
    experts: str  # the module
    expert: int | None  # None for a stack
    projection: str
    kind: str

    @classmethod
    def named(cls, name: str) -> ExpertTensor | None:
        if (match := _NAME.fullmatch(name)) is None:
            return None
        expert = None if match["expert"] is None else int(match["expert"])
        projection = match["projection"] or _PROJECTIONS[match["own"]]
        return cls(name, match["experts"], expert, projection, match["kind"])


def load_experts(layer: Any, stored: ExpertTensor, tensor: Tensor) -> str:
    """Gives the name of the parameter that took it."""
    kind, count = _KINDS.get(stored.kind, stored.kind), layer.moe_config.num_experts
    target = ("w2_" if stored.projection == "down_proj" else "w13_") + kind
    parameter = getattr(layer, target, None)
    if not hasattr(parameter, "weight_loader") or (stored.expert or 0) >= count:
        raise ValueError(f"{layer.layer_name} has no place for {stored.name}.")
    assert parameter is not None
    if stored.expert is None:
        matrices = dict(enumerate(_unstacked(stored, tensor, count)))
    else:
        matrices = {stored.expert: tensor}
    shards = (_GPT_OSS_SHARDS if is_of_gpt_oss(layer) else _SHARDS)[stored.projection]
    for expert, matrix in matrices.items():
        parts = [matrix] * len(shards) if matrix.numel() == 1 else matrix.chunk(len(shards))
        if len(parts) != len(shards):
            raise ValueError(f"{stored.name} has no halves; got shape {tuple(tensor.shape)}.")
        for shard, part in zip(shards, parts, strict=True):
            parameter.weight_loader(parameter, part, target, shard_id=shard, expert_id=expert)
    return target


def _unstacked(stored: ExpertTensor, tensor: Tensor, count: int) -> Sequence[Tensor]:
    is_scale = "scale" in stored.kind
    if is_scale and tensor.numel() in (1, count):
        return tensor.flatten().expand(count).unbind()
    if stored.kind == "blocks":
        check_blocks(stored.name, tensor.shape)
        tensor = tensor.flatten(2)
    # Which way a scale of fewer axes runs cannot be told where K and N are equal.
    axes = 2 if stored.kind == "bias" else 3
    if tensor.ndim != axes or len(tensor) != count:
        raise ValueError(
            f"{stored.name} must have {axes} axes, the first for its {count} experts; "
            f"got shape {tuple(tensor.shape)}."
        )
    return (tensor if stored.kind in ("bias", "blocks", "scales") else tensor.mT).unbind()

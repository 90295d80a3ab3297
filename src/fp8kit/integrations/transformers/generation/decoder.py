"""A decoder's layers in few launches: norms and gates end in quantisers, and projections that
share an input multiply together. It reads the model's weights on every call, and copies none."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8kit.backends.attention import HeadNorms
from fp8kit.integrations.transformers.generation.families import Family
from fp8kit.models.libraries import class_name
from fp8kit.nn import Linear
from fp8kit.ops.attention.rotary import embed_positions
from fp8kit.ops.gemm.joined import joined_gemm
from fp8kit.ops.quantize.fused import add_rms_norm_quantize, rms_norm_quantize, silu_mul_quantize
from fp8kit.tensor import QTensor

# From a layer's number, q, k and v of [tokens, heads, D] and attention's options, to its result.
Attend = Callable[[int, Tensor, Tensor, Tensor, dict[str, Any]], Tensor]

_SILU_CLASSES = ("torch.SiLU", "transformers.SiLUActivation")
_CHANGING_ANGLES = ("dynamic", "longrope")


class Decoder:
    """States are matrices here, with a row for each token."""

    def __init__(self, module: Any, family: Family) -> None:
        self.module, self.family, self.dtype = module, family, module.embed_tokens.weight.dtype
        self.layers = list(module.layers)[: module.config.num_hidden_layers]
        self.kinds = (
            module.config.layer_types if family.angles == "by type" else [None] * len(self.layers)
        )

    @property
    def has_fixed_angles(self) -> bool:
        """Others depend on the length, which the rotary module reads from the device."""
        types = str(self.module.rotary_emb.rope_type)
        return self.family.fixed_angles and not any(each in types for each in _CHANGING_ANGLES)

    def embed(self, tokens: Tensor) -> Tensor:
        states: Tensor = self.module.embed_tokens(tokens)
        return states

    def angles(self, positions: Tensor) -> list[Tensor]:
        """For each kind of layer, the cosines and then the sines, with a row for each token."""
        like, found = positions.new_empty(0, dtype=self.dtype), []
        for kind in dict.fromkeys(self.kinds):
            for each in self.module.rotary_emb(like, positions, *filter(None, [kind])):
                half = each.shape[2] // (1 if self.family.angles == "once" else 2)
                found.append(each.flatten(0, 1)[:, :half])
        return found

    def run(
        self,
        states: Tensor,
        angles: Sequence[Tensor],
        attend: Attend,
        numbers: Sequence[int] | None = None,
    ) -> Tensor:
        """From embeddings to the last hidden states, both [B, S, hidden]."""
        shape, kinds = states.shape, list(dict.fromkeys(self.kinds))
        states, residual = states.flatten(0, 1), None
        for number in range(len(self.layers)) if numbers is None else numbers:
            own = angles[2 * kinds.index(self.kinds[number]) :][:2]
            states, residual = self._layer(number, states, residual, own, attend)
        norm = self.module.final_layernorm if self.family.layout == "parallel" else self.module.norm
        normed, _ = self._norm(norm, states, residual, ())
        assert isinstance(normed, Tensor)
        return normed.view(shape)

    def _layer(
        self,
        number: int,
        states: Tensor,
        residual: Tensor | None,
        angles: Sequence[Tensor],
        attend: Attend,
    ) -> tuple[Tensor, Tensor]:
        """What it adds, and the stream to which that is not yet added."""
        layer, layout = self.layers[number], self.family.layout
        projections = _children(layer.self_attn, ("qkv_proj",), ("q_proj", "k_proj", "v_proj"))
        x, residual = self._norm(layer.input_layernorm, states, residual, projections)
        states = self._attention(number, self._project(projections, x), angles, attend)
        if layout == "parallel":
            return states + layer.mlp(x), residual

        norm, gates = layer.post_attention_layernorm, _gates(layer.mlp)
        if layout == "sandwich":
            states, norm = self._float_norm(norm, states), layer.pre_feedforward_layernorm
        x, residual = self._norm(norm, states, residual, gates)
        states = self._gated(layer.mlp, self._project(gates, x)) if gates else _call(layer.mlp, x)
        if layout == "sandwich":
            states = self._float_norm(layer.post_feedforward_layernorm, states)
        return states, residual

    def _attention(
        self, number: int, qkv: Tensor, angles: Sequence[Tensor], attend: Attend
    ) -> Tensor:
        module, config, norms = self.layers[number].self_attn, self.module.config, None
        heads = config.num_attention_heads
        turned = heads + config.num_key_value_heads
        qkv = qkv.unflatten(1, (-1, module.head_dim))
        if hasattr(module, "q_norm"):
            weights = self._weight(module.q_norm), self._weight(module.k_norm)
            norms = HeadNorms(*weights, heads, _eps(module.q_norm))
        qk = embed_positions(qkv[:, :turned], angles[0], angles[1], norms)
        options = {
            "scale": module.scaling,
            "softcap": module.attn_logit_softcapping if self.family.caps_scores else None,
            "sinks": getattr(module, "sinks", None),
        }
        result = attend(number, qk[:, :heads], qk[:, heads:], qkv[:, turned:], options)
        output: Tensor = _children(module, ("o_proj",), ("dense",))[0](result.flatten(1))
        return output

    def _gated(self, mlp: Any, gate_up: Tensor) -> Tensor:
        activation = _children(mlp, ("act_fn",), ("activation_fn",))[0]
        if class_name(type(activation)) in _SILU_CLASSES and (
            how := self._shared_input([mlp.down_proj])
        ):
            inner: Tensor | QTensor = silu_mul_quantize(gate_up, **how)
        else:
            gate, up = gate_up.chunk(2, 1)
            inner = activation(gate) * up
        output: Tensor = mlp.down_proj(inner)
        return output

    def _norm(
        self, norm: Any, states: Tensor, residual: Tensor | None, readers: Sequence[Any]
    ) -> tuple[Tensor | QTensor, Tensor]:
        """Of the sum, as `readers` multiply it; and that sum."""
        if not (is_rms_norm(norm) and (how := self._shared_input(readers))):
            total = states if residual is None else states + residual
            return self._float_norm(norm, total), total
        if residual is None:
            return rms_norm_quantize(states, self._weight(norm), eps=_eps(norm), **how), states
        return add_rms_norm_quantize(states, residual, self._weight(norm), eps=_eps(norm), **how)

    def _float_norm(self, norm: Any, x: Tensor) -> Tensor:
        if not is_rms_norm(norm) or (weight := self._weight(norm)).dtype != x.dtype:
            normed: Tensor = norm(x)
            return normed
        return torch.nn.functional.rms_norm(x, x.shape[1:], weight, _eps(norm))

    def _weight(self, norm: Any) -> Tensor:
        weight: Tensor = norm.weight.float() + 1 if self.family.adds_one else norm.weight
        return weight

    def _shared_input(self, layers: Sequence[Any]) -> dict[str, Any] | None:
        """How a fused quantiser can make the input of all these layers, if one can."""
        if not layers or any(type(each) is not Linear for each in layers):
            return None
        (block, pow2, limit, *rest), *others = {
            (
                each.recipe.input_block,
                each.recipe.pow2,
                each.recipe.amax_limit,
                each.input_scale,
                each.compute_dtype,
                each.weight_data.dtype,
                each.recipe.scale_dtype,
            )
            for each in layers
        }
        is_dynamic = limit is None and rest[0] is None and rest[1] == self.dtype
        is_by_token = block == "row" or (isinstance(block, tuple) and block[0] == 1)
        if others or not (is_dynamic and is_by_token):
            return None
        return {"dtype": rest[2], "block": block, "pow2": pow2, "scale_dtype": rest[3]}

    def _project(self, layers: Sequence[Any], x: Tensor | QTensor) -> Tensor:
        if isinstance(x, QTensor) and layers[1:] and all(each.bias is None for each in layers):
            return joined_gemm(x, [each.qweight for each in layers], self.dtype)
        products: list[Tensor] = [each(x) for each in layers]
        return torch.cat(products, 1) if layers[1:] else products[0]


def _children(module: Any, *choices: tuple[str, ...]) -> list[Any]:
    """Those of the first set of names that it has."""
    names = next((each for each in choices if each[0] in module._modules), ())
    return [module._modules[name] for name in names]


def _gates(mlp: Any) -> list[Any]:
    is_own = class_name(type(mlp)).startswith("transformers.")
    return _children(mlp, ("gate_up_proj",), ("gate_proj", "up_proj")) if is_own else []


def _call(mlp: Any, x: Any) -> Tensor:
    """gpt-oss also returns its router's scores."""
    result = mlp(x[None])
    states: Tensor = result[0] if isinstance(result, tuple) else result
    return states[0]


def is_rms_norm(norm: Any) -> bool:
    name = class_name(type(norm))
    return name.startswith("transformers.") and name.endswith("RMSNorm")


def _eps(norm: Any) -> float:
    return float(norm.eps if hasattr(norm, "eps") else norm.variance_epsilon)

"""What plain transformers needs to be told of a checkpoint, to read it rightly or to refuse it.

`dequantize` in the config makes it decode the weights as it loads them. That is set for encoders,
encoder-decoders such as T5 and Whisper, sentence-transformers models and a tied FP8 head, and under
`fp8` for layers that transformers has no FP8 class for. Layers that are left out are listed under
each name that its classes give them, so `AutoModel` and the class with a head both load.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from torch.nn import Linear, Module
from transformers import PreTrainedModel
from transformers.quantizers.quantizers_utils import should_convert_module

from fp8kit.checkpoints import CheckpointWriter
from fp8kit.checkpoints.file_names import MODULES
from fp8kit.integrations.transformers.experts.llama4 import is_llama4_stack
from fp8kit.integrations.transformers.pretrained.llama4_layers import (
    STACKED_KEY,
    layer_names,
    writes_layers,
)
from fp8kit.models.layer_kinds import (
    holds_experts,
    is_linear,
    replaced_class,
    was_transposed_linear,
)
from fp8kit.models.libraries import is_instance

_SEPARATE_EXPERTS = "transformers.SequentialLlama4TextExperts"
_ATTENTION = "transformers.Llama4TextAttention"


def describe_layers(writer: CheckpointWriter, model: Any, owners: Mapping[str, str]) -> None:
    """`owners` has the name in `model` of the module that each written FP8 layer belongs to."""
    modules = dict(model.named_modules(remove_duplicate=False))
    quantized = {name: modules[name] for name in owners.values() if name in modules}
    left = [
        name
        for name, module in modules.items()
        if name not in quantized and (is_linear(module) or holds_experts(module))
    ]
    has_fp8_stacks = any(map(is_llama4_stack, quantized.values()))
    if writes_layers(writer.convention, has_fp8_stacks):
        stacks = [name for name in left if is_llama4_stack(modules[name])]
        left += [layer for name in stacks for layer in layer_names(name, modules[name])]
    for name in left:
        writer.leave(name)
    roots = [f"{name}." for name, each in modules.items() if isinstance(each, PreTrainedModel)]
    for stored, name in [*owners.items(), *zip(left, left, strict=True)]:
        if name in quantized and is_llama4_stack(quantized[name]):  # others have a module for each
            name = ".".join([name, *stored.split(".")[-2:]])
        writer.add_aliases(stored, _names_in_other_classes(name, roots, model.base_model_prefix))

    if any(map(was_transposed_linear, quantized.values())):
        writer.refusals.stop_all("no convention covers Conv1D")
    if _is_permuted_apart(writer, modules, owners):
        writer.refusals.stop_all("vLLM would part Llama 4's queries and keys from their scales")
    _describe_llama4(writer, modules.values(), has_fp8_stacks)
    if writer.convention == "fp8":
        must_decode = not all(_has_fp8_layer(model, *each) for each in quantized.items())
    else:
        must_decode = _is_called_in_parts(model) or (writer.folder / MODULES).exists()
    writer.contents.dequantize_on_load |= must_decode or _has_tied_head(model, quantized)
    writer.refusals.stop_transformers(_misreading_of_mx(writer, quantized, owners))


def _misreading_of_mx(
    writer: CheckpointWriter, quantized: Mapping[str, Module], owners: Mapping[str, str]
) -> str | None:
    schemes = writer.contents.layers
    layers = [name for each in schemes if each.recipe.microscaling for name in schemes[each]]
    for module in (quantized.get(owners.get(name, "")) for name in layers):
        if module is not None and not (is_linear(module) or is_llama4_stack(module)):
            return "it would take the bytes of the experts' MX scales for their values"
    is_mixed = len({each.recipe.microscaling for each in schemes}) > 1
    if is_mixed and writer.contents.dequantize_on_load:
        return "it would decode MXFP8 layers and others in the same way"
    return None


def _names_in_other_classes(name: str, roots: list[str], base_prefix: str) -> set[str]:
    """One checkpoint loads with a head or without, and as any of its parts, such as the text's."""
    bare = {name.removeprefix(root) for root in roots if name.startswith(root)} | {name}
    return bare | {f"{base_prefix}.{each}" for each in bare if not each.startswith(base_prefix)}


def _describe_llama4(
    writer: CheckpointWriter, modules: Iterable[Module], has_fp8_stacks: bool
) -> None:
    if has_fp8_stacks:
        writer.own_settings[STACKED_KEY] = True
    is_separate = any(is_instance(each, _SEPARATE_EXPERTS) for each in modules)
    if (has_fp8_stacks or is_separate) and writer.convention != "compressed-tensors":
        writer.refusals.stop_transformers(
            "it finds Llama 4's FP8 experts only under compressed-tensors"
        )


def _is_permuted_apart(
    writer: CheckpointWriter, modules: Mapping[str, Any], owners: Mapping[str, str]
) -> bool:
    """vLLM reorders the rows in each head of Llama 4's queries and keys.

    Their scales follow only if each row has its own, under compressed-tensors' name for them.
    """
    for scheme, layers in writer.contents.layers.items():
        block = scheme.recipe.weight_block
        if isinstance(block, tuple) and (block[0], writer.convention) != (1, "compressed-tensors"):
            for layer in layers:
                path, _, name = owners.get(layer, "").rpartition(".")
                parent = modules.get(path)
                is_reordered = name in ("q_proj", "k_proj") and is_instance(parent, _ATTENTION)
                if is_reordered and block[0] % modules[path].head_dim:
                    return True
    return False


def _is_called_in_parts(model: Any) -> bool:
    """compressed-tensors decodes the weights when the whole model is first called.

    `generate` calls an encoder before that, and sentence-transformers and CLIP never do call it.
    """
    return bool(model.config.is_encoder_decoder or not model.can_generate())


def _has_fp8_layer(model: Any, name: str, module: Module) -> bool:
    """On a GPU it drops the scales of any layer that it does not replace with one of its own."""
    if not should_convert_module(name, list(model._keep_in_fp32_modules or ())):
        return False
    if is_linear(module):
        return replaced_class(module) is Linear
    return name.endswith(".experts")


def _has_tied_head(model: Any, quantized: Mapping[str, Module]) -> bool:
    """It cannot compare an FP8 head with the embedding, which it does before it ties them."""
    head = model.get_output_embeddings()
    configs = (model.config, model.config.get_text_config())
    is_tied = any(getattr(each, "tie_word_embeddings", False) for each in configs)
    return is_tied and head in quantized.values()

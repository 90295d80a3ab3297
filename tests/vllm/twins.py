"""A random checkpoint of an architecture, and its twin in transformers, which owes fp8kit nothing.

The twin holds the checkpoint's values as floats, and rounds the input of each FP8 product.
"""

import json
import re

import torch
from safetensors.torch import load_file, save_file
from stored import Checkpoint, random_fp4
from torch.overrides import TorchFunctionMode

PRODUCTS = {"linear", "bmm", "matmul", "__matmul__"}


def rewrite(folder, settings, change):
    """`change` gives the tensors that take the place of each."""
    if settings is not None:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        tensors |= change(name, tensor.clone())
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def as_stack(checkpoint, name, experts, rows, columns):
    """[E, K, N], with ModelOpt's names. One scale for a tensor serves all of its experts."""
    checkpoint.add(name, experts * rows, columns)
    tensors = {}
    for stored, tensor in tensors_of(checkpoint, name).items():
        if tensor.numel() > 1:
            tensor = tensor.unflatten(0, (experts, -1)).mT.contiguous()
        kind = stored.rpartition(".")[2]
        tensors[name if kind == "weight" else f"{name}_{kind}"] = tensor
    return tensors, checkpoint.values[name].view(experts, rows, columns).mT


def as_layers(checkpoint, name, experts, rows, columns, interleaved=False, apart=True):
    """A stack that is stored with layers for each expert."""
    parent, _, projection = name.rpartition(".")
    parts = ["gate_proj", "up_proj"] if projection == "gate_up_proj" and apart else [projection]
    tensors, values = {}, []
    for expert in range(experts):
        names = [f"{parent}.{expert}.{part}" for part in parts]
        for each in names:
            checkpoint.add(each, rows // len(parts), columns)
            tensors |= tensors_of(checkpoint, each)
        halves = [checkpoint.values[each] for each in names]
        values.append(torch.stack(halves, int(interleaved)).flatten(0, 1).T)
    return tensors, torch.stack(values)


def random_stack(name, experts, rows, columns):
    """In MXFP4 as gpt-oss stores it, and its values as [E, K, N]."""
    blocks, values = random_fp4(experts, rows, columns // 32, 32)
    scales = torch.randint(119, 124, blocks.shape[:-1], dtype=torch.uint8)
    values = values * 2.0 ** (scales[..., None] - 127.0)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, values.flatten(2).mT


def biases_apart(parts, name, tensor):
    """From gpt-oss's stacks to each expert's layers, of which `parts` are for gate and up."""
    parent, _, last = name.rpartition(".")
    if parts is None or not last.endswith("_proj_bias"):
        return {name: tensor}
    names = parts if last.startswith("gate_up") else ["down_proj"]
    return {
        f"{parent}.{expert}.{part}.bias": bias[first :: len(names)].clone()
        for expert, bias in enumerate(tensor)
        for first, part in enumerate(names)
    }


def tensors_of(checkpoint, layer):
    return {name: each for name, each in checkpoint.tensors.items() if name.startswith(f"{layer}.")}


class Twin(TorchFunctionMode):
    """Writes the checkpoint to `folder`, with the layers that match `stored` in `convention`.

    Those that also match `wide` take their input as it is.
    """

    def __init__(self, model, folder, convention, stored, wide="^$", stacks=as_stack):
        super().__init__()
        self.checkpoint, values = Checkpoint(convention), {}
        for name, parameter in model.requires_grad_(False).named_parameters():
            if name.endswith("bias"):
                parameter.normal_(std=0.2)

        def store(name, tensor):
            layer = name.removesuffix(".weight")
            if tensor.ndim < 2 or not re.search(stored, layer) or name.endswith("bias"):
                return {name: tensor}
            if tensor.ndim == 3:
                tensors, values[name] = stacks(self.checkpoint, name, *tensor.mT.shape)
                return tensors
            self.checkpoint.add(layer, *tensor.shape)
            values[name] = self.checkpoint.values[layer]
            return tensors_of(self.checkpoint, layer)

        for each in (folder, floats := folder / "floats"):
            model.save_pretrained(each)
        rewrite(folder, convention.config, store)
        rewrite(
            floats, None, lambda name, each: {name: values.get(name, each).float().contiguous()}
        )
        self.model = type(model).from_pretrained(floats, experts_implementation="eager")
        self.layers = {}
        for name, parameter in self.model.named_parameters():
            parameter.data, layer = parameter.data.clone(), name.removesuffix(".weight")
            if re.search(stored, layer) and not re.search(wide, layer):
                self.layers[parameter.untyped_storage().data_ptr()] = layer

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function.__name__ in PRODUCTS:
            x, weight, *others = arguments
            if layer := self.layers.get(weight.untyped_storage().data_ptr()):
                rounded = self.checkpoint.rounded(x.flatten(0, -2), self._fused_with(layer))
                arguments = rounded.nan_to_num().float().view(x.shape), weight, *others
        return function(*arguments, **keywords or {})

    def _fused_with(self, layer):
        parent, _, last = layer.rpartition(".")
        groups = ["q_proj", "k_proj", "v_proj"], ["gate_proj", "up_proj"], [last]
        return [f"{parent}.{each}" for each in next(each for each in groups if last in each)]

    def logits(self, tokens):
        with self, torch.no_grad():
            return self.model(torch.tensor([tokens]), use_cache=False).logits[0]

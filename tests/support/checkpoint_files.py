"""Checkpoints made and read with the safetensors library alone, to hold fp8kit's against."""

import json

import torch
from safetensors.torch import load_file, save_file

FP8 = torch.float8_e4m3fn
CHANNELS = {"type": "float", "num_bits": 8, "strategy": "channel", "dynamic": False}


def compressed_tensors(weights=CHANNELS, inputs=None, **more):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, **more}


def write_folder(folder, tensors, quantization_config=None, shards=1, **config):
    folder.mkdir(parents=True, exist_ok=True)
    if quantization_config is not None:
        config["quantization_config"] = quantization_config
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    if shards == 1:
        save_file(tensors, folder / "model.safetensors")
        return folder
    places = {name: f"part-{index % shards}.safetensors" for index, name in enumerate(tensors)}
    for file in set(places.values()):
        save_file({name: tensors[name] for name in places if places[name] == file}, folder / file)
    write_index(folder, places)
    return folder


def write_index(folder, places):
    index = json.dumps({"weight_map": places}, indent=2)
    (folder / "model.safetensors.index.json").write_text(index)


def stored_tensors(folder):
    return {
        name: tensor
        for file in folder.glob("*.safetensors")
        for name, tensor in load_file(file).items()
    }


def stored_config(folder):
    return json.loads((folder / "config.json").read_text())


def snapshot(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*")}

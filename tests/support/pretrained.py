"""FP8 checkpoints written by hand in each convention, beside float twins of the same values."""

import json
import re
from dataclasses import dataclass, replace

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from fp8kit import devices
from fp8kit.check.oracles import oracle
from tests.support import E4M3, assert_same
from tests.support.moe import EVERY_EXPERT, SIZES

TOKENS = torch.arange(24).view(2, 12) * 7 % 96
WHOLE = 10**6  # a block's extent that spans the axis
LAYERS = r"(_proj|\.w[123]|query|key|value|dense|fc\d|qkv|\.w[io])\.weight$"
SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
MODELS = {
    "llama": ("LlamaForCausalLM", {**SIZES, "attention_bias": True, "tie_word_embeddings": True}),
    "wide": (
        "LlamaForCausalLM",
        {**SIZES, "hidden_size": 128, "intermediate_size": 256, "head_dim": 64},
    ),
    "ragged": ("LlamaForCausalLM", {**SIZES, "hidden_size": 130, "intermediate_size": 192}),
    "mistral": ("MistralForCausalLM", SIZES),
    "mixtral": ("MixtralForCausalLM", {**SIZES, **EVERY_EXPERT}),
    "qwen3_moe": (  # expert 10 sorts before expert 2 as text
        "Qwen3MoeForCausalLM",
        {**SIZES, "moe_intermediate_size": 24, "num_experts": 11, "num_experts_per_tok": 11},
    ),
    "gpt_oss": ("GptOssForCausalLM", {**SIZES, **EVERY_EXPERT}),
    "granitemoe": ("GraniteMoeForCausalLM", {**SIZES, **EVERY_EXPERT}),
    "llama4": (
        "Llama4ForCausalLM",
        {**SIZES, "intermediate_size_mlp": 24, "num_local_experts": 2},
    ),
    "gpt2": ("GPT2LMHeadModel", {"vocab_size": 96, "n_embd": 32, "n_layer": 1, "n_head": 2}),
    "falcon": ("FalconForCausalLM", {**SMALL, "vocab_size": 96}),
    "bert": ("BertForMaskedLM", {**SMALL, "vocab_size": 96, "intermediate_size": 24}),
    "nomic": ("NomicBertModel", {**SMALL, "vocab_size": 96, "intermediate_size": 24}),
    "t5": (
        "T5ForConditionalGeneration",
        {"vocab_size": 96, "d_model": 32, "d_kv": 16, "d_ff": 24, "num_layers": 1, "num_heads": 2},
    ),
    "whisper": (
        "WhisperForConditionalGeneration",
        {
            **{"vocab_size": 96, "d_model": 24, "max_source_positions": 8, "num_mel_bins": 4},
            **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
            **{f"{side}_ffn_dim": 32 for side in ("encoder", "decoder")},
            **{f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")},
        },
    ),
}


@dataclass(frozen=True)
class Form:
    """`inputs` is the extent of an input's blocks, "static", or None. `store` shapes a scale."""

    config: dict
    block: tuple
    inputs: object
    scale_name: str = "weight_scale"
    store: object = lambda scale: scale
    input_name: str = "input_scale"


def arguments(strategy, dynamic=False, **more):
    return {"type": "float", "num_bits": 8, "strategy": strategy, "dynamic": dynamic, **more}


def compressed(weights, inputs, **more):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
        **more,
    }


def quark(weight, inputs, dynamic):
    layer = {
        "weight": {"dtype": "fp8_e4m3", "qscheme": weight, "is_dynamic": False, "ch_axis": 0},
        "input_tensors": {"dtype": "fp8_e4m3", "qscheme": inputs, "is_dynamic": dynamic},
    }
    return {"quant_method": "quark", "global_quant_config": layer, "exclude": ["lm_head"]}


def fp8(activations, **more):
    return {"quant_method": "fp8", "activation_scheme": activations, **more}


def modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"]}


def scalar(scale):
    return scale.reshape(())


TENSOR, ROW, BLOCK = (WHOLE, WHOLE), (1, WHOLE), (16, 16)
FORMS = {
    "fp8-static": Form(fp8("static"), TENSOR, "static", store=scalar),
    "fp8-static-renamed": Form(
        fp8("static"), TENSOR, "static", "weight_scale_inv", scalar, "activation_scale"
    ),
    "fp8-dynamic": Form(fp8("dynamic"), TENSOR, TENSOR, store=torch.flatten),
    "fp8-block": Form(fp8("dynamic", weight_block_size=BLOCK), BLOCK, (1, 16), "weight_scale_inv"),
    "compressed-static": Form(
        compressed(arguments("tensor"), arguments("tensor")), TENSOR, "static", store=torch.flatten
    ),
    "compressed-row": Form(
        compressed(arguments("channel"), arguments("token", True)),
        ROW,
        ROW,
        store=torch.Tensor.bfloat16,
    ),
    "compressed-weights": Form(
        compressed(arguments("block", block_structure=BLOCK), None), BLOCK, None
    ),
    "fbgemm": Form({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, ROW, ROW),
    "quark-static": Form(quark("per_tensor", "per_tensor", False), TENSOR, "static", store=scalar),
    "quark-row": Form(quark("per_channel", "per_channel", True), ROW, ROW, store=torch.flatten),
    "modelopt-static": Form(modelopt("FP8"), TENSOR, "static", store=scalar),
    "modelopt-row": Form(modelopt("FP8_PER_CHANNEL_PER_TOKEN"), ROW, ROW, store=torch.flatten),
}


def build(name, **changes):
    class_name, sizes = MODELS[name]
    model_class = getattr(transformers, class_name)
    model = model_class(model_class.config_class(**sizes | changes)).eval()
    for key, parameter in model.named_parameters():
        if key.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.02)
    return model


def random_layer(module, shape, form):
    """Its tensors, and the values that they stand for. Scales differ, so a misplaced one shows."""
    rows, cols = (torch.arange(n) // extent for n, extent in zip(shape, form.block, strict=True))
    grid = (2 ** (3 * torch.rand(int(rows[-1]) + 1, int(cols[-1]) + 1) - 12)).bfloat16().float()
    codes = (torch.randn(shape) * 40).clamp(-448, 448).to(E4M3)
    codes.view(torch.uint8)[0, :2] = torch.tensor([0x7E, 0x80])  # 448 and -0: FNUZ moves both
    tensors = {f"{module}.weight": codes, f"{module}.{form.scale_name}": form.store(grid)}
    if form.inputs == "static":
        tensors[f"{module}.{form.input_name}"] = 0.01 + torch.rand(()) / 100
    values = oracle.code_values(E4M3)[codes.view(torch.uint8).int()] * grid[rows][:, cols]
    return tensors, values.float()


class Written:
    """A checkpoint in `folder`. Change `tensors` or `config` and call `write` to spoil it."""

    def __init__(self, root, model="llama", form="compressed-row", layers=LAYERS, shards=1):
        self.form = FORMS[form] if isinstance(form, str) else form
        self.folder, self._twin, self._shards = root / "fp8", root / "float", shards
        built = build(model)
        built.save_pretrained(self._twin)
        self._class = type(built)
        self.config = json.loads((self._twin / "config.json").read_text())
        self.config["quantization_config"] = self.form.config
        values = load_file(self._twin / "model.safetensors")
        values = {key: each.clone() for key, each in values.items()}
        self.tensors = dict(values)
        for key, weight in values.items():
            if re.search(layers, key):
                module = key.removesuffix(".weight")
                tensors, values[key] = random_layer(module, weight.shape, self.form)
                self.tensors.update(tensors)
        save_file(values, self._twin / "model.safetensors")
        self.write()

    def write(self):
        self.folder.mkdir(exist_ok=True)
        (self.folder / "config.json").write_text(json.dumps(self.config))
        if self._shards == 1:
            save_file(self.tensors, self.folder / "model.safetensors")
            return self.folder
        # Dealt out in turn, so that a weight and its scale lie in different files.
        files = {
            key: f"model-{index % self._shards + 1:05}-of-{self._shards:05}.safetensors"
            for index, key in enumerate(sorted(self.tensors))
        }
        for file in set(files.values()):
            held = {key: each for key, each in self.tensors.items() if files[key] == file}
            save_file(held, self.folder / file)
        index = json.dumps({"metadata": {}, "weight_map": files})
        (self.folder / "model.safetensors.index.json").write_text(index)
        return self.folder

    def twin(self):
        """Plain transformers renames and stacks its weights."""
        return self._class.from_pretrained(self._twin)


def weight_at(model, key):
    module, _, name = key.rpartition(".")
    return getattr(model.get_submodule(module), name).detach().clone()


def assert_same_weights(model, twin):
    for key in twin.state_dict():
        assert_same(weight_at(model, key), weight_at(twin, key))


def fp8_keys(model):
    return [key for key, each in model.state_dict().items() if "float8" in str(each.dtype)]


def logits(model):
    with torch.no_grad():
        return model(TOKENS.to("cpu" if model.device.type == "meta" else model.device))[0].cpu()


def stored_tensors(folder):
    return {
        key: tensor.clone()
        for file in folder.glob("*.safetensors")
        for key, tensor in load_file(file).items()
    }


def places(layers, rest):
    others = ("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head")
    return {"model.layers": layers, **dict.fromkeys(others, rest)}


def word_tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(96)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words)


def pretend_to_be_gfx942(monkeypatch):
    """The CPU gets that card's format, and keeps its own backend."""
    monkeypatch.setattr(devices, "_cpu_row", replace(devices.architecture_of("cpu"), fnuz=True))

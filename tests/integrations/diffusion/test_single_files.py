"""ComfyUI's single files, built here to match. diffusers reads their dequantised twins."""

import json
import math

import diffusers
import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import fp8kit
from fp8kit import conversion_report, from_pretrained
from fp8kit.checkpoints import open_checkpoint
from fp8kit.integrations.diffusers import configs
from fp8kit.integrations.diffusers.stored import StoredModel
from tests.support import assert_same
from tests.support.diffusers_models import denoiser, flux, qwen_image, step

E4M3, E5M2, SD3 = torch.float8_e4m3fn, torch.float8_e5m2, diffusers.SD3Transformer2DModel
PREFIX, QKV = "model.diffusion_model.", "joint_blocks.0.x_block.attn.qkv"


def original_sd3(width=16, positions=96):
    """Under Stability's names: q, k and v are one layer, and the last shift is before its scale."""
    linear = {
        "t_embedder.mlp.0": (width, 256),
        "t_embedder.mlp.2": (width, width),
        "y_embedder.mlp.0": (width, 16),
        "y_embedder.mlp.2": (width, width),
        "context_embedder": (width, 16),
        "x_embedder.proj": (width, 4, 2, 2),
        "final_layer.linear": (16, width),
        "final_layer.adaLN_modulation.1": (2 * width, width),
        QKV: (3 * width, width),
        "joint_blocks.0.x_block.attn.proj": (width, width),
        "joint_blocks.0.x_block.mlp.fc1": (4 * width, width),
        "joint_blocks.0.x_block.mlp.fc2": (width, 4 * width),
        "joint_blocks.0.x_block.adaLN_modulation.1": (6 * width, width),
        "joint_blocks.0.context_block.attn.qkv": (3 * width, width),
        "joint_blocks.0.context_block.adaLN_modulation.1": (2 * width, width),
    }
    state = {"pos_embed": torch.randn(1, positions**2, width)}
    for name, shape in linear.items():
        state[f"{name}.weight"] = torch.randn(shape) / math.sqrt(shape[1])
        state[f"{name}.bias"] = torch.randn(shape[0]) / 4
    return state


def as_bytes(settings):
    return torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)


def in_form(state, form, dtype=E4M3, prefix="", by_row=False):
    """The file's tensors and metadata, and the floats that they stand for."""
    stored, values, layers = {}, {}, {}
    settings = {"format": str(dtype).removeprefix("torch.")}
    for name, tensor in state.items():
        module, scale = prefix + name.removesuffix(".weight"), torch.tensor(1.0)
        if is_scaled := form != "bare" and tensor.ndim == 2:
            amax = tensor.abs().amax(1, keepdim=True) if by_row else tensor.abs().amax()
            scale, layers[module] = amax / 448, settings
            stored[f"{module}.{'scale_weight' if form == 'earlier' else 'weight_scale'}"] = scale
        stored[prefix + name] = (
            (tensor / scale).to(dtype) if is_scaled or form == "bare" else tensor
        )
        values[name] = stored[prefix + name].float() * scale
    if form == "earlier":
        stored[prefix + "scaled_fp8"] = torch.empty(0, dtype=dtype)
    if form == "tensors":
        stored |= {f"{module}.comfy_quant": as_bytes(settings) for module in layers}
    metadata = {"_quantization_metadata": json.dumps({"layers": layers})}
    return stored, metadata if form == "metadata" else None, values


@pytest.fixture
def config(tmp_path):
    denoiser().save_config(tmp_path / "config")
    return str(tmp_path / "config")


@pytest.fixture
def load(tmp_path, config):
    def load(stored, metadata=None):
        save_file(stored, file := tmp_path / "model.safetensors", metadata)
        return from_pretrained(file, model_class=SD3, config=config, dtype=torch.float32)

    return load


@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("earlier", {}),
        ("earlier", {"dtype": E5M2, "prefix": PREFIX}),
        ("metadata", {}),
        ("metadata", {"by_row": True, "prefix": PREFIX}),
        ("tensors", {"dtype": E5M2}),
        ("bare", {"prefix": PREFIX}),
        ("bare", {"dtype": E5M2}),
    ],
)
def test_every_matrix_stays_fp8_and_has_the_values_of_diffusers_conversion(
    form, options, load, config
):
    stored, metadata, values = in_form(original_sd3(), form, **options)
    if "prefix" in options:
        stored["text_encoders.t5xxl.layer.weight"] = torch.ones(4, 4).to(E4M3)
    model, expected = load(stored, metadata), SD3.from_single_file(values, config=config)
    layers = [each for each in model.modules() if isinstance(each, torch.nn.Linear)]
    assert {each.qweight.dtype for each in layers} == {options.get("dtype", E4M3)}
    assert model.context_embedder.recipe.input_block is None
    assert (step(model) - step(expected)).norm() < 0.1 * step(expected).norm()
    state = fp8kit.dequantize_model(model).state_dict()
    for key, tensor in expected.state_dict().items():
        assert_same(state[key], tensor)


def test_input_scales_and_float_inputs_are_as_the_file_says(load):
    def inputs(model):
        attention = model.transformer_blocks[0].attn
        layers = attention.to_q, attention.to_v, attention.to_out[0]
        return [(each.recipe.input_block, each.input_scale) for each in layers]

    stored, *_ = in_form(original_sd3(), "earlier")
    stored[f"{QKV}.scale_input"] = torch.tensor([0.25])
    stored["joint_blocks.0.x_block.attn.proj.scale_input"] = torch.tensor(1.0)  # not calibrated
    assert inputs(load(stored)) == [("tensor", 0.25), ("tensor", 0.25), ("row", None)]
    assert inputs(load(stored | {"scaled_fp8": torch.zeros(2).to(E4M3)})) == [(None, None)] * 3

    stored, *_ = in_form(original_sd3(), "tensors", prefix=PREFIX)
    layers = {QKV: {"format": "float8_e4m3fn", "full_precision_matrix_mult": True}}
    stored[f"{PREFIX}joint_blocks.0.x_block.attn.proj.input_scale"] = torch.tensor(0.5)
    model = load(stored, {"_quantization_metadata": json.dumps({"layers": layers})})
    assert inputs(model) == [(None, None), (None, None), ("tensor", 0.5)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{QKV}.comfy_quant": as_bytes({"format": "nvfp4"})}, "has the format 'nvfp4'"),
        ({f"{QKV}.comfy_quant": as_bytes({"format": "mxfp8"})}, "has the format 'mxfp8'"),
        ({f"{QKV}.comfy_quant": as_bytes({"format": "float8_e5m2"})}, "its weight is e4m3fn"),
        ({f"{QKV}.comfy_quant": as_bytes({})[:1]}, "must be a JSON object"),
        ({f"{QKV}.weight_scale": None}, "missing its scale"),
        ({f"{QKV}.weight_scale": None, f"{QKV}.comfy_quant": None}, "missing its scale"),
        ({f"{QKV}.weight_scale": torch.tensor(torch.nan)}, "positive, finite"),
        ({f"{QKV}.weight_scale": torch.ones(16)}, "must be one number"),
        ({f"{QKV}.input_scale": torch.tensor(0.0)}, "positive, finite"),
        ({f"{QKV}.pre_quant_scale": torch.ones(16)}, "Unsupported scheme.*pre_quant_scale"),
        ({f"{QKV}.weight": torch.ones(48, 16), f"{QKV}.comfy_quant": None}, "would go unused"),
        ({"other.weight": torch.ones(4, 1, dtype=torch.uint8)}, "Unsupported scheme.*uint8"),
        ({f"{QKV}.bias": None}, "cannot read .* as a SD3Transformer2DModel"),
    ],
)
def test_another_format_or_a_damaged_file_is_refused_by_name(changes, message, load):
    stored = in_form(original_sd3(), "tensors")[0] | changes
    with pytest.raises(ValueError, match=message):
        load({name: each for name, each in stored.items() if each is not None})


def test_a_truncated_file_and_a_missing_class_or_config_are_named(tmp_path):
    save_file(in_form(original_sd3(), "bare")[0], file := tmp_path / "sd3.safetensors")
    assert QKV in open_checkpoint(file).layers
    with pytest.raises(ValueError, match="model_class must be"):
        from_pretrained(file)
    with pytest.raises(ValueError, match="Pass config"):
        from_pretrained(file, model_class=SD3)
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(ValueError, match="truncated"):
        open_checkpoint(file)


def test_a_file_with_the_models_own_names_is_told_what_it_lacks(tmp_path, config):
    stored = in_form(denoiser().state_dict(), "bare")[0]
    del stored["proj_out.bias"]
    save_file(stored, file := tmp_path / "sd3.safetensors")
    with pytest.raises(ValueError, match=r"lacks proj_out\.bias, which"):
        from_pretrained(file, model_class=SD3, config=config)


def test_a_file_of_the_familys_own_proportions_needs_no_config(tmp_path):
    stored, _, values = in_form(original_sd3(width=64, positions=8), "earlier")
    save_file(stored, file := tmp_path / "sd3.safetensors")
    model = from_pretrained(file, model_class=SD3)
    assert (model.config.attention_head_dim, model.config.pos_embed_max_size) == (64, 8)
    assert_same(model.proj_out.weight.clone(), values["final_layer.linear.weight"])


@pytest.mark.parametrize(
    ("model_class", "settings"),
    [
        (diffusers.FluxTransformer2DModel, {"guidance_embeds": True}),
        (diffusers.FluxTransformer2DModel, {"in_channels": 384, "out_channels": 64}),
        (diffusers.WanTransformer3DModel, {"num_attention_heads": 12, "ffn_dim": 8960}),
        (diffusers.WanTransformer3DModel, {"image_dim": 1280, "added_kv_proj_dim": 5120}),
    ],
)
def test_the_shapes_of_flux_and_wan_give_their_config(model_class, settings):
    with torch.device("meta"):
        model = model_class(num_layers=2, **settings)
        stored = object.__new__(StoredModel)
        stored.tensors = model.state_dict()
        inferred = model_class.from_config(configs.inferred_config(model_class, stored, {}))
    assert repr(inferred) == repr(model)
    assert inferred.config.num_attention_heads == model.config.num_attention_heads


def test_scales_follow_a_conversion_that_joins_or_computes(load, monkeypatch):
    entry = diffusers.loaders.single_file_model.SINGLE_FILE_LOADABLE_CLASSES[SD3.__name__]
    convert, attention = entry["checkpoint_mapping_fn"], "transformer_blocks.0.attn"

    def odd(checkpoint, **options):
        state = convert(checkpoint, **options)
        q, added = state[f"{attention}.to_q.weight"], state[f"{attention}.add_q_proj.weight"]
        return state | {
            f"{attention}.to_q.weight": torch.cat([added[:4], q[4:]]),
            f"{attention}.to_k.weight": torch.cat([added[:, :4], q[:, 4:]], 1),
            f"{attention}.to_v.weight": q * 2 + 1,
        }

    monkeypatch.setitem(entry, "checkpoint_mapping_fn", odd)
    stored, _, values = in_form(original_sd3(), "earlier")
    with pytest.warns(UserWarning, match=r"no FP8 layer for \S+to_k.weight, \S+to_v.weight\."):
        model = load(stored)
    assert isinstance(model.get_submodule(f"{attention}.to_q"), fp8kit.nn.Linear)
    state = fp8kit.dequantize_model(model).state_dict()
    for key, tensor in odd(values).items():
        assert_same(state[key], tensor)


def test_a_text_encoders_file_loads_with_its_config(tmp_path):
    config = transformers.T5Config(vocab_size=8, d_model=16, d_kv=8, d_ff=16, num_layers=1)
    state = transformers.T5EncoderModel(config).state_dict()
    stored, _, values = in_form(state, "bare")
    save_file(stored, file := tmp_path / "t5.safetensors")
    model = from_pretrained(file, model_class=transformers.T5EncoderModel, config=config)
    assert len(conversion_report(model).converted) == 6
    for key, tensor in fp8kit.dequantize_model(model).state_dict().items():
        assert_same(tensor.float(), values[key])


@pytest.mark.parametrize("prefix", ["", PREFIX])
def test_the_command_writes_comfyuis_form_which_plain_diffusers_refuses(
    prefix, tmp_path, config, run
):
    state = {prefix + name: each for name, each in original_sd3().items()}
    state["vae.decoder.mid.blocks.0.weight"] = torch.randn(4, 4)
    source, out = tmp_path / "sd3.safetensors", tmp_path / "fp8.safetensors"
    save_file(state, source, {"licence": "terms"})
    assert run("quantize", source, out, "--skip", "mlp.fc2")[0] == 0

    stored = load_file(out)
    with safe_open(out, "pt") as file:
        metadata = file.metadata()
    layers = json.loads(metadata["_quantization_metadata"])["layers"]
    in_blocks = {name[:-7] for name in state if "joint_blocks" in name and name.endswith("weight")}
    assert layers.keys() == {name for name in in_blocks if "fc2" not in name}
    assert metadata["licence"] == "terms"
    for name, tensor in state.items():
        if (module := name.removesuffix(".weight")) in layers:
            scale = tensor.abs().max() / 448
            assert_same(stored[f"{module}.weight_scale"], scale)
            assert_same(stored[name].float(), (tensor / scale).to(E4M3).float())
            assert json.loads(bytes(stored[f"{module}.comfy_quant"])) == {"format": "float8_e4m3fn"}
        else:
            assert_same(stored[name], tensor)
    with pytest.raises(RuntimeError, match="__contains__"):
        SD3.from_single_file(str(out), config=config)

    back = tmp_path / "bf16.safetensors"
    assert run("quantize", out, back, "--to", "bf16")[0] == 0
    expected = step(SD3.from_single_file(str(back), config=config))
    with pytest.warns(UserWarning, match="does not use vae") if not prefix else torch.no_grad():
        model = from_pretrained(out, model_class=SD3, config=config)
    assert (step(model) - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize(("make", "is_for_comfyui"), [(qwen_image, True), (flux, False)])
def test_a_file_with_diffusers_names_gets_the_layers_of_quantize_model(
    make, is_for_comfyui, tmp_path, run
):
    model, out = make(), tmp_path / "fp8.safetensors"
    save_file(model.state_dict(), source := tmp_path / "float.safetensors")
    status, _, errors = run("quantize", source, out)
    assert (status, "Only fp8kit" not in errors) == (0, is_for_comfyui)
    loaded = from_pretrained(out, model_class=type(model), config=model.config)
    fp8kit.quantize_model(model, recipe=fp8kit.Recipe("tensor", "row"))
    assert_same(step(loaded), step(model))


def test_the_command_refuses_what_the_form_cannot_hold_and_loses_no_file(tmp_path, run):
    source, out, lora = (tmp_path / f"{name}.safetensors" for name in ("sd3", "out", "lora"))
    save_file(original_sd3(), source)
    save_file({"blocks.0.time.lora_A.weight": torch.ones(4, 4)}, lora)
    for arguments, message in [
        ((source, out, "--recipe", "mxfp8"), "must be tensorwise; got mxfp8"),
        ((source, out, "--to", "fp8"), "comfyui or bf16"),
        ((source, tmp_path / "folder"), "must be a .safetensors file"),
        ((lora, out), "must hold a denoiser"),
        ((source, source, "--overwrite"), "must not be the source"),
        ((source, lora), "would be lost"),
    ]:
        status, _, errors = run("quantize", *arguments)
        assert status == 1
        assert message in " ".join(errors.split())
    assert set(tmp_path.iterdir()) == {source, lora}
    assert len(load_file(lora)) == 1
    assert [run("quantize", source, out)[0] for _ in range(2)] == [0, 0]
    assert "FP8 already" in run("quantize", out, lora)[2]

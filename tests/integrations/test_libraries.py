"""How fp8kit meets other libraries: when it patches them, and how little of them it relies on."""

import ast
import io
import re
from pathlib import Path

import accelerate
import peft
import pytest
import safetensors.torch
import torch
from torch import nn

import fp8kit
from fp8kit import Recipe, conversion_report, quantize_model
from fp8kit.models import libraries
from tests.support import assert_same, run_python
from tests.support.diffusers_models import denoiser
from tests.support.moe import build

SOURCE = Path(fp8kit.__file__).parent
PRIVATE_NAMES = Path(__file__).parents[1] / "private_names.md"
STACK_AND_BYTECODE = re.compile(
    r"_getframe\w*|_current_frames|currentframe|get(outer|inner)frames|getclosurevars|getsource\w*"
    r"|(extract|walk)_stack|(f|tb|gi)_(back|code|globals|locals|frame)|co_[a-z]+"
    r"|__code__|__closure__|dis|opcode|inspect\.(stack|trace)"
)


def by_hand(**options):
    return nn.Sequential(fp8kit.nn.Linear.from_float(nn.Linear(16, 16), **options))


def names_in(code):
    """Attributes, imports and strings, which `getattr` could turn into either."""
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Attribute):
            yield from (node.attr, ast.unparse(node))
        elif isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (node.module or "").split(".")
            for each in node.names:
                yield from (each.name, f"{node.module}.{each.name}")
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def looks_at_stack_or_bytecode(code):
    code = re.sub(r"(\w+)\.__code__ = \1\.__code__\.replace\(co_name=", "(", code)  # only a name
    return any(map(STACK_AND_BYTECODE.fullmatch, names_in(code)))


def test_nothing_inspects_the_call_stack_or_bytecode():
    for code in ("sys._getframe(1)", "from inspect import stack", "f.__code__", "import dis"):
        assert looks_at_stack_or_bytecode(code)
    paths = list(SOURCE.rglob("*.py"))
    assert paths
    assert [path for path in paths if looks_at_stack_or_bytecode(path.read_text())] == []


def test_every_private_name_and_patch_is_listed():
    folders = ("integrations", "models", "nn", "ops", "runtime")
    codes = [path.read_text() for each in folders for path in (SOURCE / each).rglob("*.py")]
    text = "\n".join(codes)
    ours = re.findall(r"(?:def |class |self\.|^)(_\w+)", text, re.MULTILINE)
    ours += ["_asdict", "_fields", "_replace", "_fp8kit_dequantized"]  # the first three are public
    ours += ["_data", "_scale", "_input_scale", "_bias", "_head", "_scratch_size"]  # ends of names
    ours += ["_no_mul", "_inv", "_fp8kit_keeps_dtypes"]
    used = {name for code in codes for name in names_in(code) if re.fullmatch(r"_\w*[a-z]", name)}
    patched = re.findall(r'\bwrap\((?!FrozenModule)[^"\n]+"(\w+)"', text)

    quoted = re.findall(r"`([^`]+)`", PRIVATE_NAMES.read_text())
    listed = {name for each in quoted for name in each.split(".")}
    assert patched
    assert (used - set(ours) | set(patched)) - listed == set()


def test_importing_fp8kit_and_converting_a_model_import_no_model_library():
    program = (
        "import sys, torch, fp8kit\n"
        "fp8kit.quantize_model(torch.nn.Sequential(torch.nn.Linear(4, 4))).state_dict()\n"
        "print({'accelerate', 'diffusers', 'peft', 'transformers', 'vllm'} & set(sys.modules))"
    )
    assert run_python("-c", program).strip() == "set()"


def test_a_record_is_all_that_the_converters_need_of_a_library():
    class Transposed(nn.Module):
        def __init__(self, outputs, inputs):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(inputs, outputs))
            self.bias = nn.Parameter(torch.randn(outputs))

        def forward(self, x):
            return x @ self.weight + self.bias

    name = libraries.class_name(Transposed)
    record = libraries.Library((name,), (name,), heads=lambda model: [model[-1]])
    libraries.LIBRARIES.append(record)
    try:
        model, x = nn.Sequential(Transposed(8, 16), nn.Linear(8, 4)), torch.randn(3, 16)
        expected = quantize_model(model, recipe="weight_only")(x)
        assert [each.module for each in conversion_report(model).converted] == ["0"]
        assert type(fp8kit.dequantize_model(model)[0]) is Transposed
        torch.testing.assert_close(model(x), expected)
    finally:
        libraries.LIBRARIES.remove(record)


def test_accelerate_loads_a_layer_that_was_built_before_it_was_imported(forget_patches, tmp_path):
    source, target, x = by_hand(recipe=Recipe(amax_limit=0.5)), by_hand(), torch.randn(3, 16)
    source[0].bias = target[0].bias = None
    safetensors.torch.save_file(source.state_dict(), file := tmp_path / "model.safetensors")
    forget_patches()
    accelerate.load_checkpoint_in_model(target, str(file), {"": "cpu"}, dtype=torch.bfloat16)
    assert_same(target(x), source(x))


def test_peft_adapts_a_layer_that_was_built_before_it_was_imported(forget_patches):
    base, x = by_hand(), torch.randn(3, 16)
    frozen = base(x)
    forget_patches()
    config = peft.LoraConfig(r=8, target_parameters=["0.weight"], init_lora_weights=False)
    model = peft.get_peft_model(base, config)
    change = base[0].lora_B.default.weight @ base[0].lora_A.default.weight
    torch.testing.assert_close(model(x), frozen + x @ change.T)


def test_an_offloaded_layer_that_was_built_by_hand_refuses_a_state_dict():
    model = accelerate.cpu_offload(by_hand(), "cpu")
    with pytest.raises(ValueError, match=r"0\.weight is offloaded"):
        model.load_state_dict(by_hand().state_dict(), assign=True)


def test_transformers_leaves_a_layer_that_was_built_by_hand_as_it_is(tmp_path):
    model = build("llama")
    mlp = model.model.layers[0].mlp
    mlp.up_proj = fp8kit.nn.Linear.from_float(mlp.up_proj)
    before = mlp.up_proj.weight.clone()
    model._init_weights(mlp.up_proj)
    assert_same(mlp.up_proj.weight.clone(), before)
    with pytest.raises(RuntimeError, match="FP8 layers"):
        model.save_pretrained(tmp_path)


each_library = pytest.mark.parametrize(
    "make", [lambda: build("llama"), denoiser], ids=["transformers", "diffusers"]
)


@each_library
def test_a_model_that_is_unpickled_in_a_new_process_is_not_saved(make, forget_patches, tmp_path):
    torch.save(quantize_model(make()), file := io.BytesIO())
    forget_patches()
    model = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    with pytest.raises(RuntimeError, match="FP8 layers"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


@each_library
def test_a_class_with_its_own_way_of_saving_is_stopped_too(make, tmp_path):
    model = make()

    class Saving(type(model)):
        def save_pretrained(self, folder):
            torch.save(self.state_dict(), folder / "weights.pt")

    model.__class__ = Saving
    with pytest.raises(RuntimeError, match="FP8 layers"):
        quantize_model(model).save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
    fp8kit.dequantize_model(model).save_pretrained(tmp_path)
    assert (tmp_path / "weights.pt").exists()

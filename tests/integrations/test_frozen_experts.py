import copy
import functools
import io

import accelerate
import pytest
import torch
from transformers.integrations import moe

from fp8kit import Recipe, conversion_report, quantize_model
from fp8kit.check.oracles import oracle
from fp8kit.models.expert_freezing import freeze_experts, quantized_stacks
from fp8kit.models.stack_layout import StackLayout
from fp8kit.recipes import checked_recipe
from tests.support import (
    E4M3,
    E4M3FNUZ,
    RECIPES,
    assert_close,
    assert_same,
    codes_of,
    name_of,
    random_operand,
)
from tests.support.moe import build, expected_mixture, experts_of, routed_tokens

NAMES = ("gate_up_proj", "down_proj")
STATIC = {"gate_up_proj": [0.011, 0.5, 0.013], "down_proj": [3e-4, 0.7, 1e-3]}
CHECKPOINT_BLOCKS = ["tensor", "row", "column", (128, 128), (16, 32), (12, 32)]


def frozen(name="mixtral", recipe="rowwise", dtype=None, static=False, device="cpu"):
    experts, recipe = experts_of(build(name, device)), checked_recipe(recipe)
    scales = {key: torch.tensor(each, device=device) for key, each in STATIC.items() if static}
    stacks = quantized_stacks(experts, recipe, dtype)
    return freeze_experts(experts, stacks, recipe=recipe, input_scales=scales)


def stored_bytes(experts):
    state = experts.state_dict().items()
    return {key: (t.dtype, t.view(torch.uint8).tolist()) for key, t in state if "bias" not in key}


def pickled(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def stack_of(block, shape, parts, device="cpu"):
    """Matrices with unrelated scales, as a checkpoint holds them, and their stack."""
    layout = StackLayout(block, parts)
    stack = layout.empty((3, parts * shape[0], shape[1]), E4M3, device)
    matrices = [[random_operand(shape, block, device=device) for _ in range(parts)] for _ in "abc"]
    for expert, row in enumerate(matrices):
        for part, matrix in enumerate(row):
            layout.write(stack, expert, part, matrix)
    return stack, matrices


def joined(matrices):
    return torch.stack([torch.cat([oracle.values(each) for each in row]) for row in matrices])


@pytest.mark.parametrize("block", CHECKPOINT_BLOCKS, ids=name_of)
@pytest.mark.parametrize("parts", [1, 2])
def test_a_stack_holds_each_matrix_without_loss(block, parts):
    stack, matrices = stack_of(block, (24, 40), parts)
    assert_same(oracle.values(stack), joined(matrices))
    for expert, row in enumerate(matrices):
        for part, matrix in enumerate(row):
            again = StackLayout(block, parts).read(stack, expert, part)
            assert again.block == block
            assert_same(codes_of(again.data), codes_of(matrix.data))
            assert_same(again.scale, matrix.scale)


@pytest.mark.parametrize("block", ["tensor", "row", (16, 32)], ids=name_of)
@pytest.mark.parametrize("inputs", ["static", "dynamic", "wide"])
def test_experts_from_a_checkpoints_matrices_match_the_oracle(fast_device, block, inputs):
    (gate_up, first), (down, second) = (
        stack_of(block, (24, 32), 2, fast_device),
        stack_of(block, (32, 24), 1, fast_device),
    )
    static = {"gate_up_proj": [0.004, 0.5, 0.013], "down_proj": [0.05, 70, 3]}
    experts = freeze_experts(
        experts_of(build("mixtral", fast_device)),
        {"gate_up_proj": gate_up, "down_proj": down},
        recipe=Recipe(block, {"static": "tensor", "dynamic": "row", "wide": None}[inputs]),
        input_scales={
            name: torch.tensor(each, device=fast_device)
            for name, each in static.items()
            if inputs == "static"
        },
    )

    def round_input(x, name, expert):
        if inputs == "static":
            scale = static[name][expert]
            return oracle.nearest_values(x / scale, E4M3) * scale
        return oracle.quantized_values(x, E4M3, 1, 32) if inputs == "dynamic" else x

    routed = routed_tokens(fast_device)
    expected = expected_mixture(*routed, joined(first), joined(second), round_input)
    # On a GPU the first product's last bits may send a value of the second to another code.
    assert_close(experts(*routed), expected, 1e-5 if fast_device == "cpu" else 0.015)


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_results_and_input_gradients_are_near_the_float_experts(default_device, name, recipe):
    experts, (x, ids, weights) = experts_of(build(name, default_device)), routed_tokens()
    for parameter in experts.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    x, ids, weights = (each.to(default_device) for each in (x, ids.clamp(max=2), weights))

    def results():
        y = experts(x.requires_grad_(), ids, weights)
        return y.detach(), torch.autograd.grad(y, x, x.detach())[0]

    expected, recipe = results(), checked_recipe(recipe)
    freeze_experts(experts, quantized_stacks(experts, recipe, None), recipe=recipe)
    for actual, wanted in zip(results(), expected, strict=True):
        assert 0.01 < oracle.relative_error(actual, wanted.double()) < 0.1


def test_their_state_is_plain_tensors_under_fixed_names():
    state = frozen("gpt_oss", static=True).state_dict(keep_vars=True)
    plain = torch.nn.Parameter, torch.Tensor
    kinds = {"data": plain[0], "bias": plain[0], "scale": plain[1], "input_scale": plain[1]}
    assert {key: type(value) for key, value in state.items()} == {
        f"{name}_{suffix}": kind for name in NAMES for suffix, kind in kinds.items()
    } | dict.fromkeys(NAMES, torch.Tensor)
    assert state["gate_up_proj_data"].shape == (3, 48, 32)  # though this class keeps (E, K, N)


@pytest.mark.parametrize(
    ("change", "dtype"),
    [
        (lambda experts: experts.half(), torch.float16),
        (lambda experts: experts.type(torch.bfloat16), torch.bfloat16),
        (copy.deepcopy, torch.float32),
        (pickled, torch.float32),
    ],
)
def test_module_casts_change_only_the_biases_and_the_reported_dtype(change, dtype):
    experts, (x, ids, weights) = frozen("gpt_oss", static=True), routed_tokens()
    before = stored_bytes(experts)
    experts = change(experts)
    assert stored_bytes(experts) == before
    assert experts.down_proj.dtype == experts.down_proj_bias.dtype == dtype
    assert experts(x.to(dtype), ids, weights).dtype == dtype


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_the_old_attributes_can_be_read_but_not_written(name):
    experts = frozen(name)
    values = oracle.values(experts.qweight_of("gate_up_proj"))
    assert_same(experts.gate_up_proj + 0, values.mT if name == "gpt_oss" else values)
    assert experts.gate_up_proj.shape == experts_of(build(name)).gate_up_proj.shape
    assert not hasattr(experts, "up_proj")
    for write in (
        lambda: experts.down_proj.data.add_(1),
        lambda: experts.gate_up_proj[1].zero_(),
        lambda: setattr(experts.down_proj, "data", torch.ones(1)),
        lambda: setattr(experts, "down_proj", torch.nn.Parameter(torch.ones(1))),
    ):
        with pytest.raises(RuntimeError, match="read-only"):
            write()


def test_compiled_writes_to_the_old_attributes_raise():
    write = torch.compile(lambda experts: experts.down_proj[1].zero_(), backend="aot_eager")
    with pytest.raises(RuntimeError, match="read-only"):
        write(frozen())


def test_loading_converts_the_encoding_once_and_brings_static_scales():
    source, target = (
        frozen(recipe="tensorwise", static=True),
        frozen(recipe="tensorwise", dtype=E4M3FNUZ),
    )
    routed = routed_tokens()
    for _ in range(2):
        target.load_state_dict(source.state_dict())
        assert target.down_proj_data.dtype == E4M3FNUZ
        assert_same(target.down_proj_input_scale, 2 * source.down_proj_input_scale)
        assert_same(target(*routed), source(*routed))


def test_experts_built_on_meta_take_their_state_by_assignment():
    source, routed, recipe = (
        frozen(recipe="blockwise"),
        routed_tokens(),
        checked_recipe("blockwise"),
    )
    target = experts_of(build("mixtral", "meta"))
    freeze_experts(target, quantized_stacks(target, recipe, None), recipe=recipe)
    target.load_state_dict(source.state_dict(), assign=True)
    assert_same(target(*routed), source(*routed))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"down_proj_scale": None}, "no down_proj_scale"),
        ({"down_proj_input_scale": None}, "no down_proj_input_scale"),
        ({"down_proj_input_scale": torch.ones(2)}, r"input_scale must have shape \(3,\)"),
        ({"down_proj_scale": torch.zeros(3, 32, 1)}, "down_proj_scale must hold positive"),
        ({"down_proj": torch.ones(3, 32, 24)}, "down_proj or its FP8 form; it has both"),
        (
            {"down_proj": torch.ones(3, 32, 24).to(E4M3)}
            | {"down_proj_data": None, "down_proj_scale": None},
            "down_proj.dtype must be .*got torch.float8",
        ),
    ],
)
def test_half_a_weight_is_refused_even_when_not_strict(changes, message):
    state, experts = frozen(static=True).state_dict() | changes, frozen(static=True)
    before = stored_bytes(experts)
    with pytest.raises((TypeError, ValueError), match=message):
        experts.load_state_dict({k: v for k, v in state.items() if v is not None}, strict=False)
    assert stored_bytes(experts) == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"qweights": {}}, "qweights must have the keys"),
        ({"qweights": dict.fromkeys(NAMES, random_operand((3, 48, 32)))}, "down_proj must have"),
        ({"input_scales": {"down_proj": torch.ones(())}}, "one for each expert"),
        ({"input_scales": {"down_proj": torch.ones(3)}, "recipe": "weight_only"}, "not quantised"),
    ],
)
def test_wrong_parts_are_refused_and_change_nothing(changes, message):
    experts = experts_of(build("mixtral"))
    arguments = {"qweights": quantized_stacks(experts, Recipe(), None), "recipe": "rowwise"}
    with pytest.raises(ValueError, match=message):
        freeze_experts(experts, **arguments | changes)
    assert tuple(experts.state_dict()) == NAMES


@pytest.mark.filterwarnings("ignore:quantize_model found no layer")
@pytest.mark.parametrize("kind", ["subclass", "own forward", "wrapped forward", "other table"])
def test_experts_are_converted_only_if_their_forward_is_transformers_own(kind):
    experts, names = experts_of(build("mixtral")), set(moe.ALL_EXPERTS_FUNCTIONS)
    base = type(experts)

    class Changed(base):
        if kind == "own forward":

            def forward(self, x, ids, weights):
                return super().forward(2 * x, ids, weights)

        if kind == "wrapped forward":

            @functools.wraps(base.forward)
            def forward(self, *args):
                return 2 * base.forward(self, *args)

    if kind == "other table":
        moe.use_experts_implementation(Changed, experts_interface=moe.ExpertsInterface())
    experts.__class__ = Changed
    assert len(conversion_report(quantize_model(experts)).converted) == 2 * (kind == "subclass")
    assert set(moe.ALL_EXPERTS_FUNCTIONS) == names


@pytest.mark.parametrize("offload_buffers", [False, True])
def test_they_can_be_offloaded(offload_buffers):
    experts, routed = frozen("gpt_oss", static=True), routed_tokens()
    expected = experts(*routed).detach()
    accelerate.cpu_offload(experts, torch.device("cpu"), offload_buffers=offload_buffers)
    assert experts.down_proj_data.is_meta
    assert_same(experts(*routed).detach(), expected)


def test_they_compile_to_one_graph(default_device):
    experts = frozen("gpt_oss", static=True, device=default_device)
    compiled, routed = (
        torch.compile(experts, fullgraph=True, backend="eager"),
        routed_tokens(default_device),
    )
    with torch.no_grad():
        assert_same(compiled(*routed), experts(*routed))

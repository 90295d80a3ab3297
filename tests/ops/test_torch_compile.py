from unittest import mock

import pytest
import torch
import transformers
from torch._dynamo.testing import CompileCounter
from torch._subclasses import FakeTensorMode

import fp8kit
from fp8kit import QTensor
from fp8kit.check.cases.fused import FUSED_BOUND, dynamic_error
from fp8kit.check.oracles import oracle
from fp8kit.ops.inductor import teach_inductor
from fp8kit.runtime import custom_ops
from tests.support import (
    E4M3,
    FORMATS,
    RECIPES,
    assert_product,
    assert_same,
    codes_of,
    from_codes,
    name_of,
    random_operand,
)
from tests.support.replay_cases import without_replays


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch._dynamo.reset()


def test_operators_give_the_same_bits_compiled(default_device):
    def chain(x, weight, bias, out):
        quantized = fp8kit.quantize(x, block=(1, 128), pow2=True)
        static = fp8kit.quantize(x, block="outer", scale=0.25)
        fp8kit.gemm(static, weight, out=out)
        return fp8kit.cast(x, E4M3), quantized, fp8kit.gemm(quantized, weight, bias=bias)

    x, bias = torch.randn(2, 9, 272, device=default_device), torch.randn(144, device=default_device)
    weight = random_operand((144, 272), (128, 128), device=default_device)
    outs = torch.zeros(2, 2, 9, 144, device=default_device, dtype=torch.bfloat16)
    codes, quantized, result = torch.compile(chain, fullgraph=True)(x, weight, bias, outs[0])
    expected_codes, expected_quantized, expected = chain(x, weight, bias, outs[1])
    assert_same(codes_of(codes), codes_of(expected_codes))
    assert_same(quantized.dequantize(), expected_quantized.dequantize())
    assert_same(result, expected)
    assert_same(outs[0], outs[1])


@pytest.mark.parametrize("dtype", FORMATS, ids=name_of)
def test_dequantize_is_exact_compiled(default_device, dtype):
    tensor = QTensor(
        from_codes(range(256), dtype, default_device),
        torch.tensor(0.5, device=default_device),
        "tensor",
    )
    result = torch.compile(lambda q: q.dequantize(), fullgraph=True)(tensor)
    assert_same(result, oracle.code_values(dtype) * 0.5)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_layer_compiles_forward_and_backward_for_any_batch(default_device, recipe):
    layer = fp8kit.nn.Linear.from_float(
        torch.nn.Linear(272, 144, device=default_device), recipe=recipe
    )
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for rows in (5, 300):
        x = torch.randn(2, rows, 272, device=default_device, requires_grad=True)
        result, expected = compiled(x), layer(x)
        assert_same(result.detach(), expected.detach())
        gradients = [
            torch.autograd.grad(y.square().sum(), (x, layer.bias)) for y in (result, expected)
        ]
        for actual, wanted in zip(*gradients, strict=True):
            assert oracle.relative_error(actual, wanted.double()) < 1e-5


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_new_batch_size_traces_nothing_new(recipe):
    layer, counter = (
        fp8kit.nn.Linear.from_float(torch.nn.Linear(272, 144), recipe=recipe),
        CompileCounter(),
    )
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
    with torch.no_grad():
        for rows in (5, 16, 33, 300):
            compiled(torch.randn(2, rows, 272))
    assert counter.frame_count == 1


def test_the_weights_values_can_be_read_and_the_result_changed_in_place():
    layer, x = fp8kit.nn.Linear.from_float(torch.nn.Linear(32, 16)), torch.randn(3, 32)

    def both(x):
        return layer.weight * 1, layer(x).relu_()

    weight, result = torch.compile(both, fullgraph=True, backend="aot_eager")(x)
    assert_same(weight, oracle.values(layer.qweight))
    assert_same(result, layer(x).relu())


def test_a_model_that_reads_its_weights_type_compiles_whole():
    config = transformers.T5Config(d_model=64, d_ff=128, dropout_rate=0)
    block = fp8kit.quantize_model(transformers.models.t5.modeling_t5.T5DenseActDense(config))
    x = torch.randn(3, 64)
    assert_same(torch.compile(block, fullgraph=True, backend="aot_eager")(x), block(x))


def test_a_converted_model_exports():
    model, x = (
        fp8kit.quantize_model(torch.nn.Sequential(torch.nn.Linear(32, 16))),
        torch.randn(3, 32),
    )
    with torch.no_grad():
        assert_same(torch.export.export(model, (x,)).module()(x), model(x))


def test_fake_tensors_give_shapes():
    with FakeTensorMode():
        result = fp8kit.linear(torch.empty(2, 5, 256), fp8kit.quantize(torch.empty(16, 256)))
    assert result.shape == (2, 5, 16)


@pytest.mark.gpu
def test_reduce_overhead_replays_with_new_inputs():
    model = fp8kit.quantize_model(torch.nn.Sequential(torch.nn.Linear(8192, 256, device="cuda")))
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    with torch.no_grad():
        for _ in range(4):
            x = torch.randn(3, 8192, device="cuda")
            assert_same(compiled(x), model(x))


@pytest.mark.parametrize("shape", [(48, 160), (37, 100)], ids=name_of)
def test_preshuffled_weights_compile_for_any_number_of_rows(default_device, shape):
    weight = random_operand(shape, device=default_device)
    shuffled = weight.preshuffle()
    compiled = torch.compile(fp8kit.linear, fullgraph=True, dynamic=True)
    for m in (3, 70):
        x = torch.randn(m, shape[1], device=default_device)
        assert_product(compiled(x, shuffled), fp8kit.quantize(x), weight)


def our_calls(compiled, *inputs):
    with torch.no_grad():
        compiled(*inputs)
        with (
            torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as calls,
            mock.patch.object(custom_ops, "unpack", wraps=custom_ops.unpack) as unpack,
            without_replays(),
        ):
            result = compiled(*inputs)
    names = [event.name for event in calls.events() if event.name.startswith("fp8kit")]
    pairs = zip(names, unpack.call_args_list, strict=True)
    return result, ["gated" if "Prologue" in call.args[-1] else name for name, call in pairs]


def test_layers_with_the_same_input_quantise_it_once(default_device):
    weight = torch.randn(64, 64, device=default_device)
    q, k, v = (fp8kit.nn.Linear.from_weight(n * weight) for n in (1, 2, 3))
    blockwise = fp8kit.nn.Linear.from_weight(weight, recipe="blockwise")

    def project(x):
        shared = q(x), k(x), v(x)
        kept = fp8kit.quantize(x).data  # the caller may write to it, so it is not shared
        other_block = blockwise(x)
        x.add_(1)
        return *shared, other_block, q(x), kept.view(torch.uint8)

    x = torch.randn(2, 5, 64, device=default_device)
    compiled = torch.compile(project, fullgraph=True, dynamic=True)
    with torch.no_grad():
        compiled(x.clone())
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            found = compiled(x.clone())
        assert all(map(torch.equal, found, project(x)))
    assert [event.name for event in profile.events()].count("fp8kit::quantizer") == 4


@pytest.mark.hopper
@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
@pytest.mark.parametrize("widths", [(512, 128, 64), (512, 256), (256, 72)], ids=str)
def test_layers_with_the_same_input_multiply_in_one_call(recipe, widths):
    layers = [
        fp8kit.nn.Linear.from_weight(4**i * torch.randn(n, 4096, device="cuda"), recipe=recipe)
        for i, n in enumerate(widths)
    ]
    compiled = torch.compile(lambda x: [each(x) for each in layers], fullgraph=True, dynamic=True)
    for rows in (3, 40, 1000):
        x = torch.randn(rows, 4096, device="cuda")
        found, ours = our_calls(compiled, x)
        assert ours == ["fp8kit::quantizer", "fp8kit::joined_gemm"]
        for result, layer in zip(found, layers, strict=True):
            assert result.is_contiguous()
            assert_product(
                result, fp8kit.quantize(x, block=layer.recipe.input_block), layer.qweight
            )


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
def test_a_gated_input_is_computed_while_it_is_quantised(default_device, recipe):
    weights = torch.randn(3, 256, 256, device=default_device, dtype=torch.bfloat16) / 8
    gate, up, down = (fp8kit.nn.Linear.from_weight(each, recipe=recipe) for each in weights)
    silu = torch.nn.functional.silu
    compiled = torch.compile(lambda x: down(silu(gate(x)) * up(x)), fullgraph=True, dynamic=True)
    for rows in (3, 40):
        x = torch.randn(2, rows, 256, device=default_device, dtype=torch.bfloat16)
        result, calls = our_calls(compiled, x)
        assert calls[-2:] == ["gated", "fp8kit::dense_gemm"]
        halves = torch.cat([gate(x), up(x)], -1)
        assert_same(result, down(fp8kit.silu_mul_quantize(halves, block=down.recipe.input_block)))


def test_a_gated_input_may_be_reshaped_first():
    layer = fp8kit.nn.Linear.from_weight(torch.randn(8, 64, dtype=torch.bfloat16))
    silu, halves = torch.nn.functional.silu, torch.randn(2, 3, 5, 64, dtype=torch.bfloat16)
    compiled = torch.compile(lambda x, y: layer((silu(x) * y).flatten(0, 1)), fullgraph=True)
    result, calls = our_calls(compiled, *halves)
    assert calls == ["gated", "fp8kit::dense_gemm"]
    assert_same(result, layer(fp8kit.silu_mul_quantize(torch.cat([*halves], -1).flatten(0, 1))))


def test_other_products_are_not_taken_for_a_gate():
    layer = fp8kit.nn.Linear.from_weight(torch.randn(8, 64, dtype=torch.bfloat16))
    silu = torch.nn.functional.silu

    def project(x, y):
        kept, wide = silu(y) * x, x.float()
        lookalike = (wide / ((-wide).exp() + 2)).bfloat16()
        return (
            layer(silu(x) * y[0]),
            layer(x.sigmoid() * y),
            layer(lookalike * y),
            layer(kept),
            kept,
        )

    inputs = torch.randn(2, 5, 64, dtype=torch.bfloat16)
    calls = our_calls(torch.compile(project, fullgraph=True), *inputs)[1]
    assert sorted(calls) == ["fp8kit::dense_gemm"] * 4 + ["fp8kit::quantizer"] * 4


GELUS = {"gelu": "none", "gelu_tanh": "tanh"}


@pytest.mark.parametrize("name", GELUS)
@pytest.mark.parametrize("form", ["alone", "reshaped", "joined", "gating"])
def test_gelu_is_computed_while_it_is_quantised(default_device, name, form):
    def source(x, y, gelu):
        return {
            "alone": lambda: gelu(x),
            "reshaped": lambda: gelu(x).view(-1, 40),
            "joined": lambda: torch.cat([y[..., :24], gelu(x)], 2),
            "gating": lambda: y * gelu(x),
        }[form]()

    def quantized(x, y):
        return fp8kit.quantize(source(x, y, torch.nn.GELU(GELUS[name]).forward))

    x, y = torch.randn(2, 3, 5, 80, device=default_device, dtype=torch.bfloat16)
    torch.compiler.reset()
    teach_inductor()  # as the first compiled product does
    result, calls = our_calls(torch.compile(quantized, fullgraph=True), x, y)
    assert calls == ["gated" if form == "gating" else "fp8kit::activating_quantizer"]
    exact = source(x.double(), y.double(), lambda each: oracle.activation(each, name))
    rows = fp8kit.QTensor(result.data.flatten(0, -2), result.scale.flatten(0, -2), "row")
    assert dynamic_error(rows, exact.flatten(0, -2)) <= FUSED_BOUND


def test_an_activation_stays_where_its_quantiser_would_be_wrong_or_wasteful():
    gelu = torch.nn.functional.gelu

    def quantized(x, wide):
        kept, before = gelu(x + 1), gelu(x)
        x.add_(1)
        sources = kept, before, torch.cat([x, gelu(x * 2)]), gelu(x.float()), gelu(wide)
        others = (
            fp8kit.quantize(gelu(x * 3), scale=0.1),
            fp8kit.quantize(gelu(x * 4), block=(1, 32)),
        )
        return kept, *others, *[fp8kit.quantize(each) for each in sources]

    x, wide = (torch.randn(2, cols, dtype=torch.bfloat16) for cols in (64, 40000))
    teach_inductor()
    compiled = torch.compile(quantized, fullgraph=True)
    found, expected = compiled(x.clone(), wide), quantized(x.clone(), wide)
    for own, wanted in zip(found[1:], expected[1:], strict=True):
        assert oracle.relative_error(own.dequantize(), oracle.values(wanted)) < 0.03
    assert our_calls(compiled, x, wide)[1].count("fp8kit::activating_quantizer") <= 1

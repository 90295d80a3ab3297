import copy
import io

import pytest
import torch
from torch.nn import functional

import fp8kit
from fp8kit import QTensor
from fp8kit.check.oracles import oracle
from fp8kit.nn import Linear
from tests.support import E4M3, E4M3FNUZ, RECIPES, assert_same, codes_of, random_operand


def converted(**options):
    return Linear.from_float(torch.nn.Linear(32, 16), **options)


def static_layer(dtype=E4M3, input_scale=0.01):
    return Linear(
        random_operand((16, 32), dtype=dtype), input_scale=input_scale, compute_dtype=torch.float32
    )


def saved_and_loaded(layer):
    file = io.BytesIO()
    torch.save(layer, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def adopted(tensor):
    other = torch.zeros(1)
    other.data = tensor
    return other


def snapshot(layer):
    state = layer.state_dict().items()
    return {
        name: (t.dtype, t.flatten().view(torch.uint8).tolist())
        for name, t in state
        if name != "bias"
    }


@pytest.mark.parametrize("recipe", RECIPES)
def test_it_computes_what_the_float_layer_does(device, recipe):
    original, x = torch.nn.Linear(272, 144, device=device), torch.randn(2, 9, 272, device=device)
    layer = Linear.from_float(original, recipe=recipe)
    assert isinstance(layer, torch.nn.Linear)
    with torch.no_grad():
        assert 0.01 < oracle.relative_error(layer(x), original(x).double()) < 0.045


def test_its_state_is_plain_tensors_under_fixed_names():
    assert set(converted().state_dict()) == {"weight_data", "weight_scale", "weight", "bias"}
    state = static_layer().state_dict(keep_vars=True)
    assert {name: type(value) for name, value in state.items()} == {
        "weight_data": torch.nn.Parameter,
        "weight_scale": torch.Tensor,
        "input_scale": torch.Tensor,
        "weight": torch.Tensor,
    }
    assert not state["weight_data"].requires_grad


def test_the_float_layer_is_left_as_it_was():
    original = torch.nn.Linear(32, 16)
    Linear.from_float(original).half()
    assert (original.weight.dtype, original.bias.dtype) == (torch.float32, torch.float32)


@pytest.mark.parametrize(
    ("change", "dtype"),
    [
        (lambda layer: layer.half(), torch.float16),
        (lambda layer: torch.nn.Sequential(layer).to(torch.bfloat16)[0], torch.bfloat16),
        (lambda layer: layer.type(torch.float16), torch.float16),
        (lambda layer: layer.half().float(), torch.float32),
        (lambda layer: layer.share_memory(), torch.float32),
        (copy.deepcopy, torch.float32),
        (saved_and_loaded, torch.float32),
    ],
)
def test_module_casts_change_only_the_bias_and_the_reported_dtype(change, dtype):
    weight = QTensor(random_operand((2, 32)).data, torch.tensor([[1.003], [5e-7]]), "row")
    layer = Linear(weight, torch.ones(2), input_scale=1.003, compute_dtype=torch.float32)
    before = snapshot(layer)
    layer = change(layer)
    assert snapshot(layer) == before
    assert layer.weight.dtype == layer.bias.dtype == dtype
    assert layer(torch.ones(1, 32, dtype=dtype)).dtype == dtype


@pytest.mark.gpu
def test_it_moves_to_a_gpu_and_back_unchanged():
    layer = static_layer()
    before = snapshot(layer)
    layer.to("cuda", torch.float16)
    assert layer(torch.ones(1, 32, device="cuda", dtype=torch.float16)).is_cuda
    assert snapshot(layer.cpu()) == before


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "read",
    [
        lambda w: w + 0,
        lambda w: w.T.contiguous().T,
        lambda w: w.data.clone().mul_(1),
        lambda w: w.double().mul_(1),
        lambda w: torch.eye(16) @ w,
        lambda w: torch.cat(w.chunk(2)),
        lambda w: torch.stack([row * 1 for row in w]),
        lambda w: torch.tensor(w.tolist()),
        lambda w: torch.tensor(w.detach().cpu().numpy()),
        lambda w: torch.empty(16, 32).copy_(w),
        copy.deepcopy,
        lambda w: torch.from_dlpack(w, copy=True),
        lambda w: adopted(w.data),
        lambda w: adopted(w.T).T,
    ],
)
def test_weight_reads_as_the_dequantized_values(mode, read):
    layer = converted()
    with mode():
        assert_same(read(layer.weight).float(), oracle.values(layer.qweight))


def test_functional_linear_on_the_weight_runs_in_fp8():
    layer, x = converted(), torch.randn(4, 32)
    with torch.no_grad():
        assert_same(functional.linear(x, layer.weight, layer.bias), layer(x))
        assert_same(functional.linear(x, weight=layer.weight.detach(), bias=layer.bias), layer(x))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "write",
    [
        lambda layer: layer.weight.add_(1),
        lambda layer: layer.weight.data.add_(1),
        lambda layer: layer.weight.T[0].zero_(),
        lambda layer: layer.weight.float().view(-1).zero_(),
        lambda layer: layer.weight.chunk(2)[1].zero_(),
        lambda layer: layer.weight.__setitem__(0, 1.0),
        lambda layer: layer.weight.__setitem__(torch.tensor([0, 2]), 1.0),
        lambda layer: torch.nn.init.normal_(layer.weight),
        lambda layer: torch.add(torch.ones(16, 32), 1, out=layer.weight),
        lambda layer: torch._foreach_mul_([layer.weight], 2),
        lambda layer: layer.weight.numpy().fill(0),
        lambda layer: layer.weight.requires_grad_(),
        lambda layer: setattr(layer.weight, "data", torch.ones(16, 32)),
        lambda layer: setattr(layer, "weight", torch.nn.Parameter(torch.ones(16, 32))),
        lambda layer: delattr(layer, "weight"),
        lambda layer: setattr(layer, "weight", layer.weight.T),
        lambda layer: setattr(layer, "weight", converted().weight),
        lambda layer: layer.reset_parameters(),
        lambda layer: layer.weight.data.apply_(lambda _: 0.0),
        lambda layer: layer.weight.data.untyped_storage().fill_(0),
        lambda layer: torch.from_dlpack(layer.weight).zero_(),
        lambda layer: torch.empty(0).set_(layer.weight).zero_(),
    ],
)
def test_writes_to_the_weight_raise(mode, write):
    layer = converted()
    with mode(), pytest.raises((RuntimeError, ValueError), match="read-only"):
        write(layer)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_another_tensor_cannot_take_the_weight_for_its_data(default_device, mode):
    layer = converted().to(default_device)
    other = torch.ones(16, 32, device=default_device)
    with mode(), pytest.raises(RuntimeError, match=r"incompatible tensor type|read-only"):
        other.data = layer.weight
    assert other.sum() == 16 * 32
    assert (layer.weight.device, layer.weight.is_meta) == (other.device, False)


def write_after_a_graph_break(layer):
    rows = layer.weight.T
    torch._dynamo.graph_break()
    rows.zero_()


def assign_data(layer):
    layer.weight.data = torch.ones(16, 32)


def assign_row(layer):
    layer.weight[0] = 1


@pytest.mark.parametrize(
    "write",
    [
        lambda layer: layer.weight.mul_(0),
        lambda layer: layer.weight.data.add_(1),
        lambda layer: layer.weight.T[0].zero_(),
        lambda layer: layer.weight.unsafe_chunk(2)[1].zero_(),
        lambda layer: torch.add(torch.ones(16, 32), 1, out=layer.weight),
        lambda layer: torch._foreach_mul_([layer.weight], 2),
        lambda layer: layer.weight.requires_grad_(),
        assign_data,
        assign_row,
        write_after_a_graph_break,
    ],
)
def test_compiled_writes_to_the_weight_raise(write):
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="read-only"):
        torch.compile(write, backend="aot_eager")(converted())


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compiled_code_reads_the_weight_and_hands_it_back_read_only(default_device, backend):
    def read(layer):
        return layer.weight, torch.cat(layer.weight.T.chunk(2)).mul_(2).T

    layer = converted().to(default_device)
    weight, doubled = torch.compile(read, backend=backend, fullgraph=True)(layer)
    assert_same(weight + 0, oracle.values(layer.qweight))
    assert_same(doubled, 2 * oracle.values(layer.qweight))
    with pytest.raises(RuntimeError, match="read-only"):
        weight.zero_()


@pytest.mark.parametrize(
    "trace",
    [
        lambda block, x: torch.compile(block, backend="aot_eager", fullgraph=True),
        lambda block, x: torch.export.export(block, (x,)).module(),
    ],
    ids=["compile", "export"],
)
@torch.no_grad()
def test_pytorchs_encoder_stays_in_fp8_when_traced(trace):
    block = torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval()
    block, x = fp8kit.quantize_model(block), torch.randn(2, 5, 32)
    torch.testing.assert_close(trace(block, x)(x), block(x))


def test_loading_converts_the_encoding_once_and_in_place():
    source, target, x = static_layer(E4M3, 0.01), static_layer(E4M3FNUZ, 1), torch.randn(4, 32)
    state, address = source.state_dict(), target.weight_data.data_ptr()
    for _ in range(2):
        target.load_state_dict(state)
        assert (target.weight_data.dtype, target.weight_data.data_ptr()) == (E4M3FNUZ, address)
        assert_same(target.weight_scale, 2 * source.weight_scale)
        assert_same(target(x), source(x))
    assert state["weight_data"].dtype == E4M3


def test_loading_into_a_layer_leaves_the_qtensor_that_it_was_made_from():
    qweight = random_operand((16, 32))
    before = oracle.values(qweight)
    Linear(qweight).load_state_dict(static_layer().state_dict())
    assert_same(oracle.values(qweight), before)


def test_a_static_input_scale_is_loaded_into_a_dynamic_layer():
    source, target, x = static_layer(), static_layer(input_scale=None), torch.randn(4, 32)
    target.load_state_dict(source.state_dict())
    assert_same(target(x), source(x))


def test_a_model_built_on_meta_takes_its_state_by_assignment():
    source, x = converted(), torch.randn(4, 32)
    target = fp8kit.quantize_model(torch.nn.Linear(32, 16, device="meta"))
    target.load_state_dict(source.state_dict(), assign=True)
    assert_same(codes_of(target.weight_data), codes_of(source.weight_data))
    assert_same(target(x).detach(), source(x).detach())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"0.weight": torch.ones(16, 32)}, "0.weight cannot be loaded into an FP8 layer"),
        ({"0.weight_data": torch.ones(16, 32)}, "0.weight_data.dtype must be .*got torch.float32"),
        ({"0.weight_data": torch.ones(16, 32).byte()}, "0.weight_data.dtype .*got torch.uint8"),
        ({"0.weight_scale": None}, "no 0.weight_scale"),
        ({"0.weight_data": None}, "no 0.weight_data"),
        ({"0.input_scale": None}, "no 0.input_scale"),
        ({"0.weight_scale": torch.ones(1, 32)}, r"0.weight_scale must have shape \(16, 1\)"),
        ({"0.weight_scale": torch.zeros(16, 1)}, "0.weight_scale must hold positive"),
        ({"0.input_scale": torch.tensor(-1.0)}, "0.input_scale must hold positive"),
    ],
)
def test_half_a_weight_is_refused_even_when_not_strict(changes, message):
    state = torch.nn.Sequential(static_layer()).state_dict() | changes
    model = torch.nn.Sequential(static_layer())
    before = snapshot(model)
    with pytest.raises((TypeError, ValueError), match=message):
        model.load_state_dict({k: v for k, v in state.items() if v is not None}, strict=False)
    assert snapshot(model) == before


def test_a_state_dict_without_this_layer_loads_when_not_strict():
    layer = converted()
    result = layer.load_state_dict({"bias": torch.ones(16)}, strict=False)
    assert sorted(result.missing_keys) == ["weight_data", "weight_scale"]
    assert_same(layer.bias.detach(), torch.ones(16))

import enum
import inspect

import pytest
import torch
from torch.nn import functional

from fp8kit.check.oracles import oracle
from fp8kit.compat import aiter
from fp8kit.compat.aiter import ActivationType, QuantType, shuffle_weight
from fp8kit.compat.aiter.fused_moe import fused_moe
from tests.compat.test_aiter import stored
from tests.support import E4M3, E4M3FNUZ, E5M2, NAN, assert_same, name_of, random_operand
from tests.support.expert_layers import assert_mixture

TENSOR, TOKEN, BLOCK = QuantType.per_Tensor, QuantType.per_Token, QuantType.per_1x128
WEIGHT_BLOCKS = {TENSOR: "outer", TOKEN: "row", BLOCK: (128, 128)}
TOKEN_BLOCKS = {TENSOR: "tensor", TOKEN: "row", BLOCK: (1, 128)}
LARGEST = {E4M3: 448, E4M3FNUZ: 240, E5M2: 57344}
TOKENS, EXPERTS, HIDDEN, INNER = 7, 3, 256, 256
each_quant_type = pytest.mark.parametrize("kind", list(WEIGHT_BLOCKS), ids=lambda kind: kind.name)


class Layer:
    """Arguments for the call, and its two stages in float64, in the order of AITER's reference."""

    def __init__(self, kind, device="cpu", fp8=E4M3, parts=2, shuffled=True):
        shapes = (EXPERTS, parts * INNER, HIDDEN), (EXPERTS, HIDDEN, INNER)
        weights = [random_operand(shape, WEIGHT_BLOCKS[kind], fp8, device) for shape in shapes]
        self.values = [oracle.values(each).cpu() / 8 for each in weights]
        self.kind, self.fp8 = kind, fp8
        sizes = 2 ** torch.randn(TOKENS, 2).clamp(-1, 1).repeat_interleave(HIDDEN // 2, 1)
        self.arguments = {
            "hidden_states": (torch.randn(TOKENS, HIDDEN) * sizes).to(device),
            "topk_weight": (0.25 + torch.rand(TOKENS, 2)).to(device),
            "topk_ids": torch.rand(TOKENS, EXPERTS).argsort()[:, :2].to(device, torch.int32),
            "quant_type": kind,
        }
        for name, weight in zip(("w1", "w2"), weights, strict=True):
            self.arguments[name] = stored(weight.data, shuffled)
            self.arguments[name].is_shuffled = shuffled
            self.arguments[f"{name}_scale"] = weight.scale / 8

    def __call__(self, **changes):
        return fused_moe(**self.arguments | changes)

    def biases(self):
        weights = self.arguments["w1"], self.arguments["w2"]
        made = [torch.randn(each.shape[:2]).to(each.device) for each in weights]
        return {"bias1": made[0], "bias2": 8 * made[1]}

    def rounded(self, rows, scale=None):
        if scale is not None:
            return oracle.nearest_values(rows.float() / scale.cpu(), self.fp8) * float(scale)
        width = 128 if self.kind == BLOCK else rows.shape[1]
        return oracle.quantized_values(rows, self.fp8, 1, width)

    def expected(self, function=None, tokens=None, **changes):
        given = {
            name: value.cpu() if isinstance(value, torch.Tensor) else value
            for name, value in (self.arguments | changes).items()
        }
        if tokens is None:
            x, scale = given["hidden_states"].float(), given.get("a1_scale")
            if self.kind == TENSOR and scale is None:
                scale = x.abs().max() / LARGEST[self.fp8]
            tokens = self.rounded(x, scale)
        ids, shares = given["topk_ids"], given["topk_weight"].double()
        early, late = (shares, shares**0) if given.get("doweight_stage1") else (shares**0, shares)
        biases = [given.get(name, torch.zeros(EXPERTS)) for name in ("bias1", "bias2")]
        total = torch.zeros_like(tokens)
        for token, choice in (ids >= 0).nonzero().tolist():
            expert = ids[token, choice]
            row = self.values[0][expert] @ tokens[token] * early[token, choice] + biases[0][expert]
            row = (function or gated(functional.silu))(row)
            row = self.values[1][expert] @ self.rounded(row[None], given.get("a2_scale"))[0]
            total[token] += (row + biases[1][expert]) * late[token, choice]
        return total

    def check(self, function=None, **changes):
        assert_mixture(self(**changes), self.expected(function, **changes))


def gated(function, limit=torch.inf, shift=0):
    return lambda row: (
        function(row[:INNER].clamp(max=limit)) * (row[INNER:].clamp(-limit, limit) + shift)
    )


def steep_silu(x):
    return x * (1.702 * x).sigmoid()


def test_it_has_aiters_parameters_numbers_and_both_import_paths():
    assert aiter.fused_moe is fused_moe
    assert " ".join(inspect.signature(fused_moe).parameters) == (
        "hidden_states w1 w2 topk_weight topk_ids expert_mask activation quant_type "
        "doweight_stage1 w1_scale w2_scale a1_scale a2_scale block_size_M num_local_tokens "
        "moe_sorting_dispatch_policy dtype hidden_pad intermediate_pad bias1 bias2 splitk "
        "swiglu_limit beta linear_beta gate_mode shared_w1 shared_w2 shared_w1_scale "
        "shared_w2_scale shared_expert_id stage2_scatter"
    )
    assert [QuantType(each) for each in (1, 2, 4, 5)] == [
        *(TENSOR, TOKEN, BLOCK, QuantType.per_128x128)
    ]
    assert [ActivationType(each).name for each in range(3)] == ["Silu", "Gelu", "Swiglu"]


@each_quant_type
def test_shuffled_weights_match_the_oracle(fast_device, kind):
    Layer(kind, fast_device).check()


def test_one_scale_for_all_tokens_reaches_240_in_every_backend(device):
    Layer(TENSOR, device, E4M3FNUZ).check()


@each_quant_type
@pytest.mark.parametrize("fp8", [E4M3FNUZ, E5M2], ids=name_of)
def test_plain_weights_of_other_formats_match_the_oracle(fast_device, kind, fp8):
    Layer(kind, fast_device, fp8, shuffled=False).check()


@pytest.mark.parametrize(
    ("kind", "shape"),
    [(TENSOR, (-1,)), (TENSOR, (-1, 1)), (TOKEN, (EXPERTS, -1)), (BLOCK, (EXPERTS, -1))],
)
def test_weight_scales_may_be_flat_as_vllm_and_aiters_tests_have_them(kind, shape):
    layer = Layer(kind)
    flat = {name: layer.arguments[name].reshape(shape) for name in ("w1_scale", "w2_scale")}
    assert_same(layer(**flat), layer())


def test_another_name_for_blocks_aiters_own_enums_and_tuning_change_nothing():
    layer, foreign = Layer(BLOCK), enum.Enum("QuantType", {"per_128x128": 5}).per_128x128
    tuning = {"block_size_M": 32, "moe_sorting_dispatch_policy": 1, "splitk": 2}
    assert_same(layer(quant_type=foreign, **tuning), layer())


def test_padding_of_zeros_gives_the_result_without_it():
    plain = Layer(TOKEN, shuffled=False)
    x, w1, w2 = (plain.arguments[name] for name in ("hidden_states", "w1", "w2"))

    def padded(tensor, *amounts):
        return functional.pad(tensor.float(), amounts).to(tensor.dtype)

    result = plain(
        hidden_states=padded(x, 0, 64),
        w1=shuffle_weight(padded(w1.unflatten(1, (2, -1)), 0, 64, 0, 32).flatten(1, 2)),
        w2=shuffle_weight(padded(w2, 0, 32, 0, 64)),
        w1_scale=padded(plain.arguments["w1_scale"].view(EXPERTS, 2, -1), 0, 32).flatten(1),
        w2_scale=padded(plain.arguments["w2_scale"], 0, 0, 0, 64),
        hidden_pad=64,
        intermediate_pad=32,
    )
    assert_mixture(result, padded(plain.expected(), 0, 64))


@pytest.mark.parametrize(
    ("activation", "limit", "parts", "function"),
    [
        ("Gelu", None, 2, gated(functional.gelu)),
        ("Silu", 0.0, 2, gated(functional.silu)),
        ("Silu", 1.5, 2, gated(functional.silu, 1.5)),
        ("Gelu", 1.5, 2, gated(functional.gelu, 1.5)),
        ("Swiglu", None, 2, gated(steep_silu, 7, 1)),
        ("Swiglu", 0.0, 2, gated(steep_silu, 7, 1)),
        ("Swiglu", 1.5, 2, gated(steep_silu, 1.5, 1)),
        ("Silu", None, 1, functional.silu),
        ("Gelu", 0.0, 1, functional.gelu),
    ],
)
def test_activations_and_biases(default_device, activation, limit, parts, function):
    layer = Layer(TOKEN, default_device, parts=parts)
    options = {"activation": ActivationType[activation], "swiglu_limit": limit}
    layer.check(function, **options, **layer.biases())


@pytest.mark.parametrize("doweight_stage1", [False, True])
def test_static_scales_saturate_before_the_routers_weight(fast_device, doweight_stage1):
    layer = Layer(TENSOR, fast_device)
    scales = torch.tensor([[2.0**-8], [2.0**-9]], device=fast_device)
    options = {"a1_scale": scales[0], "a2_scale": scales[1], "doweight_stage1": doweight_stage1}
    layer.check(**options)
    for name in ("a1_scale", "a2_scale"):
        assert oracle.relative_error(layer(**options | {name: None}), layer(**options)) > 0.1


@each_quant_type
def test_the_routers_weight_may_go_before_the_first_bias(fast_device, kind):
    layer = Layer(kind, fast_device)
    layer.check(doweight_stage1=True, **layer.biases())


@each_quant_type
@pytest.mark.parametrize("doweight_stage1", [False, True])
def test_tokens_in_fp8_are_not_rounded_again(fast_device, kind, doweight_stage1):
    layer = Layer(kind, fast_device, E4M3FNUZ)
    x = random_operand((TOKENS, HIDDEN), TOKEN_BLOCKS[kind], E4M3FNUZ, fast_device)
    x.data.view(torch.uint8)[0, :64] = 0x7F  # 240, which AITER's quantisers reach and ours do not
    options = {"doweight_stage1": doweight_stage1, "dtype": torch.float32}
    result = layer(hidden_states=x.data, a1_scale=x.scale, **options)
    assert_mixture(result, layer.expected(tokens=oracle.values(x).cpu(), **options))


@pytest.mark.parametrize(
    ("given", "dtype"),
    [
        (torch.bfloat16, None),
        (torch.float16, None),
        (torch.bfloat16, torch.float16),
        (torch.float32, torch.bfloat16),
        (E4M3, torch.bfloat16),
        (E4M3, torch.float16),
    ],
    ids=name_of,
)
def test_the_result_has_the_type_that_is_asked_for(default_device, given, dtype):
    layer = Layer(TOKEN, default_device)
    x = layer.arguments["hidden_states"].to(given)
    scale = torch.ones(TOKENS, device=x.device) if given == E4M3 else None
    result = layer(hidden_states=x, a1_scale=scale, dtype=dtype)
    wanted = layer.expected(tokens=None if scale is None else x.cpu().double(), hidden_states=x)
    assert result.dtype == (dtype or given)
    assert oracle.relative_error(result.cpu(), wanted) < 0.03


@pytest.mark.parametrize("dtype", [torch.int32, torch.bool], ids=name_of)
def test_a_mask_numbers_this_ranks_experts_in_order(fast_device, dtype):
    layer = Layer(TOKEN, fast_device)
    mask = torch.tensor([0, 1, 1, 0, 0, 1, 0], device=fast_device).to(dtype)
    ids = (torch.arange(2 * TOKENS).view(TOKENS, 2) % 7).int()
    local = torch.tensor([-1, 0, 1, -1, -1, 2, -1])[ids]
    result = layer(topk_ids=ids.to(fast_device), expert_mask=mask)
    assert_mixture(result, layer.expected(topk_ids=local))


@pytest.mark.parametrize("doweight_stage1", [False, True])
def test_rows_past_the_local_tokens_are_zeros_whatever_they_hold(fast_device, doweight_stage1):
    layer = Layer(BLOCK, fast_device)
    wanted = layer.expected(doweight_stage1=doweight_stage1)
    layer.arguments["hidden_states"][4:] = layer.arguments["topk_weight"][4:] = NAN
    count = torch.tensor([4], dtype=torch.int32, device=fast_device)
    result = layer(num_local_tokens=count, doweight_stage1=doweight_stage1)
    assert_mixture(result[:4], wanted[:4])
    assert not result[4:].any()


@each_quant_type
def test_no_tokens_and_no_gradient(kind):
    layer = Layer(kind)
    empty = {name: layer.arguments[name][:0] for name in ("topk_ids", "topk_weight")}
    result = layer(hidden_states=torch.empty(0, HIDDEN, requires_grad=True), **empty)
    assert (result.shape, result.requires_grad) == ((0, HIDDEN), False)


@pytest.mark.parametrize("kind", [TENSOR, BLOCK], ids=lambda kind: kind.name)
def test_it_traces_as_one_graph(default_device, kind):
    torch.compiler.reset()
    layer = Layer(kind, default_device)
    ones = torch.ones(EXPERTS, dtype=torch.int32, device=default_device)
    options = {"expert_mask": ones, "activation": ActivationType.Swiglu, "swiglu_limit": 2.0}
    if kind == BLOCK:
        options["num_local_tokens"] = 5 * ones[:1]
    compiled = torch.compile(fused_moe, fullgraph=True, dynamic=kind == BLOCK, backend="eager")
    assert_same(compiled(**layer.arguments, **options), layer(**options))


@pytest.mark.parametrize("name", ["w1", "w2"])
def test_a_weight_without_a_mark_is_never_guessed_at(name):
    layer = Layer(TOKEN, shuffled=False)
    weight = torch.nn.Parameter(shuffle_weight(layer.arguments[name]), requires_grad=False)
    for unmarked in (weight, layer.arguments[name].clone()):
        with pytest.raises(ValueError, match=f"{name} must be marked is_shuffled"):
            layer(**{name: unmarked})
    weight.is_shuffled = True
    layer.check(**{name: weight})


def codes(*shape, dtype=E4M3):
    return stored(torch.zeros(shape).to(dtype), True)


ONE, COUNT = torch.ones(1), torch.ones(1, dtype=torch.int32)
FP8_TOKENS = {"hidden_states": torch.zeros(TOKENS, HIDDEN).to(E4M3), "dtype": torch.bfloat16}
UNGATED = {"w1": codes(3, 256, 256), "w1_scale": ONE}


@pytest.fixture(scope="module")
def valid():
    return Layer(TOKEN)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quant_type": QuantType.No}, "quant_type must be one of QuantType.per_Tensor"),
        ({"quant_type": QuantType.per_256x128}, "quant_type must be"),
        ({"quant_type": ActivationType.Gelu}, "quant_type must be"),
        ({"activation": ActivationType.Situv2}, "activation must be one of ActivationType.Silu"),
        ({"activation": ActivationType.No}, "activation must be"),
        (UNGATED | {"activation": ActivationType.Swiglu}, "w1 has no gate; got Swiglu"),
        (UNGATED | {"swiglu_limit": 7.0}, "w1 has no gate; got Silu and 7"),
        ({"swiglu_limit": -1.0}, "swiglu_limit must be positive"),
        ({"gate_mode": "interleave"}, "gate_mode must be 'separated'"),
        ({"shared_expert_id": 3}, "shared_expert_id must be -1"),
        *[
            ({name: ONE}, f"^{name} must be None")
            for name in (
                *("beta", "linear_beta", "stage2_scatter", "a1_scale", "a2_scale"),
                *("shared_w1", "shared_w2", "shared_w1_scale", "shared_w2_scale"),
            )
        ],
        ({"w1": codes(3, 512, 256, dtype=torch.int8)}, "w1 must have a floating type"),
        ({"w2": codes(3, 256, 256, dtype=torch.bfloat16)}, "w2.dtype"),
        ({"w2": codes(3, 256, 256, dtype=E5M2)}, "w2 must have the type of w1"),
        ({"w1": codes(3, 384, 256)}, r"w1 must have shape \(E, 2 \* I, H\)"),
        ({"w1": codes(3, 192, 256), "w2": codes(3, 256, 96), "quant_type": BLOCK}, "whole blocks"),
        ({"w1_scale": None}, "w1_scale must be given"),
        ({"w2_scale": torch.ones(3, 1, 256)}, r"w2_scale must have shape \(3, 256, 1\)"),
        ({"quant_type": TENSOR, "w1_scale": torch.ones(3, 2)}, r"w1_scale .* \(3, 1, 1\)"),
        ({"quant_type": BLOCK, "w1_scale": torch.ones(3, 2, 4)}, r"w1_scale .* \(3, 4, 2\)"),
        (FP8_TOKENS, "a1_scale must be given"),
        (FP8_TOKENS | {"a1_scale": torch.ones(1, HIDDEN)}, r"a1_scale must have shape \(7, 1\)"),
        (FP8_TOKENS | {"a1_scale": ONE, "dtype": None}, "^dtype must be one of"),
        (FP8_TOKENS | {"hidden_states": torch.zeros(7, 256).to(E5M2)}, "or have w1's type"),
        ({"hidden_states": torch.zeros(1, 7, 256)}, "hidden_states must have 2 dimensions"),
        ({"topk_ids": torch.zeros(6, 2).int()}, r"topk_ids must have shape \(7, topk\)"),
        ({"topk_weight": torch.zeros(7, 3)}, "topk_weight must have shape"),
        ({"bias1": torch.zeros(512)}, r"bias1 must have shape \(3, 512\)"),
        ({"expert_mask": torch.ones(3)}, "expert_mask.dtype"),
        ({"expert_mask": torch.ones(1, 3).int()}, "expert_mask must have one dimension"),
        ({"num_local_tokens": torch.ones(3).int()}, "num_local_tokens must have one element"),
    ],
)
def test_what_is_not_supported_is_named(valid, changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        valid(**changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"a1_scale": torch.ones(3)}, "a1_scale must have one element"),
        ({"a2_scale": torch.ones(3)}, "a2_scale must have one element"),
        ({"num_local_tokens": COUNT}, "num_local_tokens must be None"),
    ],
)
def test_one_scale_for_a_tensor_has_limits_of_its_own(changes, message):
    with pytest.raises(ValueError, match=message):
        Layer(TENSOR)(**changes)

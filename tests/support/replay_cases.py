"""A call that reaches each operator, for any number of rows."""

import contextlib
from unittest import mock

import torch

import fp8kit
from fp8kit import QTensor
from fp8kit.backends.attention import HeadNorms
from fp8kit.backends.epilogues import Attention, Encoding, Epilogue, Window
from fp8kit.blocks import scale_shape
from fp8kit.compat import aiter, vllm
from fp8kit.compat.torch import scaled_grouped_mm
from fp8kit.ops.attention.encoded import attend
from fp8kit.ops.attention.rotary import embed_positions
from fp8kit.ops.conv.pooling import max_pool
from fp8kit.ops.gemm.epilogue import finish, gemm_with_epilogue
from fp8kit.ops.gemm.joined import joined_gemm
from fp8kit.ops.quantize.activated import activating_quantizer
from fp8kit.ops.quantize.both_ways import gated_both_ways
from fp8kit.runtime import operators
from fp8kit.runtime.recording import leaves
from fp8kit.scales import Scaling
from tests.support import E8M0, RECIPES, offsets_of
from tests.support.expert_layers import BLOCKS

EXPERTS = 3


@contextlib.contextmanager
def without_replays():
    with (
        mock.patch.object(operators, "_replays", {}),
        mock.patch.object(operators, "_families", {}),
        mock.patch.object(operators, "card_of", return_value=None),
    ):
        yield


def tensors_of(result):
    return [each for each in leaves(result) if isinstance(each, torch.Tensor)]


def replay_cases(m, n, k, device):
    """For each name, a function with no arguments that calls it on new tensors."""
    own, inner = fp8kit.fp8_dtype(device), n // 2

    def normal(*shape):
        return torch.randn(shape, device=device, dtype=torch.bfloat16)

    def quantized(*shape, block="row"):
        with fp8kit.use_backend("reference"):
            return fp8kit.quantize(normal(*shape), block=block)

    def trained(recipe, groups=()):
        inputs = [normal(m, k), normal(*groups, n, k), normal(*groups, n)]
        grad = normal(m, n)

        def step():
            x, weight, bias = leaves = [each.detach().requires_grad_() for each in inputs]
            if groups:
                result = fp8kit.grouped_linear(x, weight, offsets, bias, recipe=recipe)
            else:
                result = fp8kit.linear(x, weight, bias, recipe=recipe)
            return result, torch.autograd.grad(result, leaves, grad)

        return step

    def frozen(recipe):
        with fp8kit.use_backend("reference"):
            layer = fp8kit.nn.Linear.from_weight(normal(n, k), normal(n), recipe=recipe)
        return lambda: layer(x[None])

    def through_frozen():
        result = fp8kit.linear(leaf := x.detach().requires_grad_(), b)
        return result, torch.autograd.grad(result, leaf, result)

    def mixture(recipe, **options):
        block = BLOCKS[recipe][0]
        scales = [torch.rand(scale_shape(block, each.shape), device=device) for each in codes]
        weights = [QTensor(*each, block) for each in zip(codes, scales, strict=True)]
        return lambda: fp8kit.fused_moe(x, *weights, ids, shares, recipe=recipe, **options)

    def trained_mixture(recipe, activation="silu"):
        inputs = [x, *stacks, shares, normal(EXPERTS, 2 * inner), normal(EXPERTS, k)]

        def step():
            leaves = [each.detach().requires_grad_() for each in inputs]
            result = fp8kit.fused_moe(
                *leaves[:3], ids, leaves[3], gate_up_bias=leaves[4], down_bias=leaves[5],
                recipe=recipe, activation=activation,
            )  # fmt: skip
            return result, torch.autograd.grad(result, leaves, other)

        return step

    def paged(out=None):
        cache = torch.zeros(4, 64, 1, 64 + 4, dtype=torch.uint8, device=device)
        fp8kit.store_paged_keys(keys, cache, slots, own)
        arguments = queries[:, None], cache, head_weights, lengths, table
        if out is None:
            return fp8kit.paged_mqa_logits(*arguments, 128)
        aiter.deepgemm_fp8_paged_mqa_logits(
            *arguments[:3], out, *arguments[3:], 128, KVBlockSize=64
        )
        return out

    def decode():
        kv_cache.store(keys[:, None], keys[:, None], slots)
        return fp8kit.paged_attention(
            tokens.transpose(1, 2)[:, :9], kv_cache, lengths[:1], table[:1]
        )

    tokens, kv_cache = normal(1, 2, m, 64), fp8kit.KVCache(4, 64, 1, 64, device=device)
    x, other, weight, bias = normal(m, k), normal(m, k), normal(k), normal(n)
    a, b, experts = quantized(m, k), quantized(n, k), quantized(2, n, k)
    blocks = quantized(m, k, block=(1, 128)), quantized(n, k, block=(128, 128))
    offsets, scale = offsets_of([m // 3, m - m // 3], device), torch.full((), 0.01, device=device)
    image, taps = quantized(1, 16, 3, m, block="tensor"), quantized(16, 16, 3, 1, block="outer")
    queries, keys, head_weights = quantized(m, 16, 64).data, normal(128, 64), normal(m, 16)
    slots, lengths = torch.arange(128, device=device), offsets.new_full((m,), 100)
    table, stored_keys = offsets_of([0, 1], device).expand(m, 2), quantized(40, 64)
    heads, encoding = quantized(1, 2, m, 32, block="tensor").data, Encoding(own, 0.05, 224.0)
    pixels, turned, residual = normal(1, 16, 4, m + 1), normal(k, m).T, normal(m, n)
    shuffled = b.preshuffle()
    stacks = [normal(EXPERTS, *shape) / 16 for shape in ((2 * inner, k), (k, inner))]
    codes = [each.to(own) for each in stacks]
    ids, shares = torch.randint(-1, EXPERTS, (m, 2), device=device), normal(m, 2)
    static = {"gate_up_input_scale": scale.expand(EXPERTS), "down_input_scale": scale}
    return {
        "cast": lambda: fp8kit.cast(x, own),
        "quantize": lambda: fp8kit.quantize(x),
        "quantize, tensor": lambda: fp8kit.quantize(x[None], block="tensor"),
        "quantize, blocks": lambda: fp8kit.quantize(x[None], block=(1, 32), pow2=True),
        "quantize, given and strided": lambda: fp8kit.quantize(turned, scale=scale),
        "quantize, into": lambda: vllm.scaled_fp8_quant(x, output=torch.empty_like(a.data)),
        "rms_norm": lambda: fp8kit.rms_norm_quantize(x, weight),
        "add_rms_norm": lambda: fp8kit.add_rms_norm_quantize(x, other, weight, block=(1, 128)),
        "gated_rms_norm": lambda: fp8kit.gated_rms_norm_quantize(x, other, weight, block=(4, 32)),
        "activated": lambda: activating_quantizer([x, other], ("identity", "gelu"), Scaling(own)),
        "gated": lambda: gated_both_ways(
            [x, other, x], "silu", [None] * 2, Scaling(own), True, True
        ),
        "silu_mul": lambda: fp8kit.silu_mul_quantize(x),
        "gemm": lambda: fp8kit.gemm(a, b, bias=bias),
        "gemm, blocks": lambda: fp8kit.gemm(*blocks, out_dtype=torch.float32),
        "gemm, preshuffled": lambda: fp8kit.gemm(a, shuffled),
        "gemm, into": lambda: fp8kit.gemm(a, b, out=x.new_empty(n, m).T),
        "joined_gemm": lambda: joined_gemm(a, [b, b], torch.bfloat16),
        "gemm_with_epilogue": lambda: gemm_with_epilogue(
            a, b, bias, Epilogue(activation="gelu", encoding=encoding), torch.float16, False
        ),
        "finish": lambda: finish(residual, Epilogue(residual, "silu"), torch.float32),
        "grouped_gemm": lambda: fp8kit.grouped_gemm(a, experts, offsets),
        "scaled_grouped_mm": lambda: scaled_grouped_mm(a.data.T, a.data, scale, scale, offsets),
        "conv2d": lambda: fp8kit.conv2d(image, taps, padding=(1, 0)),
        "max_pool": lambda: max_pool(pixels, (2, 2), Window(), encoding, True),
        "attend": lambda: attend(
            Attention(heads, heads, heads, None, 1e-5, encoding, 1e-3), None, torch.float16
        ),
        "attention": lambda: fp8kit.attention(tokens, tokens[:, :1], tokens[:, 1:], causal=True),
        "paged_attention": decode,
        "embed_positions": lambda: embed_positions(
            tokens[0].transpose(0, 1), head_weights, head_weights, HeadNorms(*keys[:2], 1, 1e-6)
        ),
        "mqa_logits": lambda: fp8kit.mqa_logits(
            queries, stored_keys, head_weights, 0 * lengths, lengths
        ),
        "paged_mqa_logits": paged,
        "paged_mqa_logits, into": lambda: paged(torch.empty(m, 128, device=device)),
        **{f"frozen, {recipe}": frozen(recipe) for recipe in (*RECIPES, "mxfp8")},
        "frozen, one row": lambda: fp8kit.linear(x[:1], b, bias),
        "frozen, both passes": through_frozen,
        "frozen, from codes": lambda: fp8kit.linear(QTensor(a.data, a.scale, "row"), b),
        **{f"trained, {recipe}": trained(recipe) for recipe in RECIPES[:3]},
        **{f"trained groups, {recipe}": trained(recipe, (2,)) for recipe in RECIPES[:3]},
        **{f"experts, {recipe}": mixture(recipe) for recipe in RECIPES},
        "experts, static and mapped": mixture(
            "rowwise", expert_map=offsets_of([2, -2], device), **static
        ),
        **{f"experts trained, {recipe}": trained_mixture(recipe) for recipe in RECIPES[:3]},
        "experts in steps": trained_mixture("rowwise", lambda h: h[:, :inner] * h[:, inner:]),
        "experts in steps, own activation": trained_mixture(fp8kit.Recipe(amax_limit=2.0)),
        "trained, mxfp8": trained("mxfp8"),
        "gemm, E8M0 row scales": lambda: fp8kit.gemm(fp8kit.quantize(x, scale_dtype=E8M0), b),
        "trained, other blocks": trained(fp8kit.Recipe((32, 32), (1, 32))),
    }

"""A small call of each operator, as a function of its float tensors."""

import torch

import fp8kit
from fp8kit import QTensor
from fp8kit.compat import aiter, vllm
from fp8kit.compat.torch import scaled_grouped_mm, scaled_mm
from tests.support import E4M3, offsets_of

M, N, K = 16, 32, 32


def operator_calls(device):
    """For each name, a function that gives a tensor, and the tensors to call it with."""

    def normal(*shape):
        return torch.randn(shape, device=device)

    def positive(*shape):
        return torch.rand(shape, device=device) + 0.5

    def codes(*shape):
        return normal(*shape).to(E4M3)

    a, b, experts, image, taps = (
        codes(*shape) for shape in [(M, K), (N, K), (2, N, K), (1, 16, 4, 4), (16, 16, 1, 1)]
    )
    offsets, queries = offsets_of([5, M - 5], device), codes(2, 16, K)
    starts, ends = offsets_of([0, 0], device), offsets_of([M, 0], device)
    slots, table = torch.arange(M, device=device), starts[:, None]
    frozen = fp8kit.nn.Linear.from_weight(normal(N, K))

    def rows(data, scale):
        return QTensor(data, scale, "row")

    def gemm(a_scale, b_scale, bias):
        return fp8kit.gemm(rows(a, a_scale), rows(b, b_scale), bias=bias)

    def grouped_gemm(a_scale, b_scale, bias):
        return fp8kit.grouped_gemm(rows(a, a_scale), rows(experts, b_scale), offsets, bias=bias)

    def conv2d(x_scale, weight_scale, bias):
        x, weight = QTensor(image, x_scale, "tensor"), QTensor(taps, weight_scale, "outer")
        return fp8kit.conv2d(x, weight, bias)

    def linear(x, scale, bias, input_scale):
        return fp8kit.linear(x, rows(b, scale), bias, input_scale=input_scale)

    def trained(x, weight, bias, grad):
        leaves = [each.detach().requires_grad_() for each in (x, weight, bias)]
        if weight.ndim == 2:
            result = fp8kit.linear(*leaves)
        else:
            result = fp8kit.grouped_linear(*leaves[:2], offsets, leaves[2])
        parts = result.detach(), *torch.autograd.grad(result, leaves, grad)
        return torch.cat([each.flatten() for each in parts])

    def paged_logits(keys, weights):
        cache = torch.zeros(1, M, 1, K + 4, dtype=torch.uint8, device=device)
        fp8kit.store_paged_keys(keys, cache, slots, E4M3)
        return fp8kit.paged_mqa_logits(queries[:, None], cache, weights, ends, table, M)

    def paged_attention(q, k, v, scale):
        cache = fp8kit.KVCache(1, M, 1, K, device=device, value_scale=scale)
        cache.store(k[:, None], v[:, None], slots)
        return fp8kit.paged_attention(q, cache, ends, table)

    def norm(x, weight, residual):
        quantized, sums = fp8kit.add_rms_norm_quantize(x, residual, weight)
        return quantized.dequantize() + sums

    def vllm_quant(x, limit):
        pair = vllm.scaled_fp8_quant(x, scale_ub=limit, use_per_token_if_dynamic=True)
        return rows(*pair).dequantize()

    x, row_scales = normal(M, K), (positive(M, 1), positive(N, 1))
    return {
        "cast": (lambda x: fp8kit.cast(x, E4M3).float(), x),
        "quantize": (lambda x, s: fp8kit.quantize(x, scale=s).dequantize(), x, positive(M, 1)),
        "to_format": (lambda s: rows(a, s).to_format(torch.float8_e5m2).scale, positive(M, 1)),
        "norm": (norm, x, normal(K), normal(M, K)),
        "gemm": (gemm, *row_scales, normal(N)),
        "grouped_gemm": (grouped_gemm, positive(M, 1), positive(2, N, 1), normal(2, N)),
        "conv2d": (conv2d, positive(), positive(16, 1, 1, 1), normal(16)),
        "linear": (linear, x, positive(N, 1), normal(N), positive()),
        "layer": (frozen, x),
        "trained": (trained, x, normal(N, K), normal(N), normal(M, N)),
        "trained groups": (trained, x, normal(2, N, K), normal(2, N), normal(M, N)),
        "logits": (
            lambda s, weights: fp8kit.mqa_logits(queries, rows(a, s), weights, starts, ends),
            positive(M, 1),
            normal(2, 16),
        ),
        "paged logits": (paged_logits, x, normal(2, 16)),
        "attention": (fp8kit.attention, *normal(3, 1, 2, M, K)),
        "paged attention": (paged_attention, normal(2, 1, 1, K), x, x, positive()),
        "aiter": (lambda s, t: aiter.gemm_a8w8(a, b, s, t), *row_scales),
        "scaled_mm": (
            lambda s, t: scaled_mm(a, b.T, s, t.T, out_dtype=torch.float32),
            *row_scales,
        ),
        "scaled_grouped_mm": (
            lambda s, t: scaled_grouped_mm(a, b.T, s, t, offsets),
            positive(2 * M),
            positive(2 * N),
        ),
        "vllm": (vllm_quant, x, positive(1)),
    }


OPERATORS = list(operator_calls("cpu"))

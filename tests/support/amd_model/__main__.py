"""`python -m amd_model TARGET [PATTERN]` runs the cases that match, and prints them as JSON."""

import json
import re
import sys
import tempfile
from dataclasses import asdict

import torch

import fp8kit
from fp8kit.backends.portable.parts.converters import conversion_fault
from fp8kit.check.cases.case import PRODUCT_BOUND, Case, random_operand
from fp8kit.check.cases.fused import FUSED_BOUND, dynamic_error
from fp8kit.check.cases.kernels import kernel_cases
from fp8kit.check.cases.logits import LOGITS_BOUND
from fp8kit.check.cases.moe_layers import moe_layer_cases
from fp8kit.check.device_check import run_case
from fp8kit.check.oracles import logits_oracle, oracle
from fp8kit.check.stand_in import pretend_to_be
from fp8kit.compat.aiter import deepgemm_fp8_paged_mqa_logits
from fp8kit.devices import known_gpu
from tests.support import expected_quantization
from tests.support.amd_model.host import Card
from tests.support.expert_layers import layer
from tests.support.logits_inputs import PagedCall


def _spread_over_4_gib(matrix):
    """Buffer instructions count bytes in 32 bits. Pages that are never touched cost nothing."""
    row_length = 2**28 // matrix.element_size()
    return matrix.new_empty(len(matrix), row_length)[:, : matrix.shape[1]].copy_(matrix)


def _distant_product_error(device):
    a, b = (random_operand(18, 144, fp8kit.fp8_dtype(device), "row", device, i) for i in (0, 1))
    distant = fp8kit.QTensor(_spread_over_4_gib(b.data), b.scale, "row")
    out = _spread_over_4_gib(torch.full((18, 18), torch.nan))
    return oracle.worst_error(fp8kit.gemm(a, distant, out_dtype=out.dtype, out=out), a, b)


def _distant_quantize_error(device):
    x = torch.randn(18, 144)
    expected = oracle.quantized_values(x, fp8kit.fp8_dtype(device), 1, 144)
    return oracle.relative_error(oracle.values(fp8kit.quantize(_spread_over_4_gib(x))), expected)


def _distant_fused_error(device):
    """With groups that make the norm take a pass of its own."""
    (x, residual), weight = torch.randn(2, 18, 144), torch.randn(144)
    distant = _spread_over_4_gib(residual)
    result, _ = fp8kit.add_rms_norm_quantize(x, distant, weight, block=(1, 48))
    return dynamic_error(result, oracle.rms_norm(x.double() + residual, weight))


def _distant_training_error(device):
    """The input's rows and the weight's matrices, forward and backward, beside dense copies."""
    x, weight, grad = torch.randn(144, 32), torch.randn(18, 16 * 32), torch.randn(144, 16)
    offsets = torch.tensor([0] * 16 + [5, 144], dtype=torch.int32)
    distant_x = x.new_empty(144, 2**23)[:, :32].copy_(x)
    results = []
    for rows, matrices in ((x, weight), (distant_x, _spread_over_4_gib(weight))):
        leaves = rows.requires_grad_(), matrices.view(18, 16, 32).requires_grad_()
        result = fp8kit.grouped_linear(*leaves, offsets)
        results.append([result, *torch.autograd.grad(result, leaves, grad)])
    return float(not all(map(torch.equal, *results)))


def _distant_experts_error(device):
    """The tokens and the result's gradient are gathered from afar, beside dense copies."""
    x, gate_up, down, ids, shares = layer(18, device, hidden=32, inner=16)
    grad, results = torch.randn(18, 32), []
    for rows, of_result in ((x, grad), (_spread_over_4_gib(x), _spread_over_4_gib(grad))):
        leaves = [each.requires_grad_() for each in (rows, gate_up, down, shares)]
        result = fp8kit.fused_moe(*leaves[:3], ids, shares)
        results.append([result, *torch.autograd.grad(result, leaves, of_result)])
        with torch.no_grad():
            for options in ({"recipe": "weight_only"}, {"gate_up_input_scale": torch.ones(3)}):
                results[-1].append(fp8kit.fused_moe(*leaves[:3], ids, shares, **options))
    return float(not all(map(torch.equal, *results)))


def _distant_logits_error(device):
    """Distant keys are stored in distant pages, and scored into distant rows."""
    call = PagedCall([127] * 9, 64, 2, 64, 128, fp8kit.fp8_dtype(device))
    q, cache, weights, lengths, table, width = call.arguments()
    cache = _spread_over_4_gib(cache.flatten(1)).view(cache.shape)
    keys = torch.randn(18, 128)
    fp8kit.store_paged_keys(_spread_over_4_gib(keys), cache, 64 * torch.arange(18), q.dtype)
    codes, scales = expected_quantization(keys, q.dtype, "row")
    call.codes[:, 0], call.scales[:, 0] = codes.view(q.dtype), scales[:, 0]
    out = _spread_over_4_gib(torch.full((18, width), torch.nan))
    deepgemm_fp8_paged_mqa_logits(q, cache, weights, out, lengths, table, width, KVBlockSize=64)
    return logits_oracle.error(out, call.expected())


def _trial_error(device):
    return float(bool(conversion_fault(device)))


def main(target, pattern=""):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    architecture, outcomes = known_gpu(target), []
    cases = [
        *kernel_cases(architecture),
        Case("gemm", "rows beyond 4 GiB", _distant_product_error, PRODUCT_BOUND),
        Case("quantize", "rows beyond 4 GiB", _distant_quantize_error),
        Case("quantize", "fused, rows beyond 4 GiB", _distant_fused_error, FUSED_BOUND),
        Case("grouped_gemm", "training on rows beyond 4 GiB", _distant_training_error),
        Case("fused_moe", "tokens beyond 4 GiB", _distant_experts_error),
        *moe_layer_cases(),
        *[Case("cast", "the trial of conversions", _trial_error)] * architecture.fp8_units,
        Case("logits", "rows and pages beyond 4 GiB", _distant_logits_error, LOGITS_BOUND),
    ]
    with tempfile.TemporaryDirectory() as folder, fp8kit.use_backend("portable"):
        card = Card(target, folder)
        pretend_to_be(architecture, card.run)
        for case in cases:
            if re.search(pattern, case.label):
                card.launches = 0
                outcome = run_case(case, torch.device("cpu"))
                outcomes.append(asdict(outcome) | {"launches": card.launches})
    print(json.dumps(outcomes))


main(*sys.argv[1:])

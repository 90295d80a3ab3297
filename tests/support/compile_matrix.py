"""Which cases `make test` compiles. `make test-targets` compiles them for all targets, in full."""

import re

import pytest

from fp8kit.check.cases.kernels import kernel_cases
from fp8kit.devices import known_gpu

MAIN_TARGETS = ("gfx942", "sm90")

# ptxas is slow, so NVIDIA's targets get each kernel and tile once, and a few of their variants.
_SPARED = "K split|float32 out|, block scales|grouped_gemm: (block|e|weight|along K, e)"
_SPARED += "|conv2d: (e4m3|float16|dequantised)"
_NVIDIA_CASES = rf"^(?!.*({_SPARED}))|^gemm: row scales.*tile 16x|^gemm: e4m3fnuz, float32"

_RARER_OPERANDS = (
    "^gemm: (?!row scales, preshuffled)"
    ".*(preshuffled|float32 out|, block scales|odd N|tensor scales|on both)"
)
_RARER_OPERANDS += (
    "|^fused_moe: (?!sorting|dispatching codes|combining 2|silu, b|block scales, (gated|few))"
)
_RARER_OPERANDS += "|^attention: prompt, heads of (?!128|256)|^paged_attention: pages of (?!64)"
_RARER_OPERANDS += "|^gemm: every (e5m2|e4m3fnuz code, w)|^linear: (?!row scales, one|block scales)"
_RARER_OPERANDS += "|^(cast|quantize): .*e5m2|^logits: (contiguous, (32|130)|pages of [13],)"
_RARER_OPERANDS += "|^quantize: (fused (add|gelu,)|an upper|.*block (column|tensor))"
_RARER_OPERANDS += "|^attention: (RoPE on 24|272 keys)|^conv2d: (1x1|three)"
# gfx942 has the portable product's other variants.
_RARER_ON_HOPPER = r"|^gemm: (?!row scales.*tile 16x|weight only \(|odd K).*portable backend"


def each_target_and_share(targets):
    quick = [
        pytest.param(each, quick_cases, id=f"{each}-quick")
        for each in targets
        if each in MAIN_TARGETS
    ]
    full = [pytest.param(each, all_cases, id=each, marks=pytest.mark.slow) for each in targets]
    return pytest.mark.parametrize(("target", "share"), quick + full)


def all_cases(target):
    """A pattern for `fp8kit check --only`."""
    return "" if target.startswith("gfx") else _NVIDIA_CASES


def quick_cases(target):
    """Each kernel with one tile for each common kind of operand."""
    cases, kept, pattern = list(kernel_cases(known_gpu(target))), {}, all_cases(target)
    rarer = _RARER_OPERANDS + _RARER_ON_HOPPER * (target == "sm90")
    for case in cases:
        if re.search(pattern, case.label) and not re.search(rarer, case.label):
            plan, kind = case.plan, (case.operator, case.name)
            if plan is not None:
                kind += (plan.backend, plan.kernel, bool(plan.copied), plan.splits)
            kept.setdefault(kind, case.label)
    spared = {case.label for case in cases} - set(kept.values())
    slowest = "fused_moe, whole|fused_moe: tokens beyond"  # of the CPU model's own cases
    return f"^(?!{slowest}|({'|'.join(map(re.escape, sorted(spared)))})$)"

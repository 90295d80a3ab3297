"""Programs that watch Triton's compiles and launches, as vLLM and profilers do."""

import json

import pytest
import torch
import triton

import fp8kit
from tests.support import assert_product, random_operand, run_python

HOOKED_COMPILES = """if True:
    import json, sys, torch, triton, fp8kit
    from fp8kit.devices import known_gpu
    from fp8kit.check.cases.kernels import kernel_cases
    from fp8kit.check.stand_in import pretend_to_be

    card, hooks, before, after = known_gpu(sys.argv[1]), triton.knobs.runtime, set(), set()
    pretend_to_be(card, lambda launch: None)
    hooks.jit_post_compile_hook = lambda fn, **_: after.add(fn.name)
    codes = torch.ones(16, 128).to(torch.float8_e5m2fnuz)
    fp8kit.gemm(fp8kit.quantize(torch.ones(16, 128)), fp8kit.QTensor(codes, torch.ones(()), "row"))

    hooks.jit_cache_hook = lambda fn, **_: before.add(fn.name) or True  # which skips the compile
    kinds = {}
    for case in kernel_cases(card):
        kind = (case.plan.kernel, case.plan.splits, case.plan.copied) if case.plan else case.name
        kinds.setdefault((case.operator, kind), case)
    for case in kinds.values():
        case.run(torch.device("cpu"))
    print(json.dumps([sorted(before), sorted(after)]))
"""


@pytest.mark.slow
def test_compile_hooks_see_every_kernel():
    before, after = json.loads(run_python("-c", HOOKED_COMPILES, "sm90"))
    assert after == ["_quantize", "_tiled_gemm"]
    assert set(before) >= {
        *("_cast", "_quantize", "_both_ways", "_transpose", "_tiled_gemm", "_skinny_gemm"),
        *("_persistent_gemm", "_streamed_logits", "_store_keys", "_convolve", "_max_pool"),
        *("_finish", "_attend", "_sum_parts", "_copy_operand", "_inverse_rms", "_list_tiles"),
    }


@pytest.mark.gpu
@pytest.mark.parametrize("hook", ["jit_cache_hook", "jit_post_compile_hook"])
def test_a_product_is_right_under_a_compile_hook(monkeypatch, hook):
    names = []
    monkeypatch.setattr(triton.knobs.runtime, hook, lambda fn, **_: names.append(fn.name))
    # No other test compiles for these blocks.
    block = (7 if hook == "jit_cache_hook" else 9, 128)
    a, b = (random_operand((rows, 256), block, device="cuda") for rows in (2048, 1024))
    for _ in range(2):
        assert_product(fp8kit.gemm(a, b), a, b)
    assert any(name.endswith("_gemm") for name in names)


@pytest.mark.gpu
@pytest.mark.parametrize("hook", ["launch_enter_hook", "launch_exit_hook"])
def test_a_launch_hook_sees_repeated_calls(hook):
    a, b = (random_operand((64, 256), device="cuda") for _ in range(2))
    chain, launches = getattr(triton.knobs.runtime, hook), []
    with fp8kit.use_backend("portable"):
        expected = fp8kit.gemm(a, b)
        chain.add(launches.append)
        try:
            results = [fp8kit.gemm(a, b) for _ in range(3)]
        finally:
            chain.remove(launches.append)
    assert len(launches) == 3
    assert all(torch.equal(each, expected) for each in results)

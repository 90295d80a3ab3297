from typing import Any, NamedTuple

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from fp8kit.compat.torch import scaled_grouped_mm
from tests.support import (
    E4M3,
    E4M3FNUZ,
    E5M2,
    E5M2FNUZ,
    INF,
    NAN,
    assert_close,
    assert_same,
    group_slices,
    name_of,
    offsets_of,
    strided,
)

FP32 = torch.float32
# Each layout is named after the axis that `offs` splits.
each_layout = pytest.mark.parametrize("layout", ["m", "n", "k", "none"])
poisoned = pytest.mark.usefixtures("poisoned_allocations")


class Arguments(NamedTuple):
    input: Any
    mat2: Any
    scale_a: Any
    scale_b: Any
    offs: Any


def arguments(layout, sizes, device="cpu", dtypes=(E4M3, E4M3), unused=0, m=9, n=17, k=35):
    """With the strides that PyTorch needs, and scales that differ widely."""
    groups, total = len(sizes), sum(sizes) + unused
    shapes = {
        "m": [(total, k), (groups, n, k), (total,), (groups, n)],
        "n": [(groups, m, k), (total, k), (groups, m), (total,)],
        "k": [(m, total), (n, total), (groups * m,), (groups * n,)],
        "none": [(groups, m, k), (groups, n, k), (groups, m), (groups, n)],
    }[layout]
    a, b = ((torch.randn(shapes[i], device=device) * 32).to(dtypes[i]) for i in range(2))
    scales = [2.0 ** (4 * torch.rand(shape, device=device) - 8) for shape in shapes[2:]]
    return Arguments(a, b.mT, *scales, None if layout == "none" else offsets_of(sizes, device))


def expected_result(input, mat2, scale_a, scale_b, offs):
    a, b, scale_a, scale_b = (each.cpu().double() for each in (input, mat2, scale_a, scale_b))
    m, n = a.shape[-2], b.shape[-1]
    if offs is None:
        return a @ b * scale_a[:, :, None] * scale_b[:, None, :]
    if a.ndim == b.ndim:
        result = a.new_zeros(len(offs), m, n)
        for g, span in enumerate(group_slices(offs, len(b))):
            if span.stop > span.start:
                scales = scale_a[g * m : (g + 1) * m].outer(scale_b[g * n : (g + 1) * n])
                result[g] = a[:, span] @ b[span] * scales
        return result
    result = a.new_zeros(m, n)
    for g, span in enumerate(group_slices(offs, m if a.ndim == 2 else n)):
        if a.ndim == 2:
            result[span] = a[span] @ b[g] * scale_a[span].outer(scale_b[g])
        else:
            result[:, span] = a[g] @ b[:, span] * scale_a[g].outer(scale_b[span])
    return result


def check(given):
    result, expected = scaled_grouped_mm(*given, out_dtype=FP32), expected_result(*given)
    assert result.is_contiguous()
    assert_close(result, expected)
    assert not result.cpu()[expected == 0].count_nonzero()
    return result


@poisoned
@pytest.mark.ragged
@each_layout
def test_ragged_and_empty_groups(device, layout):
    check(arguments(layout, [3, 0, 130, 1], device, unused=2))


@poisoned
@pytest.mark.ragged
@each_layout
@pytest.mark.parametrize(
    "dtypes", [(E5M2, E4M3), (E4M3FNUZ, E4M3FNUZ), (E4M3FNUZ, E5M2FNUZ)], ids=name_of
)
def test_other_formats_and_several_tiles(fast_device, layout, dtypes):
    check(arguments(layout, [127, 128, 0, 129, 16], fast_device, dtypes, m=130, n=144, k=272))


@poisoned
@pytest.mark.ragged
@each_layout
def test_any_strides(fast_device, layout):
    given = arguments(layout, [3, 0, 18], fast_device)
    check([None if each is None else strided(each) for each in given])


@poisoned
@each_layout
def test_a_column_major_input(fast_device, layout):
    given = arguments(layout, [16, 32], fast_device, m=32, n=32, k=32)
    check(given._replace(input=given.input.mT.contiguous().mT, mat2=given.mat2.contiguous()))


@poisoned
@each_layout
def test_nothing_to_multiply(fast_device, layout):
    check(arguments(layout, [], fast_device, unused=3))
    check(arguments(layout, [0, 0], fast_device))
    check(arguments(layout, [0, 0], fast_device, unused=3))
    for axis in set("mnk") - {layout}:
        check(arguments(layout, [2, 1], fast_device, **{axis: 0}))


@poisoned
@pytest.mark.ragged
@pytest.mark.parametrize("layout", ["m", "n", "k"])
def test_bad_offsets_stay_inside(fast_device, layout):
    given = arguments(layout, [5] * 4, fast_device)
    check(given._replace(offs=given.offs.new_tensor([-5, 7, 3, 2**31 - 1])))


@poisoned
@pytest.mark.parametrize("garbage", [NAN, INF])
def test_an_empty_groups_scales_and_unused_columns_may_hold_anything(fast_device, garbage):
    given = arguments("k", [0, 5, 0, 3], fast_device, unused=2)
    given.offs[2] = 1  # empty too
    given.scale_a.view(4, -1)[::2] = given.scale_b.view(4, -1)[::2] = garbage
    given.input.view(torch.uint8)[:, 8:] = given.mat2.view(torch.uint8)[8:] = 0x7F
    check(given)


def test_a_nan_reaches_one_row_of_one_group(fast_device):
    given = arguments("k", [5, 3], fast_device)
    expected = check(given)
    given.input.view(torch.uint8)[2, 5], expected[1, 2] = 0x7F, NAN
    assert_same(scaled_grouped_mm(*given, out_dtype=FP32), expected)


@each_layout
def test_output_types_fast_accumulation_and_single_scales(default_device, layout):
    given = arguments(layout, [3, 18], default_device)
    expected = expected_result(*given)
    assert scaled_grouped_mm(*given).dtype == torch.bfloat16
    result = scaled_grouped_mm(*given, None, None, torch.float16, True)
    assert result.dtype == torch.float16
    assert_close(result, expected)
    given.scale_a.fill_(0.5)
    single = given._replace(scale_a=torch.tensor([0.5], device=default_device, requires_grad=True))
    result = scaled_grouped_mm(**single._asdict(), out_dtype=FP32)
    assert not result.requires_grad
    assert_close(result, expected_result(*given))


@each_layout
def test_one_trace_serves_any_sizes_and_offsets(layout):
    torch._dynamo.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(scaled_grouped_mm, fullgraph=True, dynamic=True, backend=counter)
    for sizes in ([3, 0, 18], [200, 60, 0]):
        given = arguments(layout, sizes)
        assert_same(compiled(*given), scaled_grouped_mm(*given))
    assert counter.frame_count == 1


@pytest.mark.gpu
@each_layout
@pytest.mark.parametrize("dtype", [E4M3, E4M3FNUZ], ids=name_of)
def test_inductor_gives_the_same_bits_and_nothing_waits_for_the_device(layout, dtype):
    torch._dynamo.reset()
    given = arguments(layout, [300, 0, 77], "cuda", (dtype, dtype), m=130, n=144, k=272)
    expected = torch.compile(scaled_grouped_mm, fullgraph=True)(*given)
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = scaled_grouped_mm(*given)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(result, expected)


@pytest.mark.gpu
@pytest.mark.hopper
@each_layout
def test_pytorch_agrees(layout):
    given = arguments(layout, [16, 272, 128, 48], "cuda", m=144, n=160, k=272)
    expected = torch._scaled_grouped_mm(*given, out_dtype=torch.bfloat16)
    result = scaled_grouped_mm(*given)
    assert (result.dtype, result.stride()) == (expected.dtype, expected.stride())
    assert_close(result, expected.double())


M, N, K, NONE = (arguments(layout, [3, 2], m=4, n=6, k=8) for layout in ("m", "n", "k", "none"))
REFUSED = [
    (M, {"input": M.input.float()}, TypeError, "input.dtype must be .*got torch.float32"),
    (M, {"mat2": M.mat2.view(torch.uint8)}, TypeError, "mat2 must .*got torch.uint8"),
    (M, {"input": M.input[0]}, ValueError, r"input must have shape .*got \(8,\) and"),
    (M, {"mat2": M.mat2.mT}, ValueError, r"mat2 \(K, N\) or \(G, K, N\); got .*\(2, 6, 8\)"),
    (K, {"mat2": K.mat2[1:]}, ValueError, r"got \(4, 5\) and \(4, 6\)"),
    (NONE, {"mat2": NONE.mat2[1:]}, ValueError, r"got \(2, 4, 8\) and \(1, 8, 6\)"),
    (M, {"mat2": M.mat2.to("meta")}, ValueError, "mat2 must be on .*input, cpu; got meta"),
    (M, {"offs": None}, ValueError, "offs must give each group's end.*got None"),
    (NONE, {"offs": M.offs}, ValueError, "offs must be None when .*got Tensor"),
    (K, {"offs": [3, 5]}, TypeError, "offs must be a torch.Tensor; got list"),
    (M, {"offs": M.offs.long()}, TypeError, "offs.dtype must be .*int32; got torch.int64"),
    (M, {"offs": M.offs[1:]}, ValueError, r"offs must have shape \(2,\).*got \(1,\)"),
    (N, {"offs": M.offs[1:]}, ValueError, r"offs must have shape \(2,\).*got \(1,\)"),
    (K, {"offs": M.offs[None]}, ValueError, r"offs must have shape \(2,\).*got \(1, 2\)"),
    (K, {"offs": M.offs.to("meta")}, ValueError, "offs must be on .*cpu; got meta"),
    (M, {"scale_a": M.scale_a[:, None]}, ValueError, r"scale_a .* \(5,\).*got \(5, 1\)"),
    (M, {"scale_b": M.scale_b.T}, ValueError, r"scale_b .* \(2, 6\).*got \(6, 2\)"),
    (K, {"scale_a": K.scale_a[:4]}, ValueError, r"scale_a .* \(8,\).*got \(4,\)"),
    (N, {"scale_b": N.scale_b.half()}, TypeError, "scale_b.dtype .*float32; got torch.float16"),
    (N, {"scale_a": N.scale_a.to("meta")}, ValueError, "scale_a must be on .*cpu; got meta"),
    (M, {"bias": M.scale_b}, ValueError, "bias must be None.*got Tensor"),
    (M, {"scale_result": M.scale_a}, ValueError, "scale_result must be None.*got Tensor"),
    (M, {"out_dtype": E4M3}, TypeError, "out_dtype must be .*bfloat16.*got torch.float8_e4m3fn"),
    (
        NONE,
        {"input": NONE.input[:, :1].expand(2, 2**30, 8), "scale_a": torch.ones(())},
        ValueError,
        r"input must have fewer than 2\^31 rows",
    ),
]


@pytest.mark.parametrize(("given", "changes", "kind", "message"), REFUSED)
def test_errors_use_pytorchs_argument_names(given, changes, kind, message):
    with pytest.raises(kind, match=message):
        scaled_grouped_mm(**given._asdict() | changes)

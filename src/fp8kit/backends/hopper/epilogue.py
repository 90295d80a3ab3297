"""What a consumer of the persistent product does with its sums: scale them, add the bias, store."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from fp8kit.backends.hopper.gluon_names import barrier, tma_store
from fp8kit.backends.hopper.pipeline import sums_layout
from fp8kit.backends.hopper.schedule import SLAB, tokens_in_rows
from fp8kit.backends.portable.gemms.split_sums import part_of
from fp8kit.backends.portable.parts.activations import expert_activation
from fp8kit.backends.portable.parts.epilogue import activated, codes_of_sums
from fp8kit.backends.portable.parts.expert_rows import encode_rows, store_scales
from fp8kit.backends.portable.parts.operands import (
    Matrix,
    Vector,
    load_bias,
    offset,
    scale_pointers,
    store_tile,
)
from fp8kit.backends.portable.quantizers.scale_rule import finite_amax


@gluon.jit
def load_inputs(
    a_scales, b_scales, bias, row, col, work, N, groups, WIDTH: gl.constexpr, CONFIG: gl.constexpr
):
    """A strip's scales and bias, each in a tuple that is empty if it is not needed.

    A thread takes one column's, to spare registers during the products.
    """
    cols = col + gl.arange(0, WIDTH, gl.BlockedLayout([1], [32], [4], [0]))
    scales, biases = (), ()
    if not CONFIG.scale_steps:
        rows = row + gl.arange(0, SLAB, gl.SliceLayout(1, sums_layout(WIDTH)))
        if CONFIG.gathers:
            tokens = tokens_in_rows(groups, rows, work.end_row)
            by_row = a_scales.ptr + offset(tokens, a_scales.row_stride)
        else:
            by_row = scale_pointers(a_scales, rows, work.end_row)
        by_col = scale_pointers(b_scales, cols, N)
        if groups is not None:
            by_row += offset(work.part, groups.a_scales)
            by_col += offset(work.part, groups.b_scales)
        scales = (gl.load(by_row), gl.load(by_col))
    if bias is not None:
        start = bias.ptr if groups is None else bias.ptr + offset(work.part, groups.bias)
        biases = (load_bias(Vector(start, bias.stride), cols, N),)
    return scales, biases


@gluon.jit
def finish_sums(sums, inputs, numbers, CONFIG: gl.constexpr):
    BY_COL: gl.constexpr = gl.SliceLayout(0, sums.type.layout)
    scales, biases = inputs
    if len(scales):
        sums *= scales[0][:, None] * gl.convert_layout(scales[1], BY_COL)[None, :]
    if len(biases):
        sums += gl.convert_layout(biases[0], BY_COL)[None, :]
    if CONFIG.ending is not None:
        ENDING: gl.constexpr = CONFIG.ending
        sums = codes_of_sums(activated(sums, None, numbers, ENDING), numbers, ENDING)
    return sums


@gluon.jit
def _rounded(x, DTYPE: gl.constexpr):
    """Still as float32. The conversion of a pair is four times as fast as that of one."""
    if gl.bfloat16 == DTYPE:
        x = gl.inline_asm_elementwise(
            "cvt.rn.bf16x2.f32 $0, $1, 0.0;", "=r,r", [x], x.dtype, True, 1
        )
    else:
        x = x.to(DTYPE).to(gl.float32)
    return x


@gluon.jit
def activate_strips(results, target, row, work, CONFIG: gl.constexpr):
    """From gates and ups to the input of the experts' second product. It stores any scales."""
    GATE: gl.constexpr = CONFIG.gate
    ACTIVATION: gl.constexpr = GATE.activation
    DTYPE: gl.constexpr = GATE.dtype
    HOW: gl.constexpr = GATE.writing
    LAYOUT: gl.constexpr = results[0].type.layout
    gate, up = _rounded(results[0], DTYPE), _rounded(results[1], DTYPE)
    values = expert_activation(gate, up, gl.float32, ACTIVATION)
    if HOW.format is not None:
        values = _rounded(values, DTYPE)
        rows = row + gl.arange(0, SLAB, gl.SliceLayout(1, LAYOUT))
        cols = work.cols[0] + gl.arange(0, CONFIG.wide, gl.SliceLayout(0, LAYOUT))[None, :]
        amax = finite_amax(gl.where(cols < target.cols, values, 0.0), False, True)
        amax = gl.convert_layout(amax.reshape(SLAB), rows.type.layout)
        experts, block = work.part + gl.zeros_like(rows), work.cols[0] // CONFIG.wide
        scale = store_scales(target, amax, rows, experts, rows < work.end_row, block, HOW)
        values = encode_rows(values, scale[:, None], HOW)
    return values


@gluon.jit
def store_by_tma(
    out, staging, results, row, work, sizes, groups, WHO: gl.constexpr, CONFIG: gl.constexpr
):
    """`out`, `staging` and `results` have an entry for each strip."""
    M, N, rows_left = sizes[0], sizes[1] // (1 if CONFIG.gate is None else 2), work.end_row - row
    rounded = ()
    for i in gl.static_range(len(out)):
        rounded += (results[i].to(out[i].dtype),)
    tma.store_wait(0)  # only now, so that the last tile's store ran under this tile's products
    barrier()
    for i in gl.static_range(len(out)):
        staging[i].index(WHO).store(rounded[i])
    fence_async_shared()
    barrier()
    if CONFIG.grouped == "k":
        row += work.part * M
    for i in gl.static_range(len(out)):
        buffer = staging[i].index(WHO)
        if groups is not None and rows_left < SLAB:  # TMA would write into the next group
            whole = Matrix(groups.out_ptr, N, 1)
            _store_by_threads(whole, _read_in_chunks(buffer), row, work.cols[i], rows_left, N)
        else:
            tma_store(out[i], [row, work.cols[i]], buffer)


@gluon.jit
def _read_in_chunks(buffer):
    THREADS: gl.constexpr = buffer.shape[1] // 8
    return buffer.load(gl.BlockedLayout([1, 8], [32 // THREADS, THREADS], [4, 1], [1, 0]))


@gluon.jit
def store_directly(out, result, row, col, work, sizes, CONFIG: gl.constexpr):
    M, N, rows_left = sizes[0], sizes[1], work.end_row - row
    if out.ptr.dtype.element_ty != gl.float32:
        # As they come from the tensor cores, a warp's 16-bit results are scattered over 8 rows.
        ALONG_ROWS: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0])
        result = gl.convert_layout(result.to(out.ptr.dtype.element_ty), ALONG_ROWS)
    part = out if CONFIG.grouped == "m" else part_of(out, work.part, M)
    _store_by_threads(part, result, row, col, rows_left, N)


@gluon.jit
def _store_by_threads(out, result, row, col, rows_left, N):
    rows = row + gl.arange(0, SLAB, gl.SliceLayout(1, result.type.layout))
    cols = col + gl.arange(0, result.shape[1], gl.SliceLayout(0, result.type.layout))
    store_tile(out, result, rows[:, None], cols[None, :], row + rows_left, N)

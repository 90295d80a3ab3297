"""What a consumer of the persistent product does with its sums: scale them, add the bias, store."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from fp8kit.backends.hopper.gluon_names import barrier, tma_store
from fp8kit.backends.hopper.schedule import SLAB
from fp8kit.backends.portable.operands import (
    Matrix,
    Vector,
    load_bias,
    offset,
    scale_pointers,
    store_tile,
)
from fp8kit.backends.portable.split_sums import part_of


@gluon.jit
def load_inputs(
    a_scales, b_scales, bias, row, work, N, groups, MMA: gl.constexpr, CONFIG: gl.constexpr
):
    """The scales and the bias, each in a tuple that is empty if it is not needed.

    A thread takes one column's, to spare registers during the products.
    """
    cols = work.col + gl.arange(0, CONFIG.tile_n, gl.BlockedLayout([1], [32], [4], [0]))
    scales, biases = (), ()
    if not CONFIG.scale_steps:
        rows = row + gl.arange(0, SLAB, gl.SliceLayout(1, MMA))
        by_row, by_col = (
            scale_pointers(a_scales, rows, work.end_row),
            scale_pointers(b_scales, cols, N),
        )
        if groups is not None:
            by_row += offset(work.part, groups.a_scales)
            by_col += offset(work.part, groups.b_scales)
        scales = (gl.load(by_row), gl.load(by_col))
    if bias is not None:
        start = bias.ptr if groups is None else bias.ptr + offset(work.part, groups.bias)
        biases = (load_bias(Vector(start, bias.stride), cols, N),)
    return scales, biases


@gluon.jit
def apply_inputs(sums, inputs):
    BY_COL: gl.constexpr = gl.SliceLayout(0, sums.type.layout)
    scales, biases = inputs
    if len(scales):
        sums *= scales[0][:, None] * gl.convert_layout(scales[1], BY_COL)[None, :]
    if len(biases):
        sums += gl.convert_layout(biases[0], BY_COL)[None, :]
    return sums


@gluon.jit
def store_slab(
    out, staging, result, row, work, sizes, groups, WHO: gl.constexpr, CONFIG: gl.constexpr
):
    M, N, rows_left = sizes[0], sizes[1], work.end_row - row
    if len(staging):
        buffer, rounded = staging[0].index(WHO), result.to(out.dtype)
        tma.store_wait(0)  # only now, so that the last tile's store ran under this tile's products
        barrier()
        buffer.store(rounded)
        fence_async_shared()
        barrier()
        if CONFIG.grouped == "k":
            row += work.part * M
        if groups is not None and rows_left < SLAB:  # TMA would write into the next group
            THREADS: gl.constexpr = CONFIG.tile_n // 8
            IN_RUNS: gl.constexpr = gl.BlockedLayout(
                [1, 8], [32 // THREADS, THREADS], [4, 1], [1, 0]
            )
            whole = Matrix(groups.out_ptr, N, 1)
            _store_by_threads(whole, buffer.load(IN_RUNS), row, work.col, rows_left, N)
        else:
            tma_store(out, [row, work.col], buffer)
    else:
        if out.ptr.dtype.element_ty != gl.float32:
            # As they come from the tensor cores, a warp's 16-bit results are scattered over 8 rows.
            ALONG_ROWS: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0])
            result = gl.convert_layout(result.to(out.ptr.dtype.element_ty), ALONG_ROWS)
        part = out if CONFIG.grouped == "m" else part_of(out, work.part, M)
        _store_by_threads(part, result, row, work.col, rows_left, N)


@gluon.jit
def _store_by_threads(out, result, row, col, rows_left, N):
    rows = row + gl.arange(0, SLAB, gl.SliceLayout(1, result.type.layout))
    cols = col + gl.arange(0, result.shape[1], gl.SliceLayout(0, result.type.layout))
    store_tile(out, result, rows[:, None], cols[None, :], row + rows_left, N)

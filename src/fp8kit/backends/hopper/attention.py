"""Attention over a prompt: one program on each SM walks over tiles of queries.

A feeder warp fills a ring with keys and values by TMA. Consumers own 64 queries each and multiply
in turn, so that one's softmax runs under another's products. Each step's product of weights and
values is added to a float32 sum, and a product with ones sums the rounded weights.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from fp8kit.backends.attention import Prompt, Softmax
from fp8kit.backends.hopper import ring
from fp8kit.backends.hopper.descriptors import descriptor
from fp8kit.backends.hopper.gluon_names import barrier, tma_load
from fp8kit.backends.hopper.pipeline import pass_turn, sums_layout, wait_for_turn
from fp8kit.backends.hopper.schedule import SLAB
from fp8kit.backends.portable.attention.heads import places_of
from fp8kit.backends.portable.attention.preparing import prepare
from fp8kit.backends.portable.attention.prompt import SIZES, shared_arguments
from fp8kit.backends.portable.attention.softmax import (
    KEY_BLOCK,
    Reach,
    advance,
    final_factors,
    key_bounds,
    masked,
    score_factors,
    seen_keys,
    start_running,
    weight_codes,
)
from fp8kit.backends.portable.parts.dependent_launch import wait_for_inputs
from fp8kit.blocks import ceil_div
from fp8kit.devices import architecture_of, triton_release
from fp8kit.formats import E4M3FN
from fp8kit.plans.plan import Plan
from fp8kit.runtime import launcher

_CACHED_BYTES = 16 * 2**20  # of keys and values that stay in L2 while their queries take turns
_BIAS = gl.constexpr(E4M3FN.bias)
_ONES = gl.constexpr(8)  # the narrowest product
# Triton 3.9's ptxas gives each product in flight its own copy of the weights. Two would spill,
# which costs 5% more than a wait between them. With earlier releases the wait would cost 1%.
_COPIES_WEIGHTS = gl.constexpr(triton_release() >= (3, 9))
# A multiple of the least float16 has its count in its low byte, and NaN has E4M3's NaN there.
# `ex2` and a conversion to FP8 would both wait for one slow unit, which costs a fifth of the time.
_LEAST_HALF = gl.constexpr(2.0**-24)
_ROUND_FOUR = gl.constexpr(
    "{ .reg .b32 low, high; cvt.rn.relu.f16x2.f32 low, $2, $1; "
    "cvt.rn.relu.f16x2.f32 high, $4, $3; prmt.b32 $0, low, high, 0x6420; }"
)


@dataclass(frozen=True)
class _Config:
    consumers: int
    stages: int
    depth: int
    width: int
    true_width: int

    @property
    def takes_turns(self) -> bool:
        return self.consumers > 1


class _Sizes(NamedTuple):
    matrices: Any  # heads of queries, over all batches
    section: Any  # of those, whose keys and values L2 can hold
    heads: Any
    group: Any
    queries: Any
    query_rows: Any
    keys: Any
    behind: Any
    ahead: Any


class _Shared(NamedTuple):
    q: Any
    k: Any
    v: Any
    ones: Any
    filled: Any
    drained: Any


@gluon.jit
def _piece_count(sizes, CONFIG: gl.constexpr):
    return sizes.matrices * (sizes.query_rows // (CONFIG.consumers * SLAB))


@gluon.jit
def _locate(wave, starts, ends, sizes, CONFIG: gl.constexpr):
    """A piece's head and first query, what that reaches, and its steps, of which there is one
    at least. In a section of heads the longest pieces come first, and every other wave is dealt
    backwards, so that programs get about as much work."""
    matrices, section, heads, _, queries, query_rows, keys, behind, ahead = sizes
    ROWS: gl.constexpr = CONFIG.consumers * SLAB
    tiles, earlier = query_rows // ROWS, wave * gl.num_programs(0)
    count = gl.minimum(gl.num_programs(0), matrices * tiles - earlier)
    index = earlier + gl.where(wave % 2 == 0, gl.program_id(0), count - 1 - gl.program_id(0))
    first = index // (section * tiles) * section
    within, together = index - first * tiles, gl.minimum(section, matrices - first)
    matrix, row = first + within % together, (tiles - 1 - within // together) * ROWS
    start, end = key_bounds(starts, ends, matrix // heads, keys)
    reach, position = Reach(start, end, behind, ahead), keys - queries + row
    first_step = gl.minimum(seen_keys(reach, position)[0], keys - 1) // KEY_BLOCK
    end_step = gl.cdiv(seen_keys(reach, position + ROWS - 1)[1], KEY_BLOCK)
    return matrix, row, reach, first_step, gl.maximum(end_step, first_step + 1)


@gluon.jit
def _wave_count(sizes, CONFIG: gl.constexpr):
    return gl.cdiv(_piece_count(sizes, CONFIG) - gl.program_id(0), gl.num_programs(0))


@gluon.jit
def _feed(q, k, v, shared, starts, ends, sizes, CONFIG: gl.constexpr):
    """A piece's queries come with its first step. Each stage has room for them."""
    CONSUMERS: gl.constexpr = CONFIG.consumers
    STEP_BYTES: gl.constexpr = KEY_BLOCK * (CONFIG.depth + CONFIG.width)
    stage, phase = 0, 1
    for wave in range(_wave_count(sizes, CONFIG)):
        matrix, row, _reach, first_step, end_step = _locate(wave, starts, ends, sizes, CONFIG)
        blocks = matrix // sizes.group * gl.cdiv(sizes.keys, KEY_BLOCK)
        for step in range(first_step, end_step):
            filled, is_first = shared.filled.index(stage), step == first_step
            mbarrier.wait(shared.drained.index(stage), phase)
            mbarrier.expect(filled, STEP_BYTES + CONSUMERS * SLAB * CONFIG.depth, is_first)
            mbarrier.expect(filled, STEP_BYTES, step != first_step)
            for who in gl.static_range(CONSUMERS):
                place = [matrix * sizes.query_rows + row + who * SLAB, 0]
                slab = shared.q.index(wave % CONFIG.stages * CONSUMERS + who)
                tma_load(q, place, filled, slab, is_first)
            tma_load(k, [(blocks + step) * KEY_BLOCK, 0], filled, shared.k.index(stage))
            tma_load(v, [(blocks + step) * CONFIG.width, 0], filled, shared.v.index(stage))
            stage, phase = ring.advance(stage, phase, CONFIG)


@gluon.jit
def _start_scores(q, shared, stage):
    unused = gl.full((SLAB, KEY_BLOCK), 0.0, gl.float32, sums_layout(KEY_BLOCK))
    return warpgroup_mma(
        q, shared.k.index(stage).permute((1, 0)), unused, use_acc=False, is_async=True
    )


@gluon.jit
def _weights(scores, running, scales, queries):
    """In the order that the values' keys were given, none changes its thread."""
    codes = weight_codes(scores, score_factors(queries[0], scales[0]), running, _LEAST_HALF)
    codes = codes.reshape(SLAB, KEY_BLOCK // 16, 2, 4, 2).permute(0, 1, 3, 2, 4)
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, sums_layout(KEY_BLOCK), 4)
    codes = gl.convert_layout(codes.reshape(SLAB, KEY_BLOCK), LAYOUT, True)
    codes = gl.inline_asm_elementwise(_ROUND_FOUR, "=r,r,r,r,r", [codes], gl.uint8, True, 4)
    return codes.to(gl.float8e4nv, bitcast=True)


@gluon.jit
def _start_product(weights, operand):
    WIDTH: gl.constexpr = operand.shape[0]
    unused = gl.full((SLAB, WIDTH), 0.0, gl.float32, sums_layout(WIDTH))
    weights = gl.convert_layout(weights, gl.DotOperandLayout(0, sums_layout(WIDTH), 4), True)
    return warpgroup_mma(weights, operand.permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def _add_values(pending, sums, shrinks, shared, stage):
    """The products and the sums are pairs: of the weights, and of the weighted values."""
    totals, product = warpgroup_mma_wait(0, deps=pending)
    barrier()  # one thread arrives for the group, so all its warps must be done
    mbarrier.arrive(shared.drained.index(stage))
    total = gl.convert_layout(totals.reshape(SLAB, 4, 2).split()[0], sums[0].type.layout, True)
    shrink = gl.convert_layout(shrinks[0], gl.SliceLayout(1, total.type.layout), True)
    shrink_values = gl.convert_layout(
        shrinks[0] * shrinks[1], gl.SliceLayout(1, product.type.layout), True
    )
    return sums[0] * shrink[:, None] + total, sums[1] * shrink_values[:, None] + product


@gluon.jit
def _measure(scores, running, step, scales, queries):
    query_scales, reach, position, first_for_all, end_for_all = queries
    LAYOUT: gl.constexpr = scores.type.layout
    key, factors = step * KEY_BLOCK, score_factors(query_scales, scales[0])
    if (key < first_for_all) | (key + KEY_BLOCK > end_for_all):
        positions = position + gl.arange(0, SLAB, gl.SliceLayout(1, LAYOUT))
        lanes = gl.arange(0, KEY_BLOCK, gl.SliceLayout(0, LAYOUT))
        scores = masked(scores, key, lanes, reach, positions)
    running, shrinks = advance(running, scores, factors, scales[1])
    return scores, running, shrinks


@gluon.jit
def _block_scales(scales_ptr, step):
    return gl.load(scales_ptr + 2 * step), gl.load(scales_ptr + 2 * step + 1)


@gluon.jit
def _stream_keys(
    q,
    shared,
    stage,
    phase,
    first_step,
    end_step,
    scales_ptr,
    queries,
    WHO: gl.constexpr,
    CONFIG: gl.constexpr,
):
    """In a turn, a consumer starts one step's scores and the last step's products with values."""
    WIDTH: gl.constexpr = CONFIG.width
    scales = _block_scales(scales_ptr, first_step)
    mbarrier.wait(shared.filled.index(stage), phase)
    wait_for_turn(WHO, CONFIG)
    scoring = _start_scores(q, shared, stage)
    pass_turn(WHO, CONFIG)
    scores = warpgroup_mma_wait(0, deps=(scoring,))
    running = start_running(gl.arange(0, SLAB, gl.SliceLayout(1, scores.type.layout)))
    scores, running, shrinks = _measure(scores, running, first_step, scales, queries)
    sums = (
        gl.full((SLAB, _ONES), 0.0, gl.float32, sums_layout(_ONES)).reshape(SLAB, 4, 2).split()[0],
        gl.full((SLAB, WIDTH), 0.0, gl.float32, sums_layout(WIDTH)),
    )
    for step in range(first_step + 1, end_step):
        weights = _weights(scores, running, scales, queries)
        scales = _block_scales(scales_ptr, step)
        last_stage, last_shrinks = stage, shrinks
        stage, phase = ring.advance(stage, phase, CONFIG)
        mbarrier.wait(shared.filled.index(stage), phase)
        wait_for_turn(WHO, CONFIG)
        scoring = _start_scores(q, shared, stage)
        totals = _start_product(weights, shared.ones)
        if _COPIES_WEIGHTS:
            scores, totals = warpgroup_mma_wait(0, deps=(scoring, totals))
        pending = totals, _start_product(weights, shared.v.index(last_stage))
        pass_turn(WHO, CONFIG)
        if not _COPIES_WEIGHTS:
            scores = warpgroup_mma_wait(2, deps=(scoring,))
        scores, running, shrinks = _measure(scores, running, step, scales, queries)
        sums = _add_values(pending, sums, last_shrinks, shared, last_stage)
    weights = _weights(scores, running, scales, queries)
    pending = _start_product(weights, shared.ones), _start_product(weights, shared.v.index(stage))
    sums = _add_values(pending, sums, shrinks, shared, stage)
    stage, phase = ring.advance(stage, phase, CONFIG)
    return sums, running, stage, phase


@gluon.jit
def _consume(
    shared, scales, starts, ends, sinks, out, sizes, WHO: gl.constexpr, CONFIG: gl.constexpr
):
    query_scales, block_scales, offsets_ptr = scales
    lanes = gl.arange(0, SLAB, gl.SliceLayout(1, sums_layout(KEY_BLOCK)))
    stage, phase = 0, 0
    if WHO == CONFIG.consumers - 1:
        pass_turn(WHO, CONFIG)
    for wave in range(_wave_count(sizes, CONFIG)):
        matrix, row, reach, first_step, end_step = _locate(wave, starts, ends, sizes, CONFIG)
        row += WHO * SLAB
        own, position = matrix * sizes.query_rows + row, sizes.keys - sizes.queries + row
        first_for_all = seen_keys(reach, position + SLAB - 1)[0]
        end_for_all = seen_keys(reach, position)[1]
        queries = (gl.load(query_scales + own + lanes), reach, position, first_for_all, end_for_all)
        q = shared.q.index(wave % CONFIG.stages * CONFIG.consumers + WHO)
        scales_ptr = block_scales + matrix // sizes.group * 2 * gl.cdiv(sizes.keys, KEY_BLOCK)
        sums, running, stage, phase = _stream_keys(
            q, shared, stage, phase, first_step, end_step, scales_ptr, queries, WHO, CONFIG
        )
        batch, head = matrix // sizes.heads, matrix % sizes.heads
        total = gl.convert_layout(gl.sum(sums[0], 1) / 4, lanes.type.layout)
        offsets = None if sinks is None else gl.load(offsets_ptr + own + lanes)
        factors = final_factors(running, total, offsets, sinks, head, None, _BIAS)
        factors = gl.convert_layout(factors, gl.SliceLayout(1, sums[1].type.layout))
        result = sums[1] * factors[:, None] * running.value_unit
        _store(out, result, batch, head, row, sizes.queries, CONFIG)
    if WHO == 0:
        wait_for_turn(WHO, CONFIG)  # takes the last turn, so that no barrier is left half met


@gluon.constexpr_function
def _runs_of_eight(width: int) -> gl.DistributedLinearLayout:
    runs = [[0, 1], [0, 2], [0, 4], [8, 0], *([0, col] for col in (32, 64) if col < width)]
    lanes = [[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(runs, lanes, [[16, 0], [32, 0]], [], [SLAB.value, width])


@gluon.jit
def _store(out, result, batch, head, row, count, CONFIG: gl.constexpr):
    """In the order that the values' columns were given, a thread holds runs of eight."""
    WIDTH: gl.constexpr = CONFIG.width
    LAYOUT: gl.constexpr = _runs_of_eight(WIDTH)
    result = result.reshape(SLAB, WIDTH // 32, 4, 4, 2).permute(0, 1, 3, 2, 4).reshape(SLAB, WIDTH)
    result = gl.convert_layout(result, LAYOUT, True).to(out.ptr.dtype.element_ty)
    rows = row + gl.arange(0, SLAB, gl.SliceLayout(1, LAYOUT))
    cols = gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))
    inside = (rows < count)[:, None] & (cols < CONFIG.true_width)[None, :]
    gl.store(out.ptr + places_of(out, batch, head, rows, cols), result, inside)


@gluon.jit(do_not_specialize=["matrices", "section", *SIZES])
def _persistent_attention(
    q,
    k,
    v,
    query_scales,
    block_scales,
    offsets,
    matrices,
    section,
    starts,
    ends,
    sinks,
    cap,
    out,
    heads,
    group,
    queries,
    query_rows,
    keys,
    behind,
    ahead,
    WIDTH: gl.constexpr,
    CONFIG: gl.constexpr,
):
    STAGES: gl.constexpr = CONFIG.stages
    CONSUMERS: gl.constexpr = CONFIG.consumers
    # As codes, because ptxas leaves half of them unset if it has to convert a constant.
    ones = gl.full(
        (_ONES, KEY_BLOCK), _BIAS << 3, gl.uint8, gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0])
    )
    ones = gl.allocate_shared_memory(
        v.dtype, [_ONES, KEY_BLOCK], v.layout, ones.to(v.dtype, bitcast=True)
    )
    filled, drained = ring.allocate_barriers(1, CONFIG)
    shared = _Shared(
        gl.allocate_shared_memory(q.dtype, [STAGES * CONSUMERS, SLAB, CONFIG.depth], q.layout),
        gl.allocate_shared_memory(k.dtype, [STAGES, KEY_BLOCK, CONFIG.depth], k.layout),
        gl.allocate_shared_memory(v.dtype, [STAGES, CONFIG.width, KEY_BLOCK], v.layout),
        ones,
        filled,
        drained,
    )
    sizes = _Sizes(matrices, section, heads, group, queries, query_rows, keys, behind, ahead)
    wait_for_inputs(True)
    scales = (query_scales, block_scales, query_scales if offsets is None else offsets)
    gl.warp_specialize(
        [
            (_consume, (shared, scales, starts, ends, sinks, out, sizes, 0, CONFIG)),
            (_feed, (q, k, v, shared, starts, ends, sizes, CONFIG)),
            (_consume, (shared, scales, starts, ends, sinks, out, sizes, 1, CONFIG)),
        ],
        [1, 4],
        [24, 240],
    )


def prompt_attention(prompt: Prompt, softmax: Softmax, out: Tensor, plan: Plan) -> None:
    assert plan.tile is not None
    (batch, heads, queries, width), (_, key_heads, keys, _) = out.shape, prompt.k.shape
    tile, prepared = plan.tile, prepare(prompt, softmax, plan)
    depth = prepared.k.shape[1]
    config = _Config(tile.m // SLAB.value, tile.stages, depth, tile.k, int(width))
    section = heads // key_heads * max(1, _CACHED_BYTES // (keys * (depth + tile.k)))
    pieces = batch * heads * ceil_div(queries, tile.m)
    launcher(_persistent_attention, min(pieces, architecture_of(out.device).processors))(
        descriptor(prepared.q, SLAB.value, depth),
        descriptor(prepared.k, KEY_BLOCK.value, depth),
        descriptor(prepared.v, tile.k, KEY_BLOCK.value),
        *prepared[3:],
        batch * heads,
        min(section, batch * heads),
        *shared_arguments(prompt, softmax, out, plan),
        CONFIG=config,
        num_warps=4,
        maxnreg=168,
        launch_pdl=True,
        enable_fp_fusion=True,
    )

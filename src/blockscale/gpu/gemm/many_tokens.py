"""The sums of more tokens, by a pipelined `tl.dot` on tokens that `arrange` has copied.

The weight is the left operand, which tensor cores take from registers, so it is never written to
memory once decoded.
"""

import triton
import triton.language as tl

from .. import ptx
from ..math import codec, pairs
from . import chunks, weights
from .weights import Shape, Weight


@triton.jit
def _load(
    pointers: tl.tensor, remaining: tl.tensor, UNIT: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """A word for each `UNIT` bytes, in accesses of `WIDTH`. Zero from `remaining` on."""
    unit = tl.arange(0, pointers.shape[2])[None, None, :]
    if WIDTH >= UNIT:
        words = tl.load(pointers, unit // (WIDTH // UNIT) * WIDTH < remaining, 0).to(tl.int32)
    else:
        words = 0
        for at in tl.static_range(UNIT):
            words |= tl.load(pointers + at, UNIT * unit + at < remaining, 0).to(tl.int32) << 8 * at
    return words


@triton.jit
def _in_units(
    pointer: tl.tensor, offsets: tl.tensor, UNIT: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """The pointers for `_load`, from offsets in bytes. Triton pipelines widths from 4 on."""
    if WIDTH >= UNIT:
        pointers = pointer.to(tl.pointer_type(chunks.unit_type(UNIT))) + (offsets >> UNIT // 2)
        pointers = tl.multiple_of(pointers, (UNIT, UNIT, WIDTH))
        pointers = tl.max_contiguous(pointers, (1, 1, WIDTH // UNIT))
    else:
        pointers = pointer + offsets
    return pointers


@triton.jit
def _join_four(first: tl.tensor, second: tl.tensor, third: tl.tensor, last: tl.tensor) -> tl.tensor:
    """Along two new axes that count in this order."""
    return tl.join(tl.join(first, third), tl.join(second, last))


@triton.jit
def _decode(
    words: tl.tensor,
    scales: tl.tensor,
    FORMAT: tl.constexpr,
    DTYPE: tl.constexpr,
    RUN: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """`[rows, 1, words]` to `[rows, depth]`, in the order of `arrange`.

    Triton reads the words in the layout of the product only if all that leads here is loads,
    constants and elementwise operations. With a `tl.arange`, the values go through shared memory.
    """
    ROWS: tl.constexpr = words.shape[0]
    CHUNKS: tl.constexpr = words.shape[2] // 4
    even, odd = words.reshape(ROWS, CHUNKS, 2, 2).split()
    first, third = even.split()
    second, last = odd.split()
    factors = chunks.factors(scales, FORMAT, DTYPE, ARCH)
    octets = ()  # type: tuple[tl.tensor, ...]
    for at in tl.static_range(chunks.length(FORMAT) // 8):
        octet = chunks.decode((first, second, third, last), factors, at, FORMAT, DTYPE, ARCH)
        octets += (_join_four(*octet),)
    joined = _join_four(*octets) if len(octets) == 4 else tl.join(*octets)
    low, high = pairs.halves(joined, tl.int16)
    # Row, quad, lane, run of an octet, pair of a run, octet, half of a pair.
    values = tl.join(low, high).reshape(ROWS, CHUNKS // 4, 4, 8 // RUN, RUN // 2, len(octets), 2)
    values = values.permute(0, 1, 5, 3, 2, 4, 6).reshape(ROWS, CHUNKS * chunks.length(FORMAT))
    return values.to(DTYPE, bitcast=True)  # for sm_100, Triton 3.6 fails if a reshape comes last


@triton.jit
def _dot(left: tl.tensor, tokens: tl.tensor, sums: tl.tensor) -> tl.tensor:
    if pairs.INTERPRETED:  # it would multiply the bits of a bf16
        left, tokens = codec.widen(left), codec.widen(tokens)
    return tl.dot(left, tl.trans(tokens), sums)


@triton.jit
def _sums(
    x_ptr: tl.tensor,
    weight: Weight,
    row: tl.tensor,
    first_step: tl.tensor,
    end_step: tl.tensor,
    shape: Shape,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """Of `[rows, tokens]`, over these steps. `x_ptr` is at the tile's first token."""
    BYTES: tl.constexpr = TILE.depth * FORMAT.element.bits // 8
    BLOCKS: tl.constexpr = TILE.depth // (FORMAT.block_length or TILE.depth)
    WIDTH: tl.constexpr = 16 if TILE.wide else 1
    SCALE_UNIT: tl.constexpr = 2 if FORMAT.has_tensor_scale else 1
    SCALE_WIDTH: tl.constexpr = 4 if TILE.wide_scales else 1
    TERMS: tl.constexpr = TILE.terms
    start = first_step.to(tl.int64)
    term_size = tl.cdiv(shape.tokens, TILE.tokens) * (TILE.tokens * TILE.depth)
    x_at = x_ptr + start * TERMS * term_size
    in_tile = tl.arange(0, TILE.tokens)[:, None] * TILE.depth + tl.arange(0, TILE.depth)[None, :]
    byte, line = 4 * tl.arange(0, BYTES // 4)[None, None, :], row[:, :, None]
    codes_at = _in_units(weight.codes_ptr, line * shape.row_bytes + start * BYTES + byte, 4, WIDTH)
    if FORMAT.has_byte_scales:
        # Two FP8 chunks share an E8M0 scale. FP4 loads it twice too, to have 4 bytes a thread.
        copies = tl.full((1, 2 // SCALE_UNIT, 1), 0, tl.int32)
        block = SCALE_UNIT * tl.arange(0, BLOCKS // SCALE_UNIT)[None, None, :] + copies
        offsets = weights.scale_offset(line, start * BLOCKS + block, shape, FORMAT)
        scales_at = _in_units(weight.scales_ptr, offsets, SCALE_UNIT, SCALE_WIDTH)
    sums = tl.full((TILE.rows, TILE.tokens), 0, tl.float32)
    tl.assume(end_step > first_step)  # or ptxas lets only one wgmma run at a time
    for step in tl.range(first_step, end_step, num_stages=TILE.stages):
        words = _load(codes_at, shape.row_bytes.to(tl.int32) - step * BYTES, 4, WIDTH)
        codes_at += BYTES // min(WIDTH, 4)
        if FORMAT.has_byte_scales:
            blocks = weights.blocks_of(shape, FORMAT) - step * BLOCKS
            scales = _load(scales_at, blocks, SCALE_UNIT, SCALE_WIDTH).permute(0, 2, 1)
            if FORMAT.element.bits == 4 and SCALE_UNIT == 1:
                scales = scales.split()[0]
            scales = scales.reshape(TILE.rows, BYTES // 16)
            scales_at += weights.scale_step(BLOCKS, shape, FORMAT) // min(SCALE_WIDTH, SCALE_UNIT)
        else:
            scales = tl.full((TILE.rows, BYTES // 16), 0, tl.int32)
        # Or this step may overwrite `values` while the last one's are still read. At the end of a
        # step, the wait would keep the product from running beside the next loads.
        if TILE.has_wgmma:
            ptx.wait_for_wgmma()
        values = _decode(words, scales, FORMAT, x_ptr.dtype.element_ty, TILE.run, ARCH)
        if FORMAT.has_byte_scales or not FORMAT.block_length:
            for _ in tl.static_range(TERMS):
                sums = _dot(values, tl.load(x_at + in_tile), sums)
                x_at += term_size
        else:  # a step is a block, whose fp32 scale multiplies its sums
            scale = tl.load(weight.scales_ptr + weights.scale_offset(row, step, shape, FORMAT))
            part = _dot(values, tl.load(x_at + in_tile), tl.zeros_like(sums))
            sums = tl.fma(part, scale, sums)
            x_at += term_size
    return sums


@triton.jit
def _as_lanes_hold(sums: tl.tensor) -> tl.tensor:
    """Stored in this order, a part saves two trips through shared memory."""
    by_lane = sums.reshape(sums.shape[0] // 16, 2, 8, sums.shape[1] // 8, 4, 2)
    return by_lane.permute(3, 0, 2, 4, 1, 5).reshape(sums.numel)


@triton.jit
def _total(parts_ptr: tl.tensor, TOKENS: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """`[rows, TOKENS]` of a tile's parts, added in a fixed order."""
    SPLITS: tl.constexpr = TILE.splits
    pointers = parts_ptr + tl.arange(0, TILE.rows * TOKENS)
    total = codec.float_of(tl.load(pointers, cache_modifier=".cg"))
    for _ in tl.static_range(1, SPLITS):
        pointers += TILE.rows * TILE.tokens
        total += codec.float_of(tl.load(pointers, cache_modifier=".cg"))
    by_lane = total.reshape(TOKENS // 8, TILE.rows // 16, 8, 4, 2, 2)
    return by_lane.permute(1, 4, 2, 0, 3, 5).reshape(TILE.rows, TOKENS)


@triton.jit
def multiply(
    x_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    weight: Weight,
    first_row: tl.tensor,
    shape: Shape,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """The programs of a tile of rows are neighbours, so that all but one find the weight in L2."""
    SPLITS: tl.constexpr = TILE.splits
    program, token_tiles = tl.program_id(0), tl.cdiv(shape.tokens.to(tl.int32), TILE.tokens)
    tile, split = program // SPLITS, program % SPLITS
    first_token = tile % token_tiles * TILE.tokens
    steps = tl.cdiv(shape.depth.to(tl.int32), TILE.depth)
    first_step, end_step = split * steps // SPLITS, (split + 1) * steps // SPLITS
    row = first_row + tl.arange(0, TILE.rows)[:, None]
    ptx.follow_previous_kernel(ARCH >= 90)

    outer = weights.load_outer(weight, row, shape, FORMAT)
    read = tl.minimum(row, weight.rows - 1)  # rows past the end repeat the last, and need no mask
    x_ptr += first_token * TILE.depth
    sums = _sums(x_ptr, weight, read, first_step, end_step, shape, FORMAT, TILE, ARCH)
    if SPLITS == 1:
        token = first_token + tl.arange(0, TILE.tokens)[None, :]
        weights.finish(sums, outer, weight, row, token, shape, FORMAT, ARCH)
    else:
        SIZE: tl.constexpr = TILE.rows * TILE.tokens
        part = codec.bits_of(_as_lanes_hold(sums))
        tl.store(parts_ptr + program * SIZE + tl.arange(0, SIZE), part, cache_modifier=".cg")
        tl.debug_barrier()
        counter = parts_ptr + tl.num_programs(0) * SIZE + tile
        if tl.atomic_add(counter, 1, sem="acq_rel") == SPLITS - 1:  # the last program to end
            TOKENS: tl.constexpr = TILE.tokens
            PIECE: tl.constexpr = min(TOKENS, 128)  # more at once would spill
            for start in tl.static_range(0, TOKENS, PIECE):
                total = _total(parts_ptr + tile * (SPLITS * SIZE) + start * TILE.rows, PIECE, TILE)
                token = first_token + start + tl.arange(0, PIECE)[None, :]
                weights.finish(total, outer, weight, row, token, shape, FORMAT, ARCH)

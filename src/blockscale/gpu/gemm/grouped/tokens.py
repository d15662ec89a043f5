"""Each group's tokens times its expert: the forward product, and the input's gradient."""

import triton
import triton.language as tl

from ... import ptx
from ...math import codec
from . import operands, table
from .operands import Scales


@triton.jit
def _zero_from(out_ptr: tl.tensor, start: tl.tensor, end: tl.tensor) -> None:
    """All programs share the work."""
    SIZE: tl.constexpr = 1024
    start += tl.program_id(0).to(tl.int64) * SIZE
    while start < end:
        offsets = start + tl.arange(0, SIZE)
        tl.store(out_ptr + offsets, 0, offsets < end)
        start += tl.num_programs(0).to(tl.int64) * SIZE


@triton.jit
def tokens_kernel(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    summary_ptr: tl.tensor,
    pieces_ptr: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    pitch: tl.tensor,
    expert_stride: tl.tensor,
    line_stride: tl.tensor,
    step_stride: tl.tensor,
    a_scales_ptr: tl.tensor,
    a_shift: tl.tensor,
    a_line_stride: tl.tensor,
    a_group_stride: tl.tensor,
    a_block_stride: tl.tensor,
    a_is_padded: tl.tensor,  # whether its lines of scales count as `Piece.padded_row` does
    b_scales_ptr: tl.tensor,
    b_shift: tl.tensor,
    b_line_stride: tl.tensor,
    b_group_stride: tl.tensor,
    b_block_stride: tl.tensor,
    expert_lines: tl.tensor,  # how far each expert moves the lines of b's scales
    A: tl.constexpr,
    B: tl.constexpr,
    TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """A program takes tiles in turn, and loads the next while it finishes the last."""
    DEPTH: tl.constexpr = TILE.depth
    HAS_BLOCKS: tl.constexpr = a_block_stride is not None or b_block_stride is not None
    a_scales = Scales(a_scales_ptr, a_shift, a_line_stride, a_group_stride, a_block_stride)
    b_scales = Scales(b_scales_ptr, b_shift, b_line_stride, b_group_stride, b_block_stride)
    a_base, b_base = operands.typed(a_ptr, A), operands.typed(b_ptr, B)
    depth, columns = tl.cast(pitch, tl.int32), tl.cast(width, tl.int32)
    across, steps = tl.cdiv(columns, TILE.columns), tl.cdiv(depth, DEPTH)
    ptx.follow_previous_kernel(ARCH >= 90)
    down, agreement = table.pieces_before(summary_ptr, count), table.agreement(summary_ptr)
    _zero_from(out_ptr, table.rows_in_groups(summary_ptr).to(tl.int64) * width, rows * width)

    first, tiles, programs = tl.program_id(0), down * across, tl.num_programs(0)
    if first >= tiles:
        return
    # Or ptxas lets only one wgmma run at a time.
    tl.assume(steps > 0)
    tl.assume(first < tiles)
    ended = first - programs
    for tile in tl.range(first, tiles, programs, flatten=TILE.flattens):
        number, place = operands.in_bands(tile, down, across, TILE.band)
        piece = table.piece(pieces_ptr, number)
        # Lines past the end repeat the last one, so that only the depth needs a mask.
        row = tl.minimum(tl.arange(0, TILE.rows), piece.rows - 1)
        line = tl.minimum(tl.arange(0, TILE.columns), columns - 1 - place * TILE.columns)
        if tokens_ptr is None:
            a_tile = a_base + piece.first_row.to(tl.int64) * pitch
            a_line = tl.where(a_is_padded != 0, piece.padded_row, piece.first_row) + row
        else:
            a_tile, a_line = a_base, tl.load(tokens_ptr + piece.first_row + row).to(tl.int32)
        b_tile = b_base + piece.group.to(tl.int64) * expert_stride
        b_tile += place.to(tl.int64) * TILE.columns * line_stride
        along = tl.arange(0, DEPTH)[None, :]
        # Zero, or NaN. To set a constant zero, ptxas would take twice the instructions.
        sums = tl.full((TILE.rows, TILE.columns), agreement - 1, tl.float32)
        for step in tl.range(0, steps, num_stages=TILE.stages):
            passed = tl.cast(step, tl.int64)
            a_starts = row[:, None] * depth if tokens_ptr is None else a_line[:, None] * pitch
            a_at = a_tile + passed * DEPTH + (a_starts + along)
            b_at = b_tile + passed * step_stride
            b_at += line[:, None] * tl.cast(line_stride, tl.int32) + along
            if TILE.whole:
                a, b = tl.load(a_at), tl.load(b_at)
            else:
                inside = along < depth - step * DEPTH
                a, b = tl.load(a_at, inside, 0.0), tl.load(b_at, inside, 0.0)
            if HAS_BLOCKS:
                b_line = piece.group.to(tl.int64) * expert_lines + place * TILE.columns
                if not TILE.in_one_block:
                    b_line += line
                block = passed * DEPTH // table.BLOCK
                factor = operands.of_block(a_scales, a_line, piece.group, block, 0)
                factor *= operands.of_block(b_scales, b_line, piece.group, block, 1)
                sums = tl.fma(operands.dot(a, b, tl.zeros_like(sums), A, B), factor, sums)
            else:
                sums = operands.dot(a, b, sums, A, B)

        # With a count of its own, the end of a tile holds no registers of its start.
        ended += programs
        number, place = operands.in_bands(ended, down, across, TILE.band)
        piece = table.piece(pieces_ptr, number)
        group, column = piece.group.to(tl.int64), place * TILE.columns + tl.arange(0, TILE.columns)
        last_row = tl.minimum(tl.arange(0, TILE.rows), piece.rows - 1)
        last_column = tl.minimum(column, columns - 1)
        source = piece.first_row + last_row
        if tokens_ptr is not None:
            source = tl.load(tokens_ptr + source)
        a_factors = operands.of_lines(a_scales, source, group)
        b_factors = operands.of_lines(b_scales, group * expert_lines + last_column, group)
        sums = sums * a_factors[:, None] * b_factors[None, :]
        if bias_ptr is not None:
            sums += codec.widen(tl.load(bias_ptr + group * width + last_column))[None, :]
        out_tile = out_ptr + piece.first_row.to(tl.int64) * width
        operands.store(out_tile, sums, piece.rows, column, width, ARCH)

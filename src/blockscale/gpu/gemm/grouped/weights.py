"""The sum over each group's tokens: the gradients of the experts' weights."""

import triton
import triton.language as tl

from ... import ptx
from ...math import codec, pairs
from . import operands, table
from .operands import Scales

#: The tokens that tensor cores add up by themselves. With 512, the product is 5 to 10% slower.
RUN = tl.constexpr(1024)


@triton.jit
def _widen(kept: tl.tensor) -> tl.tensor:
    """From fp32, or from int32 that each hold two neighbours in bf16."""
    if kept.dtype == tl.int32:
        kept = codec.float_of(tl.interleave(kept << 16, kept & -65536))
    return kept


@triton.jit
def _settle(kept: tl.tensor, part: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Takes the sum of a run off the tensor cores, and leaves the total of both as it is.

    Pairs of bf16 take half the registers of fp32. What they round off starts the next run.
    """
    total = _widen(kept) + part
    if kept.dtype == tl.int32:
        low, high = tl.split(tl.reshape(total, (kept.shape[0], kept.shape[1], 2)))
        # Any rounding is right, and the nearest leaves the least to the tensor cores.
        kept = pairs.cut_to_bf16(low, high) if pairs.INTERPRETED else ptx.round_to_pair(low, high)
        part = total - _widen(kept)
    else:
        kept, part = total, tl.zeros_like(part)
    return kept, part


@triton.jit
def weights_kernel(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    out_ptr: tl.tensor,
    summary_ptr: tl.tensor,
    pieces_ptr: tl.tensor,
    count: tl.tensor,
    span: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    a_step_stride: tl.tensor,
    b_step_stride: tl.tensor,
    a_scales_ptr: tl.tensor,
    a_shift: tl.tensor,
    a_line_stride: tl.tensor,
    a_group_stride: tl.tensor,
    a_block_stride: tl.tensor,
    b_scales_ptr: tl.tensor,
    b_shift: tl.tensor,
    b_line_stride: tl.tensor,
    b_group_stride: tl.tensor,
    b_block_stride: tl.tensor,
    A: tl.constexpr,
    B: tl.constexpr,
    TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """The operands are transposed pieces, of a step each. A program writes the same tile of `span`
    groups, whose pieces follow one another, so its loads run on across the end of a group.

    Tensor cores keep about 14 bits of a sum of FP8 products, so they add only a run of steps.
    """
    DEPTH: tl.constexpr = TILE.depth
    HAS_BLOCKS: tl.constexpr = a_block_stride is not None or b_block_stride is not None
    a_scales = Scales(a_scales_ptr, a_shift, a_line_stride, a_group_stride, a_block_stride)
    b_scales = Scales(b_scales_ptr, b_shift, b_line_stride, b_group_stride, b_block_stride)
    rows, columns = tl.cast(height, tl.int32), tl.cast(width, tl.int32)
    down, across = tl.cdiv(rows, TILE.rows), tl.cdiv(columns, TILE.columns)
    top, place = operands.in_bands(tl.program_id(0) % (down * across), down, across, TILE.band)
    group = tl.program_id(0) // (down * across) * tl.cast(span, tl.int32)
    top *= TILE.rows
    column = place * TILE.columns + tl.arange(0, TILE.columns)
    # Lines past the end read the next piece, and are not stored.
    a_line = top + tl.arange(0, TILE.rows)
    along = tl.arange(0, DEPTH)[None, :]
    a_base, b_base = operands.typed(a_ptr, A), operands.typed(b_ptr, B)
    ptx.follow_previous_kernel(ARCH >= 90)

    agreement, first = table.agreement(summary_ptr), table.pieces_before(summary_ptr, group)
    group_end = table.pieces_before(summary_ptr, group + 1)
    end = table.pieces_before(summary_ptr, tl.minimum(group + span, count))
    if TILE.keeps_pairs:
        kept = tl.full((TILE.rows, TILE.columns // 2), 0, tl.int32)
    else:
        kept = tl.full((TILE.rows, TILE.columns), 0, tl.float32)
    part = tl.full((TILE.rows, TILE.columns), 0, tl.float32)
    tl.assume(end > first)  # or ptxas lets only one wgmma run at a time
    # Addresses of the scales would be kept throughout, and spill, if they could leave the loop.
    for step in tl.range(first, end, num_stages=TILE.stages, disable_licm=True):
        passed = tl.cast(step, tl.int64)
        a = tl.load(a_base + passed * a_step_stride + (a_line[:, None] * DEPTH + along))
        b = tl.load(b_base + passed * b_step_stride + (column[:, None] * DEPTH + along))
        left = group_end - 1 - step
        last_row, last_column = tl.minimum(a_line, rows - 1), tl.minimum(column, columns - 1)
        if HAS_BLOCKS:
            # An empty group has no block, and reads the scales of the next one.
            piece = table.piece(pieces_ptr, passed)
            block = piece.padded_row // table.BLOCK
            factor = operands.of_block(a_scales, last_row, piece.group, block, 0)
            factor *= operands.of_block(b_scales, last_column, piece.group, block, 1)
            part = operands.dot(a, b, tl.zeros_like(part), A, B) * factor
            part = tl.where(piece.rows > 0, part, 0.0)
        else:
            part = operands.dot(a, b, part, A, B)
        if HAS_BLOCKS or left % (RUN // DEPTH) == 0:
            if left > 0:
                kept, part = _settle(kept, part)
            else:
                a_factors = operands.of_lines(a_scales, last_row, group) * agreement
                b_factors = operands.of_lines(b_scales, last_column, group)
                values = (_widen(kept) + part) * a_factors[:, None] * b_factors[None, :]
                out_tile = out_ptr + (group.to(tl.int64) * height + top) * width
                operands.store(out_tile, values, rows - top, column, width, ARCH)
                kept, part = tl.zeros_like(kept), tl.zeros_like(part)
                group += 1
                group_end = table.pieces_before(summary_ptr, tl.minimum(group + 1, count))

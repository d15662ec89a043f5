"""Copies a columnwise operand so that its summed axis is contiguous, as FP8 tensor cores need.

Each piece of a group becomes a matrix `[columns, length]` of its own, padded with zeros.
"""

import triton
import triton.language as tl

from ... import ptx
from ...memory import tiles
from ...memory.tiles import Place
from . import table


@triton.jit
def transpose_kernel(
    x_ptr: tl.tensor,
    tokens_ptr: tl.tensor,  # None: rows are not gathered
    out_ptr: tl.tensor,
    pitch: tl.tensor,
    count: tl.tensor,
    expert_rows: tl.tensor,  # None: the table has the pieces
    summary_ptr: tl.tensor,
    pieces_ptr: tl.tensor,
    TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    LENGTH: tl.constexpr = TILE.rows
    across = tl.cdiv(tl.cast(pitch, tl.int32), TILE.columns)
    number, place = tl.program_id(0) // across, tl.program_id(0) % across
    ptx.follow_previous_kernel(ARCH >= 90)
    if expert_rows is None:
        if number >= table.pieces_before(summary_ptr, count):
            return
        piece = table.piece(pieces_ptr, number)
        first_row, rows = piece.first_row.to(tl.int64), piece.rows
    else:
        pieces = tl.cdiv(tl.cast(expert_rows, tl.int32), LENGTH)
        offset = number % pieces * LENGTH
        first_row, rows = (
            (number // pieces).to(tl.int64) * expert_rows + offset,
            expert_rows - offset,
        )
    # A thread gets neighbouring rows, so it hands whole words on.
    DEPTH: tl.constexpr = 8
    row, column = tiles.indices(Place(0, place, rows, pitch), LENGTH, TILE.columns, DEPTH)
    source = first_row + row
    if tokens_ptr is not None:
        source = tl.load(tokens_ptr + source, row < rows, 0)
    values = tl.load(x_ptr + source * pitch + column, (row < rows) & (column < pitch), 0)
    values = tl.trans(tiles.deinterleave_rows(values, DEPTH))
    out_ptr += number.to(tl.int64) * pitch * LENGTH
    line = tl.trans(column)
    tl.store(out_ptr + (line * LENGTH + tl.arange(0, LENGTH)[None, :]), values, line < pitch)

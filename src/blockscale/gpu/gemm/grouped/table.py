"""Cuts each group of rows into pieces of one length, and lists those for the launches that follow.

The list has no gaps, so a pipelined loop can walk it without a branch.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ... import ptx
from ...math import codec
from ...swizzles import groups

#: The side of a block with an fp32 scale.
BLOCK = tl.constexpr(128)
#: The int32 of a piece, and those of the summary besides one for each group.
FIELDS, SUMMARY = tl.constexpr(4), 3


class Piece(NamedTuple):
    group: tl.tensor
    first_row: tl.tensor
    #: How many of the group's rows are left from there on.
    rows: tl.tensor
    #: What `first_row` would be if each group were padded to whole blocks, as its scales are.
    padded_row: tl.tensor


@triton.jit
def piece(pieces_ptr: tl.tensor, number: tl.tensor) -> Piece:
    at = pieces_ptr + number.to(tl.int64) * FIELDS
    return Piece(tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3))


@triton.jit
def pieces_before(summary_ptr: tl.tensor, group: tl.tensor) -> tl.tensor:
    """`group` may be the number of groups."""
    return tl.load(summary_ptr + 2 + group)


@triton.jit
def rows_in_groups(summary_ptr: tl.tensor) -> tl.tensor:
    return tl.load(summary_ptr + 1)


@triton.jit
def agreement(summary_ptr: tl.tensor) -> tl.tensor:
    """A factor of the result: 1, or NaN if an operand was cast in other groups."""
    return codec.float_of(tl.load(summary_ptr))


@triton.jit
def table_kernel(
    sizes_ptr: tl.tensor,
    sizes_stride: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    a_sizes_ptr: tl.tensor,
    b_sizes_ptr: tl.tensor,
    expert_rows: tl.tensor,  # None: b has tokens, and an empty group gets a piece too
    summary_ptr: tl.tensor,
    pieces_ptr: tl.tensor,
    TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """A program lists the pieces of one group, of `TILE.rows` each."""
    LENGTH: tl.constexpr = TILE.rows
    CHUNK: tl.constexpr = TILE.columns
    LEAST: tl.constexpr = 1 if expert_rows is None else 0
    ptx.follow_previous_kernel(ARCH >= 90)
    number, zero, room = tl.program_id(0), tl.cast(0, tl.int32), tl.cast(rows, tl.int32)
    first_row, first_piece, first_block, size, faults, passed = zero, zero, zero, zero, zero, zero
    while passed < count:
        sizes = groups.load_sizes(sizes_ptr, sizes_stride, count, passed, room, CHUNK)
        group = passed + tl.arange(0, CHUNK)
        differs = group < 0
        if a_sizes_ptr is not None:
            differs |= groups.load_sizes(a_sizes_ptr, 1, count, passed, room, CHUNK) != sizes
        if b_sizes_ptr is not None:
            if expert_rows is None:
                differs |= groups.load_sizes(b_sizes_ptr, 1, count, passed, room, CHUNK) != sizes
            else:
                is_group = group < count
                differs |= is_group & (tl.load(b_sizes_ptr + group, is_group, 0) != expert_rows)
        faults += tl.sum(differs.to(tl.int32))
        before = group < number
        first_row += tl.sum(tl.where(before, sizes, 0))
        first_piece += tl.sum(tl.where(before, tl.maximum(tl.cdiv(sizes, LENGTH), LEAST), 0))
        first_block += tl.sum(tl.where(before, tl.cdiv(sizes, BLOCK), 0))
        size += tl.sum(tl.where(group == number, sizes, 0))
        room -= tl.sum(sizes)
        passed += CHUNK

    pieces, listed = tl.maximum(tl.cdiv(size, LENGTH), LEAST), zero
    while listed < pieces:
        index = listed + tl.arange(0, 32)
        at, offset = pieces_ptr + (first_piece + index).to(tl.int64) * FIELDS, index * LENGTH
        fields = number, first_row + offset, size - offset, first_block * BLOCK + offset
        for field in tl.static_range(FIELDS):
            tl.store(at + field, fields[field], index < pieces)
        listed += 32
    tl.store(summary_ptr + 3 + number, first_piece + pieces)
    if number == 0:
        tl.store(summary_ptr, tl.where(faults == 0, codec.bits_of(tl.full((), 1, tl.float32)), -1))
        tl.store(summary_ptr + 1, tl.cast(rows, tl.int32) - room)
        tl.store(summary_ptr + 2, 0)

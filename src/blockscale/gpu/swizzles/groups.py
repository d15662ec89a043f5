"""Deals programs out to groups of rows whose sizes only the device knows."""

from typing import Any

import triton
import triton.language as tl

from ...jobs import Groups
from ..runtime.launch import Pointer

#: How many sizes are scanned at once. One warp scans the first without shared memory.
_FEW, _MANY = 32, 256


def arguments(groups: Groups, index: int) -> dict[str, Any]:
    """What a kernel must be given to call `find`, if the sizes are its tensor number `index`."""
    return {
        "sizes_ptr": Pointer(index, groups.dtype),
        "sizes_stride": groups.stride,
        "count": groups.count,
        "CHUNK": _FEW if groups.count <= _FEW else _MANY,
    }


@triton.jit
def load_sizes(
    sizes_ptr: tl.tensor,
    sizes_stride: tl.tensor,
    count: tl.tensor,
    first: tl.tensor,
    room: tl.tensor,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """`CHUNK` sizes from group `first` on, none negative, and cut off at `room` rows in all."""
    group = first + tl.arange(0, CHUNK)
    sizes = tl.load(sizes_ptr + group.to(tl.int64) * sizes_stride, mask=group < count, other=0)
    sizes = tl.minimum(tl.maximum(sizes, 0), room).to(tl.int32)
    # Cutting off takes a 64-bit scan, which valid sizes need not wait for.
    if (tl.sum(sizes) > room) | (room >= 2**31 // CHUNK):
        ends = tl.cumsum(sizes.to(tl.int64))
        sizes = (tl.minimum(ends, room) - tl.minimum(ends - sizes, room)).to(tl.int32)
    return sizes


@triton.jit
def find(
    sizes_ptr: tl.tensor,
    sizes_stride: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    tiles_across: tl.tensor,
    TILE_ROWS: tl.constexpr,
    TILES_PER_PROGRAM: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The first row, size and first tile of this program's group, and its number in that group.

    Each group is tiled separately. Programs past the last group get one of size 0, which starts
    where that one ends.
    """
    program, zero = tl.program_id(0), tl.cast(0, tl.int32)
    rows, across = tl.cast(rows, tl.int32), tl.cast(tiles_across, tl.uint32)
    first_row, size, first_tile, passed = zero, zero, zero, zero
    while (passed < count) & (size == 0):
        sizes = load_sizes(sizes_ptr, sizes_stride, count, passed, rows - first_row, CHUNK)
        tiles = (sizes.to(tl.uint32) + (TILE_ROWS - 1)) // TILE_ROWS * across
        programs = ((tiles + (TILES_PER_PROGRAM - 1)) // TILES_PER_PROGRAM).to(tl.int32)
        last = tl.cumsum(programs)
        before, reached = last <= program, last - programs <= program
        size = tl.sum(tl.where(reached & ~before, sizes, 0))
        first_row += tl.sum(tl.where(before, sizes, 0))
        first_tile += tl.sum(tl.where(before, tiles.to(tl.int32), 0))
        program -= tl.sum(tl.where(before, programs, 0))
        passed += CHUNK
    return first_row, size, first_tile, program

"""Lays groups of rows out for a cast: a table that tells each row of tiles what it works on.

A launch of its own fills it, so that the cast's programs, which are many, do not each scan the
sizes. That launch also zeroes the scales, as far as the cast leaves any unwritten.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...formats import WHOLE
from ...jobs.casts import AnyGroupedJob
from .. import ptx
from ..memory import tiles
from ..memory.tiles import Grid, Place, Tile
from ..runtime.launch import Hinted, Launch, Pointer
from ..swizzles import groups

#: The int32 of an entry. They fill a sector, which L2 then need not fetch to complete it.
_FIELDS = tl.constexpr(8)
#: The numbers of what is no group: the rows past the last one, and a surplus row of tiles.
REST, SURPLUS = tl.constexpr(-1), tl.constexpr(-2)
#: One warp scans a chunk of sizes without shared memory, and zeroes this many elements at a time.
_ZEROED = 2048


class Group(NamedTuple):
    number: tl.tensor
    first_row: tl.tensor
    #: The rows of scales before this group's, their padding included.
    scale_row: tl.tensor
    #: The program's tile, in the group as a matrix of its own.
    place: Place


@triton.jit
def find(table_ptr: tl.tensor, place: Place) -> Group:
    """For a program at this place of the grid. It must follow the launch that fills the table."""
    entry_ptr = table_ptr + place.down * _FIELDS
    first_row, scale_row = tl.load(entry_ptr + 1).to(tl.int64), tl.load(entry_ptr + 2).to(tl.int64)
    down, size = tl.load(entry_ptr + 3).to(tl.int64), tl.load(entry_ptr + 4).to(tl.int64)
    in_group = Place(down, place.across, size, place.columns)
    return Group(tl.load(entry_ptr), first_row, scale_row, in_group)


@triton.jit
def _ceiling(values: tl.tensor, shift: tl.tensor) -> tl.tensor:
    return -(-values >> tl.cast(shift, tl.int32))


@triton.jit
def _zero(
    base: tl.tensor,
    lines: tl.tensor,
    length: tl.tensor,
    line_stride: tl.tensor,
    step: tl.tensor,  # None: 1
    WIDTH: tl.constexpr,
) -> None:
    """All programs share the work."""
    per_line, piece = (length + (WIDTH - 1)) // WIDTH, tl.program_id(0).to(tl.int64)
    while piece < lines * per_line:
        line = piece // per_line
        start = (piece - line * per_line) * WIDTH
        column = start + tl.arange(0, WIDTH)
        pointers = base + line * line_stride + (column if step is None else column * step)
        if start + WIDTH <= length:
            tl.store(pointers, 0)
        else:
            for part in range(WIDTH // 128):  # one mask would take a predicate for each element
                column_ = start + part * 128 + tl.arange(0, 128)
                offsets = line * line_stride + (column_ if step is None else column_ * step)
                tl.store(base + offsets, 0, mask=column_ < length)
        piece += tl.num_programs(0)


@triton.jit
def lay_out_kernel(
    sizes_ptr: tl.tensor,
    sizes_stride: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    tile_shift: tl.tensor,
    least_tiles: tl.tensor,
    side_shift: tl.tensor,
    least_scale_rows: tl.tensor,
    padding_shift: tl.tensor,
    table_ptr: tl.tensor,
    copy_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    lines: tl.tensor,
    length: tl.tensor,
    line_stride: tl.tensor,
    step: tl.tensor,
    written_pitch: tl.tensor,  # of a padded run of scale rows, if the cast writes all of it
    maxima_ptr: tl.tensor,
    maxima_size: tl.tensor,
    skip_ptr: tl.tensor,
    TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """A program writes one entry.

    A group's entries start at its number plus the whole tiles in the rows before it. So the
    surplus ones lie between the groups, where their programs hide behind those that wait for
    memory. At the end of the grid they would all be launched while memory is idle.
    """
    program, zero = tl.program_id(0), tl.cast(0, tl.int32)
    if ARCH >= 90:  # or they would queue up behind the cast's first tiles
        if (program == 0) & (count > 0):
            first = tl.minimum(tl.arange(0, TILE.rows), count - 1)
            ptx.prefetch_to_l2(sizes_ptr + first * sizes_stride)
    ptx.follow_previous_kernel(ARCH >= 90)
    field = tl.arange(0, _FIELDS)
    entry_ptr = table_ptr + program.to(tl.int64) * _FIELDS + field
    if skip_ptr is not None:
        if tl.load(skip_ptr) != 0:
            tl.store(entry_ptr, SURPLUS)
            return
    if maxima_ptr is not None:
        _zero(maxima_ptr, 1, maxima_size, 0, None, 128)

    rows, tile_shift = tl.cast(rows, tl.int32), tl.cast(tile_shift, tl.int32)
    number, first_row, scale_row, size, passed, room = zero, zero, zero, zero, zero, rows
    runs = zero
    while passed < count:
        sizes = groups.load_sizes(sizes_ptr, sizes_stride, count, passed, room, TILE.rows)
        group = passed + tl.arange(0, TILE.rows)
        is_group = group < count
        if copy_ptr is not None:
            tl.store(copy_ptr + group, sizes, mask=is_group & (program == 0))
        scales = tl.maximum(_ceiling(sizes, side_shift), tl.cast(least_scale_rows, tl.int32))
        scales = _ceiling(scales, padding_shift)
        runs += tl.sum(scales)
        scales <<= tl.cast(padding_shift, tl.int32)
        ends = rows - room + tl.cumsum(sizes)
        before = is_group & ((ends >> tile_shift) + group < program)
        has_begun = ((ends - sizes) >> tile_shift) + group <= program
        size += tl.sum(tl.where(has_begun & ~before, sizes, 0))
        number += tl.sum(before.to(tl.int32))
        first_row += tl.sum(tl.where(before, sizes, 0))
        scale_row += tl.sum(tl.where(before, scales, 0))
        room -= tl.sum(sizes)
        passed += TILE.rows
    down, least = program - number - (first_row >> tile_shift), tl.cast(least_tiles, tl.int32)
    if number == count:
        number, size, least = zero + REST, room, zero
    number = tl.where(down < tl.maximum(_ceiling(size, tile_shift), least), number, SURPLUS)
    entry = tl.where(field == 0, number, tl.where(field == 1, first_row, scale_row))
    tl.store(entry_ptr, tl.where(field < 3, entry, tl.where(field == 3, down, size)))
    if scales_ptr is not None:
        written = runs.to(tl.int64) * written_pitch
        _zero(scales_ptr + written, lines, length - written, line_stride, step, TILE.columns)


def grid_for(job: AnyGroupedJob, tile: Tile) -> Grid:
    """Enough for any sizes: each group, and the rows past them, may end early in a tile."""
    rows = job.rows + (job.groups.count + 1) * tile.rows
    return tiles.cover(tile, rows - job.rows % tile.rows, max(1, job.columns))[1]


def size_for(job: AnyGroupedJob, tile: Tile) -> int:
    _, down, deep = grid_for(job, tile)
    return down * deep * int(_FIELDS.value)


def describe(
    job: AnyGroupedJob, tile: Tile, sizes: int, table: int, arch: int, **of_cast: Any
) -> Launch:
    """`sizes` and `table` are numbers of the job's tensors. A cast adds the arguments `of_cast`."""
    side, multiple, _ = job.group_rows
    scanned = groups.arguments(job.groups, sizes)
    scan = Tile(scanned.pop("CHUNK"), _ZEROED, warps=1)
    arguments = scanned | {
        "rows": job.rows,
        "tile_shift": tile.rows.bit_length() - 1,
        # An empty group still has a scale, which a tile must write.
        "least_tiles": int(side == WHOLE or job.format.has_tensor_scale),
        "side_shift": 31 if side == WHOLE else side.bit_length() - 1,
        "least_scale_rows": int(side == WHOLE),
        "padding_shift": multiple.bit_length() - 1,
        "table_ptr": Pointer(table, torch.int32),
    }
    grid = size_for(job, tile) // _FIELDS.value, 1, 1
    return scan.launch(lay_out_kernel, grid, arch, arguments | of_cast)


def zeroing(
    index: int, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...], aligned: bool
) -> dict[str, Any]:
    """The arguments that zero these scales, and nothing between their rows."""
    axes = sorted(zip((*strides, 2**62), (*shape, 1), strict=True))  # a vector is one line
    (step, length), (line_stride, lines) = axes[:2]
    if lines == 1 or line_stride == length * step:
        lines, length, line_stride = 1, lines * length, 0
    return {
        "scales_ptr": Pointer(index, dtype, aligned),
        "lines": lines,
        "length": length,
        "line_stride": Hinted(line_stride),
        "step": None if step == 1 else step,
    }

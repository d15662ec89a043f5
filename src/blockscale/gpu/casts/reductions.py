"""The sums around a fused cast: a norm's statistics of rows, and a bias's gradient of columns.

Their order is fixed by the shape and the alignment, so they repeat bit for bit.
"""

import struct

import torch
import triton
import triton.language as tl

from ...jobs.casts import FusedJob
from ...layouts import cdiv
from .. import ptx
from ..math import codec
from ..memory import tiles
from ..memory.tiles import Place, Tile
from ..runtime.launch import Launch, Pointer
from .quantize import optional

_COLUMN_SUMS = Tile(32, 32, warps=1)


def eps_bits(job: FusedJob) -> int:
    """A launch's numbers are integers."""
    return int(struct.unpack("i", struct.pack("f", job.function.eps))[0])


@triton.jit
def zero_outside(values: tl.tensor, place: Place, TILE: tl.constexpr) -> tl.tensor:
    """Of a tile, or of its rows. Those cost one choice for each run, and not for each element."""
    if not TILE.whole:
        row, column = tiles.indices(place, TILE.rows, TILE.columns)
        values = tl.where((row < place.rows) & (column < place.columns), values, 0.0)
    return values


@triton.jit
def moments(
    tile: tl.tensor, place: Place, CENTRED: tl.constexpr, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The tile less its rows' means, or zeros; their length; those means; the sums of squares."""
    count = tl.minimum(place.columns - place.across * TILE.columns, TILE.columns).to(tl.float32)
    mean = tl.full((TILE.rows, 1), 0, tl.float32)
    if CENTRED:
        mean = tl.div_rn(tl.sum(tile, 1, keep_dims=True), count)
        tile -= zero_outside(mean, place, TILE)
    return tile, count, mean, tl.sum(tile * tile, 1, keep_dims=True)


@triton.jit
def reciprocal_deviation(squares: tl.tensor, count: tl.tensor, eps: tl.tensor) -> tl.tensor:
    return tl.rsqrt(squares / count + codec.float_of(tl.cast(eps, tl.int32)))


@triton.jit
def store_rows(base: tl.tensor, values: tl.tensor, place: Place, TILE: tl.constexpr) -> None:
    if base is not None:
        row, _ = tiles.indices(place, TILE.rows, 1)
        tiles.store(base + row, values, row < place.rows, TILE)


@triton.jit
def statistics_kernel(
    x_ptr: tl.tensor,
    mean_ptr: tl.tensor,
    rstd_ptr: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    row_stride: tl.tensor,
    eps: tl.tensor,
    TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    # Backwards, so that the cast that follows finds its first tiles still in L2.
    place = tiles.locate(rows, columns, BACKWARDS=True)
    if ARCH >= 90:
        tiles.prefetch(x_ptr, place, row_stride, TILE.columns, TILE)
    ptx.follow_previous_kernel(ARCH >= 90)
    CENTRED: tl.constexpr = mean_ptr is not None
    _, count, mean, squares = moments(
        tiles.read(x_ptr, place, row_stride, None, TILE), place, CENTRED, TILE
    )
    across = place.across + 1
    while across * TILE.columns < columns:
        part = Place(place.down, across, rows, columns)
        _tile, more, centre, tile_squares = moments(
            tiles.read(x_ptr, part, row_stride, None, TILE), part, CENTRED, TILE
        )
        # Chan's update, in which a large mean cancels nothing.
        share, step = more / (count + more), centre - mean
        squares += tile_squares + step * step * (count * share)
        count, mean, across = count + more, mean + step * share, across + 1
    store_rows(mean_ptr, mean, place, TILE)
    store_rows(rstd_ptr, reciprocal_deviation(squares, count, eps), place, TILE)


def describe_statistics(job: FusedJob, arch: int, aligned: bool) -> Launch:
    columns = min(8192, max(512, triton.next_power_of_2(job.columns)))
    warps = 4 if tiles.has_wide_rows(job, aligned) else 8
    tile = Tile(8192 // columns, columns, warps, run=8).reading(job, aligned)
    tile, (_, down, deep) = tiles.cover(tile, job.rows, job.columns)
    arguments = tiles.input_arguments(job, aligned) | {
        "rows": job.rows,
        "mean_ptr": optional(job.output_places.mean),
        "rstd_ptr": optional(job.output_places.rstd),
        "eps": eps_bits(job),
    }
    del arguments["column_stride"]
    return tile.launch(statistics_kernel, (1, down, deep), arch, arguments)


@triton.jit
def column_sums_kernel(
    parts_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Adds up the rows that the cast's rows of tiles have left."""
    ptx.follow_previous_kernel(ARCH >= 90)
    row, column = tiles.indices(tiles.locate(rows, columns), TILE.rows, TILE.columns)
    total, passed = tl.full((TILE.rows, TILE.columns), 0, tl.float32), tl.cast(0, tl.int64)
    while passed < rows:
        inside = (row + passed < rows) & (column < columns)
        total += tl.load(parts_ptr + (row + passed) * columns + column, mask=inside, other=0.0)
        passed += TILE.rows
    tl.store(sums_ptr + column, tl.sum(total, 0, keep_dims=True), mask=column < columns)


def describe_column_sums(parts: int, sums: int, rows: int, columns: int, arch: int) -> Launch:
    """`parts` and `sums` are numbers of the job's tensors."""
    arguments = {
        "parts_ptr": Pointer(parts, torch.float32),
        "sums_ptr": Pointer(sums, torch.float32),
        "rows": rows,
        "columns": columns,
    }
    grid = cdiv(columns, _COLUMN_SUMS.columns), 1, 1
    return _COLUMN_SUMS.launch(column_sums_kernel, grid, arch, arguments)

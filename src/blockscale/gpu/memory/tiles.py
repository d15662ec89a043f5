"""Cuts a matrix into tiles, one to a program, and loads and stores them.

A thread holds 16 neighbours of a row or, where anything runs down the columns, a patch of up to
8x8. Maxima, butterflies, Philox and packing then stay mostly within a thread. Triton has no way to
ask for that, so the order of the loads brings it about.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...jobs.casts import MatrixJob, QuantizeJob
from ...layouts import cdiv, scale_extents, swizzled_extents
from .. import ptx
from ..math import codec
from ..runtime.launch import Hinted, Launch, Pointer

Grid = tuple[int, int, int]
_MAX_GRID_Y = 65535


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    warps: int
    #: How many neighbouring elements of a row a thread holds, and how many of them one load takes.
    run: int = 16
    vector: int = 16
    #: How many neighbouring rows a thread holds. See `interleave_rows`.
    depth: int = 1
    #: As in `Launch`.
    registers: int | None = None
    #: Whether a transposed result goes through `packing.store_staggered`.
    staggered: bool = False
    #: Set by `cover` when the tiles fit exactly, so that no access needs a mask.
    whole: bool = False

    @property
    def size(self) -> tuple[int, int]:
        return self.rows, self.columns

    def reading(self, job: MatrixJob, aligned: bool, deep: bool = False) -> "Tile":
        """With the widest loads that the input allows. A `deep` thread's rows are neighbours."""
        vector = min(self.run, 16 // job.dtype.itemsize) if has_wide_rows(job, aligned) else 1
        depth = self.rows * self.columns // (32 * self.warps * self.run) if deep else 1
        return replace(self, vector=vector, depth=depth)

    def launch(self, kernel: Any, grid: Grid, arch: int, arguments: dict[str, Any]) -> Launch:
        """Of a kernel that takes `TILE` and `ARCH`. What `arguments` leaves out is `None`."""
        arguments = dict.fromkeys(kernel.arg_names) | arguments | {"TILE": self, "ARCH": arch}
        return Launch(kernel, grid, arguments, self.warps, arch >= 90, self.registers)


class Place(NamedTuple):
    """A program's row and column of tiles, and the matrix's size. All are 64-bit, and so is every
    offset that is made from them."""

    down: tl.tensor
    across: tl.tensor
    rows: tl.tensor
    columns: tl.tensor


class Stack(NamedTuple):
    """The matrices below the first, and the rows at which they start. What is absent is `None`."""

    middle_ptr: tl.tensor
    middle_row: tl.tensor
    bottom_ptr: tl.tensor
    bottom_row: tl.tensor


def cover(
    tile: Tile, rows: int, columns: int, cast: QuantizeJob | None = None
) -> tuple[Tile, Grid]:
    """The tile and the grid for a matrix, and for the padding of a `cast`'s scales."""
    extents = [rows, columns]
    if cast is not None:
        for axis in [result.axis for result in cast.results if result.layout == "swizzled"]:
            outer, inner = swizzled_extents(*scale_extents(cast.format, rows, columns, axis))
            extents[1 - axis] = max(extents[1 - axis], outer)
            extents[axis] = max(extents[axis], inner * cast.format.block_length)
    down, across = cdiv(extents[0], tile.rows), cdiv(extents[1], tile.columns)
    # Programs start in the order of memory. Rows of tiles spill from the y axis into z.
    z = cdiv(down, _MAX_GRID_Y)
    y = cdiv(down, z)
    whole = y * z * tile.rows == rows and across * tile.columns == columns
    return replace(tile, whole=whole), (across, y, z)


def input_arguments(job: MatrixJob, aligned: bool) -> dict[str, Any]:
    """What a kernel needs to call `read`."""
    return {
        "x_ptr": Pointer(0, job.dtype, aligned),
        # Rows need a hint only where they are a stride; elsewhere it would just add variants.
        "rows": Hinted(job.rows) if job.transposes else job.rows,
        "columns": Hinted(job.columns),
        "row_stride": Hinted(job.row_stride),
        "column_stride": None if job.column_stride == 1 else job.column_stride,
    }


def stack_arguments(job: MatrixJob, end: int, aligned: bool) -> dict[str, Any]:
    """What a kernel needs to call `in_stack`. `end` is the number of the job's other tensors."""
    arguments: dict[str, Any] = {}
    for number, (name, row) in enumerate(zip(("middle", "bottom"), job.starts, strict=False)):
        arguments |= {f"{name}_ptr": Pointer(end + number, job.dtype, aligned), f"{name}_row": row}
    return arguments


def has_wide_rows(job: MatrixJob, aligned: bool) -> bool:
    """Whether `read` takes 16 bytes at a time."""
    return aligned and job.column_stride == 1 and (job.columns | job.row_stride) % 8 == 0


@triton.jit
def locate(rows: tl.tensor, columns: tl.tensor, BACKWARDS: tl.constexpr = False) -> Place:
    down = tl.program_id(2).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    across = tl.program_id(0).to(tl.int64)
    if BACKWARDS:
        down = tl.num_programs(2).to(tl.int64) * tl.num_programs(1) - 1 - down
        across = tl.num_programs(0) - 1 - across
    return Place(down, across, rows, columns)


@triton.jit
def in_stack(x_ptr: tl.tensor, stack: Stack, row: tl.tensor, row_stride: tl.tensor) -> tl.tensor:
    """Where row 0 would lie, if the whole stack were laid out like the matrix that has `row`."""
    if stack.middle_ptr is not None:
        if row >= stack.middle_row:
            x_ptr = stack.middle_ptr - stack.middle_row * row_stride
    if stack.bottom_ptr is not None:
        if row >= stack.bottom_row:
            x_ptr = stack.bottom_ptr - stack.bottom_row * row_stride
    return x_ptr


@triton.jit
def flipped(place: Place) -> Place:
    """The same tile of the transpose."""
    return Place(place.across, place.down, place.columns, place.rows)


@triton.jit
def is_first(place: Place) -> tl.tensor:
    return (place.down | place.across) == 0


@triton.jit
def indices(
    place: Place, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr = 1
) -> tuple[tl.tensor, tl.tensor]:
    """The rows, as `[ROWS, 1]`, and the columns, as `[1, COLUMNS]`, of a tile of that size, in the
    order that `interleave_rows` gives for this `DEPTH`."""
    row = tl.arange(0, ROWS)
    if DEPTH > 1:
        row = row % (ROWS // DEPTH) * DEPTH + row // (ROWS // DEPTH)
    column = place.across * COLUMNS + tl.arange(0, COLUMNS)
    return (place.down * ROWS + row)[:, None], column[None, :]


@triton.jit
def run_rows(place: Place, ROWS: tl.constexpr, DEPTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The rows of `indices` as a sum: the first of each run, and how far below that each lies.

    The first is the same for all of a thread's rows, and the second is a constant for each. So a
    thread multiplies in 64 bits once, if it adds the second's share to its addresses last.
    """
    row = tl.arange(0, ROWS)[:, None]
    below = (row // (ROWS // DEPTH)).to(tl.int64)  # under an ordinary launch, a stride may be int32
    return place.down * ROWS + row % (ROWS // DEPTH) * DEPTH, below


@triton.jit
def interleave_rows(tile: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    """The first rows of all runs of `DEPTH` rows, then their second rows, and so on.

    Triton hands the rows of a load or a store to threads in turn. In this order each thread gets
    one run, so what works down a column stays within a thread. Reordering moves no data.
    """
    if DEPTH > 1 and tile.shape[0] > DEPTH:
        runs = tl.reshape(tile, (tile.shape[0] // DEPTH, DEPTH, tile.shape[1]))
        tile = tl.reshape(tl.permute(runs, (1, 0, 2)), tile.shape)
    return tile


@triton.jit
def deinterleave_rows(tile: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    return interleave_rows(tile, tile.shape[0] // DEPTH)


@triton.jit
def offsets(row: tl.tensor, column: tl.tensor, columns: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """Offsets into a contiguous matrix of codes.

    Triton would give each thread 16 bytes of them, and so pass them between threads that hold a
    shorter `RUN`.
    """
    steps = row * columns + column
    if RUN < 16:
        steps = tl.max_contiguous(steps, [1, RUN])
    return steps


@triton.jit
def flat(tile: tl.tensor) -> tl.tensor:
    """For an access of one element to a thread, which Triton might lay out down the columns."""
    return tl.reshape(tile, (tile.shape[0] * tile.shape[1],))


@triton.jit
def load(
    pointers: tl.tensor, inside: tl.tensor, TILE: tl.constexpr, RUN: tl.constexpr = 0
) -> tl.tensor:
    """Zeros where `inside` is false. With a `RUN` of 1, threads take the elements in turn."""
    if RUN == 1:
        values = tl.reshape(load(flat(pointers), flat(inside), TILE), pointers.shape)
    elif TILE.whole:
        values = tl.load(pointers)
    else:
        values = tl.load(pointers, mask=inside, other=0)
    return values


@triton.jit
def store(pointers: tl.tensor, values: tl.tensor, inside: tl.tensor, TILE: tl.constexpr) -> None:
    if TILE.whole:
        tl.store(pointers, values)
    else:
        tl.store(pointers, values, mask=inside)


@triton.jit
def _load_runs(
    row_ptrs: tl.tensor,
    below: tl.tensor,
    column: tl.tensor,
    row_inside: tl.tensor,
    columns: tl.tensor,
    column_stride: tl.tensor,
    period: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """`WIDTH` elements of each run, from as many loads as that takes."""
    if TILE.vector < WIDTH:
        HALF: tl.constexpr = WIDTH // 2
        first = _load_runs(
            row_ptrs, below, column, row_inside, columns, column_stride, period, HALF, TILE
        )
        second = _load_runs(
            row_ptrs, below, column + HALF, row_inside, columns, column_stride, period, HALF, TILE
        )
        values = tl.permute(tl.join(first, second), (0, 2, 1))
    else:
        source = column if period is None else tl.where(column < period, column, column - period)
        pointers = row_ptrs + (source if column_stride is None else source * column_stride)
        values = load(pointers + below, row_inside & (column < columns), TILE, WIDTH)
    return tl.reshape(values, (TILE.rows * TILE.columns // TILE.run, WIDTH))


@triton.jit
def read(
    x_ptr: tl.tensor,
    place: Place,
    row_stride: tl.tensor,
    column_stride: tl.tensor,  # None: 1
    TILE: tl.constexpr,
    period: tl.tensor = None,
) -> tl.tensor:
    """A tile of the input, in fp32, and zero outside the matrix. With a `period`, the matrix is
    two copies of an input of that width, side by side.

    Each thread gets the same elements whatever the dtype, strides and alignment, so all that
    follows is as fast for one input as for another. L1 serves the loads that share a sector.
    """
    row, part = indices(place, TILE.rows, TILE.columns // TILE.run * TILE.vector, TILE.depth)
    column = part
    if TILE.vector < TILE.run:
        column = part // TILE.vector * TILE.run + part % TILE.vector
    top, below = run_rows(place, TILE.rows, TILE.depth)
    row_ptrs, inside = x_ptr + top * row_stride, row < place.rows
    below *= row_stride
    runs = _load_runs(
        row_ptrs, below, column, inside, place.columns, column_stride, period, TILE.run, TILE
    )
    return codec.widen(deinterleave_rows(tl.reshape(runs, (TILE.rows, TILE.columns)), TILE.depth))


@triton.jit
def write(
    base: tl.tensor,
    values: tl.tensor,
    place: Place,
    TILE: tl.constexpr,
    RUN: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Store a tile into a contiguous matrix."""
    row, column = indices(place, values.shape[0], values.shape[1], DEPTH)
    inside = (row < place.rows) & (column < place.columns)
    top, below = run_rows(place, values.shape[0], DEPTH)
    pointers = base + offsets(top, column, place.columns, RUN) + below * place.columns
    values = interleave_rows(values, DEPTH)
    if RUN == 1:
        pointers, values, inside = flat(pointers), flat(values), flat(inside)
    store(pointers, values, inside, TILE)


@triton.jit
def prefetch(
    base: tl.tensor, place: Place, row_stride: tl.tensor, COLUMNS: tl.constexpr, TILE: tl.constexpr
) -> None:
    """Start to bring a tile with contiguous rows into L2, one request for each 128-byte line."""
    PER_LINE: tl.constexpr = 1024 // base.dtype.element_ty.primitive_bitwidth
    LINES: tl.constexpr = triton.next_power_of_2((COLUMNS - 1) // PER_LINE + 1)
    row, _ = indices(place, TILE.rows, 1)
    column = (place.across * COLUMNS + tl.arange(0, LINES) * (COLUMNS // LINES))[None, :]
    if not TILE.whole:
        row, column = tl.minimum(row, place.rows - 1), tl.minimum(column, place.columns - 1)
    ptx.prefetch_to_l2(base + row * row_stride + column)

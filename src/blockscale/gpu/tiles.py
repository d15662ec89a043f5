"""Cuts a matrix into tiles, one to a program, and loads and stores them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import triton
import triton.language as tl

from ..formats import Format
from ..jobs import Blocking
from ..layouts import cdiv, scale_extents, swizzled_extents
from . import ptx

_MAX_GRID_Y = 65535


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    warps: int
    #: The most codes that a thread moves at once. See `offsets`.
    run: int = 16
    #: Set by `cover` when the tiles fit exactly, so that no access needs a mask.
    whole: bool = False

    @property
    def size(self) -> tuple[int, int]:
        return self.rows, self.columns


def cover(
    tile: Tile, rows: int, columns: int, format: Format, blockings: Iterable[Blocking] = ()
) -> tuple[Tile, tuple[int, int, int]]:
    """The tile and the grid for a matrix, and for the padding of the scales to be written."""
    extents = [rows, columns]
    for blocking in blockings:
        if blocking.layout == "swizzled":
            axis = blocking.axis
            outer, inner = swizzled_extents(*scale_extents(format, rows, columns, axis))
            extents[1 - axis] = max(extents[1 - axis], outer)
            extents[axis] = max(extents[axis], inner * format.block_length)
    down, across = cdiv(extents[0], tile.rows), cdiv(extents[1], tile.columns)
    # Programs start in the order of memory. Rows of tiles spill from the y axis into z.
    z = cdiv(down, _MAX_GRID_Y)
    y = cdiv(down, z)
    whole = y * z * tile.rows == rows and across * tile.columns == columns
    return replace(tile, whole=whole), (across, y, z)


@triton.jit
def position() -> tuple[tl.tensor, tl.tensor]:
    """This program's row and column of tiles. 64-bit, and so is every offset made from them."""
    down = tl.program_id(2).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    return down, tl.program_id(0).to(tl.int64)


@triton.jit
def indices(
    down: tl.tensor, across: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The rows, as `[ROWS, 1]`, and the columns, as `[1, COLUMNS]`, of a tile of that size."""
    row = down * ROWS + tl.arange(0, ROWS)
    column = across * COLUMNS + tl.arange(0, COLUMNS)
    return row[:, None], column[None, :]


@triton.jit
def offsets(row: tl.tensor, column: tl.tensor, columns: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Offsets into a contiguous matrix of codes.

    Triton gives each thread 16 bytes of the narrowest type in sight, so 16 elements. A shorter
    run gives it 16 bytes of the values instead, and half as many columns to reduce over.
    """
    flat = row * columns + column
    RUN: tl.constexpr = TILE.run
    if RUN < 16:
        flat = tl.max_contiguous(flat, [1, RUN])
    return flat


@triton.jit
def load(pointers: tl.tensor, inside: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Zeros where `inside` is false."""
    if TILE.whole:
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
def prefetch(
    base: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    row_stride: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Start to bring a tile with contiguous rows into L2, one request for each 128-byte line."""
    PER_LINE: tl.constexpr = min(1024 // base.dtype.element_ty.primitive_bitwidth, TILE.columns)
    row, line = indices(down, across, TILE.rows, TILE.columns // PER_LINE)
    column = line * PER_LINE
    if not TILE.whole:
        row, column = tl.minimum(row, rows - 1), tl.minimum(column, columns - 1)
    ptx.prefetch_to_l2(base + row * row_stride + column)

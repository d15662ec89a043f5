"""Moves a run of 128x4 scale tiles between linear and swizzled memory.

A run is consecutive in the swizzled order, wherever its lines begin and end, so no width leaves
a program half empty. A swizzled tile is 32 rows of 16 bytes, and a program may take only some
rows of each: 8 rows of 32 tiles are whole 128-byte cache lines on both sides.

Indices are vectors, not matrices: where Triton cannot prove an axis contiguous, its releases
differ on which one neighbouring threads follow.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import triton
import triton.language as tl

from ...jobs.swizzles import ScaleLines
from .. import ptx

#: Up to so many tiles in all, a launch lets the next kernel start early, and is bound by latency.
TINY, SMALL = 512, 2048
#: Up to so many scales in a line, a program takes whole tiles.
THIN = 12


@dataclass(frozen=True)
class Run:
    """What one program moves."""

    tiles: int
    #: Of each tile's 32.
    rows: int
    warps: int
    #: Whether neighbours in linear memory are neighbouring lines (outer) or blocks (inner).
    along_outer: bool
    #: Whether the linear side allows 16 bytes at once along outer, or 4 along inner.
    wide: bool
    #: Programmatic dependent launch, and whether the next kernel may start beside this one.
    overlap: bool
    invites: bool

    @property
    def size(self) -> tuple[int, int]:
        return self.tiles, 16 * self.rows

    def grid(self, runs: int) -> tuple[int, int, int]:
        return runs, 32 // self.rows, 1


def choose_run(
    matrices: Sequence[ScaleLines], arch: int, aligned: bool, grouped_axis: int | None = None
) -> Run:
    """`grouped_axis` is the job's axis, if it has groups. Figures are an H100's, in µs."""
    matrices = [m for m in matrices if m.tiles] or matrices
    largest, total = max(matrices, key=lambda m: m.tiles), sum(m.tiles for m in matrices)
    along_outer = largest.outer_stride < largest.inner_stride
    if along_outer:
        wide = all(m.outer_stride == 1 and (m.outer | m.inner_stride) % 16 == 0 for m in matrices)
    else:
        wide = all(m.inner_stride == 1 and (m.inner | m.outer_stride) % 4 == 0 for m in matrices)
    # Groups that divide the contiguous axis may start at any byte.
    wide = wide and aligned and grouped_axis != along_outer

    # Long lines want many tiles side by side (3.8 against 6.9 for the scales of 16384x16384),
    # thin ones want neighbouring lines (0.67 against 0.98 to unswizzle those of 4096x128).
    rows = 32 if along_outer or largest.inner <= THIN else 8
    if grouped_axis is not None:
        nbytes, warps = 2048, 1  # one warp finds its group without shared memory: 4.3 against 5.0
    elif total <= SMALL:
        nbytes, warps = 2048, 4  # latency decides, so spread the work
    else:
        nbytes, warps = 4096, 2  # the rate at which programs start decides: 3.6 against 4.6
    # Starting the next kernel early saves 0.15 when tiny, but is erratic above: 2.6 against 1.3.
    invites = arch >= 90 and total <= TINY and grouped_axis is None
    warps = warps if wide else 8  # single bytes take a register and an address each
    return Run(nbytes // (16 * rows), rows, warps, along_outer, wide, arch >= 90, invites)


@triton.jit
def move(
    linear_ptr: tl.tensor,
    flat_ptr: tl.tensor,
    run: tl.tensor,
    outer: tl.tensor,
    inner: tl.tensor,
    outer_stride: tl.tensor,
    inner_stride: tl.tensor,
    is_stored: tl.tensor,
    INVERSE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Move this program's rows of a matrix's run number `run`.

    Each side is walked in the order of its memory, and the run is permuted in between. Unless the
    matrix `is_stored`, the inverse writes zeros.
    """
    per_line = tl.cast((inner + 3) >> 2, tl.uint32)
    count = tl.where(is_stored, tl.cast((outer + 127) >> 7, tl.uint32) * per_line, 0)
    first = tl.cast(run, tl.uint32) * TILE.tiles

    # A line's 4 scales in a tile stay together, so where they are a word they move as one item.
    ITEMS: tl.constexpr = 1 if TILE.wide and not TILE.along_outer else 4
    if ITEMS == 1:
        linear_ptr = linear_ptr.to(tl.pointer_type(tl.int32))
        flat_ptr = flat_ptr.to(tl.pointer_type(tl.int32))
        inner, outer_stride, inner_stride = inner >> 2, outer_stride >> 2, 1
    elif TILE.wide:  # these are true already; the arithmetic tells the compiler so
        outer, outer_stride, inner_stride = outer // 16 * 16, 1, inner_stride // 16 * 16

    TILES: tl.constexpr = TILE.tiles
    ROWS: tl.constexpr = TILE.rows
    SLICE: tl.constexpr = ROWS * 4 * ITEMS
    part = tl.program_id(1) if ROWS < 32 else 0
    index = tl.arange(0, TILES * SLICE)
    if TILE.along_outer:
        tile, item, line = index // 512, index // 128 % 4, index % 128
    else:
        line, tile, item = index // (ITEMS * TILES), index // ITEMS % TILES, index % ITEMS
        line = line // ROWS * 32 + line % ROWS + part * ROWS
    band = (first + tile) // per_line  # in 32 bits: a 64-bit division is far slower
    line = band.to(tl.int64) * 128 + line
    item = (first + tile - band * per_line).to(tl.int64) * ITEMS + item
    linear = linear_ptr + (line * outer_stride + item * inner_stride)
    in_linear = (line < outer) & (item < inner)

    flat = flat_ptr + first.to(tl.int64) * (128 * ITEMS) + part * SLICE
    flat += index // SLICE * (128 * ITEMS) + index % SLICE
    in_flat = first + index // SLICE < count

    ptx.follow_previous_kernel(TILE.overlap, TILE.invites)
    # The swizzled axes are: tile, line % 32, line // 32, item.
    if INVERSE:
        scales = tl.load(flat, mask=in_flat, other=0).reshape(TILES, ROWS, 4, ITEMS)
        scales = scales.permute(0, 3, 2, 1) if TILE.along_outer else scales.permute(2, 1, 0, 3)
        tl.store(linear, scales.reshape(TILES * SLICE), mask=in_linear)
    else:
        scales = tl.load(linear, mask=in_linear, other=0)
        if TILE.along_outer:
            scales = scales.reshape(TILES, 4, 4, 32).permute(0, 3, 2, 1)
        else:
            scales = scales.reshape(4, ROWS, TILES, ITEMS).permute(2, 1, 0, 3)
        tl.store(flat, scales.reshape(TILES * SLICE), mask=in_flat)

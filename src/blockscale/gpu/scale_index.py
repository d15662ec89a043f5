"""Where a block's scale lies, in either layout."""

import triton
import triton.language as tl

from . import tiles


@triton.jit
def swizzled_offset(outer: tl.tensor, inner: tl.tensor, tiles_per_line: tl.tensor) -> tl.tensor:
    """The byte of scale `inner` of line `outer`, in cuBLAS's 512-byte tiles of 128x4."""
    line = (outer >> 7) * tiles_per_line * 512 + (outer & 31) * 16 + ((outer >> 5) & 3) * 4
    return line + ((inner >> 2) * 512 + (inner & 3))


@triton.jit
def scale_offsets(
    down: tl.tensor,
    across: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    scale_stride: tl.tensor,
    BLOCKING: tl.constexpr,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The offsets of a tile's scales, and which of them lie in the buffer, padding included."""
    LENGTH: tl.constexpr = FORMAT.block_length
    if BLOCKING.axis == 1:
        outer, inner = tiles.indices(down, across, TILE.rows, TILE.columns // LENGTH)
        lines, length = rows, columns
    else:
        inner, outer = tiles.indices(down, across, TILE.rows // LENGTH, TILE.columns)
        lines, length = columns, rows

    if BLOCKING.layout == "swizzled":
        tiles_per_line = (length - 1) // (4 * LENGTH) + 1
        offsets = swizzled_offset(outer, inner, tiles_per_line)
        inside = ((outer & -128) < lines) & ((inner >> 2) < tiles_per_line)
    else:
        if BLOCKING.scale_rows_are_outer:
            offsets = outer * scale_stride + inner
        else:
            offsets = inner * scale_stride + outer
        inside = (outer < lines) & (inner * LENGTH < length)
    return offsets, inside

"""Where a block's scale lies, in either layout."""

from typing import Any

import torch
import triton
import triton.language as tl

from ...formats import Format
from ...jobs.casts import Blocking
from ..math.scaling import within
from ..runtime.launch import Pointer
from . import tiles
from .tiles import Place

#: Between two lines and between two blocks. `None` is 1.
Strides = tuple[tl.tensor, tl.tensor]


def arguments(
    index: int, format: Format, blocking: Blocking, strides: tuple[int, int]
) -> dict[str, Any]:
    """The rows of one-byte scales are contiguous. fp32 scales may lie in any way."""
    outer, inner = strides
    fixed = format.has_byte_scales
    return {
        "scales_ptr": Pointer(index, torch.uint8 if fixed else torch.float32),
        "outer_stride": None if fixed and not blocking.scale_rows_are_outer else outer,
        "inner_stride": None if fixed and blocking.scale_rows_are_outer else inner,
    }


@triton.constexpr_function
def _log2(power: int) -> int:
    return power.bit_length() - 1


@triton.jit
def swizzled_offset(outer: tl.tensor, inner: tl.tensor, tiles_per_line: tl.tensor) -> tl.tensor:
    """The byte of scale `inner` of line `outer`, in cuBLAS's 512-byte tiles of 128x4."""
    line = (outer >> 7) * tiles_per_line * 512 + (outer & 31) * 16 + ((outer >> 5) & 3) * 4
    return line + ((inner >> 2) * 512 + (inner & 3))


@triton.jit
def _locate(
    place: Place,
    strides: "Strides",
    BLOCKING: tl.constexpr,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For a tile's scales: their offsets, which belong to blocks, and which are to be written."""
    SIDE: tl.constexpr = TILE.columns if BLOCKING.axis == 1 else TILE.rows
    LENGTH: tl.constexpr = within(FORMAT.block_length, SIDE)
    if BLOCKING.axis == 1:
        outer, inner = tiles.indices(place, TILE.rows, SIDE // LENGTH)
        lines, length = place.rows, place.columns
    else:
        inner, outer = tiles.indices(place, SIDE // LENGTH, TILE.columns)
        lines, length = place.columns, place.rows
    real = (outer < lines) & (inner * LENGTH < length)
    written = real

    if BLOCKING.layout == "swizzled":
        tiles_per_line = ((length - 1) >> _log2(4 * LENGTH)) + 1  # 0 for an empty group
        offsets = swizzled_offset(outer, inner, tiles_per_line)
        written = ((outer & -128) < lines) & ((inner >> 2) < tiles_per_line)
    else:
        if not FORMAT.block_length:
            written, inner = (outer < lines) & (inner == 0), inner * 0
        else:
            inner //= FORMAT.block_length // LENGTH  # a decode's tile may be shorter than a block
        if not FORMAT.has_byte_scales and FORMAT.block_lines > 1:
            written, outer = (
                written & (outer % FORMAT.block_lines == 0),
                outer // FORMAT.block_lines,
            )
        offsets = (outer if strides[0] is None else outer * strides[0]) + (
            inner if strides[1] is None else inner * strides[1]
        )
    return offsets, real, written


@triton.jit
def store(
    scales_ptr: tl.tensor,
    scales: tl.tensor,
    place: Place,
    strides: "Strides",
    BLOCKING: tl.constexpr,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Padding included."""
    if FORMAT.is_one_block:
        tl.store(scales_ptr, scales, mask=tiles.is_first(place))
    else:
        offsets, real, written = _locate(place, strides, BLOCKING, FORMAT, TILE)
        if not FORMAT.has_byte_scales:
            tl.store(scales_ptr + offsets, scales, mask=written)
        else:
            # Zeros get the scale 0 by themselves, unless it depends on more than their own line.
            if not TILE.whole and (FORMAT.block_lines > 1 or FORMAT.has_tensor_scale):
                scales = tl.where(real, scales, 0)
            tiles.store(scales_ptr + offsets, scales, written, TILE)


@triton.jit
def pad_below(
    scales_ptr: tl.tensor,
    place: Place,
    AXIS: tl.constexpr,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """From the last row of tiles, zero the swizzled padding that a grid without further rows
    would leave. The tile must span whole tiles of scales, which must be aligned."""
    ROWS: tl.constexpr = 128 if AXIS == 1 else 4 * FORMAT.block_length
    COLUMNS: tl.constexpr = 4 * FORMAT.block_length if AXIS == 1 else 128
    end = (place.down + 1) * TILE.rows
    covered = end.to(tl.int32) & (ROWS - 1)
    if (end >= place.rows) & (covered > 0) & (place.rows > 0):
        index = tl.arange(0, TILE.columns // COLUMNS * 128)
        tile, word = place.across * (TILE.columns // COLUMNS) + (index >> 7), index & 127
        inside, down = tile * COLUMNS < place.columns, end >> _log2(ROWS)
        if AXIS == 1:
            tile += down * ((place.columns + (COLUMNS - 1)) >> _log2(COLUMNS))
            words_ptr = scales_ptr.to(tl.pointer_type(tl.int32)) + tile * 128 + word
            tl.store(words_ptr, 0, mask=inside & ((word & 3) * 32 + (word >> 2) >= covered))
        else:
            bytes_ptr = scales_ptr + (tile * (down + 1) + down) * 512 + word * 4
            for block in tl.static_range(1, 4):
                tl.store(
                    bytes_ptr + block, 0, mask=inside & (block * FORMAT.block_length >= covered)
                )


@triton.jit
def load(
    scales_ptr: tl.tensor,
    place: Place,
    strides: "Strides",
    BLOCKING: tl.constexpr,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    if FORMAT.is_one_block:
        scales = tl.load(scales_ptr)
    else:
        offsets, real, _ = _locate(place, strides, BLOCKING, FORMAT, TILE)
        scales = tiles.load(scales_ptr + offsets, real, TILE)
    return scales

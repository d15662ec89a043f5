"""Moves a run of 128x4 scale tiles between linear and swizzled memory.

A run is consecutive in the swizzled order, wherever its lines begin and end, so no width leaves
a program half empty. Indices are vectors, not matrices: where Triton cannot prove an axis
contiguous, its releases differ on which one neighbouring threads follow.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import triton
import triton.language as tl

from ..jobs import ScaleLines
from . import ptx


@dataclass(frozen=True)
class Run:
    """What one program moves."""

    tiles: int
    warps: int
    #: Whether neighbours in linear memory are neighbouring lines (outer) or blocks (inner).
    along_outer: bool
    #: Whether the linear side allows 16 bytes at once along outer, or 4 along inner.
    wide: bool
    #: Programmatic dependent launch.
    overlap: bool

    @property
    def size(self) -> tuple[int, int]:
        return self.tiles, 512


def choose_run(
    matrices: Sequence[ScaleLines], arch: int, aligned: bool, grouped_axis: int | None = None
) -> Run:
    """`grouped_axis` is the job's axis, if it has groups."""
    matrices = [m for m in matrices if m.tiles] or matrices
    largest = max(matrices, key=lambda m: m.tiles)
    along_outer = largest.outer_stride < largest.inner_stride
    if along_outer:
        wide = all(m.outer_stride == 1 and (m.outer | m.inner_stride) % 16 == 0 for m in matrices)
    else:
        wide = all(m.inner_stride == 1 and (m.inner | m.outer_stride) % 4 == 0 for m in matrices)
    # Groups that divide the contiguous axis may start at any byte.
    wide = wide and aligned and grouped_axis != along_outer
    return Run(8, 4, along_outer, wide, arch >= 90)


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
    """Move run number `run` of a matrix. Unless it `is_stored`, the inverse writes zeros."""
    per_line = tl.cast((inner + 3) >> 2, tl.uint32)
    count = tl.cast((outer + 127) >> 7, tl.uint32) * per_line
    count = tl.where(is_stored, count, 0)
    first = tl.cast(run, tl.uint32) * TILE.tiles
    if TILE.wide and not TILE.along_outer:
        _move_words(
            linear_ptr, flat_ptr, first, count, per_line, outer, outer_stride, INVERSE, TILE
        )
    else:
        if TILE.wide:  # these are true already; the arithmetic tells the compiler so
            outer, outer_stride, inner_stride = outer // 16 * 16, 1, inner_stride // 16 * 16
        _move_bytes(
            linear_ptr, flat_ptr, first, count, per_line, outer, inner, outer_stride, inner_stride,
            INVERSE, TILE,
        )  # fmt: skip


@triton.jit
def _corner(tile: tl.tensor, per_line: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A tile's first line, and its number along that line. A 64-bit division is far slower."""
    band = tile // per_line
    return band.to(tl.int64) * 128, (tile - band * per_line).to(tl.int64)


@triton.jit
def _move_words(
    linear_ptr: tl.tensor,
    flat_ptr: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    per_line: tl.tensor,
    outer: tl.tensor,
    outer_stride: tl.tensor,
    INVERSE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A line's 4 scales in a tile are one word, and 16 swizzled bytes are the words of 4 lines
    32 apart. One thread holds those, so nothing goes through shared memory."""
    index = tl.arange(0, 32 * TILE.tiles)
    tile, line = first + index % TILE.tiles, index // TILE.tiles
    first_line, word = _corner(tile, per_line)
    lines_left = outer - (first_line + line)
    linear = linear_ptr + (first_line + line) * outer_stride
    linear = linear.to(tl.pointer_type(tl.int32)) + word
    step = outer_stride * 8  # 32 lines, in words
    flat = flat_ptr.to(tl.pointer_type(tl.int32)) + (tile.to(tl.int64) * 128 + line * 4)
    flat = flat[:, None] + tl.arange(0, 4)[None, :]

    ptx.follow_previous_kernel(TILE.overlap)
    if INVERSE:
        words = tl.load(flat, mask=(tile < count)[:, None], other=0)
        even, odd = tl.split(words.reshape(32 * TILE.tiles, 2, 2))
        a, c = tl.split(even)
        b, d = tl.split(odd)
        tl.store(linear, a, mask=lines_left > 0)
        tl.store(linear + step, b, mask=lines_left > 32)
        tl.store(linear + 2 * step, c, mask=lines_left > 64)
        tl.store(linear + 3 * step, d, mask=lines_left > 96)
    else:
        a = tl.load(linear, mask=lines_left > 0, other=0)
        b = tl.load(linear + step, mask=lines_left > 32, other=0)
        c = tl.load(linear + 2 * step, mask=lines_left > 64, other=0)
        d = tl.load(linear + 3 * step, mask=lines_left > 96, other=0)
        words = tl.join(tl.join(a, c), tl.join(b, d)).reshape(flat.shape)
        tl.store(flat, words, mask=(tile < count)[:, None])


@triton.jit
def _move_bytes(
    linear_ptr: tl.tensor,
    flat_ptr: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    per_line: tl.tensor,
    outer: tl.tensor,
    inner: tl.tensor,
    outer_stride: tl.tensor,
    inner_stride: tl.tensor,
    INVERSE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Each side is walked in the order of its memory, and the run is permuted in between."""
    T: tl.constexpr = TILE.tiles
    index = tl.arange(0, 512 * T)
    if TILE.along_outer:
        tile, block, line = index // 512, index // 128 % 4, index % 128
    else:
        line, tile, block = index // (4 * T), index // 4 % T, index % 4
    first_line, word = _corner(first + tile, per_line)
    line, block = first_line + line, word * 4 + block
    linear = linear_ptr + (line * outer_stride + block * inner_stride)
    in_linear = (line < outer) & (block < inner)
    flat = flat_ptr + first.to(tl.int64) * 512 + index
    in_flat = first + index // 512 < count

    ptx.follow_previous_kernel(TILE.overlap)
    # The swizzled axes are: tile, line % 32, line // 32, block.
    if INVERSE:
        scales = tl.load(flat, mask=in_flat, other=0).reshape(T, 32, 4, 4)
        scales = scales.permute(0, 3, 2, 1) if TILE.along_outer else scales.permute(2, 1, 0, 3)
        tl.store(linear, scales.reshape(512 * T), mask=in_linear)
    else:
        scales = tl.load(linear, mask=in_linear, other=0)
        if TILE.along_outer:
            scales = scales.reshape(T, 4, 4, 32).permute(0, 3, 2, 1)
        else:
            scales = scales.reshape(4, 32, T, 4).permute(2, 1, 0, 3)
        tl.store(flat, scales.reshape(512 * T), mask=in_flat)

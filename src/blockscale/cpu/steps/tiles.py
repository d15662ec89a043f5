"""The step that moves a panel of scales between lines and swizzled tiles, either way.

Whole tiles move as squares, which registers transpose. What is left at the edges moves by words or
bytes, as do scales that have gaps along both axes.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from ...layouts import SWIZZLE_INNER, SWIZZLE_OUTER
from ..runtime.operands import Panel
from ..simd import memory
from ..simd.control import ceil_div, for_chunks, repeat, when
from ..simd.vector import Value, join, transpose_runs
from . import scale_index

#: The axis along which linear scales are consecutive bytes, if any.
Dense = Literal["inner", "outer"] | None
#: For each vector, the addresses of its equal parts.
_Square = Sequence[Sequence[Value]]

_TILE_BYTES, _CACHE_LINE = SWIZZLE_OUTER * SWIZZLE_INNER, 64
#: A tile interleaves its four quarters. Each run of bytes has one line of each quarter.
_QUARTER, _RUN = SWIZZLE_OUTER // 4, 4 * SWIZZLE_INNER


class _Band(NamedTuple):
    """Up to 128 lines, from the corner of a tile on, in both layouts."""

    inverse: bool
    linear: Value
    outer_stride: Value
    inner_stride: Value
    tiles: Value

    def in_lines(self, line: Value | int, block: Value | int) -> Value:
        return self.linear + self.outer_stride * line + self.inner_stride * block

    def move_square(self, lines: _Square, tiles: _Square, bits: int, lanes: int) -> None:
        sources, targets = (tiles, lines) if self.inverse else (lines, tiles)
        vectors = [join([memory.load(a, bits, lanes=lanes // len(v)) for a in v]) for v in sources]
        for vector, addresses in zip(transpose_runs(vectors), targets, strict=True):
            for address, part in zip(addresses, vector.split(lanes // len(addresses)), strict=True):
                memory.store(address, part)


def _move_along_lines(band: _Band, ahead: _Band, blocks: Value) -> None:
    """16 blocks of four lines from each quarter fill a cache line in each of four tiles."""
    runs = blocks / _RUN

    def each_four(four: Value) -> None:
        def each_run(run: Value) -> None:
            # As many bytes as move here, but in the order of memory.
            memory.prefetch(ahead.tiles + (four * runs + run) * 256, 256, level=1)
            for i in range(4):
                line = four * 16 + (run & 3) * 4 + i
                memory.prefetch(ahead.in_lines(line, (run >> 2) * _CACHE_LINE), 1, level=1)
            start = band.in_lines(four * 4, run * _RUN)
            quarters = range(0, SWIZZLE_OUTER, _QUARTER)
            lines = [[start + band.outer_stride * (q + i) for i in range(4)] for q in quarters]
            first = band.tiles + run * (4 * _TILE_BYTES) + four * _CACHE_LINE
            band.move_square(lines, [[first + i * _TILE_BYTES] for i in range(4)], 32, 16)

        repeat(runs, each_run)

    repeat(blocks.like(_QUARTER // 4), each_four)


def _move_short_lines(band: _Band, ahead: _Band, words: int) -> None:
    """Lines without gaps, so that a vector has 16 consecutive words of one quarter."""
    size = words * _TILE_BYTES
    memory.prefetch(ahead.tiles, size, level=1)
    memory.prefetch(ahead.linear, size, level=1)
    places = [tile * _TILE_BYTES + line * _RUN for line in range(_QUARTER) for tile in range(words)]
    for first in range(0, len(places), 16):
        lines = [[band.linear + q + first * SWIZZLE_INNER] for q in range(0, size, size // 4)]
        tiles = [[band.tiles + at for at in places[first + i : first + 16 : 4]] for i in range(4)]
        band.move_square(lines, tiles, 32, 16)


def _move_across_lines(band: _Band, ahead: _Band, blocks: Value) -> None:
    """A vector has one block's scales in one quarter, and 16 vectors fill a tile."""

    def each_tile(number: Value) -> None:
        block, offset, half = number * SWIZZLE_INNER, number * _TILE_BYTES, _TILE_BYTES // 2
        memory.prefetch(ahead.tiles + offset, _TILE_BYTES, level=1)
        for i in range(SWIZZLE_INNER):
            memory.prefetch(ahead.in_lines(0, block + i), SWIZZLE_OUTER, level=1)
        starts = [band.in_lines(0, block + i) for i in range(SWIZZLE_INNER)]
        lines = [[start + q] for q in range(0, SWIZZLE_OUTER, _QUARTER) for start in starts]
        tile = band.tiles + offset
        band.move_square(lines, [[tile + i, tile + half + i] for i in range(0, half, _RUN)], 8, 32)

    repeat(blocks / SWIZZLE_INNER, each_tile)


def _move_singly(band: _Band, lines: Value, start: Value, stop: Value, size: int) -> None:
    """The blocks from `start` to `stop`, `size` bytes at a time."""
    tiles = scale_index.in_tiles(band.tiles, None, 0)

    def each_quarter(line: Value, count: Value) -> None:
        def each_column(column: Value) -> None:
            block = start + column * size
            in_lines, in_tile = band.in_lines(line, block), tiles.at(line, block)

            def move(i: Value) -> None:
                linear, swizzled = in_lines + i * band.outer_stride, in_tile + i * _RUN
                memory.copy(*((linear, swizzled) if band.inverse else (swizzled, linear)), size)

            repeat(count, move)

        repeat((stop - start) / size, each_column)

    for_chunks(lines, _QUARTER, each_quarter)


def _clear_tiles(band: _Band, start: Value, stop: Value) -> None:
    first, zeros = band.tiles + start * SWIZZLE_OUTER, start.like(0).spread(_CACHE_LINE // 8)
    count = ceil_div(stop - start, SWIZZLE_INNER) * (_TILE_BYTES // _CACHE_LINE)
    repeat(count, lambda i: memory.store(first + i * _CACHE_LINE, zeros))


def short_words(blocks: int, outer_stride: int) -> int:
    """The words of a line, if lines fill no square of four tiles and have no gaps. Otherwise 0."""
    is_short = blocks == outer_stride < _RUN and blocks % SWIZZLE_INNER == 0
    return blocks // SWIZZLE_INNER if is_short else 0


def reorder(
    inverse: bool,
    dense: Dense,
    short_words: int,
    *,
    panel: Panel,
    ahead: Panel,
    linear: Value,
    linear_offset: Value,
    outer_stride: Value,
    inner_stride: Value,
    swizzled: Value,
    swizzled_offset: Value,
    padded_inner: Value,
) -> None:
    """The panel's rows are lines, and its columns are blocks."""
    tiles = scale_index.in_tiles(swizzled + swizzled_offset, None, padded_inner)
    blocks, in_words = panel.columns, panel.columns & -SWIZZLE_INNER

    def band_at(line: Value, block: Value) -> _Band:
        corner = linear + linear_offset + line * outer_stride + block * inner_stride
        return _Band(inverse, corner, outer_stride, inner_stride, tiles.at(line, block))

    def each_band(line: Value, lines: Value) -> None:
        band, following = (band_at(place.row + line, place.column) for place in (panel, ahead))
        in_full_tiles, moved = in_words.where(lines < SWIZZLE_OUTER, 0), blocks.like(0)
        if not inverse:
            _clear_tiles(band, in_full_tiles, blocks)
        if short_words:
            when(  # a columnwise group may have only some of each line's blocks
                in_full_tiles.equals(short_words * SWIZZLE_INNER),
                lambda: _move_short_lines(band, following, short_words),
                lambda: _move_singly(band, lines, moved, in_words, SWIZZLE_INNER),
            )
            moved = in_words
        elif dense == "inner":
            _move_along_lines(band, following, in_full_tiles)
            _move_singly(band, lines, in_full_tiles & -_RUN, in_words, SWIZZLE_INNER)
            moved = in_words
        elif dense == "outer":
            _move_across_lines(band, following, in_full_tiles)
            moved = in_full_tiles
        _move_singly(band, lines, moved, blocks, 1)

    for_chunks(panel.rows, SWIZZLE_OUTER, each_band)

"""The step that moves a panel of scales between lines and swizzled tiles, either way.

Whole tiles move as squares of 16-byte runs, which registers transpose. What is left at the edges
moves by words or bytes, as do lines that have gaps along both axes.
"""

from collections.abc import Sequence
from typing import Literal

from ...layouts import SWIZZLE_INNER, SWIZZLE_OUTER
from ..runtime.operands import Panel
from ..simd import memory
from ..simd.control import ceil_div, for_chunks, repeat
from ..simd.vector import Value, join, transpose_runs
from . import scale_index

#: The axis along which linear scales are consecutive bytes, if any.
Dense = Literal["inner", "outer"] | None
#: The addresses of a vector's equal parts.
_Parts = Sequence[Value]

_TILE_BYTES, _RUN_BYTES, _VECTOR_BYTES = SWIZZLE_OUTER * SWIZZLE_INNER, 16, 64
#: A tile interleaves its four quarters, of this many lines each.
_QUARTER = SWIZZLE_OUTER // 4


def _move_square(sources: Sequence[_Parts], targets: Sequence[_Parts], bits: int, lanes: int) -> None:
    vectors = [join([memory.load(a, bits, lanes=lanes // len(p)) for a in p]) for p in sources]
    for vector, parts in zip(transpose_runs(vectors), targets, strict=True):
        for address, part in zip(parts, vector.split(lanes // len(parts)), strict=True):
            memory.store(address, part)


class _Mover:
    """Lines and blocks count from the panel's corner, which is that of a tile."""

    def __init__(
        self, inverse: bool, linear: Value, strides: tuple[Value, Value], tiles: scale_index.Scales
    ) -> None:
        self._inverse, self._linear, self._strides, self._tiles = inverse, linear, strides, tiles

    def in_lines(self, line: Value, block: Value) -> Value:
        return self._linear + line * self._strides[0] + block * self._strides[1]

    def _square(self, lines: list[_Parts], tiles: list[_Parts], bits: int, lanes: int) -> None:
        _move_square(*((tiles, lines) if self._inverse else (lines, tiles)), bits, lanes)

    def words_of_four_tiles(self, line: Value, block: Value) -> None:
        """Four lines from each quarter fill a cache line of each tile."""
        start, tile = self.in_lines(line, block), self._tiles.at(line, block)
        lines: list[_Parts] = [
            [start + self._strides[0] * (quarter * _QUARTER + i) for i in range(4)]
            for quarter in range(4)
        ]
        self._square(lines, [[tile + i * _TILE_BYTES] for i in range(4)], 32, 16)

    def bytes_of_a_tile(self, line: Value, block: Value) -> None:
        """Each block's scales in each quarter are a vector."""
        start, tile = self.in_lines(line, block), self._tiles.at(line, block)
        lines: list[_Parts] = [
            [start + self._strides[1] * i + quarter * _QUARTER] for quarter in range(4) for i in range(4)
        ]
        runs = range(0, _TILE_BYTES // 2, _RUN_BYTES)
        self._square(lines, [[tile + at, tile + at + _TILE_BYTES // 2] for at in runs], 8, _QUARTER)

    def one_by_one(self, line: Value, block: Value, lines: Value, blocks: Value, size: int) -> None:
        """A part of the panel, `size` bytes at a time."""

        def each_column(column: Value) -> None:
            def each_quarter(first: Value, count: Value) -> None:
                corner = line + first, block + column * size
                start, tile = self.in_lines(*corner), self._tiles.at(*corner)

                def move(i: Value) -> None:
                    ends = start + i * self._strides[0], tile + i * _RUN_BYTES
                    memory.copy(*(ends if self._inverse else ends[::-1]), size)

                repeat(count, move)

            for_chunks(lines, _QUARTER, each_quarter)

        repeat(blocks / size, each_column)

    def clear(self, line: Value, block: Value, blocks: Value) -> None:
        """The tiles from that one on, for so many blocks."""
        if not self._inverse:
            start, zeros = self._tiles.at(line, block), line.like(0).spread(_VECTOR_BYTES // 8)
            vectors = ceil_div(blocks, SWIZZLE_INNER) * (_TILE_BYTES // _VECTOR_BYTES)
            repeat(vectors, lambda i: memory.store(start + i * _VECTOR_BYTES, zeros))


def reorder(
    inverse: bool,
    dense: Dense,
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
    """The panel's rows are lines, and its columns blocks."""
    strides = outer_stride, inner_stride
    tiles = scale_index.in_tiles(swizzled + swizzled_offset, None, padded_inner)

    def mover_at(place: Panel) -> _Mover:
        corner = linear + linear_offset + place.row * outer_stride + place.column * inner_stride
        return _Mover(inverse, corner, strides, tiles._replace(address=tiles.at(place.row, place.column)))

    mover, next_mover, zero = mover_at(panel), mover_at(ahead), panel.rows.like(0)

    def each_band(line: Value, lines: Value) -> None:
        is_partial = lines < SWIZZLE_OUTER
        filled = (panel.columns & -SWIZZLE_INNER).where(is_partial, 0)
        mover.clear(line, filled, panel.columns - filled)
        done = zero
        if dense == "inner":
            done = filled & -_RUN_BYTES

            def each_four(four: Value) -> None:
                def each_run(run: Value) -> None:
                    number = four * (done / _RUN_BYTES) + run
                    memory.prefetch(next_mover._tiles.at(line, zero) + number * 256, 256)
                    for i in range(4):
                        memory.prefetch(next_mover.in_lines(line + four * 16 + (run & 3) * 4 + i, (run >> 2) * 64), 64)
                    mover.words_of_four_tiles(line + four * 4, run * _RUN_BYTES)

                repeat(done / _RUN_BYTES, each_run)

            repeat(zero + _QUARTER // 4, each_four)
            words = panel.columns & -SWIZZLE_INNER
            mover.one_by_one(line, done, lines, words - done, SWIZZLE_INNER)
            done = words
        elif dense == "outer":
            done = filled

            def each_tile(tile: Value) -> None:
                memory.prefetch(next_mover._tiles.at(line, tile * 4), 512)
                for i in range(4):
                    memory.prefetch(next_mover.in_lines(line, tile * 4 + i), 128)
                mover.bytes_of_a_tile(line, tile * SWIZZLE_INNER)

            repeat(done / SWIZZLE_INNER, each_tile)
        mover.one_by_one(line, done, lines, panel.columns - done, 1)

    for_chunks(panel.rows, SWIZZLE_OUTER, each_band)

"""How blocks lie in a panel. The cast, the decode and the maxima reach them only through `Blocks`.

Steps keep each block's maximum, scale and factor in scratch arrays, with one entry for each block.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from ...formats import WHOLE
from ...layouts import cdiv, round_up
from ..runtime.operands import Panel
from ..runtime.program import Program, Shape
from ..simd import memory
from ..simd.control import Count, Variable, ceil_div, for_chunks, for_vectors, repeat, when
from ..simd.maxima import largest_lanes
from ..simd.vector import LANES, Value, join
from .scale_index import Scales

#: Gives the vector at a row and a column of the panel.
Load = Callable[[Value, Value, Count], Value]
#: Called with a row, a column and a number of elements that are about to be read.
Prefetch = Callable[[Value, Value, int], None]
#: Takes an entry, the address of its scale, and how many scales from there on are consecutive.
ScaleRun = Callable[[Value, Value, int], None]
#: Takes the entry under which `copy_to_lanes` has put one line of a vector of blocks.
LineSums = Callable[[Value], list[Value]]

_SHORTEST_BLOCK, _LONGEST_BLOCK = 16, 128
#: The elements of a row whose maxima are found together.
_GROUP = 8 * LANES


class Array(NamedTuple):
    """Integers in scratch memory, with room for a whole vector at any entry."""

    address: Value
    bits: int

    def at(self, entry: Value) -> Value:
        return self.address + entry * (self.bits // 8)

    def load(self, entry: Value) -> Value:
        return memory.load(self.at(entry), self.bits)

    def load_scalar(self, entry: Value) -> Value:
        return memory.load_scalar(self.at(entry), self.bits)

    def store(self, entry: Value, values: Value) -> None:
        memory.store(self.at(entry), values)


class Table(NamedTuple):
    """An operand: scratch memory for arrays of up to 32 bits."""

    address: Any
    array_bytes: Any

    @classmethod
    def reserve(cls, program: Program, panel: Shape, axis: int, arrays: int) -> "Table":
        along_rows = panel.rows * cdiv(panel.columns, LANES) * (LANES // _SHORTEST_BLOCK)
        entries = along_rows if axis == 1 else round_up(panel.columns, _LONGEST_BLOCK)
        array_bytes = 4 * (round_up(entries, LANES) + LANES)
        return cls(program.scratch(arrays * array_bytes), array_bytes)

    def arrays(self, *bits: int) -> list[Array]:
        return [Array(self.address + self.array_bytes * i, width) for i, width in enumerate(bits)]


class Blocks(ABC):
    """The blocks of a band: the `rows` of a panel from row `first` on."""

    entries: Value

    def __init__(self, panel: Panel, first: Value, rows: Value, length: int, square: bool) -> None:
        self.first, self.rows, self.columns = first, rows, panel.columns
        self.length, self.square = length, square
        self.band = panel._replace(row=panel.row + first, rows=rows)

    def for_each_vector(self, body: Callable[[Value, Value, Count], None]) -> None:
        self.band.for_each_vector(lambda row, column, count: body(self.first + row, column, count))

    def for_entries(self, body: Callable[[Value], None]) -> None:
        """`body(entry)` for each vector of entries."""
        for_chunks(self.entries, LANES, lambda entry, _: body(entry))

    @abstractmethod
    def find_largest(self, ranks: Load, largest: Array, prefetch: Prefetch) -> None:
        """Fill `largest` with each block's highest rank."""

    @abstractmethod
    def lanes(self, array: Array, row: Value, column: Value) -> Value:
        """For each lane of the vector at `row` and `column`, its block's entry."""

    @abstractmethod
    def for_scales(self, scales: Scales, size: int, body: ScaleRun) -> None:
        """Go through the scales, of `size` bytes each."""

    @abstractmethod
    def spread_lines(self, words: Value, array: Array) -> None:
        """Give each block the word of its line, from those of the panel's lines at `words`."""

    @abstractmethod
    def sum_lines(self, entry: Value, of_line: LineSums) -> list[Value]:
        """The sums of each square's lines, whose two halves are added again and again."""

    @abstractmethod
    def copy_to_lanes(self, load: Load, spare: Array) -> Value:
        """Copy blocks of up to a vector so that a lane is a block, and return their length.

        Element i of the vector of entries from e on is at `length * e + LANES * i` of `spare`.
        """


class AlongRows(Blocks):
    """The entries are each row's blocks in turn. Rows that share squares have one set."""

    def __init__(self, panel: Panel, first: Value, rows: Value, length: int, square: bool) -> None:
        super().__init__(panel, first, rows, length, square)
        #: The fewest elements that are both whole blocks and whole vectors.
        self.unit = max(length, LANES)
        if length == WHOLE:
            self.blocks = self.pitch = first.like(1)
        else:
            self.blocks = ceil_div(self.columns, length)
            self.pitch = ceil_div(self.columns, self.unit) * (self.unit // length)
        self.entries = self.pitch if square else self.pitch * rows

    def _block(self, column: Value) -> Value:
        return column.like(0) if self.length == WHOLE else column / self.length

    def _entry(self, row: Value, column: Value) -> Value:
        block = self._block(column)
        return block if self.square else (row - self.first) * self.pitch + block

    def find_largest(self, ranks: Load, largest: Array, prefetch: Prefetch) -> None:
        def each_row(index: Value) -> None:
            row = self.first + index

            def store(column: Value, units: list[Value]) -> None:
                maxima = largest_lanes(units, min(self.length or LANES, LANES))
                largest.store(index * self.pitch + self._block(column), maxima)

            def group(start: Value) -> None:
                prefetch(row, start, _GROUP)
                vectors = [ranks(row, start + i, None) for i in range(0, _GROUP, LANES)]
                n = self.unit // LANES
                parts = [vectors[i : i + n] for i in range(0, len(vectors), n)]
                store(start, [functools.reduce(Value.maximum, part) for part in parts])

            def single(start: Value, length: Value) -> None:
                highest = Variable(_zeros(largest))

                def include(column: Value, count: Count) -> None:
                    prefetch(row, start + column, LANES)
                    highest.set(highest.get().maximum(ranks(row, start + column, count)))

                for_vectors(length, include)
                store(start, [highest.get()])

            if self.length == WHOLE:
                single(row.like(0), self.columns)
                return
            repeat(self.columns / _GROUP, lambda i: group(i * _GROUP))
            left = self.columns & (_GROUP - 1)
            for_chunks(left, self.unit, lambda at, n: single(self.columns - left + at, n))

        def fold_rows(entry: Value) -> None:
            highest = Variable(_zeros(largest))

            def include(index: Value) -> None:
                highest.set(highest.get().maximum(largest.load(index * self.pitch + entry)))

            repeat(self.rows, include)
            largest.store(entry, highest.get())

        repeat(self.rows, each_row)
        if self.square:
            self.for_entries(fold_rows)

    def lanes(self, array: Array, row: Value, column: Value) -> Value:
        entry, run = self._entry(row, column), min(self.length or LANES, LANES)
        return join([array.load_scalar(entry + i).spread(run) for i in range(LANES // run)])

    def for_scales(self, scales: Scales, size: int, body: ScaleRun) -> None:
        def each_row(index: Value) -> None:
            row = self.first + index
            entry = self._entry(row, row.like(0))
            start = scales.at(row + scales.place.row, self._block(scales.place.column))

            def each_four(block: Value, count: Count) -> None:
                address = start + scales.across(block)
                if count is None and size == 1:  # consecutive in either layout
                    # Swizzled scales are scattered, so no hardware prefetcher finds the next.
                    memory.prefetch(address + 64, 1)
                    body(entry + block, address, 4)
                else:
                    times, step = block.like(4) if count is None else count, scales.inner_1
                    repeat(times, lambda i: body(entry + block + i, address + i * step, 1))

            for_vectors(self.blocks, each_four, 4)

        repeat(self.rows, each_row)

    def spread_lines(self, words: Value, array: Array) -> None:
        def each_row(index: Value) -> None:  # the next row overwrites what reaches into it
            word = memory.load_scalar(words + (self.first + index) * 4, 32).spread()
            for_chunks(self.pitch, LANES, lambda at, _: array.store(index * self.pitch + at, word))

        repeat(self.rows, each_row)

    @property
    def _copy_pitch(self) -> Value:
        """Each row of a square is copied to whole vectors of its own."""
        return ceil_div(self.pitch, LANES) * LANES if self.square else self.pitch

    def sum_lines(self, entry: Value, of_line: LineSums) -> list[Value]:
        def fold(row: int, step: int) -> list[Value]:
            if step == self.length:
                sums = of_line(entry + self._copy_pitch * row)
                return [total.where(self.rows <= row, 0.0) for total in sums]
            return [*map(Value.__add__, fold(row, 2 * step), fold(row + step, 2 * step))]

        return fold(0, 1)

    def copy_to_lanes(self, load: Load, spare: Array) -> Value:
        def copy(row: Value, column: Value, count: Count) -> None:
            entry = (row - self.first) * self._copy_pitch + self._block(column)
            spare.store(entry * self.length, load(row, column, count))

        def transpose(entry: Value) -> None:
            places = [entry * self.length + i * LANES for i in range(self.length)]
            vectors = [spare.load(place) for place in places]
            for _ in range(self.length.bit_length() - 1):  # each parts the even lanes from the odd
                pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
                halves = range(0, 2 * LANES, 2), range(1, 2 * LANES, 2)
                vectors = [a.shuffle(b, half) for half in halves for a, b in pairs]
            for place, vector in zip(places, vectors, strict=True):
                spare.store(place, vector)

        self.for_each_vector(copy)
        for_chunks(self._copy_pitch * self.rows, LANES, lambda entry, _: transpose(entry))
        return self.rows.like(self.length)


class AlongColumns(Blocks):
    """A band is one block high, so the entries are its columns."""

    def __init__(self, panel: Panel, first: Value, rows: Value, length: int, square: bool) -> None:
        super().__init__(panel, first, rows, length, square)
        self.entries = self.columns

    def find_largest(self, ranks: Load, largest: Array, prefetch: Prefetch) -> None:
        unit = max(self.length, LANES) if self.square else LANES
        offsets = range(0, unit, LANES)

        def clear(column: Value, _: Value) -> None:
            for offset in offsets:
                largest.store(column + offset, _zeros(largest))

        def include(row: Value, column: Value, count: Count) -> None:
            prefetch(row, column, LANES)
            largest.store(column, largest.load(column).maximum(ranks(row, column, count)))

        def fold_columns(column: Value, _: Value) -> None:
            highest = functools.reduce(Value.maximum, [largest.load(column + i) for i in offsets])
            for bit in range(min(self.length, LANES).bit_length() - 1):
                highest = highest.maximum(highest.partners(1 << bit))
            for offset in offsets:
                largest.store(column + offset, highest)

        for_chunks(self.columns, unit, clear)
        self.for_each_vector(include)
        if self.square:
            for_chunks(self.columns, unit, fold_columns)

    def lanes(self, array: Array, row: Value, column: Value) -> Value:
        return array.load(column)

    def for_scales(self, scales: Scales, size: int, body: ScaleRun) -> None:
        row = self.first + scales.place.row
        block = row.like(0) if self.length == WHOLE else row / self.length

        def each_vector(column: Value, count: Value) -> None:
            start = scales.at(column + scales.place.column, block)
            when(
                count.equals(LANES) & scales.outer_1.equals(size),
                lambda: body(column, start, LANES),
                lambda: repeat(count, lambda i: body(column + i, start + i * scales.outer_1, 1)),
            )

        for_chunks(self.columns, LANES, each_vector)

    def spread_lines(self, words: Value, array: Array) -> None:
        for_vectors(self.columns, lambda at, n: array.store(at, memory.load(words + at * 4, 32, n)))

    def sum_lines(self, entry: Value, of_line: LineSums) -> list[Value]:
        sums = of_line(entry)
        for bit in reversed(range(self.length.bit_length() - 1)):
            sums = [total + total.partners(1 << bit) for total in sums]
        return sums

    def copy_to_lanes(self, load: Load, spare: Array) -> Value:
        def copy(row: Value, column: Value, count: Count) -> None:
            spare.store(column * self.length + (row - self.first) * LANES, load(row, column, count))

        self.for_each_vector(copy)
        return self.rows


def _zeros(array: Array) -> Value:
    return array.address.like(0).resize(array.bits).spread()


def for_bands(
    panel: Panel, axis: int, length: int, body: Callable[[Blocks], None], square: bool = False
) -> None:
    """`body(blocks)` for each band of a panel, whose blocks have this `length` along `axis`."""
    kind = AlongRows if axis == 1 else AlongColumns
    if length == WHOLE or (axis == 1 and not square):
        body(kind(panel, panel.rows.like(0), panel.rows, length, square))
    else:
        for_chunks(panel.rows, length, lambda at, n: body(kind(panel, at, n, length, square)))

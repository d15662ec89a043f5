"""Panels, the CPU's tiles, and the copies that bring any stride to and from contiguous rows.

A panel is one block high and narrow enough to stay in cache, so later passes over it cost no
second read of memory.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numba

from ..layouts import cdiv
from . import memory
from .compiler import Variant, vector_step
from .memory import Count
from .vector import LANES, Value

ROWS = LANES
COLUMNS = 2048
#: Where each row is finished before the next, only one must stay in cache, and longer runs of
#: memory stream a fifth faster.
LONG_COLUMNS = 4 * COLUMNS
#: The row length of a panel's copy: a little off a power of two, to spread over cache sets.
STAGED_COLUMNS = COLUMNS + 64


class Panel(NamedTuple):
    """A part of the matrix. Its fields are integers in a kernel and `Value`s in a vector step."""

    row: Any
    column: Any
    rows: Any
    columns: Any


class Rows(NamedTuple):
    """Memory that holds a panel: the address of its first row, and the bytes from row to row."""

    address: Any
    step: Any

    def at(self, row: Value | int, byte: Value | int = 0) -> Value:
        address: Value = self.address + self.step * row + byte
        return address


def count(rows: int, columns: int, width: int) -> int:
    return cdiv(rows, ROWS) * cdiv(columns, width)


@numba.njit(error_model="numpy")
def locate(index: int, rows: int, columns: int, width: int) -> Panel:
    """Panels are numbered in the order of memory."""
    across = (columns - 1) // width + 1
    row, column = index // across * ROWS, index % across * width
    return Panel(row, column, min(ROWS, rows - row), min(width, columns - column))


def for_each_vector(panel: Panel, body: Callable[[Value, Value, Count], None]) -> None:
    """`body(row, column, count)`, in the order of memory."""

    def each_row(row: Value) -> None:
        memory.for_vectors(panel.columns, lambda column, count: body(row, column, count))

    memory.repeat(panel.rows, each_row)


@vector_step
def gather(variant: Variant, panel: Panel, source: Rows, column_step: Value, target: Rows) -> None:
    """Copy a panel whose elements lie `column_step` bytes apart."""

    def copy_row(row: Value) -> None:
        def copy(column: Value) -> None:
            element = memory.load_scalar(source.at(row, column * column_step), variant.bits)
            memory.store(target.at(row, column * variant.dtype.itemsize), element)

        memory.repeat(panel.columns, copy)

    memory.repeat(panel.rows, copy_row)


@vector_step
def transpose(variant: Variant, panel: Panel, staged: Rows, target: Rows) -> None:
    """Store the transpose of a staged panel of results. `staged` is overwritten."""
    size, half = variant.result_bytes, LANES // 2
    low = [lane // 2 + LANES * (lane % 2) for lane in range(LANES)]
    high = [lane + half for lane in low]

    def square(index: Value) -> None:
        column = index * LANES
        lines = [memory.load(staged.at(row, column * size), 8 * size) for row in range(LANES)]
        for _ in range(5):  # five perfect shuffles of 32 lines transpose them
            pairs = zip(lines[:half], lines[half:], strict=True)
            lines = [a.shuffle(b, lanes) for a, b in pairs for lanes in (low, high)]
        for row, line in enumerate(lines):
            memory.store(staged.at(row, column * size), line)

        def store_line(row: Value) -> None:
            line = memory.load(staged.at(row, column * size), 8 * size)
            memory.for_vectors(
                panel.rows, lambda _, n: memory.store(target.at(column + row), line, n)
            )

        memory.repeat((panel.columns - column).minimum(LANES), store_line)

    memory.repeat((panel.columns + (LANES - 1)) >> 5, square)

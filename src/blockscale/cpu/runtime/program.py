"""A job as a list of steps, which one loop runs on each panel of the matrix in turn.

A panel is small enough to stay in cache, so only its first step reads memory. Steps are compiled
one by one and called by address, so a new mix of options costs only the steps that are new. A job
on a list has a matrix for each item, and items that need the same steps share a program.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic
from numpy.typing import ArrayLike

from ...jobs import Addresses, Kernel
from ...layouts import cdiv, round_up
from ..simd.vector import LANES
from . import compiler, threads
from .operands import (
    FIELDS_WORD,
    HERE,
    ITEM,
    NEXT,
    PANEL,
    SCRATCH_WORD,
    STAGED,
    TENSOR_WORDS,
    TRANSPOSED,
    Address,
    Window,
)

_ALIGNMENT = 64
#: The code starts with these. Each step then has its address, its count of operands, and those.
_SCRATCH_BYTES, _LISTS = range(2)
#: The columns of an item in the table: the number of the panel after its last; its panels to a row;
#: its shape; a panel's; where its preparations start, its steps start and they end; its fields.
_END, _ACROSS, _ROWS, _COLUMNS, _HEIGHT, _WIDTH, _PREPARE, _REPEAT, _STOP, _FIELDS = range(10)
_HERE, _TRANSPOSED, _NEXT = HERE.word, TRANSPOSED.word, NEXT.word
_ITEM_WORD, _PANEL_WORD = ITEM.word, PANEL.word


class Shape(NamedTuple):
    rows: int
    columns: int

    @property
    def transposed(self) -> "Shape":
        return Shape(self.columns, self.rows)


class Program:
    """Collects the steps of a job, and the scratch memory that they pass a panel through."""

    def __init__(self, matrix: Shape, panel: Shape) -> None:
        self.matrix, self.panel = matrix, Shape(*map(min, matrix, panel))
        self.steps: list[compiler.Step] = []
        self.preparations: list[compiler.Step] = []
        self.scratch_bytes = 0

    def add(self, emit: compiler.Emit, *constants: object, **operands: object) -> None:
        self.steps.append(compiler.step(emit, *constants, **operands))

    def prepare(self, emit: compiler.Emit, *constants: object, **operands: object) -> None:
        """A step that each thread runs once, before its first panel of a matrix."""
        self.preparations.append(compiler.step(emit, *constants, **operands))

    def scratch(self, size: int) -> Address:
        address = Address(SCRATCH_WORD, self.scratch_bytes)
        self.scratch_bytes += round_up(size, _ALIGNMENT)
        return address

    def stage(self, shape: Shape, bits: int) -> Window:
        """Room for a panel, with whole vectors in each row."""
        # An odd number of cache lines spreads the rows over all of the cache's sets.
        row_bytes = (cdiv(round_up(shape.columns, LANES) * bits, 8 * _ALIGNMENT) | 1) * _ALIGNMENT
        return Window(self.scratch(shape.rows * row_bytes), STAGED, row_bytes, bits)

    def finish(self, cost: float = 1.0) -> Kernel:
        """`cost` is the time for an element, as a multiple of a cast's."""
        return Code([self]).bind([0], [self.matrix], cost=cost)


class Code:
    """The programs of a job on a list.

    Its addresses are those of `lists` lists, with a tensor for each item, and then any that the
    items share. A step sees an item's own as the first tensors, and the shared ones after them.
    """

    def __init__(self, programs: Sequence[Program], lists: int = 0) -> None:
        words, entries = [max(program.scratch_bytes for program in programs), lists], []
        for program in programs:
            edges = [len(words)]
            for steps in program.preparations, program.steps:
                words += [w for s in steps for w in (s.function.address, len(s.words), *s.words)]
                edges.append(len(words))
            entries.append([*program.panel, *edges])
        self._programs = programs  # which keep the steps' machine code alive
        self._words, self._entries = np.array(words, np.int64), np.array(entries, np.int64)

    def bind(
        self, choices: ArrayLike, shapes: ArrayLike, fields: ArrayLike = (), cost: float = 1.0
    ) -> Kernel:
        """Each item has the number of its program, a shape, and a row of `fields`.

        An empty item has an empty panel, so that its steps run too.
        """
        entries, shapes = self._entries[np.asarray(choices)], np.asarray(shapes, np.int64)
        down, across = np.maximum(-(-shapes // entries[:, :2]), 1).T
        fields = np.asarray(fields, np.int64).reshape(len(shapes), -1)
        columns = (down * across).cumsum(), across, shapes, entries, fields
        table = np.ascontiguousarray(np.column_stack(columns))
        panels, elements = int(table[-1, _END]), max(1, math.ceil(shapes.prod(1).sum() * cost))
        loop = _loop()

        def kernel(tensors: object, addresses: Addresses) -> None:
            threads.run(loop, panels, elements, self._words, table, np.array(addresses, np.int64))

        return kernel


@intrinsic
def _call(typing_context: Any, function: Any, frame: Any, words: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * 2).as_pointer()
        builder.call(builder.inttoptr(values[0], pointer), values[1:])
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, types.int64), generate


def _run_steps(work: Any, is_caller: bool, code: Any, table: Any, addresses: Any) -> None:
    lists, items = code[_LISTS], len(table)
    others = lists * (items - 1)  # the addresses of all items but the current one
    # The scratch follows the frame in one array, which the loop's stores keep alive.
    frame_words = TENSOR_WORDS + len(addresses) - others
    frame = np.empty(frame_words + (code[_SCRATCH_BYTES] + _ALIGNMENT) // 8, np.int64)
    for i in range(frame_words):
        frame[i] = addresses[others + i - TENSOR_WORDS] if i >= TENSOR_WORDS else 0
    frame[SCRATCH_WORD] = (np.intp(frame.ctypes.data) + 8 * frame_words + _ALIGNMENT) & -_ALIGNMENT

    if not threads.enter(work, is_caller):
        return
    index, item, first, end = threads.next_item(work, -1), -1, 0, 0
    while index >= 0:
        is_new = index >= end
        while index >= end:  # a thread's panels come in order
            item += 1
            first, end = end, table[item, _END]
        if is_new:
            for i in range(lists):
                frame[TENSOR_WORDS + i] = addresses[i * items + item]
            frame[_ITEM_WORD] = item
            frame[FIELDS_WORD] = np.intp(table.ctypes.data) + item * table.strides[0] + 8 * _FIELDS
        across, height, width = table[item, _ACROSS], table[item, _HEIGHT], table[item, _WIDTH]
        following = threads.next_item(work, index)  # claimed early, so that steps can prefetch it
        here, ahead = index - first, (following if 0 <= following < end else index) - first
        frame[_NEXT], frame[_NEXT + 1] = ahead // across * height, ahead % across * width
        row, column = here // across * height, here % across * width
        rows, columns = table[item, _ROWS] - row, table[item, _COLUMNS] - column
        panel = row, column, min(height, rows), min(width, columns)
        for i in range(4):
            frame[_HERE + i] = frame[_TRANSPOSED + (i ^ 1)] = panel[i]
        frame[_PANEL_WORD] = index
        at = table[item, _PREPARE] if is_new else table[item, _REPEAT]
        while at < table[item, _STOP]:
            _call(code[at], frame.ctypes.data, code.ctypes.data + 8 * (at + 2))
            at += 2 + code[at + 1]
        index = following
    threads.leave(work, is_caller)


@functools.cache
def _loop() -> Any:
    words = np.zeros(1, np.int64)
    return compiler.kernel(_run_steps, words, True, words, np.zeros((1, 1), np.int64), words)

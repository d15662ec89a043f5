"""A job as a list of steps, which one loop runs on each panel of the matrix in turn.

A panel is small enough to stay in cache, so only its first step reads memory. Steps are compiled
one by one and called by address, so a new mix of options costs only the steps that are new.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from ...jobs import Addresses, Kernel
from ...layouts import cdiv, round_up
from ..simd.vector import LANES
from . import compiler, threads
from .operands import HERE, NEXT, SCRATCH_WORD, STAGED, TENSOR_WORDS, TRANSPOSED, Address, Window

_ALIGNMENT = 64
#: The first word of the steps.
_CODE = 6
_HERE, _TRANSPOSED, _NEXT = HERE.word, TRANSPOSED.word, NEXT.word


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
        self._preparations: list[compiler.Step] = []
        self._scratch_bytes = 0

    def add(self, emit: compiler.Emit, *constants: object, **operands: object) -> None:
        self.steps.append(compiler.step(emit, *constants, **operands))

    def prepare(self, emit: compiler.Emit, *constants: object, **operands: object) -> None:
        """A step that each thread runs once, before its first panel."""
        self._preparations.append(compiler.step(emit, *constants, **operands))

    def scratch(self, size: int) -> Address:
        address = Address(SCRATCH_WORD, self._scratch_bytes)
        self._scratch_bytes += round_up(size, _ALIGNMENT)
        return address

    def stage(self, shape: Shape, bits: int) -> Window:
        """Room for a panel, with whole vectors in each row."""
        # An odd number of cache lines spreads the rows over all of the cache's sets.
        row_bytes = (cdiv(round_up(shape.columns, LANES) * bits, 8 * _ALIGNMENT) | 1) * _ALIGNMENT
        return Window(self.scratch(shape.rows * row_bytes), STAGED, row_bytes, bits)

    def finish(self, cost: float = 1.0) -> Kernel:
        """`cost` is the time for an element, as a multiple of a cast's."""
        steps, matrix, panel = [*self._preparations, *self.steps], self.matrix, self.panel
        code = [word for s in steps for word in (s.function.address, len(s.words), *s.words)]
        repeated = _CODE + sum(2 + len(s.words) for s in self._preparations)
        words = np.array([*matrix, *panel, self._scratch_bytes, repeated, *code], np.int64)
        panels = cdiv(matrix.rows, panel.rows) * cdiv(matrix.columns, panel.columns)
        loop, elements = _loop(), math.ceil(matrix.rows * matrix.columns * cost)

        def kernel(tensors: object, addresses: Addresses, keep_alive: object = steps) -> None:
            threads.run(loop, panels, elements, words, np.array(addresses, np.int64))

        return kernel


@intrinsic
def _call(typing_context: Any, function: Any, frame: Any, words: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * 2).as_pointer()
        builder.call(builder.inttoptr(values[0], pointer), values[1:])
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, types.int64), generate


def _run_steps(work: Any, is_caller: bool, words: Any, addresses: Any) -> None:
    """`words` are the matrix's shape, the panel's, the bytes of scratch memory, the word after the
    preparations, and then for each step its address, its number of operands and the operands."""
    rows, columns, height, width = words[0], words[1], words[2], words[3]
    across = (columns - 1) // width + 1
    # The scratch follows the frame in one array, which the loop's stores keep alive.
    frame_words = TENSOR_WORDS + len(addresses)
    frame = np.empty(frame_words + (words[4] + _ALIGNMENT) // 8, np.int64)
    for i in range(frame_words):
        frame[i] = addresses[i - TENSOR_WORDS] if i >= TENSOR_WORDS else 0
    frame[SCRATCH_WORD] = (np.intp(frame.ctypes.data) + 8 * frame_words + _ALIGNMENT) & -_ALIGNMENT

    if not threads.enter(work, is_caller):
        return
    index, at = threads.next_item(work, -1), _CODE
    while index >= 0:
        following = threads.next_item(work, index)  # claimed early, so that steps can prefetch it
        ahead = following if following >= 0 else index
        frame[_NEXT], frame[_NEXT + 1] = ahead // across * height, ahead % across * width
        row, column = index // across * height, index % across * width
        panel = row, column, min(height, rows - row), min(width, columns - column)
        for i in range(4):
            frame[_HERE + i] = frame[_TRANSPOSED + (i ^ 1)] = panel[i]
        while at < len(words):
            _call(words[at], frame.ctypes.data, words.ctypes.data + 8 * (at + 2))
            at += 2 + words[at + 1]
        index, at = following, words[5]
    threads.leave(work, is_caller)


@functools.cache
def _loop() -> Any:
    words = np.zeros(1, np.int64)
    return compiler.kernel(_run_steps, words, True, words, words)

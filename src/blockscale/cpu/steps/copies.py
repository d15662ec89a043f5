"""Steps that copy a panel into contiguous rows of scratch memory."""

from ..runtime.operands import Panel, Rows
from ..simd import memory
from ..simd.control import Count, for_chunks, for_vectors, repeat
from ..simd.vector import LANES, Value, join, transpose_runs
from .blocks import Array

#: Every instruction set shuffles fastest within this many bits.
_SHUFFLE_BITS = 128


def gather(bits: int, *, panel: Panel, source: Rows, column_bytes: Value, target: Rows) -> None:
    """Copy a panel whose elements lie `column_bytes` apart."""

    def copy_row(row: Value) -> None:
        def copy(column: Value) -> None:
            element = memory.load_scalar(source.at(row, column * column_bytes, 8), bits)
            target.store(row, column, element)

        repeat(panel.columns, copy)

    repeat(panel.rows, copy_row)


def transpose(bits: int, *, panel: Panel, source: Rows, square: Value, target: Rows) -> None:
    """Copy a panel's transpose, in whole squares of `LANES`, for which `target` must have room.

    Each goes through the scratch at `square`: the source's rows may all fall into one cache set.
    """
    copy, run = Array(square, bits), _SHUFFLE_BITS // bits

    def each_band(row: Value, rows: Value) -> None:
        def each_square(column: Value, columns: Value) -> None:
            def copy_rows(_: Value, count: Count) -> None:
                repeat(
                    rows, lambda i: copy.store(i * LANES, source.load(row + i, column, bits, count))
                )

            def each_strip(start: Value, _: Value) -> None:
                def load_run(line: int) -> Value:
                    return memory.load(copy.at(start + line * LANES), bits, lanes=run)

                lines = [join([load_run(j) for j in range(i, LANES, run)]) for i in range(run)]
                for i, line in enumerate(transpose_runs(lines)):
                    target.store(column + start + i, row, line)

            for_vectors(columns, copy_rows)
            for_chunks(columns, run, each_strip)

        for_chunks(panel.columns, LANES, each_square)

    for_chunks(panel.rows, LANES, each_band)

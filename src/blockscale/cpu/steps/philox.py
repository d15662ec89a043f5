"""The step that draws 16 random bits for each element of a panel, with Philox4x32-10."""

from ...formats import PHILOX_KEY_STEPS, PHILOX_MULTIPLIERS, PHILOX_ROUNDS
from ..runtime.operands import Panel, Rows
from ..simd import memory
from ..simd.control import for_chunks, repeat
from ..simd.vector import Value, interleave

_WORD = 0xFFFFFFFF
_FIELDS, _COUNTERS = 8, 32
#: The elements drawn at a time. A row of the target needs this much room after it, and `LEAD`
#: before it.
RUN, LEAD = _FIELDS * _COUNTERS, _FIELDS


def _philox(index: Value, result: Value, seed: Value) -> list[Value]:
    """Words lie in 64-bit lanes, whose products need no shuffle. Their upper halves are junk."""
    a, b, c, d = index, index >> 32, index.like(result), index.like(0)
    for step in range(PHILOX_ROUNDS):
        low, high = seed + step * PHILOX_KEY_STEPS[0], (seed >> 32) + step * PHILOX_KEY_STEPS[1]
        first, second = (a & _WORD) * PHILOX_MULTIPLIERS[0], (c & _WORD) * PHILOX_MULTIPLIERS[1]
        a, b, c, d = (second >> 32) ^ b ^ low, second, (first >> 32) ^ d ^ high, first
    return [a, b, c, d]


def draw(
    *, panel: Panel, columns: Value, seed: Value, result: Value, origin: Value, target: Rows
) -> None:
    """Element i of the result numbered `result`, counted from `origin`, takes field `i % 8` of
    the counter `i // 8`."""
    key = memory.load_scalar(seed, 64)

    def each_row(row: Value) -> None:
        first = origin + (panel.row + row) * columns + panel.column
        early = first & (_FIELDS - 1)

        def each_run(start: Value, _: Value) -> None:
            index = first.constants(range(_COUNTERS)) + (first + start) / _FIELDS
            a, b, c, d = _philox(index, result, key)
            halves = interleave((a & _WORD) | (b << 32), (c & _WORD) | (d << 32), _COUNTERS)
            for i, half in enumerate(halves):
                memory.store(target.at(row, start - early + i * (RUN // 2), 16), half)

        for_chunks(early + panel.columns, RUN, each_run)

    repeat(panel.rows, each_row)

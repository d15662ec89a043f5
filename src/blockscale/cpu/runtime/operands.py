"""What a step is told at run time, and how its code sees that.

A plan states operands as integers and named tuples of them. In a step's code the integers are
`Value`s, and a tuple that has a `bind` method is replaced by what that returns.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..simd import memory
from ..simd.control import Count, for_vectors, repeat
from ..simd.vector import LANES, Value


class Panel(NamedTuple):
    """A part of a matrix."""

    row: Value
    column: Value
    rows: Value
    columns: Value

    def for_each_vector(self, body: Callable[[Value, Value, Count], None]) -> None:
        """`body(row, column, count)`, from the panel's corner and in the order of memory."""

        def each_row(row: Value) -> None:
            for_vectors(self.columns, lambda column, count: body(row, column, count))

        repeat(self.rows, each_row)


class Rows(NamedTuple):
    """Memory that holds a panel: the address of its corner, and the bytes from row to row."""

    address: Value
    step: Value

    def at(self, row: Value | int, column: Value, bits: int) -> Value:
        """The address of an element. If it is packed, `column` is a multiple of 8."""
        byte = (column >> 3) * bits if bits % 8 else column * (bits // 8)
        return self.address + self.step * row + byte

    def load(self, row: Value | int, column: Value, bits: int, count: Count = None) -> Value:
        return memory.load(self.at(row, column, bits), bits, count)

    def store(self, row: Value | int, column: Value, raw: Value, count: Count = None) -> None:
        memory.store(self.at(row, column, raw.bits), raw, count)

    def prefetch(self, row: Value | int, column: Value, bits: int, elements: int = LANES) -> None:
        memory.prefetch(self.at(row, column, bits), elements * bits // 8)


def _word(frame: Value, index: Value) -> Value:
    return memory.load_scalar(frame + index * 8, 64)


class Place(NamedTuple):
    """Becomes the `Panel` that starts at this word of the frame, a thread's own array of int64."""

    word: Any

    def bind(self, frame: Value) -> Panel:
        return Panel(*(_word(frame, self.word + i) for i in range(4)))


#: The current panel; the same in the matrix's transpose; this thread's next panel; and zeros, for
#: scratch memory, where every panel lies at the start.
HERE, TRANSPOSED, NEXT, STAGED = (Place(word) for word in range(0, 16, 4))
#: The words of the frame with the addresses of the thread's scratch, the item's fields, and the
#: tensors.
SCRATCH_WORD, FIELDS_WORD, TENSOR_WORDS = 18, 19, 20


class Word(NamedTuple):
    """Becomes this word of the frame."""

    word: Any

    def bind(self, frame: Value) -> Value:
        return _word(frame, self.word)


#: The number of a list's current item, and that of the current panel among those of all items.
ITEM, PANEL = Word(16), Word(17)


class Field(NamedTuple):
    """Becomes one of the integers that a list's current item has for itself."""

    number: Any

    def bind(self, frame: Value) -> Value:
        return _word(memory.load_scalar(frame + 8 * FIELDS_WORD, 64), self.number)


class Address(NamedTuple):
    """Becomes the address in this word of the frame, plus `offset`."""

    word: Any
    offset: Any = 0

    @classmethod
    def of_tensor(cls, number: int, offset: int = 0) -> "Address":
        return cls(TENSOR_WORDS + number, offset)

    def bind(self, frame: Value) -> Value:
        address: Value = _word(frame, self.word) + self.offset
        return address


class Window(NamedTuple):
    """Becomes the `Rows` of a matrix at `place`."""

    address: Any
    place: Any
    row_bytes: Any
    column_bits: Any

    def bind(self, frame: Value) -> Rows:
        corner = self.place.row * self.row_bytes + (self.place.column * self.column_bits >> 3)
        return Rows(self.address + corner, self.row_bytes)

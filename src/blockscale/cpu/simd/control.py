"""Branches, loops and variables for vector code."""

from collections.abc import Callable

from numba.core import cgutils

from .vector import LANES, Value

#: How many lanes are in use: `None` for all, which is known at compile time.
Count = Value | None


class Variable:
    """A value that a loop updates. LLVM keeps it in registers."""

    def __init__(self, initial: Value) -> None:
        self._builder = initial.builder
        self._slot = cgutils.alloca_once_value(initial.builder, initial.ir)

    def get(self) -> Value:
        return Value(self._builder, self._builder.load(self._slot))

    def set(self, value: Value) -> None:
        self._builder.store(value.ir, self._slot)


def when(
    condition: Value, body: Callable[[], None], otherwise: Callable[[], None] = lambda: None
) -> None:
    with condition.builder.if_else(condition.ir) as blocks:
        for block, emit in zip(blocks, (body, otherwise), strict=True):
            with block:
                emit()


def choose(rare: Value, then: Callable[[], Value], otherwise: Callable[[], Value]) -> Value:
    """A branch, so that only one side is computed."""
    builder, sides = rare.builder, []
    with builder.if_else(rare.ir, likely=False) as blocks:
        for block, compute in zip(blocks, (then, otherwise), strict=True):
            with block:
                sides.append((compute().ir, builder.block))
    result = builder.phi(sides[0][0].type)
    for side in sides:
        result.add_incoming(*side)
    return rare.wrap(result)


def repeat(times: Value, body: Callable[[Value], None]) -> None:
    with cgutils.for_range(times.builder, times.ir) as loop:
        body(times.wrap(loop.index))


def ceil_div(length: Value, size: int) -> Value:
    return (length + (size - 1)) / size


def for_chunks(length: Value, size: int, body: Callable[[Value, Value], None]) -> None:
    """`body(start, count)` over `length` elements, at most `size` at a time."""
    repeat(ceil_div(length, size), lambda i: body(i * size, (length - i * size).minimum(size)))


def for_vectors(length: Value, body: Callable[[Value, Count], None], size: int = LANES) -> None:
    """`body(start, count)` over `length` elements: a loop of whole vectors, then what is left.

    The body is emitted twice, so the loop has no test for an edge and the edge no code of its own.
    """
    repeat(length / size, lambda index: body(index * size, None))
    left = length & (size - 1)
    when(left > 0, lambda: body(length - left, left))

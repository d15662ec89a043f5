"""Operators over LLVM values, so that vector code reads like its formula.

Scalar Numba loops widen every integer to 64 bits and run many times slower than these explicit
vectors, which LLVM lowers to AVX-512, AVX2 or NEON.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

LANES = 32


def _operator(for_ints: str, for_floats: str = "") -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        build = getattr(self.builder, for_floats if self.is_float else for_ints)
        return self.wrap(build(self.ir, self.like(other).ir))

    return apply


def _comparison(symbol: str) -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        return self.wrap(self.builder.icmp_unsigned(symbol, self.ir, self.like(other).ir))

    return apply


class Value:
    """A scalar or `LANES` of them, in the function being built: unsigned integers or floats."""

    def __init__(self, builder: ir.IRBuilder, value: Any) -> None:
        self.builder = builder
        self.ir = value
        self.is_vector = isinstance(value.type, ir.VectorType)
        self.lane_type = value.type.element if self.is_vector else value.type
        self.is_float = not isinstance(self.lane_type, ir.IntType)

    __add__ = _operator("add", "fadd")
    __sub__ = _operator("sub", "fsub")
    __mul__ = _operator("mul", "fmul")
    __and__ = _operator("and_")
    __or__ = _operator("or_")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("lshr")
    __gt__ = _comparison(">")
    __lt__ = _comparison("<")
    __ge__ = _comparison(">=")
    __le__ = _comparison("<=")
    equals = _comparison("==")

    def __rsub__(self, other: int) -> Value:
        return self.like(other) - self

    def wrap(self, value: Any) -> Value:
        return Value(self.builder, value)

    def like(self, other: Operand) -> Value:
        """A number as a constant of this type; a scalar repeated over this value's lanes."""
        if not isinstance(other, Value):
            lane = ir.Constant(self.lane_type, other)
            return self.wrap(ir.Constant(self.ir.type, [lane] * LANES) if self.is_vector else lane)
        if other.is_vector or not self.is_vector:
            return other
        blank = ir.Constant(ir.VectorType(other.lane_type, LANES), None)
        first = self.wrap(self.builder.insert_element(blank, other.ir, ir.IntType(32)(0)))
        return first.shuffle(first, [0] * LANES)

    def _type(self, lane_type: ir.Type) -> ir.Type:
        return ir.VectorType(lane_type, LANES) if self.is_vector else lane_type

    def as_bits(self) -> Value:
        return self.wrap(self.builder.bitcast(self.ir, self._type(ir.IntType(32))))

    def as_float(self) -> Value:
        return self.wrap(self.builder.bitcast(self.ir, self._type(ir.FloatType())))

    def int_to_float(self) -> Value:
        return self.wrap(self.builder.sitofp(self.ir, self._type(ir.FloatType())))

    def resize(self, bits: int) -> Value:
        """Integers zero-extended or truncated to this width."""
        convert = self.builder.zext if bits > self.lane_type.width else self.builder.trunc
        return self.wrap(convert(self.ir, self._type(ir.IntType(bits))))

    def where(self, condition: Value, replacement: Operand) -> Value:
        """This value, but `replacement` in the lanes where `condition` holds."""
        return self.wrap(self.builder.select(condition.ir, self.like(replacement).ir, self.ir))

    def maximum(self, other: Operand) -> Value:
        return self.where(self < other, other)

    def minimum(self, other: Operand) -> Value:
        return self.where(self > other, other)

    def any(self) -> Value:
        """Whether a condition holds in any lane."""
        return self.wrap(self.builder.bitcast(self.ir, ir.IntType(LANES))) > 0

    def shuffle(self, other: Value, lanes: Sequence[int]) -> Value:
        """Lanes picked from this vector's, then `other`'s."""
        mask = ir.Constant(ir.VectorType(ir.IntType(32), LANES), list(lanes))
        return self.wrap(self.builder.shuffle_vector(self.ir, other.ir, mask))


Operand = Value | int | float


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


def largest_lanes(vectors: Sequence[Value]) -> Value:
    """Lane i is the largest lane of vector i, for a power of two of vectors.

    Two vectors are halved into one at each step, so eight cost little more than two alone.
    """
    count, distance = len(vectors), LANES // 2
    while distance:
        half = len(vectors) // 2
        # Lanes whose `distance` bit is clear go on with the first vector, the rest with the second.
        own = [lane + LANES * bool(lane & distance) for lane in range(LANES)]
        across = [lane ^ distance for lane in own]
        pairs = zip(vectors[: half or 1], vectors[half:], strict=True)
        vectors = [a.shuffle(b, own).maximum(a.shuffle(b, across)) for a, b in pairs]
        distance //= 2
    return vectors[0].shuffle(
        vectors[0], [lane * (LANES // count) % LANES for lane in range(LANES)]
    )

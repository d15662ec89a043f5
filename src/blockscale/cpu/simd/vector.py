"""Operators over LLVM values, so that vector code reads like its formula.

Scalar Numba loops widen every integer to 64 bits and run many times slower than these explicit
vectors, which LLVM lowers to AVX-512, AVX2 or NEON.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

LANES = 32


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: Any) -> Any:
    """One of LLVM's intrinsics."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _operator(for_ints: str, for_floats: str = "") -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        build = getattr(self.builder, for_floats if self.is_float else for_ints)
        return self.wrap(build(self.ir, self.like(other).ir))

    return apply


def _comparison(symbol: str) -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        compare = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_unsigned
        return self.wrap(compare(symbol, self.ir, self.like(other).ir))

    return apply


class Value:
    """A scalar or a vector, in the function being built: unsigned integers or floats."""

    def __init__(self, builder: ir.IRBuilder, value: Any) -> None:
        self.builder = builder
        self.ir = value
        self.is_vector = isinstance(value.type, ir.VectorType)
        self.lanes: int = value.type.count if self.is_vector else 1
        self.lane_type = value.type.element if self.is_vector else value.type
        self.is_float = not isinstance(self.lane_type, ir.IntType)

    __add__ = _operator("add", "fadd")
    __sub__ = _operator("sub", "fsub")
    __mul__ = _operator("mul", "fmul")
    __truediv__ = _operator("udiv", "fdiv")
    __xor__ = _operator("xor")
    __and__ = _operator("and_")
    __or__ = _operator("or_")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("lshr")
    __gt__ = _comparison(">")
    __lt__ = _comparison("<")
    __ge__ = _comparison(">=")
    __le__ = _comparison("<=")
    equals = _comparison("==")

    @property
    def bits(self) -> int:
        """The width of an integer lane."""
        return int(self.lane_type.width)

    def __rsub__(self, other: int) -> Value:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Value:
        return self.like(other) / self

    def wrap(self, value: Any) -> Value:
        return Value(self.builder, value)

    def like(self, other: Operand) -> Value:
        """A number as a constant of this type; a scalar repeated over this value's lanes."""
        if isinstance(other, Value):
            return other.spread(self.lanes) if self.is_vector and not other.is_vector else other
        if self.is_vector:
            return self.constants([other] * self.lanes)
        return self.wrap(ir.Constant(self.lane_type, other))

    def constants(self, numbers: Sequence[float]) -> Value:
        """A vector of this lane type."""
        lanes = [ir.Constant(self.lane_type, number) for number in numbers]
        return self.wrap(ir.Constant(ir.VectorType(self.lane_type, len(lanes)), lanes))

    def spread(self, lanes: int = LANES) -> Value:
        """This scalar in every lane."""
        blank = ir.Constant(ir.VectorType(self.lane_type, lanes), None)
        first = self.wrap(self.builder.insert_element(blank, self.ir, ir.IntType(32)(0)))
        return first.pick([0] * lanes)

    def _type(self, lane_type: ir.Type) -> ir.Type:
        return ir.VectorType(lane_type, self.lanes) if self.is_vector else lane_type

    def regroup(self, bits: int) -> Value:
        """The same bits, as lanes of another width."""
        lanes = self.lanes * self.bits // bits
        return self.wrap(self.builder.bitcast(self.ir, ir.VectorType(ir.IntType(bits), lanes)))

    def as_bits(self) -> Value:
        return self.wrap(self.builder.bitcast(self.ir, self._type(ir.IntType(32))))

    def as_float(self) -> Value:
        return self.wrap(self.builder.bitcast(self.ir, self._type(ir.FloatType())))

    def int_to_float(self) -> Value:
        return self.wrap(self.builder.sitofp(self.ir, self._type(ir.FloatType())))

    def float_to_int(self) -> Value:
        """Of an fp32 scalar: a signed 64-bit integer, rounded towards zero."""
        return self.wrap(call(self.builder, "llvm.fptosi.sat.i64.f32", ir.IntType(64), self.ir))

    def one_minus_power(self, exponent: Value) -> Value:
        """Of fp32 scalars. It is computed in fp64, since the difference cancels most digits."""
        double = ir.DoubleType()
        wide = (self.builder.fpext(value.ir, double) for value in (self, exponent))
        difference = 1 - self.wrap(call(self.builder, "llvm.pow.f64", double, *wide))
        return self.wrap(self.builder.fptrunc(difference.ir, self.ir.type))

    def fp16_to_float(self) -> Value:
        """Only for a target that `widens_fp16`."""
        halves = self.builder.bitcast(self.ir, self._type(ir.HalfType()))
        return self.wrap(self.builder.fpext(halves, self._type(ir.FloatType())))

    def float_to_fp16(self) -> Value:
        """The bits of the nearest fp16, for the same targets."""
        halves = self.builder.fptrunc(self.ir, self._type(ir.HalfType()))
        return self.wrap(self.builder.bitcast(halves, self._type(ir.IntType(16))))

    def extend_sign(self, bits: int) -> Value:
        return self.wrap(self.builder.sext(self.ir, self._type(ir.IntType(bits))))

    def resize(self, bits: int) -> Value:
        """Integers zero-extended or truncated to this width."""
        convert = self.builder.zext if bits > self.bits else self.builder.trunc
        return self.wrap(convert(self.ir, self._type(ir.IntType(bits))))

    def shift_signed(self, distance: int) -> Value:
        """To the right."""
        return self.wrap(self.builder.ashr(self.ir, self.like(distance).ir))

    def below_as_signed(self, other: Operand) -> Value:
        return self.wrap(self.builder.icmp_signed("<", self.ir, self.like(other).ir))

    def where(self, condition: Value, replacement: Operand) -> Value:
        """This value, but `replacement` in the lanes where `condition` holds."""
        return self.wrap(self.builder.select(condition.ir, self.like(replacement).ir, self.ir))

    def maximum(self, other: Operand) -> Value:
        return self.where(self < other, other)

    def minimum(self, other: Operand) -> Value:
        return self.where(self > other, other)

    def multiply_add(self, factor: Value, addend: Value) -> Value:
        """Of fp32 vectors. It rounds once if the CPU has such an instruction, and else twice."""
        name = f"llvm.fmuladd.v{self.lanes}f32"
        terms = self.ir, self.like(factor).ir, addend.ir
        return self.wrap(call(self.builder, name, self.ir.type, *terms))

    def sqrt(self) -> Value:
        """Of fp32."""
        name = f"llvm.sqrt.v{self.lanes}f32" if self.is_vector else "llvm.sqrt.f32"
        return self.wrap(call(self.builder, name, self.ir.type, self.ir))

    def reduce(self, combine: Callable[[Value, Value], Value]) -> Value:
        """A power of two of lanes as a scalar. Halves are combined, in one order on any CPU."""
        if self.lanes == 1:
            return self.wrap(self.builder.extract_element(self.ir, ir.IntType(32)(0)))
        return combine(*self.split(self.lanes // 2)).reduce(combine)

    def sum(self) -> Value:
        return self.reduce(Value.__add__)

    def is_nan(self) -> Value:
        return self.wrap(self.builder.fcmp_unordered("uno", self.ir, self.ir))

    def any(self) -> Value:
        """Whether a condition holds in any lane."""
        return self.wrap(self.builder.bitcast(self.ir, ir.IntType(self.lanes))) > 0

    def shuffle(self, other: Value, lanes: Sequence[int]) -> Value:
        """Lanes picked from this vector's, then `other`'s."""
        mask = ir.Constant(ir.VectorType(ir.IntType(32), len(lanes)), list(lanes))
        return self.wrap(self.builder.shuffle_vector(self.ir, other.ir, mask))

    def pick(self, lanes: Sequence[int]) -> Value:
        return self.shuffle(self, lanes)

    def split(self, lanes: int) -> list[Value]:
        return [self.pick(range(start, start + lanes)) for start in range(0, self.lanes, lanes)]

    def look_up(self, indices: Value) -> Value:
        """Of these 16 floats, those that the low four bits of `indices` name. Only for AVX-512."""
        name = "llvm.x86.avx512.permvar.sf.512"
        return self.wrap(call(self.builder, name, self.ir.type, self.ir, indices.ir))

    def partners(self, distance: int) -> Value:
        """Each lane changes places with the one whose number differs in the bit `distance`."""
        return self.pick([lane ^ distance for lane in range(self.lanes)])


Operand = Value | int | float


def join(vectors: Sequence[Value]) -> Value:
    """The lanes of a power of two of vectors, in turn."""
    if len(vectors) == 1:
        return vectors[0]
    low, high = join(vectors[: len(vectors) // 2]), join(vectors[len(vectors) // 2 :])
    return low.shuffle(high, range(2 * low.lanes))


def interleave(a: Value, b: Value, run: int) -> list[Value]:
    """Lanes of `a` and `b` by turns: the first half of each `run` of lanes, then the second."""
    low = [i - i % run + i % run // 2 + a.lanes * (i % 2) for i in range(a.lanes)]
    return [a.shuffle(b, low), a.shuffle(b, [lane + run // 2 for lane in low])]


def transpose_runs(lines: Sequence[Value]) -> Sequence[Value]:
    """Of n vectors, a power of two, each run of n lanes is a square. Perfect shuffles turn it."""
    run = len(lines)
    for _step in range(run.bit_length() - 1):
        pairs = zip(lines[: run // 2], lines[run // 2 :], strict=True)
        lines = [line for a, b in pairs for line in interleave(a, b, run)]
    return lines

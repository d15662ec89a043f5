"""Loops, loads and stores for vector code. Addresses are 64-bit integers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from .vector import LANES, Value

#: How many lanes are in use: `None` for all, which is known at compile time.
Count = Value | None


def when(condition: Value, body: Callable[[], None]) -> None:
    with condition.builder.if_then(condition.ir):
        body()


def repeat(times: Value, body: Callable[[Value], None]) -> None:
    with cgutils.for_range(times.builder, times.ir) as loop:
        body(times.wrap(loop.index))


def in_groups(length: Value, size: int, body: Callable[[list[Value]], None]) -> None:
    """`body(indices)` over `range(length)`: `size` at a time, then what is left one by one."""
    shift = size.bit_length() - 1
    repeat(length >> shift, lambda group: body([(group << shift) | i for i in range(size)]))
    left = length & (size - 1)
    repeat(left, lambda index: body([length - left + index]))


def for_vectors(length: Value, body: Callable[[Value, Count], None]) -> None:
    """`body(start, count)` over `length` elements: a loop of whole vectors, then what is left.

    The body is emitted twice, so the loop has no test for an edge and the edge no code of its own.
    """
    repeat(length >> 5, lambda index: body(index * LANES, None))
    left = length & (LANES - 1)
    when(left > 0, lambda: body(length - left, left))


def _pointer(address: Value, pointee: ir.Type) -> Any:
    return address.builder.inttoptr(address.ir, pointee.as_pointer())


def load_scalar(address: Value, bits: int) -> Value:
    return address.wrap(address.builder.load(_pointer(address, ir.IntType(bits)), align=1))


def load(address: Value, bits: int, count: Count = None) -> Value:
    """A vector of `count` integers, then zeros. No byte after them is read."""
    builder, vector = address.builder, ir.VectorType(ir.IntType(bits), LANES)
    if count is None:
        return address.wrap(builder.load(_pointer(address, vector), align=1))
    padded = cgutils.alloca_once_value(builder, ir.Constant(vector, None))
    cgutils.raw_memcpy(builder, padded, _pointer(address, vector), count.ir, bits // 8)
    return address.wrap(builder.load(padded))


def store(address: Value, value: Value, count: Count = None) -> None:
    """Write a scalar, or the first `count` lanes of a vector."""
    builder, target = address.builder, _pointer(address, value.ir.type)
    if count is None:
        builder.store(value.ir, target, align=1)
    else:
        source = cgutils.alloca_once_value(builder, value.ir)
        cgutils.raw_memcpy(builder, target, source, count.ir, value.lane_type.width // 8)


def prefetch(address: Value, size: int) -> None:
    """Start to fetch `size` bytes. This never faults, so they may lie past a buffer's end."""
    builder, i32 = address.builder, ir.IntType(32)
    signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, i32, i32, i32])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    for offset in range(0, size, 64):
        for_reading, into_l2, data = i32(0), i32(2), i32(1)
        builder.call(
            function, [_pointer(address + offset, ir.IntType(8)), for_reading, into_l2, data]
        )

"""Loads and stores for vector code. Addresses are 64-bit integers."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from .control import Count, when
from .vector import LANES, Value

_CACHE_LINE = 64


def _pointer(address: Value, pointee: ir.Type) -> Any:
    return address.builder.inttoptr(address.ir, pointee.as_pointer())


def load_scalar(address: Value, bits: int) -> Value:
    return address.wrap(address.builder.load(_pointer(address, ir.IntType(bits)), align=1))


def load(address: Value, bits: int, count: Count = None, lanes: int = LANES) -> Value:
    """A vector of `count` integers, then zeros. No byte after them is read."""
    builder, vector = address.builder, ir.VectorType(ir.IntType(bits), lanes)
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
        cgutils.raw_memcpy(builder, target, source, count.ir, value.bits // 8)


def copy(target: Value, source: Value, size: int) -> None:
    """Of a few bytes."""
    store(target, load_scalar(source, 8 * size) if size <= 8 else load(source, 8, lanes=size))


def raise_to(address: Value, magnitude: Value) -> None:
    """Raise the fp32 at `address`, which threads share, to `magnitude`. A NaN there stays."""
    builder, shared = address.builder, _pointer(address, ir.IntType(32))

    def update() -> None:  # as signed integers, floats order rightly against a magnitude
        builder.atomic_rmw("max", shared, magnitude.as_bits().ir, "monotonic")

    when(magnitude > address.wrap(builder.load_atomic(shared, "monotonic", 4)).as_float(), update)


def prefetch(address: Value, size: int) -> None:
    """Start to fetch `size` bytes. This never faults, so they may lie past a buffer's end."""
    builder, i32 = address.builder, ir.IntType(32)
    signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, i32, i32, i32])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    for offset in range(0, size, _CACHE_LINE):
        for_reading, into_l2, data = i32(0), i32(2), i32(1)
        builder.call(
            function, [_pointer(address + offset, ir.IntType(8)), for_reading, into_l2, data]
        )

"""Loads and stores for vector code. Addresses are 64-bit integers."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from .control import Count, when
from .target import has_avx512
from .vector import LANES, Value, call

_CACHE_LINE = 64
_I32 = ir.IntType(32)
_UNALIGNED = _I32(1)


def _pointer(address: Value, pointee: ir.Type) -> Any:
    return address.builder.inttoptr(address.ir, pointee.as_pointer())


def _mask(count: Value, lanes: int) -> Any:
    count = count.resize(8)
    return (count.constants(range(lanes)) < count).ir


def clear_unused(values: Value, count: Count) -> Value:
    """Zeros after the first `count` lanes, as a load gives."""
    if count is None:
        return values
    return values.like(0).where(values.wrap(_mask(count, values.lanes)), values)


def load_scalar(address: Value, bits: int) -> Value:
    return address.wrap(address.builder.load(_pointer(address, ir.IntType(bits)), align=1))


def load(address: Value, bits: int, count: Count = None, lanes: int = LANES) -> Value:
    """A vector of `count` integers, then zeros. No byte after them is read."""
    builder, vector = address.builder, ir.VectorType(ir.IntType(bits), lanes)
    source, zeros = _pointer(address, vector), ir.Constant(vector, None)
    if count is None:
        return address.wrap(builder.load(source, align=1))
    if has_avx512():  # elsewhere LLVM would branch on each lane of a mask
        name, mask = f"llvm.masked.load.v{lanes}i{bits}.p0", _mask(count, lanes)
        return address.wrap(call(builder, name, vector, source, _UNALIGNED, mask, zeros))
    padded = cgutils.alloca_once_value(builder, zeros)
    cgutils.raw_memcpy(builder, padded, source, count.ir, bits // 8)
    return address.wrap(builder.load(padded))


def store(address: Value, value: Value, count: Count = None) -> None:
    """Write a scalar, or the first `count` lanes of a vector."""
    builder, target = address.builder, _pointer(address, value.ir.type)
    if count is None:
        builder.store(value.ir, target, align=1)
    elif has_avx512():
        name, mask = f"llvm.masked.store.v{value.lanes}i{value.bits}.p0", _mask(count, value.lanes)
        call(builder, name, ir.VoidType(), value.ir, target, _UNALIGNED, mask)
    else:
        source = cgutils.alloca_once_value(builder, value.ir)
        cgutils.raw_memcpy(builder, target, source, count.ir, value.bits // 8)


def copy(target: Value, source: Value, size: int) -> None:
    """Copy a few bytes, with one load and one store."""
    store(target, load_scalar(source, 8 * size) if size <= 8 else load(source, 8, lanes=size))


def raise_to(address: Value, magnitude: Value) -> None:
    """Raise the fp32 at `address`, which threads share, to `magnitude`. A NaN there stays."""
    builder, shared = address.builder, _pointer(address, _I32)

    def update() -> None:  # as signed integers, floats order rightly against a magnitude
        builder.atomic_rmw("max", shared, magnitude.as_bits().ir, "monotonic")

    when(magnitude > address.wrap(builder.load_atomic(shared, "monotonic", 4)).as_float(), update)


def prefetch(address: Value, size: int, level: int = 2) -> None:
    """Start to fetch `size` bytes into that cache. This never faults, so they may lie anywhere."""
    for_reading, locality, data = _I32(0), _I32(4 - level), _I32(1)
    for offset in range(0, size, _CACHE_LINE):
        line = _pointer(address + offset, ir.IntType(8))
        call(address.builder, "llvm.prefetch.p0", ir.VoidType(), line, for_reading, locality, data)

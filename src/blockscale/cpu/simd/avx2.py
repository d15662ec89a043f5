"""AVX2's saturating packs, which LLVM does not find by itself. Only for a target that `packs`.

A pack narrows two registers at once, but within each 128-bit half, so the bytes come out shuffled.
Code that combines several results lane by lane puts them `in_order` once, at the end.
"""

from llvmlite import ir

from .target import register_bits
from .vector import LANES, Value, call

_BITS = 256


def packs() -> bool:
    return register_bits() == _BITS


def _pack(instruction: str, low: Value, high: Value) -> Value:
    result = ir.VectorType(ir.IntType(low.bits // 2), 2 * low.lanes)
    return low.wrap(call(low.builder, f"llvm.x86.avx2.{instruction}", result, low.ir, high.ir))


def to_bytes(values: Value, signed: bool) -> Value:
    """Signed lanes of 16 or 32 bits, clamped to the range of a byte that is `signed` or not."""
    parts = values.split(_BITS // values.bits)
    if values.bits == 32:
        parts = [_pack("packssdw", *parts[:2]), _pack("packssdw", *parts[2:])]
    return _pack("packsswb" if signed else "packuswb", *parts)


def in_order(packed: Value, bits: int) -> Value:
    """Undoes the shuffle of `to_bytes`, whose lanes had so many `bits`."""
    run, half = _BITS // 2 // bits, LANES // 2
    return packed.pick([i // run % 2 * half + i // (2 * run) * run + i % run for i in range(LANES)])

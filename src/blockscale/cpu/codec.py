"""Block arithmetic on vectors: values to codes and scales, and back. No memory access.

Floats of the input's or output's dtype travel as their bits ("raw").
"""

from __future__ import annotations

import struct
from typing import NamedTuple

import torch

from ..formats import Element
from .vector import Value, choose

_MAGNITUDE = 0x7FFFFFFF  # also the NaN that every decode returns
_INF = 0x7F800000
_SMALLEST_SCALE = 0x00400000  # 2^-127, an fp32 subnormal
_MANTISSA_BITS = {torch.bfloat16: 7, torch.float16: 10, torch.float32: 23}
_RAW_INF = {torch.bfloat16: 0x7F80, torch.float16: 0x7C00, torch.float32: _INF}
# Converted like any element, since LLVM's `half` needs a run-time library on CPUs without F16C.
_FP16 = Element("fp16", 5, 10, max_code=0x7BFF, has_inf=True, dtype=torch.float16)


def _bits_of(number: float) -> int:
    return int.from_bytes(struct.pack("<f", number), "little")


def _rank_of_zero(dtype: torch.dtype) -> int:
    return (1 << 8 * dtype.itemsize) - 2 - 2 * _RAW_INF[dtype]


def ranks(raw: Value, dtype: torch.dtype) -> Value:
    """Integers that order as the magnitudes do. Inf is the largest, and NaN wraps below zero."""
    return (raw << 1) + _rank_of_zero(dtype)


def amax_of(rank: Value, dtype: torch.dtype) -> Value:
    """The fp32 magnitude of a block's highest rank: zero, if all were NaN."""
    zero = _rank_of_zero(dtype)
    return widen((rank.maximum(zero) - zero) >> 1, dtype)


def widen(raw: Value, dtype: torch.dtype) -> Value:
    if dtype == torch.float16:
        return _value(raw, _FP16)
    return (raw.resize(32) << 16 if dtype == torch.bfloat16 else raw).as_float()


def narrow(values: Value, dtype: torch.dtype) -> Value:
    """fp32 to raw `dtype`, ties to even. A NaN has every bit set but the sign."""
    bits = values.as_bits()
    is_nan = (bits & _MAGNITUDE) > _INF
    if dtype == torch.float32:
        return bits.where(is_nan, _MAGNITUDE)
    if dtype == torch.float16:
        # 2^16 rounds to the code after the largest finite one, which is Inf.
        rounded = _round(bits & _MAGNITUDE, _FP16, limit=2.0**16) | ((bits >> 16) & 0x8000)
    else:
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return rounded.where(is_nan, 0x7FFF).resize(16)


def _scale_byte(amax: Value, element: Element) -> Value:
    """The E8M0 byte of the smallest power of two under which the fp32 `amax` does not clip."""
    ratio = (amax * (1.0 / element.max)).as_bits()
    return ((ratio + 0x7FFFFF) >> 23).minimum(254).where(ratio <= _SMALLEST_SCALE, 0)


def _power_of_two(byte: Value) -> Value:
    """2^(byte - 127), for bytes up to 254."""
    return (byte << 23).maximum(_SMALLEST_SCALE).as_float()


class Scaling(NamedTuple):
    """What `encode` needs of a block's scale, as integers of the input's width."""

    byte: Value
    #: The smallest raw magnitude that is normal both as it is and as a code.
    lowest: Value
    #: Moves a raw magnitude's exponent to the code's, and adds just under half a step.
    addend: Value


def scaling(amax: Value, dtype: torch.dtype, element: Element) -> Scaling:
    mantissa_bits = _MANTISSA_BITS[dtype]
    inf_exponent = _RAW_INF[dtype] >> mantissa_bits
    byte = _scale_byte(amax, element).resize(8 * dtype.itemsize)
    # The input's exponent field `byte - shift` becomes the code's field 0.
    shift = 127 + element.bias - inf_exponent // 2
    lowest = (byte.maximum(shift) - (shift - 1)).minimum(inf_exponent) << mantissa_bits
    half_step = 1 << (mantissa_bits - element.mantissa_bits - 1)
    return Scaling(byte, lowest, ((shift - byte) << mantissa_bits) + (half_step - 1))


def encode(raw: Value, scale: Scaling, dtype: torch.dtype, element: Element) -> Value:
    """The codes of raw values under their block's scale: ties to even, saturating.

    Nearly every value is zero, or normal both as it is and as a code. A power-of-two scale then
    only moves its exponent, and integers of the input's own width do the job in a third of the
    instructions. A vector with any other value goes through fp32.
    """
    width = 8 * dtype.itemsize
    unsigned = raw & ((1 << (width - 1)) - 1)

    def by_exponent() -> Value:
        dropped = _MANTISSA_BITS[dtype] - element.mantissa_bits
        rounded = (unsigned + scale.addend + ((raw >> dropped) & 1)) >> dropped
        return with_sign(rounded.minimum(unsigned))  # zero stays zero; the rest exceed any code

    def by_fp32() -> Value:
        scaled = widen(unsigned, dtype) * _power_of_two(254 - scale.byte.resize(32))
        codes = with_sign(_round(scaled.as_bits(), element, element.max).resize(width))
        return codes.where(unsigned > _RAW_INF[dtype], element.nan_code)

    def with_sign(codes: Value) -> Value:
        return codes | ((raw >> (width - element.bits)) & element.sign_bit)

    unusual = ((unsigned < scale.lowest) & (unsigned > 0)) | (unsigned >= _RAW_INF[dtype])
    return choose(unusual.any(), by_fp32, by_exponent).resize(8)


def _round(magnitudes: Value, element: Element, limit: float) -> Value:
    """The codes, in the low 16 bits, of fp32 magnitudes given as bits and clamped to `limit`."""
    dropped = 23 - element.mantissa_bits
    min_normal = (128 - element.bias) << 23
    clamped = magnitudes.minimum(_bits_of(limit))
    binade = (clamped & _INF).maximum(min_normal)
    # The last bit of `anchor` weighs one step of the element, so the addition rounds to that
    # step and leaves the significand in the sum's low bits.
    anchor = binade + (dropped << 23)
    return (clamped.as_float() + anchor.as_float()).as_bits() + ((binade - min_normal) >> dropped)


def _value(codes: Value, element: Element) -> Value:
    wide = codes.resize(32)
    unsigned = wide & (element.sign_bit - 1)
    bits = (unsigned << (23 - element.mantissa_bits)) + ((127 - element.bias) << 23)
    # Subnormal codes are converted, since a product with an fp32 subnormal traps to microcode.
    subnormal = (unsigned.int_to_float() * element.min_subnormal).as_bits()
    bits = bits.where(unsigned <= (1 << element.mantissa_bits), subnormal)
    bits = bits.where(unsigned > element.max_code, _MAGNITUDE)
    if element.has_inf:
        bits = bits.where(unsigned.equals(element.max_code + 1), _INF)
    return (bits | (wide >> (element.bits - 1) << 31)).as_float()


def decode(codes: Value, byte: Value, element: Element) -> Value:
    """The fp32 values of codes under scale `byte`."""
    byte = byte.resize(32)
    factor = _power_of_two(byte).as_bits().where(byte.equals(255), _MAGNITUDE).as_float()
    return _value(codes, element) * factor

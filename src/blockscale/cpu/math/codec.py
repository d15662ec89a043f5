"""Element arithmetic on vectors: floats to codes and packed bytes, and back. No memory access.

Floats of the input's or output's dtype travel as their bits ("raw").
"""

import struct

import torch

from ...formats import Element
from ..simd import target
from ..simd.vector import LANES, Value

MAGNITUDE = NAN = 0x7FFFFFFF  # the one NaN that is ever stored
INF = 0x7F800000
MANTISSA_BITS = {torch.bfloat16: 7, torch.float16: 10, torch.float32: 23}
RAW_INF = {torch.bfloat16: 0x7F80, torch.float16: 0x7C00, torch.float32: INF}
# Converted like any element, since LLVM's `half` needs a run-time library on CPUs without F16C.
_FP16 = Element("fp16", 5, 10, max_code=0x7BFF, has_inf=True, dtype=torch.float16)


def bits_of(number: float) -> int:
    return int.from_bytes(struct.pack("<f", number), "little")


def width(dtype: torch.dtype) -> int:
    return 8 * dtype.itemsize


def raw_magnitude(raw: Value) -> Value:
    return raw & ((1 << (raw.bits - 1)) - 1)


def magnitude(values: Value) -> Value:
    return (values.as_bits() & MAGNITUDE).as_float()


def is_special(values: Value) -> Value:
    """Whether fp32 values are NaN or infinite."""
    return (values.as_bits() & MAGNITUDE) >= INF


def nan_where(condition: Value, values: Value) -> Value:
    return values.as_bits().where(condition, NAN).as_float()


def widen(raw: Value, dtype: torch.dtype) -> Value:
    if dtype == torch.float16 and target.widens_fp16():
        values = raw.fp16_to_float()
        return values.where(values.is_nan(), (values.as_bits() | NAN).as_float())
    if dtype == torch.float16:
        return decode(raw, _FP16)
    return (raw.resize(32) << 16 if dtype == torch.bfloat16 else raw).as_float()


def narrow(values: Value, dtype: torch.dtype) -> Value:
    """fp32 to raw `dtype`, ties to even. A NaN has every bit set but the sign."""
    bits = values.as_bits()
    if dtype == torch.float32:
        return bits.where(values.is_nan(), NAN)
    if dtype == torch.float16 and target.widens_fp16():
        return values.float_to_fp16().where(values.is_nan(), 0x7FFF)
    if dtype == torch.float16:
        # 2^16 rounds to the code after the largest finite one, which is Inf.
        clamped = (bits & MAGNITUDE).minimum(bits_of(2.0**16))
        rounded = _round_to_nearest(clamped, _FP16) | ((bits >> 16) & 0x8000)
    else:
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return rounded.where(values.is_nan(), 0x7FFF).resize(16)


def _min_normal(element: Element) -> int:
    return (128 - element.bias) << 23


def _clamp(values: Value, element: Element) -> Value:
    """The bits of magnitudes, at most the element's largest."""
    return (values.as_bits() & MAGNITUDE).minimum(bits_of(element.max))


def _anchor(magnitudes: Value, element: Element) -> Value:
    """The bits of a float whose last bit weighs one step of the element at these magnitudes.

    Adding it rounds them to that step, and leaves the significand in the sum's low bits.
    """
    binade = (magnitudes & INF).maximum(_min_normal(element))
    return binade + ((23 - element.mantissa_bits) << 23)


def _round_to_nearest(magnitudes: Value, element: Element) -> Value:
    """The codes, in the low 16 bits, of fp32 magnitudes given as bits."""
    dropped, anchor = 23 - element.mantissa_bits, _anchor(magnitudes, element)
    exponent = (anchor - (_min_normal(element) + (dropped << 23))) >> dropped
    return (magnitudes.as_float() + anchor.as_float()).as_bits() + exponent


def _round_by_noise(magnitudes: Value, element: Element, noise: Value) -> Value:
    """As `_round_to_nearest`, but up if adding `noise` to the 16 bits below the code carries."""
    dropped, min_normal = 23 - element.mantissa_bits, _min_normal(element)
    lifted = (magnitudes.as_float() + magnitudes.like(min_normal).as_float()).as_bits()
    position = (magnitudes + (1 << 23)).where(magnitudes < min_normal, lifted) - min_normal
    return (position + (noise.resize(32) << (dropped - 16))) >> dropped


def encode(values: Value, element: Element, noise: Value | None = None) -> Value:
    """fp32 to one-byte codes, saturating: ties to even or, with 16 bits of noise, stochastically.

    A NaN becomes zero if the element has no code for it.
    """
    clamped = _clamp(values, element)
    if noise is None:
        codes = _round_to_nearest(clamped, element)
    else:
        codes = _round_by_noise(clamped, element, noise)
    codes |= (values.as_bits() >> (32 - element.bits)) & element.sign_bit
    return codes.where(values.is_nan(), element.nan_code * element.has_nan).resize(8)


def nearest_magnitude(values: Value, element: Element) -> Value:
    """The magnitude of `decode(encode(values))`, without the codes."""
    clamped = _clamp(values, element)
    anchor = _anchor(clamped, element).as_float()
    return clamped.as_float() + anchor - anchor


def decode(codes: Value, element: Element) -> Value:
    wide = codes.resize(32)
    unsigned = wide & (element.sign_bit - 1)
    bits = (unsigned << (23 - element.mantissa_bits)) + ((127 - element.bias) << 23)
    # Subnormal codes are converted, since a product with an fp32 subnormal traps to microcode.
    subnormal = (unsigned.int_to_float() * element.min_subnormal).as_bits()
    bits = bits.where(unsigned <= (1 << element.mantissa_bits), subnormal)
    bits = bits.where(unsigned > element.max_code, NAN)
    if element.has_inf:
        bits = bits.where(unsigned.equals(element.max_code + 1), INF)
    return (bits | (wide >> (element.bits - 1) << 31)).as_float()


def _merges(element: Element) -> list[tuple[int, int]]:
    """Neighbours merge until they fill whole bytes: each time, a lane's bits and those in use."""
    return [(8 << i, element.bits << i) for i in range(element.group.bit_length() - 1)]


def packed_bytes(element: Element, codes: Value) -> Value:
    return (codes + (element.group - 1)) / element.group * (element.group * element.bits // 8)


def pack(codes: Value, element: Element) -> Value:
    """One-byte codes as a little-endian stream of bits."""
    for lane, used in _merges(element):
        pairs, mask = codes.regroup(2 * lane), (1 << used) - 1
        codes = (pairs & mask) | ((pairs >> (lane - used)) & (mask << used))
    filled = element.group * element.bits // 8
    return codes.regroup(8).pick([i for i in range(LANES) if i % element.group < filled])


def unpack(data: Value, element: Element) -> Value:
    group, filled = element.group, element.group * element.bits // 8
    codes = data.pick([i // group * filled + min(i % group, filled - 1) for i in range(LANES)])
    for lane, used in reversed(_merges(element)):
        pairs, mask = codes.regroup(2 * lane), (1 << used) - 1
        codes = (pairs & mask) | ((pairs << (lane - used)) & (mask << lane))
    return codes.regroup(8)

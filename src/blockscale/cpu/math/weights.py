"""Packed bytes to fp32 in few instructions, for products and factors. No memory access.

The values are those of `codec.decode`, but a NaN may have any bits, and lanes are in `order`.
"""

from ...formats import Element
from ..simd import target
from ..simd.vector import LANES, Value, join
from . import codec

_FP16_EXPONENT_BITS, _FP16_BIAS = 5, 15


def order(bits: int) -> list[int]:
    """The element in each lane. Nibbles need no shuffle if all the low ones come first."""
    return [*range(0, LANES, 2), *range(1, LANES, 2)] if bits == 4 else [*range(LANES)]


def decode(data: Value, element: Element) -> Value:
    if element.bits == 4 and target.has_avx512():
        magnitudes = [element.magnitude(code) for code in range(element.sign_bit)]
        pairs = data.resize(32)
        table = pairs.as_float().constants([*magnitudes, *(-value for value in magnitudes)])
        return join([table.look_up(pairs), table.look_up(pairs >> 4)])
    codes = join([data & 15, data >> 4]) if element.bits == 4 else codec.unpack(data, element)
    return _through_fp16(codes, element) if target.widens_fp16() else codec.decode(codes, element)


def _through_fp16(codes: Value, element: Element) -> Value:
    """With its point at fp16's, a code is an fp16 of another bias, even if it is subnormal."""
    spare = _FP16_EXPONENT_BITS - element.exponent_bits
    # Copies of the sign fill the exponent's spare bits.
    raw = (codes << (8 - element.bits)).extend_sign(16) << (8 - spare)
    if element.has_nan and not element.has_inf:
        # Only E4M3's NaN carries into the spare bit. That then ends up set, and otherwise clear.
        raw ^= (raw + 0x80) & 0x4000
    else:
        raw &= 0x8000 | (0x7FFF >> spare)
    return raw.fp16_to_float() * 2.0 ** (_FP16_BIAS - element.bias)

"""MXFP8 codes in integers of the input's own width.

Nearly every value is zero, or normal both as it is and as a code. A power-of-two scale then only
moves its exponent, which takes a third of the instructions of the way through fp32. FP4 and FP6
have too few exponents for that.
"""

from collections.abc import Callable, Sequence

import torch

from ...formats import Format
from ..simd import avx2
from ..simd.control import choose
from ..simd.vector import Value
from . import codec
from .codec import MANTISSA_BITS, RAW_INF


def applies(format: Format) -> bool:
    return format.scale_type == "e8m0" and format.element.bits == 8


def _works_in_bytes(dtype: torch.dtype) -> bool:
    """AVX2 has no masks, so it checks and finishes the codes once they fill a single register.

    fp16 has too few exponents for its codes to tell what is unusual.
    """
    return avx2.packs() and dtype != torch.float16


def shift_parts(dtype: torch.dtype) -> int:
    """How many values `shift_of` returns."""
    return 1 if _works_in_bytes(dtype) else 2


def shift_of(byte: Value, format: Format, dtype: torch.dtype) -> list[Value]:
    """A block's scale, in terms of raw magnitudes.

    The first value moves the exponent to the code's, and adds just under half a step. The second
    is the smallest magnitude that is normal both as it is and as a code.
    """
    element, mantissa_bits = format.element, MANTISSA_BITS[dtype]
    inf_exponent = RAW_INF[dtype] >> mantissa_bits
    byte = byte.resize(codec.width(dtype))
    # The input's exponent field `byte - offset` becomes the code's field 0.
    offset = 127 + element.bias - inf_exponent // 2
    half_step = 1 << (mantissa_bits - element.mantissa_bits - 1)
    addend = ((offset - byte) << mantissa_bits) + (half_step - 1)
    if not _works_in_bytes(dtype):
        lowest = (byte.maximum(offset) - (offset - 1)).minimum(inf_exponent) << mantissa_bits
        return [addend, lowest]
    # A subnormal input must get a subnormal code, and an Inf or a NaN one above 128. Under the few
    # scales at both ends for which that fails, every value gets the code zero.
    highest = offset + inf_exponent - (element.sign_bit >> element.mantissa_bits) - 1
    return [addend.where((byte <= offset) | (byte > highest), 1 - (1 << (byte.bits - 1)))]


def encode(
    raw: Value,
    shift: Sequence[Value],
    format: Format,
    dtype: torch.dtype,
    through_fp32: Callable[[], Value],
) -> Value:
    """Ties to even, saturating. A vector with any unusual value goes `through_fp32`."""
    element, unsigned = format.element, codec.raw_magnitude(raw)
    dropped, may_overflow = MANTISSA_BITS[dtype] - element.mantissa_bits, format.scale_rule != "up"

    def rounded() -> Value:
        return unsigned + shift[0] + ((raw >> dropped) & 1)

    def saturated(codes: Value) -> Value:
        return codes.minimum(element.max_code) if may_overflow else codes

    def in_lanes() -> Value:
        codes = (rounded() >> dropped).minimum(
            unsigned
        )  # zero stays zero; the rest exceed any code
        sign = (raw >> (codec.width(dtype) - element.bits)) & element.sign_bit
        return (saturated(codes) | sign).resize(8)

    def in_bytes() -> Value:
        sign = avx2.to_bytes(raw, signed=True) & element.sign_bit
        return avx2.in_order(saturated(codes) | sign, raw.bits)

    if not _works_in_bytes(dtype):
        unusual = ((unsigned < shift[1]) & (unsigned > 0)) | (unsigned >= RAW_INF[dtype])
        return choose(unusual.any(), through_fp32, in_lanes)
    codes = avx2.to_bytes(rounded().shift_signed(dropped), signed=False)
    # All but a zero need a normal code. As signed bytes, the codes from 128 on fall short too. An
    # overflow can reach 128 itself, so where there are any, both sides are lowered by one.
    slack = int(may_overflow)
    needed = avx2.to_bytes(unsigned, signed=True).minimum((1 << element.mantissa_bits) - slack)
    unusual = (codes.maximum(slack) - slack).below_as_signed(needed)
    return choose(unusual.any(), through_fp32, in_bytes)

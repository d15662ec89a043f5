"""MXFP8 codes in integers of the input's own width.

Nearly every value is zero, or normal both as it is and as a code. A power-of-two scale then only
moves its exponent, which takes a third of the instructions of the way through fp32. FP4 and FP6
have too few exponents for that.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from ...formats import Format
from ..simd.control import choose
from ..simd.vector import Value
from . import codec
from .codec import MANTISSA_BITS, RAW_INF


class Shift(NamedTuple):
    """A block's scale, in terms of raw magnitudes."""

    #: The smallest that is normal both as it is and as a code.
    lowest: Value
    #: Moves the exponent to the code's, and adds just under half a step.
    addend: Value


def applies(format: Format) -> bool:
    return format.scale_type == "e8m0" and format.element.bits == 8


def shift_of(byte: Value, format: Format, dtype: torch.dtype) -> Shift:
    element, mantissa_bits = format.element, MANTISSA_BITS[dtype]
    inf_exponent = RAW_INF[dtype] >> mantissa_bits
    byte = byte.resize(codec.width(dtype))
    # The input's exponent field `byte - offset` becomes the code's field 0.
    offset = 127 + element.bias - inf_exponent // 2
    lowest = (byte.maximum(offset) - (offset - 1)).minimum(inf_exponent) << mantissa_bits
    half_step = 1 << (mantissa_bits - element.mantissa_bits - 1)
    return Shift(lowest, ((offset - byte) << mantissa_bits) + (half_step - 1))


def encode(
    raw: Value, shift: Shift, format: Format, dtype: torch.dtype, through_fp32: Callable[[], Value]
) -> Value:
    """Ties to even, saturating. A vector with any unusual value goes `through_fp32`."""
    element, unsigned = format.element, codec.raw_magnitude(raw)

    def by_exponent() -> Value:
        dropped = MANTISSA_BITS[dtype] - element.mantissa_bits
        codes = (unsigned + shift.addend + ((raw >> dropped) & 1)) >> dropped
        codes = codes.minimum(unsigned)  # zero stays zero; the rest exceed any code
        if format.scale_rule != "up":
            codes = codes.minimum(element.max_code)
        sign = (raw >> (codec.width(dtype) - element.bits)) & element.sign_bit
        return (codes | sign).resize(8)

    unusual = ((unsigned < shift.lowest) & (unsigned > 0)) | (unsigned >= RAW_INF[dtype])
    return choose(unusual.any(), through_fp32, by_exponent)

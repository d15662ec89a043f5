"""A chunk is 16 bytes of a weight's row, which one thread loads and decodes.

It holds two or four **octets** of eight values. An octet decodes to four pairs, in the order that
costs least, and the tokens are brought into that order instead.
"""

import triton
import triton.language as tl

from ...formats import Format
from .. import ptx
from ..math import pairs
from ..ptx import Several


@triton.constexpr_function
def length(format: Format) -> int:
    """Of a chunk, in values."""
    return 128 // format.element.bits


@triton.constexpr_function
def operand_dtype(format: Format, tokens: tl.dtype) -> tl.dtype:
    """See `term_count`."""
    return tl.bfloat16 if format.scale_type == "e8m0" else tokens


@triton.constexpr_function
def shortfall(format: Format) -> float:
    """What the sums lack, since an E4M3 scale cannot take all of an FP4 code's shortfall."""
    return 128.0 if format.has_tensor_scale else 1.0


@triton.constexpr_function
def unit_type(size: int) -> tl.dtype:
    return {1: tl.uint8, 2: tl.uint16, 4: tl.int32}[size]


@triton.jit
def _load_unit(pointers: tl.tensor, mask: tl.tensor, BYTES: tl.constexpr) -> tl.tensor:
    if pairs.INTERPRETED:
        pointers, mask = tl.broadcast(pointers.to(tl.pointer_type(unit_type(BYTES))), mask)
        word = tl.load(pointers, mask, 0).to(tl.int32)
    else:
        word = ptx.load_unit(pointers, mask, BYTES)
    return word


@triton.jit
def gather(
    pointers: tl.tensor, remaining: tl.tensor, BYTES: tl.constexpr, UNIT: tl.constexpr
) -> tl.tensor:
    """A word of `BYTES` bytes, in loads of `UNIT`. Those past the `remaining` ones are zero."""
    word = _load_unit(pointers, remaining > 0, UNIT)
    for start in tl.static_range(UNIT, BYTES, UNIT):
        word |= _load_unit(pointers + start, remaining > start, UNIT) << 8 * start
    return word


@triton.jit
def load(
    pointers: tl.tensor, remaining: tl.tensor, UNIT: tl.constexpr, ONCE: tl.constexpr
) -> "Several":
    """As `gather`, for four words."""
    if UNIT == 16 and not pairs.INTERPRETED:
        words = ptx.load_words(pointers, remaining > 0, ONCE)
    else:
        words = ()
        for start in tl.static_range(0, 16, 4):
            left = remaining if UNIT == 16 else remaining - start
            words += (gather(pointers + start, left, 4, min(UNIT, 4)),)
    return words


@triton.jit
def factors(
    scales: tl.tensor, FORMAT: tl.constexpr, DTYPE: tl.constexpr, ARCH: tl.constexpr
) -> "Several":
    """For each half of a chunk, from the one or two scales in the low bytes of a word."""
    if FORMAT.scale_type == "e8m0":
        first = pairs.of_e8m0(scales)
        second = first
    else:
        MOST: tl.constexpr = 2.0 ** pairs.e2m1_shortfall(DTYPE) / shortfall(FORMAT)
        both = pairs.of_e4m3(scales, 0, DTYPE, ARCH)
        both = pairs.multiply(both, pairs.constant(MOST, DTYPE), DTYPE)
        first = pairs.permute_bytes(both, both, 0x1010)
        second = pairs.permute_bytes(both, both, 0x3232)
    return first, second


@triton.jit
def _times(octet: "Several", factor: tl.tensor, DTYPE: tl.constexpr) -> "Several":
    return [pairs.multiply(pair, factor, DTYPE) for pair in octet]


@triton.jit
def decode(
    words: "Several",
    halves_factors: "Several",
    OCTET: tl.constexpr,
    FORMAT: tl.constexpr,
    DTYPE: tl.constexpr,
    ARCH: tl.constexpr,
) -> "Several":
    """An octet's pairs, times any one-byte scales. Down to 2^-126 that rounds nothing."""
    if FORMAT.element.bits == 4:
        octet = pairs.of_e2m1(words[OCTET], DTYPE)
        if FORMAT.scale_type == "e8m0":  # which may have any exponent, and so no room for more
            lacking = pairs.constant(2.0 ** pairs.e2m1_shortfall(DTYPE), DTYPE)
            octet = _times(octet, lacking, DTYPE)
    else:
        first, second = words[2 * OCTET], words[2 * OCTET + 1]
        octet = (
            pairs.of_e4m3(first, 0, DTYPE, ARCH),
            pairs.of_e4m3(first, 1, DTYPE, ARCH),
            pairs.of_e4m3(second, 0, DTYPE, ARCH),
            pairs.of_e4m3(second, 1, DTYPE, ARCH),
        )
    if FORMAT.has_byte_scales:
        octet = _times(octet, halves_factors[OCTET // 2], DTYPE)
    return octet


@triton.jit
def in_order(words: "Several", FORMAT: tl.constexpr) -> "Several":
    """An octet of a token, paired as `decode` pairs a weight's."""
    if FORMAT.element.bits == 4:
        words = (
            pairs.permute_bytes(words[0], words[2], pairs.LOW_HALVES),
            pairs.permute_bytes(words[0], words[2], pairs.HIGH_HALVES),
            pairs.permute_bytes(words[1], words[3], pairs.LOW_HALVES),
            pairs.permute_bytes(words[1], words[3], pairs.HIGH_HALVES),
        )
    return words

"""Words that hold two bf16 or fp16, as tensor cores take them, and the decoding of codes to those.

A GPU has each instruction here from sm_80, so their twins serve the interpreter alone. Nothing here
touches memory.
"""

import math

import triton
import triton.language as tl

from .. import ptx
from ..ptx import Several
from . import codec

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
#: Selectors of `permute_bytes`: the low halves of both words, and their high halves.
LOW_HALVES, HIGH_HALVES = tl.constexpr(0x5410), tl.constexpr(0x7632)


@triton.constexpr_function
def _twice(half: int) -> int:
    """The int32 with these bits in each half."""
    return half * 0x10001 - (half >> 15 << 32)


@triton.constexpr_function
def _bits(value: float, dtype: tl.dtype) -> int:
    """Of a positive normal number."""
    fraction, exponent = math.frexp(value)
    return int((exponent + dtype.exponent_bias - 2 + 2 * fraction) * 2**dtype.fp_mantissa_width)


@triton.jit
def constant(VALUE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.full((), _twice(_bits(VALUE, DTYPE)), tl.int32)


@triton.jit
def permute_bytes(low: tl.tensor, high: tl.tensor, SELECTOR: tl.constexpr) -> tl.tensor:
    if INTERPRETED:
        result = 0
        for place in tl.static_range(4):
            digit = SELECTOR >> 4 * place
            signed = (high if digit & 4 else low) << 24 - 8 * (digit & 3) >> 24
            result |= ((signed >> 7 if digit & 8 else signed) & 255) << 8 * place
    else:
        result = ptx.permute_bytes(low, high, SELECTOR)
    return result


@triton.jit
def _merge_bits(first: tl.tensor, second: tl.tensor, MASK: tl.constexpr) -> tl.tensor:
    return first & MASK | second & ~MASK if INTERPRETED else ptx.merge_bits(first, second, MASK)


@triton.jit
def halves(words: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if INTERPRETED:
        low, high = words.to(tl.int16), (words >> 16).to(tl.int16)
    else:
        low, high = ptx.halves(words)
    return low.to(DTYPE, bitcast=True), high.to(DTYPE, bitcast=True)


@triton.jit
def widen(words: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    low, high = halves(words, DTYPE)
    return codec.widen(low), codec.widen(high)


@triton.jit
def cut_to_bf16(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """The pair of two fp32, without their last 16 bits."""
    return permute_bytes(codec.bits_of(low), codec.bits_of(high), HIGH_HALVES)


@triton.jit
def below_bf16(values: tl.tensor) -> tl.tensor:
    """What `cut_to_bf16` drops. Of an fp16 that is three bits, so two bf16 hold it exactly."""
    kept = codec.float_of(codec.bits_of(values) & -65536)
    return tl.where(values == kept, 0.0, values - kept)  # Inf - Inf would be NaN


@triton.jit
def _fma(first: tl.tensor, second: tl.tensor, addend: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if INTERPRETED:
        a, b, c = widen(first, DTYPE), widen(second, DTYPE), widen(addend, DTYPE)
        low = codec.narrow(a[0] * b[0] + c[0], DTYPE, 80).to(tl.uint16, bitcast=True)
        high = codec.narrow(a[1] * b[1] + c[1], DTYPE, 80).to(tl.uint16, bitcast=True)
        result = low.to(tl.int32) | high.to(tl.int32) << 16
    else:
        result = ptx.fma_pairs(first, second, addend, DTYPE)
    return result


@triton.jit
def multiply(first: tl.tensor, second: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """As a sum with -0, since `mul` takes bf16 only from sm_90."""
    return _fma(first, second, tl.full((), _twice(0x8000), tl.int32), DTYPE)


@triton.constexpr_function
def e2m1_shortfall(dtype: tl.dtype) -> int:
    """`of_e2m1` gives each value over 2 to this power."""
    return int(dtype.exponent_bias) - 1


@triton.jit
def of_e2m1(word: tl.tensor, DTYPE: tl.constexpr) -> "Several":
    """Four pairs from eight codes, in 11 instructions. Pair i has codes i and i + 4.

    In the lowest bits of the exponent and the top one of the mantissa, a code is its own value but
    for the exponent's bias, subnormals too. One merge moves the signs of two pairs away from their
    magnitudes. Which two fit in a word without a clash depends on the width of the exponent.
    """
    if tl.bfloat16 == DTYPE:
        KEPT: tl.constexpr = _twice(0x81C0)
        low = _merge_bits(word << 2, word << 8, _twice(0x01DC))
        high = _merge_bits(word >> 6, word, _twice(0x01DC))
        result = low << 4 & KEPT, low & KEPT, high << 4 & KEPT, high & KEPT
    else:
        KEPT: tl.constexpr = _twice(0x8E00)  # type: ignore[no-redef]
        even = _merge_bits(word << 1, word << 4, _twice(0x0E0E))
        odd = _merge_bits(word >> 3, word, _twice(0x0E0E))
        result = even << 8 & KEPT, odd << 8 & KEPT, even & KEPT, odd & KEPT
    return result


@triton.jit
def of_e4m3(
    word: tl.tensor, HALF: tl.constexpr, DTYPE: tl.constexpr, ARCH: tl.constexpr
) -> tl.tensor:
    """The values of the two codes in a word's low or high half."""
    if ARCH >= 89:
        result = ptx.decode_e4m3_pair((word >> 16 * HALF).to(tl.int16))
        if tl.bfloat16 == DTYPE:
            low, high = widen(result, tl.float16)
            result = cut_to_bf16(low, high)
    else:
        SHIFT: tl.constexpr = DTYPE.fp_mantissa_width - 3
        REBIAS: tl.constexpr = 2.0 ** (DTYPE.exponent_bias - 7)
        signed = permute_bytes(word, word, 0x9180 + 0x2222 * HALF)
        placed = signed << SHIFT & _twice(0x8000 | 0x7F << SHIFT)
        result = multiply(placed, constant(REBIAS, DTYPE), DTYPE)
        # The code of NaN has become 480. It alone overflows here, and Inf times 0 is NaN.
        overflows = multiply(result, constant(1.125 * REBIAS / 2, DTYPE), DTYPE)
        result = _fma(overflows, tl.full((), 0, tl.int32), result, DTYPE)
    return result


@triton.jit
def of_e8m0(word: tl.tensor) -> tl.tensor:
    """The scale in a word's low byte, as bf16 in both halves."""
    # The mantissa's top bit makes 2^-127 of the byte 0, and NaN of 255.
    is_extreme = (word + 1 & 0xFE) == 0
    return (word & 255) * _twice(0x80) | tl.where(is_extreme, _twice(0x40), 0)

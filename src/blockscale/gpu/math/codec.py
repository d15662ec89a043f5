"""Conversions between fp32 and the narrow types. Nothing here touches memory.

Each has a portable form in integer and fp32 arithmetic, which serves sm_80 and the interpreter,
and a form on the GPU's own conversions: from sm_89 for FP8 and FP6, and from sm_100 for FP4. They
give the same bytes.
"""

import triton
import triton.language as tl

from .. import ptx

MAGNITUDE = tl.constexpr(0x7FFFFFFF)  # also the NaN that every decode returns
INF = tl.constexpr(0x7F800000)
#: For each element a random word, and which half of it, 0 or 1, is the element's.
Noise = tuple[tl.tensor, tl.tensor]


@triton.jit
def bits_of(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True)


@triton.jit
def float_of(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def is_nan(values: tl.tensor) -> tl.tensor:
    return (bits_of(values) & MAGNITUDE) > INF


@triton.jit
def is_finite(values: tl.tensor) -> tl.tensor:
    return (bits_of(values) & MAGNITUDE) < INF


@triton.jit
def widen(values: tl.tensor) -> tl.tensor:
    """bf16, fp16 or fp32 to fp32, exactly."""
    if values.dtype == tl.bfloat16:
        wide = float_of(values.to(tl.uint16, bitcast=True).to(tl.int32) << 16)
    else:
        wide = values.to(tl.float32)
    return wide


@triton.jit
def narrow(values: tl.tensor, DTYPE: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """Computed fp32 values to `DTYPE`, ties to even. A NaN has every bit set but the sign."""
    if ARCH >= 89:
        result = values.to(DTYPE)  # the hardware's products and conversions give that NaN
    else:
        bits = bits_of(values)
        if tl.float32 == DTYPE:
            bits = tl.where(is_nan(values), MAGNITUDE, bits)
        elif tl.float16 == DTYPE:
            bits = values.to(tl.float16).to(tl.int16, bitcast=True)
            bits = tl.where(is_nan(values), 0x7FFF, bits).to(tl.int16)
        else:
            bits = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
            bits = tl.where(is_nan(values), 0x7FFF, bits).to(tl.int16)
        result = bits.to(DTYPE, bitcast=True)
    return result


@triton.jit
def rounded(values: tl.tensor, DTYPE: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """As `narrow`, but as fp32 still."""
    if tl.bfloat16 == DTYPE and ARCH >= 89:
        values = float_of(ptx.round_to_pair(0.0, values))
    else:
        values = widen(narrow(values, DTYPE, ARCH))
    return values


@triton.jit
def product(first: tl.tensor, second: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """For one that a sum follows, and that must be rounded before it."""
    return ptx.multiply(first, second) if ARCH >= 100 else first * second


@triton.jit
def multiply(first: tl.tensor, second: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """sm_10x takes two at a time. If a sum follows an inexact one, use `product`."""
    return ptx.multiply_in_pairs(first, second) if ARCH // 10 == 10 else first * second


@triton.jit
def fma(first: tl.tensor, second: tl.tensor, addend: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    if ARCH // 10 == 10:
        result = ptx.fma_in_pairs(first, second, addend)
    else:
        result = tl.fma(first, second, addend)
    return result


@triton.jit
def _saturate(values: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    return ptx.saturate(values) if ARCH >= 89 else tl.clamp(values, 0.0, 1.0)


@triton.jit
def _signed(
    codes: tl.tensor, values: tl.tensor, ELEMENT: tl.constexpr, ARCH: tl.constexpr
) -> tl.tensor:
    """The low bits of `codes`, under the signs of `values`."""
    MASK: tl.constexpr = ELEMENT.sign_bit - 1
    top = (values.to(tl.uint32, bitcast=True) >> (32 - ELEMENT.bits)).to(tl.int32)
    return ptx.merge_bits(codes, top, MASK) if ARCH >= 89 else codes & MASK | top & ELEMENT.sign_bit


@triton.jit
def _nearest(magnitudes: tl.tensor, ELEMENT: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """Their codes, under high bits that mean nothing."""
    DROPPED: tl.constexpr = 23 - ELEMENT.mantissa_bits
    # Every value is moved below 1, where saturation can take a NaN away.
    SHIFT: tl.constexpr = ELEMENT.max_exponent + 1
    MIN_NORMAL: tl.constexpr = (128 - ELEMENT.bias - SHIFT) << 23
    clamped = tl.minimum(_saturate(magnitudes * 2.0**-SHIFT, ARCH), ELEMENT.max * 2.0**-SHIFT)
    binade = tl.maximum(bits_of(clamped) & INF, MIN_NORMAL)
    # The last bit of the anchor weighs one step of the element, so the addition rounds to that
    # step and leaves the significand in the sum's low bits. The anchor's own low bits turn fp32's
    # exponent bias into the element's.
    REBIAS: tl.constexpr = -(MIN_NORMAL >> DROPPED) & (ELEMENT.sign_bit - 1)
    ANCHOR: tl.constexpr = (2.0**23 + REBIAS) * 2.0**-ELEMENT.mantissa_bits
    return bits_of(tl.fma(float_of(binade), ANCHOR, clamped)) + (binade >> DROPPED)


@triton.jit
def _nearest_e2m1(magnitudes: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """The spans 0 to 2, 2 to 4 and 4 to 6 hold 4, 2 and 1 steps, which are counted in fp32's least
    subnormal. This leaves the integer unit, which is half as wide, to the packing."""
    steps = _saturate(magnitudes * 0.5, ARCH) * float_of(tl.full((), 4, tl.int32))
    for span in tl.static_range(1, 3):
        covered = _saturate(tl.fma(magnitudes, 0.5, -1.0 * span), ARCH)
        steps = tl.fma(covered, float_of(tl.full((), 4 >> span, tl.int32)), steps)
    return bits_of(steps)


@triton.jit
def nearest_value(magnitudes: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """What their codes stand for, in fewer instructions than finding those."""
    clamped = tl.minimum(magnitudes, ELEMENT.max)
    # Times UP, the anchor's last bit weighs one step of the element, and is even at any tie.
    anchor = tl.maximum(clamped, 1.5 * 2.0 ** (1 - ELEMENT.bias))
    UP: tl.constexpr = 2.0 ** (23 - ELEMENT.mantissa_bits)
    return tl.fma(anchor, UP, tl.fma(anchor, -UP, clamped))


@triton.jit
def with_noise(
    magnitudes: tl.tensor, noise: "Noise", ELEMENT: tl.constexpr, ARCH: tl.constexpr
) -> tl.tensor:
    """The stochastic codes, not yet saturated, in the place of fp32's exponent and top bits."""
    # With the element's bias, fp32's bits are a code and a fraction of a step, subnormals too.
    fixed_point = bits_of(_saturate(magnitudes * 2.0 ** (ELEMENT.bias - 127), ARCH))
    return add_noise(fixed_point, noise, ELEMENT, ARCH)


@triton.jit
def add_noise(
    fixed_point: tl.tensor, noise: "Noise", ELEMENT: tl.constexpr, ARCH: tl.constexpr
) -> tl.tensor:
    """Less than one step."""
    words, halves = noise
    WEIGHT: tl.constexpr = 1 << (7 - ELEMENT.mantissa_bits)
    if ARCH >= 89:
        total = ptx.add_weighted_halves(words, WEIGHT << 8 * halves, fixed_point)
    else:
        total = (words >> 16 * halves & 0xFFFF) * WEIGHT + fixed_point
    return total


@triton.jit
def encode(
    values: tl.tensor, noise: "Noise", ELEMENT: tl.constexpr, ARCH: tl.constexpr
) -> tl.tensor:
    """Products to codes, saturating: ties to even or, with `noise`, stochastically.

    A NaN gives zero if the type has none. FP8 codes are `uint8`. Narrower ones are `int32`, which
    packs with fewer instructions.
    """
    if noise is None and (89 if ELEMENT.has_nan else 100) <= ARCH:
        codes = ptx.encode(values if ELEMENT.has_nan else ptx.nan_to_zero(values), ELEMENT)
    elif noise is None and ARCH >= 89 and ELEMENT.bits == 6:
        codes = ptx.encode_fp6(ptx.shrink_to_fp8(values, ELEMENT), ELEMENT)
    else:
        if noise is not None:
            DROPPED: tl.constexpr = 23 - ELEMENT.mantissa_bits
            codes = with_noise(tl.abs(values), noise, ELEMENT, ARCH)
            codes = tl.minimum(codes, ELEMENT.max_code << DROPPED) >> DROPPED
        elif ELEMENT.name == "e2m1":
            codes = _nearest_e2m1(tl.abs(values), ARCH)
        else:
            codes = _nearest(tl.abs(values), ELEMENT, ARCH)
        codes = _signed(codes, values, ELEMENT, ARCH)
        # On a GPU, a product's NaN has no sign, and saturation has made it zero.
        if ELEMENT.has_nan or ARCH < 89:
            codes = tl.where(is_nan(values), ELEMENT.nan_code * ELEMENT.has_nan, codes)
    return codes.to(tl.uint8 if ELEMENT.bits == 8 else tl.int32)


@triton.jit
def decode(codes: tl.tensor, ELEMENT: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """The fp32 value of each code."""
    if (89 if ELEMENT.bits == 8 else 100) <= ARCH:
        values = ptx.decode(codes.to(tl.uint8), ELEMENT).to(tl.float32)
    else:
        # The arithmetic shift keeps the sign in place, and the mask clears its copies.
        SIGN_AND_FIELDS: tl.constexpr = -(2**31) + 2 ** (23 + ELEMENT.exponent_bits) - 1
        bits = codes.to(tl.int32) << (32 - ELEMENT.bits) >> (8 - ELEMENT.exponent_bits)
        # In fp32's fields a code is its value, subnormals too, but for the exponent's bias.
        values = float_of(bits & SIGN_AND_FIELDS) * 2.0 ** (127 - ELEMENT.bias)
        if ELEMENT.has_nan:
            unsigned = codes & (ELEMENT.sign_bit - 1)
            special = tl.where(unsigned > ELEMENT.max_code + ELEMENT.has_inf, MAGNITUDE, INF)
            special |= bits & -(2**31)
            values = tl.where(unsigned > ELEMENT.max_code, float_of(special), values)
    return values

"""Tile arithmetic: values to codes and scales, and back. Nothing here touches memory.

Each step has a portable form in integer and fp32 arithmetic, which serves sm_80 and the
interpreter, and from sm_89 a form on the GPU's own conversions. They give the same bytes.
"""

import triton
import triton.language as tl

from . import ptx

_MAGNITUDE = tl.constexpr(0x7FFFFFFF)  # also the NaN that every decode returns
_INF = tl.constexpr(0x7F800000)
_SMALLEST_SCALE = tl.constexpr(0x00400000)  # 2^-127, an fp32 subnormal


@triton.jit
def _bits(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True)


@triton.jit
def _float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def widen(values: tl.tensor) -> tl.tensor:
    """bf16, fp16 or fp32 to fp32, exactly."""
    if values.dtype == tl.bfloat16:
        wide = _float(values.to(tl.uint16, bitcast=True).to(tl.int32) << 16)
    else:
        wide = values.to(tl.float32)
    return wide


@triton.jit
def narrow(values: tl.tensor, DTYPE: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """Decoded fp32 values to `DTYPE`, ties to even. A NaN has every bit set but the sign."""
    if ARCH >= 89:
        result = values.to(DTYPE)  # the hardware's products and conversions give that NaN
    else:
        bits = _bits(values)
        is_nan = (bits & _MAGNITUDE) > _INF
        if tl.float32 == DTYPE:
            bits = tl.where(is_nan, _MAGNITUDE, bits)
        elif tl.float16 == DTYPE:
            bits = values.to(tl.float16).to(tl.int16, bitcast=True)
            bits = tl.where(is_nan, 0x7FFF, bits).to(tl.int16)
        else:
            bits = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
            bits = tl.where(is_nan, 0x7FFF, bits).to(tl.int16)
        result = bits.to(DTYPE, bitcast=True)
    return result


@triton.jit
def _amax(blocks: tl.tensor, AXIS: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """Each block's largest magnitude, skipping NaN."""
    if ARCH >= 89:
        amax = tl.maximum(tl.max(tl.abs(blocks), AXIS), 0.0)  # max.f32 drops a NaN operand
    else:
        magnitudes = _bits(blocks) & _MAGNITUDE
        amax = _float(tl.max(tl.where(magnitudes > _INF, 0, magnitudes), AXIS))
    return amax


@triton.jit
def _scale_byte(amax: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """The E8M0 byte of the smallest power of two under which `amax` does not clip."""
    ratio = _bits(amax * (1.0 / ELEMENT.max))
    return tl.where(ratio <= _SMALLEST_SCALE, 0, tl.minimum((ratio + 0x7FFFFF) >> 23, 254))


@triton.jit
def _power_of_two(byte: tl.tensor) -> tl.tensor:
    """2^(byte - 127), for bytes up to 254."""
    return _float(tl.maximum(byte << 23, _SMALLEST_SCALE))


@triton.jit
def _encode(values: tl.tensor, ELEMENT: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """Round fp32 values to element codes: ties to even, saturating."""
    if ARCH >= 89:
        codes = ptx.encode_fp8(values, ELEMENT)
    else:
        DROPPED: tl.constexpr = 23 - ELEMENT.mantissa_bits
        MIN_NORMAL: tl.constexpr = (128 - ELEMENT.bias) << 23
        bits = _bits(values)
        clamped = tl.minimum(tl.abs(values), ELEMENT.max)
        binade = tl.maximum(_bits(clamped) & _INF, MIN_NORMAL)
        # The last bit of `anchor` weighs one step of the element, so the addition rounds to
        # that step and leaves the significand in the sum's low bits.
        anchor = binade + (DROPPED << 23)
        codes = _bits(clamped + _float(anchor)) + ((binade - MIN_NORMAL) >> DROPPED)
        codes |= (bits >> (32 - ELEMENT.bits)) & ELEMENT.sign_bit
        codes = tl.where((bits & _MAGNITUDE) > _INF, ELEMENT.nan_code, codes).to(tl.uint8)
    return codes


@triton.jit
def _decode(codes: tl.tensor, ELEMENT: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """The fp32 value of each element code."""
    if ARCH >= 89:
        values = ptx.decode_fp8(codes, ELEMENT).to(tl.float32)
    else:
        wide = codes.to(tl.int32)
        unsigned = wide & (ELEMENT.sign_bit - 1)
        # In fp32's fields a code is its value, subnormals too, but for the exponent's bias.
        rebias: tl.constexpr = 2.0 ** (127 - ELEMENT.bias)
        bits = _bits(_float(unsigned << (23 - ELEMENT.mantissa_bits)) * rebias)
        bits = tl.where(unsigned > ELEMENT.max_code, _MAGNITUDE, bits)
        if ELEMENT.has_inf:
            bits = tl.where(unsigned == ELEMENT.max_code + 1, _INF, bits)
        values = _float(bits | (wide >> (ELEMENT.bits - 1) << 31))
    return values


@triton.jit
def _as_blocks(tile: tl.tensor, AXIS: tl.constexpr, LENGTH: tl.constexpr) -> tl.tensor:
    """Split `AXIS` of a tile in two, so that each block lies along axis `AXIS + 1`."""
    if AXIS == 0:
        blocks = tl.reshape(tile, (tile.shape[0] // LENGTH, LENGTH, tile.shape[1]))
    else:
        blocks = tl.reshape(tile, (tile.shape[0], tile.shape[1] // LENGTH, LENGTH))
    return blocks


@triton.jit
def quantize_tile(
    tile: tl.tensor, AXIS: tl.constexpr, FORMAT: tl.constexpr, ARCH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Codes in the shape of the fp32 `tile`, and a scale byte for each block along `AXIS`."""
    ELEMENT: tl.constexpr = FORMAT.element
    blocks = _as_blocks(tile, AXIS, FORMAT.block_length)
    scales = _scale_byte(_amax(blocks, AXIS + 1, ARCH), ELEMENT)
    scaled = blocks * tl.expand_dims(_power_of_two(254 - scales), AXIS + 1)
    return tl.reshape(_encode(scaled, ELEMENT, ARCH), tile.shape), scales.to(tl.uint8)


@triton.jit
def dequantize_tile(
    codes: tl.tensor,
    scales: tl.tensor,
    AXIS: tl.constexpr,
    FORMAT: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """The fp32 values of what `quantize_tile` returns."""
    ELEMENT: tl.constexpr = FORMAT.element
    blocks = _as_blocks(_decode(codes, ELEMENT, ARCH), AXIS, FORMAT.block_length)
    byte = scales.to(tl.int32)
    factors = _float(tl.where(byte == 255, _MAGNITUDE, _bits(_power_of_two(byte))))
    return tl.reshape(blocks * tl.expand_dims(factors, AXIS + 1), codes.shape)

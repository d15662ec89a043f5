"""Finds the scales of a tile's blocks, and applies them. Nothing here touches memory.

Blocks scale in one of three ways: by E8M0, by E4M3 under a tensor scale, or by fp32. Each way gives
the factors that encode and the scales that are stored. A tile has them for each line of each block,
even where a square shares them, or just once if the tensor is a single block.
"""

import torch
import triton
import triton.language as tl

from ...formats import E4M3, TENSOR_RANGE, Format
from .. import ptx
from . import codec
from .codec import INF, MAGNITUDE, bits_of, float_of

_SMALLEST_SCALE = tl.constexpr(0x00400000)  # 2^-127, an fp32 subnormal
_FMAX = tl.constexpr(torch.finfo(torch.float32).max)
_E4M3 = tl.constexpr(E4M3)


@triton.constexpr_function
def within(length: int, side: int) -> int:
    """How much of a block's `length` lies in a tile's `side`."""
    return min(length or side, side)


@triton.constexpr_function
def _divides_without_branch(format: Format, arch: int) -> bool:
    """Those divisions are known to be exact only for NVFP4's usual range."""
    return arch >= 89 and format.tensor_range == TENSOR_RANGE


@triton.jit
def as_blocks(tile: tl.tensor, AXIS: tl.constexpr, LENGTH: tl.constexpr) -> tl.tensor:
    """Split `AXIS` of a tile in two, so that each block lies along axis `AXIS + 1`."""
    SIDE: tl.constexpr = within(LENGTH, tile.shape[AXIS])
    if AXIS == 0:
        blocks = tl.reshape(tile, (tile.shape[0] // SIDE, SIDE, tile.shape[1]))
    else:
        blocks = tl.reshape(tile, (tile.shape[0], tile.shape[1] // SIDE, SIDE))
    return blocks


@triton.jit
def spread(factors: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Each block's factor, in a shape that meets its elements."""
    return tl.expand_dims(factors, AXIS + 1) if len(factors.shape) else factors


@triton.jit
def _maximum_or_nan(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.maximum(first, second, tl.PropagateNan.ALL)


@triton.jit
def largest(
    values: tl.tensor, AXIS: tl.constexpr, SKIPS_NAN: tl.constexpr, ARCH: tl.constexpr
) -> tl.tensor:
    """The largest magnitude along an axis, or zero."""
    if ARCH < 89:
        magnitudes = bits_of(values) & MAGNITUDE
        if SKIPS_NAN:
            magnitudes = tl.where(magnitudes > INF, 0, magnitudes)
        amax = float_of(tl.max(magnitudes, AXIS))
    elif SKIPS_NAN:
        amax = tl.maximum(tl.max(tl.abs(values), AXIS), 0.0)  # max.f32 drops a NaN operand
    else:
        amax = tl.reduce(tl.abs(values), AXIS, _maximum_or_nan)
    return amax


@triton.jit
def _by_load(blocks: tl.tensor) -> tl.tensor:
    """Triton finds a run's maximum twice, with its two loads in either order. Taken load by load,
    the copies are the same code, and LLVM keeps one."""
    return tl.reshape(blocks, (blocks.shape[0], blocks.shape[1], 2, blocks.shape[2] // 2))


@triton.jit
def _maxima_of_pairs(blocks: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Compares bf16 two at a time, in the words in which they were loaded."""
    SHAPE: tl.constexpr = blocks.shape[0], blocks.shape[1], blocks.shape[2] // 2, 2
    even, odd = tl.split(tl.reshape(blocks.to(tl.uint32, bitcast=True), SHAPE))
    words = (even >> 16 | odd & 0xFFFF0000).to(tl.int32)
    if AXIS == 1:
        if blocks.shape[2] == 16:
            words = tl.reduce(_by_load(words), 3, ptx.largest_of_pairs)
        words = tl.reduce(words, 2, ptx.largest_of_pairs)
        bits = ptx.largest_of_pairs(words, words << 16)
    else:
        words = tl.reduce(words, 1, ptx.largest_of_pairs)
        bits = tl.interleave(words << 16, words)
    return float_of(bits & 0x7FFF0000)


@triton.jit
def block_maxima(
    blocks: tl.tensor,
    AXIS: tl.constexpr,
    FORMAT: tl.constexpr,
    ARCH: tl.constexpr,
    OF_BF16: tl.constexpr = False,
    ANY_ORDER: tl.constexpr = False,
) -> tl.tensor:
    """A NaN wins unless the element type can hold it."""
    IS_ONE_SQUARE: tl.constexpr = ANY_ORDER and blocks.numel == FORMAT.block_lines**2
    if IS_ONE_SQUARE:  # threads then exchange one maximum each, and not one for each line
        SHAPE: tl.constexpr = blocks.shape[0], blocks.shape[2 - AXIS]
        amax = tl.full(SHAPE, largest(blocks, None, FORMAT.element.has_nan, ARCH), tl.float32)
    elif OF_BF16 and ARCH >= 89 and not FORMAT.element.has_nan:
        amax = _maxima_of_pairs(blocks, AXIS)
    else:
        if AXIS == 1 and FORMAT.block_length == 16:
            blocks = largest(_by_load(blocks), 3, FORMAT.element.has_nan, ARCH)
        amax = largest(blocks, AXIS + 1, FORMAT.element.has_nan, ARCH)
    if FORMAT.block_lines > 1 and not IS_ONE_SQUARE:
        lines = as_blocks(bits_of(amax) & MAGNITUDE, 1 - AXIS, FORMAT.block_lines)
        squares = tl.broadcast_to(tl.max(lines, 2 - AXIS, keep_dims=True), lines.shape)
        amax = float_of(tl.reshape(squares, amax.shape))
    return amax


@triton.jit
def inf_to_nan(values: tl.tensor) -> tl.tensor:
    """In one instruction. Zeros keep their sign."""
    return tl.fma(values, 0.0, values)


@triton.jit
def _nan_where(condition: tl.tensor, values: tl.tensor) -> tl.tensor:
    return float_of(tl.where(condition, MAGNITUDE, bits_of(values)))


@triton.jit
def power_of_two(byte: tl.tensor) -> tl.tensor:
    """2^(byte - 127), for bytes up to 254."""
    return float_of(tl.maximum(byte << 23, _SMALLEST_SCALE))


@triton.jit
def by_e8m0(
    amax: tl.tensor, FORMAT: tl.constexpr, ARCH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    ELEMENT: tl.constexpr = FORMAT.element
    if FORMAT.scale_rule != "up":
        HALF_STEP: tl.constexpr = (FORMAT.scale_rule == "even") << (22 - ELEMENT.mantissa_bits)
        exponent = ((bits_of(amax) + HALF_STEP) >> 23) - ELEMENT.max_exponent
        byte = tl.where(bits_of(amax) == INF, 254, tl.maximum(exponent, 0))
    elif ARCH >= 100:
        byte = ptx.round_up_to_e8m0(amax * (1.0 / ELEMENT.max))
    else:
        ratio = bits_of(amax * (1.0 / ELEMENT.max))
        byte = tl.where(ratio <= _SMALLEST_SCALE, 0, tl.minimum((ratio + 0x7FFFFF) >> 23, 254))
    factors = power_of_two(254 - byte)
    if not ELEMENT.has_nan:  # so the scale says it, and a NaN factor makes every code zero
        lost = codec.is_nan(amax)
        factors, byte = _nan_where(lost, factors), tl.where(lost, 255, byte)
    return factors, byte.to(tl.uint8)


@triton.jit
def tensor_scale(amax: tl.tensor, FORMAT: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    if _divides_without_branch(FORMAT, ARCH):
        scale = ptx.divide(amax, FORMAT.tensor_range)
    else:
        scale = tl.div_rn(amax, FORMAT.tensor_range)
    return _nan_where(~codec.is_finite(amax), scale)


@triton.jit
def e4m3_value(scales: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    SCALE: tl.constexpr = _E4M3.value
    values = ptx.decode_scale(scales) if ARCH >= 89 else codec.decode(scales, SCALE, ARCH)
    return values.to(tl.float32)


@triton.jit
def tensor_factors(
    amax: tl.tensor, FORMAT: tl.constexpr, ARCH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """What takes the tensor's `amax` to the largest code under the largest E4M3 scale, and its
    reciprocal. A division's branch would keep ptxas from moving loads and other work across it."""
    if _divides_without_branch(FORMAT, ARCH):
        quotient = ptx.divide_constant(FORMAT.tensor_range, amax)
    else:
        quotient = tl.div_rn(FORMAT.tensor_range, amax)
    encoding = tl.where(amax == 0, 1.0, tl.minimum(quotient, _FMAX))  # drops a NaN
    encoding = _nan_where(~codec.is_finite(amax), encoding)
    return encoding, ptx.full_reciprocal(encoding) if ARCH >= 89 else tl.div_rn(1.0, encoding)


@triton.jit
def e4m3_factors(
    scales: tl.tensor, decoding: tl.tensor, FORMAT: tl.constexpr, ARCH: tl.constexpr
) -> tl.tensor:
    steps = codec.multiply(e4m3_value(scales, ARCH), decoding, ARCH)
    if _divides_without_branch(FORMAT, ARCH):
        # This takes every subnormal whose reciprocal is finite into the normal range.
        lift = tl.where(decoding < 1, 4.0, 1.0)
        lifted = ptx.reciprocal(codec.multiply(steps, lift, ARCH))
        factors = tl.minimum(codec.multiply(lifted, lift, ARCH), _FMAX)  # drops a NaN
    else:
        factors = tl.minimum(tl.div_rn(1.0, steps), _FMAX)
    return codec.fma(steps, 0.0, factors, ARCH)  # NaN where the scale is


@triton.jit
def _nearest_e4m3(
    wanted: tl.tensor, decoding: tl.tensor, FORMAT: tl.constexpr, ARCH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    SCALE: tl.constexpr = _E4M3.value
    scales = ptx.encode_scale(wanted) if ARCH >= 89 else codec.encode(wanted, None, SCALE, ARCH)
    return e4m3_factors(scales, decoding, FORMAT, ARCH), scales.to(tl.uint8)


@triton.jit
def add_in_order(total: tl.tensor, terms: tl.tensor) -> tl.tensor:
    """`terms` are `[rows, columns, n]`."""
    if terms.shape[2] == 1:
        total += tl.reshape(terms, total.shape)
    else:
        halves = tl.reshape(terms, (terms.shape[0], terms.shape[1], 2, terms.shape[2] // 2))
        first, second = tl.split(tl.permute(halves, (0, 1, 3, 2)))
        total = add_in_order(add_in_order(total, first), second)
    return total


@triton.jit
def _sum_of_square(sums: tl.tensor, AXIS: tl.constexpr, SIDE: tl.constexpr) -> tl.tensor:
    """Each line gets the sum of its square's lines, whose two halves are added again and again."""
    STEP: tl.constexpr = sums.shape[1] if AXIS == 1 else 1  # from one line's sum to the next
    SQUARES: tl.constexpr = sums.shape[0] * sums.shape[1] // (SIDE * STEP)
    tl.static_assert(SIDE == 16)
    total = sums
    for level in tl.static_range(1, 5):
        total = tl.sum(tl.reshape(total, (SQUARES, 2, (SIDE >> level) * STEP)), 1, keep_dims=True)
    return tl.reshape(tl.broadcast_to(total, (SQUARES, SIDE, STEP)), sums.shape)


@triton.jit
def _error(
    blocks: tl.tensor,
    factors: tl.tensor,
    scales: tl.tensor,
    amax: tl.tensor,
    encoding: tl.tensor,
    AXIS: tl.constexpr,
    FORMAT: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """Each block's sum of errors, with every rounding where Transformer Engine has it."""
    ELEMENT: tl.constexpr = FORMAT.element
    values = codec.nearest_value(tl.abs(blocks) * spread(factors, AXIS), ELEMENT)
    values *= spread(e4m3_value(scales, ARCH), AXIS)  # exact, so a sum may follow
    if FORMAT.scales_errors:
        errors = values - codec.product(tl.abs(blocks), spread(encoding, AXIS), ARCH)
    else:
        values = codec.product(values, spread(amax, AXIS), ARCH)
        if _divides_without_branch(FORMAT, ARCH):
            quotients = ptx.divide(values, FORMAT.tensor_range)
        else:  # a division of zero would take the slow path, and hold up its whole warp
            quotients = tl.div_rn(tl.where(values == 0, 1.0, values), FORMAT.tensor_range)
            quotients = tl.where(values == 0, 0.0, quotients)
        errors = quotients - tl.abs(blocks)
    errors = codec.product(errors, errors, ARCH) if FORMAT.squares_errors else tl.abs(errors)
    if AXIS == 0:
        errors = tl.permute(errors, (0, 2, 1))
    total = add_in_order(tl.full(scales.shape, 0, tl.float32), errors)
    total = tl.minimum(total, float("inf"))  # an overflow must lose, where it gave a NaN too
    if FORMAT.block_lines > 1:
        total = _sum_of_square(total, AXIS, FORMAT.block_lines)
    return total


@triton.jit
def by_e4m3(
    blocks: tl.tensor,
    block_amax: tl.tensor,
    amax: tl.tensor,
    AXIS: tl.constexpr,
    FORMAT: tl.constexpr,
    ARCH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    ELEMENT: tl.constexpr = FORMAT.element
    # An Inf in the block or in `amax` goes the way of a NaN: into the scale, with zeros for codes.
    block_amax = inf_to_nan(block_amax)
    encoding, decoding = tensor_factors(amax, FORMAT, ARCH)
    if FORMAT.is_four_over_six:
        wanted = tl.div_rn(block_amax, ELEMENT.max) * encoding
        factors, scales = _nearest_e4m3(wanted, decoding, FORMAT, ARCH)
        error = _error(blocks, factors, scales, amax, encoding, AXIS, FORMAT, ARCH)
        to_four, larger = _nearest_e4m3(wanted * 1.5, decoding, FORMAT, ARCH)
        better = _error(blocks, to_four, larger, amax, encoding, AXIS, FORMAT, ARCH) < error
        factors, scales = tl.where(better, to_four, factors), tl.where(better, larger, scales)
    else:
        wanted = codec.multiply(block_amax, encoding * (1.0 / ELEMENT.max), ARCH)
        factors, scales = _nearest_e4m3(wanted, decoding, FORMAT, ARCH)
    return factors, scales


@triton.jit
def by_fp32(
    amax: tl.tensor, FORMAT: tl.constexpr, CAP: tl.constexpr, min_amax: tl.tensor = None
) -> tuple[tl.tensor, tl.tensor]:
    ELEMENT: tl.constexpr = FORMAT.element
    if min_amax is not None:
        amax = tl.where((amax < min_amax) & codec.is_finite(min_amax), min_amax, amax)
    # A maximum below all values of fp16 would need that dtype's cap.
    if FORMAT.scale_rule == "pow2" and min_amax is None:
        # The exponent of the quotient max / amax, by comparing their mantissas.
        MANTISSA: tl.constexpr = (ELEMENT.max_code << (23 - ELEMENT.mantissa_bits)) & 0x7FFFFF
        byte = ((bits_of(amax) + (0x7FFFFF - MANTISSA)) >> 23) - ELEMENT.max_exponent
        byte = tl.where(amax == 0, 127, tl.maximum(byte, 0))
        factors, scales = float_of((254 - byte) << 23), power_of_two(byte)
    else:
        factors = tl.where(amax == 0, 1.0, tl.div_rn(ELEMENT.max, amax))
        factors = tl.where(bits_of(factors) == INF, CAP, factors)
        if FORMAT.scale_rule == "pow2":
            factors = float_of(bits_of(factors) & INF)
        scales = tl.div_rn(1.0, factors)
    if FORMAT.is_one_block:  # only a given maximum can be so
        lost = ~codec.is_finite(amax)
        factors, scales = _nan_where(lost, factors), _nan_where(lost, scales)
    return factors, scales


@triton.jit
def scale_tile(
    tile: tl.tensor,
    amax: tl.tensor,
    scale: tl.tensor,
    AXIS: tl.constexpr,
    FORMAT: tl.constexpr,
    CAP: tl.constexpr,
    OF_BF16: tl.constexpr,
    ANY_ORDER: tl.constexpr,
    ARCH: tl.constexpr,
    min_amax: tl.tensor = None,
) -> tuple[tl.tensor, tl.tensor]:
    """The fp32 `tile` in the element's range, and the scales of its blocks along `AXIS`.

    The `amax` of the tensor or of each line, and an encoding `scale` in its place, may be `None`.
    `CAP` is the format's `scale_cap`, and `OF_BF16` says that every value is a bf16. With
    `ANY_ORDER`, a tile that is one block is reduced in the order that suits Triton.
    """
    blocks = as_blocks(tile, AXIS, FORMAT.block_length)
    if FORMAT.has_byte_scales:
        block_amax = block_maxima(blocks, AXIS, FORMAT, ARCH, OF_BF16)
        if FORMAT.has_tensor_scale:
            factors, scales = by_e4m3(blocks, block_amax, amax, AXIS, FORMAT, ARCH)
        else:
            factors, scales = by_e8m0(block_amax, FORMAT, ARCH)
    else:
        blocks = inf_to_nan(blocks)
        if scale is not None:
            factors, scales = scale, _nan_where(codec.is_nan(scale), tl.div_rn(1.0, scale))
        else:
            if amax is None:
                amax = block_maxima(blocks, AXIS, FORMAT, ARCH, ANY_ORDER=ANY_ORDER)
            factors, scales = by_fp32(amax, FORMAT, CAP, min_amax)
    if FORMAT.element.bits < 8:
        blocks = codec.multiply(blocks, spread(factors, AXIS), ARCH)
    else:  # LLVM pairs these products by itself
        blocks *= spread(factors, AXIS)
    return tl.reshape(blocks, tile.shape), scales


@triton.jit
def unscale_tile(
    tile: tl.tensor,
    scales: tl.tensor,
    whole_scale: tl.tensor,
    AXIS: tl.constexpr,
    FORMAT: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """The inverse of `scale_tile`, with the `tensor_scale` or `None`."""
    if FORMAT.scale_type == "e8m0":
        byte = scales.to(tl.int32)
        scales = _nan_where(byte == 255, power_of_two(byte))
    elif FORMAT.scale_type == "e4m3":
        scales = e4m3_value(scales, ARCH) * whole_scale
    blocks = as_blocks(tile, AXIS, FORMAT.block_length)
    return tl.reshape(codec.product(blocks, spread(scales, AXIS), ARCH), tile.shape)

"""The scale rule "search", as `reference/search.py` states it. Nothing here touches memory.

A thread holds whole blocks, so no error passes between threads.
"""

import triton
import triton.language as tl

from ...formats import E4M3, MAX_IMPORTANCE, Format
from . import codec, scaling
from .scaling import spread

_MAX_IMPORTANCE, _MAX_E4M3_BYTE = tl.constexpr(MAX_IMPORTANCE), tl.constexpr(E4M3.max_code)


@triton.constexpr_function
def _packed_steps(format: Format) -> int:
    """Each step plus 8 in four bits, since a loop that is not unrolled cannot index a tuple."""
    assert len(format.search_steps) < 16 and all(-8 <= step < 8 for step in format.search_steps)
    return sum((step + 8) << 4 * number for number, step in enumerate(format.search_steps))


@triton.constexpr_function
def _step_count(format: Format) -> int:
    return len(format.search_steps)


@triton.jit
def _error(
    magnitudes: tl.tensor,
    exact: tl.tensor,
    importance: tl.tensor,
    encoding: tl.tensor,
    scale: tl.tensor,
    AXIS: tl.constexpr,
    ELEMENT: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    rounded = codec.nearest_value(magnitudes * spread(encoding, AXIS), ELEMENT)
    # A code times a scale is exact, so fusing that product changes nothing.
    differences = tl.fma(rounded, spread(scale, AXIS), -exact)
    errors = codec.product(differences, differences, ARCH)
    if importance is not None:
        errors = codec.product(errors, importance, ARCH)
    if AXIS == 0:
        errors = tl.permute(errors, (0, 2, 1))
    return scaling.add_in_order(tl.full(scale.shape, 0, tl.float32), errors)


@triton.jit
def scale_tile(
    tile: tl.tensor,
    amax: tl.tensor,
    importance: tl.tensor,
    AXIS: tl.constexpr,
    FORMAT: tl.constexpr,
    CAP: tl.constexpr,
    ARCH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """As `scaling.scale_tile`. `importance` has the tile's shape, or is `None`."""
    ELEMENT: tl.constexpr = FORMAT.element
    PLAIN: tl.constexpr = FORMAT.with_default_rule
    blocks = scaling.as_blocks(tile, AXIS, FORMAT.block_length)
    block_amax, magnitudes = scaling.block_maxima(blocks, AXIS, FORMAT, ARCH), tl.abs(blocks)
    if ELEMENT.has_nan:
        magnitudes = tl.where(codec.is_nan(blocks), 0.0, magnitudes)
    if importance is not None:
        importance = scaling.as_blocks(importance, AXIS, FORMAT.block_length)
        importance = tl.where(importance > 0, tl.minimum(importance, _MAX_IMPORTANCE), 0.0)
    if FORMAT.has_tensor_scale:
        factors, scales = scaling.by_e4m3(blocks, block_amax, amax, AXIS, PLAIN, ARCH)
        unit, inverse_unit = scaling.tensor_factors(amax, FORMAT, ARCH)
        tensor_scale = scaling.tensor_scale(amax, FORMAT, ARCH)
    else:
        factors, scales = scaling.by_e8m0(block_amax, PLAIN, ARCH)
        unit = factors
    exact, default = magnitudes * spread(unit, AXIS), scales.to(tl.int32)

    steps = tl.full((), _packed_steps(FORMAT), tl.int64)
    least, best = tl.full(factors.shape, float("inf"), tl.float32), default
    for number in range(_step_count(FORMAT)):
        byte = tl.maximum(default + ((steps >> 4 * number & 15).to(tl.int32) - 8), 0)
        if FORMAT.has_tensor_scale:
            byte = tl.minimum(byte, _MAX_E4M3_BYTE)
            encoding = scaling.e4m3_factors(byte.to(tl.uint8), inverse_unit, FORMAT, ARCH)
            scale = scaling.e4m3_value(byte.to(tl.uint8), ARCH)
            decoding = scale * tensor_scale
        else:
            byte = tl.minimum(byte, 254)
            encoding, decoding = scaling.power_of_two(254 - byte), scaling.power_of_two(byte)
            scale = decoding * unit
        error = _error(magnitudes, exact, importance, encoding, scale, AXIS, ELEMENT, ARCH)
        largest = codec.nearest_value(block_amax * encoding, ELEMENT) * decoding
        better = (error < least) & ((largest <= CAP) | (number == 0))
        least, best = tl.where(better, error, least), tl.where(better, byte, best)
        factors = tl.where(better, encoding, factors)
    return tl.reshape(blocks * spread(factors, AXIS), tile.shape), best.to(tl.uint8)

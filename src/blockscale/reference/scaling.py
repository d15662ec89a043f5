"""The three ways to scale blocks: by E8M0, by E4M3 under a tensor scale, and by fp32.

Blocks are `[lines, blocks, elements]`, and what belongs to a block is `[lines, blocks, 1]`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from ..formats import E4M3, TENSOR_RANGE, Format
from . import codec

_FMAX = torch.finfo(torch.float32).max
#: Turns scaled blocks into codes.
Encode = Callable[[torch.Tensor], torch.Tensor]


def divide(dividend: Any, divisor: Any) -> torch.Tensor:
    """With a number on either side, torch would multiply by a reciprocal."""
    if not isinstance(dividend, torch.Tensor):
        dividend = torch.full_like(divisor, dividend)
    if not isinstance(divisor, torch.Tensor):
        divisor = torch.full_like(dividend, divisor)
    return torch.div(dividend, divisor)


def finite_magnitudes(values: torch.Tensor) -> torch.Tensor:
    return torch.where(values.isfinite(), values.abs(), 0.0)


def block_maxima(magnitudes: torch.Tensor, format: Format) -> torch.Tensor:
    """A NaN wins. Each line of a square gets the maximum of all its lines."""
    padded = F.pad(magnitudes, (0, 1))  # so that an empty line has a maximum too
    maxima, side = padded.amax(dim=2, keepdim=True), format.block_lines
    if side <= 1:
        return maxima
    padded = F.pad(maxima, (0, 0, 0, 0, 0, -len(maxima) % side))
    squares = padded.view(len(padded) // side, side, *maxima.shape[1:]).amax(dim=1)
    return squares.repeat_interleave(side, dim=0)[: len(maxima)]


def by_power_of_two(
    blocks: torch.Tensor, format: Format, encode: Encode
) -> tuple[torch.Tensor, torch.Tensor]:
    """Where the element type has no NaN, the scale keeps it."""
    skipped = blocks.isnan() & format.element.has_nan
    amax = block_maxima(torch.where(skipped, 0.0, blocks.abs()), format)
    lost = amax.isnan()
    scales = codec.encode_scale(torch.where(lost, 0.0, amax), format.element, format.scale_rule)
    codes = encode(blocks * codec.decode_scale(254 - scales))
    return torch.where(lost, 0, codes), torch.where(lost, 255, scales)


def tensor_scale(amax: torch.Tensor, tensor_range: float = TENSOR_RANGE) -> torch.Tensor:
    quotient = torch.where(amax.isfinite(), divide(amax, tensor_range), math.nan)
    return codec.narrow(quotient, torch.float32)


def tensor_encoding(amax: torch.Tensor, tensor_range: float = TENSOR_RANGE) -> torch.Tensor:
    """What takes the tensor's `amax` to the largest code under the largest E4M3 scale."""
    return torch.where(amax == 0, 1.0, divide(tensor_range, amax).clamp(max=_FMAX))


def e4m3_factor(scales: torch.Tensor, encoding: torch.Tensor) -> torch.Tensor:
    """What multiplies the elements under these scale bytes."""
    return divide(1.0, codec.decode(scales, E4M3) * divide(1.0, encoding)).clamp(max=_FMAX)


def _sum_of_square(sums: torch.Tensor, side: int) -> torch.Tensor:
    """Each line gets the sum of its square's lines, whose two halves are added again and again."""
    padded = F.pad(sums, (0, 0, 0, 0, 0, -len(sums) % side))
    squares = padded.view(len(padded) // side, side, *sums.shape[1:])
    while squares.shape[1] > 1:
        squares = torch.add(*squares.chunk(2, dim=1))
    return squares[:, 0].repeat_interleave(side, dim=0)[: len(sums)]


def by_e4m3(
    blocks: torch.Tensor, format: Format, encode: Encode, amax: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """`amax` is the tensor's, or each line's."""
    element, block_amax = format.element, block_maxima(blocks.abs(), format)
    encoding = tensor_encoding(amax, format.tensor_range)

    def under(scale: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        scales = codec.encode(scale, E4M3)
        return encode(blocks * e4m3_factor(scales, encoding)), scales

    def error(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        values = codec.decode(codes, element) * codec.decode(scales, E4M3)
        if format.scales_errors:
            errors = values - blocks * encoding
        else:
            errors = divide(values * amax, format.tensor_range) - blocks
        errors = errors * errors if format.squares_errors else errors.abs()
        terms: tuple[torch.Tensor, ...] = errors.split(1, dim=2)
        sums = functools.reduce(torch.add, terms)  # in the order of the index
        return _sum_of_square(sums, format.block_lines)

    if format.is_four_over_six:
        base = divide(block_amax, element.max) * encoding
        six, four = under(base), under(base * 1.5)
        better = error(*four) < error(*six)
        codes, scales = (torch.where(better, a, b) for a, b in zip(four, six, strict=True))
    else:
        codes, scales = under(block_amax * (encoding * (1 / element.max)))
    lost = ~(block_amax.isfinite() & amax.isfinite())
    return torch.where(lost, 0, codes), torch.where(lost, E4M3.nan_code, scales)


def at_least(amax: torch.Tensor, least: torch.Tensor) -> torch.Tensor:
    """A `least` that is not finite has no effect."""
    return torch.where((amax < least) & least.isfinite(), least, amax)


def encoding_scale(amax: torch.Tensor, format: Format, dtype: torch.dtype) -> torch.Tensor:
    """What takes `amax` to the element's largest value, for input of `dtype`."""
    scale = divide(format.element.max, amax)
    scale = torch.where(scale.isinf(), format.scale_cap(dtype), scale)
    if format.scale_rule == "pow2":
        scale = (scale.view(torch.int32) & 0x7F800000).view(torch.float32)
    return torch.where(amax.isfinite(), torch.where(amax == 0, 1.0, scale), math.nan)


def by_fp32(
    blocks: torch.Tensor, encode: Encode, scale: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    codes = encode(torch.where(blocks.isfinite(), blocks * scale, math.nan))
    return codes, codec.narrow(divide(1.0, scale), torch.float32)

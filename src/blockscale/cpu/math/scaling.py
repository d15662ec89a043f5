"""Block arithmetic on vectors: maxima to scales, and scales to factors. A lane is a block."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from typing_extensions import Self

from ...formats import E4M3, TENSOR_RANGE, Format
from ..simd.control import Variable
from ..simd.vector import Value
from . import codec, weights
from .codec import INF, RAW_INF

_FMAX = torch.finfo(torch.float32).max
_SMALLEST_POWER = 0x00400000  # 2^-127, an fp32 subnormal
_NAN_BYTE = 255

#: Calls its argument with each element of the blocks in turn, and its importance if any.
Elements = Callable[[Callable[[Value, Value | None], None]], None]
#: Applies its argument to the `Elements` of each line of the blocks, and adds up the results.
Lines = Callable[[Callable[[Elements], list[Value]]], list[Value]]


class Ranking(NamedTuple):
    """Raw floats as integers that order as their magnitudes do. The floats that a maximum must
    skip wrap around to below the rank of zero, so leaving them out takes no comparison."""

    dtype: torch.dtype
    #: The largest raw magnitude that counts.
    top: int

    @classmethod
    def of_finite(cls, dtype: torch.dtype) -> Self:
        return cls(dtype, RAW_INF[dtype] - 1)

    @classmethod
    def for_blocks(cls, format: Format, dtype: torch.dtype) -> Self:
        """A byte scale must record an Inf, and also a NaN if the element has no code for one."""
        if not format.has_byte_scales:
            return cls.of_finite(dtype)
        every_nan = (1 << (codec.width(dtype) - 1)) - 1
        return cls(dtype, RAW_INF[dtype] if format.element.has_nan else every_nan)

    @property
    def _zero(self) -> int:
        return (1 << codec.width(self.dtype)) - 2 - 2 * self.top

    def ranks(self, raw: Value) -> Value:
        return (raw << 1) + self._zero

    def magnitude(self, rank: Value) -> Value:
        """In fp32. It is zero for a rank that is skipped."""
        return codec.widen((rank.maximum(self._zero) - self._zero) >> 1, self.dtype)


class Scaling(NamedTuple):
    #: The bits of the scale in memory.
    stored: Value
    #: Multiplies the elements before they are encoded. NaN if the whole block must decode to NaN.
    factor: Value


def power_of_two(byte: Value) -> Value:
    """2^(byte - 127), for bytes up to 254."""
    return (byte << 23).maximum(_SMALLEST_POWER).as_float()


def by_power_of_two(amax: Value, format: Format) -> Scaling:
    element, bits = format.element, amax.as_bits()
    if format.scale_rule == "up":
        ratio = (amax * (1.0 / element.max)).as_bits()
        byte = ((ratio + 0x7FFFFF) >> 23).minimum(254).where(ratio <= _SMALLEST_POWER, 0)
    else:
        half_step = 1 << (22 - element.mantissa_bits) if format.scale_rule == "even" else 0
        exponent = ((bits + half_step) >> 23).maximum(element.max_exponent)
        byte = (exponent - element.max_exponent).where(bits >= INF, 254)
    is_nan = amax.is_nan()
    factor = codec.nan_where(is_nan, power_of_two(254 - byte))
    return Scaling(byte.where(is_nan, _NAN_BYTE).resize(8), factor)


def tensor_scale(amax: Value, tensor_range: float = TENSOR_RANGE) -> Value:
    return codec.nan_where(codec.is_special(amax), amax / tensor_range)


def tensor_encoding(amax: Value, tensor_range: float = TENSOR_RANGE) -> Value:
    """What takes the tensor's `amax` to the largest code under the largest E4M3 scale."""
    return (tensor_range / amax).minimum(_FMAX).where(amax.equals(0.0), 1.0)


def e4m3_factor(scale: Value, encoding: Value) -> Value:
    return (1.0 / (scale * (1.0 / encoding))).minimum(_FMAX)


def by_e4m3(block_amax: Value, format: Format, amax: Value, lines: Lines) -> Scaling:
    """`amax` is that of the tensor, or of each block's line. Only 4over6, which tries two scales,
    reads `lines`."""
    element, encoding = format.element, tensor_encoding(amax, format.tensor_range)

    def factor(scale: Value) -> Value:
        return e4m3_factor(scale, encoding)

    if format.is_four_over_six:
        base = block_amax / element.max * encoding
        six, four = (codec.nearest_magnitude(scale, E4M3) for scale in (base, base * 1.5))
        candidates = [(six, factor(six)), (four, factor(four))]
        errors = lines(lambda elements: _errors(candidates, format, amax, encoding, elements))
        scale = six.where(errors[1] < errors[0], four)
    else:
        scale = codec.nearest_magnitude(block_amax * (encoding * (1 / element.max)), E4M3)
    is_nan = codec.is_special(block_amax) | codec.is_special(amax)
    stored = codec.encode(codec.nan_where(is_nan, scale), E4M3)
    return Scaling(stored, codec.nan_where(is_nan, factor(scale)))


def _errors(
    candidates: list[tuple[Value, Value]],
    format: Format,
    amax: Value,
    encoding: Value,
    elements: Elements,
) -> list[Value]:
    """The error under each scale and its factor, summed in the order of the index."""
    sums = [Variable(scale.like(0.0)) for scale, _ in candidates]

    def add(values: Value, _: Value | None) -> None:
        exact = codec.magnitude(values)
        for total, (scale, factor) in zip(sums, candidates, strict=True):
            decoded = codec.nearest_magnitude(exact * factor, format.element) * scale
            if format.scales_errors:
                error = decoded - exact * encoding
            else:
                error = decoded * amax / format.tensor_range - exact
            error = error * error if format.squares_errors else codec.magnitude(error)
            total.set(total.get() + error)

    elements(add)
    return [total.get() for total in sums]


def at_least(amax: Value, least: Value) -> Value:
    """A `least` that is not finite has no effect."""
    return amax.maximum(least.where(codec.is_special(least), 0.0))


def encoding_scale(amax: Value, format: Format, cap: Value) -> Value:
    """What takes `amax` to the element's largest value. `cap` replaces one that overflows."""
    scale = format.element.max / amax
    scale = scale.where(scale > _FMAX, cap)
    if format.scale_rule == "pow2":
        scale = (scale.as_bits() & INF).as_float()
    return codec.nan_where(codec.is_special(amax), scale.where(amax.equals(0.0), 1.0))


def by_fp32(scale: Value) -> Scaling:
    return Scaling(codec.narrow(1.0 / scale, torch.float32), scale)


def decoding_factor(stored: Value, scale_type: str, tensor_scale: Value | None) -> Value:
    if scale_type == "e8m0":
        byte = stored.resize(32)
        return codec.nan_where(byte.equals(_NAN_BYTE), power_of_two(byte))
    if tensor_scale is not None:
        return weights.decode(stored, E4M3) * tensor_scale
    return stored.as_float()

"""Encodes FP4 and FP6 straight to packed codes, from sm_89. Nothing here touches memory.

`codec.encode` gives the same codes one by one, and then each must be shifted into its place. Here
they stay together as the conversions give them, and are moved and masked four or eight at a time.
"""

import triton
import triton.language as tl

from ...formats import E4M3
from .. import ptx
from ..ptx import Several
from . import codec, pairs
from .codec import Noise

_E4M3 = tl.constexpr(E4M3)
_LOW_NIBBLES = tl.constexpr(0x0F0F0F0F)
#: E2M1's largest code in both halves of a word, where the top of `codec.with_noise` has it.
_SEVENS = tl.constexpr(0x01C001C0)


@triton.jit
def even_and_odd(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Of the columns."""
    return tl.split(tl.reshape(values, (values.shape[0], values.shape[1] // 2, 2)))  # type: ignore[no-any-return]


@triton.jit
def fours(values: tl.tensor) -> "Several":
    """The first, second, third and fourth of every four columns."""
    even, odd = even_and_odd(values)
    a, c = even_and_odd(even)
    b, d = even_and_odd(odd)
    return a, b, c, d


@triton.jit
def _sign_bytes(values: tl.tensor) -> tl.tensor:
    """For every four columns a word, with eight copies of each sign."""
    a, b, c, d = fours(codec.bits_of(values))
    low, high = ptx.permute_bytes(a, b, 0xFB), ptx.permute_bytes(c, d, 0xFB)
    return ptx.permute_bytes(low, high, pairs.LOW_HALVES)


@triton.jit
def _signed(magnitudes: tl.tensor, values: tl.tensor) -> tl.tensor:
    """Words of eight E2M1, whose sign bits mean nothing, under the signs of `values`."""
    even, odd = even_and_odd(values)
    signs = ptx.merge_bits(_sign_bytes(even), _sign_bytes(odd), _LOW_NIBBLES)
    return ptx.merge_bits(magnitudes, signs, 0x77777777)


@triton.jit
def _nearest_e2m1(values: tl.tensor) -> tl.tensor:
    """The magnitudes alone. Once rounded and divided by 64, they lie in bits 2 to 4 of E4M3.

    A sum with an anchor rounds to the anchor's last bit. This line passes a power of two at 0.175,
    1.775 and 4.975, so that bit weighs 1/4, 1/2, 1 and 2. Where E2M1's step is larger, dropping the
    extra bit corrects the result: 0.25 becomes 0, and 5 becomes 4. At a tie the anchor is even.
    """
    clamped = tl.minimum(tl.abs(values), 6.0, tl.PropagateNan.ALL)
    anchor = tl.fma(clamped, 40 * 2.0**10, 57 * 2.0**10)
    even, odd = even_and_odd(ptx.saturate(anchor - tl.fma(clamped, -(2.0**-6), anchor)))
    FP8: tl.constexpr = _E4M3.value
    low, high = ptx.encode_word(fours(even), FP8), ptx.encode_word(fours(odd), FP8)
    return ptx.merge_bits(low >> 2, high << 2, _LOW_NIBBLES)


@triton.jit
def _clamped_pairs(fixed_point: tl.tensor) -> tl.tensor:
    low, high = even_and_odd(fixed_point)
    pair = ptx.permute_bytes(low, high, pairs.HIGH_HALVES)
    return ptx.least_of_pairs(pair, tl.full((), _SEVENS, tl.int32))


@triton.jit
def _stochastic_e2m1(values: tl.tensor, noise: "Noise", ELEMENT: tl.constexpr) -> tl.tensor:
    """The magnitudes alone. Codes i and i + 4 are clamped and moved as a pair."""
    a, b, c, d = fours(codec.with_noise(tl.abs(values), noise, ELEMENT, 89))
    low = ptx.merge_bits(_clamped_pairs(a), _clamped_pairs(b) << 4, _SEVENS)
    high = ptx.merge_bits(_clamped_pairs(c), _clamped_pairs(d) << 4, _SEVENS)
    return ptx.merge_bits(low >> 6, high << 2, 0x00FF00FF)


@triton.jit
def _close_gaps(codes: tl.tensor) -> tl.tensor:
    """Four FP6 codes, from a byte each to 24 bits."""
    codes = ptx.merge_bits(codes, codes >> 2, 0x003F003F)
    return ptx.merge_bits(codes, codes >> 4, 0xFFF)


@triton.jit
def _rounded_by_noise(
    values: tl.tensor, noise: "Noise", ELEMENT: tl.constexpr, ARCH: tl.constexpr
) -> tl.tensor:
    """As `codec.with_noise`, but values again, whose signs and saturation are the conversion's."""
    REBIAS: tl.constexpr = 2.0 ** (127 - ELEMENT.bias)
    fixed_point = codec.bits_of(codec.multiply(values, 1 / REBIAS, ARCH))
    steps = codec.add_noise(fixed_point, noise, ELEMENT, ARCH) & -1 << 23 - ELEMENT.mantissa_bits
    return codec.multiply(codec.float_of(steps), REBIAS, ARCH)


@triton.jit
def _on_blackwell(
    values: tl.tensor,
    noise: "Noise",
    IN_BLOCKS: tl.constexpr,
    ELEMENT: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """Its conversions take a NaN to the largest code, where zero is wanted."""
    if not IN_BLOCKS:
        values = ptx.nan_to_zero(values)
    rounded = values if noise is None else _rounded_by_noise(values, noise, ELEMENT, ARCH)
    if ELEMENT.bits == 6:
        words, first = _close_gaps(ptx.encode_word(fours(rounded), ELEMENT)), fours(values)[0]
    else:
        even, odd = even_and_odd(rounded)
        words = ptx.encode_eight_e2m1(fours(even), fours(odd))
        first = fours(even_and_odd(values)[0])[0]
    return tl.where(first != first, 0, words) if IN_BLOCKS else words


@triton.constexpr_function
def width(bits: int) -> int:
    """The bits that `encode` fills of each word: eight codes of FP4, or four of FP6."""
    return 32 if bits == 4 else 24


@triton.jit
def encode(
    values: tl.tensor,
    noise: "Noise",
    IN_BLOCKS: tl.constexpr,
    ELEMENT: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """Products to words of neighbouring codes along each row. `noise` is for FP4 alone.

    `IN_BLOCKS` says that a word lies in one block, whose products are all NaN if one is.
    """
    if ARCH >= 100:
        words = _on_blackwell(values, noise, IN_BLOCKS, ELEMENT, ARCH)
    elif noise is not None:
        words = _signed(_stochastic_e2m1(values, noise, ELEMENT), values)
    elif ELEMENT.bits == 6:
        words = _close_gaps(ptx.encode_fp6_word(fours(ptx.shrink_to_fp8(values, ELEMENT)), ELEMENT))
    else:
        words = _signed(_nearest_e2m1(values), values)
    return words

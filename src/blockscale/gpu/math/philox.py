"""The random bits of stochastic rounding, which depend on an element's index and on no tiling."""

import triton
import triton.language as tl

from ...formats import PHILOX_KEY_STEPS, PHILOX_MULTIPLIERS, PHILOX_ROUNDS
from .. import ptx
from .codec import Noise
from .pairs import INTERPRETED

_ROUNDS = tl.constexpr(PHILOX_ROUNDS)
_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = map(tl.constexpr, PHILOX_MULTIPLIERS)
_LOW_STEP, _HIGH_STEP = map(tl.constexpr, PHILOX_KEY_STEPS)

Words = tuple[tl.tensor, ...]


@triton.jit
def _multiply(words: tl.tensor, FACTOR: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if INTERPRETED:
        product = words.to(tl.uint64) * FACTOR
        low, high = product.to(tl.uint32), (product >> 32).to(tl.uint32)
    else:
        low, high = ptx.multiply_wide(words, FACTOR)
    return low, high


@triton.jit
def _philox(seed: tl.tensor, index: tl.tensor, RESULT: tl.constexpr) -> "Words":
    """Triton's own takes each half of a product by itself, in twice the multiplications."""
    low, high = seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
    a, b = index.to(tl.uint32), (index >> 32).to(tl.uint32)
    c, d = tl.full(a.shape, RESULT, tl.uint32), tl.full(a.shape, 0, tl.uint32)
    for _ in tl.static_range(_ROUNDS):
        first, second = _multiply(a, _FIRST_MULTIPLIER), _multiply(c, _SECOND_MULTIPLIER)
        a, b, c, d = second[1] ^ b ^ low, second[0], first[1] ^ d ^ high, first[0]
        low, high = low + _LOW_STEP, high + _HIGH_STEP
    return a, b, c, d


@triton.jit
def _pick(words: "Words", field: tl.tensor) -> tl.tensor:
    low = tl.where(field & 2 == 0, words[0], words[1])
    return tl.where(field & 4 == 0, low, tl.where(field & 2 == 0, words[2], words[3]))


@triton.jit
def flat_words(
    seed: tl.tensor, start: tl.tensor, COUNT: tl.constexpr, STREAM: tl.constexpr
) -> tl.tensor:
    """32 bits for each of `COUNT` elements from `start`, which is a multiple of 4."""
    a, b, c, d = _philox(seed, (start >> 2) + tl.arange(0, COUNT // 4), STREAM)
    # So a thread draws the bits of the four neighbours that it stores.
    return tl.interleave(tl.interleave(a, c), tl.interleave(b, d)).to(tl.int32)


@triton.jit
def noise(
    seed: tl.tensor, counters: tl.tensor, first_fields: tl.tensor, RESULT: tl.constexpr
) -> "Noise":
    """For each element of runs of 8 along a tile's rows. A run begins at one of the 8
    fields of its counter and goes on into the next, unless `first_fields` is `None` for all 0."""
    counter, field = counters[:, :, None], tl.arange(0, 8)[None, None, :]
    if first_fields is not None:
        field += first_fields[:, :, None]
    word = _pick(_philox(seed, counter, RESULT), field)
    if first_fields is not None:
        word = tl.where(field < 8, word, _pick(_philox(seed, counter + 1, RESULT), field))
    SHAPE: tl.constexpr = (counters.shape[0], 8 * counters.shape[1])
    halves = tl.broadcast_to(field & 1, word.shape)
    return tl.reshape(word.to(tl.int32), SHAPE), tl.reshape(halves, SHAPE)

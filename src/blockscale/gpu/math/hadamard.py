"""The 16-point random Hadamard transform of a tile, along either axis."""

import triton
import triton.language as tl

from ...formats import HADAMARD_POINTS
from . import codec

_POINTS = tl.constexpr(HADAMARD_POINTS)


@triton.jit
def _butterflies(tile: tl.tensor, AXIS: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """A value's partner is the sum of their bits less its own. Within a thread that compiles to
    nothing, and between threads to one shuffle, so no layout is forced on the tile."""
    ROWS: tl.constexpr = tile.shape[0]
    COLUMNS: tl.constexpr = tile.shape[1]
    signs = (1.0 - 2.0 * tl.arange(0, 2))[None, :, None]
    for stage in tl.static_range(4):
        pairs = tl.reshape(
            tile,
            (
                (ROWS * COLUMNS if AXIS == 1 else ROWS) >> (stage + 1),
                2,
                (1 if AXIS == 1 else COLUMNS) << stage,
            ),
        )
        bits = codec.bits_of(pairs)
        partners = codec.float_of(tl.sum(bits, 1, keep_dims=True) - bits)
        tile = tl.reshape(codec.fma(pairs, signs, partners, ARCH), (ROWS, COLUMNS))
    return tile


@triton.jit
def _with_signs(
    tile: tl.tensor, AXIS: tl.constexpr, SIGNS: tl.constexpr, ARCH: tl.constexpr
) -> tl.tensor:
    signs = tl.where(
        (tl.full((), SIGNS, tl.int32) >> tl.arange(0, tile.shape[AXIS]) % _POINTS) & 1 == 1,
        -1.0,
        1.0,
    )
    return codec.multiply(tile, tl.expand_dims(signs, 1 - AXIS), ARCH)  # exact, so a sum may follow


@triton.jit
def _quarter(tile: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """With no negative zero."""
    return codec.product(tile, tl.full((), 0.25, tl.float32), ARCH) + 0.0


@triton.jit
def forward(
    tile: tl.tensor, BLOCKING: tl.constexpr, DTYPE: tl.constexpr, ARCH: tl.constexpr
) -> tl.tensor:
    """Input of `DTYPE` bf16 is rounded to bf16 again, as in Transformer Engine."""
    AXIS: tl.constexpr = BLOCKING.axis
    tile = _butterflies(_with_signs(tile, AXIS, BLOCKING.signs, ARCH), AXIS, ARCH)
    # Only from fp32 input can the product underflow, and so need a rounding of its own.
    tile = _quarter(tile, ARCH) if tl.float32 == DTYPE else codec.fma(tile, 0.25, 0.0, ARCH)
    return codec.rounded(tile, DTYPE, ARCH) if tl.bfloat16 == DTYPE else tile


@triton.jit
def inverse(tile: tl.tensor, BLOCKING: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    AXIS: tl.constexpr = BLOCKING.axis
    return _quarter(_with_signs(_butterflies(tile, AXIS, ARCH), AXIS, BLOCKING.signs, ARCH), ARCH)

"""Steps between the fp32 that an optimizer's rule works on, and the forms that are stored."""

import torch

from ...jobs.multi_tensor import UPDATE_STREAM
from ..math import codec
from ..runtime.operands import Panel, Rows
from ..simd.control import Count, for_vectors
from ..simd.vector import Value
from ..steps import philox

_BF16_INF = codec.RAW_INF[torch.bfloat16]
#: A NaN that the carry of a remainder cannot turn into a number.
_QUIET_NAN = 0x7FC00000


def widen(dtype: torch.dtype, *, panel: Panel, stored: Rows, wide: Rows) -> None:
    def each_vector(column: Value, count: Count) -> None:
        wide.store(0, column, codec.widen(stored.load(0, column, 16, count), dtype).as_bits())

    for_vectors(panel.columns, each_vector)


def narrow(dtype: torch.dtype, *, panel: Panel, wide: Rows, stored: Rows) -> None:
    def each_vector(column: Value, count: Count) -> None:
        values = wide.load(0, column, 32, count).as_float()
        stored.store(0, column, codec.narrow(values, dtype), count)

    for_vectors(panel.columns, each_vector)


def draw_words(*, panel: Panel, seed: Value, noise: Rows) -> None:
    """32 random bits for each element. `noise` needs the room after it that `philox` asks for."""
    halves = panel._replace(column=panel.column * 2, columns=panel.columns * 2)
    zero, stream = seed.like(0), seed.like(UPDATE_STREAM)
    philox.draw(panel=halves, columns=zero, seed=seed, result=stream, origin=zero, target=noise)


def narrow_by_noise(*, panel: Panel, wide: Rows, noise: Rows, mask: Value, stored: Rows) -> None:
    """To bf16, stochastically. The halves of a random word that `mask` keeps are joined by xor."""

    def each_vector(column: Value, count: Count) -> None:
        bits, word = wide.load(0, column, 32), noise.load(0, column, 32) & mask.resize(32)
        rounded = (bits + ((word ^ (word >> 16)) & 0xFFFF)) >> 16
        stored.store(0, column, rounded.where(bits.as_float().is_nan(), 0x7FFF).resize(16), count)

    for_vectors(panel.columns, each_vector)


def follow_param(dtype: torch.dtype, *, panel: Panel, param: Rows, master: Rows) -> None:
    """Put the parameter into its master wherever it is not what the last step stored."""

    def each_vector(column: Value, count: Count) -> None:
        raw, bits = (
            param.load(0, column, codec.width(dtype), count),
            master.load(0, column, 32, count),
        )
        is_kept = codec.narrow(bits.as_float(), dtype).equals(raw)
        master.store(0, column, codec.widen(raw, dtype).as_bits().where(is_kept, bits), count)

    for_vectors(panel.columns, each_vector)


def join_remainder(*, panel: Panel, param: Rows, remainder: Rows, wide: Rows) -> None:
    def each_vector(column: Value, count: Count) -> None:
        high, low = (rows.load(0, column, 16, count) for rows in (param, remainder))
        # Below zero and above Inf lies NaN. Only a write to the parameter leaves such a remainder.
        magnitude = codec.raw_magnitude(high)
        low = low.where(magnitude.equals(0) & (low >= 0x8000), 0)
        low = low.where(magnitude.equals(_BF16_INF) & (low < 0x8000), 0)
        wide.store(0, column, (high.resize(32) << 16) + low.extend_sign(32))

    for_vectors(panel.columns, each_vector)


def split_remainder(*, panel: Panel, wide: Rows, param: Rows, remainder: Rows) -> None:
    def each_vector(column: Value, count: Count) -> None:
        bits = wide.load(0, column, 32)
        bits = bits.where(bits.as_float().is_nan(), _QUIET_NAN)
        param.store(0, column, ((bits + 0x8000) >> 16).resize(16), count)
        remainder.store(0, column, bits.resize(16), count)

    for_vectors(panel.columns, each_vector)

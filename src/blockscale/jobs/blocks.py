"""The jobs of a transformer block that are neither casts nor products."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from .casts import FunctionName


@dataclass(frozen=True)
class NormGradientJob:
    """The gradients of `x * rstd * weight`, where `rstd` is the RMS norm's factor for each row.

    Tensors: those that `names` lists. `grad` and `x` are matrices with contiguous rows, and the
    others are contiguous. `rstd` is fp32, and each gradient has the dtype of what it belongs to.
    """

    dtype: torch.dtype
    rows: int
    columns: int
    x_stride: int
    grad_stride: int
    weight_dtype: torch.dtype | None
    needs_dx: bool
    needs_dw: bool

    @property
    def names(self) -> list[str]:
        given = {"weight": self.weight_dtype is not None, "dx": self.needs_dx, "dw": self.needs_dw}
        return ["grad", "x", "rstd", *(name for name in given if given[name])]


class Heads(NamedTuple):
    """A tensor `[batch, count, length, features]` and its rotation. Strides leave out the last."""

    count: int  # type: ignore[assignment]
    dtype: torch.dtype
    strides: tuple[int, ...]
    out_dtype: torch.dtype
    out_strides: tuple[int, ...]


class Table(NamedTuple):
    """Cosines or sines, `[batch, length, rotated]`. One that the batch shares has a stride of 0."""

    dtype: torch.dtype
    batch_stride: int
    position_stride: int


@dataclass(frozen=True)
class RotationJob:
    """The rotary embedding: each pair `a, b` becomes `a cos_a - b sin_a, b cos_b + a sin_b`.

    Tensors: q, k, cos, sin and the two results, all with a contiguous last axis.
    """

    batch: int
    length: int
    features: int
    #: How many of the first features are in pairs. The others are copied.
    rotated: int
    q: Heads
    k: Heads
    cos: Table
    sin: Table
    #: Whether a pair is features `2i, 2i + 1`, and not `i, i + rotated / 2`.
    interleaved: bool
    #: Whether each pair's matrix is transposed, as it is for gradients.
    transposed: bool

    @property
    def is_empty(self) -> bool:
        return 0 in (self.batch, self.length, self.q.count + self.k.count)


@dataclass(frozen=True)
class SplitJob:
    """Tensors: a contiguous matrix, and a contiguous copy of each run of its columns."""

    dtype: torch.dtype
    rows: int
    widths: tuple[int, ...]


@dataclass(frozen=True)
class ChoicesJob:
    """What the jobs of a mixture of experts share. All their tensors are contiguous.

    Each token makes `top_k` choices, and each choice has a row of a matrix, sorted by expert.
    The int64 `places` `[tokens, top_k]` give that row, or `~row` for a choice that names no expert.
    Such a choice counts as zero, whatever its row and its weight hold. `weights` have that shape
    too, and they and their gradient are fp32.
    """

    tokens: int
    top_k: int
    columns: int
    #: Of the sorted matrices.
    dtype: torch.dtype

    @property
    def choices(self) -> int:
        return self.tokens * self.top_k

    @property
    def is_empty(self) -> bool:
        return not (self.choices and self.columns)


@dataclass(frozen=True)
class WeightedSumJob(ChoicesJob):
    """For each token, the rows of its choices times their weights, added in that order in fp32.

    Tensors: `places`, the rows, the sums, and any `weights`.
    """

    sum_dtype: torch.dtype
    has_weights: bool


@dataclass(frozen=True)
class SumGradientJob(ChoicesJob):
    """The gradients of a weighted sum.

    Tensors: `places`, `weights`, the rows, the sums' gradient, and the gradients of the weights and
    of the rows.
    """

    sum_dtype: torch.dtype


@dataclass(frozen=True)
class GateGradientJob(ChoicesJob):
    """The values and the gradients of `weight * activation(gate) * up`, of `columns` each.

    Tensors: `places`, `weights`, the gate and `up` side by side, and the values' gradient. Then
    the gradients of the weights and of the gate and `up`, and the values.
    """

    activation: FunctionName

"""The jobs of a transformer block that are neither casts nor products."""

from dataclasses import dataclass
from typing import NamedTuple

import torch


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

"""What a backend is asked to do: all the facts of a call but its addresses.

A backend turns a job into a `Kernel` once, and the kernel then serves every such call. The jobs
that it gets are checked, and have something to write.
"""

from __future__ import annotations

from collections.abc import Callable, MutableSequence, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from .formats import Format
from .layouts import SWIZZLE_INNER, SWIZZLE_OUTER, cdiv

#: A list or, for a job on lists, an `array` of int64, whose bytes are a key at no further cost.
Addresses = MutableSequence[int]
#: Takes a job's tensors and their addresses, in the order that the job states. A number that
#: changes from call to call stands among the tensors, and has no address.
Kernel = Callable[[Sequence[Any], Addresses], None]


@dataclass(frozen=True)
class Blocking:
    """How one quantized result relates to the job's matrix."""

    #: The matrix's axis along which blocks run.
    axis: int
    #: The layout of the scales. `None`: the result is decoded again, and has no scales.
    layout: str | None
    #: Whether the buffers hold the matrix's transpose.
    transposed: bool = False

    @property
    def scale_rows_are_outer(self) -> bool:
        """Whether linear scales are stored `[outer, inner]` or the other way round."""
        return (self.axis == 1) != self.transposed


@dataclass(frozen=True)
class QuantizeJob:
    """Tensors: the input, each result's buffers, then the skip flag if there is one."""

    format: Format
    dtype: torch.dtype
    rows: int
    columns: int
    row_stride: int
    column_stride: int
    results: tuple[Blocking, ...]
    #: For each result, the row stride of its linear scales, or 0.
    scale_strides: tuple[int, ...]
    skip_dtype: torch.dtype | None = None

    @property
    def is_empty(self) -> bool:
        return not (self.rows and self.columns)

    def in_memory_order(self) -> QuantizeJob:
        """The same job, stated so that the matrix's rows are what is contiguous in memory.

        A transposed view then needs no code of its own: it is read like any matrix, and its
        results are blocked along the other axis and stored transposed.
        """
        if not 0 < self.row_stride < self.column_stride:
            return self
        return replace(
            self,
            rows=self.columns,
            columns=self.rows,
            row_stride=self.column_stride,
            column_stride=self.row_stride,
            results=tuple(Blocking(1 - r.axis, r.layout, not r.transposed) for r in self.results),
        )


@dataclass(frozen=True)
class DequantizeJob:
    """Tensors: the codes, the scales and the output."""

    format: Format
    dtype: torch.dtype
    rows: int
    columns: int
    blocking: Blocking
    scale_stride: int

    @property
    def is_empty(self) -> bool:
        return not (self.rows and self.columns)


class ScaleLines(NamedTuple):
    """Linear scales as the swizzle sees them in either direction: lines (outer) of blocks."""

    outer: int
    inner: int
    outer_stride: int
    inner_stride: int

    @property
    def tiles(self) -> int:
        return cdiv(self.outer, SWIZZLE_OUTER) * cdiv(self.inner, SWIZZLE_INNER)


class Groups(NamedTuple):
    """The vector that counts each group's rows."""

    count: int  # type: ignore[assignment]
    stride: int
    dtype: torch.dtype


@dataclass(frozen=True)
class SwizzleJob:
    """Tensors: the source, the result, then the group sizes if there are any."""

    lines: ScaleLines
    #: The linear matrix's axis along which blocks run. Groups divide its axis 0.
    axis: int
    #: Whether the source is the swizzled side.
    inverse: bool
    groups: Groups | None = None

    @property
    def shape(self) -> tuple[int, int]:
        """Of the linear matrix."""
        outer, inner = self.lines[:2]
        return (outer, inner) if self.axis == 1 else (inner, outer)

    @property
    def is_empty(self) -> bool:
        rows, columns = self.shape
        has_padding = not self.inverse and self.groups is not None and self.groups.count > 0
        return not (columns and (rows or has_padding))


@dataclass(frozen=True)
class SwizzleListJob:
    """Tensors: the sources, then the results or, with `offsets`, the one buffer that holds them."""

    items: tuple[ScaleLines, ...]
    axis: int
    inverse: bool
    offsets: tuple[int, ...] | None = None

    @property
    def is_empty(self) -> bool:
        return not any(lines.tiles for lines in self.items)


@dataclass(frozen=True)
class MultiTensorJob:
    """Tensors: each list in turn, the scalars on the device, the numbers, then any result.

    The tensors of one item are dense and in the same order in memory, so they are read as flat.
    Lists and scalars have the names of the public function's parameters.
    """

    sizes: tuple[int, ...]
    lists: dict[str, tuple[torch.dtype, ...]]
    on_device: dict[str, torch.dtype]
    numbers: tuple[str, ...]

    @property
    def is_empty(self) -> bool:
        return not self.sizes


@dataclass(frozen=True)
class ScaleJob(MultiTensorJob):
    pass


@dataclass(frozen=True)
class NormJob(MultiTensorJob):
    #: The largest magnitude, not the root of the sum of squares.
    largest: bool
    per_tensor: bool


@dataclass(frozen=True)
class AdamJob(MultiTensorJob):
    maximize: bool
    decoupled_weight_decay: bool
    bias_correction: bool


@dataclass(frozen=True)
class SgdJob(MultiTensorJob):
    maximize: bool
    nesterov: bool
    wd_after_momentum: bool


#: Added to a norm before the limit is divided by it, as in torch's clipping.
CLIP_EPSILON = 1e-6

Job = QuantizeJob | DequantizeJob | SwizzleJob | SwizzleListJob | MultiTensorJob

"""What a backend is asked to do: all the facts of a call but its addresses.

A backend turns a job into a `Kernel` once, and the kernel then serves every such call. Jobs are
checked and never empty.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from .formats import Format

#: Takes a job's tensors and their addresses, in the order that the job states.
Kernel = Callable[[Sequence[torch.Tensor], list[int]], None]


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

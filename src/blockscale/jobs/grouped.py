"""The job of a grouped product."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..formats import WHOLE, Format
from ..layouts import round_up
from . import Groups


class GroupedOperand(NamedTuple):
    """A cast of tokens, or of the rows of all experts as one matrix."""

    format: Format
    #: Along which its blocks run, and so the sum.
    axis: int
    #: As in `DequantizeJob`.
    scale_strides: tuple[int, int]
    #: The dtype of its own sizes, if it was cast in groups.
    sizes_dtype: torch.dtype | None
    #: Whether row i of the operand is row `tokens[i]` of the cast. No block of it may span rows,
    #: unless it spans all.
    is_gathered: bool = False

    @property
    def has_fp32_blocks(self) -> bool:
        return not self.format.has_byte_scales and self.format.block_length != WHOLE


class Tensors(NamedTuple):
    """Of a `GroupedMatmulJob`, in their order. Any tensor may stand in for one that it lacks."""

    #: Contiguous and aligned matrices. See `GroupedMatmulJob.values_dtype`.
    a: torch.Tensor
    #: The fp32 scales that the values lack.
    a_scales: torch.Tensor
    #: Those of the cast.
    a_sizes: torch.Tensor
    b: torch.Tensor
    b_scales: torch.Tensor
    b_sizes: torch.Tensor
    sizes: torch.Tensor
    #: Contiguous int64, which kernels trust.
    tokens: torch.Tensor
    #: Contiguous, as the result is.
    bias: torch.Tensor
    out: torch.Tensor


@dataclass(frozen=True)
class GroupedMatmulJob:
    """For each group g of the rows of `a`, a product that the operands' axes choose.

    | a | b | Product | Result |
    | 1 | 1 | `a[g] @ b[g].T + bias[g]` | `[rows, width]` |
    | 1 | 0 | `a[g] @ b[g] + bias[g]` | `[rows, width]` |
    | 0 | 0 | `a[g].T @ b[g]` | `[groups, columns, width]` |
    """

    a: GroupedOperand
    b: GroupedOperand
    groups: Groups
    #: Of `a`, after any gather.
    rows: int
    columns: int
    width: int
    #: What a backend gets of both operands: `uint8` codes, their bf16 values without any fp32
    #: scale, or their whole values in fp32. Zeros pad the rows of the first two to a `pitch`.
    values_dtype: torch.dtype
    bias_dtype: torch.dtype | None
    dtype: torch.dtype

    @property
    def is_empty(self) -> bool:
        return 0 in (self.rows, self.columns, self.width, self.groups.count)

    @property
    def sums_tokens(self) -> bool:
        """Whether it is a weight's gradient."""
        return self.a.axis == 0

    @property
    def shape(self) -> tuple[int, ...]:
        outer = (self.groups.count, self.columns) if self.sums_tokens else (self.rows,)
        return *outer, self.width

    @property
    def expert_rows(self) -> int | None:
        """Of each group of `b`, unless those are tokens."""
        return None if self.sums_tokens else self.width if self.b.axis else self.columns

    @property
    def has_fp32_blocks(self) -> bool:
        return self.a.has_fp32_blocks or self.b.has_fp32_blocks

    @property
    def has_square_experts(self) -> bool:
        """Whether each 128 columns of the result lie in one block of an expert."""
        b = self.b
        starts_anew = b.sizes_dtype is not None or self.width % 128 == 0
        return not self.sums_tokens and b.format.block == (128, 128) and starts_anew


def pitch(columns: int) -> int:
    """With it, every row of values starts at a multiple of 16 bytes."""
    return round_up(columns, 16)

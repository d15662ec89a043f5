"""The jobs of matrix products."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch

#: The sign, the exponent and three bits of an fp32 scale. bf16 holds their product with a code.
COARSE_SCALE_BITS = -1 << 20


class BlockScales(NamedTuple):
    """An operand's fp32 scales, one for 128 elements of so many `lines`."""

    lines: int
    line_stride: int
    block_stride: int


@dataclass(frozen=True)
class BlockProductJob:
    """`left @ right.T + bias`, of operands that were decoded with their scales' coarse bits alone.

    Tensors: the two operands and the result, all contiguous and aligned, the scales of each
    operand, any bias, and any flag, without which nothing is written. Only GPUs need this job.
    """

    operand_dtype: torch.dtype
    dtype: torch.dtype
    rows: int
    columns: int
    depth: int
    #: `None` if the decode has applied all of that operand's scales.
    left: BlockScales | None
    right: BlockScales | None
    has_bias: bool
    has_flag: bool

    @property
    def is_empty(self) -> bool:
        return not (self.rows and self.columns)

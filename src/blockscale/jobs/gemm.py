"""The jobs of matrix products."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..formats import WHOLE, Format
from .casts import Blocking, DequantizeJob

#: Of an operand: its codes, its scales and any tensor scale.
Buffers = Sequence[torch.Tensor]
#: Places among them. The outer scales, if any, are the tensor scale or else the scales themselves.
DATA, SCALES, OUTER_SCALES = 0, 1, -1
Bias = torch.Tensor | None
#: What a backend makes of a `MatmulJob`. It takes `a`, `b` and any bias, and unlike a `Kernel` it
#: returns a new tensor, because torch's `scaled_mm` allocates its result.
Product = Callable[[Buffers, Buffers, Bias], torch.Tensor]

#: The sign, the exponent and three bits of an fp32 scale. bf16 holds their product with a code.
COARSE_SCALE_BITS = -1 << 20


class Direct(NamedTuple):
    """A product whose buffers are allocated as the GEMM takes them, which saves a call its views.

    They have the bytes of the usual buffers, and the shapes, strides and dtypes of these models.
    """

    a: Buffers
    b: Buffers
    multiply: Product


class Operand(NamedTuple):
    """A quantized matrix `[rows, depth]` whose blocks run along its rows."""

    format: Format
    layout: str
    rows: int
    #: As in `DequantizeJob`.
    scale_strides: tuple[int, int]

    @property
    def has_fp32_blocks(self) -> bool:
        return not self.format.has_byte_scales and self.format.block_length != WHOLE

    @property
    def outer_scale_count(self) -> int:
        """An outer scale is that of the whole tensor or of a row, so it can wait for the sum."""
        return self.rows if self.format.is_one_block_a_line else int(self.format.takes_amax)


@dataclass(frozen=True)
class MatmulJob:
    """`a @ b.T + bias`. A Hadamard transform is no part of it, since that cancels in the sum."""

    a: Operand
    b: Operand
    depth: int
    bias_dtype: torch.dtype | None
    dtype: torch.dtype

    @property
    def shape(self) -> tuple[int, int]:
        return self.a.rows, self.b.rows

    @property
    def has_fp32_blocks(self) -> bool:
        return self.a.has_fp32_blocks or self.b.has_fp32_blocks

    @property
    def expects_powers_of_two(self) -> bool:
        """Whether the rules of the formats make every fp32 scale of a block a power of two."""
        return all(x.format.scale_rule == "pow2" for x in (self.a, self.b) if x.has_fp32_blocks)

    def decode_job(self, operand: Operand, dtype: torch.dtype) -> DequantizeJob:
        format, layout, rows, scale_strides = operand
        return DequantizeJob(format, dtype, rows, self.depth, Blocking(1, layout), scale_strides)


@dataclass(frozen=True)
class BlockProductJob(MatmulJob):
    """Of operands that were decoded with no outer scales, and the coarse bits of fp32 ones alone.

    Tensors: the two decoded matrices and the result, all contiguous and aligned, the scales of each
    operand, any bias and, if the job `expects_powers_of_two`, a flag without which nothing is
    written. Only GPUs need this job.
    """

    decoded_dtype: torch.dtype

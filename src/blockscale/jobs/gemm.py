"""The jobs of matrix products."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..formats import WHOLE, Format, Hadamard
from ..layouts import matrix_shape
from .casts import Blocking, DequantizeJob

#: Of an operand: its codes, its scales and any tensor scale.
Buffers = Sequence[torch.Tensor]
#: Places among them. The outer scales, if any, are the tensor scale or else the scales themselves.
DATA, SCALES, OUTER_SCALES = 0, 1, -1
Bias = torch.Tensor | None
#: What a backend makes of a `MatmulJob`. It takes `a`, `b` and any bias, and unlike a `Kernel` it
#: returns a new tensor, because torch's `scaled_mm` allocates its result.
Product = Callable[[Buffers, Buffers, Bias], torch.Tensor]
#: What a backend makes of a `PackedJob`. It takes `x`, the weight and any bias, and returns a new
#: tensor. The weight's fp32 buffers may come as int32, as a layer holds them.
PackedProduct = Callable[[torch.Tensor, Buffers, Bias], torch.Tensor]
#: The same for several jobs with one `x`: a weight and a bias for each, and a new tensor from each.
PackedProducts = Callable[[torch.Tensor, Sequence[Buffers], Sequence[Bias]], list[torch.Tensor]]

#: How many packed weights one launch on a GPU can take.
MOST_STACKED = 3
#: The sign, the exponent and three bits of an fp32 scale. bf16 holds their product with a code.
COARSE_SCALE_BITS = -1 << 20


def as_floats(buffers: Buffers) -> Buffers:
    return [b.view(torch.float32) if b.dtype == torch.int32 else b for b in buffers]


def has_whole_chunks(format: Format, depth: int) -> bool:
    """Whether each row of a weight is a multiple of 16 bytes."""
    return depth * format.element.bits % 128 == 0


def term_count(format: Format, dtype: torch.dtype) -> int:
    """E8M0 scales need the range of bf16, so a GPU's kernel takes an fp16 token as two of those."""
    return 2 if format.scale_type == "e8m0" and dtype == torch.float16 else 1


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
        return self.rows if self.format.takes_line_amax else int(self.format.takes_amax)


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
    def outer_scale_counts(self) -> tuple[int, int]:
        return self.a.outer_scale_count, self.b.outer_scale_count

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


@dataclass(frozen=True)
class PackedJob:
    """`x @ weight.T + bias` for a plain `x`, with the values that the weight decodes to.

    Tensors of a `Kernel`: `x`, the weight's buffers, any bias and the result. All but the weight's
    scales are contiguous.
    """

    input_shape: tuple[int, ...]
    input_dtype: torch.dtype
    weight: Operand
    #: Whether the decode must undo the transform.
    hadamard: Hadamard
    bias_dtype: torch.dtype | None
    dtype: torch.dtype
    #: Whether the weight stands for an fp16 tensor, and so lies in that range.
    is_from_fp16: bool = False

    @property
    def tokens(self) -> int:
        return matrix_shape(self.input_shape)[0]

    @property
    def depth(self) -> int:
        return self.input_shape[-1]

    @property
    def shape(self) -> tuple[int, int]:
        """Of the result, as a matrix."""
        return self.tokens, self.weight.rows

    @property
    def facts_of_a_stack(self) -> Hashable:
        """Jobs with one input can share a launch if these are equal."""
        format, layout, _, (line_stride, block_stride) = self.weight
        # A dimension of size 1 may have any stride.
        strides = line_stride * bool(format.block_lines), block_stride * bool(format.block_length)
        return format.with_default_rule, layout, strides, self.bias_dtype, self.dtype

    @property
    def result_shape(self) -> tuple[int, ...]:
        return *self.input_shape[:-1], self.weight.rows

    @property
    def outer_scale_counts(self) -> tuple[int, int]:
        return 0, self.weight.outer_scale_count

    def decode_job(self, operand: Operand, dtype: torch.dtype) -> DequantizeJob:
        format, layout, rows, scale_strides = operand
        blocking = Blocking(1, layout, hadamard=self.hadamard)
        return DequantizeJob(format, dtype, rows, self.depth, blocking, scale_strides)

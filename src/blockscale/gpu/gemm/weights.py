"""A packed weight as a kernel sees it: where its codes, its scales and its product lie."""

from typing import NamedTuple

import triton
import triton.language as tl

from .. import ptx
from ..math import codec
from ..memory import scale_index
from . import chunks

#: In bytes, so that the programs together leave room in L2.
_LONGEST_PREFETCH = tl.constexpr(1 << 16)


class Weight(NamedTuple):
    """What each weight of a stack has for itself. What is absent is `None`."""

    codes_ptr: tl.tensor
    scales_ptr: tl.tensor
    tensor_scale_ptr: tl.tensor
    bias_ptr: tl.tensor
    out_ptr: tl.tensor
    rows: tl.tensor


class Shape(NamedTuple):
    """What all weights of a stack share."""

    tokens: tl.tensor
    depth: tl.tensor
    row_bytes: tl.tensor
    #: Between lines of scales, and between blocks. Swizzled scales have no line stride, and
    #: one-byte scales no block stride.
    line_stride: tl.tensor
    block_stride: tl.tensor


@triton.jit
def blocks_of(shape: Shape, FORMAT: tl.constexpr) -> tl.tensor:
    return tl.cdiv(shape.depth.to(tl.int32), FORMAT.block_length)


@triton.jit
def scale_offset(row: tl.tensor, block: tl.tensor, shape: Shape, FORMAT: tl.constexpr) -> tl.tensor:
    if not FORMAT.has_byte_scales:
        offset = row // max(FORMAT.block_lines, 1) * shape.line_stride + block * shape.block_stride
    elif shape.line_stride is None:
        offset = scale_index.swizzled_offset(row, block, tl.cdiv(blocks_of(shape, FORMAT), 4))
    else:
        offset = row * shape.line_stride + block
    return offset


@triton.jit
def scale_step(BLOCKS: tl.constexpr, shape: Shape, FORMAT: tl.constexpr) -> tl.tensor:
    """What so many blocks add to any offset. Swizzled ones must be a multiple of four."""
    return scale_offset(tl.cast(0, tl.int64), tl.cast(BLOCKS, tl.int64), shape, FORMAT)


@triton.jit
def prefetch_scales(
    weight: Weight, first_row: tl.tensor, shape: Shape, ROWS: tl.constexpr, FORMAT: tl.constexpr
) -> None:
    """Asks L2 for the one-byte scales of these rows. A step needs so few of each row's that it
    would wait for memory again and again. To ask for the codes too gains nothing."""
    blocks, rows = blocks_of(shape, FORMAT), tl.minimum(weight.rows - first_row, ROWS)
    # Swizzled ones are interleaved with other programs', and each program asks for its share.
    line = tl.cdiv(blocks, 4) * 4 if shape.line_stride is None else shape.line_stride
    size = tl.minimum((rows - 1) * line + blocks, _LONGEST_PREFETCH).to(tl.int32)
    ptx.prefetch_run_to_l2(weight.scales_ptr + first_row * line, size & -16)


@triton.jit
def load_outer(
    weight: Weight, row: tl.tensor, shape: Shape, FORMAT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The scale and the bias that these rows' sums get. Loaded first, they cost no latency."""
    inside, scale, bias = row < weight.rows, 1.0, -0.0
    if FORMAT.has_tensor_scale:
        scale = tl.load(weight.tensor_scale_ptr)
    elif FORMAT.is_one_block:
        scale = tl.load(weight.scales_ptr)
    elif FORMAT.is_one_block_a_line:
        scale = tl.load(weight.scales_ptr + row * shape.line_stride, inside)
    if weight.bias_ptr is not None:
        bias = codec.widen(tl.load(weight.bias_ptr + row, inside))
    return scale, bias


@triton.jit
def finish(
    sums: tl.tensor,
    outer: "tuple[tl.tensor, tl.tensor]",
    weight: Weight,
    row: tl.tensor,
    token: tl.tensor,
    shape: Shape,
    FORMAT: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Scales, rounds and stores the sums of these rows and tokens."""
    scale, bias = outer
    sums = tl.fma(sums * scale, chunks.shortfall(FORMAT), bias)
    result = codec.narrow(sums, weight.out_ptr.dtype.element_ty, ARCH)
    inside = (row < weight.rows) & (token < shape.tokens)
    tl.store(weight.out_ptr + token.to(tl.int64) * weight.rows + row, result, inside)

"""What both grouped kernels do with their operands: multiply them, and apply their fp32 scales."""

from typing import NamedTuple

import triton
import triton.language as tl

from ...math import codec, pairs


class Scales(NamedTuple):
    """The fp32 scales of an operand. A line is a row of a rowwise cast, or else a column."""

    #: `None` if there are none.
    ptr: tl.tensor
    #: 2 to this power lines share a scale.
    shift: tl.tensor
    line_stride: tl.tensor
    group_stride: tl.tensor
    #: `None` if a scale spans the whole sum, and so can wait for its end.
    block_stride: tl.tensor


@triton.jit
def typed(values_ptr: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """Codes that were loaded as bytes would reach the tensor cores through registers."""
    if ELEMENT is not None and not pairs.INTERPRETED:
        DTYPE: tl.constexpr = tl.float8e4nv if ELEMENT.name == "e4m3" else tl.float8e5
        values_ptr = values_ptr.to(tl.pointer_type(DTYPE))
    return values_ptr


@triton.jit
def _widen(values: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    return codec.widen(values) if ELEMENT is None else codec.decode(values, ELEMENT, 80)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor, A: tl.constexpr, B: tl.constexpr) -> tl.tensor:
    """`sums + a @ b.T`. `A` and `B` are the elements, or `None` for bf16."""
    if pairs.INTERPRETED:  # it would multiply their bits
        a, b = _widen(a, A), _widen(b, B)
    return tl.dot(a, tl.trans(b), sums)


@triton.jit
def _pointers(scales: Scales, line: tl.tensor, group: tl.tensor) -> tl.tensor:
    first = scales.ptr + group.to(tl.int64) * scales.group_stride
    return first + (line >> tl.cast(scales.shift, line.dtype)).to(tl.int64) * scales.line_stride


@triton.jit
def of_lines(scales: Scales, line: tl.tensor, group: tl.tensor) -> tl.tensor:
    """The factor of each line's whole sums."""
    factors = tl.full(line.shape, 1, tl.float32)
    if scales.ptr is not None and scales.block_stride is None:
        factors = tl.load(_pointers(scales, line, group))
    return factors


@triton.jit
def of_block(
    scales: Scales, line: tl.tensor, group: tl.tensor, block: tl.tensor, AXIS: tl.constexpr
) -> tl.tensor:
    """A factor of one step's sums. `line` may be a scalar, if all lines share their scale."""
    factor = 1.0
    if scales.block_stride is not None:
        pointers = _pointers(scales, line, group) + tl.cast(block, tl.int64) * scales.block_stride
        factor = tl.load(pointers)
        if len(line.shape) > 0:
            factor = tl.expand_dims(factor, 1 - AXIS)
    return factor


@triton.jit
def in_bands(
    tile: tl.tensor, down: tl.tensor, across: tl.tensor, BAND: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The row and column of a tile. Those that run together form a patch, and share L2."""
    top, within = tile // (BAND * across) * BAND, tile % (BAND * across)
    height = tl.minimum(down - top, BAND)
    return top + within % height, within // height


@triton.jit
def store(
    out_ptr: tl.tensor,
    values: tl.tensor,
    rows: tl.tensor,
    column: tl.tensor,
    width: tl.tensor,
    ARCH: tl.constexpr,
) -> None:
    """The first `rows` of a tile, whose first row starts at `out_ptr`."""
    row, width = tl.arange(0, values.shape[0])[:, None], tl.cast(width, tl.int32)
    values = codec.narrow(values, out_ptr.dtype.element_ty, ARCH)
    inside = (row < rows) & (column < width)[None, :]
    tl.store(out_ptr + (row * width + column[None, :]), values, inside)

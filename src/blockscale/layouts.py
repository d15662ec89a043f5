"""The shapes and strides of a quantized tensor's buffers.

`buffer_specs` is their only source. It takes symbolic sizes too, so it must not branch on one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch

from .formats import Format

Direction = Literal["rowwise", "columnwise"]
Layout = Literal["linear", "swizzled"]

#: A swizzle tile holds 4 consecutive blocks (inner) of 128 rows of the GEMM operand (outer).
SWIZZLE_OUTER = 128
SWIZZLE_INNER = 4


class BufferSpec(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    #: How the buffer is held, and the dtype of the view that users get.
    dtype: torch.dtype
    view_dtype: torch.dtype
    #: Whether a given buffer's rows may lie any distance apart.
    any_row_stride: bool = False


def cdiv(a: int, b: int) -> int:
    return (a + b - 1) // b


def round_up(a: int, b: int) -> int:
    return cdiv(a, b) * b


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements' worth of memory lies from a tensor's first element to its last."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    """`[M, K]`: the product of the leading dimensions, and the last one."""
    rows = 1
    for size in shape[:-1]:
        rows = rows * size
    return rows, shape[-1]


def block_axis(direction: str) -> int:
    """The axis of the `[M, K]` matrix along which blocks run."""
    if direction not in ("rowwise", "columnwise"):
        raise ValueError(f"direction must be 'rowwise' or 'columnwise', got {direction!r}")
    return 1 if direction == "rowwise" else 0


def scale_extents(format: Format, rows: int, columns: int, axis: int) -> tuple[int, int]:
    """How many lines of blocks there are (outer), and how many blocks each has (inner)."""
    outer, length = (rows, columns) if axis == 1 else (columns, rows)
    return outer, cdiv(length, format.block_length)


def swizzled_extents(outer: int, inner: int) -> tuple[int, int]:
    """The same, padded to whole swizzle tiles."""
    return round_up(outer, SWIZZLE_OUTER), round_up(inner, SWIZZLE_INNER)


def swizzled_size(rows: int, columns: int, axis: int) -> int:
    """The bytes that linear scales `[rows, columns]` of blocks along `axis` swizzle into."""
    outer, inner = swizzled_extents(*((rows, columns) if axis == 1 else (columns, rows)))
    return outer * inner


def grouped_swizzled_size(rows: int, columns: int, axis: int, groups: int) -> int:
    """The same when the rows fall into groups, each of which may need all of its padding."""
    down, across = (SWIZZLE_OUTER, SWIZZLE_INNER) if axis == 1 else (SWIZZLE_INNER, SWIZZLE_OUTER)
    return (rows + (down - 1) * groups) * round_up(columns, across)


def buffer_specs(
    format: Format, shape: Sequence[int], direction: str, layout: str
) -> dict[str, BufferSpec]:
    """Every buffer of a quantized tensor, by name, in the order in which they are held."""
    axis = block_axis(direction)
    if layout not in ("linear", "swizzled"):
        raise ValueError(f"layout must be 'linear' or 'swizzled', got {layout!r}")
    rows, columns = matrix_shape(shape)
    outer, inner = scale_extents(format, rows, columns, axis)
    scale_shape: tuple[int, ...]
    if layout == "swizzled":
        outer, inner = swizzled_extents(outer, inner)
        scale_shape = (outer * inner,)
    else:
        scale_shape = (outer, inner) if axis == 1 else (inner, outer)
    return {
        "data": _bytes(tuple(shape), format.element.dtype, any_row_stride=False),
        "scales": _bytes(scale_shape, format.scale_dtype, any_row_stride=layout == "linear"),
    }


def _bytes(shape: tuple[int, ...], view_dtype: torch.dtype, any_row_stride: bool) -> BufferSpec:
    strides = [1]
    for size in shape[:0:-1]:
        strides.append(strides[-1] * size)
    return BufferSpec(shape, tuple(strides[::-1]), torch.uint8, view_dtype, any_row_stride)

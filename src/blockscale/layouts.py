"""The shapes and strides of a quantized tensor's buffers.

`buffer_specs` is their only source. It takes symbolic sizes too, so it must not branch on one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch

from .formats import WHOLE, Element, Format, check_takes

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
    #: Which strides of a given buffer may differ from these.
    free_strides: Literal["none", "rows", "all"] = "none"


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
    """How many lines of scales there are (outer), and how many blocks each has (inner).

    A square block has a one-byte scale for each of its lines, but only one fp32 scale.
    """
    lines, length = (rows, columns) if axis == 1 else (columns, rows)
    outer = lines if format.has_byte_scales else _blocks(lines, format.block_lines)
    return outer, _blocks(length, format.block_length)


def _blocks(length: int, side: int) -> int:
    return 1 if side == WHOLE else cdiv(length, side)


def packed_length(element: Element, length: int) -> int:
    """The bytes of a row of `length` codes."""
    return cdiv(length, element.group) * (element.group * element.bits // 8)


def check_layout(format: Format, layout: str) -> None:
    if layout not in ("linear", "swizzled"):
        raise ValueError(f"layout must be 'linear' or 'swizzled', got {layout!r}")
    if layout == "swizzled":
        check_takes(format, "the swizzled layout", lambda other: other.has_byte_scales)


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
    check_layout(format, layout)
    rows, columns = matrix_shape(shape)
    packed = (*shape[:-1], packed_length(format.element, columns))
    specs = {
        "data": BufferSpec(packed, contiguous_strides(packed), torch.uint8, format.element.dtype),
        "scales": _scale_spec(format, *scale_extents(format, rows, columns, axis), axis, layout),
    }
    if format.has_tensor_scale:
        specs["tensor_scale"] = BufferSpec((), (), torch.float32, torch.float32)
    return specs


def _scale_spec(format: Format, outer: int, inner: int, axis: int, layout: str) -> BufferSpec:
    if layout == "swizzled":
        outer, inner = swizzled_extents(outer, inner)
        return BufferSpec((outer * inner,), (1,), torch.uint8, format.scale_dtype)
    shape = (outer, inner) if axis == 1 else (inner, outer)
    strides = shape[1], 1
    if format.has_byte_scales:
        return BufferSpec(shape, strides, torch.uint8, format.scale_dtype, "rows")
    # cuBLAS wants each run of blockwise scales to start at a multiple of 16 bytes.
    if format.block_lines > 1:
        strides = round_up(shape[1], 4), 1
    elif format.block_length != WHOLE and axis == 1:
        strides = 1, round_up(outer, 4)
    return BufferSpec(shape, strides, torch.float32, torch.float32, "all")


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1]
    for size in shape[:0:-1]:
        strides.append(strides[-1] * size)
    return tuple(strides[::-1])

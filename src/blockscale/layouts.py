"""The shapes and strides of a quantized tensor's buffers.

`buffer_specs` is their only source. It takes symbolic sizes too, so it must not branch on one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch

from .formats import WHOLE, Element, Format, check_takes

Direction = Literal["rowwise", "columnwise"]
#: By the axis along which blocks run.
DIRECTIONS: tuple[Direction, Direction] = ("columnwise", "rowwise")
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


#: How many groups of rows there are, and the dtype of their sizes.
Grouping = tuple[int, torch.dtype]


class GroupRows(NamedTuple):
    """How a group of the input's rows becomes rows of scales."""

    #: The input's rows that share one row of scales, or `WHOLE`.
    side: int
    #: Each group's rows of scales are padded to a multiple of this.
    multiple: int
    #: The step along the first axis of the scales for each such row: 1, or its swizzled bytes.
    pitch: int

    @classmethod
    def of(cls, format: Format, columns: int, axis: int, layout: str | None) -> GroupRows:
        lines = 1 if format.has_byte_scales else format.block_lines
        side = lines if axis == 1 else format.block_length
        if layout != "swizzled":
            return cls(side, 1, 1)
        if axis == 0:
            return cls(side, SWIZZLE_INNER, round_up(columns, SWIZZLE_OUTER))
        return cls(side, SWIZZLE_OUTER, round_up(cdiv(columns, format.block_length), SWIZZLE_INNER))

    def extent(self, size: Any) -> Any:
        """What a group takes of the first axis of the scales. `size` may be a tensor of sizes."""
        rows = size * 0 + 1 if self.side == WHOLE else cdiv(size, self.side)
        return round_up(rows, self.multiple) * self.pitch

    def most(self, rows: int, groups: int) -> int:
        """Enough linear rows for any sizes."""
        if self.side == 1:
            return rows
        return groups if self.side == WHOLE else cdiv(rows, self.side) + groups


def group_edges(sizes: torch.Tensor, rows: int) -> torch.Tensor:
    """Where each group starts, then where the last ends, without reading a size on the host.

    A negative size counts as 0, and groups are cut off at the last row.
    """
    ends = sizes.long().clamp(0, rows).cumsum(0).clamp(max=rows)
    return torch.nn.functional.pad(ends, (1, 0))


def cdiv(a: int, b: int) -> int:
    return (a + b - 1) // b


def round_up(a: int, b: int) -> int:
    return cdiv(a, b) * b


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements' worth of memory lies from a tensor's first element to its last."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def may_overlap_itself(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether some step fails to clear all shorter ones, as after `expand` or `unfold`."""
    steps = [(stride, size) for stride, size in zip(strides, shape, strict=True) if size > 1]
    for stride, size in steps:  # unsorted, since Dynamo cannot sort dynamic strides
        reach = sum([step * (count - 1) for step, count in steps if step <= stride])
        if reach - stride * (size - 1) >= stride:
            return 0 not in shape
    return False


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    """`[M, K]`: the product of the leading dimensions, and the last one."""
    rows = 1
    for size in shape[:-1]:
        rows = rows * size
    return rows, shape[-1]


def block_axis(direction: str) -> int:
    """The axis of the `[M, K]` matrix along which blocks run. Below the public functions, this is
    the one spelling of a direction."""
    if direction == "rowwise":
        return 1
    if direction != "columnwise":
        raise ValueError(f"direction must be 'rowwise' or 'columnwise', got {direction!r}")
    return 0


def block_axes(direction: str) -> tuple[int, ...]:
    """The same for each result of a call that also takes "both"."""
    if direction not in ("rowwise", "columnwise", "both"):
        raise ValueError(f"direction must be 'rowwise', 'columnwise' or 'both', got {direction!r}")
    return (1, 0) if direction == "both" else (1,) if direction == "rowwise" else (0,)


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
    """`scale_extents`, padded to whole swizzle tiles."""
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
    format: Format, shape: Sequence[int], axis: int, layout: str, groups: Grouping | None = None
) -> dict[str, BufferSpec]:
    """Every buffer of a quantized tensor, by name, in the order in which they are held."""
    check_layout(format, layout)
    rows, columns = matrix_shape(shape)
    packed = (*shape[:-1], packed_length(format.element, columns))
    extents = scale_extents(format, rows, columns, axis)
    specs = {"data": _plain_spec(packed, torch.uint8, format.element.dtype)}
    if groups is None:
        specs["scales"] = _scale_spec(format, *extents, axis, layout)
    else:
        down = GroupRows.of(format, columns, axis, "linear").most(rows, groups[0])
        across = extents[axis]
        if layout == "swizzled":
            size = grouped_swizzled_size(down, across, axis, groups[0])
            specs["scales"] = _plain_spec((size,), torch.uint8, format.scale_dtype)
        else:
            extents = (down, across) if axis == 1 else (across, down)
            specs["scales"] = _scale_spec(format, *extents, axis, layout)
    if format.has_line_scales:
        specs["tensor_scale"] = _plain_spec((rows, 1) if axis == 1 else (1, columns), torch.float32)
    elif format.has_tensor_scale:
        specs["tensor_scale"] = _plain_spec(() if groups is None else (groups[0],), torch.float32)
    if groups is not None:
        specs["group_sizes"] = _plain_spec((groups[0],), groups[1])
    return specs


def _plain_spec(
    shape: tuple[int, ...], dtype: torch.dtype, view_dtype: torch.dtype | None = None
) -> BufferSpec:
    strides = contiguous_strides(shape) if shape else ()
    return BufferSpec(shape, strides, dtype, dtype if view_dtype is None else view_dtype)


def _scale_spec(format: Format, outer: int, inner: int, axis: int, layout: str) -> BufferSpec:
    if layout == "swizzled":
        outer, inner = swizzled_extents(outer, inner)
        return _plain_spec((outer * inner,), torch.uint8, format.scale_dtype)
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

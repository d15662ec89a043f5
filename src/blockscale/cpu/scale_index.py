"""Where a block's scale lies. Either layout is five strides, so one kernel serves both."""

from __future__ import annotations

from typing import NamedTuple

from ..formats import Format
from ..jobs import Blocking
from ..layouts import scale_extents, swizzled_extents
from .vector import Value


class ScaleStrides(NamedTuple):
    """The bytes between scales that are 128, 32 and 1 lines apart, and 4 and 1 blocks apart."""

    outer_128: int
    outer_32: int
    outer_1: int
    inner_4: int
    inner_1: int


def scale_strides(
    format: Format, rows: int, columns: int, blocking: Blocking, linear: tuple[int, int]
) -> ScaleStrides:
    if blocking.layout == "swizzled":
        _, inner = swizzled_extents(*scale_extents(format, rows, columns, blocking.axis))
        return ScaleStrides(128 * inner, 4, 16, 512, 1)
    outer, inner = linear
    return ScaleStrides(128 * outer, 32 * outer, outer, 4 * inner, inner)


def scale_offset(strides: ScaleStrides, outer: Value, inner: Value) -> Value:
    line = (outer >> 7) * strides.outer_128 + ((outer >> 5) & 3) * strides.outer_32
    line += (outer & 31) * strides.outer_1
    return line + (inner >> 2) * strides.inner_4 + (inner & 3) * strides.inner_1

"""Where a block's scale lies. Either layout is five strides, so one step serves both."""

from typing import Any, NamedTuple

from ...formats import Format
from ...layouts import scale_extents, swizzled_extents
from ..runtime.operands import Address, Place
from ..runtime.program import Shape
from ..simd.vector import Value


class Scales(NamedTuple):
    """An operand: the scales of the matrix in which the panel lies at `place`."""

    address: Any
    place: Any
    #: The bytes between scales that are 128, 32 and 1 lines apart, and 4 and 1 blocks apart.
    outer_128: Any
    outer_32: Any
    outer_1: Any
    inner_4: Any
    inner_1: Any

    def at(self, line: Value, block: Value) -> Value:
        outer = (line >> 7) * self.outer_128 + ((line >> 5) & 3) * self.outer_32
        address: Value = self.address + outer + (line & 31) * self.outer_1 + self.across(block)
        return address

    def across(self, blocks: Value) -> Value:
        """The bytes from a line's first scale, or from any fourth, to one `blocks` further on."""
        offset: Value = (blocks >> 2) * self.inner_4 + (blocks & 3) * self.inner_1
        return offset


def linear(format: Format, address: Address, place: Place, strides: tuple[int, int]) -> Scales:
    outer, inner = (stride * format.scale_dtype.itemsize for stride in strides)
    if format.is_one_block:
        return Scales(address, place, 0, 0, 0, 0, 0)
    if format.block_lines == 128:  # one scale for all lines of a square
        return Scales(address, place, outer, 0, 0, 4 * inner, inner)
    return Scales(address, place, 128 * outer, 32 * outer, outer, 4 * inner, inner)


def swizzled(format: Format, address: Address, place: Place, matrix: Shape, axis: int) -> Scales:
    _, inner = swizzled_extents(*scale_extents(format, *matrix, axis))
    return in_tiles(address, place, inner)


def in_tiles(address: Any, place: Any, inner: Any) -> Scales:
    """Swizzled scales whose lines are padded to `inner` blocks."""
    return Scales(address, place, inner * 128, 4, 16, 512, 1)

"""The jobs of swizzles and their inverses."""

from dataclasses import dataclass
from typing import NamedTuple

from ..layouts import SWIZZLE_INNER, SWIZZLE_OUTER, cdiv
from . import Groups


class ScaleLines(NamedTuple):
    """Linear scales as the swizzle sees them in either direction: lines (outer) of blocks."""

    outer: int
    inner: int
    outer_stride: int
    inner_stride: int

    @property
    def tiles(self) -> int:
        return cdiv(self.outer, SWIZZLE_OUTER) * cdiv(self.inner, SWIZZLE_INNER)


@dataclass(frozen=True)
class SwizzleJob:
    """Tensors: the source, the result, then the group sizes if there are any."""

    lines: ScaleLines
    #: The linear matrix's axis along which blocks run. Groups divide its axis 0.
    axis: int
    #: Whether the source is the swizzled side.
    inverse: bool
    groups: Groups | None = None

    @property
    def shape(self) -> tuple[int, int]:
        """Of the linear matrix."""
        outer, inner = self.lines.outer, self.lines.inner
        return (outer, inner) if self.axis == 1 else (inner, outer)

    @property
    def is_empty(self) -> bool:
        rows, columns = self.shape
        has_padding = not self.inverse and self.groups is not None and self.groups.count > 0
        return not (columns and (rows or has_padding))


@dataclass(frozen=True)
class SwizzleListJob:
    """Tensors: the sources, then the results or, with `offsets`, the one buffer that holds them."""

    items: tuple[ScaleLines, ...]
    axis: int
    inverse: bool
    offsets: tuple[int, ...] | None = None

    @property
    def is_empty(self) -> bool:
        return not any(lines.tiles for lines in self.items)

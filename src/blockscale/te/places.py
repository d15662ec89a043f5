"""Where the elements of a view lie in the tensor that was cast."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..layouts import contiguous_strides, matrix_shape, round_up, span


def as_matrix(shape: Sequence[int]) -> tuple[int, int]:
    """Rank 0 is one row of one element."""
    return matrix_shape(shape or (1,))


class Box(NamedTuple):
    """A run of rows and a run of columns of the `[M, K]` matrix. The ends are exclusive."""

    top: int
    left: int
    bottom: int
    right: int

    @classmethod
    def all_of(cls, shape: Sequence[int]) -> Box:
        return cls(0, 0, *as_matrix(shape))

    @property
    def shape(self) -> tuple[int, int]:
        return self.bottom - self.top, self.right - self.left

    def widened(self, sides: tuple[int, int], whole_shape: Sequence[int]) -> Box:
        """To the edges of the blocks with these sides that it touches."""
        (height, width), (rows, columns) = sides, as_matrix(whole_shape)
        return Box(
            self.top // height * height,
            self.left // width * width,
            min(round_up(self.bottom, height), rows),
            min(round_up(self.right, width), columns),
        )


class Place(NamedTuple):
    """A view's geometry, as if the tensor that was cast (the whole) were plain and contiguous."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, view: torch.Tensor) -> Place:
        return cls(tuple(view.shape), view.stride(), int(view.storage_offset()), view.dtype)

    @classmethod
    def of_box(cls, box: Box, whole_shape: Sequence[int], dtype: torch.dtype) -> Place:
        _, columns = as_matrix(whole_shape)
        return cls(box.shape, (columns, 1), box.top * columns + box.left, dtype)

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    @property
    def end(self) -> int:
        return self.offset + span(self.shape, self.strides)

    def select(self, plain: torch.Tensor, start: int = 0) -> torch.Tensor:
        """On the memory of `plain`, which begins with element `start` of the whole."""
        view = torch.empty(0, dtype=self.dtype, device=plain.device)
        offset = 0 if self.is_empty else self.offset - start
        return view.set_(plain.untyped_storage(), offset, self.shape, self.strides)

    def is_all_of(self, whole_shape: Sequence[int], dtype: torch.dtype) -> bool:
        """Whether the view has every element in order, in any shape."""
        if self.dtype != dtype or math.prod(self.shape) != math.prod(whole_shape):
            return False
        return self.is_empty or self.box(self.shape) is not None

    def box(self, whole_shape: Sequence[int]) -> Box | None:
        """The box that has exactly these elements, in this order, if there is one."""
        (height, width), (rows, columns) = as_matrix(self.shape), as_matrix(whole_shape)
        top, left = divmod(self.offset, columns or 1)
        if top + height > rows or left + width > columns:
            return None
        wanted = contiguous_strides((*self.shape[:-1], columns))
        steps = zip(self.shape, self.strides, wanted, strict=False)  # rank 0 has none
        if self.is_empty or all(size == 1 or stride == dense for size, stride, dense in steps):
            return Box(top, left, top + height, left + width)
        return None

    def bounds(self, whole_shape: Sequence[int], dtype: torch.dtype) -> Box:
        """A box that holds all its elements."""
        if self.is_empty:
            return Box(0, 0, 0, 0)
        if self.dtype != dtype:
            return Box.all_of(whole_shape)
        _, columns = as_matrix(whole_shape)
        top, left = divmod(self.offset, columns)
        right = left + span(self.shape, [stride % columns for stride in self.strides])
        if right > columns:
            left, right = 0, columns
        return Box(top, left, (self.end - 1) // columns + 1, right)

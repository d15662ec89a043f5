"""Sees inputs and scales as the matrices that kernels read."""

import itertools

import torch

from ...layouts import matrix_shape
from ...tensor import QuantizedTensor


def _row_stride(x: torch.Tensor) -> int | None:
    """The one stride that steps through all leading dimensions, if there is one."""
    leading = [(n, s) for n, s in zip(x.shape[:-1], x.stride()[:-1], strict=True) if n != 1]
    for (_, stride), (size, next_stride) in itertools.pairwise(leading):
        if stride != size * next_stride:
            return None
    return leading[-1][1] if leading else 0


def needs_copy(x: torch.Tensor) -> bool:
    """Whether two strides cannot describe `x`, or its memory holds its negation."""
    return _row_stride(x) is None or x.is_neg()


def scale_strides(q: QuantizedTensor) -> tuple[int, int]:
    """Those of linear scales, between lines and between blocks. Swizzled scales have none."""
    strides, axis = q._raw_scales.stride(), q._encoding.axis
    return (strides[1 - axis], strides[axis]) if len(strides) == 2 else (0, 0)


def matrix_view(x: torch.Tensor) -> tuple[int, int, int, int]:
    """Rows, columns and their strides, of `x` or of the copy that it needs."""
    rows, columns = matrix_shape(x.shape)
    if needs_copy(x):
        return rows, columns, columns, 1
    return rows, columns, _row_stride(x) or 0, 1 if columns == 1 else x.stride(-1)

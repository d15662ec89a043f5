"""Plans how the tensors of a call become the matrices that kernels read."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ...jobs.casts import Inputs
from ...layouts import contiguous_strides
from ...ops.casts import fused
from ...ops.casts.fused import TensorInputs
from ...ops.casts.matrix import matrix_view, needs_copy
from ...torch_private import alias

Convert = Callable[[torch.Tensor], torch.Tensor]


class Matrix(NamedTuple):
    #: On meta.
    model: torch.Tensor
    of: Convert


def on_meta(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def joined(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """`torch.cat`, with the `out=` that keeps autocast from it."""
    result = tensors[0].new_empty((sum(map(len, tensors)), *tensors[0].shape[1:]))
    return torch.cat([tensor.detach() for tensor in tensors], out=result)


def plan_matrix(tensor: torch.Tensor, needs_rows: bool) -> Matrix:
    """As `[M, K]`, and a copy only if it must be. A fused kernel `needs_rows` to be contiguous."""
    rows, columns, *strides = matrix_view(tensor)
    copies = needs_copy(tensor) or (needs_rows and strides[1] != 1)
    shape, steps = (rows, columns), (columns, 1) if copies else tuple(strides)
    model = torch.empty_strided(shape, steps, dtype=tensor.dtype, device="meta")
    if copies:
        dense = torch.contiguous_format
        return Matrix(model, lambda t: t.detach().clone(memory_format=dense).view(shape))
    if (tensor.shape, tensor.stride()) == (shape, steps):
        return Matrix(model, lambda t: t)
    return Matrix(model, lambda t: alias(t, shape, steps, 0))


def plan_norm_weight(weight: torch.Tensor, dtype: torch.dtype) -> Matrix:
    """Beside an input of this `dtype`."""
    row = fused.as_rows(weight, dtype)
    model = torch.empty_like(row, device="meta")
    if row.data_ptr() == weight.data_ptr() and row.dtype == weight.dtype:
        return Matrix(model, lambda t: t)
    return Matrix(model, lambda t: fused.as_rows(t, dtype).view(-1))


def plan_shape(shape: tuple[int, ...]) -> Convert:
    """Gives a new matrix this shape. Autograd would refuse a write to a view."""
    shape, strides = tuple(shape), contiguous_strides(shape)
    return (lambda t: t) if len(shape) == 2 else lambda t: alias(t, shape, strides, 0)


def whole(hidden: torch.Tensor, grad: torch.Tensor | None = None) -> TensorInputs:
    """What `halves` is to a gated activation, for one without a gate."""
    return Inputs(hidden, None, grad)


def halves(hidden: torch.Tensor, grad: torch.Tensor | None = None) -> TensorInputs:
    """The gate and `up`, which lie side by side."""
    (rows, columns), strides = hidden.shape, hidden.stride()
    shape, start = (rows, columns // 2), columns // 2 * strides[1]
    return Inputs(alias(hidden, shape, strides, 0), alias(hidden, shape, strides, start), grad)

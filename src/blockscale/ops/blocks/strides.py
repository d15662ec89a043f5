"""The order of a tensor's axes in memory, which results keep as torch's elementwise ones do."""

import math

import torch

Strides = tuple[int, ...]


def dense_strides(tensor: torch.Tensor) -> Strides:
    """Without gaps, with a contiguous last axis, and with the others in the tensor's order."""
    shape, given = tensor.shape, tensor.stride()
    outer_first = sorted(range(len(shape) - 1), key=lambda axis: -(given[axis] or math.inf))
    strides, step = [1] * len(shape), max(1, shape[-1])
    for axis in reversed(outer_first):
        strides[axis] = step
        step *= max(1, shape[axis])
    return tuple(strides)


def has_plain_rows(tensor: torch.Tensor) -> bool:
    """Whether a kernel can read the last axis as it lies in memory."""
    return (tensor.stride(-1) == 1 or tensor.shape[-1] == 1) and not tensor.is_neg()


def row_stride(tensor: torch.Tensor, dense: Strides) -> int | None:
    """Of the matrix that has the tensor's rows in the order of `dense`, if memory holds one."""
    if not has_plain_rows(tensor):
        return None
    *sizes, columns = tensor.shape
    steps = [(dense[axis], tensor.stride(axis)) for axis, size in enumerate(sizes) if size > 1]
    stride = min(steps)[1] if steps else columns
    return stride if all(given * columns == step * stride for step, given in steps) else None

"""Gives each of the layers that share a GEMM a dense result of its own."""

from collections.abc import Callable, Sequence

import torch

from ...jobs.blocks import SplitJob
from ...layouts import contiguous_strides, matrix_shape
from ...memory import allocator
from ..planning.plans import Plan
from . import kernels


def plan_split(
    shape: Sequence[int], widths: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Callable[[torch.Tensor], tuple[torch.Tensor, ...]]:
    """`torch.split_with_sizes_copy` of the last axis of a contiguous tensor of this `shape`."""
    run = Plan(kernels.plan_split, SplitJob(dtype, matrix_shape(shape)[0], widths), device).run
    shapes = [(*shape[:-1], width) for width in widths]
    allocators = [allocator(one, contiguous_strides(one), dtype, device) for one in shapes]

    def split(whole: torch.Tensor) -> tuple[torch.Tensor, ...]:
        parts = [new() for new in allocators]
        run((whole, *parts))
        return tuple(parts)

    return split

"""New tensors for warm calls, by the functions that Inductor's generated code uses.

They skip torch's argument parser and dispatcher, which take two thirds of `torch.empty`'s time.
No mode or tracer sees them, so they are for plans alone.
"""

import functools
from collections.abc import Callable, Sequence

import torch

from . import torch_private

Allocator = Callable[[], torch.Tensor]


def allocator(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Allocator:
    """Each call of it is `torch.empty_strided` of these arguments."""
    shape, strides = tuple(map(int, shape)), tuple(map(int, strides))  # they take no other types
    if device.type == "cpu":
        return functools.partial(torch_private.empty_strided_cpu, shape, strides, dtype)
    anywhere = functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
    if device.type != "cuda":
        return anywhere
    on_current = functools.partial(torch_private.empty_strided_cuda, shape, strides, dtype)
    index, current_device = device.index, torch_private.current_device
    return lambda: on_current() if current_device() == index else anywhere()

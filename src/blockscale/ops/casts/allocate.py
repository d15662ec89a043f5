"""Allocates quantized tensors."""

from collections.abc import Sequence

import torch

from ...checks import check_dense, checked_grouping, checked_shape
from ...formats import Format, Hadamard
from ...layouts import Direction, Layout, block_axis
from ...tensor import Encoding, QuantizedTensor


def allocate(
    encoding: Encoding, shape: Sequence[int], device: torch.device | str | int
) -> QuantizedTensor:
    specs = encoding.specs(shape).values()
    buffers = [
        torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=device)
        for spec in specs
    ]
    return QuantizedTensor(encoding, tuple(buffers))


def empty(
    shape: Sequence[int],
    format: Format | str,
    *,
    direction: Direction = "rowwise",
    layout: Layout = "linear",
    dtype: torch.dtype = torch.bfloat16,
    device: torch.device | str | int | None = None,
    hadamard: Hadamard = False,
    group_sizes: torch.Tensor | None = None,
) -> QuantizedTensor:
    """Uninitialised buffers for the cast of a tensor of `shape` and `dtype`, to pass as `out=`.

    `device` defaults to "cuda", or to the CPU on a machine without a GPU. For `quantize_grouped`,
    give `group_sizes`, of which only the length and the dtype count.
    """
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    shape, groups = checked_shape(shape), None
    if group_sizes is not None:
        check_dense("group_sizes", group_sizes)
        groups = checked_grouping(group_sizes, group_sizes.device, shape)
    encoding = Encoding.of(shape, format, block_axis(direction), layout, dtype, hadamard, groups)
    return allocate(encoding, shape, device)

"""Where the groups of a grouped `QuantizedTensor` lie in its scales."""

import torch

from ...layouts import GroupRows, group_edges, matrix_shape
from ...tensor import QuantizedTensor


def group_offsets(q: QuantizedTensor) -> torch.Tensor:
    """Where each group starts along the first axis of `q.scales`, as int64 on q's device.

    That counts the rows of linear scales, and the bytes of swizzled ones.
    """
    if not isinstance(q, QuantizedTensor):
        raise TypeError(f"q must be a QuantizedTensor, got {type(q).__name__}")
    q._check("q")
    extents = scale_extents(q, q.layout)
    return extents.cumsum(0) - extents


def scale_extents(q: QuantizedTensor, layout: str) -> torch.Tensor:
    """What each group would take of the first axis of scales in this layout."""
    if q.group_sizes is None:
        raise ValueError("q has no groups; quantize_grouped gives a tensor that has")
    rows, columns = matrix_shape(q.shape)
    sizes = group_edges(q.group_sizes, rows).diff()
    extents: torch.Tensor = GroupRows.of(q.format, columns, q._encoding.axis, layout).extent(sizes)
    return extents


def group_of_rows(edges: torch.Tensor, rows: int) -> torch.Tensor:
    """From `group_edges`. Rows past the last group get the number of groups."""
    return torch.searchsorted(edges[1:], torch.arange(rows, device=edges.device), right=True)

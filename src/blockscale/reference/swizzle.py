"""The 128x4 tile order of scales: a permutation of axes, and for groups an index formula."""

import torch
import torch.nn.functional as F

from ..layouts import cdiv, group_edges, grouped_swizzled_size, swizzled_extents


def swizzle(scales: torch.Tensor, axis: int) -> torch.Tensor:
    """Linear `uint8` scales of blocks along `axis`, to flat tiles padded with zeros."""
    lines = scales.movedim(axis, 1)
    outer, inner = swizzled_extents(*lines.shape)
    padded = F.pad(lines, (0, inner - lines.shape[1], 0, outer - lines.shape[0]))
    return padded.reshape(outer // 128, 4, 32, inner // 4, 4).transpose(1, 3).flatten()


def unswizzle(flat: torch.Tensor, shape: tuple[int, ...], axis: int) -> torch.Tensor:
    """The inverse, for linear scales of `shape`."""
    lines, blocks = shape[1 - axis], shape[axis]
    outer, inner = swizzled_extents(lines, blocks)
    padded = flat.reshape(outer // 128, inner // 4, 32, 4, 4).transpose(1, 3).reshape(outer, inner)
    return padded[:lines, :blocks].movedim(1, axis).contiguous()


def swizzle_groups(scales: torch.Tensor, axis: int, sizes: torch.Tensor) -> torch.Tensor:
    """Each group of rows swizzled on its own, one after another, then zeros."""
    rows, columns = scales.shape
    flat = scales.new_zeros(grouped_swizzled_size(rows, columns, axis, len(sizes)) + 1)
    flat[_grouped_offsets(rows, columns, axis, sizes)] = scales
    return flat[:-1]


def unswizzle_groups(
    flat: torch.Tensor, shape: tuple[int, int], axis: int, sizes: torch.Tensor
) -> torch.Tensor:
    """The inverse. Rows that no group has are zeros."""
    return F.pad(flat.flatten(), (0, 1))[_grouped_offsets(*shape, axis, sizes)]


def _grouped_offsets(rows: int, columns: int, axis: int, sizes: torch.Tensor) -> torch.Tensor:
    """Each scale's byte, or -1 in a row that no group has. Reads no size on the host."""
    edges = group_edges(sizes, rows)
    down, across = (128, 4) if axis == 1 else (4, 128)
    tiles_down = F.pad((edges.diff() + down - 1) // down, (0, 1))
    first_tile = (tiles_down.cumsum(0) - tiles_down) * cdiv(columns, across)

    row = torch.arange(rows, device=sizes.device)[:, None]
    column = torch.arange(columns, device=sizes.device)
    group = torch.searchsorted(edges, row, right=True) - 1
    row = row - edges[group]
    outer, inner = (row, column) if axis == 1 else (column, row)
    tiles_per_line = cdiv(columns, across) if axis == 1 else tiles_down[group]
    tile = first_tile[group] + outer // 128 * tiles_per_line + inner // 4
    offsets = 512 * tile + 16 * (outer % 32) + 4 * (outer % 128 // 32) + inner % 4
    return torch.where(group < len(sizes), offsets, -1)

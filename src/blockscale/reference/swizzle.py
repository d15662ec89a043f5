"""The 128x4 tile order of scales, as a permutation of axes."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from ..layouts import swizzled_extents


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

"""Casts of a matrix. Codes and scales are `uint8`, and scales are linear."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from ..formats import Format
from . import codec


def quantize(matrix: torch.Tensor, format: Format, axis: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes and scales for blocks along `axis`. A partial block is padded with zeros."""
    lines = matrix.detach().float().movedim(axis, 1)
    length = lines.shape[1]
    padded = F.pad(lines, (0, -length % format.block_length))
    blocks = padded.unflatten(1, (padded.shape[1] // format.block_length, format.block_length))

    amax = torch.where(blocks.isnan(), 0.0, blocks.abs()).amax(dim=2)
    scales = codec.encode_scale(amax, format.element)
    codes = codec.encode(blocks * codec.decode_scale(254 - scales)[:, :, None], format.element)

    codes = codes.flatten(1)[:, :length]
    return codes.movedim(1, axis).contiguous(), scales.movedim(1, axis).contiguous()


def dequantize(
    codes: torch.Tensor, scales: torch.Tensor, format: Format, axis: int, dtype: torch.dtype
) -> torch.Tensor:
    """Each code's value times its block's scale in fp32, rounded once to `dtype`."""
    factors = codec.decode_scale(scales).repeat_interleave(format.block_length, dim=axis)
    values = codec.decode(codes, format.element) * factors.narrow(axis, 0, codes.shape[axis])
    return codec.narrow(values, dtype)

"""Puts MX and NVFP4 operands in the form that torch's `scaled_grouped_mm` wants, and calls it.

It takes the ends of the groups, codes whose summed axis is contiguous, and scales that are swizzled
for each group. Bad ends would fail a device assert, and it leaves unwritten what no group has. The
call is checked against torch's shape rules and source, and has not run on a GPU.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...jobs.gemm import Bias
from ...layouts import SWIZZLE_INNER, SWIZZLE_OUTER, group_edges, matrix_shape, round_up
from ...tensor import QuantizedTensor
from ..casts.groups import group_of_rows
from ..swizzles.scales import swizzle_scales
from ..swizzles.tensors import unswizzle
from .native import scale_kinds, zero_padded
from .paths import SCALED_GROUPED_STEP


def multiply(a: QuantizedTensor, b: QuantizedTensor, sizes: Tensor, bias: Bias) -> Tensor:
    """For a checked call that has no empty side, and that `choose_scaled_grouped` gives to it."""
    assert bias is None
    edges = group_edges(sizes, a.shape[0])
    if a.direction == "columnwise":
        b_edges, (out, is_written) = edges, _sum_over_tokens(a, b, edges)
    else:
        b_edges = torch.arange(len(edges), device=edges.device) * b.shape[1]
        out, is_written = _tokens_by_experts(a, b, edges, b_edges)
    is_valid = _has_groups(a, edges) & _has_groups(b, b_edges)
    is_poisoned = ~is_valid if a.direction == "columnwise" else is_written & ~is_valid
    filling = torch.where(is_poisoned, torch.nan, 0).to(out.dtype)
    return torch.where(is_written & is_valid, out, filling, out=out)


def _tokens_by_experts(
    a: QuantizedTensor, b: QuantizedTensor, edges: Tensor, b_edges: Tensor
) -> tuple[Tensor, Tensor]:
    """The product, and which of its rows have a group."""
    (rows, depth), count, length = a.shape, b.shape[0], a.format.block_length
    codes, width = b._raw_data, b.shape[1]
    if b.direction == "columnwise":
        codes, width = _transposed(codes, b.format.element.bits), b.shape[2]
    blocks = round_up(depth // length, SWIZZLE_INNER)
    each = round_up(width, SWIZZLE_OUTER) * blocks
    scales = _scales(a, edges).view(-1, blocks), _scales(b, b_edges)[: count * each].view(-1, each)
    out = _call(a, b, (a._raw_data, codes), scales, edges[1:], 1)
    return out, (torch.arange(rows, device=edges.device) < edges[-1])[:, None]


def _sum_over_tokens(
    a: QuantizedTensor, b: QuantizedTensor, edges: Tensor
) -> tuple[Tensor, Tensor]:
    """The product, and which of its groups have a token.

    Zero codes fill each group up to whole steps. The swizzle's own padding covers their scales.
    """
    step, sizes, rows = SCALED_GROUPED_STEP, edges.diff(), a.shape[0]
    starts = F.pad(((sizes + step - 1) // step * step).cumsum(0), (1, 0))
    padded = round_up(rows + (step - 1) * len(sizes), step)
    groups = group_of_rows(starts, padded).clamp(max=len(sizes) - 1)
    sources = torch.arange(padded, device=edges.device) + (edges - starts)[groups]
    is_padding = (sources >= edges[groups + 1])[:, None]
    sources = sources.clamp(max=rows - 1)
    codes, scales = [], []
    for q in a, b:
        gathered = q._raw_data.index_select(0, sources).masked_fill_(is_padding, 0)
        codes.append(_transposed(gathered, q.format.element.bits))
        scales.append(_scales(q, edges).view(round_up(q.shape[1], SWIZZLE_OUTER), -1))
    out = _call(a, b, (*codes,), (*scales,), starts[1:], step)
    return out, (sizes > 0)[:, None, None]


def _transposed(codes: Tensor, bits: int) -> Tensor:
    """Of the last two axes. Two 4-bit codes share a byte along the last, the first one low."""
    if bits == 4:
        even, odd = codes[..., ::2, :], codes[..., 1::2, :]
        codes = torch.stack([even & 15 | odd << 4, even >> 4 | odd & 240], -1).flatten(-2)
    return codes.mT.contiguous()


def _scales(q: QuantizedTensor, edges: Tensor) -> Tensor:
    """Flat and swizzled for each group, in a buffer that is large enough for any groups."""
    if q.layout == "swizzled":
        if q.group_sizes is not None:
            return q.scales
        q = unswizzle(q)
    lines, length = edges.diff(), q.format.block_length
    if q.direction == "columnwise":
        lines = (lines + length - 1) // length
    return swizzle_scales(q.scales, q.direction, lines)


def _has_groups(q: QuantizedTensor, edges: Tensor) -> Tensor:
    """Whether it was cast as a whole, or in these groups."""
    if q.group_sizes is None:
        return edges.new_ones((), dtype=torch.bool)
    return (group_edges(q.group_sizes, matrix_shape(q.shape)[0]) == edges).all()


def _call(
    a: QuantizedTensor,
    b: QuantizedTensor,
    codes: tuple[Tensor, ...],
    scales: tuple[Tensor, ...],
    ends: Tensor,
    least: int,
) -> Tensor:
    """If all groups are empty, the last gets the `least` rows, so that the kernel has work."""
    offsets = ends.int()
    offsets[-1:].clamp_(min=least)
    operands, levels = [], []
    for q, data, blocks in zip((a, b), codes, scales, strict=True):
        operands.append(zero_padded(data, data.shape).view(q.format.element.dtype))
        level = [zero_padded(blocks.view(torch.uint8), blocks.shape).view(blocks.dtype)]
        if q.tensor_scale is not None:  # the kernel reads one for each group
            level.append(q.tensor_scale.reshape(-1).expand(len(ends)).contiguous())
        levels.append(level)
    numbers = scale_kinds(a.format, False, len(levels[0]))
    kinds, swizzles = [*map(F.ScalingType, numbers[0])], [*map(F.SwizzleType, numbers[1])]
    left, right = operands[0], operands[1].mT
    product: Tensor = F.scaled_grouped_mm(  # type: ignore[attr-defined]
        left, right, levels[0], kinds, levels[1], kinds, swizzles, swizzles, offs=offsets
    )
    return product

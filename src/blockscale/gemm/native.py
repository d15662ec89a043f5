"""Puts operands in the shapes and strides that torch's `scaled_mm` wants, and calls it.

Operands of the usual sizes go as they are. Others are copied, with zero codes for padding. The MX
and NVFP4 calls are checked against torch's shape rules and source, and have not run on a GPU.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.nn.functional import ScalingType, SwizzleType

from ..formats import WHOLE
from ..layouts import cdiv, round_up
from ..ops.swizzle import swizzle
from ..tensor import QuantizedTensor

_ALIGNMENT = 16


class _Scales(NamedTuple):
    tensors: list[torch.Tensor]
    kinds: list[ScalingType]
    swizzles: list[SwizzleType] | None = None


def multiply(
    a: QuantizedTensor, b: QuantizedTensor, bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    """Of matrices that are not empty."""
    format, (rows, width), columns = a.format, a._buffers[0].shape, len(b._buffers[0])
    in_blocks = not format.has_byte_scales and format.block_length != WHOLE
    by_row = format.is_one_block_a_line or b.format.is_one_block_a_line
    # A row of codes fills whole blocks and 16-byte words, and a run of fp32 scales whole words.
    width = round_up(width, max(_ALIGNMENT, format.block_length * format.element.bits // 8))
    a_lines = round_up(rows, max(4, format.block_lines)) if in_blocks else rows
    b_lines = round_up(columns, max(16, b.format.block_lines if in_blocks else 1))

    # MXFP4's GEMM ignores a bias, and the others take one only in a 16-bit result's own dtype.
    only_bf16 = format.scale_type == "e8m0" and format.element.bits == 4
    fused = bias is not None and bias.dtype == dtype != torch.float32 and not only_bf16
    late = None if fused else bias
    first, second = _scales(a, a_lines, by_row), _scales(b, b_lines, by_row)
    if by_row:
        second.tensors[0] = second.tensors[0].view(1, b_lines)
    product = F.scaled_mm(
        _codes(a, a_lines, width),
        _codes(b, b_lines, width).t(),
        *first[:2],
        *second[:2],
        first.swizzles,
        second.swizzles,
        _padded(bias, (b_lines,)) if bias is not None and fused else None,
        dtype if late is None or only_bf16 else torch.float32,
    )
    if (a_lines, b_lines) != (rows, columns):
        product = product[:rows, :columns].clone(memory_format=torch.contiguous_format)
    return product if late is None else product.add_(late).to(dtype)


def _padded(tensor: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Contiguous and aligned, with zeros after the end of each axis."""
    if tensor.shape == shape and tensor.is_contiguous() and tensor.data_ptr() % _ALIGNMENT == 0:
        return tensor
    padded = tensor.new_zeros(shape)
    padded[tuple(map(slice, tensor.shape))] = tensor
    return padded


def _codes(q: QuantizedTensor, lines: int, width: int) -> torch.Tensor:
    codes = _padded(q._buffers[0], (lines, width))
    if lines == 1:  # then the stride of its rows may be anything, and torch reads it
        codes = codes.as_strided((1, width), (width, 1))
    return codes.view(q.format.element.dtype)


def _scales(q: QuantizedTensor, lines: int, by_row: bool) -> _Scales:
    format, scales = q.format, q._buffers[1]
    if format.has_byte_scales:
        # The swizzle's own padding covers that of the codes.
        flat = scales if q.layout == "swizzled" else swizzle(q)._buffers[1]
        tensors = [_padded(flat, flat.shape).view(format.scale_dtype), *q._buffers[2:]]
        if not format.has_tensor_scale:
            return _Scales(tensors, [ScalingType.BlockWise1x32], [SwizzleType.SWIZZLE_32_4_4])
        kinds = [ScalingType.BlockWise1x16, ScalingType.TensorWise]
        return _Scales(tensors, kinds, [SwizzleType.SWIZZLE_32_4_4, SwizzleType.NO_SWIZZLE])
    if by_row:
        scales = _padded(scales.expand(len(q._buffers[0]), 1), (lines, 1))
        return _Scales([scales.as_strided((lines, 1), (1, 1))], [ScalingType.RowWise])
    if format.is_one_block:
        return _Scales([_padded(scales, (1, 1))], [ScalingType.TensorWise])
    blocks = scales.shape[1]
    if format.block_lines == 1:
        kind, scales = ScalingType.BlockWise1x128, _padded(scales.t(), (blocks, lines))
    else:
        shape = cdiv(lines, format.block_lines), round_up(blocks, 4)
        kind, scales = ScalingType.BlockWise128x128, _padded(scales, shape)
    outer, inner = scales.shape
    return _Scales([scales.as_strided((inner, outer), (1, inner))], [kind])

"""Puts operands in the shapes and strides that torch's `scaled_mm` wants, and calls it.

Operands of the usual sizes go as they are. Others are copied, with zero codes for padding. The MX
and NVFP4 calls are checked against torch's shape rules and source, and have not run on a GPU.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.nn.functional import ScalingType, SwizzleType

from ...formats import Format
from ...layouts import cdiv, round_up
from ...tensor import QuantizedTensor
from ..swizzles.tensors import swizzle
from .block_scales import has_fp32_blocks
from .finish import finish
from .paths import Product

_ALIGNMENT = 16

#: Gives one of the GEMM's arguments for an operand.
_Argument = Callable[[QuantizedTensor], torch.Tensor]


def plan(
    a: QuantizedTensor,
    b: QuantizedTensor,
    bias_dtype: torch.dtype | None,
    dtype: torch.dtype,
    takes_tensor_scales: bool,
) -> Product:
    """For matrices like these, which are not empty. Unless the GEMM `takes_tensor_scales`, NVFP4's
    multiply its fp32 result."""
    format, (rows, width), columns = a.format, a._raw_data.shape, len(b._raw_data)
    in_blocks = has_fp32_blocks(format)
    by_row = format.is_one_block_a_line or b.format.is_one_block_a_line
    # A row of codes fills whole blocks and 16-byte words, and a run of fp32 scales whole words.
    width = round_up(width, max(_ALIGNMENT, format.block_length * format.element.bits // 8))
    a_lines = round_up(rows, max(4, format.block_lines)) if in_blocks else rows
    b_lines = round_up(columns, max(16, b.format.block_lines if in_blocks else 1))

    # MXFP4's GEMM ignores a bias, and the others take one only in a 16-bit result's own dtype.
    only_bf16 = format.scale_type == "e8m0" and format.element.bits == 4
    scales_after = format.has_tensor_scale and not takes_tensor_scales
    fused = bias_dtype == dtype != torch.float32 and not (only_bf16 or scales_after)
    is_final = (bias_dtype is None or fused) and not scales_after
    written = dtype if is_final or only_bf16 else torch.float32
    levels = 2 if format.has_tensor_scale and takes_tensor_scales else 1

    def second_scales(q: QuantizedTensor) -> torch.Tensor:
        scales = _scales(q, b_lines, by_row)
        return scales.view(1, b_lines) if by_row else scales

    a_codes = _shortcut(lambda q: _codes(q, a_lines, width), a, 0)
    b_codes = _shortcut(lambda q: _codes(q, b_lines, width).t(), b, 0)
    a_scales = _shortcut(lambda q: _scales(q, a_lines, by_row), a, 1)
    b_scales = _shortcut(second_scales, b, 1)
    a_kinds, b_kinds = _kinds(format, by_row, levels), _kinds(b.format, by_row, levels)

    def multiply(a: QuantizedTensor, b: QuantizedTensor, bias: torch.Tensor | None) -> torch.Tensor:
        # `F.scaled_mm` only turns enums into numbers before this, and takes longer than a launch.
        product = torch._scaled_mm_v2(
            a_codes(a),
            b_codes(b),
            [a_scales(a), *a._buffers[2 : 1 + levels]],
            *a_kinds,
            [b_scales(b), *b._buffers[2 : 1 + levels]],
            *b_kinds,
            _padded(bias, (b_lines,)) if bias is not None and fused else None,
            written,
        )
        if (a_lines, b_lines) != (rows, columns):
            product = product[:rows, :columns].clone(memory_format=torch.contiguous_format)
        if is_final:
            return product
        return finish(product, [a._buffers[2], b._buffers[2]] if scales_after else [], bias, dtype)

    return multiply


def _shortcut(argument: _Argument, model: QuantizedTensor, index: int) -> _Argument:
    """`argument` for operands like `model`, in fewer steps if it only views buffer `index`."""
    source, made = model._buffers[index], argument(model)
    if made.data_ptr() != source.data_ptr():
        return argument
    shape, strides, dtype = tuple(made.shape), made.stride(), made.dtype
    reshapes = (shape, strides) != (source.shape, source.stride())
    retypes = dtype != source.dtype

    def view(q: QuantizedTensor) -> torch.Tensor:
        buffer = q._buffers[index]
        if buffer.data_ptr() % _ALIGNMENT:
            return argument(q)
        if reshapes:
            buffer = buffer.as_strided(shape, strides)
        return buffer.view(dtype) if retypes else buffer

    return view


def _padded(tensor: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Contiguous and aligned, with zeros after the end of each axis."""
    if tensor.shape == shape and tensor.is_contiguous() and tensor.data_ptr() % _ALIGNMENT == 0:
        return tensor
    padded = tensor.new_zeros(shape)
    padded[tuple(map(slice, tensor.shape))] = tensor
    return padded


def _codes(q: QuantizedTensor, lines: int, width: int) -> torch.Tensor:
    codes = _padded(q._raw_data, (lines, width))
    if lines == 1:  # then the stride of its rows may be anything, and torch reads it
        codes = codes.as_strided((1, width), (width, 1))
    return codes.view(q.format.element.dtype)


def _scales(q: QuantizedTensor, lines: int, by_row: bool) -> torch.Tensor:
    format, scales = q.format, q._raw_scales
    if format.has_byte_scales:
        # The swizzle's own padding covers that of the codes.
        flat = scales if q.layout == "swizzled" else swizzle(q)._raw_scales
        return _padded(flat, flat.shape).view(format.scale_dtype)
    if by_row:
        scales = _padded(scales.expand(len(q._raw_data), 1), (lines, 1))
        return scales.as_strided((lines, 1), (1, 1))
    if format.is_one_block:
        return _padded(scales, (1, 1))
    blocks = scales.shape[1]
    if format.block_lines == 1:
        scales = _padded(scales.t(), (blocks, lines))
    else:
        scales = _padded(scales, (cdiv(lines, format.block_lines), round_up(blocks, 4)))
    outer, inner = scales.shape
    return scales.as_strided((inner, outer), (1, inner))


def _kinds(format: Format, by_row: bool, levels: int) -> tuple[list[int], list[int]]:
    """The `ScalingType` of each of an operand's scales, and any `SwizzleType`, as numbers."""
    if format.has_tensor_scale:
        kinds = [ScalingType.BlockWise1x16.value, ScalingType.TensorWise.value]
        swizzles = [SwizzleType.SWIZZLE_32_4_4.value, SwizzleType.NO_SWIZZLE.value]
        return kinds[:levels], swizzles[:levels]
    if format.has_byte_scales:
        return [ScalingType.BlockWise1x32.value], [SwizzleType.SWIZZLE_32_4_4.value]
    if by_row:
        return [ScalingType.RowWise.value], []
    if format.is_one_block:
        return [ScalingType.TensorWise.value], []
    kind = ScalingType.BlockWise1x128 if format.block_lines == 1 else ScalingType.BlockWise128x128
    return [kind.value], []

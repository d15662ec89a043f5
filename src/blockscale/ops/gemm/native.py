"""Puts operands in the shapes and strides that torch's `scaled_mm` wants, and calls it.

Operands of the usual sizes go as they are. Others are copied, with zero codes for padding. The MX
and NVFP4 calls are checked against torch's shape rules and source, and have not run on a GPU.
"""

from collections.abc import Callable

import torch
from torch.nn.functional import ScalingType, SwizzleType

from ... import torch_private
from ...formats import Format
from ...jobs.gemm import DATA, OUTER_SCALES, SCALES, Bias, Buffers, MatmulJob, Operand, Product
from ...layouts import cdiv, packed_length, round_up
from ..swizzles.scales import swizzle_scales
from .finish import plan_finish

_ALIGNMENT = 16

#: Makes one of the GEMM's arguments from an operand's buffer.
_Argument = Callable[[torch.Tensor], torch.Tensor]


def plan_matmul(job: MatmulJob, device: torch.device, takes_tensor_scales: bool) -> Product:
    """Unless the GEMM `takes_tensor_scales`, NVFP4's multiply its fp32 result."""
    format, b_format, dtype, (rows, columns) = job.a.format, job.b.format, job.dtype, job.shape
    in_blocks = job.a.has_fp32_blocks
    by_row = format.is_one_block_a_line or b_format.is_one_block_a_line
    # A row of codes fills whole blocks and 16-byte words, and a run of fp32 scales whole words.
    width = packed_length(format.element, job.depth)
    width = round_up(width, max(_ALIGNMENT, format.block_length * format.element.bits // 8))
    a_lines = round_up(rows, max(4, format.block_lines)) if in_blocks else rows
    b_lines = round_up(columns, max(16, b_format.block_lines if in_blocks else 1))

    # MXFP4's GEMM ignores a bias, and the others take one only in a 16-bit result's own dtype.
    only_bf16 = format.scale_type == "e8m0" and format.element.bits == 4
    scales_after = format.has_tensor_scale and not takes_tensor_scales
    fused = job.bias_dtype == dtype != torch.float32 and not (only_bf16 or scales_after)
    is_final = (job.bias_dtype is None or fused) and not scales_after
    written = dtype if is_final or only_bf16 else torch.float32
    levels = 2 if format.has_tensor_scale and takes_tensor_scales else 1
    finish = None if is_final else plan_finish(job, written, device, scales_after)

    def second_scales(scales: torch.Tensor) -> torch.Tensor:
        scales = _scales(job.b, scales, b_lines, by_row)
        return scales.view(1, b_lines) if by_row else scales

    a_codes = _with_shortcut(lambda data: _codes(format, data, a_lines, width))
    b_codes = _with_shortcut(lambda data: _codes(b_format, data, b_lines, width).t())
    a_scales = _with_shortcut(lambda scales: _scales(job.a, scales, a_lines, by_row))
    b_scales = _with_shortcut(second_scales)
    a_kinds, a_swizzles = _kinds(format, by_row, levels)
    b_kinds, b_swizzles = _kinds(b_format, by_row, levels)
    is_padded = (a_lines, b_lines) != (rows, columns)

    def multiply(a: Buffers, b: Buffers, bias: Bias) -> torch.Tensor:
        product = torch_private.scaled_mm(
            a_codes(a[DATA]),
            b_codes(b[DATA]),
            [a_scales(a[SCALES]), a[OUTER_SCALES]] if levels == 2 else [a_scales(a[SCALES])],
            a_kinds,
            a_swizzles,
            [b_scales(b[SCALES]), b[OUTER_SCALES]] if levels == 2 else [b_scales(b[SCALES])],
            b_kinds,
            b_swizzles,
            _padded(bias, (b_lines,)) if bias is not None and fused else None,
            written,
        )
        if is_padded:
            product = product[:rows, :columns].clone(memory_format=torch.contiguous_format)
        return product if finish is None else finish(product, a, b, bias)

    return multiply


def _with_shortcut(argument: _Argument) -> _Argument:
    """Once `argument` has given a mere view, later aligned buffers get that view in fewer steps."""
    view: tuple[tuple[int, ...] | None, tuple[int, ...], torch.dtype | None] | None = None

    def prepare(buffer: torch.Tensor) -> torch.Tensor:
        nonlocal view
        address = buffer.data_ptr()  # zero if its storage was freed, which `alias` would not see
        if view is not None and address and not address % _ALIGNMENT:
            shape, strides, dtype = view
            buffer = buffer if shape is None else torch_private.alias(buffer, shape, strides, 0)
            return buffer if dtype is None else buffer.view(dtype)
        made = argument(buffer)
        if made.data_ptr() == address:
            reshapes = (made.shape, made.stride()) != (buffer.shape, buffer.stride())
            dtype = made.dtype if made.dtype != buffer.dtype else None
            view = tuple(made.shape) if reshapes else None, made.stride(), dtype
        return made

    return prepare


def _padded(tensor: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Contiguous and aligned, with zeros after the end of each axis."""
    if tensor.shape == shape and tensor.is_contiguous() and tensor.data_ptr() % _ALIGNMENT == 0:
        return tensor
    padded = tensor.new_zeros(shape)
    padded[tuple(map(slice, tensor.shape))] = tensor
    return padded


def _codes(format: Format, data: torch.Tensor, lines: int, width: int) -> torch.Tensor:
    codes = _padded(data, (lines, width))
    if lines == 1:  # then the stride of its rows may be anything, and torch reads it
        codes = codes.as_strided((1, width), (width, 1))
    return codes.view(format.element.dtype)


def _scales(operand: Operand, scales: torch.Tensor, lines: int, by_row: bool) -> torch.Tensor:
    format = operand.format
    if format.has_byte_scales:
        # The swizzle's own padding covers that of the codes.
        flat = scales if operand.layout == "swizzled" else swizzle_scales(scales)
        return _padded(flat, flat.shape).view(format.scale_dtype)
    if by_row:
        scales = _padded(scales.expand(operand.rows, 1), (lines, 1))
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

"""Puts operands in the shapes and strides that torch's `scaled_mm` wants, and calls it.

Operands of the usual sizes go as they are. Others are copied, with zero codes for padding. The MX
and NVFP4 calls are checked against torch's shape rules and source, and have not run on a GPU.
"""

import operator
from collections.abc import Callable

import torch
from torch.nn.functional import ScalingType, SwizzleType

from ... import torch_private
from ...formats import Format
from ...jobs.gemm import (
    DATA,
    OUTER_SCALES,
    SCALES,
    Bias,
    Buffers,
    Direct,
    MatmulJob,
    Operand,
    Product,
)
from ...layouts import cdiv, packed_length, round_up
from ..swizzles.scales import swizzle_scales
from .finish import Finish, plan_finish

_ALIGNMENT = 16

#: Makes one of the GEMM's arguments from an operand's buffer.
_Argument = Callable[[torch.Tensor], torch.Tensor]


def plan_matmul(job: MatmulJob, device: torch.device, takes_tensor_scales: bool) -> Product:
    """Unless the GEMM `takes_tensor_scales`, NVFP4's multiply its fp32 result."""
    gemm, finish = _plan_gemm(job, device, takes_tensor_scales)
    a_codes, a_scales, b_codes, b_scales = map(_with_shortcut, _arguments(job))

    def multiply(a: Buffers, b: Buffers, bias: Bias) -> torch.Tensor:
        left = a_codes(a[DATA]), a_scales(a[SCALES]), a[OUTER_SCALES]
        right = b_codes(b[DATA]), b_scales(b[SCALES]), b[OUTER_SCALES]
        product = gemm(left, right, bias)
        return product if finish is None else finish(product, a, b, bias)

    return multiply


def plan_direct(
    job: MatmulJob, device: torch.device, takes_tensor_scales: bool, a: Buffers, b: Buffers
) -> Direct | None:
    """`None` unless the GEMM's arguments are mere views of `a` and `b`, which are on meta."""
    gemm, finish = _plan_gemm(job, device, takes_tensor_scales)
    buffers = *a[:2], *b[:2]
    made = [argument(buffer) for argument, buffer in zip(_arguments(job), buffers, strict=True)]
    storage = torch.Tensor.untyped_storage
    if finish is None and all(map(operator.is_, map(storage, made), map(storage, buffers))):
        return Direct((*made[:2], *a[2:]), (*made[2:], *b[2:]), gemm)
    return None


def _is_by_row(job: MatmulJob) -> bool:
    return job.a.format.is_one_block_a_line or job.b.format.is_one_block_a_line


def _lines(job: MatmulJob) -> tuple[int, int]:
    """The rows of both operands with their padding: a run of fp32 scales fills whole words."""
    rows, columns = job.shape
    if not job.a.has_fp32_blocks:
        return rows, round_up(columns, 16)
    a_side, b_side = job.a.format.block_lines, job.b.format.block_lines
    return round_up(rows, max(4, a_side)), round_up(columns, max(16, b_side))


def _arguments(job: MatmulJob) -> tuple[_Argument, ...]:
    """For a's codes and scales, and then b's."""
    format, by_row, (a_lines, b_lines) = job.a.format, _is_by_row(job), _lines(job)
    # A row of codes fills whole blocks and 16-byte words.
    width = packed_length(format.element, job.depth)
    width = round_up(width, max(_ALIGNMENT, format.block_length * format.element.bits // 8))

    def second_scales(scales: torch.Tensor) -> torch.Tensor:
        scales = _scales(job.b, scales, b_lines, by_row)
        return scales.view(1, b_lines) if by_row else scales

    return (
        lambda data: _codes(format, data, a_lines, width),
        lambda scales: _scales(job.a, scales, a_lines, by_row),
        lambda data: _codes(job.b.format, data, b_lines, width).t(),
        second_scales,
    )


def _plan_gemm(
    job: MatmulJob, device: torch.device, takes_tensor_scales: bool
) -> tuple[Product, Finish | None]:
    """The call of `scaled_mm` on what `_arguments` makes, and what must follow it."""
    format, dtype, (rows, columns), lines = job.a.format, job.dtype, job.shape, _lines(job)
    # MXFP4's GEMM ignores a bias, and the others take one only in a 16-bit result's own dtype.
    only_bf16 = format.scale_type == "e8m0" and format.element.bits == 4
    scales_after = format.has_tensor_scale and not takes_tensor_scales
    fused = job.bias_dtype == dtype != torch.float32 and not (only_bf16 or scales_after)
    is_final = (job.bias_dtype is None or fused) and not scales_after
    written = dtype if is_final or only_bf16 else torch.float32
    levels = 2 if format.has_tensor_scale and takes_tensor_scales else 1
    a_kinds, a_swizzles = scale_kinds(format, _is_by_row(job), levels)
    b_kinds, b_swizzles = scale_kinds(job.b.format, _is_by_row(job), levels)
    is_padded, scales = lines != job.shape, slice(SCALES, SCALES + levels)

    def gemm(a: Buffers, b: Buffers, bias: Bias) -> torch.Tensor:
        product = torch_private.scaled_mm(
            a[DATA],
            b[DATA],
            a[scales],
            a_kinds,
            a_swizzles,
            b[scales],
            b_kinds,
            b_swizzles,
            zero_padded(bias, lines[1:]) if bias is not None and fused else None,
            written,
        )
        if is_padded:
            product = product[:rows, :columns].clone(memory_format=torch.contiguous_format)
        return product

    return gemm, None if is_final else plan_finish(job, written, device, scales_after)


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


def zero_padded(tensor: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Contiguous and aligned, with zeros after the end of each axis."""
    if tensor.shape == shape and tensor.is_contiguous() and tensor.data_ptr() % _ALIGNMENT == 0:
        return tensor
    padded = tensor.new_zeros(shape)
    padded[tuple(map(slice, tensor.shape))] = tensor
    return padded


def _codes(format: Format, data: torch.Tensor, lines: int, width: int) -> torch.Tensor:
    codes = zero_padded(data, (lines, width))
    if lines == 1:  # then the stride of its rows may be anything, and torch reads it
        codes = codes.as_strided((1, width), (width, 1))
    return codes.view(format.element.dtype)


def _scales(operand: Operand, scales: torch.Tensor, lines: int, by_row: bool) -> torch.Tensor:
    format = operand.format
    if format.has_byte_scales:
        # The swizzle's own padding covers that of the codes.
        flat = scales if operand.layout == "swizzled" else swizzle_scales(scales)
        return zero_padded(flat, flat.shape).view(format.scale_dtype)
    if by_row:
        scales = zero_padded(scales.expand(operand.rows, 1), (lines, 1))
        return scales.as_strided((lines, 1), (1, 1))
    if format.is_one_block:
        return zero_padded(scales, (1, 1))
    blocks = scales.shape[1]
    if format.block_lines == 1:
        scales = zero_padded(scales.t(), (blocks, lines))
    else:
        scales = zero_padded(scales, (cdiv(lines, format.block_lines), round_up(blocks, 4)))
    outer, inner = scales.shape
    return scales.as_strided((inner, outer), (1, inner))


def scale_kinds(format: Format, by_row: bool, levels: int) -> tuple[list[int], list[int]]:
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

"""A quantized result's buffers as operands: in the job's tensors, or in scratch memory."""

from typing import NamedTuple

from ...formats import Format
from ...layouts import packed_length, scale_extents
from ..runtime.operands import STAGED, Address, Place, Window
from ..runtime.program import Program, Shape
from . import scale_index
from .scale_index import Scales


class Buffers(NamedTuple):
    data: Window
    scales: Scales
    tensor_scale: Address | None


def step_axis(format: Format, axis: int) -> int:
    """One block for the whole tensor has no direction, so it needs only the steps for rows."""
    return 1 if format.is_one_block else axis


def in_tensors(
    format: Format,
    first: int,
    place: Place,
    matrix: Shape,
    axis: int,
    layout: str | None,
    strides: tuple[int, int],
) -> Buffers:
    """The buffers that are the job's tensors from number `first` on."""
    data, scales, tensor_scale = (Address.of_tensor(first + i) for i in range(3))
    return Buffers(
        Window(data, place, packed_length(format.element, matrix.columns), format.element.bits),
        scale_index.swizzled(format, scales, place, matrix, axis)
        if layout == "swizzled"
        else scale_index.linear(format, scales, place, strides),
        tensor_scale if format.has_tensor_scale else None,
    )


def in_scratch(program: Program, format: Format, panel: Shape, axis: int) -> Buffers:
    """Buffers for one panel."""
    outer, inner = scale_extents(format, *panel, axis)
    scales = program.scratch(outer * inner * format.scale_dtype.itemsize)
    tensor_scales = outer if format.has_line_scales else 1
    return Buffers(
        program.stage(panel, format.element.bits),
        scale_index.linear(format, scales, STAGED, (inner, 1) if axis == 1 else (1, outer)),
        program.scratch(4 * tensor_scales) if format.has_tensor_scale else None,
    )

"""The decode: each block's factor, then the values."""

import torch

from ..formats import Element, Format, Hadamard, hadamard_signs
from ..jobs import Kernel
from ..jobs.casts import DequantizeJob
from .math import codec, scaling
from .runtime.operands import HERE, NEXT, Address, Panel, Rows, Window
from .runtime.program import Program, Shape
from .simd import memory
from .simd.control import Count
from .simd.vector import LANES, Value
from .steps import buffers, hadamard, panels
from .steps.blocks import Blocks, Table, for_bands
from .steps.buffers import Buffers
from .steps.panels import View
from .steps.scale_index import Scales


def decode(
    element: Element,
    scale_type: str,
    length: int,
    dtype: torch.dtype,
    axis: int,
    has_line_scales: bool,
    *,
    panel: Panel,
    data: Rows,
    scales: Scales,
    tensor_scale: Value | None,
    table: Table,
    target: Rows,
    ahead: Rows,
) -> None:
    """The step. Formats that differ only in how their scales were chosen share it."""
    size = 4 if scale_type == "fp32" else 1
    stored, factors = table.arrays(8 * size, 32)
    whole = None if has_line_scales else tensor_scale and memory.load_scalar(tensor_scale, 32)

    def find_factors(entry: Value) -> None:
        outer = factors.load(entry) if has_line_scales else whole
        found = scaling.decoding_factor(stored.load(entry), scale_type, outer and outer.as_float())
        factors.store(entry, found)

    def each_band(blocks: Blocks) -> None:
        def each_vector(row: Value, column: Value, count: Count) -> None:
            ahead.prefetch(row, column, codec.width(dtype))
            used = count and codec.packed_bytes(element, count)
            address = data.at(row, column, element.bits)
            codes = codec.unpack(memory.load(address, 8, used, LANES * element.bits // 8), element)
            values = codec.decode(codes, element) * blocks.lanes(factors, row, column).as_float()
            target.store(row, column, codec.narrow(values, dtype), count)

        blocks.for_scales(scales, size, lambda e, at, n: memory.copy(stored.at(e), at, n * size))
        if tensor_scale is not None and has_line_scales:
            first_line = scales.place.row if axis == 1 else scales.place.column
            blocks.spread_lines(tensor_scale + first_line * 4, factors)
        blocks.for_entries(find_factors)
        blocks.for_each_vector(each_vector)

    for_bands(panel, axis, length, each_band)


def add_decode(
    program: Program, format: Format, source: Buffers, out: View, transformed: Hadamard
) -> None:
    """Decode into `out.window`, by way of fp32 if a Hadamard transform must be undone."""
    axis = buffers.step_axis(format, out.axis)
    target = program.stage(out.panel, 32) if transformed else out.window
    dtype = torch.float32 if transformed else out.dtype
    program.add(
        decode,
        *(
            format.element,
            format.scale_type,
            format.block_length,
            dtype,
            axis,
            format.has_line_scales,
        ),
        panel=out.place,
        **source._asdict(),
        table=Table.reserve(program, out.panel, axis, 2),
        target=target,
        ahead=target if transformed else out.ahead,
    )
    if transformed:
        program.add(
            hadamard.transform,
            *(dtype, out.dtype, out.axis, True, hadamard_signs(transformed)),
            panel=out.place,
            source=target,
            target=out.window,
            ahead=out.ahead,
        )


def output_view(number: int, dtype: torch.dtype, like: View) -> View:
    """The job's tensor `number`, a contiguous matrix."""
    row_bytes = like.matrix.columns * dtype.itemsize
    window = Window(Address.of_tensor(number), like.place, row_bytes, codec.width(dtype))
    ahead = window._replace(place=NEXT) if like.place == HERE else window
    return like._replace(window=window, ahead=ahead, dtype=dtype)


def plan_dequantize(job: DequantizeJob) -> Kernel:
    format, blocking, matrix = job.format, job.blocking, Shape(job.rows, job.columns)
    program = Program(matrix, panels.shape_for(matrix, job.dtype, [blocking]))
    source = buffers.in_tensors(
        format, 0, HERE, matrix, blocking.axis, blocking.layout, job.scale_strides
    )
    codes = View(source.data, source.data, torch.uint8, HERE, blocking.axis, matrix, program.panel)
    out = output_view(2 + format.has_tensor_scale, job.dtype, codes)
    add_decode(program, format, source, out, blocking.hadamard)
    return program.finish()

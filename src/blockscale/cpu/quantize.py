"""The steps of a cast. A round trip casts into scratch memory, and decodes that."""

import ctypes
from collections.abc import Sequence

import torch

from ..jobs import Addresses, Kernel
from ..jobs.casts import Blocking, QuantizeJob
from ..layouts import scale_extents, swizzled_extents
from .amax import add_amax
from .dequantize import add_decode, output_view
from .math import codec
from .runtime.operands import Address, Window
from .runtime.program import Program, Shape
from .steps import buffers, cast, panels, philox
from .steps.blocks import Table
from .steps.panels import View


def _address(place: int | None) -> Address | None:
    return None if place is None else Address.of_tensor(place)


def _add_noise(program: Program, view: View, seed: Address, number: int, origin: int) -> Window:
    rows, columns = view.panel
    room = program.stage(Shape(rows, philox.LEAD + columns + philox.RUN), 16)
    start = room.address._replace(offset=room.address.offset + 2 * philox.LEAD)
    noise = room._replace(address=start)
    program.add(
        philox.draw,
        panel=view.place,
        columns=view.matrix.columns,
        seed=seed,
        result=number,
        origin=origin,
        target=noise,
    )
    return noise


def _add_result(program: Program, job: QuantizeJob, number: int, view: View) -> None:
    format, result, first = job.format, job.results[number], 1 + job.buffer_count * number
    axis, seed = buffers.step_axis(format, view.axis), _address(job.places.seed)
    if result.layout is None:
        target = buffers.in_scratch(program, format, view.panel, axis)
    else:
        target = buffers.in_tensors(
            format, first, view.place, view.matrix, axis, result.layout, job.scale_strides[number]
        )
    arrays = cast.table_arrays(format, is_weighted=job.options.importance is not None)
    program.add(
        cast.cast,
        *(format, view.dtype, axis),
        panel=view.place,
        source=view.window,
        ahead=view.ahead,
        noise=seed and _add_noise(program, view, seed, number, job.noise_start),
        amax=_address(job.amax_place(number)),
        scale=_address(job.places.scale),
        importance=_address(job.places.importance),
        min_amax=_address(job.places.min_amax),
        cap=codec.bits_of(format.scale_cap(job.dtype)),
        table=Table.reserve(program, cast.table_shape(format, view.panel), axis, arrays),
        **target._asdict(),
    )
    if result.layout is None:
        add_decode(program, format, target, output_view(first, job.dtype, view), result.hadamard)


def _has_padding(job: QuantizeJob, result: Blocking) -> bool:
    extents = scale_extents(job.format, job.rows, job.columns, result.axis)
    return result.layout == "swizzled" and swizzled_extents(*extents) != extents


def plan_quantize(job: QuantizeJob) -> Kernel:
    job = job.in_memory_order()
    matrix = Shape(job.rows, job.columns)
    panel = panels.shape_for(matrix, job.dtype, job.results, job.format)
    if job.format.is_one_block_a_line and job.lacks_maxima:  # finding them takes whole rows
        panel = panel._replace(columns=matrix.columns)
    program = Program(matrix, panel)
    plain = panels.plain_view(program, job)
    for number, view in enumerate(panels.views(program, job, plain)):
        _add_result(program, job, number, view)
    if amax_out := _address(job.places.amax_out):
        add_amax(program, plain, amax_out)
    run, skip = program.finish(cost=len(job.format.search_steps) or 1), job.places.skip
    padded = [2 + job.buffer_count * i for i, r in enumerate(job.results) if _has_padding(job, r)]

    def kernel(tensors: Sequence[torch.Tensor], addresses: Addresses) -> None:
        if skip is not None and tensors[skip].item():
            return
        for index in padded:
            ctypes.memset(addresses[index], 0, tensors[index].numel())
        run(tensors, addresses)

    return kernel

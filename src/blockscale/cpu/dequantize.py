"""The decode, a panel at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ..jobs import Addresses, DequantizeJob, Kernel
from . import codec, memory, panels, threads
from .compiler import Variant, compile_kernel, vector_step
from .memory import Count
from .panels import LONG_COLUMNS, Panel, Rows
from .scale_index import ScaleStrides, scale_offset, scale_strides
from .vector import Value


def _decode(
    variant: Variant, panel: Panel, data: Rows, out: Rows, scale_at: Callable[[Value, Value], Value]
) -> None:
    def decode(row: Value, column: Value, count: Count) -> None:
        codes = memory.load(data.at(row, column), 8, count)
        values = codec.decode(codes, scale_at(row, column), variant.format.element)
        address = out.at(row, column * variant.dtype.itemsize)
        memory.store(address, codec.narrow(values, variant.dtype), count)

    panels.for_each_vector(panel, decode)


@vector_step
def _decode_along_rows(
    variant: Variant, panel: Panel, data: Rows, out: Rows, scales: Value, strides: ScaleStrides
) -> None:
    def scale_at(row: Value, column: Value) -> Value:
        offset = scale_offset(strides, panel.row + row, (panel.column + column) >> 5)
        return memory.load_scalar(scales + offset, 8)

    _decode(variant, panel, data, out, scale_at)


@vector_step
def _decode_along_columns(
    variant: Variant,
    panel: Panel,
    data: Rows,
    out: Rows,
    scales: Value,
    strides: ScaleStrides,
    gathered: Value,
) -> None:
    def gather_scale(column: Value) -> None:
        offset = scale_offset(strides, panel.column + column, panel.row >> 5)
        memory.store(gathered + column, memory.load_scalar(scales + offset, 8))

    memory.repeat(panel.columns, gather_scale)
    _decode(variant, panel, data, out, lambda row, column: memory.load(gathered + column, 8))


@functools.cache
def _kernel(variant: Variant) -> Any:
    name, size = variant.name, variant.dtype.itemsize

    def dequantize(
        work: Any,
        data: int,
        scales: int,
        out: int,
        rows: int,
        columns: int,
        axis: int,
        strides: ScaleStrides,
    ) -> None:
        scratch = np.zeros(LONG_COLUMNS, np.uint8)
        index = threads.next_item(work, -1)
        while index >= 0:
            panel = panels.locate(index, rows, columns, LONG_COLUMNS)
            offset = panel.row * columns + panel.column
            source, target = Rows(data + offset, columns), Rows(out + offset * size, columns * size)
            if axis == 1:
                _decode_along_rows(name, panel, source, target, scales, strides)
            else:
                gathered = np.intp(scratch.ctypes.data)
                _decode_along_columns(name, panel, source, target, scales, strides, gathered)
            index = threads.next_item(work, index)

    return compile_kernel(dequantize, name)


def plan_dequantize(job: DequantizeJob) -> Kernel:
    kernel = _kernel(Variant(job.format, job.dtype))
    strides = scale_strides(job.format, job.rows, job.columns, job.blocking, job.scale_strides)
    panel_count = panels.count(job.rows, job.columns, LONG_COLUMNS)
    arguments = job.rows, job.columns, job.blocking.axis, strides

    def run(tensors: Sequence[torch.Tensor], addresses: Addresses) -> None:
        threads.run(kernel, panel_count, job.rows * job.columns, *addresses, *arguments)

    return run

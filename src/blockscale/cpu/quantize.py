"""The cast, a panel at a time: maxima, then scales, then codes.

They are separate passes because one pass would be a chain of some 70 dependent cycles for each
block, more than a core can overlap. The first pass prefetches the output and the last one the
next input, so that memory is busy throughout.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..jobs import Addresses, Blocking, Kernel, QuantizeJob
from ..layouts import scale_extents, swizzled_extents
from . import codec, memory, panels, threads
from .compiler import Variant, compile_kernel, vector_step
from .memory import Count
from .panels import COLUMNS, ROWS, STAGED_COLUMNS, Panel, Rows
from .scale_index import ScaleStrides, scale_offset, scale_strides
from .vector import LANES, Value, largest_lanes


class _Result(NamedTuple):
    data: Any
    scales: Any
    strides: ScaleStrides
    axis: int
    transposed: bool


class _State:
    """Scratch with three numbers for each block: first its highest rank, then its `Scaling`."""

    #: Blocks in a panel, and room to store a whole vector at the last of them.
    LENGTH = COLUMNS + LANES

    def __init__(self, variant: Variant, address: Value) -> None:
        self.variant, self.address = variant, address

    def at(self, block: Value, field: int = 0) -> Value:
        return self.address + (block + field * self.LENGTH) * self.variant.dtype.itemsize

    def ranks_to_scalings(self, blocks: Value) -> None:
        dtype, element = self.variant.dtype, self.variant.format.element

        def convert(index: Value) -> None:
            amax = codec.amax_of(memory.load(self.at(index * LANES), self.variant.bits), dtype)
            for field, value in enumerate(codec.scaling(amax, dtype, element)):
                memory.store(self.at(index * LANES, field), value)

        memory.repeat((blocks + (LANES - 1)) >> 5, convert)

    def scaling(self, block: Value, load: Callable[[Value, int], Value]) -> codec.Scaling:
        return codec.Scaling(
            *(load(self.at(block, field), self.variant.bits) for field in range(3))
        )

    def store_scales(self, blocks: Value, address: Callable[[Value], Value]) -> None:
        def store(group: list[Value]) -> None:
            # Swizzled scales are scattered, so no hardware prefetcher finds their next line.
            memory.prefetch(address(group[0]) + 64, 1)
            for block in group:
                byte = self.scaling(block, memory.load_scalar).byte
                memory.store(address(block), byte.resize(8))

        if not self.variant.round_trip:
            memory.in_groups(blocks, 4, store)


def _store_codes(
    variant: Variant, raw: Value, scale: codec.Scaling, address: Value, count: Count
) -> None:
    element = variant.format.element
    result = codec.encode(raw, scale, variant.dtype, element)
    if variant.round_trip:
        result = codec.narrow(codec.decode(result, scale.byte, element), variant.dtype)
    memory.store(address, result, count)


@vector_step
def _cast_along_rows(
    variant: Variant, panel: Panel, source: Rows, data: Rows, result: _Result, scratch: Value
) -> None:
    """A vector is a block."""
    size, result_size, state = (
        variant.dtype.itemsize,
        variant.result_bytes,
        _State(variant, scratch),
    )
    whole, left = panel.columns >> 5, panel.columns & (LANES - 1)
    blocks = (panel.columns + (LANES - 1)) >> 5

    def cast_row(row: Value) -> None:
        def load(column: Value, count: Count) -> Value:
            return memory.load(source.at(row, column * size), variant.bits, count)

        def rank(group: list[Value], count: Count = None) -> None:
            ranks = [codec.ranks(load(block * LANES, count), variant.dtype) for block in group]
            memory.prefetch(
                data.at(row, group[0] * (LANES * result_size)), len(group) * LANES * result_size
            )
            memory.store(state.at(group[0]), largest_lanes(ranks))

        def cast(column: Value, count: Count) -> None:
            memory.prefetch(source.at(row + 1, column * size), LANES * size)
            scale = state.scaling(column >> 5, memory.load_scalar)
            _store_codes(
                variant, load(column, count), scale, data.at(row, column * result_size), count
            )

        memory.in_groups(whole, 8, rank)
        memory.when(left > 0, lambda: rank([whole], left))
        state.ranks_to_scalings(blocks)
        first = result.scales + scale_offset(result.strides, panel.row + row, panel.column >> 5)
        state.store_scales(
            blocks, lambda block: first + scale_offset(result.strides, row.like(0), block)
        )
        memory.for_vectors(panel.columns, cast)

    memory.repeat(panel.rows, cast_row)


@vector_step
def _cast_along_columns(
    variant: Variant, panel: Panel, source: Rows, data: Rows, result: _Result, scratch: Value
) -> None:
    """A lane is a block."""
    size, state = variant.dtype.itemsize, _State(variant, scratch)

    def load(row: Value, column: Value, count: Count) -> Value:
        return memory.load(source.at(row, column * size), variant.bits, count)

    def clear(column: Value, count: Count) -> None:
        memory.store(state.at(column), memory.load(scratch, variant.bits).like(0))

    def rank(row: Value, column: Value, count: Count) -> None:
        memory.prefetch(data.at(row, column * variant.result_bytes), LANES * variant.result_bytes)
        ranks = codec.ranks(load(row, column, count), variant.dtype)
        memory.store(state.at(column), ranks.maximum(memory.load(state.at(column), variant.bits)))

    def scale_address(column: Value) -> Value:
        scales: Value = result.scales
        return scales + scale_offset(result.strides, panel.column + column, panel.row >> 5)

    def cast(row: Value, column: Value, count: Count) -> None:
        memory.prefetch(source.at(row, (column + COLUMNS) * size), LANES * size)
        address = data.at(row, column * variant.result_bytes)
        _store_codes(
            variant, load(row, column, count), state.scaling(column, memory.load), address, count
        )

    memory.for_vectors(panel.columns, clear)
    panels.for_each_vector(panel, rank)
    state.ranks_to_scalings(panel.columns)
    state.store_scales(panel.columns, scale_address)
    panels.for_each_vector(panel, cast)


@functools.cache
def _kernel(variant: Variant, result_count: int, strided: bool, transposes: bool) -> Any:
    name, size, result_size = variant.name, variant.dtype.itemsize, variant.result_bytes
    state_bytes = 3 * _State.LENGTH * size
    gathered_bytes = strided * ROWS * STAGED_COLUMNS * size
    staged_bytes = transposes * ROWS * STAGED_COLUMNS * result_size

    def quantize(
        work: Any,
        width: int,
        x: int,
        rows: int,
        columns: int,
        row_step: int,
        column_step: int,
        results: tuple[_Result, ...],
    ) -> None:
        scratch = np.zeros(state_bytes + gathered_bytes + staged_bytes, np.uint8)
        index = threads.next_item(work, -1)
        while index >= 0:
            state = np.intp(scratch.ctypes.data)  # taken here, so that scratch outlives the loop
            panel = panels.locate(index, rows, columns, width)
            row, column = panel.row, panel.column
            source = Rows(x + row * row_step + column * column_step, row_step)
            if strided:
                gathered = Rows(state + state_bytes, STAGED_COLUMNS * size)
                panels.gather(name, panel, source, column_step, gathered)
                source = gathered
            for result in results:
                if transposes and result.transposed:
                    data = Rows(state + state_bytes + gathered_bytes, STAGED_COLUMNS * result_size)
                else:
                    start = result.data + (row * columns + column) * result_size
                    data = Rows(start, columns * result_size)
                if result.axis == 1:
                    _cast_along_rows(name, panel, source, data, result, state)
                else:
                    _cast_along_columns(name, panel, source, data, result, state)
                if transposes and result.transposed:
                    start = result.data + (column * rows + row) * result_size
                    panels.transpose(name, panel, data, Rows(start, rows * result_size))
            index = threads.next_item(work, index)

    return compile_kernel(quantize, name, result_count, strided, transposes)


def _has_padding(job: QuantizeJob, result: Blocking) -> bool:
    extents = scale_extents(job.format, job.rows, job.columns, result.axis)
    return result.layout == "swizzled" and swizzled_extents(*extents) != extents


def plan_quantize(job: QuantizeJob) -> Kernel:
    job = job.in_memory_order()
    round_trip = job.results[0].layout is None
    transposes = any(result.transposed for result in job.results)
    variant = Variant(job.format, job.dtype, round_trip)
    strided = job.column_stride != 1
    kernel = _kernel(variant, len(job.results), strided, transposes)
    revisits = strided or transposes or any(result.axis == 0 for result in job.results)
    width = COLUMNS if revisits else panels.LONG_COLUMNS
    size = job.dtype.itemsize
    matrix = job.rows, job.columns, job.row_stride * size, job.column_stride * size
    panel_count = panels.count(job.rows, job.columns, width)
    details = [
        (
            scale_strides(job.format, job.rows, job.columns, result, stride),
            result.axis,
            result.transposed,
        )
        for result, stride in zip(job.results, job.scale_strides, strict=True)
    ]
    padded = [2 * i + 2 for i, result in enumerate(job.results) if _has_padding(job, result)]

    def run(tensors: Sequence[torch.Tensor], addresses: Addresses) -> None:
        if job.skip_dtype is not None and tensors[-1].item():
            return
        for index in padded:
            ctypes.memset(addresses[index], 0, tensors[index].numel())
        results = tuple(
            _Result(addresses[2 * i + 1], 0 if round_trip else addresses[2 * i + 2], *detail)
            for i, detail in enumerate(details)
        )
        threads.run(
            kernel, panel_count, job.rows * job.columns, width, addresses[0], *matrix, results
        )

    return run

"""The cast and the decode of groups of rows: the plain ones, on the group that a table names."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import torch
import triton
import triton.language as tl

from ...jobs import Kernel
from ...jobs.casts import TRANSPOSED_ROWS, AnyGroupedJob, GroupedDequantizeJob, GroupedJob
from ...layouts import buffer_specs, cdiv
from .. import ptx
from ..memory import packing, scale_index, tiles
from ..memory.tiles import Place, Tile
from ..runtime.launch import Hinted, Launch, Pointer, bind, with_scratch
from . import amax, dequantize, group_table, quantize, tile_rules
from .group_table import REST, SURPLUS, Group
from .quantize import Buffers, write_result

_WORD = tl.constexpr(TRANSPOSED_ROWS)


@triton.jit
def _first_maximum(group: Group, AXIS: tl.constexpr, PER_LINE: tl.constexpr) -> tl.tensor:
    if not PER_LINE:
        index = group.number
    elif AXIS == 1:
        index = group.first_row
    else:
        index = group.number * group.place.columns
    return index


@triton.jit
def _prefetch(
    x_ptr: tl.tensor, place: Place, row_stride: tl.tensor, rows: tl.tensor, TILE: tl.constexpr
) -> None:
    """The tile at this place, as far as it lies in the first `rows`."""
    if place.down * TILE.rows < rows:
        clipped = Place(place.down, place.across, rows, place.columns)
        tiles.prefetch(x_ptr, clipped, row_stride, TILE.columns, TILE)


@triton.jit
def grouped_amax_kernel(
    x_ptr: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    prefetch_rows: tl.tensor,
    table_ptr: tl.tensor,
    maxima_ptr: tl.tensor,
    FIRST: tl.constexpr,
    PER_LINE: tl.constexpr,
    TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    place = tiles.locate(rows, columns)
    if ARCH >= 90 and column_stride is None:
        _prefetch(x_ptr, place, row_stride, prefetch_rows, TILE)
    ptx.follow_previous_kernel(ARCH >= 90)
    group = group_table.find(table_ptr, place)
    if group.number >= 0:
        DTYPE: tl.constexpr = x_ptr.dtype.element_ty
        x_ptr += group.first_row * row_stride
        tile = tiles.read(x_ptr, group.place, row_stride, column_stride, TILE)
        maxima_ptr += _first_maximum(group, FIRST.axis, PER_LINE)
        amax.raise_result(maxima_ptr, tile, group.place, FIRST, PER_LINE, DTYPE, TILE, ARCH)


@triton.jit
def grouped_quantize_kernel(
    x_ptr: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    prefetch_rows: tl.tensor,
    ahead: tl.tensor,
    table_ptr: tl.tensor,
    scale_pitch: tl.tensor,
    first_data_ptr: tl.tensor,
    first_scales_ptr: tl.tensor,
    first_outer_stride: tl.tensor,
    first_inner_stride: tl.tensor,
    first_tensor_scale_ptr: tl.tensor,
    first_amax_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    amax_out_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    FIRST: tl.constexpr,
    PADS: tl.constexpr,
    FORMAT: tl.constexpr,
    CAP: tl.constexpr,
    TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    place = tiles.locate(rows, columns)
    if ARCH >= 90 and column_stride is None:
        _prefetch(x_ptr, place, row_stride, prefetch_rows, TILE)
    ptx.follow_previous_kernel(ARCH >= 90)
    group = group_table.find(table_ptr, place)
    if group.number == SURPLUS:
        return
    DTYPE: tl.constexpr = x_ptr.dtype.element_ty
    ELEMENT: tl.constexpr = FORMAT.element
    place, number = group.place, group.number
    if FIRST.transposed:  # the compiler must see it, to store whole words
        place = Place(place.down, place.across, place.rows // _WORD * _WORD, place.columns)
    data_ptr = packing.from_row(first_data_ptr, group.first_row, place, ELEMENT.bits)
    if number == REST:
        zeros = tl.full((TILE.rows, TILE.columns), 0, tl.uint8 if ELEMENT.bits == 8 else tl.int32)
        packing.store(data_ptr, zeros, place, ELEMENT.bits, TILE, TILE.run, TILE.depth)
        return

    if ahead is not None:
        top = group.first_row + ahead
        _prefetch(
            x_ptr + top * row_stride, place, row_stride, tl.minimum(place.rows, rows - top), TILE
        )
    tile = tiles.read(x_ptr + group.first_row * row_stride, place, row_stride, column_stride, TILE)
    maximum = _first_maximum(group, FIRST.axis, not FORMAT.takes_amax)
    out = Buffers(
        data_ptr,
        first_scales_ptr + group.scale_row * scale_pitch,
        first_outer_stride,
        first_inner_stride,
        None if first_tensor_scale_ptr is None else first_tensor_scale_ptr + number,
        None if first_amax_ptr is None else first_amax_ptr + maximum,
    )
    scale = None if scale_ptr is None else tl.load(scale_ptr + number)
    seed = None if seed_ptr is None else tl.load(seed_ptr)
    write_result(
        tile, place, out, scale, seed, FIRST, DTYPE, FORMAT, CAP, TILE, ARCH, group.first_row
    )
    if PADS:
        scale_index.pad_below(out.scales_ptr, place, FIRST.axis, FORMAT, TILE)
    if amax_out_ptr is not None:
        amax.raise_to(amax_out_ptr + number, tile, place, 1, False, TILE, ARCH)


@triton.jit
def grouped_dequantize_kernel(
    data_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    tensor_scale_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    outer_stride: tl.tensor,
    inner_stride: tl.tensor,
    table_ptr: tl.tensor,
    scale_pitch: tl.tensor,
    BLOCKING: tl.constexpr,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    ptx.follow_previous_kernel(ARCH >= 90)
    group = group_table.find(table_ptr, tiles.locate(rows, columns))
    ELEMENT: tl.constexpr = FORMAT.element
    out_ptr += group.first_row * columns
    if group.number == REST:
        zeros = tl.full((TILE.rows, TILE.columns), 0, tl.float32).to(out_ptr.dtype.element_ty)
        tiles.write(out_ptr, zeros, group.place, TILE, 16, 1)
    elif group.number != SURPLUS:
        dequantize.decode_tile(
            packing.from_row(data_ptr, group.first_row, group.place, ELEMENT.bits),
            scales_ptr + group.scale_row * scale_pitch,
            None if tensor_scale_ptr is None else tensor_scale_ptr + group.number,
            out_ptr, group.place, (outer_stride, inner_stride), BLOCKING, FORMAT, TILE, ARCH,
        )  # fmt: skip


def choose_tile(job: GroupedJob, arch: int, aligned: bool) -> Tile:
    """As short as is fast on an H100, since each group may end early in a tile."""
    format, tile = job.format, tile_rules.choose(job, arch, aligned)
    has_short_blocks = not format.compares_scales and 0 < format.block_length < 128
    fits_64 = tile_rules.fits_64_elements(job, arch, aligned)
    if format.block == (128, 128) and job.stochastic and not fits_64:
        # In 8 warps it takes every register, and with short runs Triton 3.6 spills even in 16.
        return Tile(128, 128, 16, run=16).reading(job, aligned, deep=True)
    if job.has_noise_or_hadamard or not (has_short_blocks and fits_64):
        return tile
    if not job.is_along_rows and job.columns > 64:
        # One warp needs no shared memory. Offered every register, ptxas takes 200 instead of 160,
        # which pays only while few rows are masked.
        is_full = job.rows >= 256 * job.groups.count
        is_mxfp8 = format.block == (1, 32) and format.element.bits == 8
        registers = 255 if is_full and is_mxfp8 and job.dtype.itemsize == 2 else None
        return Tile(32, 128, warps=1, run=8, registers=registers).reading(job, aligned, deep=True)
    if job.is_along_rows and format.block_lines == 1 and job.columns >= 2048:
        columns = 512 if job.columns % 1024 else 1024
        return replace(tile, rows=tile.rows * tile.columns // columns, columns=columns)
    return tile


def _pads(job: GroupedJob, tile: Tile, aligned: bool) -> bool:
    """Whether the cast zeroes each group's padding. Zeroed earlier, it would leave L2 before the
    scales between it come, and go to memory twice."""
    has_room = aligned and not job.has_noise_or_hadamard and job.results[0].layout == "swizzled"
    return has_room and tile.columns >= 128 and not job.is_empty


def _prefetching(job: GroupedJob, arch: int) -> tuple[int, int | None]:
    """The rows that are fetched while the table is being filled, whichever programs will read
    them, and how far each program then fetches ahead. More would be dropped from L2 unread."""

    def rows(elements: int) -> int:
        return min(job.rows, cdiv(elements, job.columns)) if job.columns else 0

    can_prefetch = arch >= 90 and job.column_stride == 1 and not job.is_empty
    # Noise and the Hadamard transform leave no registers for the second prefetch.
    if not can_prefetch or job.is_along_rows or job.has_noise_or_hadamard:
        return rows(21 << 18), None
    return rows(14 << 18), rows(7 << 18)


def _scale_pitch(job: AnyGroupedJob, axis: int, strides: Sequence[int]) -> int:
    """The elements from one row of scales to the next."""
    _, multiple, pitch = job.group_rows
    return pitch if multiple > 1 else strides[1 - axis]


def _maxima(job: GroupedJob) -> int | None:
    """How many a pass must find, if there is one."""
    if (first := job.amax_pass()) is None:
        return None
    return job.rows if first.per_line and job.is_along_rows else job.groups.count * first.sizes[0]


def describe(job: GroupedJob, arch: int, aligned: bool) -> list[Launch]:
    """For the job's tensors, followed by room for any maxima and by the table."""
    maxima, (result,), format = _maxima(job), job.results, job.format
    job = job if maxima is None else job.with_maxima()
    sizes, table, options = job.places.group_sizes, job.options_end, quantize.option_arguments(job)
    assert sizes and result.layout
    tile = choose_tile(job, arch, aligned)
    grid = group_table.grid_for(job, tile)

    shape, grouping = (job.rows, job.columns), (job.groups.count, torch.int32)
    spec = buffer_specs(format, shape, result.axis, result.layout, grouping)["scales"]
    outer, inner = job.scale_strides[0]
    strides = (1,) if len(spec.shape) == 1 else (outer, inner) if result.axis else (inner, outer)
    pads, pitch = _pads(job, tile, aligned), _scale_pitch(job, result.axis, job.scale_strides[0])
    of_table = group_table.zeroing(2, spec.dtype, spec.shape, strides, aligned) | {
        "written_pitch": Hinted(pads * pitch * job.group_rows[1]),
        "copy_ptr": Pointer(job.buffer_count, job.groups.dtype),
        "skip_ptr": options["skip_ptr"],
    }
    prefetch_rows, ahead = _prefetching(job, arch)
    common = tiles.input_arguments(job, aligned) | {
        "prefetch_rows": prefetch_rows,
        "table_ptr": Pointer(table, torch.int32),
    }
    launches = []
    if maxima is not None:
        of_table |= {"maxima_ptr": Pointer(table - 1, torch.int32), "maxima_size": maxima}
        arguments = common | {
            "maxima_ptr": of_table["maxima_ptr"],
            "FIRST": replace(result, layout=None, transposed=False),
            "PER_LINE": not format.takes_amax,
        }
        find = tile.launch(grouped_amax_kernel, grid, arch, arguments)
        launches.append(replace(find, registers=None))
    arguments = common | quantize.result_arguments(job, (0,), aligned)
    arguments |= {
        "scale_pitch": pitch,
        "PADS": pads,
        "ahead": ahead,
        "seed_ptr": options["seed_ptr"],
    }
    cast = tile.launch(grouped_quantize_kernel, grid, arch, arguments)
    return [group_table.describe(job, tile, sizes, table, arch, **of_table), *launches, cast]


def describe_decode(job: GroupedDequantizeJob, arch: int, aligned: bool) -> list[Launch]:
    """For the job's tensors, followed by the table."""
    plain, sizes = dequantize.describe(job, arch, aligned), 2 + job.format.has_tensor_scale
    tile = dequantize.choose_tile(job)
    arguments = plain.arguments | {
        "out_ptr": Pointer(sizes + 1, job.dtype, aligned),
        "table_ptr": Pointer(sizes + 2, torch.int32),
        "scale_pitch": _scale_pitch(job, job.blocking.axis, job.scale_strides),
    }
    grid = group_table.grid_for(job, tile)
    decode = tile.launch(grouped_dequantize_kernel, grid, arch, arguments)
    return [group_table.describe(job, tile, sizes, sizes + 2, arch), decode]


def plan_grouped(job: GroupedJob, device: torch.device, arch: int) -> Kernel:
    maxima = _maxima(job)
    cast = job if maxima is None else job.with_maxima()
    table = max(group_table.size_for(job, choose_tile(cast, arch, wide)) for wide in (False, True))
    launch = bind(functools.partial(describe, job, arch), device)
    return with_scratch(launch, [table] if maxima is None else [maxima, table], device)


def plan_grouped_dequantize(job: GroupedDequantizeJob, device: torch.device, arch: int) -> Kernel:
    table = group_table.size_for(job, dequantize.choose_tile(job))
    launch = bind(functools.partial(describe_decode, job, arch), device)
    return with_scratch(launch, [table], device)

"""The cast: one read of a tile, and one or two results from it.

One kernel serves every direction, layout and stride. Its masks compile away when the tiles are
whole, and its accesses widen when addresses and strides allow.
"""

import functools

import torch
import triton
import triton.language as tl

from ..jobs import Kernel, QuantizeJob
from ..layouts import cdiv
from . import codec, ptx, tiles
from .launch import Hinted, Launch, Pointer, bind
from .scale_index import scale_offsets
from .tiles import Tile

#: A little more than the programs of one wave hold on an H100.
_FIRST_WAVE_ELEMENTS = 8 << 20


def choose_tile(job: QuantizeJob, arch: int, aligned: bool) -> Tile:
    """Chosen on an H100 at 4096x7168 and 16384x16384; docs/architecture.md has the reasons."""
    if all(result.axis == 1 and not result.transposed for result in job.results):
        if job.rows < 8 and job.columns > 2048 and job.results[0].layout != "swizzled":
            return Tile(1, 4096, warps=4)
        columns = 32 if job.columns <= 32 else 64 if job.columns <= 64 else 256
        if job.columns < 2048 and columns == 256 and 0 < job.columns % 256 <= 128:
            columns = 128
        return Tile(4096 // columns, columns, warps=4)

    # Two warps reduce down columns fastest. But each narrow access holds an address of its own,
    # and the portable codec holds more values, so those get more warps lest they spill.
    run = 16 // job.dtype.itemsize
    wide = aligned and job.column_stride == 1 and (job.columns | job.row_stride) % 8 == 0
    transposes = sum(result.transposed for result in job.results)
    if not transposes:
        columns = 128 if job.columns > 64 else 64
        warps = 2 if wide and arch >= 89 else 4 if wide or len(job.results) == 1 else 8
        return Tile(4096 // columns, columns, warps, run)
    if not wide or arch < 89:
        return Tile(64, 64, 8 if transposes == 2 or (arch < 89 and not wide) else 4, run)
    if job.rows % 16:
        return Tile(128, 32, 2, run) if transposes == 1 else Tile(64, 64, 4, run)
    whole = job.columns % 128 == job.rows % 128 == job.row_stride % 16 == 0
    if len(job.results) > transposes and whole and arch == 90 and run == 8:
        return Tile(64, 128, 2, run)  # takes every register: elsewhere it would spill
    return Tile(64, 64, 2, run)


def prefetch_rows(job: QuantizeJob, tile: Tile) -> int:
    """Whole rowwise tiles keep memory busy by themselves once the first wave is under way."""
    rowwise = all(result.axis == 1 and not result.transposed for result in job.results)
    if rowwise and tile.whole and job.rows * job.columns < 8 * _FIRST_WAVE_ELEMENTS:
        return cdiv(_FIRST_WAVE_ELEMENTS, job.columns)
    return job.rows


@triton.jit
def write_result(
    tile: tl.tensor,
    data_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    scale_stride: tl.tensor,
    BLOCKING: tl.constexpr,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Cast an fp32 tile, which is zero outside the matrix, and store it as `BLOCKING` says."""
    row, column = tiles.indices(down, across, TILE.rows, TILE.columns)
    inside = (row < rows) & (column < columns)
    if BLOCKING.transposed:
        data = data_ptr + (column * rows + row)
    else:
        data = data_ptr + tiles.offsets(row, column, columns, TILE)

    codes, scales = codec.quantize_tile(tile, BLOCKING.axis, FORMAT, ARCH)
    if scales_ptr is None:
        values = codec.dequantize_tile(codes, scales, BLOCKING.axis, FORMAT, ARCH)
        tiles.store(data, codec.narrow(values, data_ptr.dtype.element_ty, ARCH), inside, TILE)
    else:
        tiles.store(data, codes, inside, TILE)
        # A block of zeros has scale byte 0, so the swizzle's padding needs no case of its own.
        offsets, in_buffer = scale_offsets(
            down, across, rows, columns, scale_stride, BLOCKING, FORMAT, TILE
        )
        tiles.store(scales_ptr + offsets, scales, in_buffer, TILE)


@triton.jit
def quantize_kernel(
    x_ptr: tl.tensor,
    skip_ptr: tl.tensor,
    first_data_ptr: tl.tensor,
    first_scales_ptr: tl.tensor,
    second_data_ptr: tl.tensor,
    second_scales_ptr: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,  # None: 1
    first_scale_stride: tl.tensor,
    second_scale_stride: tl.tensor,
    prefetch_rows: tl.tensor,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    down, across = tiles.position()
    if ARCH >= 90:
        if column_stride is None:
            if down * TILE.rows < prefetch_rows:
                tiles.prefetch(x_ptr, down, across, rows, columns, row_stride, TILE)
    ptx.follow_previous_kernel(ARCH >= 90)
    if skip_ptr is not None:
        if tl.load(skip_ptr) != 0:
            return

    row, column = tiles.indices(down, across, TILE.rows, TILE.columns)
    offsets = row * row_stride + (column if column_stride is None else column * column_stride)
    tile = codec.widen(tiles.load(x_ptr + offsets, (row < rows) & (column < columns), TILE))

    write_result(
        tile, first_data_ptr, first_scales_ptr, down, across, rows, columns,
        first_scale_stride, FIRST, FORMAT, TILE, ARCH,
    )  # fmt: skip
    if second_data_ptr is not None:
        write_result(
            tile, second_data_ptr, second_scales_ptr, down, across, rows, columns,
            second_scale_stride, SECOND, FORMAT, TILE, ARCH,
        )  # fmt: skip


def describe(job: QuantizeJob, arch: int, aligned: bool) -> Launch:
    job = job.in_memory_order()
    tile, grid = tiles.cover(
        choose_tile(job, arch, aligned), job.rows, job.columns, job.format, job.results
    )
    transposed = any(result.transposed for result in job.results)
    arguments = dict.fromkeys(quantize_kernel.arg_names) | {
        "x_ptr": Pointer(0, job.dtype, aligned),
        # Rows need a hint only where they are a stride; elsewhere it would just add variants.
        "rows": Hinted(job.rows) if transposed else job.rows,
        "columns": Hinted(job.columns),
        "row_stride": Hinted(job.row_stride),
        "column_stride": None if job.column_stride == 1 else job.column_stride,
        "prefetch_rows": prefetch_rows(job, tile),
        "FORMAT": job.format,
        "TILE": tile,
        "ARCH": arch,
    }
    index = 1
    for name, result, stride in zip(
        ("first", "second"), job.results, job.scale_strides, strict=False
    ):
        decoded = result.layout is None
        arguments[name.upper()] = result
        arguments[f"{name}_scale_stride"] = stride[not result.scale_rows_are_outer]
        arguments[f"{name}_data_ptr"] = Pointer(
            index, job.dtype if decoded else torch.uint8, aligned
        )
        arguments[f"{name}_scales_ptr"] = None if decoded else Pointer(index + 1, torch.uint8)
        index += 1 if decoded else 2
    if job.skip_dtype is not None:
        arguments["skip_ptr"] = Pointer(index, job.skip_dtype)
    return Launch(quantize_kernel, grid, arguments, tile.warps, overlap=arch >= 90)


def plan_quantize(job: QuantizeJob, device: torch.device, arch: int) -> Kernel:
    return bind(functools.partial(describe, job, arch), device)

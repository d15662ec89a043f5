"""The decode: codes times their scales, from either direction and layout."""

import functools

import torch
import triton
import triton.language as tl

from ..jobs import DequantizeJob, Kernel
from . import codec, ptx, tiles
from .launch import Hinted, Launch, Pointer, bind
from .scale_index import scale_offsets
from .tiles import Tile


def choose_tile(job: DequantizeJob) -> Tile:
    """Chosen on an H100 at 4096x7168 and 16384x16384; docs/architecture.md has the reasons."""
    if job.blocking.axis == 0:
        return Tile(32, 256, warps=8) if job.columns > 128 else Tile(32, 128, warps=4)
    if job.rows < 4 and job.columns > 1024:
        return Tile(1, 2048, warps=4)
    columns = 32 if job.columns <= 32 else 128 if job.columns <= 256 else 512
    return Tile(2048 // columns, columns, warps=4)


@triton.jit
def dequantize_kernel(
    data_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    scale_stride: tl.tensor,
    BLOCKING: tl.constexpr,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    down, across = tiles.position()
    if ARCH >= 90:
        tiles.prefetch(data_ptr, down, across, rows, columns, columns, TILE)
    ptx.follow_previous_kernel(ARCH >= 90)

    row, column = tiles.indices(down, across, TILE.rows, TILE.columns)
    inside = (row < rows) & (column < columns)
    codes = tiles.load(data_ptr + tiles.offsets(row, column, columns, TILE), inside, TILE)
    offsets, in_buffer = scale_offsets(
        down, across, rows, columns, scale_stride, BLOCKING, FORMAT, TILE
    )
    scales = tiles.load(scales_ptr + offsets, in_buffer, TILE)

    values = codec.dequantize_tile(codes, scales, BLOCKING.axis, FORMAT, ARCH)
    values = codec.narrow(values, out_ptr.dtype.element_ty, ARCH)
    tiles.store(out_ptr + (row * columns + column), values, inside, TILE)


def describe(job: DequantizeJob, arch: int, aligned: bool) -> Launch:
    tile, grid = tiles.cover(choose_tile(job), job.rows, job.columns, job.format)
    arguments = {
        "data_ptr": Pointer(0, torch.uint8, aligned),
        "scales_ptr": Pointer(1, torch.uint8),
        "out_ptr": Pointer(2, job.dtype, aligned),
        "rows": job.rows,
        "columns": Hinted(job.columns),
        "scale_stride": job.scale_strides[not job.blocking.axis],
        "BLOCKING": job.blocking,
        "FORMAT": job.format,
        "TILE": tile,
        "ARCH": arch,
    }
    return Launch(dequantize_kernel, grid, arguments, tile.warps, overlap=arch >= 90)


def plan_dequantize(job: DequantizeJob, device: torch.device, arch: int) -> Kernel:
    return bind(functools.partial(describe, job, arch), device)

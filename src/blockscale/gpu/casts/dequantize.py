"""The decode: codes times their scales, from either direction and layout."""

import functools

import torch
import triton
import triton.language as tl

from ...jobs import Kernel
from ...jobs.casts import DequantizeJob
from .. import ptx
from ..math import codec, hadamard, scaling
from ..memory import packing, scale_index, tiles
from ..memory.tiles import Place, Tile
from ..runtime.launch import Hinted, Launch, Pointer, bind
from . import amax


def choose_tile(job: DequantizeJob) -> Tile:
    """Writes are most of the traffic, so rows are long. Timed on an H100 at 4096x7168 and at
    16384x16384."""
    run = 16 if job.format.element.bits == 8 else 8
    if job.blocking.axis == 0:
        return Tile(32, 256, 8, run) if job.columns > 128 else Tile(32, 128, 4, run)
    if job.rows < 4 and job.columns > 1024:
        return Tile(1, 2048, 4, run)
    columns = 32 if job.columns <= 32 else 128 if job.columns <= 256 else 512
    return Tile(2048 // columns, columns, 4, run)


@triton.jit
def decode_tile(
    data_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    tensor_scale_ptr: tl.tensor,
    out_ptr: tl.tensor,
    place: Place,
    strides: "scale_index.Strides",
    BLOCKING: tl.constexpr,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    ELEMENT: tl.constexpr = FORMAT.element
    codes = packing.load(data_ptr, place, ELEMENT.bits, TILE)
    scales = scale_index.load(scales_ptr, place, strides, BLOCKING, FORMAT, TILE)
    if FORMAT.has_line_scales:
        whole_scale = amax.load(tensor_scale_ptr, place, BLOCKING.axis, True, TILE)
    else:
        whole_scale = None if tensor_scale_ptr is None else tl.load(tensor_scale_ptr)
    values = codec.decode(codes, ELEMENT, ARCH)
    values = scaling.unscale_tile(values, scales, whole_scale, BLOCKING.axis, FORMAT, ARCH)
    if BLOCKING.has_hadamard:
        values = hadamard.inverse(values, BLOCKING, ARCH)
    values = codec.narrow(values, out_ptr.dtype.element_ty, ARCH)
    tiles.write(out_ptr, values, place, TILE, 16, 1)


@triton.jit
def dequantize_kernel(
    data_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    tensor_scale_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    outer_stride: tl.tensor,
    inner_stride: tl.tensor,
    BLOCKING: tl.constexpr,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    ELEMENT: tl.constexpr = FORMAT.element
    place = tiles.locate(rows, columns)
    if ARCH >= 90:
        packing.prefetch(data_ptr, place, ELEMENT.bits, TILE)
    ptx.follow_previous_kernel(ARCH >= 90)
    strides = outer_stride, inner_stride
    decode_tile(
        data_ptr,
        scales_ptr,
        tensor_scale_ptr,
        out_ptr,
        place,
        strides,
        BLOCKING,
        FORMAT,
        TILE,
        ARCH,
    )


def describe(job: DequantizeJob, arch: int, aligned: bool) -> Launch:
    tile, grid = tiles.cover(choose_tile(job), job.rows, job.columns)
    has_tensor_scale = job.format.has_tensor_scale
    arguments = scale_index.arguments(1, job.format, job.blocking, job.scale_strides) | {
        "data_ptr": packing.pointer(0, job.format.element, job.columns, aligned),
        "tensor_scale_ptr": Pointer(2, torch.float32) if has_tensor_scale else None,
        "out_ptr": Pointer(2 + has_tensor_scale, job.dtype, aligned),
        "rows": job.rows,
        "columns": Hinted(job.columns),
        "BLOCKING": job.blocking,
        # No decode reads the scale rule, so all rules share one compilation.
        "FORMAT": job.format.with_default_rule,
    }
    return tile.launch(dequantize_kernel, grid, arch, arguments)


def plan_dequantize(job: DequantizeJob, device: torch.device, arch: int) -> Kernel:
    return bind(functools.partial(describe, job, arch), device)

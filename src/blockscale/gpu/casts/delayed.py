"""The scale of a delayed cast: the stored one or, if that is zero, one from the current maximum.

The host cannot know which, so both kernels run in every step. The search therefore has a small
grid that loops over the matrix, and that leaves at once where there is a stored scale.
"""

import functools

import torch
import triton
import triton.language as tl

from ...jobs import Kernel
from ...jobs.casts import DelayedScaleJob
from ...layouts import cdiv
from .. import ptx
from ..math import activations, codec, scaling
from ..memory import tiles
from ..memory.tiles import Place, Stack, Tile
from ..runtime.launch import Launch, Pointer, bind, with_scratch
from . import fused, fused_tile_rules, reductions

_TILE = Tile(2, 1024, warps=4, run=8)
#: One wave on an H100, with enough loads in flight for most of its bandwidth.
_PROGRAMS = 1024
_PARTS = Tile(1, _PROGRAMS, warps=1)


@triton.jit
def _rstd(
    x_ptr: tl.tensor, band: Place, row_stride: tl.tensor, eps: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    squares, across = tl.full((TILE.rows, 1), 0, tl.float32), band.across
    while across * TILE.columns < band.columns:
        place = Place(band.down, across, band.rows, band.columns)
        tile = tiles.read(x_ptr, place, row_stride, None, TILE)
        squares += tl.sum(tile * tile, 1, keep_dims=True)
        across += 1
    return reductions.reciprocal_deviation(squares, tl.cast(band.columns, tl.float32), eps)


@triton.jit
def _larger(
    maxima: tl.tensor, values: tl.tensor, DTYPE: tl.constexpr, ARCH: tl.constexpr
) -> tl.tensor:
    """Of the bits of finite magnitudes, which are in the order of their values."""
    bits = codec.bits_of(codec.widen(codec.narrow(values, DTYPE, ARCH))) & codec.MAGNITUDE
    return tl.maximum(maxima, tl.where(bits < codec.INF, bits, 0))


@triton.jit
def search_kernel(
    x_ptr: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    middle_ptr: tl.tensor,
    middle_row: tl.tensor,
    bottom_ptr: tl.tensor,
    bottom_row: tl.tensor,
    up_ptr: tl.tensor,
    up_stride: tl.tensor,
    grad_ptr: tl.tensor,
    grad_stride: tl.tensor,
    weight_ptr: tl.tensor,
    eps: tl.tensor,
    stored_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    FUNCTION: tl.constexpr,
    TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Each program finds the maximum of its bands of rows, so nothing must be zeroed first."""
    ptx.follow_previous_kernel(ARCH >= 90)
    if tl.load(stored_ptr) != 0:
        return

    DTYPE: tl.constexpr = x_ptr.dtype.element_ty
    maxima = tl.full((TILE.rows, TILE.columns), 0, tl.int32)
    stack = Stack(middle_ptr, middle_row, bottom_ptr, bottom_row)
    down = tl.program_id(0).to(tl.int64)
    while down * TILE.rows < rows:
        base = tiles.in_stack(x_ptr, stack, down * TILE.rows, row_stride)
        across = tl.zeros((), tl.int64)
        if FUNCTION == "rms_norm":
            rstd = _rstd(x_ptr, Place(down, across, rows, columns), row_stride, eps, TILE)
        while across * TILE.columns < columns:
            place = Place(down, across, rows, columns)
            tile = tiles.read(base, place, row_stride, column_stride, TILE)
            if FUNCTION == "rms_norm":
                tile *= rstd
                if weight_ptr is not None:
                    tile *= tiles.read(weight_ptr, place, 0, None, TILE)
            elif FUNCTION != "identity":
                up = 1.0 if up_ptr is None else tiles.read(up_ptr, place, up_stride, None, TILE)
                gated = activations.gate(tile, FUNCTION, ARCH)
                if grad_ptr is None:
                    tile = tile * gated * up
                else:
                    grad = tiles.read(grad_ptr, place, grad_stride, None, TILE)
                    if up_ptr is not None:
                        maxima = _larger(maxima, grad * (tile * gated), DTYPE, ARCH)
                    tile = grad * (up * activations.slope(tile, gated, FUNCTION, ARCH))
            maxima = _larger(maxima, tile, DTYPE, ARCH)
            across += 1
        down += tl.num_programs(0)
    tl.store(parts_ptr + tl.program_id(0), tl.max(maxima))


@triton.jit
def choice_kernel(
    stored_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    amax_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    parts: tl.tensor,
    TILE: tl.constexpr,
    FORMAT: tl.constexpr,
    CAP: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    ptx.follow_previous_kernel(ARCH >= 90)
    scale, amax = tl.load(stored_ptr), tl.zeros((), tl.float32)
    if scale == 0:
        part = tl.arange(0, TILE.columns)
        amax = codec.float_of(tl.max(tl.load(parts_ptr + part, mask=part < parts, other=0)))
        scale, _ = scaling.by_fp32(amax, FORMAT, CAP)
    tl.store(scale_ptr, scale)
    tl.store(amax_ptr, amax)


def describe(job: DelayedScaleJob, arch: int, aligned: bool) -> list[Launch]:
    """For the job's tensors, followed by a word of scratch for each program."""
    job = job.in_memory_order()
    aligned = aligned and fused_tile_rules.has_wide_inputs(job)
    programs = min(max(1, cdiv(job.rows, _TILE.rows)), _PROGRAMS)
    stored, scale, amax, end = range(job.inputs_end, job.inputs_end + 4)
    parts = end + len(job.starts)
    stored_ptr, parts_ptr = Pointer(stored, torch.float32), Pointer(parts, torch.int32)
    shared = {"stored_ptr": stored_ptr, "parts_ptr": parts_ptr}
    search = tiles.input_arguments(job, aligned) | fused.input_arguments(job, aligned)
    search |= shared | {
        **tiles.stack_arguments(job, end, aligned),
        "eps": reductions.eps_bits(job) if job.function.is_norm else None,
        "FUNCTION": job.function.name,
    }
    choice = shared | {
        "scale_ptr": Pointer(scale, torch.float32),
        "amax_ptr": Pointer(amax, torch.float32),
        "parts": programs,
        "FORMAT": job.format,
        "CAP": job.format.scale_cap(job.dtype),
    }
    return [
        _TILE.reading(job, aligned).launch(search_kernel, (programs, 1, 1), arch, search),
        _PARTS.launch(choice_kernel, (1, 1, 1), arch, choice),
    ]


def plan_delayed_scale(job: DelayedScaleJob, device: torch.device, arch: int) -> Kernel:
    return with_scratch(bind(functools.partial(describe, job, arch), device), [_PROGRAMS], device)

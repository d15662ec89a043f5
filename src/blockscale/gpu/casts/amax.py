"""The largest finite magnitude of a matrix, or of each of its lines, after any transform.

Programs raise a zeroed vector atomically. A maximum does not depend on their order.
"""

import functools
from dataclasses import replace

import torch
import triton
import triton.language as tl

from ...jobs import Kernel
from ...jobs.casts import AmaxJob, Blocking
from ...layouts import cdiv
from .. import ptx
from ..math import codec, hadamard, scaling
from ..memory import tiles
from ..memory.tiles import Place, Stack, Tile
from ..runtime.launch import Launch, Pointer, bind

_CLEAR = Tile(1, 1024, warps=4)


def choose_tile(job: AmaxJob, aligned: bool) -> Tile:
    """Chosen on an H100 at 4096x7168. Larger tiles take fewer atomics."""
    down = any(result.axis == 0 and (result.hadamard or job.per_line) for result in job.results)
    size = 8192 if (is_wide := tiles.has_wide_rows(job, aligned)) else 4096
    columns = 64 if down or job.columns <= 128 else size if job.rows == 1 else 256
    # Aiming at 40 registers, ptxas would start half of the loads only after the others.
    has_hadamard = any(result.hadamard for result in job.results)
    registers = 64 if down and is_wide and not has_hadamard else None
    tile = Tile(size // columns, columns, warps=4, run=8, registers=registers)
    return tile.reading(job, aligned, deep=down)


@triton.jit
def _lines(
    base: tl.tensor, place: Place, AXIS: tl.constexpr, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A pointer for each of a tile's lines along `AXIS`, and which lines are in the matrix."""
    row, column = tiles.indices(place, TILE.rows, TILE.columns)
    line = row if AXIS == 1 else column
    return base + line, line < (place.rows if AXIS == 1 else place.columns)


@triton.jit
def load(
    amax_ptr: tl.tensor,
    place: Place,
    AXIS: tl.constexpr,
    PER_LINE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    if PER_LINE:
        pointers, inside = _lines(amax_ptr, place, AXIS, TILE)
        amax = tiles.load(pointers, inside, TILE)
    else:
        amax = tl.abs(tl.load(amax_ptr))
    return amax


@triton.jit
def store_lines(
    base: tl.tensor, values: tl.tensor, place: Place, AXIS: tl.constexpr, TILE: tl.constexpr
) -> None:
    """A value for each line, as `load` gives them. The line's first tile writes it."""
    pointers, inside = _lines(base, place, AXIS, TILE)
    along = place.across if AXIS == 1 else place.down
    tl.store(pointers, values, mask=inside & (along == 0))


@triton.jit
def raise_to(
    bits_ptr: tl.tensor,
    tile: tl.tensor,
    place: Place,
    AXIS: tl.constexpr,
    PER_LINE: tl.constexpr,
    TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """As integers, fp32 magnitudes keep their order."""
    if PER_LINE:
        maxima = scaling.largest(scaling.inf_to_nan(tile), AXIS, True, ARCH)
        pointers, inside = _lines(bits_ptr, place, AXIS, TILE)
        tl.atomic_max(pointers, codec.bits_of(tl.expand_dims(maxima, AXIS)), inside, "relaxed")
    else:
        largest = scaling.largest(scaling.inf_to_nan(tile), None, True, ARCH)
        tl.atomic_max(bits_ptr, codec.bits_of(largest), sem="relaxed")


@triton.jit
def raise_result(
    bits_ptr: tl.tensor,
    tile: tl.tensor,
    place: Place,
    RESULT: tl.constexpr,
    PER_LINE: tl.constexpr,
    DTYPE: tl.constexpr,
    TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    if RESULT.has_hadamard:
        tile = hadamard.forward(tile, RESULT, DTYPE, ARCH)
    raise_to(bits_ptr, tile, place, RESULT.axis, PER_LINE, TILE, ARCH)


@triton.jit
def amax_kernel(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    middle_ptr: tl.tensor,
    middle_row: tl.tensor,
    bottom_ptr: tl.tensor,
    bottom_row: tl.tensor,
    second_start: tl.tensor,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    PER_LINE: tl.constexpr,
    TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    # Backwards, so that the cast that follows finds its first tiles still in L2.
    place = tiles.locate(rows, columns, BACKWARDS=True)
    stack = Stack(middle_ptr, middle_row, bottom_ptr, bottom_row)
    x_ptr = tiles.in_stack(x_ptr, stack, place.down * TILE.rows, row_stride)
    if ARCH >= 90:
        if column_stride is None:
            tiles.prefetch(x_ptr, place, row_stride, TILE.columns, TILE)
    ptx.follow_previous_kernel(ARCH >= 90)
    tile = tiles.read(x_ptr, place, row_stride, column_stride, TILE)
    DTYPE: tl.constexpr = x_ptr.dtype.element_ty
    raise_result(out_ptr, tile, place, FIRST, PER_LINE, DTYPE, TILE, ARCH)
    if SECOND is not None:
        raise_result(out_ptr + second_start, tile, place, SECOND, PER_LINE, DTYPE, TILE, ARCH)


@triton.jit
def clear_kernel(
    out_ptr: tl.tensor, size: tl.tensor, TILE: tl.constexpr, ARCH: tl.constexpr
) -> None:
    """Unlike a memset, it lets the next kernel start early."""
    ptx.follow_previous_kernel(ARCH >= 90)
    offsets = tl.program_id(0).to(tl.int64) * TILE.columns + tl.arange(0, TILE.columns)
    tl.store(out_ptr + offsets, 0, mask=offsets < size)


def _simplified(job: AmaxJob) -> AmaxJob:
    """The job without what changes no maximum, and as one row if the matrix is dense."""
    job = job.in_memory_order()
    results = tuple(
        Blocking(r.axis if r.hadamard or job.per_line else 1, None, hadamard=r.hadamard)
        for r in job.results
    )
    dense = job.column_stride == 1 and job.row_stride == job.columns and not job.starts
    if dense and not job.per_line and all(result.axis == 1 for result in results):
        job = replace(job, rows=1, columns=job.rows * job.columns, row_stride=0)
    return replace(job, results=results)


def describe(job: AmaxJob, arch: int, aligned: bool, out: int = 1) -> list[Launch]:
    """`out` is the number of the maxima among the tensors. Only a stack's follow them."""
    job = _simplified(job)
    tile, grid = tiles.cover(choose_tile(job, aligned), job.rows, job.columns)
    arguments = tiles.input_arguments(job, aligned) | {
        **tiles.stack_arguments(job, out + 1, aligned),
        "out_ptr": Pointer(out, torch.int32),
        "second_start": job.sizes[0],
        "FIRST": job.results[0],
        "SECOND": job.results[1] if len(job.results) > 1 else None,
        "PER_LINE": job.per_line,
    }
    clear = [] if job.is_zeroed else [describe_clear(out, sum(job.sizes), arch)]
    return [*clear, tile.launch(amax_kernel, grid, arch, arguments)]


def describe_clear(index: int, size: int, arch: int) -> Launch:
    """Zeroes the maxima, which are the job's tensor number `index`."""
    arguments = {"out_ptr": Pointer(index, torch.int32), "size": size}
    grid = max(1, cdiv(size, _CLEAR.columns)), 1, 1
    return _CLEAR.launch(clear_kernel, grid, arch, arguments)


def plan_amax(job: AmaxJob, device: torch.device, arch: int) -> Kernel:
    return bind(functools.partial(describe, job, arch), device)

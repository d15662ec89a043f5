"""The fused cast: an activation, its gradient or a norm, in place of the plain cast's read.

Where the scales need maxima, the kernel runs twice: it computes the values to find them, and again
to cast. That moves no more bytes than writing the values and reading them back, and needs no room.
"""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...jobs import Kernel
from ...jobs.casts import AmaxJob, FusedJob, Inputs
from ...layouts import cdiv
from .. import ptx
from ..math import activations, codec
from ..memory import tiles
from ..memory.tiles import Place, Tile
from ..runtime.launch import Hinted, Launch, Pointer, bind, with_scratch
from . import amax, fused_tile_rules, quantize, reductions, tile_rules
from .quantize import Buffers, optional, write_result
from .tile_rules import Numbers


class Norm(NamedTuple):
    """Here and in `Outputs`, what a call lacks is `None`."""

    weight_ptr: tl.tensor
    bias_ptr: tl.tensor
    mean_ptr: tl.tensor
    rstd_ptr: tl.tensor
    #: With it the statistics are found and stored, and without it read.
    eps: tl.tensor


class Outputs(NamedTuple):
    values_ptr: tl.tensor
    #: For each row of tiles, the sums of its columns.
    parts_ptr: tl.tensor
    scale_ptr: tl.tensor
    amax_out_ptr: tl.tensor
    row_maxima_ptr: tl.tensor
    column_maxima_ptr: tl.tensor


@triton.jit
def _prefetch(base: tl.tensor, place: Place, row_stride: tl.tensor, TILE: tl.constexpr) -> None:
    if base is not None:
        tiles.prefetch(base, place, row_stride, TILE.columns, TILE)


@triton.jit
def _of_rows(base: tl.tensor, place: Place, TILE: tl.constexpr) -> tl.tensor:
    row, _ = tiles.indices(place, TILE.rows, 1)
    return tiles.load(base + row, row < place.rows, TILE)


@triton.jit
def _of_columns(base: tl.tensor, place: Place, TILE: tl.constexpr) -> tl.tensor:
    """Read as a matrix of equal rows, so that each thread gets the elements that it needs."""
    if TILE.rows > 1:  # without a mask for each row, they share their loads
        place = Place(place.down * 0, place.across, TILE.rows, place.columns)
    return tiles.read(base, place, 0, None, TILE)


@triton.jit
def _normalize(
    tile: tl.tensor, place: Place, norm: Norm, CENTRED: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    # Before the sums, whose barriers no load can pass.
    weight = None if norm.weight_ptr is None else _of_columns(norm.weight_ptr, place, TILE)
    if norm.eps is None:
        rstd = _of_rows(norm.rstd_ptr, place, TILE)
        if CENTRED:
            mean = _of_rows(norm.mean_ptr, place, TILE)
            tile -= reductions.zero_outside(mean, place, TILE) if TILE.rows == 1 else mean
    else:
        tile, count, mean, squares = reductions.moments(tile, place, CENTRED, TILE)
        rstd = reductions.reciprocal_deviation(squares, count, norm.eps)
        reductions.store_rows(norm.mean_ptr, mean, place, TILE)
        reductions.store_rows(norm.rstd_ptr, rstd, place, TILE)
    tile *= reductions.zero_outside(rstd, place, TILE) if TILE.rows == 1 else rstd
    if norm.bias_ptr is not None:
        bias = _of_columns(norm.bias_ptr, place, TILE)
        tile = tile + bias if weight is None else tl.fma(tile, weight, bias)
    elif weight is not None:
        tile *= weight
    return tile if TILE.rows == 1 else reductions.zero_outside(tile, place, TILE)


@triton.jit
def _write(
    tile: tl.tensor,
    place: Place,
    out: Outputs,
    first: Buffers,
    second: Buffers,
    DTYPE: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    FORMAT: tl.constexpr,
    CAP: tl.constexpr,
    TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """All that comes of a tile of rounded values."""
    if out.values_ptr is not None:
        narrow = codec.narrow(tile, DTYPE, ARCH)
        tiles.write(out.values_ptr, narrow, place, TILE, TILE.run, TILE.depth)
    scale = None if out.scale_ptr is None else tl.load(out.scale_ptr)
    if FIRST is not None:
        write_result(tile, place, first, scale, None, FIRST, DTYPE, FORMAT, CAP, TILE, ARCH)
    if SECOND is not None:
        write_result(tile, place, second, scale, None, SECOND, DTYPE, FORMAT, CAP, TILE, ARCH)
    if out.amax_out_ptr is not None:
        amax.raise_to(out.amax_out_ptr, tile, place, 1, False, TILE, ARCH)
    if out.row_maxima_ptr is not None:
        amax.raise_to(out.row_maxima_ptr, tile, place, 1, True, TILE, ARCH)
    if out.column_maxima_ptr is not None:
        amax.raise_to(out.column_maxima_ptr, tile, place, 0, True, TILE, ARCH)
    if out.parts_ptr is not None:
        _, column = tiles.indices(place, 1, TILE.columns)
        inside = (place.down * TILE.rows < place.rows) & (column < place.columns)
        pointers = out.parts_ptr + place.down * place.columns + column
        tiles.store(pointers, tl.sum(tile, 0, keep_dims=True), inside, TILE)


@triton.jit
def fused_kernel(
    x_ptr: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    row_stride: tl.tensor,
    prefetch_rows: tl.tensor,
    ahead: tl.tensor,  # in rows of tiles
    up_ptr: tl.tensor,
    up_stride: tl.tensor,
    grad_ptr: tl.tensor,
    grad_stride: tl.tensor,
    half: tl.tensor,  # of the columns, if they are the gradients of a gate and of `up`
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    mean_ptr: tl.tensor,
    rstd_ptr: tl.tensor,
    eps: tl.tensor,
    values_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    first_data_ptr: tl.tensor,
    first_scales_ptr: tl.tensor,
    first_outer_stride: tl.tensor,
    first_inner_stride: tl.tensor,
    first_tensor_scale_ptr: tl.tensor,
    first_amax_ptr: tl.tensor,
    second_data_ptr: tl.tensor,
    second_scales_ptr: tl.tensor,
    second_outer_stride: tl.tensor,
    second_inner_stride: tl.tensor,
    second_tensor_scale_ptr: tl.tensor,
    second_amax_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    amax_out_ptr: tl.tensor,
    row_maxima_ptr: tl.tensor,
    column_maxima_ptr: tl.tensor,
    FUNCTION: tl.constexpr,
    BOTH_HALVES: tl.constexpr,
    BACKWARDS: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    FORMAT: tl.constexpr,
    CAP: tl.constexpr,
    TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    place = tiles.locate(rows, columns, BACKWARDS)
    if ARCH >= 90:
        source = Place(place.down, place.across, rows, columns if half is None else half)
        # Whole tiles are not cut off at the input's edge, and one may straddle the middle.
        last = place.across * TILE.columns + (TILE.columns - 1 if TILE.whole else 0)
        if (place.down * TILE.rows < prefetch_rows) & (last < source.columns):
            _prefetch(x_ptr, source, row_stride, TILE)
            _prefetch(up_ptr, source, up_stride, TILE)
            _prefetch(grad_ptr, source, grad_stride, TILE)
        if ahead is not None:
            later = Place(place.down + ahead, place.across, rows, columns)
            if later.down * TILE.rows < rows:
                _prefetch(x_ptr, later, row_stride, TILE)
    ptx.follow_previous_kernel(ARCH >= 90)

    DTYPE: tl.constexpr = x_ptr.dtype.element_ty
    out = Outputs(values_ptr, parts_ptr, scale_ptr, amax_out_ptr, row_maxima_ptr, column_maxima_ptr)
    first = Buffers(
        first_data_ptr, first_scales_ptr, first_outer_stride, first_inner_stride,
        first_tensor_scale_ptr, first_amax_ptr,
    )  # fmt: skip
    second = Buffers(
        second_data_ptr, second_scales_ptr, second_outer_stride, second_inner_stride,
        second_tensor_scale_ptr, second_amax_ptr,
    )  # fmt: skip
    period = None if BOTH_HALVES else half
    tile = tiles.read(x_ptr, place, row_stride, None, TILE, period)
    if FUNCTION == "rms_norm" or FUNCTION == "layer_norm":
        norm = Norm(weight_ptr, bias_ptr, mean_ptr, rstd_ptr, eps)
        tile = _normalize(tile, place, norm, FUNCTION == "layer_norm", TILE)
    elif FUNCTION != "identity":
        up = None if up_ptr is None else tiles.read(up_ptr, place, up_stride, None, TILE, period)
        gated = activations.gate(tile, FUNCTION, ARCH)
        if grad_ptr is None:
            tile = tile * gated if up is None else tile * gated * up
        else:
            grad = tiles.read(grad_ptr, place, grad_stride, None, TILE, period)
            slope = activations.slope(tile, gated, FUNCTION, ARCH)
            if BOTH_HALVES:
                beside = Place(place.down, place.across + half // TILE.columns, rows, columns)
                of_up = codec.rounded(grad * (tile * gated), DTYPE, ARCH)
                _write(
                    of_up, beside, out, first, second, DTYPE, FIRST, SECOND, FORMAT, CAP, TILE, ARCH
                )
                slope *= up
            elif up is not None:
                # The two halves read the same inputs at about the same time, so L2 serves one.
                _, column = tiles.indices(place, 1, TILE.columns)
                slope = tl.where(column < half, up * slope, tile * gated)
            tile = grad * slope
    if FUNCTION != "identity":
        tile = codec.rounded(tile, DTYPE, ARCH)
    _write(tile, place, out, first, second, DTYPE, FIRST, SECOND, FORMAT, CAP, TILE, ARCH)


def _needs_statistics(job: FusedJob) -> bool:
    """Whether a norm's statistics may pass between launches, and the caller brings no room."""
    is_one_launch = fused_tile_rules.holds_rows(job, False) and not job.amax_pass()
    return job.function.is_norm and not (job.function.statistics or is_one_launch)


def scratch(job: FusedJob) -> list[int]:
    """The sizes of the fp32 vectors that pass between the launches: statistics or partial sums, and
    then maxima."""
    first = job.amax_pass()
    maxima = first.sizes if first and not job.options.maxima_out else []
    if _needs_statistics(job):
        return [job.rows] * (1 + (job.function.name == "layer_norm")) + maxima
    parts = cdiv(job.rows, fused_tile_rules.LEAST_SUMMED_ROWS) * job.columns
    return [parts, *maxima] if job.function.sums else maxima


def input_arguments(job: FusedJob, aligned: bool) -> dict[str, Any]:
    """Of the inputs besides x."""
    arguments: dict[str, Any] = {}
    for name, place, rows in zip(Inputs._fields, job.input_places, job.inputs, strict=True):
        if place and rows:
            arguments[f"{name}_ptr"] = Pointer(place, rows.dtype, aligned)
            if name in ("up", "grad"):
                arguments[f"{name}_stride"] = Hinted(rows.stride)
    return arguments


def describe(job: FusedJob, arch: int, aligned: bool) -> list[Launch]:
    """For the job's tensors, followed by its `scratch`."""
    end, first = job.outputs_end + len(scratch(job)), job.amax_pass()
    end = job.options_end if job.options.maxima_out else end
    maxima = range(end - len(first.sizes) if first else end, end)
    if _needs_statistics(job):
        job = replace(job, function=job.function._replace(statistics=True))
    aligned = aligned and fused_tile_rules.has_wide_inputs(job)
    fits_64 = tile_rules.fits_64_elements(job, arch, aligned)
    # Whether the first launch of this kernel finds a norm's statistics.
    in_rows = fused_tile_rules.holds_rows(job if not first else _as_read(job, first), fits_64)
    launches = []
    if job.function.is_norm and not in_rows:
        launches.append(reductions.describe_statistics(job, arch, aligned))
    if first:
        if not first.is_zeroed:
            launches[:0] = map(amax.describe_clear, maxima, first.sizes, (arch, arch))
        launches.append(_describe_maxima(job, first, maxima, in_rows, arch, aligned))
    parts = tile_rules.results_by_launch(job, arch, aligned) or [()]
    casts = [_describe_cast(job, n, maxima, in_rows and not first, arch, aligned) for n in parts]
    launches += casts
    if sums := job.output_places.sums:
        rows = cdiv(job.rows, casts[0].arguments["TILE"].rows)
        launches.append(reductions.describe_column_sums(sums + 1, sums, rows, job.columns, arch))
    return launches


def _as_read(job: FusedJob, first: AmaxJob) -> FusedJob:
    """The job with only those results whose direction matters to the maxima."""
    return job if first.per_line else job.with_results(())


def _describe_maxima(
    job: FusedJob, first: AmaxJob, places: range, in_rows: bool, arch: int, aligned: bool
) -> Launch:
    tile = fused_tile_rules.for_maxima(job, first.per_line, in_rows, arch, aligned)
    # Backwards, so that the cast finds its first tiles still in L2. Whole rows prefetch forwards.
    arguments: dict[str, Any] = {"BACKWARDS": not in_rows}
    for result, place in zip(first.results, places, strict=True):
        name = ("column_maxima", "row_maxima")[result.axis] if first.per_line else "amax_out"
        arguments[f"{name}_ptr"] = Pointer(place, torch.int32)
    return _launch(job, (), tile, arguments, in_rows, arch, aligned)


def _describe_cast(
    job: FusedJob, numbers: Numbers, maxima: range, in_rows: bool, arch: int, aligned: bool
) -> Launch:
    """The launch that writes the results of these `numbers`. The first writes the rest too."""
    part, outputs = job.with_results(numbers), job.output_places
    tile = fused_tile_rules.choose(part.with_maxima() if maxima else part, in_rows, arch, aligned)
    arguments = quantize.result_arguments(job, numbers, aligned) if numbers else {}
    for name, number in zip(("first", "second"), numbers if maxima else (), strict=False):
        arguments[f"{name}_amax_ptr"] = optional(maxima[min(number, len(maxima) - 1)])
    if numbers != (1,):
        arguments["values_ptr"] = optional(outputs.values, job.dtype, aligned)
        arguments["parts_ptr"] = optional(outputs.sums and outputs.sums + 1)
    return _launch(job, numbers, tile, arguments, in_rows, arch, aligned)


def _launch(
    job: FusedJob,
    numbers: Numbers,
    tile: Tile,
    written: dict[str, Any],
    in_rows: bool,
    arch: int,
    aligned: bool,
) -> Launch:
    """Adds what the kernel reads to the arguments of what is `written`."""
    part, outputs = job.with_results(numbers), job.output_places
    tile, grid = tiles.cover(tile, job.rows, job.columns, part)
    # Where no tile straddles the middle, one program reads a gate's inputs for both gradients.
    both_halves = job.has_halves and grid[0] % 2 == 0 and grid[0] * tile.columns == job.columns
    # That takes more registers, of which narrow accesses, packed pairs and 16 warps leave none.
    is_packed_pair = len(numbers) > 1 and job.format.element.bits < 8
    has_registers = tile_rules.has_wide_accesses(job, aligned) and tile.warps < 16
    both_halves &= has_registers and not is_packed_pair
    if both_halves:
        grid = grid[0] // 2, *grid[1:]
    arguments = tiles.input_arguments(part, aligned) | {
        **input_arguments(job, aligned),
        **fused_tile_rules.prefetching(job, in_rows, tile),
        "half": Hinted(job.columns // 2) if job.has_halves else None,
        "mean_ptr": optional(outputs.mean),
        "rstd_ptr": optional(outputs.rstd),
        "eps": reductions.eps_bits(job) if in_rows else None,
        "FUNCTION": job.function.name,
        "BOTH_HALVES": both_halves,
    }
    del arguments["column_stride"]
    return tile.launch(fused_kernel, grid, arch, arguments | written)


def plan_fused(job: FusedJob, device: torch.device, arch: int) -> Kernel:
    launch = bind(functools.partial(describe, job, arch), device)
    return with_scratch(launch, scratch(job), device)

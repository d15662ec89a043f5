"""Swizzles and their inverses. The kernels differ only in how a program finds its matrix."""

import functools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from ...jobs import Kernel
from ...jobs.swizzles import SwizzleJob, SwizzleListJob
from ...layouts import cdiv, grouped_swizzled_size
from .. import ptx
from ..runtime import tables
from ..runtime.launch import Launch, Pointer, bind
from . import groups, runs


@triton.jit
def swizzle_kernel(
    linear_ptr: tl.tensor,
    flat_ptr: tl.tensor,
    outer: tl.tensor,
    inner: tl.tensor,
    outer_stride: tl.tensor,
    inner_stride: tl.tensor,
    INVERSE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    run = tl.program_id(0)
    runs.move(
        linear_ptr, flat_ptr, run, outer, inner, outer_stride, inner_stride, True, INVERSE, TILE
    )


@triton.jit
def swizzle_list_kernel(
    table_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    packed_ptr: tl.tensor,  # with it, the table has offsets in place of the results' addresses
    INVERSE: tl.constexpr,
    ALIGNED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row_ptr, run = tables.find(table_ptr, owners_ptr, 6)
    source, result = tl.load(row_ptr), tl.load(row_ptr + 1)
    if packed_ptr is not None:
        result += packed_ptr.to(tl.int64)
    linear_ptr = tables.pointer(result if INVERSE else source, tl.uint8, ALIGNED)
    flat_ptr = tables.pointer(source if INVERSE else result, tl.uint8, ALIGNED)
    outer, inner = tl.load(row_ptr + 2), tl.load(row_ptr + 3)
    outer_stride, inner_stride = tl.load(row_ptr + 4), tl.load(row_ptr + 5)
    runs.move(
        linear_ptr, flat_ptr, run, outer, inner, outer_stride, inner_stride, True, INVERSE, TILE
    )


@triton.jit
def swizzle_groups_kernel(
    linear_ptr: tl.tensor,
    flat_ptr: tl.tensor,
    sizes_ptr: tl.tensor,
    count: tl.tensor,
    sizes_stride: tl.tensor,
    outer: tl.tensor,
    inner: tl.tensor,
    outer_stride: tl.tensor,
    inner_stride: tl.tensor,
    flat_size: tl.tensor,
    AXIS: tl.constexpr,
    CHUNK: tl.constexpr,
    INVERSE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    if AXIS == 1:
        rows, row_stride, across = outer, outer_stride, (inner + 3) >> 2
    else:
        rows, row_stride, across = inner, inner_stride, (outer + 127) >> 7
        if TILE.wide:
            row_stride = row_stride // 16 * 16
    ptx.follow_previous_kernel(TILE.overlap, TILE.invites)
    first_row, size, first_tile, run = groups.find(
        sizes_ptr, sizes_stride, count, rows, across, 128 if AXIS == 1 else 4, TILE.tiles, CHUNK
    )
    linear_ptr += first_row.to(tl.int64) * row_stride
    flat_start = first_tile.to(tl.int64) * 512

    # The programs that no group needs write the zeros at the end of the result.
    in_group = size > 0
    if INVERSE:
        size = tl.where(in_group, size, rows - first_row)
    if size > 0:
        runs.move(
            linear_ptr, flat_ptr + flat_start, run, size if AXIS == 1 else outer,
            inner if AXIS == 1 else size, outer_stride, inner_stride, in_group, INVERSE, TILE,
        )  # fmt: skip
    elif not INVERSE:
        BYTES: tl.constexpr = 16 * TILE.rows * TILE.tiles
        start = flat_start + run.to(tl.int64) * (512 * TILE.tiles) + tl.program_id(1) * BYTES
        offsets = start + tl.arange(0, BYTES)
        if start + BYTES <= flat_size:
            tl.store(flat_ptr + offsets, 0)
        elif start < flat_size:
            tl.store(flat_ptr + offsets, 0, mask=offsets < flat_size)


def describe(job: SwizzleJob, arch: int, aligned: bool) -> Launch:
    run = runs.choose_run([job.lines], arch, aligned, job.axis if job.groups else None)
    arguments = job.lines._asdict() | {
        "linear_ptr": Pointer(int(job.inverse), torch.uint8, aligned),
        "flat_ptr": Pointer(int(not job.inverse), torch.uint8, aligned),
        "INVERSE": job.inverse,
        "TILE": run,
    }
    if job.groups is None:
        grid = run.grid(cdiv(job.lines.tiles, run.tiles))
        return Launch(swizzle_kernel, grid, arguments, run.warps, run.overlap)

    count = job.groups.count
    arguments |= groups.arguments(job.groups, index=2) | {
        "flat_size": grouped_swizzled_size(*job.shape, job.axis, count),
        "AXIS": job.axis,
    }
    # Each group may end in a short run. The inverse takes the rows left over as one more group.
    worst = grouped_swizzled_size(*job.shape, job.axis, count + job.inverse)
    grid = run.grid(cdiv(worst, 512 * run.tiles) + count)
    return Launch(swizzle_groups_kernel, grid, arguments, run.warps, run.overlap)


def describe_list(job: SwizzleListJob, arch: int, aligned: bool) -> Launch:
    run = runs.choose_run(job.items, arch, aligned)
    packed = Pointer(tables.FIRST_DIRECT, torch.uint8, aligned)
    arguments = tables.ARGUMENTS | {
        "packed_ptr": None if job.offsets is None else packed,
        "INVERSE": job.inverse,
        "ALIGNED": aligned,
        "TILE": run,
    }
    grid = run.grid(sum(cdiv(lines.tiles, run.tiles) for lines in job.items))
    return Launch(swizzle_list_kernel, grid, arguments, run.warps, run.overlap)


def plan_swizzle(job: SwizzleJob, device: torch.device, arch: int) -> Kernel:
    return bind(functools.partial(describe, job, arch), device)


def plan_swizzle_list(job: SwizzleListJob, device: torch.device, arch: int) -> Kernel:
    tiles = runs.choose_run(job.items, arch, True).tiles  # the same at any alignment
    programs = [cdiv(lines.tiles, tiles) for lines in job.items]
    constants: Sequence[Sequence[int]] = job.items
    if job.offsets is not None:
        constants = [(start, *lines) for start, lines in zip(job.offsets, job.items, strict=True)]
    roles = [True] * (2 if job.offsets is None else 1)
    launch = functools.partial(describe_list, job, arch)
    return tables.bind_list(launch, roles, programs, constants, device)

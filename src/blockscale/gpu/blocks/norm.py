"""The RMS norm's gradients: with U = X rstd and G = dY w, dX = (G - U mean(G U)) rstd, and dw is
the sum of the rows of dY U.

All programs are resident at once. Each takes tiles of whole rows in turn, and keeps its part of dw
in registers. A second launch adds the parts, so their order depends only on the shape and the GPU.
Rows that no tile holds are read twice, since a launch before finds their means.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl

from ...jobs import Kernel
from ...jobs.blocks import NormGradientJob
from ...layouts import cdiv
from .. import ptx
from ..casts.reductions import column_sums_kernel, store_rows
from ..math import codec
from ..memory import tiles
from ..memory.tiles import Place, Tile
from ..runtime.launch import (
    REGISTER_FILE,
    Hinted,
    Launch,
    Pointer,
    bind,
    multiprocessors_of,
    with_scratch,
)

#: Deep enough to read all the parts of dw at once.
_SUMS = Tile(512, 16, warps=8)


def choose_tile(job: NormGradientJob, is_wide: bool) -> Tile:
    """A thread holds 16 elements each of x, the gradient and dw, or 32 where they fit (63 µs
    against 79 on an H200, at 8192x4096). The limit on its registers also sets how many programs
    there are. Each narrow access takes an address."""
    longest, vector = (8192, 16 // job.dtype.itemsize) if is_wide else (4096, 1)
    columns = min(longest, max(64, triton.next_power_of_2(job.columns)))
    rows = max(1, longest // 2 // columns)
    warps = 4 if vector == 8 and columns <= 4096 else max(8, rows * columns // 512)
    registers = 128 if is_wide and warps > 4 else 255
    return Tile(rows, columns, warps, run=vector, vector=vector, registers=registers)


@triton.jit
def _read_weight(weight_ptr: tl.tensor, place: Place, TILE: tl.constexpr) -> tl.tensor:
    _, column = tiles.indices(place, 1, TILE.columns)
    return codec.widen(tiles.load(weight_ptr + column, column < place.columns, TILE))


@triton.jit
def _read_rows(base: tl.tensor, place: Place, TILE: tl.constexpr) -> tl.tensor:
    """Loaded as a vector. As a column, each thread would load it once for each element of a run."""
    row = place.down * TILE.rows + tl.arange(0, TILE.rows)
    return tiles.load(base + row, row < place.rows, TILE)[:, None]


@triton.jit
def norm_means_kernel(
    grad_ptr: tl.tensor,
    x_ptr: tl.tensor,
    rstd_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    means_ptr: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    grad_stride: tl.tensor,
    x_stride: tl.tensor,
    TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """mean(G U) of each row."""
    ptx.follow_previous_kernel(ARCH >= 90)
    down, across = tl.program_id(0).to(tl.int64), tl.cast(0, tl.int64)
    first = Place(down, across, rows, columns)
    rstd = _read_rows(rstd_ptr, first, TILE)
    total = tl.full((TILE.rows, TILE.columns), 0, tl.float32)
    while across * TILE.columns < columns:
        place = Place(down, across, rows, columns)
        grad = tiles.read(grad_ptr, place, grad_stride, None, TILE)
        if weight_ptr is not None:
            grad *= _read_weight(weight_ptr, place, TILE)
        total += grad * (tiles.read(x_ptr, place, x_stride, None, TILE) * rstd)
        across += 1
    store_rows(means_ptr, tl.sum(total, 1, keep_dims=True) / columns, first, TILE)


@triton.jit
def norm_gradients_kernel(
    grad_ptr: tl.tensor,
    x_ptr: tl.tensor,
    rstd_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    means_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    grad_stride: tl.tensor,
    x_stride: tl.tensor,
    TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    first = tiles.locate(rows, columns)
    if ARCH >= 90:
        tiles.prefetch(grad_ptr, first, grad_stride, TILE.columns, TILE)
        tiles.prefetch(x_ptr, first, x_stride, TILE.columns, TILE)
    ptx.follow_previous_kernel(ARCH >= 90)
    if weight_ptr is not None:
        weight = _read_weight(weight_ptr, first, TILE)
    dw = tl.full((TILE.rows, TILE.columns), 0, tl.float32)
    down = first.down
    while down * TILE.rows < rows:
        place = Place(down, first.across, rows, columns)
        grad = tiles.read(grad_ptr, place, grad_stride, None, TILE)
        x = tiles.read(x_ptr, place, x_stride, None, TILE)
        rstd = _read_rows(rstd_ptr, place, TILE)
        down += tl.num_programs(1)
        if ARCH >= 90:
            # The next tile is on its way while this one is summed and stored.
            ahead = Place(tl.minimum(down, (rows - 1) // TILE.rows), first.across, rows, columns)
            tiles.prefetch(grad_ptr, ahead, grad_stride, TILE.columns, TILE)
            tiles.prefetch(x_ptr, ahead, x_stride, TILE.columns, TILE)
        unit = x * rstd
        if parts_ptr is not None:
            dw = tl.fma(grad, unit, dw)
        if dx_ptr is not None:
            if weight_ptr is not None:
                grad *= weight
            if means_ptr is None:
                mean = tl.sum(grad * unit, 1, keep_dims=True) / columns
            else:
                mean = _read_rows(means_ptr, place, TILE)
            dx = codec.narrow(tl.fma(unit, -mean, grad) * rstd, dx_ptr.dtype.element_ty, ARCH)
            tiles.write(dx_ptr, dx, place, TILE, TILE.run, 1)
    if parts_ptr is not None:
        _, column = tiles.indices(first, 1, TILE.columns)
        part = tl.sum(dw, 0, keep_dims=True)
        tiles.store(parts_ptr + first.down * columns + column, part, column < columns, TILE)


def _cover(job: NormGradientJob, multiprocessors: int, is_wide: bool) -> tuple[Tile, tiles.Grid]:
    """As many programs as are resident, less those that would not shorten the longest one."""
    tile, _ = tiles.cover(choose_tile(job, is_wide), job.rows, job.columns)
    resident = multiprocessors * (REGISTER_FILE // (32 * tile.warps * (tile.registers or 255)))
    down, across = cdiv(job.rows, tile.rows), cdiv(job.columns, tile.columns)
    turns = cdiv(down, max(1, resident // across))
    return tile, (across, cdiv(down, turns), 1)


def _scratch(job: NormGradientJob, multiprocessors: int) -> dict[str, int]:
    """The sizes of the fp32 vectors that follow the job's tensors, for calls of any alignment."""
    grids = [_cover(job, multiprocessors, is_wide)[1] for is_wide in (False, True)]
    across, down, _ = map(max, *grids)
    sizes = {"means": job.rows} if job.needs_dx and across > 1 else {}
    return sizes | ({"parts": down * job.columns} if job.needs_dw else {})


def describe(job: NormGradientJob, multiprocessors: int, arch: int, aligned: bool) -> list[Launch]:
    aligned &= (job.columns | job.x_stride | job.grad_stride) % 8 == 0
    tile, grid = _cover(job, multiprocessors, aligned)
    dtypes = dict.fromkeys(("grad", "x", "dx"), job.dtype)
    if job.weight_dtype is not None:
        dtypes |= dict.fromkeys(("weight", "dw"), job.weight_dtype)
    pointers = {
        f"{name}_ptr": Pointer(index, dtypes.get(name, torch.float32), aligned and name != "rstd")
        for index, name in enumerate([*job.names, *_scratch(job, multiprocessors)])
    }
    if grid[0] == 1:
        pointers.pop("means_ptr", None)
    sizes = {"columns": job.columns, "grad_stride": job.grad_stride, "x_stride": job.x_stride}
    arguments = pointers | {name: Hinted(n) if aligned else n for name, n in sizes.items()}

    def launch(tile: Tile, kernel: Any, grid: tiles.Grid, **others: object) -> Launch:
        taken = {name: value for name, value in arguments.items() if name in kernel.arg_names}
        return tile.launch(kernel, grid, arch, taken | others)

    launches = [launch(tile, norm_gradients_kernel, grid, rows=job.rows)]
    if "means_ptr" in pointers:
        each_row = cdiv(job.rows, tile.rows), 1, 1
        launches.insert(0, launch(tile, norm_means_kernel, each_row, rows=job.rows))
    if job.needs_dw:
        across = cdiv(job.columns, _SUMS.columns), 1, 1
        dw = pointers["dw_ptr"]
        launches.append(launch(_SUMS, column_sums_kernel, across, rows=grid[1], sums_ptr=dw))
    return launches


def plan_norm_gradients(job: NormGradientJob, device: torch.device, arch: int) -> Kernel:
    multiprocessors = multiprocessors_of(device)
    kernel = bind(functools.partial(describe, job, multiprocessors, arch), device)
    return with_scratch(kernel, list(_scratch(job, multiprocessors).values()), device)

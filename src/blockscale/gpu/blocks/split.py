"""Copies runs of a matrix's columns into matrices of their own, in one launch."""

import functools

import torch
import triton
import triton.language as tl

from ...jobs import Kernel
from ...jobs.blocks import SplitJob
from ...layouts import cdiv
from .. import ptx
from ..memory import tiles
from ..memory.tiles import Place, Tile
from ..runtime.launch import Hinted, Launch, Pointer, bind

PARTS = "first", "second", "third"
_TILE = Tile(16, 256, warps=8)


@triton.jit
def _copy(
    x_ptr: tl.tensor, out_ptr: tl.tensor, place: Place, row_stride: tl.tensor, TILE: tl.constexpr
) -> None:
    if (place.across >= 0) & (place.across * TILE.columns < place.columns):
        row, column = tiles.indices(place, TILE.rows, TILE.columns)
        inside = (row < place.rows) & (column < place.columns)
        bits = tl.load(x_ptr + row * row_stride + column, mask=inside)
        tl.store(out_ptr + row * place.columns + column, bits, mask=inside)


@triton.jit
def split_kernel(
    x_ptr: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    first_ptr: tl.tensor,
    first_columns: tl.tensor,
    second_ptr: tl.tensor,
    second_columns: tl.tensor,
    third_ptr: tl.tensor,
    third_columns: tl.tensor,
    TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Each part has its own columns of tiles. The last rows come first: L2 still has them."""
    place = tiles.locate(rows, first_columns, BACKWARDS=True)
    ptx.follow_previous_kernel(ARCH >= 90)
    _copy(x_ptr, first_ptr, place, columns, TILE)
    across = place.across - tl.cdiv(first_columns, TILE.columns)
    x_ptr += first_columns
    _copy(x_ptr, second_ptr, Place(place.down, across, rows, second_columns), columns, TILE)
    if third_ptr is not None:
        across -= tl.cdiv(second_columns, TILE.columns)
        x_ptr += second_columns
        _copy(x_ptr, third_ptr, Place(place.down, across, rows, third_columns), columns, TILE)


def describe(job: SplitJob, arch: int, aligned: bool) -> Launch:
    bits = torch.int16 if job.dtype.itemsize == 2 else torch.int32
    columns = Hinted(sum(job.widths))
    arguments = {"x_ptr": Pointer(0, bits, aligned), "rows": job.rows, "columns": columns}
    for index, (name, width) in enumerate(zip(PARTS, job.widths, strict=False), 1):
        arguments |= {
            f"{name}_ptr": Pointer(index, bits, aligned),
            f"{name}_columns": Hinted(width),
        }
    across = sum(cdiv(width, _TILE.columns) for width in job.widths)
    _, grid = tiles.cover(_TILE, job.rows, across * _TILE.columns)
    return _TILE.launch(split_kernel, grid, arch, arguments)


def plan_split(job: SplitJob, device: torch.device, arch: int) -> Kernel:
    return bind(functools.partial(describe, job, arch), device)

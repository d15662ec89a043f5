"""The tile of a fused cast: the more inputs, the fewer elements to a thread."""

from dataclasses import replace

import triton

from ..jobs import LONGEST_BLOCK, FusedJob
from ..layouts import cdiv
from . import cast_tiles
from .tiles import Tile

#: The shortest tile that sums its columns. A shorter one would write too many partial sums.
LEAST_SUMMED_ROWS = 32
#: L2 drops what is fetched much earlier than this.
_AHEAD_ELEMENTS = 7 << 17


def has_wide_inputs(job: FusedJob) -> bool:
    sizes = job.row_stride, job.columns // (1 + job.has_halves), *(o[2] for o in job.operands)
    return all(size % 8 == 0 for size in sizes)


def holds_rows(job: FusedJob) -> bool:
    """Whether this is a norm whose tiles hold whole rows, and so find their own statistics."""
    is_rowwise = not job.results or (job.is_along_rows and job.format.block_lines <= 1)
    return job.is_norm and is_rowwise and job.columns <= LONGEST_BLOCK


def choose(job: FusedJob, in_rows: bool, arch: int, aligned: bool) -> Tile:
    """Chosen on an H100 at 4096x7168."""
    is_easy = cast_tiles.is_easy(job, arch, aligned)
    # Then a thread has the registers for 64 elements.
    is_light = (
        is_easy and job.dtype.itemsize == 2 and "up" not in job.given and "grad" not in job.given
    )
    if in_rows:
        columns = max(128, triton.next_power_of_2(job.columns))
        if is_light and job.function == "layer_norm" and columns == 8192:
            return Tile(1, columns, 8, run=8, registers=64).reading(job, aligned)
        warps = max(4, columns // (2048 if is_light else 1024))
        return Tile(max(1, 4096 // columns), columns, warps).reading(job, aligned)
    has_sums = "sums_out" in job.given
    if not job.results:
        return Tile(LEAST_SUMMED_ROWS if has_sums else 16, 128, 4, run=8).reading(
            job, aligned, True
        )
    is_rowwise = job.is_along_rows and job.format.block_lines <= 1
    is_long = job.has_halves or (is_light and job.function == "gelu")  # in instructions
    if job.format.block_length == 128 and is_rowwise and has_sums:
        tile = Tile(64 if is_light else 32, 128, 4, run=8)
    elif (is_rowwise and not has_sums) or job.format.block_length == 128:
        tile = cast_tiles.choose(job, arch, aligned)
        crowded = not is_light and tile.rows * tile.columns > 1024 * tile.warps
        tile = replace(tile, warps=2 * tile.warps) if crowded else tile
        if is_rowwise:  # three inputs would spill at a plain cast's limit
            return replace(tile, registers=128) if job.has_halves and tile.registers else tile
    elif not is_easy:
        tile = Tile(32, 64, 4, run=8)
    elif is_long and job.dtype.itemsize == 2 and len(job.results) == 1 and not has_sums:
        tile = Tile(64, 64, 2, run=8)
    elif not is_light or (len(job.results) > 1 and not (job.is_norm or has_sums)):
        tile = Tile(64, 64, 4, run=8)
    else:
        tile = Tile(64, 128, 4, run=8) if job.is_norm else Tile(128, 64, 4, run=8)
    return tile.reading(job, aligned, deep=True)


def prefetching(job: FusedJob, tile: Tile) -> dict[str, int | None]:
    """Programs within `prefetch_rows` fetch their own tile, and with `ahead` each a later one."""
    if holds_rows(job):  # few such programs fit at once, and they spend long without a load
        ahead = cdiv(_AHEAD_ELEMENTS, tile.rows * job.columns)
        return {"prefetch_rows": ahead * tile.rows, "ahead": ahead}
    # A norm's statistics leave the first rows in L2.
    return {"prefetch_rows": 0 if job.is_norm else job.rows, "ahead": None}

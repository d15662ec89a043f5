"""The tile of a fused cast: the more inputs, the fewer elements to a thread."""

from dataclasses import replace

import triton

from ...jobs.casts import LONGEST_BLOCK, FusedJob, present
from ...layouts import cdiv
from ..memory.tiles import Tile
from . import tile_rules

#: The shortest tile that sums its columns. A shorter one would write too many partial sums.
LEAST_SUMMED_ROWS = 32
#: L2 drops what is fetched much earlier than this.
_AHEAD_ELEMENTS = 7 << 17


def fits_one_kernel(job: FusedJob) -> bool:
    """The other casts are bound by instructions, or fill the registers alone."""
    format = job.format
    fills_registers = format.scale_rule == "4over6" or format.block == (128, 128)
    if format.is_one_block_a_line and job.lacks_maxima:
        fills_registers |= job.columns > LONGEST_BLOCK // 2
    return not (job.has_noise_or_hadamard or fills_registers or job.options.skip)


def has_wide_inputs(job: FusedJob) -> bool:
    strides = [rows.stride for rows in present(job.inputs[1:])]
    sizes = job.row_stride, job.columns // (1 + job.has_halves), *strides
    return all(size % 8 == 0 for size in sizes)


def holds_rows(job: FusedJob, is_easy: bool) -> bool:
    """Whether this is a norm whose tiles hold whole rows, and so find their own statistics."""
    return (
        job.function.is_norm
        and job.is_rowwise
        and job.columns <= LONGEST_BLOCK // (1 if is_easy else 2)
    )


def choose(job: FusedJob, in_rows: bool, arch: int, aligned: bool) -> Tile:
    """Chosen on an H100 at 4096x7168."""
    is_easy, has_sums = tile_rules.is_easy(job, arch, aligned), job.function.sums
    is_short = is_easy and job.dtype.itemsize == 2
    # Then a thread has the registers for 64 elements.
    is_light = is_short and not (job.inputs.up or job.inputs.grad)
    if in_rows:
        return _of_rows(job, is_light, arch, aligned).reading(job, aligned)
    if not job.results:
        tile = Tile(LEAST_SUMMED_ROWS if has_sums else 16, 128, 4, run=8)
    elif job.is_rowwise and not has_sums:
        # In a tile this wide, a norm's weight and bias weigh as much as further inputs.
        is_light &= not job.function.is_norm
        tile = _roomier(tile_rules.choose(job, arch, aligned), is_light, aligned)
        # Three inputs would spill at a plain cast's limit.
        return replace(tile, registers=128) if job.has_halves and tile.registers else tile
    elif job.format.block_length == 128:
        plain = Tile(64 if is_light else 32, 128, 4, run=8)
        plain = plain if job.is_rowwise else tile_rules.choose(job, arch, aligned)
        tile = _roomier(plain, is_light, aligned)
    elif not is_easy:
        tile = Tile(32, 64, 4, run=8)
    elif is_short and _is_long(job, is_light):
        tile = Tile(64, 64, 2, run=8)
    elif not is_light or (len(job.results) > 1 and not (job.function.is_norm or has_sums)):
        tile = Tile(64, 64, 4, run=8)
    else:
        tile = Tile(64, 128, 4, run=8) if job.function.is_norm else Tile(128, 64, 4, run=8)
    return tile.reading(job, aligned, deep=True)


def _of_rows(job: FusedJob, is_light: bool, arch: int, aligned: bool) -> Tile:
    columns = max(128, triton.next_power_of_2(job.columns))
    if is_light and job.function.name == "layer_norm" and columns == 8192:
        return Tile(1, columns, 8, run=8, registers=64)
    rows = max(1, (4096 if aligned else 2048) // columns)  # each narrow access takes an address
    per_warp = 2048 if is_light else 1024 if aligned or arch < 100 else 512
    return Tile(rows, columns, max(4, columns // per_warp))


def _roomier(tile: Tile, is_light: bool, aligned: bool) -> Tile:
    """With twice the threads where they would spill. Each narrow access takes an address."""
    most = 64 if is_light else 32 if aligned or tile.warps > 4 else 16
    return (
        replace(tile, warps=2 * tile.warps)
        if tile.rows * tile.columns > 32 * most * tile.warps
        else tile
    )


def _is_long(job: FusedJob, is_light: bool) -> bool:
    """Whether it is bound by instructions, of which larger patches take fewer, and they fit."""
    format, has_more = job.format, job.function.sums or job.function.values
    fits = len(job.results) == 1 and format.block == (1, 32) and format.element.bits == 8
    return fits and not has_more and (job.has_halves or (is_light and job.function.name == "gelu"))


def prefetching(job: FusedJob, in_rows: bool, tile: Tile) -> dict[str, int | None]:
    """Programs within `prefetch_rows` fetch their own tile, and with `ahead` each a later one."""
    if in_rows:  # few such programs fit at once, and they spend long without a load
        ahead = cdiv(_AHEAD_ELEMENTS, tile.rows * job.columns)
        return {"prefetch_rows": ahead * tile.rows, "ahead": ahead}
    # A norm's statistics leave the first rows in L2.
    return {"prefetch_rows": 0 if job.function.is_norm else job.rows, "ahead": None}

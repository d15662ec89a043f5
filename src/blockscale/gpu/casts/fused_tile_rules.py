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
    fills_registers = format.compares_scales or format.block == (128, 128)
    if format.is_one_block_a_line and job.lacks_maxima and job.tiles_may_hold_rows:
        fills_registers |= job.columns > LONGEST_BLOCK // 2
    is_rare = format.has_line_scales
    return not (job.has_noise_or_hadamard or fills_registers or job.options.skip or is_rare)


def has_wide_inputs(job: FusedJob) -> bool:
    strides = [rows.stride for rows in present(job.inputs[1:])]
    sizes = job.row_stride, job.columns // (1 + job.has_halves), *strides
    return all(size % 8 == 0 for size in sizes)


def holds_rows(job: FusedJob, fits_64: bool) -> bool:
    """Whether this is a norm whose tiles hold whole rows, and so find their own statistics."""
    longest = LONGEST_BLOCK if fits_64 else LONGEST_BLOCK // 2
    return job.function.is_norm and job.is_rowwise and job.columns <= longest


def choose(job: FusedJob, in_rows: bool, arch: int, aligned: bool) -> Tile:
    """The sizes were timed on an H100 at 4096x7168. `in_rows` is what `holds_rows` gave."""
    fits_64, has_sums = tile_rules.fits_64_elements(job, arch, aligned), job.function.sums
    is_wide_16_bit = fits_64 and job.dtype.itemsize == 2
    # A thread holds 64 elements only of a single 16-bit input.
    holds_64 = is_wide_16_bit and not (job.inputs.up or job.inputs.grad)
    if in_rows:
        return _of_whole_rows(job, holds_64, arch, aligned).reading(job, aligned)
    if not job.results:
        tile = Tile(LEAST_SUMMED_ROWS if has_sums else 16, 128, 4, run=8)
    elif job.is_rowwise and not has_sums:
        # In a tile this wide, a norm's weight and bias weigh as much as further inputs.
        holds_64 &= not job.function.is_norm
        tile = _with_enough_warps(tile_rules.choose(job, arch, aligned), holds_64, aligned)
        # Three inputs would spill at a plain cast's limit.
        return replace(tile, registers=128) if job.has_halves and tile.registers else tile
    elif job.format.block_length == 128:
        plain = Tile(64 if holds_64 else 32, 128, 4, run=8)
        plain = plain if job.is_rowwise else tile_rules.choose(job, arch, aligned)
        tile = _with_enough_warps(plain, holds_64, aligned)
        if is_wide_16_bit and tile.warps == 16:
            # Two programs then fit at once: 247 µs against 325 on an H200, at 8192x14336.
            tile = replace(tile, registers=64)
    elif not fits_64:
        tile = Tile(32, 64, 4, run=8)
    elif is_wide_16_bit and _wants_larger_patches(job, holds_64):
        tile = _with_larger_patches(job)
    elif not holds_64 or (len(job.results) > 1 and not (job.function.is_norm or has_sums)):
        tile = Tile(64, 64, 4, run=8)
    else:
        tile = Tile(64, 128, 4, run=8) if job.function.is_norm else Tile(128, 64, 4, run=8)
    return tile.reading(job, aligned, deep=True)


def for_maxima(job: FusedJob, per_line: bool, in_rows: bool, arch: int, aligned: bool) -> Tile:
    """Of the pass that only finds maxima. Larger tiles take fewer atomics."""
    if in_rows:
        return choose(job.with_results(()), in_rows, arch, aligned)
    if not tile_rules.fits_64_elements(job, arch, aligned):
        return Tile(32, 64, 4, run=8).reading(job, aligned, deep=per_line)
    # Timed on an H200 at 8192x14336.
    holds_64 = job.dtype.itemsize == 2 and not job.inputs.grad
    tile = Tile(64, 64 << holds_64, 4) if per_line else Tile(16 << holds_64, 256, 4)
    return replace(tile, run=8).reading(job, aligned, deep=per_line)


def _of_whole_rows(job: FusedJob, holds_64: bool, arch: int, aligned: bool) -> Tile:
    columns = max(128, triton.next_power_of_2(job.columns))
    if holds_64 and job.function.name == "layer_norm" and columns == 8192:
        return Tile(1, columns, 8, run=8, registers=64)
    rows = max(1, (4096 if aligned else 2048) // columns)  # each narrow access takes an address
    per_warp = 2048 if holds_64 else 1024 if aligned or arch < 100 else 512
    return Tile(rows, columns, max(4, columns // per_warp))


def _with_enough_warps(tile: Tile, holds_64: bool, aligned: bool) -> Tile:
    """With twice the threads where they would spill. Each narrow access takes an address."""
    most = 64 if holds_64 else 32 if aligned or tile.warps > 4 else 16
    would_spill = tile.rows * tile.columns > 32 * most * tile.warps
    return replace(tile, warps=2 * tile.warps) if would_spill else tile


def _wants_larger_patches(job: FusedJob, holds_64: bool) -> bool:
    """Whether the cast is bound by instructions, and a thread has room for a larger patch, which
    takes fewer."""
    format, has_outputs = job.format, job.function.sums or job.function.values
    fits = len(job.results) == 1 and format.block == (1, 32) and format.element.bits == 8
    has_long_function = job.has_halves or (holds_64 and job.function.name == "gelu")
    return fits and not has_outputs and has_long_function


def _with_larger_patches(job: FusedJob) -> Tile:
    if job.transposes or job.rows % 128 or job.columns % 128:
        return Tile(64, 64, 2, run=8)
    # Up to 9% faster than that. Beside masks, the same registers cost up to a third.
    return Tile(32, 64, 1, run=8, registers=255 if job.has_halves else 128)


def prefetching(job: FusedJob, in_rows: bool, tile: Tile) -> dict[str, int | None]:
    """Programs within `prefetch_rows` fetch their own tile, and with `ahead` each a later one."""
    if in_rows:  # few such programs fit at once, and they spend long without a load
        ahead = cdiv(_AHEAD_ELEMENTS, tile.rows * job.columns)
        return {"prefetch_rows": ahead * tile.rows, "ahead": ahead}
    # A norm's statistics leave the first rows in L2.
    return {"prefetch_rows": 0 if job.function.is_norm else job.rows, "ahead": None}

"""Where the plain cast of one matrix departs from `tile_rules`.

Unlike a fused, grouped or list cast, it has registers to spare and knows its size. The sizes were
timed on an H100 at 7168 columns.
"""

from dataclasses import replace

from ...jobs.casts import QuantizeJob
from ..memory.tiles import Tile, has_wide_rows
from . import tile_rules


def choose(job: QuantizeJob, arch: int, aligned: bool) -> Tile:
    usual, format = tile_rules.choose(job, arch, aligned), job.format
    is_round_trip = job.results[0].layout is None
    has_spare_registers = arch >= 89 and not (job.has_noise_or_hadamard or is_round_trip)
    if not (has_spare_registers and has_wide_rows(job, aligned)):
        return usual
    if format.block_length == 128:
        return _for_blocks_of_128(job, usual, aligned)
    if format.compares_scales and not job.is_rowwise:
        return _comparing_down_columns(job, usual, aligned)
    if job.transposes and format.element.bits == 8 and job.rows % 32 and job.rows > 1024:
        return _for_ragged_transposes(job, aligned)
    if not tile_rules.has_wide_accesses(job, aligned):
        return usual
    if job.is_rowwise and format.has_byte_scales:
        return _along_rows(job, usual, arch, aligned)
    if len(job.results) > 1:
        return _for_pairs(job, usual, aligned)
    if _is_untransposed_swizzled_fp8(job) and format.block_lines == 1:
        return replace(usual, registers=128)  # 2% faster, though squares would be slower
    return usual


def _is_untransposed_swizzled_fp8(job: QuantizeJob) -> bool:
    is_swizzled = job.results[0].layout == "swizzled"
    return job.format.element.bits == 8 and is_swizzled and not job.transposes


def _for_blocks_of_128(job: QuantizeJob, usual: Tile, aligned: bool) -> Tile:
    is_transposed_pair = len(job.results) > 1 and job.transposes
    if job.format.block_lines == 1 or is_transposed_pair:
        return usual
    return Tile(128, 128, 16, run=8).reading(job, aligned, deep=True)  # 2% faster than 8 warps


def _comparing_down_columns(job: QuantizeJob, usual: Tile, aligned: bool) -> Tile:
    """A thread keeps whole blocks. With two, its addresses and divisions serve twice as much."""
    format = job.format
    if format.is_four_over_six and format.block_lines == 1 and job.results[0].axis == 0:
        return Tile(32, 64, 2, run=1).reading(job, aligned, deep=True)
    return usual


def _for_ragged_transposes(job: QuantizeJob, aligned: bool) -> Tile:
    """The result's rows start inside a sector. L2 is slow to write part of one, and taller tiles
    leave fewer such parts."""
    tall = Tile(256, 64, 8, run=8, registers=128 if len(job.results) > 1 else None)
    return replace(tall, staggered=job.rows % 8 != 0).reading(job, aligned, deep=True)


def _for_pairs(job: QuantizeJob, usual: Tile, aligned: bool) -> Tile:
    """Up to 128 registers, four programs fit at once. ptxas would take up to 138, which leaves room
    for three, and makes a cast up to a tenth slower."""
    format, limited = job.format, replace(usual, registers=128)
    if job.transposes and job.rows <= 512 and job.columns > 2048:
        return Tile(64, 64, 4, run=8).reading(job, aligned, deep=True)  # as in `_along_rows`
    if job.transposes and format.element.bits == 4:
        if format.has_tensor_scale:
            return limited
        if job.columns > 64 and not job.results[0].transposed:  # taller, it takes 133 registers
            return Tile(64, 128, 4, run=8).reading(job, aligned, deep=True)
    if format.element.bits == 6:  # 16 codes are three whole words
        return replace(usual, run=16).reading(job, aligned, deep=True)
    if _is_untransposed_swizzled_fp8(job) or (job.transposes and format.is_one_block_a_line):
        return limited
    return usual


def _along_rows(job: QuantizeJob, usual: Tile, arch: int, aligned: bool) -> Tile:
    """With few rows the time is that of one thread, so each gets fewer elements."""
    format = job.format
    if format.compares_scales:
        return replace(usual, rows=32, depth=1)
    if job.columns <= 2048 or usual.rows == 1:
        return usual
    if job.rows <= 256:
        if format.has_tensor_scale:
            return Tile(8, 128, 4, run=8).reading(job, aligned)
        rows = 16 if format.element.bits == 8 else 4
        return replace(usual, rows=rows, columns=2048 // rows, registers=None)
    if format.has_tensor_scale and job.rows <= 512:
        return replace(usual, rows=8, registers=64)
    if format.has_tensor_scale and job.columns % 1024 == 0:
        return replace(usual, rows=8, columns=1024)  # a thread's divisions serve 64 elements
    if arch >= 100 and format.element.bits < 8 and job.rows > 512:
        # Addresses would take half of the instructions of a thread with 32 elements.
        return replace(usual, rows=16, registers=None)
    return usual

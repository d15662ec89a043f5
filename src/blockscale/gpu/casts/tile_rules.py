"""The tile of a cast. The sizes were timed on an H100, and the audit finds those that spill."""

from dataclasses import replace

import triton

from ...jobs.casts import QuantizeJob
from ...layouts import cdiv
from ..memory.tiles import Tile, has_wide_rows

#: A little more than the programs of one wave hold on an H100.
FIRST_WAVE_ELEMENTS = 8 << 20
#: Which of a job's results one launch writes.
Numbers = tuple[int, ...]


def has_wide_accesses(job: QuantizeJob, aligned: bool) -> bool:
    """Whether both loads and stores take several elements at a time."""
    lengths = [job.rows if result.transposed else job.columns for result in job.results]
    multiple = 8 if job.format.element.bits == 8 else 16
    return has_wide_rows(job, aligned) and all(length % multiple == 0 for length in lengths)


def fits_64_elements(job: QuantizeJob, arch: int, aligned: bool) -> bool:
    """Whether a thread has the registers for 64 elements. Narrow accesses each take some for an
    address, and sm_80's conversions in software take more for values."""
    return has_wide_accesses(job, aligned) and arch >= 89


def _is_round_trip_of_128x128(job: QuantizeJob) -> bool:
    return job.format.block == (128, 128) and job.results[0].layout is None


def oriented(job: QuantizeJob, aligned: bool) -> QuantizeJob:
    """The job in the order of memory, unless the narrow stores of a round trip would then spill."""
    ordered = job.in_memory_order()
    spills = _is_round_trip_of_128x128(job) and not has_wide_accesses(ordered, aligned)
    return job if spills else ordered


def results_by_launch(job: QuantizeJob, arch: int, aligned: bool) -> list[Numbers]:
    """Some pairs do not fit in the registers together, and take so long that a second read of the
    input hardly counts."""
    format, numbers = job.format, tuple(range(len(job.results)))
    if job.has_noise_or_hadamard:
        together = fits_64_elements(job, arch, aligned) and format.element.bits < 8
    else:
        together = fits_64_elements(job, arch, aligned) or format.block_length != 128
    return [numbers] if together and not format.compares_scales else [(n,) for n in numbers]


def choose(job: QuantizeJob, arch: int, aligned: bool) -> Tile:
    if job.format.compares_scales:  # a thread holds one block, and adds its errors in order
        length = job.format.block_length
        run = length if job.results[0].axis else 1
        return Tile(length, 128, 4, run=run).reading(job, aligned, deep=True)
    if _is_round_trip_of_128x128(job) and not has_wide_accesses(job, aligned):
        return Tile(128, 128, 32, run=8).reading(job, aligned, deep=True)  # fewer warps spill
    fits_64 = fits_64_elements(job, arch, aligned)
    if not job.is_rowwise:
        rule = _for_blocks_of_128 if job.format.block_length == 128 else _down_columns
        return rule(job, fits_64, arch).reading(job, aligned, deep=True)
    tile = _along_rows(job, fits_64).reading(job, aligned)
    # Triton itself gives a thread as many elements as it stores FP8 codes, in fewer instructions.
    stores_fp8 = job.format.element.bits == 8 and job.results[0].layout is not None
    if stores_fp8 and tile.vector == 8 and job.columns % 16 == 0:
        return replace(tile, vector=tile.run)
    return tile


def _along_rows(job: QuantizeJob, fits_64: bool) -> Tile:
    """As a rule 4096 elements in 4 warps: 16x256, or 8x512 if codes are packed."""
    format, has_spare_registers = job.format, fits_64 and not job.has_noise_or_hadamard
    if job.has_noise_or_hadamard and not fits_64:
        return Tile(16, 128, warps=4)  # 32 elements to a thread would spill
    if format.has_tensor_scale and has_spare_registers and job.columns >= 2048:
        return Tile(16, 512, warps=4)  # each thread's divisions serve twice the elements
    if format.is_one_block_a_line and job.lacks_maxima:  # whole rows save the pass for the maxima
        columns = max(128, triton.next_power_of_2(job.columns))
    elif format.element.bits < 8:
        columns = 512 if job.columns >= 2048 else 128
    elif job.rows < 8 and job.columns > 2048 and job.results[0].layout != "swizzled":
        columns = 4096  # a taller tile would be mostly masked
    elif job.columns < 2048 and (job.columns - 1) % 256 < 128:  # and here a wider one
        columns = min(128, triton.next_power_of_2(max(32, format.block_length, job.columns)))
    else:
        columns = 256
    # Aiming at 32 registers, ptxas would start the second half of the loads only after the first.
    registers = 64 if has_spare_registers else None
    return Tile(max(1, 4096 // columns), columns, max(4, columns // 1024), registers=registers)


def _for_blocks_of_128(job: QuantizeJob, fits_64: bool, arch: int) -> Tile:
    """A block must lie in one tile, so where a thread would spill, the tile gets more warps."""
    if job.format.block_lines == 1 and len(job.results) == 1:
        if job.results[0].axis == 1:
            return Tile(64 if fits_64 else 32, 128, 4, run=8)
        return Tile(128, 64, 4 if fits_64 else 8, run=8)
    # In 8 warps, noise spills beside sm_80's conversions in software and sm_10x's narrow stores.
    is_tight = arch < 89 or arch // 10 == 10
    if is_tight and job.stochastic and not (fits_64 or job.transposes):
        return Tile(128, 128, 16, run=8)
    is_square_pair = job.format.block_lines > 1 and len(job.results) > 1
    if fits_64 and is_square_pair and job.transposes and not job.has_noise_or_hadamard:
        return Tile(128, 128, 8, run=8, registers=128)  # with 140, only one program fits at once
    return Tile(128, 128, 8 if fits_64 or job.has_noise_or_hadamard else 16, run=8)


def _down_columns(job: QuantizeJob, fits_64: bool, arch: int) -> Tile:
    """Threads with 8x8 elements reduce and pack fastest: with 32 a cast takes a third longer. They
    get fewer only where they would spill."""
    bits, transposes = job.format.element.bits, [result.transposed for result in job.results]
    if not fits_64:
        rows = 32 if job.has_noise_or_hadamard else 128 if any(transposes) else 64
        return Tile(rows, 64, max(4, rows // 16), run=8)
    # Beside noise, each of these three leaves no registers for a larger tile.
    is_fp6_pair = bits == 6 and len(job.results) > 1
    if job.stochastic and (job.options.amax_out or not any(transposes) or is_fp6_pair):
        return Tile(64, 64, 4, run=8)
    if job.columns <= 64 or (any(transposes) and (bits < 8 or all(transposes))):
        return Tile(128, 64, 4, run=8)  # reads and transposed writes both cover whole sectors
    return Tile(64, 128, 4, run=8) if bits == 8 else Tile(32, 128, 2, run=8)


def prefetch_rows(job: QuantizeJob, tile: Tile) -> int:
    """Whole rowwise tiles of FP8 keep memory busy by themselves after the first wave."""
    is_rowwise_fp8 = job.is_rowwise and job.format.element.bits == 8
    if is_rowwise_fp8 and tile.whole and job.rows * job.columns < 8 * FIRST_WAVE_ELEMENTS:
        return cdiv(FIRST_WAVE_ELEMENTS, job.columns)
    return job.rows

"""The tile of a cast. Chosen on an H100; docs/architecture.md has the reasons."""

from dataclasses import replace

import triton

from ...formats import WHOLE
from ...jobs.casts import QuantizeJob
from ...layouts import cdiv
from ..memory.tiles import Tile, has_wide_rows

#: A little more than the programs of one wave hold on an H100.
FIRST_WAVE_ELEMENTS = 8 << 20


def is_wide(job: QuantizeJob, aligned: bool) -> bool:
    """Whether loads and stores take several elements."""
    lengths = [job.rows if result.transposed else job.columns for result in job.results]
    multiple = 8 if job.format.element.bits == 8 else 16
    return has_wide_rows(job, aligned) and all(length % multiple == 0 for length in lengths)


def is_easy(job: QuantizeJob, arch: int, aligned: bool) -> bool:
    """Whether a thread can hold 64 elements. Narrow accesses each take registers for an address,
    and the portable codec takes more for values."""
    return is_wide(job, aligned) and arch >= 89


def _decodes_large_squares(job: QuantizeJob) -> bool:
    return job.format.block == (128, 128) and job.results[0].layout is None


def oriented(job: QuantizeJob, aligned: bool) -> QuantizeJob:
    """In the order of memory, unless narrow stores of a transposed round trip would spill."""
    ordered = job.in_memory_order()
    return job if _decodes_large_squares(job) and not is_wide(ordered, aligned) else ordered


def launches(job: QuantizeJob, arch: int, aligned: bool) -> list[tuple[int, ...]]:
    """The results of each launch. Some pairs do not fit in the registers together, and take so
    long that a second read hardly counts."""
    format, numbers = job.format, tuple(range(len(job.results)))
    if job.has_noise_or_hadamard:
        together = is_easy(job, arch, aligned) and format.element.bits < 8
    else:
        together = is_easy(job, arch, aligned) or format.block_length != 128
    return [numbers] if together and format.scale_rule != "4over6" else [(n,) for n in numbers]


def choose(job: QuantizeJob, arch: int, aligned: bool) -> Tile:
    if job.format.scale_rule == "4over6":  # a thread holds one block, and adds its errors in order
        return Tile(16, 128, 4, run=16 if job.results[0].axis else 1).reading(job, aligned, True)
    if _decodes_large_squares(job) and not is_wide(job, aligned):
        return Tile(128, 128, 32, run=8).reading(job, aligned, deep=True)
    easy = is_easy(job, arch, aligned)
    if not job.is_rowwise:
        return _down_columns(job, easy, arch).reading(job, aligned, deep=True)
    tile = _along_rows(job, easy).reading(job, aligned)
    # Triton itself gives a thread as many elements as it stores FP8 codes, in fewer instructions.
    stores_fp8 = job.format.element.bits == 8 and job.results[0].layout is not None
    if stores_fp8 and tile.vector == 8 and job.columns % 16 == 0:
        return replace(tile, vector=tile.run)
    return tile


def _along_rows(job: QuantizeJob, easy: bool) -> Tile:
    format, heavy = job.format, job.has_noise_or_hadamard
    if heavy and not easy:
        return Tile(16, 128, warps=4)
    if format.has_tensor_scale and easy and job.columns >= 2048 and not heavy:
        return Tile(16, 512, warps=4)  # each thread's divisions serve twice the elements
    if format.block == (1, WHOLE) and job.lacks_maxima:
        columns = max(128, triton.next_power_of_2(job.columns))
    elif format.element.bits < 8:
        columns = 512 if job.columns >= 2048 else 128
    elif job.rows < 8 and job.columns > 2048 and job.results[0].layout != "swizzled":
        columns = 4096
    elif job.columns < 2048 and (job.columns - 1) % 256 < 128:
        columns = min(128, triton.next_power_of_2(max(32, format.block_length, job.columns)))
    else:
        columns = 256
    # Aiming at 32 registers, ptxas would start the second half of the loads only after the first.
    registers = 64 if easy and not heavy else None
    return Tile(max(1, 4096 // columns), columns, max(4, columns // 1024), registers=registers)


def _down_columns(job: QuantizeJob, easy: bool, arch: int) -> Tile:
    """Threads with 8x8 elements reduce and pack fastest. Where those would spill they get fewer."""
    format, heavy, bits = job.format, job.has_noise_or_hadamard, job.format.element.bits
    transposes = [result.transposed for result in job.results]
    if format.block_length == 128:
        if format.block_lines > 1 or len(job.results) > 1:
            if arch < 89 and job.stochastic and not any(transposes):
                return Tile(128, 128, 16, run=8)  # noise and the portable codec spill in 8 warps
            # On sm_10x, noise and narrow stores spill with short runs, but a transposed store
            # spills with long ones.
            is_crowded = arch // 10 == 10 and job.stochastic and not easy
            run = 16 if is_crowded and not any(transposes) else 8
            return Tile(128, 128, 8 if easy or heavy else 16, run=run)
        if job.results[0].axis == 1:
            return Tile(64 if easy else 32, 128, 4, run=8)
        return Tile(128, 64, 4 if easy else 8, run=8)
    if not easy:
        rows = 32 if heavy else 128 if any(transposes) else 64
        return Tile(rows, 64, max(4, rows // 16), run=8)
    # Beside noise, these leave no registers for a larger tile.
    is_fp6_pair = bits == 6 and len(job.results) > 1 and arch >= 100
    if job.stochastic and (job.options.amax_out or not any(transposes) or is_fp6_pair):
        return Tile(64, 64, 4, run=8)
    if job.columns <= 64 or (any(transposes) and (bits < 8 or all(transposes))):
        return Tile(128, 64, 4, run=8)
    return Tile(64, 128, 4, run=8) if bits == 8 else Tile(32, 128, 2, run=8)


def prefetch_rows(job: QuantizeJob, tile: Tile) -> int:
    """Whole rowwise tiles of FP8 keep memory busy by themselves after the first wave."""
    light = job.is_rowwise and job.format.element.bits == 8
    if light and tile.whole and job.rows * job.columns < 8 * FIRST_WAVE_ELEMENTS:
        return cdiv(FIRST_WAVE_ELEMENTS, job.columns)
    return job.rows

"""Chooses the kernel and the tile of a product with packed weights.

The rules are fitted to Hopper and the layers of Llama-3-8B. `benchmarks/packed_tiles.py` times
each choice beside the others.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from ...jobs.gemm import PackedJob, has_whole_chunks, term_count
from ...layouts import cdiv, scale_extents
from ..runtime.launch import REGISTER_FILE, SHARED_KIB
from .arrange import COUNTERS

_MOST_STAGES = 6


class Chip(NamedTuple):
    #: Whose conversions and launches to use. Tests set it below `target`.
    arch: int
    #: What Triton compiles for, which decides how it multiplies.
    target: int
    multiprocessors: int

    @property
    def has_only_mma_sync(self) -> bool:
        """If so, `tl.dot` also spreads tokens over warps, and each of those decodes for itself."""
        return not 90 <= self.target < 120


@dataclass(frozen=True)
class WarpTile:
    """Of `few_tokens`."""

    rows: int
    tokens: int
    warps: int
    #: Whether each chunk of a weight and each octet of a token is whole and aligned.
    wide: bool = True

    @property
    def size(self) -> tuple[int, int]:
        return self.rows, self.tokens

    @property
    def uses_dot(self) -> bool:
        return False

    @property
    def splits(self) -> int:
        return 1

    @property
    def registers(self) -> int:
        """As in `Launch`. Left to itself, ptxas takes a few more, and a program fewer fits."""
        return max(4 * self.rows, 5 * self.tokens) if self.wide else 255


@dataclass(frozen=True)
class DotTile:
    """Of `many_tokens`."""

    rows: int
    tokens: int
    warps: int
    #: Of one step.
    depth: int
    #: How many programs share the whole depth.
    splits: int = 1
    stages: int = 4
    #: Whether each chunk is whole and aligned, and each word of scales.
    wide: bool = True
    wide_scales: bool = True
    #: 2 if an fp16 token is the sum of two bf16.
    terms: int = 1
    has_wgmma: bool = False
    #: How many neighbours along the depth `tl.dot` wants in one lane. Any other number is right
    #: too, but sends the decoded values through shared memory.
    run: int = 2

    @property
    def size(self) -> tuple[int, int]:
        return self.rows, self.tokens

    @property
    def uses_dot(self) -> bool:
        return True

    @property
    def registers(self) -> None:
        return None


Tile = WarpTile | DotTile


def row_tiles(jobs: Sequence[PackedJob], rows: int) -> int:
    return sum(cdiv(job.weight.rows, rows) for job in jobs)


def tile_count(jobs: Sequence[PackedJob], tile: Tile) -> int:
    return row_tiles(jobs, tile.rows) * cdiv(jobs[0].tokens, tile.tokens)


def choose(jobs: Sequence[PackedJob], chip: Chip) -> Tile:
    job = jobs[0]
    elements = job.depth * sum(each.weight.rows for each in jobs)
    # Each program of `few_tokens` reads all the tokens, which from 9 on outweigh FP4 codes.
    has_heavy_tokens = job.tokens > 8 and job.weight.format.element.bits == 4 and elements > 1 << 24
    if job.tokens > 16 or (has_heavy_tokens and has_whole_chunks(job.weight.format, job.depth)):
        return _dot_tile(jobs, chip)
    return _warp_tile(jobs, chip)


def _warp_tile(jobs: Sequence[PackedJob], chip: Chip) -> WarpTile:
    job = jobs[0]
    bits = job.weight.format.element.bits
    folded = bits // 2  # so many tokens fit in 8 columns, with one for each octet of a chunk
    tokens = folded if job.tokens <= folded else 8 if job.tokens <= 8 else 16
    # 32 rows halve the loads of tokens, and 16 spread more evenly over the multiprocessors.
    short, tall = (cdiv(row_tiles(jobs, rows), chip.multiprocessors) for rows in (16, 32))
    is_tall = short > 1 if bits == 4 else tokens == 16 and short == 2 * tall
    tile = WarpTile(32 if is_tall else 16, tokens, warps=4)
    # As many warps as are all resident at once, if each still has two steps to overlap.
    resident = REGISTER_FILE // (32 * tile.registers) * chip.multiprocessors
    most = 8 if is_tall and _overruns_128_registers(jobs, tokens, chip) else 16
    warps = min(resident // row_tiles(jobs, tile.rows), job.depth * bits // 1024, most)
    return replace(tile, warps=max(4, _floor_to_power(warps)))


def _overruns_128_registers(jobs: Sequence[PackedJob], tokens: int, chip: Chip) -> bool:
    """Whether 32 rows need more than 16 warps leave each thread, as the launch audit finds."""
    job = jobs[0]
    is_long_decode = job.weight.format.element.bits == 4 or chip.arch < 89
    has_more_state = job.weight.has_fp32_blocks and (len(jobs) > 1 or chip.target >= 120)
    return job.input_dtype == torch.float16 or (tokens == 16 and (is_long_decode or has_more_state))


def _dot_tile(jobs: Sequence[PackedJob], chip: Chip) -> DotTile:
    tile = min(_dot_candidates(jobs, chip), key=lambda each: _microseconds(each, jobs, chip))
    # Behind a kernel that is just ending, programs crowd onto the first multiprocessors that are
    # free. More stages than they need take up the room for that.
    wanted = _programs_each(tile, jobs, chip)
    while tile.stages < _MOST_STAGES and _resident(tile, jobs[0], chip) > wanted:
        deeper = replace(tile, stages=tile.stages + 1)
        if _resident(deeper, jobs[0], chip) < wanted:
            break
        tile = deeper
    return tile


def _dot_candidates(jobs: Sequence[PackedJob], chip: Chip) -> Iterator[DotTile]:
    job = jobs[0]
    format = job.weight.format
    most = 128 if job.weight.has_fp32_blocks else 256  # each block has sums of its own
    if burdens := chip.has_only_mma_sync + (term_count(format, job.input_dtype) > 1):
        most = 128 >> burdens
    widest = min(most, 1 << (job.tokens - 1).bit_length())
    for tokens in [count for count in (256, 128, 64) if count <= widest] or [max(widest, 16)]:
        tile = DotTile(64, tokens, warps=4, depth=256 if tokens < 64 <= most else 128, stages=3)
        yield tile
        if format.element.bits == 4 and tokens in (64, 256):
            yield replace(tile, rows=128, warps=8)
        for splits in 2, 4:
            split = replace(tile, splits=splits)
            is_resident = _programs_each(split, jobs, chip) <= _resident(split, job, chip)
            if is_resident and splits * tokens <= 512 and splits * 512 <= job.depth:
                yield split


def _microseconds(tile: DotTile, jobs: Sequence[PackedJob], chip: Chip) -> float:
    """Of the busiest multiprocessor, without what all tiles spend alike."""
    programs = _programs_each(tile, jobs, chip)
    # For a depth of 128. Two warp groups share their tokens, and a lone program hides no latency.
    step = 0.0024 * (64 + tile.tokens) * (1.9 if tile.rows == 128 else 1)
    step = step * programs if programs > 1 else step + 0.08
    parts = 0.7 * tile.splits + tile.tokens / 64 if tile.splits > 1 else 0
    return jobs[0].depth / (128 * tile.splits) * step + parts


def _programs_each(tile: DotTile, jobs: Sequence[PackedJob], chip: Chip) -> int:
    return cdiv(tile_count(jobs, tile) * tile.splits, chip.multiprocessors)


def _resident(tile: DotTile, job: PackedJob, chip: Chip) -> int:
    """How many programs a multiprocessor has shared memory for. Each reserves a KiB."""
    format = job.weight.format
    depth = format.block_length if job.weight.has_fp32_blocks else tile.depth
    tokens = 2 * term_count(format, job.input_dtype) * tile.tokens * depth
    codes = tile.rows * depth * (2 * format.element.bits + format.has_byte_scales) // 16
    size = tile.stages * tokens + (tile.stages - 1) * codes
    return 1024 * (SHARED_KIB.get(chip.target, 99) + 1) // (size + 1024)


def _floor_to_power(number: int) -> int:
    return 1 << max(number.bit_length() - 1, 0)


def fit(tile: Tile, jobs: Sequence[PackedJob], chip: Chip, aligned: bool) -> Tile:
    """With all that the jobs and the chip dictate. Misalignment needs no more scratch memory."""
    job = jobs[0]
    format, _, _, (line_stride, _) = job.weight
    wide = aligned and has_whole_chunks(format, job.depth)
    if isinstance(tile, WarpTile):
        wide &= not format.has_tensor_scale or line_stride % 2 == 0
        # Each narrow load takes a register.
        return tile if wide else WarpTile(16, tile.tokens, 4, wide=False)
    depth = format.block_length if job.weight.has_fp32_blocks else tile.depth
    while tile.stages > 1 and not _resident(tile, job, chip):
        tile = replace(tile, stages=tile.stages - 1)
    blocks = scale_extents(format, 1, job.depth, 1)[1]
    splits = min(tile.splits, _floor_to_power(cdiv(job.depth, depth)))
    return replace(
        tile,
        depth=depth if wide else 128,  # each narrow load takes a register
        splits=splits if tile_count(jobs, tile) <= COUNTERS.value else 1,
        wide=wide,
        wide_scales=wide and format.has_byte_scales and (blocks | line_stride) % 4 == 0,
        terms=term_count(format, job.input_dtype),
        has_wgmma=chip.target == 90,
        # For `mma.sync`, Triton derives it from the narrowest load that the operand comes from.
        run=(8 if format.scale_type == "e8m0" else 4) if chip.has_only_mma_sync else 2,
    )

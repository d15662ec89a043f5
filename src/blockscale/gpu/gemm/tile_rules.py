"""Chooses the kernel and the tile of a product with packed weights.

The sizes follow a prototype that was tuned on an H100 for the layers of Llama-3-8B, and have not
been timed with these kernels. `benchmarks/packed_tiles.py` times each choice beside the others.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...jobs.gemm import PackedJob, has_whole_chunks, term_count
from ...layouts import cdiv, scale_extents
from ..runtime.launch import REGISTER_FILE, SHARED_KIB
from .arrange import COUNTERS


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
        return min(4 * self.rows, 255) if self.wide else 255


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
    rows, tokens = (16, folded) if job.tokens <= folded else (32, 8 if job.tokens <= 8 else 16)
    tile = WarpTile(rows, tokens, warps=4)
    # As many warps as are all resident at once, if each still has two steps to overlap.
    resident = REGISTER_FILE // (32 * tile.registers) * chip.multiprocessors
    most = min(resident // row_tiles(jobs, rows), job.depth * bits // 1024, 256 // rows)
    return replace(tile, warps=max(4, _floor_to_power(most)))


def _dot_tile(jobs: Sequence[PackedJob], chip: Chip) -> DotTile:
    job = jobs[0]
    is_short_of_room = chip.has_only_mma_sync or term_count(job.weight.format, job.input_dtype) > 1
    tokens = min(64 if is_short_of_room else 128, 1 << (job.tokens - 1).bit_length())
    tile = DotTile(128, tokens, warps=8, depth=128)
    if tokens < 64 or tile_count(jobs, tile) < chip.multiprocessors // 2:
        is_light = tokens <= 32 and job.weight.format.element.bits == 4
        tile = DotTile(64, tokens, warps=4, depth=256 if is_light else 128)
    # A part is written and read again in fp32, which pays only while multiprocessors are idle.
    programs = chip.multiprocessors * (2 if tile.rows * tokens <= 4096 else 1)
    splits = min(programs // tile_count(jobs, tile), job.depth // 1024, 4)
    return replace(tile, splits=_floor_to_power(splits))


def _floor_to_power(number: int) -> int:
    return 1 << max(number.bit_length() - 1, 0)


def fit(tile: Tile, jobs: Sequence[PackedJob], chip: Chip, aligned: bool) -> Tile:
    """With all that the jobs and the chip dictate. Alignment never changes the scratch memory."""
    job = jobs[0]
    format, _, _, (line_stride, _) = job.weight
    wide = aligned and has_whole_chunks(format, job.depth)
    if isinstance(tile, WarpTile):
        wide &= not format.has_tensor_scale or line_stride % 2 == 0
        # Each narrow load takes a register.
        return tile if wide else WarpTile(16, tile.tokens, 4, wide=False)
    has_fp32_blocks = job.weight.has_fp32_blocks
    depth = format.block_length if has_fp32_blocks else tile.depth
    terms = term_count(format, job.input_dtype)
    stage_bytes = depth * (2 * terms * tile.tokens + tile.rows * (format.element.bits + 1) // 8)
    blocks = scale_extents(format, 1, job.depth, 1)[1]
    splits = min(tile.splits, _floor_to_power(cdiv(job.depth, depth)))
    return replace(
        tile,
        depth=depth,
        splits=splits if tile_count(jobs, tile) <= COUNTERS.value else 1,
        stages=max(1, min(tile.stages, 1024 * SHARED_KIB.get(chip.target, 99) // stage_bytes)),
        wide=wide,
        wide_scales=wide and format.has_byte_scales and (blocks | line_stride) % 4 == 0,
        terms=terms,
        has_wgmma=chip.target == 90,
        # For `mma.sync`, Triton derives it from the narrowest load that the operand comes from.
        run=(8 if format.scale_type == "e8m0" else 4) if chip.has_only_mma_sync else 2,
    )

"""The roof of the benchmarks: a kernel that moves a cast's bytes and computes next to nothing.

Memory moves in planes, of 16 bytes for each thread. A program reads some planes and writes others,
in the proportion of the cast. So every access is as wide as can be and has the same layout, even
where 8 bytes become 3.
"""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..jobs import Kernel
from ..layouts import cdiv
from . import ptx
from .runtime.launch import Launch, Pointer, bind


class Traffic(NamedTuple):
    """Bits of each element that are read, and written to each of `outputs` tensors."""

    read: int
    written: int
    outputs: int = 1


class Chunk(NamedTuple):
    #: Of a program, on the larger side. It takes more if the proportion needs that.
    planes: int
    warps: int
    #: Programmatic dependent launch, and under it, how many bytes are prefetched.
    overlap: bool
    prefetched: int = 0


@dataclass(frozen=True)
class Planes:
    #: The 32-bit words of one plane.
    elements: int
    reads: int
    writes: int
    #: The cache lines that a program reads, rounded up to a power of two.
    lines: int
    overlap: bool

    @property
    def size(self) -> tuple[int, int]:
        return max(self.reads, self.writes), self.elements


_ALL = 1 << 62
#: No one choice is the fastest for every size and mix of reads and writes, so a benchmark tries
#: them all: the first for the bytes of a cast, the second for scales, which stay in L2.
FROM_MEMORY = (
    Chunk(2, 8, True, 16 << 20),
    Chunk(4, 4, True, 16 << 20),
    Chunk(4, 4, True, _ALL),
    Chunk(2, 4, True, _ALL),
    Chunk(4, 2, True, 16 << 20),
    Chunk(4, 2, True, _ALL),
)
FROM_CACHE = tuple(
    Chunk(planes, warps, overlap)
    for planes, warps in ((1, 4), (4, 4), (4, 8))
    for overlap in (False, True)
)
COPY = Traffic(8, 8)


@triton.jit
def stream_kernel(
    source_ptr: tl.tensor,
    first_ptr: tl.tensor,
    second_ptr: tl.tensor,
    source_runs: tl.tensor,
    out_runs: tl.tensor,
    prefetch_words: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Sizes count runs of 16 bytes, which shows Triton that no mask splits an access."""
    WORDS: tl.constexpr = TILE.elements
    READS: tl.constexpr = TILE.reads
    WRITES: tl.constexpr = TILE.writes
    program, words = tl.program_id(0).to(tl.int64), tl.arange(0, WORDS)
    start = program * (READS * WORDS)
    if TILE.overlap:
        if start < prefetch_words:
            LINES: tl.constexpr = TILE.lines
            end = tl.minimum(start + READS * WORDS, source_runs * 4)
            ptx.prefetch_to_l2(source_ptr + tl.minimum(start + tl.arange(0, LINES) * 32, end - 1))
    ptx.follow_previous_kernel(TILE.overlap)

    # What is stored depends on every plane, so no load can be dropped.
    folded = tl.zeros([WORDS], tl.int32)
    for plane in tl.static_range(READS):
        offsets = start + plane * WORDS + words
        folded ^= tl.load(source_ptr + offsets, mask=offsets < source_runs * 4)
    for plane in tl.static_range(WRITES):
        offsets = (program * WRITES + plane) * WORDS + words
        tl.store(first_ptr + offsets, folded, mask=offsets < out_runs * 4)
        if second_ptr is not None:
            tl.store(second_ptr + offsets, folded, mask=offsets < out_runs * 4)
    if WRITES == 0:
        tl.store(first_ptr + words, folded, mask=(folded == 0x7FC17FC3) & (words < out_runs * 4))


def describe(
    traffic: Traffic, source_bytes: int, out_bytes: int, chunk: Chunk, arch: int, aligned: bool
) -> Launch:
    """Sizes are multiples of 16. If nothing is written, the one output may still be spoilt."""
    common = math.gcd(traffic.read, traffic.written)
    reads, writes = traffic.read // common, traffic.written // common
    repeats = max(1, chunk.planes // max(reads, writes))
    overlap = chunk.overlap and arch >= 90
    lines = triton.next_power_of_2(4 * chunk.warps * reads * repeats)
    tile = Planes(128 * chunk.warps, reads * repeats, writes * repeats, lines, overlap)
    arguments = {
        "source_ptr": Pointer(0, torch.int32, aligned),
        "first_ptr": Pointer(1, torch.int32, aligned),
        "second_ptr": Pointer(2, torch.int32, aligned) if traffic.outputs == 2 else None,
        "source_runs": source_bytes // 16,
        "out_runs": out_bytes // 16,
        "prefetch_words": chunk.prefetched // 4,
        "TILE": tile,
    }
    programs = max(1, cdiv(source_bytes, 4 * tile.elements * tile.reads))
    return Launch(stream_kernel, (programs, 1, 1), arguments, chunk.warps, overlap)


def plan_streams(
    traffic: Traffic,
    source_bytes: int,
    out_bytes: int,
    chunks: Iterable[Chunk],
    device: torch.device,
    arch: int,
) -> list[Kernel]:
    launch = functools.partial(describe, traffic, source_bytes, out_bytes)
    return [bind(functools.partial(launch, chunk, arch), device) for chunk in chunks]

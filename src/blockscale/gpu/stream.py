"""The roof of the benchmarks: a kernel that moves a cast's bytes and computes nothing."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from ..jobs import Kernel
from ..layouts import cdiv
from . import ptx
from .launch import Hinted, Launch, Pointer, bind


@dataclass(frozen=True)
class Chunk:
    elements: int
    warps: int
    #: Programmatic dependent launch, and under it, how many elements are prefetched.
    overlap: bool
    prefetched: int = 0

    @property
    def size(self) -> tuple[int, int]:
        return 1, self.elements


_ALL = 1 << 62
#: No one choice is the fastest for every size and mix of reads and writes, so a benchmark tries
#: them all: the first for the bytes of a cast, the second for scales, which stay in L2.
FROM_MEMORY = (
    Chunk(4096, 8, True, 8 << 20),
    Chunk(4096, 4, True, 8 << 20),
    Chunk(4096, 4, True, _ALL),
    Chunk(2048, 4, True, _ALL),
)
FROM_CACHE = tuple(
    Chunk(elements, warps, overlap)
    for elements, warps in ((2048, 4), (8192, 4), (16384, 8))
    for overlap in (False, True)
)


@triton.jit
def stream_kernel(
    source_ptr: tl.tensor,
    first_ptr: tl.tensor,
    second_ptr: tl.tensor,
    size: tl.tensor,
    prefetch_size: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    ELEMENTS: tl.constexpr = TILE.elements
    start = tl.program_id(0).to(tl.int64) * ELEMENTS
    if TILE.overlap:
        if start < prefetch_size:
            PER_LINE: tl.constexpr = 1024 // source_ptr.dtype.element_ty.primitive_bitwidth
            lines = start + tl.arange(0, ELEMENTS // PER_LINE) * PER_LINE
            ptx.prefetch_to_l2(source_ptr + tl.minimum(lines, size - 1))
    ptx.follow_previous_kernel(TILE.overlap)
    offsets = start + tl.arange(0, ELEMENTS)
    values = tl.load(source_ptr + offsets, mask=offsets < size)
    tl.store(first_ptr + offsets, values, mask=offsets < size)
    if second_ptr is not None:
        tl.store(second_ptr + offsets, values, mask=offsets < size)


def describe(
    dtypes: tuple[torch.dtype, ...],
    size: int,
    chunk: Chunk,
    arch: int,
    aligned: bool,
) -> Launch:
    """Copies `size` integers of `dtypes[0]` into one or two tensors of the other `dtypes`."""
    overlap = chunk.overlap and arch >= 90
    pointers = [Pointer(index, dtype, aligned) for index, dtype in enumerate(dtypes)]
    arguments = {
        "source_ptr": pointers[0],
        "first_ptr": pointers[1],
        "second_ptr": pointers[2] if len(pointers) > 2 else None,
        "size": Hinted(size),
        "prefetch_size": chunk.prefetched,
        "TILE": Chunk(chunk.elements, chunk.warps, overlap),
    }
    return Launch(
        stream_kernel, (cdiv(size, chunk.elements), 1, 1), arguments, chunk.warps, overlap
    )


def plan_streams(
    dtypes: tuple[torch.dtype, ...],
    size: int,
    chunks: Iterable[Chunk],
    device: torch.device,
    arch: int,
) -> list[Kernel]:
    return [
        bind(functools.partial(describe, dtypes, size, chunk, arch), device) for chunk in chunks
    ]

"""Norms of a list, in two launches: a partial result for each chunk, then their sum or maximum.

The order of every sum is fixed by sizes and alignments, so a norm repeats bit for bit.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from ...jobs import Addresses, Kernel
from ...jobs.multi_tensor import NormJob
from .. import ptx
from ..runtime import tables
from ..runtime.launch import Launch, Pointer
from . import chunks, scalars
from .chunks import Slot, Span

#: Elements and warps: of a chunk, and of the partial results that are joined at a time. On an
#: H100, chunks of 8192 gain 1% on large tensors, and lose 25% on tensors of 4096.
_SHAPE = (4096, 4)
_WHOLE_LIST, _EACH_TENSOR = (16384, 32), (1024, 4)


@triton.jit
def _join(first: tl.tensor, second: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    if LARGEST:
        bits = tl.maximum(chunks.magnitudes(first), chunks.magnitudes(second))
        joined = bits.to(tl.float32, bitcast=True)
    else:
        joined = first + second
    return joined


@triton.jit
def _reduce(terms: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    if LARGEST:
        total = tl.max(chunks.magnitudes(terms)).to(tl.float32, bitcast=True)
    else:
        total = tl.sum(terms)
    return total


@triton.jit
def _terms(
    slot: "Slot", span: "Span", scale: tl.tensor, WHOLE: tl.constexpr, LARGEST: tl.constexpr
) -> tl.tensor:
    values = chunks.inside(chunks.load(slot, span, WHOLE) * scale, span, WHOLE)
    return values if LARGEST else values * values


@triton.jit
def partial_norm_kernel(
    table_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    scale: tl.tensor,
    LARGEST: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    slots, start, count = chunks.find(table_ptr, owners_ptr, 1, TILE)
    factor = scalars.read(scale)
    if chunks.is_whole(slots, count, 1, TILE):
        span = start, tl.arange(0, TILE.elements), count
        partial = _reduce(_terms(slots[0], span, factor, True, LARGEST), LARGEST)
    else:
        lanes = tl.full((TILE.piece,), 0, tl.float32)
        while count > 0:
            piece = start, tl.arange(0, TILE.piece), count
            lanes = _join(lanes, _terms(slots[0], piece, factor, False, LARGEST), LARGEST)
            start += TILE.piece
            count -= TILE.piece
        partial = _reduce(lanes, LARGEST)
    tl.store(partials_ptr + tl.program_id(0), partial)


@triton.jit
def final_norm_kernel(
    table_ptr: tl.tensor,
    items: tl.tensor,
    partials_ptr: tl.tensor,
    partials: tl.tensor,
    result_ptr: tl.tensor,
    found_inf: tl.tensor,
    PER_TENSOR: tl.constexpr,
    LARGEST: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    item = tl.program_id(0)
    start, end = tl.zeros((), tl.int32), tl.cast(partials, tl.int32)
    if PER_TENSOR:
        start = tables.first_program(tables.row(table_ptr, item, 1 + chunks.CONSTANTS))
        if item + 1 < items:
            end = tables.first_program(tables.row(table_ptr, item + 1, 1 + chunks.CONSTANTS))
    ptx.follow_previous_kernel(TILE.overlap)
    lanes = tl.full((TILE.elements,), 0, tl.float32)
    while start < end:
        offsets = start + tl.arange(0, TILE.elements)
        terms = tl.load(partials_ptr + offsets, mask=offsets < end, other=0.0)
        lanes = _join(lanes, terms, LARGEST)
        start += TILE.elements
    total = _reduce(lanes, LARGEST)
    tl.store(result_ptr + item, total if LARGEST else tl.sqrt_rn(total))
    if chunks.magnitudes(total) >= 0x7F800000:
        scalars.raise_flag(found_inf)


def describe(job: NormJob, arch: int) -> list[Launch]:
    tile, per_tensor = chunks.Tile.of(*_SHAPE, arch), job.settings.per_tensor
    partials = sum(chunks.programs(job, tile))
    shared = {
        "result_ptr": Pointer(scalars.end(job), torch.float32),
        "partials_ptr": Pointer(scalars.end(job) + 1, torch.float32),
        "partials": partials,
        "PER_TENSOR": per_tensor,
        "LARGEST": job.settings.largest,
    }
    shape, results = (_EACH_TENSOR, len(job.sizes)) if per_tensor else (_WHOLE_LIST, 1)
    return [
        chunks.describe(partial_norm_kernel, job, tile, partials, **shared),
        chunks.describe(final_norm_kernel, job, chunks.Tile.of(*shape, arch), results, **shared),
    ]


def plan_norm(job: NormJob, device: torch.device, arch: int) -> Kernel:
    launches = describe(job, arch)
    both, count = chunks.bind(job, [job.lists.tensors], launches, device), launches[0].grid[0]

    def kernel(tensors: Sequence[Any], addresses: Addresses) -> None:
        partials = tensors[-1].new_empty(count)
        addresses.append(partials.data_ptr())
        both([*tensors, partials], addresses)

    return kernel

"""The update of delayed scaling: a program for each amax history rotates it and sets its scale."""

import torch
import triton
import triton.language as tl

from ...jobs import Kernel
from ...jobs.multi_tensor import HistoryJob
from .. import ptx
from ..math.codec import INF, MAGNITUDE
from ..runtime import tables
from ..runtime.launch import Launch
from . import chunks, scalars

#: Elements and warps: the usual history in one step.
_SHAPE = (1024, 4)


@triton.jit
def history_kernel(
    table_ptr: tl.tensor, limit: tl.tensor, MOST_RECENT: tl.constexpr, TILE: tl.constexpr
) -> None:
    """Works on bits, since those of positive floats are in the order of their values."""
    row_ptr = tables.row(table_ptr, tl.program_id(0), 3)
    history_ptr = tables.pointer(tl.load(row_ptr), tl.int32, False)
    scale_ptr = tables.pointer(tl.load(row_ptr + 1), tl.int32, False)
    length = tl.load(row_ptr + 2)
    ptx.follow_previous_kernel(TILE.overlap)

    newest = tl.load(history_ptr)
    if newest & MAGNITUDE != 0:
        largest = tl.full((TILE.elements,), 0, tl.int32)
        start = tl.zeros((), tl.int64)
        while start < length:
            slots = start + tl.arange(0, TILE.elements)
            moved = tl.load(history_ptr + slots + 1, mask=slots + 1 < length, other=newest)
            largest = tl.maximum(largest, tl.where(moved > INF, 0, moved))
            tl.debug_barrier()  # each slot is read by one thread and written by another
            tl.store(history_ptr + slots, tl.where(slots == 0, 0, moved), mask=slots < length)
            start += TILE.elements
        amax = newest if MOST_RECENT else tl.max(largest)
        scale = tl.div_rn(scalars.read(limit), amax.to(tl.float32, bitcast=True))
        bits = tl.minimum(scale.to(tl.int32, bitcast=True), INF - 1)  # the largest finite
        tl.store(scale_ptr, bits, mask=(amax > 0) & (amax < INF))


def describe(job: HistoryJob, arch: int) -> Launch:
    tile, most_recent = chunks.Tile.of(*_SHAPE, arch), job.settings.most_recent
    return chunks.describe(history_kernel, job, tile, len(job.sizes), MOST_RECENT=most_recent)


def plan_histories(job: HistoryJob, device: torch.device, arch: int) -> Kernel:
    launch, lengths = describe(job, arch), [(size,) for size in job.sizes]
    programs = [1] * len(lengths)
    kernel = tables.bind_list(lambda aligned: launch, (True, True), programs, lengths, device)
    return scalars.encoding(job, kernel)

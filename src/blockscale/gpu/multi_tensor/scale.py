"""Multiplies a list by a scalar, and notes a stored result that is not finite."""

import torch
import triton
import triton.language as tl

from ...jobs import Kernel
from ...jobs.multi_tensor import ScaleJob
from ..runtime.launch import Launch
from . import chunks, scalars
from .chunks import Slots, Span, Values

#: Elements and warps. On an H100, 4 warps take half as long again on 1000 tensors of 4096.
_SHAPE = (4096, 8)


@triton.jit
def _scale(
    slots: "Slots",
    span: "Span",
    values: "Values",
    WHOLE: tl.constexpr,
    IN_PLACE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    scale, found_inf = values
    out = slots[0] if IN_PLACE else slots[1]
    products = chunks.load(slots[0], span, WHOLE) * scale
    chunks.store(out, span, products, WHOLE, TILE)
    if found_inf >= 0:
        # The least magnitude that rounds to Inf in the output's dtype.
        limit = tl.where(out[1] == chunks.BF16, 0x7F7F8000, 0x7F800000)
        limit = tl.where(out[1] == chunks.FP16, 0x477FF000, limit)
        if tl.max(chunks.magnitudes(chunks.inside(products, span, WHOLE))) >= limit:
            scalars.raise_flag(found_inf)


@triton.jit
def scale_kernel(
    table_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    scale: tl.tensor,
    found_inf: tl.tensor,
    IN_PLACE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    slots, start, count = chunks.find(table_ptr, owners_ptr, 2, TILE)
    chunks.apply(_scale, slots, start, count, (scalars.read(scale), found_inf), 2, IN_PLACE, TILE)


def describe(job: ScaleJob, arch: int) -> list[Launch]:
    tile = chunks.Tile.of(*_SHAPE, arch)
    grid = sum(chunks.programs(job, tile))
    return [chunks.describe(scale_kernel, job, tile, grid, IN_PLACE=not job.lists.out)]


def plan_scale(job: ScaleJob, device: torch.device, arch: int) -> Kernel:
    return chunks.bind(job, (job.lists.tensors, job.lists.out), describe(job, arch), device)

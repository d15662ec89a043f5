"""What every optimizer's kernel does around its rule: gradients, master weights and step counts."""

from typing import Any

import triton
import triton.language as tl

from ..jobs import CLIP_EPSILON, MultiTensorJob
from ..layouts import cdiv
from . import chunks, ptx, scalars, tables
from .chunks import Slot, Slots, Span, Values
from .launch import Launch

#: The first roles of every rule. Its own state follows, and the step counts come last.
ROLES = ("params", "grads", "masters")
#: Elements and warps. On an H100, with bf16 parameters, 4 or 16 elements to a thread are slower
#: than 8.
_SHAPE = (2048, 8)
_COUNTS_SHAPE = (128, 4)
_CLIP_EPSILON = tl.constexpr(CLIP_EPSILON)


@triton.jit
def gradient_factors(
    grad_scale: tl.tensor, grad_norm: tl.tensor, max_grad_norm: tl.tensor, OPTIONS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """What a gradient is divided by, and then multiplied by."""
    ratio = tl.div_rn(scalars.read(max_grad_norm), scalars.read(grad_norm) + _CLIP_EPSILON)
    clip = tl.where(ratio > 1, 1.0, ratio)
    return scalars.read(grad_scale), -clip if OPTIONS.maximize else clip


@triton.jit
def _load_weight(
    slots: "Slots", span: "Span", WHOLE: tl.constexpr, OPTIONS: tl.constexpr
) -> tl.tensor:
    if not OPTIONS.masters:
        weight = chunks.load(slots[0], span, WHOLE)
    elif slots[2][1] == chunks.INT16:
        high = chunks.load_as(slots[0], span, tl.int16, WHOLE).to(tl.int32)
        remainder = chunks.load_as(slots[2], span, tl.int16, WHOLE).to(tl.int32)
        # A zero cannot lend. It has such a remainder only if someone has zeroed the parameter.
        remainder = tl.where(high & 0x7FFF == 0, tl.maximum(remainder, 0), remainder)
        weight = ((high << 16) + remainder).to(tl.float32, bitcast=True)
    else:
        weight = chunks.load(slots[2], span, WHOLE)
    return weight


@triton.jit
def load(
    slots: "Slots",
    span: "Span",
    factors: "Values",
    WHOLE: tl.constexpr,
    OPTIONS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The weight at its full precision, and the gradient, unscaled and clipped."""
    weight = _load_weight(slots, span, WHOLE, OPTIONS)
    gradient = chunks.load(slots[1], span, WHOLE)
    if not factors[0] == 1:  # noqa: SIM201, since Triton's `!=` may be false for a NaN
        gradient = tl.div_rn(gradient, factors[0])
    return weight, gradient * factors[1]


@triton.jit
def store(
    slots: "Slots",
    span: "Span",
    weight: tl.tensor,
    WHOLE: tl.constexpr,
    OPTIONS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    if not OPTIONS.masters:
        chunks.store(slots[0], span, weight, WHOLE, TILE)
    elif slots[2][1] == chunks.INT16:
        # The carry would turn the GPU's NaN, which has every bit set, into a zero.
        bits = weight.to(tl.int32, bitcast=True)
        bits = tl.where(chunks.magnitudes(weight) > 0x7F800000, 0x7FC00000, bits)
        chunks.store_as(slots[0], span, ((bits + 0x8000) >> 16).to(tl.int16), WHOLE)
        chunks.store_as(slots[2], span, bits.to(tl.int16), WHOLE)
    else:
        chunks.store(slots[0], span, weight, WHOLE, TILE)
        chunks.store(slots[2], span, weight, WHOLE, TILE)


@triton.jit
def steps_taken(slot: "Slot") -> tl.tensor:
    return tl.load(slot[0].to(tl.pointer_type(tl.float32)))


@triton.jit
def count_kernel(
    table_ptr: tl.tensor, items: tl.tensor, roles: tl.tensor, skip: tl.tensor, TILE: tl.constexpr
) -> None:
    """A launch of its own, because every program of an update reads its tensor's count."""
    item = tl.program_id(0) * TILE.elements + tl.arange(0, TILE.elements)
    row_ptrs = tables.row(table_ptr, item, roles + chunks.FACTS)
    addresses = tl.load(row_ptrs + roles - 1, mask=item < items, other=0)
    pointers = addresses.to(tl.pointer_type(tl.float32))
    ptx.follow_previous_kernel(TILE.overlap)
    if not scalars.is_set(skip):
        tl.store(pointers, tl.load(pointers, mask=item < items, other=0.0) + 1, mask=item < items)


def describe(
    function: Any, job: MultiTensorJob, roles: int, options: object, arch: int
) -> list[Launch]:
    tile = chunks.Tile.of(*_SHAPE, arch)
    grid = sum(chunks.programs(job, tile))
    launches = [chunks.describe(function, job, tile, grid, OPTIONS=options)]
    if "steps" in job.lists:
        tile = chunks.Tile.of(*_COUNTS_SHAPE, arch)
        grid = cdiv(len(job.sizes), tile.elements)
        launches.append(chunks.describe(count_kernel, job, tile, grid, roles=roles))
    return launches

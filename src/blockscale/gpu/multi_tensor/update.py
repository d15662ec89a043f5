"""What every optimizer's kernel does around its rule: gradients, masters, rounding and counts.

A rule's first three slots are the parameter, the gradient and the master. Its moments follow, and
the step count comes last.
"""

from dataclasses import dataclass, replace
from typing import Any

import triton
import triton.language as tl

from ...jobs.multi_tensor import CLIP_EPSILON, UPDATE_STREAM, AdamJob, SgdJob
from ...layouts import cdiv
from .. import ptx
from ..math import codec, philox
from ..runtime import tables
from ..runtime.launch import Launch
from . import chunks, scalars
from .chunks import Slot, Slots, Span, Values

#: Elements and warps. On an H100, with bf16 parameters, 4 or 16 elements to a thread are slower
#: than 8.
_SHAPE = (2048, 8)
_COUNTS_SHAPE = (128, 4)
#: With random bits ptxas would take up to 92, and AdamW with bf16 moments 1262 µs for GPT-2's
#: parameters on an H100, against 828.
_STOCHASTIC_REGISTERS = 64
_CLIP_EPSILON = tl.constexpr(CLIP_EPSILON)
_STREAM = tl.constexpr(UPDATE_STREAM)


@dataclass(frozen=True)
class Options:
    """What the functions here read. Adam and SGD each add fields."""

    masters: bool
    counts: bool
    maximize: bool
    follow_params: bool
    stochastic_moments: bool
    stochastic_params: bool


def options(job: AdamJob | SgdJob) -> dict[str, bool]:
    return {
        "masters": bool(job.lists.masters),
        "counts": bool(job.lists.steps),
        "maximize": job.settings.maximize,
        "follow_params": job.settings.follow_params,
        "stochastic_moments": job.settings.stochastic_moments,
        "stochastic_params": job.settings.stochastic_params,
    }


@triton.jit
def gradient_factors(
    grad_scale: tl.tensor, grad_norm: tl.tensor, max_grad_norm: tl.tensor, OPTIONS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """What a gradient is divided by, and then multiplied by."""
    ratio = tl.div_rn(scalars.read(max_grad_norm), scalars.read(grad_norm) + _CLIP_EPSILON)
    clip = tl.where(ratio > 1, 1.0, ratio)
    return scalars.read(grad_scale), -clip if OPTIONS.maximize else clip


@triton.jit
def add_decay(values: tl.tensor, weight: tl.tensor, weight_decay: tl.tensor) -> tl.tensor:
    """A decay of zero must not make NaN of an infinite weight, such as a mask writes."""
    return tl.where(weight_decay == 0, values, tl.fma(weight_decay, weight, values))


@triton.jit
def _unless_written(
    master: tl.tensor, slot: "Slot", span: "Span", WHOLE: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """`master`, but the parameter wherever it is not what the last step stored."""
    param = chunks.load(slot, span, WHOLE)
    if slot[1] == chunks.BF16:
        stored = codec.widen(codec.narrow(master, tl.bfloat16, TILE.arch))
    elif slot[1] == chunks.FP16:
        stored = codec.widen(codec.narrow(master, tl.float16, TILE.arch))
    else:
        stored = master
    return tl.where(codec.bits_of(stored) == codec.bits_of(param), master, param)


@triton.jit
def _load_weight(
    slots: "Slots", span: "Span", WHOLE: tl.constexpr, OPTIONS: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    if not OPTIONS.masters:
        weight = chunks.load(slots[0], span, WHOLE)
    elif slots[2][1] == chunks.INT16:
        high = chunks.load_as(slots[0], span, tl.int16, WHOLE).to(tl.int32)
        remainder = chunks.load_as(slots[2], span, tl.int16, WHOLE).to(tl.int32)
        # Below zero and above Inf lies NaN. Only a write to the parameter leaves such a remainder.
        remainder = tl.where(high & 0x7FFF == 0, tl.maximum(remainder, 0), remainder)
        remainder = tl.where(high & 0x7FFF == 0x7F80, tl.minimum(remainder, 0), remainder)
        weight = ((high << 16) + remainder).to(tl.float32, bitcast=True)
    else:
        weight = chunks.load(slots[2], span, WHOLE)
        if OPTIONS.follow_params:
            weight = _unless_written(weight, slots[0], span, WHOLE, TILE)
    return weight


@triton.jit
def load(
    slots: "Slots",
    span: "Span",
    factors: "Values",
    WHOLE: tl.constexpr,
    OPTIONS: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The weight at its full precision, and the gradient, unscaled and clipped."""
    weight = _load_weight(slots, span, WHOLE, OPTIONS, TILE)
    gradient = chunks.load(slots[1], span, WHOLE)
    if not factors[0] == 1:  # noqa: SIM201, since Triton's `!=` may be false for a NaN
        gradient = tl.div_rn(gradient, factors[0])
    return weight, gradient * factors[1]


@triton.jit
def noise(step: tl.tensor, span: "Span", OPTIONS: tl.constexpr) -> "Values":
    """For the first moment, the second and the parameter. Any two are independent."""
    if OPTIONS.stochastic_moments or OPTIONS.stochastic_params:
        words = philox.flat_words(step.to(tl.int64), span[0], span[1].shape[0], _STREAM)
    else:
        words = tl.zeros_like(span[1])
    low, high = words & 0xFFFF, (words >> 16) & 0xFFFF
    return low, high, low ^ high


@triton.jit
def store_rounded(
    slot: "Slot",
    span: "Span",
    values: tl.tensor,
    random_bits: tl.tensor,
    STOCHASTIC: tl.constexpr,
    WHOLE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`STOCHASTIC` applies to bf16 alone."""
    if not STOCHASTIC:
        chunks.store(slot, span, values, WHOLE, TILE)
    elif slot[1] == chunks.BF16:
        bits = tl.where(codec.is_nan(values), 0x7FFF0000, codec.bits_of(values) + random_bits)
        chunks.store_as(slot, span, (bits >> 16).to(tl.int16), WHOLE)
    else:
        chunks.store(slot, span, values, WHOLE, TILE)


@triton.jit
def store(
    slots: "Slots",
    span: "Span",
    weight: tl.tensor,
    random_bits: tl.tensor,
    WHOLE: tl.constexpr,
    OPTIONS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    if not OPTIONS.masters:
        store_rounded(slots[0], span, weight, random_bits, OPTIONS.stochastic_params, WHOLE, TILE)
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
    """A separate launch, because every program of an update reads its tensor's count."""
    item = tl.program_id(0) * TILE.elements + tl.arange(0, TILE.elements)
    row_ptrs = tables.row(table_ptr, item, roles + chunks.CONSTANTS)
    addresses = tl.load(row_ptrs + roles - 1, mask=item < items, other=0)
    pointers = addresses.to(tl.pointer_type(tl.float32))
    ptx.follow_previous_kernel(TILE.overlap)
    if not scalars.is_set(skip):
        tl.store(pointers, tl.load(pointers, mask=item < items, other=0.0) + 1, mask=item < items)


def describe(
    function: Any, job: AdamJob | SgdJob, roles: int, constants: Options, arch: int
) -> list[Launch]:
    tile = chunks.Tile.of(*_SHAPE, arch)
    grid = sum(chunks.programs(job, tile))
    launch = chunks.describe(function, job, tile, grid, OPTIONS=constants)
    if constants.stochastic_moments or constants.stochastic_params:
        launch = replace(launch, registers=_STOCHASTIC_REGISTERS)
    launches = [launch]
    if job.lists.steps:
        tile = chunks.Tile.of(*_COUNTS_SHAPE, arch)
        grid = cdiv(len(job.sizes), tile.elements)
        launches.append(chunks.describe(count_kernel, job, tile, grid, roles=roles))
    return launches

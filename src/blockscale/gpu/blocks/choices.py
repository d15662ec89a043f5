"""The weighted sum of a mixture of experts, and its gradients.

One program adds up each sum, so there are no atomics and the bits repeat.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...jobs import Kernel
from ...jobs.blocks import ChoicesJob, GateGradientJob, SumGradientJob, WeightedSumJob
from ...layouts import cdiv
from .. import ptx
from ..math import activations, codec
from ..memory.tiles import Tile
from ..runtime.launch import Hinted, Launch, Pointer, bind

#: A thread takes 16 bytes of a row of bf16. The sum has the loads of several rows in flight.
_SUM_TILE, _GRADIENT_TILE = Tile(4, 1024, warps=4), Tile(1, 1024, warps=4)


class Choice(NamedTuple):
    row: tl.tensor
    has_expert: tl.tensor
    #: Zero without an expert.
    weight: tl.tensor


@triton.jit
def _choice(places_ptr: tl.tensor, weights_ptr: tl.tensor, number: tl.tensor) -> Choice:
    place = tl.load(places_ptr + number)
    weight = tl.where(place >= 0, tl.load(weights_ptr + number), 0.0)
    return Choice(tl.where(place >= 0, place, -1 - place), place >= 0, weight)


@triton.jit
def _load(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return codec.widen(tl.load(pointers, inside, 0))


@triton.jit
def _store(pointers: tl.tensor, values: tl.tensor, inside: tl.tensor, ARCH: tl.constexpr) -> None:
    tl.store(pointers, codec.narrow(values, pointers.dtype.element_ty, ARCH), inside)


@triton.jit
def weighted_sum_kernel(
    places_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    out_ptr: tl.tensor,
    top_k: tl.tensor,
    columns: tl.tensor,
    TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """A program has a run of one token's columns."""
    STEP: tl.constexpr = TILE.rows
    across = tl.cdiv(tl.cast(columns, tl.int32), TILE.columns)
    token = (tl.program_id(0) // across).to(tl.int64)
    column = tl.program_id(0) % across * TILE.columns + tl.arange(0, TILE.columns)
    inside, sums = column < columns, tl.full((TILE.columns,), 0, tl.float32)
    first, end = token * top_k, (token + 1) * top_k
    ptx.follow_previous_kernel(ARCH >= 90)
    while first < end:
        for offset in tl.static_range(STEP):
            place = tl.load(places_ptr + first + offset, first + offset < end, -1)
            terms = _load(rows_ptr + place * columns + column, inside & (place >= 0))
            if weights_ptr is not None:
                weight = tl.load(weights_ptr + first + offset, first + offset < end, 0)
                terms = codec.product(terms, tl.where(place >= 0, weight, 0.0), ARCH)
            sums += terms
        first += STEP
    _store(out_ptr + token * columns + column, sums, inside, ARCH)


@triton.jit
def sum_gradients_kernel(
    places_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    dweights_ptr: tl.tensor,
    drows_ptr: tl.tensor,
    top_k: tl.tensor,
    columns: tl.tensor,
    TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """A program has one choice. Those of a token run together, and share its gradient in L2."""
    number = tl.program_id(0).to(tl.int64)
    grad_ptr += (tl.program_id(0) // tl.cast(top_k, tl.int32)).to(tl.int64) * columns
    ptx.follow_previous_kernel(ARCH >= 90)
    choice = _choice(places_ptr, weights_ptr, number)
    sums, passed = tl.full((TILE.columns,), 0, tl.float32), tl.cast(0, tl.int32)
    while passed < columns:
        column = passed + tl.arange(0, TILE.columns)
        at, inside = choice.row * columns + column, column < columns
        grad = _load(grad_ptr + column, inside & choice.has_expert)
        sums += grad * _load(rows_ptr + at, inside & choice.has_expert)
        _store(drows_ptr + at, grad * choice.weight, inside, ARCH)
        passed += TILE.columns
    tl.store(dweights_ptr + number, tl.sum(sums))


@triton.jit
def gate_gradients_kernel(
    places_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    gate_up_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    dweights_ptr: tl.tensor,
    dgate_up_ptr: tl.tensor,
    values_ptr: tl.tensor,
    columns: tl.tensor,
    FUNCTION: tl.constexpr,
    TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """A program has one choice."""
    number = tl.program_id(0).to(tl.int64)
    ptx.follow_previous_kernel(ARCH >= 90)
    choice = _choice(places_ptr, weights_ptr, number)
    start = choice.row * columns
    sums, passed = tl.full((TILE.columns,), 0, tl.float32), tl.cast(0, tl.int32)
    while passed < columns:
        column = passed + tl.arange(0, TILE.columns)
        inside, at, gate_at = column < columns, start + column, 2 * start + column
        x = _load(gate_up_ptr + gate_at, inside & choice.has_expert)
        up = _load(gate_up_ptr + columns + gate_at, inside & choice.has_expert)
        grad = _load(grad_ptr + at, inside & choice.has_expert)
        gated = activations.gate(x, FUNCTION, ARCH)
        values = x * gated * up
        sums += values * grad
        grad *= choice.weight
        slope = activations.slope(x, gated, FUNCTION, ARCH)
        _store(dgate_up_ptr + gate_at, grad * (up * slope), inside, ARCH)
        _store(dgate_up_ptr + columns + gate_at, grad * (x * gated), inside, ARCH)
        _store(values_ptr + at, values * choice.weight, inside, ARCH)
        passed += TILE.columns
    tl.store(dweights_ptr + number, tl.sum(sums))


def describe(job: ChoicesJob, arch: int, aligned: bool) -> Launch:
    arguments: dict[str, Any] = {
        "places_ptr": Pointer(0, torch.int64),
        "columns": Hinted(job.columns),
    }
    if isinstance(job, WeightedSumJob):
        arguments |= {
            "rows_ptr": Pointer(1, job.dtype, aligned),
            "out_ptr": Pointer(2, job.sum_dtype, aligned),
            "weights_ptr": Pointer(3, torch.float32) if job.has_weights else None,
            "top_k": job.top_k,
        }
        grid = job.tokens * cdiv(job.columns, _SUM_TILE.columns), 1, 1
        return _SUM_TILE.launch(weighted_sum_kernel, grid, arch, arguments)

    grid = job.choices, 1, 1
    arguments["weights_ptr"] = Pointer(1, torch.float32)
    arguments["dweights_ptr"] = Pointer(4, torch.float32)
    if isinstance(job, SumGradientJob):
        arguments |= {
            "rows_ptr": Pointer(2, job.dtype, aligned),
            "grad_ptr": Pointer(3, job.sum_dtype, aligned),
            "drows_ptr": Pointer(5, job.dtype, aligned),
            "top_k": job.top_k,
        }
        return _GRADIENT_TILE.launch(sum_gradients_kernel, grid, arch, arguments)

    assert isinstance(job, GateGradientJob)
    for name, index in ("gate_up", 2), ("grad", 3), ("dgate_up", 5), ("values", 6):
        arguments[f"{name}_ptr"] = Pointer(index, job.dtype, aligned)
    arguments["FUNCTION"] = job.activation
    return _GRADIENT_TILE.launch(gate_gradients_kernel, grid, arch, arguments)


def plan_choices(job: ChoicesJob, device: torch.device, arch: int) -> Kernel:
    return bind(functools.partial(describe, job, arch), device)

"""Stochastic gradient descent, with momentum."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from ...jobs import Kernel
from ...jobs.multi_tensor import Dtypes, Lists, SgdJob
from ..runtime.launch import Launch
from . import chunks, scalars, update
from .chunks import Slots, Span, Values


@dataclass(frozen=True)
class Options(update.Options):
    momentum: bool
    nesterov: bool
    wd_after_momentum: bool


@triton.jit
def _sgd(
    slots: "Slots",
    span: "Span",
    values: "Values",
    WHOLE: tl.constexpr,
    OPTIONS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    lr, momentum, dampening, weight_decay, step, is_first, factors = values
    if OPTIONS.momentum:
        buffer = chunks.load(slots[3], span, WHOLE)
    p, g = update.load(slots, span, factors, WHOLE, OPTIONS, TILE)
    m_noise, _, p_noise = update.noise(step, span, OPTIONS)
    if not OPTIONS.wd_after_momentum:
        g = update.add_decay(g, p, weight_decay)
    if OPTIONS.momentum:
        buffer = tl.where(is_first, g, tl.fma(buffer, momentum, (1 - dampening) * g))
        update.store_rounded(
            slots[3], span, buffer, m_noise, OPTIONS.stochastic_moments, WHOLE, TILE
        )
        g = tl.fma(momentum, buffer, g) if OPTIONS.nesterov else buffer
    if OPTIONS.wd_after_momentum:
        g = update.add_decay(g, p, weight_decay)
    update.store(slots, span, tl.fma(-lr, g, p), p_noise, WHOLE, OPTIONS, TILE)


@triton.jit
def sgd_kernel(
    table_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    lr: tl.tensor,
    momentum: tl.tensor,
    dampening: tl.tensor,
    weight_decay: tl.tensor,
    first_run: tl.tensor,
    grad_scale: tl.tensor,
    grad_norm: tl.tensor,
    max_grad_norm: tl.tensor,
    skip: tl.tensor,
    OPTIONS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    slots, start, count = chunks.find(table_ptr, owners_ptr, 5, TILE)
    step = update.steps_taken(slots[4]) + 1 if OPTIONS.counts else tl.zeros((), tl.float32)
    values = (
        scalars.read(lr),
        scalars.read(momentum),
        scalars.read(dampening),
        scalars.read(weight_decay),
        step,
        step == 1 if OPTIONS.counts else scalars.is_set(first_run),
        update.gradient_factors(grad_scale, grad_norm, max_grad_norm, OPTIONS),
    )
    if not scalars.is_set(skip):
        chunks.apply(_sgd, slots, start, count, values, 4, OPTIONS, TILE)


def _roles(lists: Lists) -> tuple[Dtypes, ...]:
    return lists.params, lists.grads, lists.masters, lists.momentum_buffers, lists.steps


def describe(job: SgdJob, arch: int) -> list[Launch]:
    options = Options(
        **update.options(job),
        momentum=bool(job.lists.momentum_buffers),
        nesterov=job.settings.nesterov,
        wd_after_momentum=job.settings.wd_after_momentum,
    )
    return update.describe(sgd_kernel, job, len(_roles(job.lists)), options, arch)


def plan_sgd(job: SgdJob, device: torch.device, arch: int) -> Kernel:
    return chunks.bind(job, _roles(job.lists), describe(job, arch), device)

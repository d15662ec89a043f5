"""Adam and AdamW, with the fused multiply-adds where Transformer Engine has them."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from ...jobs import Kernel
from ...jobs.multi_tensor import AdamJob, Dtypes, Lists
from ..runtime.launch import Launch
from . import chunks, scalars, update
from .chunks import Slots, Span, Values


@dataclass(frozen=True)
class Options(update.Options):
    amsgrad: bool
    decoupled: bool
    bias_correction: bool


@triton.jit
def _corrections(
    beta1: tl.tensor, beta2: tl.tensor, step: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """1 - beta ** step in double precision, by squaring: most GPUs are slow at a double `pow`."""
    base1, base2 = beta1.to(tl.float64), beta2.to(tl.float64)
    power1, power2 = tl.full((), 1, tl.float64), tl.full((), 1, tl.float64)
    bits = step.to(tl.int32)
    while bits > 0:
        if bits & 1:
            power1, power2 = power1 * base1, power2 * base2
        base1, base2, bits = base1 * base1, base2 * base2, bits >> 1
    return (1 - power1).to(tl.float32), (1 - power2).to(tl.float32)


@triton.jit
def _adam(
    slots: "Slots",
    span: "Span",
    values: "Values",
    WHOLE: tl.constexpr,
    OPTIONS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    lr, beta1, beta2, eps, weight_decay, step, factors = values
    m, v = chunks.load(slots[3], span, WHOLE), chunks.load(slots[4], span, WHOLE)
    p, g = update.load(slots, span, factors, WHOLE, OPTIONS, TILE)
    if OPTIONS.bias_correction:
        c1, c2 = _corrections(beta1, beta2, step)  # while the loads are in flight
    m_noise, v_noise, p_noise = update.noise(step, span, OPTIONS)

    if not OPTIONS.decoupled:
        g = update.add_decay(g, p, weight_decay)
    m = tl.fma(beta1, m, (1 - beta1) * g)
    v = tl.fma(beta2, v, (1 - beta2) * g * g)
    update.store_rounded(slots[3], span, m, m_noise, OPTIONS.stochastic_moments, WHOLE, TILE)
    update.store_rounded(slots[4], span, v, v_noise, OPTIONS.stochastic_moments, WHOLE, TILE)
    if OPTIONS.amsgrad:
        v = tl.maximum(v, chunks.load(slots[5], span, WHOLE), tl.PropagateNan.ALL)
        update.store_rounded(slots[5], span, v, v_noise, OPTIONS.stochastic_moments, WHOLE, TILE)
    if OPTIONS.bias_correction:
        m, v = tl.div_rn(m, c1), tl.div_rn(v, c2)
    u = tl.div_rn(m, tl.sqrt_rn(v) + eps)
    if OPTIONS.decoupled:
        u = update.add_decay(u, p, weight_decay)
    update.store(slots, span, tl.fma(-lr, u, p), p_noise, WHOLE, OPTIONS, TILE)


@triton.jit
def adam_kernel(
    table_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    lr: tl.tensor,
    beta1: tl.tensor,
    beta2: tl.tensor,
    eps: tl.tensor,
    weight_decay: tl.tensor,
    step: tl.tensor,
    grad_scale: tl.tensor,
    grad_norm: tl.tensor,
    max_grad_norm: tl.tensor,
    skip: tl.tensor,
    OPTIONS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    slots, start, count = chunks.find(table_ptr, owners_ptr, 7, TILE)
    values = (
        scalars.read(lr),
        scalars.read(beta1),
        scalars.read(beta2),
        scalars.read(eps),
        scalars.read(weight_decay),
        update.steps_taken(slots[6]) + 1 if OPTIONS.counts else scalars.read_count(step),
        update.gradient_factors(grad_scale, grad_norm, max_grad_norm, OPTIONS),
    )
    if not scalars.is_set(skip):
        chunks.apply(_adam, slots, start, count, values, 6, OPTIONS, TILE)


def _roles(lists: Lists) -> tuple[Dtypes, ...]:
    moments = lists.exp_avgs, lists.exp_avg_sqs, lists.max_exp_avg_sqs
    return lists.params, lists.grads, lists.masters, *moments, lists.steps


def describe(job: AdamJob, arch: int) -> list[Launch]:
    options = Options(
        **update.options(job),
        amsgrad=bool(job.lists.max_exp_avg_sqs),
        decoupled=job.settings.decoupled_weight_decay,
        bias_correction=job.settings.bias_correction,
    )
    return update.describe(adam_kernel, job, len(_roles(job.lists)), options, arch)


def plan_adam(job: AdamJob, device: torch.device, arch: int) -> Kernel:
    return chunks.bind(job, _roles(job.lists), describe(job, arch), device)

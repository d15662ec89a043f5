"""Scaling, norms and updates in torch's own operations. Scalars are read on the host."""

import math
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from ..jobs import Addresses, Kernel
from ..jobs import multi_tensor as jobs
from . import philox, scaling

#: Elements at a time, so that temporaries are small and stay in the cache.
_CHUNK = 1 << 18

_Tensors = dict[str, torch.Tensor]
_Scalars = dict[str, Any]


def _fp32(number: float) -> float:
    return array("f", [number])[0]


def _unpack(job: jobs.AnyJob, operands: Sequence[Any]) -> tuple[list[_Tensors], _Scalars]:
    """Each item's tensors and the scalars, by name. `found_inf` stays a tensor."""
    count, names = len(job.sizes), job.list_names
    items = [
        {name: operands[role * count + item].data for role, name in enumerate(names)}
        for item in range(count)
    ]
    named = zip([*job.on_device, *job.numbers], operands[len(names) * count :], strict=False)
    return items, {
        name: value.data if name == "found_inf" else _fp32(float(value)) for name, value in named
    }


def _chunks(item: _Tensors) -> Iterable[_Tensors]:
    if next(iter(item.values())).numel() <= _CHUNK:
        return [item]
    flat = [tensor.as_strided((tensor.numel(),), (1,)).split(_CHUNK) for tensor in item.values()]
    return (dict(zip(item, chunks, strict=True)) for chunks in zip(*flat, strict=True))


def _flag_non_finite(values: torch.Tensor, scalars: _Scalars) -> None:
    # A finite sum, which is the quickest to take, clears every term.
    if "found_inf" in scalars and not math.isfinite(values.sum()) and not values.isfinite().all():
        scalars["found_inf"].fill_(1)


def plan_scale(job: jobs.ScaleJob) -> Kernel:
    def kernel(operands: Sequence[Any], addresses: Addresses) -> None:
        items, scalars = _unpack(job, operands)
        for item in items:
            for chunk in _chunks(item):
                out = chunk.get("out", chunk["tensors"])
                if out.dtype == torch.float32:
                    torch.mul(chunk["tensors"].float(), scalars["scale"], out=out)
                else:
                    out.copy_(chunk["tensors"].float() * scalars["scale"])
                _flag_non_finite(out, scalars)

    return kernel


def plan_norm(job: jobs.NormJob) -> Kernel:
    settings = job.settings

    def join(terms: torch.Tensor) -> torch.Tensor:
        return terms.max() if settings.largest and terms.numel() else terms.sum()

    def partial(values: torch.Tensor, scalars: _Scalars) -> torch.Tensor:
        values = values.float() * scalars["scale"] if "scale" in scalars else values.float()
        return join(values.abs() if settings.largest else values.square())

    def kernel(operands: Sequence[Any], addresses: Addresses) -> None:
        items, scalars = _unpack(job, operands)
        each = [[partial(chunk["tensors"], scalars) for chunk in _chunks(item)] for item in items]
        totals = torch.stack([join(torch.stack(partials)) for partials in each])
        totals = totals if settings.per_tensor else join(totals)
        totals = (totals if settings.largest else totals.sqrt()).abs()  # a NaN may have a sign
        _flag_non_finite(operands[-1].copy_(totals), scalars)

    return kernel


def plan_histories(job: jobs.HistoryJob) -> Kernel:
    most_recent = job.settings.most_recent

    def kernel(operands: Sequence[Any], addresses: Addresses) -> None:
        items, scalars = _unpack(job, operands)
        for item in items:
            history, scale = item["histories"], item["scales"]
            is_used = history[0] != 0
            amax = history[0] if most_recent else history.where(~history.isnan(), 0).max()
            quotient = scaling.divide(scalars["limit"], amax)
            quotient = quotient.clamp(max=torch.finfo(torch.float32).max)
            scale.copy_(torch.where(is_used & amax.isfinite() & (amax > 0), quotient, scale))
            rotated = history.roll(-1)
            rotated[0].zero_()
            history.copy_(torch.where(is_used, rotated, history))

    return kernel


def _load_weight(param: torch.Tensor, master: torch.Tensor, follow_param: bool) -> torch.Tensor:
    """The fp32 weight that a parameter and its master or remainder stand for."""
    if master.dtype == torch.int16:
        high = param.view(torch.int16).int()
        # Below zero and above Inf lies NaN. Only a write to the parameter leaves such a remainder.
        remainder = master.where(high & 0x7FFF != 0, master.clamp(min=0))
        remainder = remainder.where(high & 0x7FFF != 0x7F80, remainder.clamp(max=0))
        return ((high << 16) + remainder).view(torch.float32)
    if not follow_param:
        return master.float()
    stored, wide = master.to(param.dtype).float(), param.float()
    return master.float().where(stored.view(torch.int32) == wide.view(torch.int32), wide)


def _noise(job: jobs.AnyJob, param: torch.Tensor, start: int, step: float) -> _Tensors:
    """16 bits for each element of the lists that are rounded stochastically. Those of the first
    moment, the second and the parameter are pairwise independent."""
    seed = torch.tensor(int(step), device=param.device)
    halves = philox.noise(seed, param.numel(), 2, jobs.UPDATE_STREAM, 2 * start).unbind(1)
    low, high = (half.contiguous().as_strided(param.shape, param.stride()) for half in halves)
    noise = {"params": low ^ high} if job.settings.stochastic_params else {}
    if job.settings.stochastic_moments:
        noise |= dict.fromkeys(("exp_avgs", "momentum_buffers"), low)
        noise |= dict.fromkeys(("exp_avg_sqs", "max_exp_avg_sqs"), high)
    return noise


def _store(target: torch.Tensor, values: torch.Tensor, noise: torch.Tensor | None) -> None:
    if noise is not None and target.dtype == torch.bfloat16:
        bits = (values.view(torch.int32) + noise) & -0x10000
        values = values.where(values.isnan(), bits.view(torch.float32))
    target.copy_(values)


def _store_weight(chunk: _Tensors, weight: torch.Tensor, noise: torch.Tensor | None) -> None:
    master = chunk.get("masters")
    if master is None:
        _store(chunk["params"], weight, noise)
    elif master.dtype == torch.int16:
        bits = weight.view(torch.int32).masked_fill(weight.isnan(), 0x7FC00000)
        master.copy_(bits)
        chunk["params"].view(torch.int16).copy_((bits + 0x8000) >> 16)
    else:
        chunk["params"].copy_(weight)
        master.copy_(weight)


#: Takes a chunk's state, weight and gradient. Gives the direction of descent and the new moments.
_Descent = tuple[torch.Tensor, _Tensors]
_Rule = Callable[[_Tensors, torch.Tensor, torch.Tensor, _Scalars], _Descent]


def _plan_update(job: jobs.AdamJob | jobs.SgdJob, rule: _Rule) -> Kernel:
    settings = job.settings

    def kernel(operands: Sequence[Any], addresses: Addresses) -> None:
        items, scalars = _unpack(job, operands)
        if scalars.get("skip"):
            return
        factor = -1.0 if settings.maximize else 1.0
        if "grad_norm" in scalars:
            ratio = scalars["max_grad_norm"] / _fp32(scalars["grad_norm"] + jobs.CLIP_EPSILON)
            factor *= 1.0 if ratio > 1 else _fp32(ratio)
        for item in items:
            if "steps" in item:
                step = float(item.pop("steps").add_(1))
                scalars |= {"step": step, "first_run": step == 1}
            for number, chunk in enumerate(_chunks(item)):
                param, g, noise = chunk["params"], chunk["grads"].float(), {}
                p = _load_weight(param, chunk.get("masters", param), settings.follow_params)
                g = g / scalars["grad_scale"] if "grad_scale" in scalars else g
                direction, moments = rule(chunk, p, g if factor == 1 else g * factor, scalars)
                if settings.stochastic_moments or settings.stochastic_params:
                    noise = _noise(job, param, number * _CHUNK, scalars["step"])
                for name, moment in moments.items():
                    _store(chunk[name], moment, noise.get(name))
                _store_weight(chunk, p.sub_(direction, alpha=scalars["lr"]), noise.get("params"))

    return kernel


def plan_adam(job: jobs.AdamJob) -> Kernel:
    settings = job.settings

    def rule(chunk: _Tensors, p: torch.Tensor, g: torch.Tensor, scalars: _Scalars) -> _Descent:
        beta1, beta2, decay = scalars["beta1"], scalars["beta2"], scalars["weight_decay"]
        if decay and not settings.decoupled_weight_decay:
            g = g.add(p, alpha=decay)
        m = (g * (1 - beta1)).add_(chunk["exp_avgs"].float(), alpha=beta1)
        v = (g * (1 - beta2)).mul_(g).add_(chunk["exp_avg_sqs"].float(), alpha=beta2)
        moments = {"exp_avgs": m, "exp_avg_sqs": v}
        if "max_exp_avg_sqs" in chunk:
            v = moments["max_exp_avg_sqs"] = v.maximum(chunk["max_exp_avg_sqs"])
        step = scalars["step"]
        c1, c2 = (1 - beta**step if settings.bias_correction else 1 for beta in (beta1, beta2))
        u = (m / c1).div_((v / c2).sqrt_().add_(scalars["eps"]))
        return u.add_(p, alpha=decay) if decay and settings.decoupled_weight_decay else u, moments

    return _plan_update(job, rule)


def plan_sgd(job: jobs.SgdJob) -> Kernel:
    def rule(chunk: _Tensors, p: torch.Tensor, g: torch.Tensor, scalars: _Scalars) -> _Descent:
        momentum, decay, moments = scalars["momentum"], scalars["weight_decay"], {}
        if decay and not job.settings.wd_after_momentum:
            g = g.add(p, alpha=decay)
        if (stored := chunk.get("momentum_buffers")) is not None:
            buffer = g
            if not scalars.get("first_run"):
                buffer = (g * (1 - scalars["dampening"])).add_(stored.float(), alpha=momentum)
            moments["momentum_buffers"] = buffer
            g = g.add(buffer, alpha=momentum) if job.settings.nesterov else buffer
        return g.add(p, alpha=decay) if decay and job.settings.wd_after_momentum else g, moments

    return _plan_update(job, rule)

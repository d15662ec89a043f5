"""The kernel of each multi-tensor job, from the backend of its device."""

import torch

from ... import forks, reference
from ...jobs import Kernel
from ...jobs.multi_tensor import AdamJob, HistoryJob, NormJob, ScaleJob, SgdJob
from ..planning import backends


def plan_scale(job: ScaleJob, device: torch.device) -> Kernel:
    if arch := backends.choose(device).arch:
        from ...gpu.multi_tensor import scale

        return scale.plan_scale(job, device, arch)
    if backends.choose(device).is_numba:
        with forks.postponed:
            from ...cpu.multi_tensor import scale as on_cpu

            return on_cpu.plan_scale(job)
    return reference.plan_scale(job)


def plan_norm(job: NormJob, device: torch.device) -> Kernel:
    if arch := backends.choose(device).arch:
        from ...gpu.multi_tensor import norms

        return norms.plan_norm(job, device, arch)
    if backends.choose(device).is_numba:
        with forks.postponed:
            from ...cpu.multi_tensor import norms as on_cpu

            return on_cpu.plan_norm(job)
    return reference.plan_norm(job)


def plan_adam(job: AdamJob, device: torch.device) -> Kernel:
    if arch := backends.choose(device).arch:
        from ...gpu.multi_tensor import adam

        return adam.plan_adam(job, device, arch)
    if backends.choose(device).is_numba:
        with forks.postponed:
            from ...cpu.multi_tensor import adam as on_cpu

            return on_cpu.plan_adam(job)
    return reference.plan_adam(job)


def plan_sgd(job: SgdJob, device: torch.device) -> Kernel:
    if arch := backends.choose(device).arch:
        from ...gpu.multi_tensor import sgd

        return sgd.plan_sgd(job, device, arch)
    if backends.choose(device).is_numba:
        with forks.postponed:
            from ...cpu.multi_tensor import sgd as on_cpu

            return on_cpu.plan_sgd(job)
    return reference.plan_sgd(job)


def plan_histories(job: HistoryJob, device: torch.device) -> Kernel:
    if arch := backends.choose(device).arch:
        from ...gpu.multi_tensor import histories

        return histories.plan_histories(job, device, arch)
    return reference.plan_histories(job)

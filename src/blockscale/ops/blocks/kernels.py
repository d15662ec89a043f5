"""The kernel of each job of a block, from the backend of its device."""

import torch

from ... import forks, reference
from ...jobs import Kernel
from ...jobs.blocks import ChoicesJob, NormGradientJob, RotationJob, SplitJob
from ...jobs.casts import FusedJob
from ..casts.kernels import plan_fused
from ..planning import backends


def plan_norm(job: FusedJob, device: torch.device) -> Kernel:
    """For an RMS norm that writes its values and `rstd`, and nothing else."""
    if backends.choose(device).is_numba and not job.is_empty:
        with forks.postponed:
            from ...cpu import norm

            return norm.plan_norm(job)
    return plan_fused(job, device)


def plan_norm_gradients(job: NormGradientJob, device: torch.device) -> Kernel | None:
    if not (job.needs_dx or job.needs_dw):
        return None
    # Without rows there is still dw to zero.
    if (arch := backends.choose(device).arch) and job.rows and job.columns:
        from ...gpu.blocks import norm

        return norm.plan_norm_gradients(job, device, arch)
    return reference.plan_norm_gradients(job)


def plan_rotation(job: RotationJob, device: torch.device) -> Kernel | None:
    if job.is_empty:
        return None
    backend = backends.choose(device)
    if backend.arch:
        from ...gpu.blocks import rotary as on_gpu

        return on_gpu.plan_rotation(job, device, backend.arch)
    if backend.is_numba:
        with forks.postponed:
            from ...cpu import rotary as on_cpu

            return on_cpu.plan_rotation(job)
    return reference.plan_rotation(job)


def plan_split(job: SplitJob, device: torch.device) -> Kernel:
    if (arch := backends.choose(device).arch) and job.rows and all(job.widths):
        from ...gpu.blocks import split

        if len(job.widths) <= len(split.PARTS):
            return split.plan_split(job, device, arch)
    return reference.plan_split(job)


def plan_choices(job: ChoicesJob, device: torch.device) -> Kernel:
    if (arch := backends.choose(device).arch) and not job.is_empty:
        from ...gpu.blocks import choices

        return choices.plan_choices(job, device, arch)
    return reference.plan_choices(job)

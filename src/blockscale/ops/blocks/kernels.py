"""The kernel of each job of a block, from the backend of its device."""

import torch

from ... import reference
from ...jobs import Kernel
from ...jobs.blocks import NormGradientJob, RotationJob, SplitJob
from ..planning import backends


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
    if arch := backends.choose(device).arch:
        from ...gpu.blocks import rotary

        return rotary.plan_rotation(job, device, arch)
    return reference.plan_rotation(job)


def plan_split(job: SplitJob, device: torch.device) -> Kernel:
    if (arch := backends.choose(device).arch) and job.rows and all(job.widths):
        from ...gpu.blocks import split

        if len(job.widths) <= len(split.PARTS):
            return split.plan_split(job, device, arch)
    return reference.plan_split(job)

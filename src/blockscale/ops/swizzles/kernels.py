"""The kernel of each swizzle job, from the backend of its device."""

import torch

from ... import forks, reference
from ...jobs import Kernel
from ...jobs.swizzles import SwizzleJob, SwizzleListJob
from ..planning import backends


def plan_swizzle(job: SwizzleJob, device: torch.device) -> Kernel | None:
    if job.is_empty:
        return None
    if arch := backends.choose(device).arch:
        from ...gpu.swizzles import swizzle

        return swizzle.plan_swizzle(job, device, arch)
    if backends.choose(device).is_numba:
        with forks.postponed:
            from ...cpu import swizzle as on_cpu

            return on_cpu.plan_swizzle(job)
    return reference.plan_swizzle(job)


def plan_swizzle_list(job: SwizzleListJob, device: torch.device) -> Kernel | None:
    if job.is_empty:
        return None
    if arch := backends.choose(device).arch:
        from ...gpu.swizzles import swizzle

        return swizzle.plan_swizzle_list(job, device, arch)
    if backends.choose(device).is_numba:
        with forks.postponed:
            from ...cpu import swizzle as on_cpu

            return on_cpu.plan_swizzle_list(job)
    return reference.plan_swizzle_list(job)

"""The reference's kernels whose results must not depend on `torch.set_flush_denormal`."""

from collections.abc import Sequence
from typing import Any

import torch

from .. import reference
from ..jobs import Addresses, Kernel
from ..jobs.casts import FusedJob
from ..jobs.multi_tensor import ScaleJob
from .runtime import subnormals


def plan_fused(job: FusedJob) -> Kernel:
    compute = reference.plan_fused(job)

    def kernel(tensors: Sequence[torch.Tensor], addresses: Addresses) -> None:
        if subnormals.flushed_by_torch(job.rows * job.columns):
            # Not in serial chunks: the last bit of a sum or a sigmoid depends on where they end.
            subnormals.keep_in_new_thread(compute, tensors, addresses)
        else:
            compute(tensors, addresses)

    return kernel


def plan_scale(job: ScaleJob) -> Kernel:
    parallel, largest = reference.plan_scale(job), max(job.sizes, default=0)
    serial = reference.plan_scale(job, subnormals.SERIAL_ELEMENTS)

    def kernel(operands: Sequence[Any], addresses: Addresses) -> None:
        if subnormals.flushed_by_torch(largest):
            subnormals.keep(serial, operands, addresses)
        else:
            parallel(operands, addresses)

    return kernel

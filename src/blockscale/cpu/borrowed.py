"""The reference's kernels whose results must not depend on `torch.set_flush_denormal`."""

from collections.abc import Sequence

import torch

from .. import reference
from ..jobs import Addresses, Kernel
from ..jobs.casts import FusedJob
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

"""The kernel of a job that reads a matrix, with a pass for the maxima where a cast needs one."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..jobs import Addresses, Kernel, MatrixJob, QuantizeJob
from . import backends


def kernel_or_none(job: MatrixJob, device: torch.device) -> Kernel | None:
    if job.is_empty:
        return _without_elements(job)
    first = job.amax_pass() if isinstance(job, QuantizeJob) else None
    if first is None:
        return backends.kernel_for(job, device)
    assert isinstance(job, QuantizeJob)
    find, cast = backends.kernel_for(first, device), backends.kernel_for(job.after(first), device)
    sizes = first.sizes

    def kernel(tensors: Sequence[torch.Tensor], addresses: Addresses) -> None:
        maxima = torch.empty(sum(sizes), dtype=torch.float32, device=device)
        find((tensors[0], maxima), [addresses[0], maxima.data_ptr()])
        parts = maxima.split_with_sizes(sizes) if len(sizes) > 1 else (maxima,)
        cast((*tensors, *parts), [*addresses, *(part.data_ptr() for part in parts)])

    return kernel


def _without_elements(job: MatrixJob) -> Kernel | None:
    """An empty tensor still has a maximum, and the scales of whole tensors and rows."""
    from .. import reference

    if not isinstance(job, QuantizeJob):
        return reference.plan_amax(job)  # type: ignore[arg-type]
    if job.format.takes_amax or not job.format.block_length:
        return reference.plan_quantize(job)
    return None

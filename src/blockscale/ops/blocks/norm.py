"""The RMS norm of a matrix and its gradients, as bound functions that allocate their results.

They look nothing up and check only addresses, so their tensors must be as the plan was told.
"""

from collections.abc import Callable

import torch

from ...jobs.blocks import NormGradientJob
from ...jobs.casts import Function, FusedJob, Inputs, Rows
from ...memory import allocator
from ..casts.fused import NO_CASTS
from ..planning.plans import Plan
from . import kernels

Gradients = tuple[torch.Tensor | None, torch.Tensor | None]
#: Takes x and any weight, and gives the contiguous result and `rstd`.
Norm = Callable[[torch.Tensor, torch.Tensor | None], tuple[torch.Tensor, torch.Tensor]]
#: Takes the result's gradient, x, any weight and `rstd`, and gives dx and dw where they are needed.
NormGradients = Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None, torch.Tensor], Gradients]


def plan_norm(
    shape: tuple[int, int], inputs: Inputs[Rows], eps: float, device: torch.device
) -> Norm:
    """Any weight is contiguous, and has x's dtype or fp32."""
    dtype, function = inputs.x.dtype, Function("rms_norm", eps, values=True, statistics=True)
    matrix = dtype, *shape, inputs.x.stride, 1
    job = FusedJob(*matrix, *NO_CASTS, function=function, inputs=inputs)
    run = Plan(kernels.plan_norm, job, device).run
    new_y = allocator(shape, (shape[1], 1), dtype, device)
    new_rstd = allocator(shape[:1], (1,), torch.float32, device)

    def norm(x: torch.Tensor, weight: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
        y, rstd = new_y(), new_rstd()
        run((x, y, rstd) if weight is None else (x, weight, y, rstd))
        return y, rstd

    return norm


def plan_norm_gradients(job: NormGradientJob, device: torch.device) -> NormGradients:
    new_dx = new_dw = None
    if job.needs_dx:
        new_dx = allocator((job.rows, job.columns), (job.columns, 1), job.dtype, device)
    if job.needs_dw:
        if job.weight_dtype is None:
            raise ValueError("needs_dw is set for a norm that has no weight")
        new_dw = allocator((job.columns,), (1,), job.weight_dtype, device)
    run = Plan(kernels.plan_norm_gradients, job, device).run

    def gradients(
        grad: torch.Tensor, x: torch.Tensor, weight: torch.Tensor | None, rstd: torch.Tensor
    ) -> Gradients:
        dx = None if new_dx is None else new_dx()
        dw = None if new_dw is None else new_dw()
        run([tensor for tensor in (grad, x, rstd, weight, dx, dw) if tensor is not None])
        return dx, dw

    return gradients

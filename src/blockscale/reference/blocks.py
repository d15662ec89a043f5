"""The RMS norm's gradients and the rotary embedding, in fp32, and the split of a GEMM's result."""

from collections.abc import Sequence

import torch

from ..jobs import Addresses, Kernel
from ..jobs.blocks import NormGradientJob, RotationJob, SplitJob


def plan_norm_gradients(job: NormGradientJob) -> Kernel:
    def run(tensors: Sequence[torch.Tensor], addresses: Addresses) -> None:
        named = {name: tensor.data for name, tensor in zip(job.names, tensors, strict=True)}
        grad, rstd = named["grad"].float(), named["rstd"].unsqueeze(1)
        unit = named["x"] * rstd
        if job.needs_dw:
            named["dw"].copy_((grad * unit).sum(0))
        if job.needs_dx:
            grad = grad if job.weight_dtype is None else grad * named["weight"]
            named["dx"].copy_((grad - unit * (grad * unit).mean(1, keepdim=True)) * rstd)

    return run


def plan_rotation(job: RotationJob) -> Kernel:
    half, end = job.rotated // 2, job.rotated
    a = ..., slice(0, end, 2) if job.interleaved else slice(0, half)
    b = ..., slice(1, end, 2) if job.interleaved else slice(half, end)

    def run(tensors: Sequence[torch.Tensor], addresses: Addresses) -> None:
        q, k, cos, sin, q_out, k_out = (tensor.data for tensor in tensors)
        cos, sin = cos.float().unsqueeze(1), sin.float().unsqueeze(1)
        b_to_a, a_to_b = (sin[b], -sin[a]) if job.transposed else (-sin[a], sin[b])
        for x, out in ((q, q_out), (k, k_out)):
            out[a] = x[a] * cos[a] + x[b] * b_to_a
            out[b] = x[b] * cos[b] + x[a] * a_to_b
            out[..., end:] = x[..., end:]

    return run


def plan_split(job: SplitJob) -> Kernel:
    def run(tensors: Sequence[torch.Tensor], addresses: Addresses) -> None:
        whole, *parts = (tensor.data for tensor in tensors)
        for part, columns in zip(parts, whole.split_with_sizes(job.widths, -1), strict=True):
            part.copy_(columns.view(part.shape))

    return run

"""Runs jobs with the reference functions."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..jobs import Addresses, DequantizeJob, Kernel, QuantizeJob, SwizzleJob, SwizzleListJob
from ..layouts import buffer_specs
from .casts import dequantize, quantize
from .swizzle import swizzle, swizzle_groups, unswizzle, unswizzle_groups


def plan_quantize(job: QuantizeJob) -> Kernel:
    def run(tensors: Sequence[torch.Tensor], addresses: Addresses) -> None:
        matrix = tensors[0].detach().reshape(job.rows, job.columns)
        values = []
        for result in job.results:
            source, axis = (
                (matrix.T, 1 - result.axis) if result.transposed else (matrix, result.axis)
            )
            codes, scales = quantize(source, job.format, axis)
            if result.layout is None:
                values.append(dequantize(codes, scales, job.format, axis, job.dtype))
            else:
                values += codes, swizzle(scales, axis) if result.layout == "swizzled" else scales

        for buffer, value in zip(tensors[1:], values, strict=False):
            value = value.view(buffer.shape)
            if job.skip_dtype is not None:
                value = torch.where(tensors[-1].reshape(()) != 0, buffer, value)
            buffer.data.copy_(value)  # `.data`: versions and inference mode are the caller's

    return run


def plan_dequantize(job: DequantizeJob) -> Kernel:
    shape, axis = (job.rows, job.columns), job.blocking.axis
    linear = buffer_specs(job.format, shape, "rowwise" if axis else "columnwise", "linear")

    def run(tensors: Sequence[torch.Tensor], addresses: Addresses) -> None:
        codes, scales, out = tensors
        if job.blocking.layout == "swizzled":
            scales = unswizzle(scales, linear["scales"].shape, axis)
        values = dequantize(codes.view(shape), scales, job.format, axis, job.dtype)
        out.data.copy_(values.view(out.shape))

    return run


def _reorder(job: SwizzleJob, source: torch.Tensor, *sizes: torch.Tensor) -> torch.Tensor:
    source = source.detach().view(torch.uint8)
    if job.inverse:
        backward = unswizzle_groups if sizes else unswizzle
        return backward(source, job.shape, job.axis, *sizes)
    forward = swizzle_groups if sizes else swizzle
    return forward(source, job.axis, *sizes)


def plan_swizzle(job: SwizzleJob) -> Kernel:
    def run(tensors: Sequence[torch.Tensor], addresses: Addresses) -> None:
        source, out, *sizes = tensors
        out.data.view(torch.uint8).copy_(_reorder(job, source, *sizes))

    return run


def plan_swizzle_list(job: SwizzleListJob) -> Kernel:
    singles = [SwizzleJob(lines, job.axis, job.inverse) for lines in job.items]

    def run(tensors: Sequence[torch.Tensor], addresses: Addresses) -> None:
        for index, single in enumerate(singles):
            result = _reorder(single, tensors[index])
            if job.offsets is None:
                out = tensors[len(singles) + index].data.view(torch.uint8)
            else:
                out = tensors[-1].data.narrow(0, job.offsets[index], result.numel())
            out.view(result.shape).copy_(result)

    return run

"""Runs jobs with the reference functions."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..jobs import DequantizeJob, Kernel, QuantizeJob
from ..layouts import buffer_specs
from .casts import dequantize, quantize
from .swizzle import swizzle, unswizzle


def plan_quantize(job: QuantizeJob) -> Kernel:
    def run(tensors: Sequence[torch.Tensor], addresses: list[int]) -> None:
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

    def run(tensors: Sequence[torch.Tensor], addresses: list[int]) -> None:
        codes, scales, out = tensors
        if job.blocking.layout == "swizzled":
            scales = unswizzle(scales, linear["scales"].shape, axis)
        values = dequantize(codes.view(shape), scales, job.format, axis, job.dtype)
        out.data.copy_(values.view(out.shape))

    return run

"""Runs jobs with the reference functions."""

from collections.abc import Sequence

import torch

from ..jobs import Addresses, Kernel
from ..jobs.casts import AmaxJob, DequantizeJob, Options, QuantizeJob
from ..jobs.swizzles import SwizzleJob, SwizzleListJob
from ..layouts import buffer_specs
from . import codec, philox
from .casts import dequantize, find_amax, quantize
from .swizzle import swizzle, swizzle_groups, unswizzle, unswizzle_groups


def plan_amax(job: AmaxJob) -> Kernel:
    def run(tensors: Sequence[torch.Tensor], addresses: Addresses) -> None:
        matrix, out = tensors[0].detach().reshape(job.rows, job.columns), tensors[1]
        maxima = [
            find_amax(matrix, r.axis, r.hadamard, job.per_line).flatten() for r in job.results
        ]
        out.data.copy_(torch.cat(maxima).view(out.shape))

    return run


def _result(
    job: QuantizeJob, number: int, matrix: torch.Tensor, options: Options[torch.Tensor]
) -> list[torch.Tensor]:
    """What the buffers of one result must hold."""
    result = job.results[number]
    source, axis = (matrix.T, 1 - result.axis) if result.transposed else (matrix, result.axis)
    rows, columns = source.shape
    noise = None
    if options.seed is not None:
        noise = philox.noise(options.seed, rows, columns, number, job.noise_start)
    parts = quantize(
        source,
        job.format,
        axis,
        transform=result.hadamard,
        amax=options.second_amax if number and options.second_amax is not None else options.amax,
        scale=options.scale,
        noise=noise,
        importance=options.importance,
        min_amax=options.min_amax,
    )
    if result.layout is None:
        return [dequantize(parts, job.format, axis, job.dtype, result.hadamard)]
    scales = swizzle(parts[1], axis) if result.layout == "swizzled" else parts[1]
    return [codec.pack(parts[0], job.format.element), scales, *parts[2:]]


def plan_quantize(job: QuantizeJob) -> Kernel:
    def run(tensors: Sequence[torch.Tensor], addresses: Addresses) -> None:
        matrix = tensors[0].detach().reshape(job.rows, job.columns)
        buffers, options = list(tensors[1 : job.options_start]), job.options_of(tensors)
        values = [
            v for number in range(len(job.results)) for v in _result(job, number, matrix, options)
        ]
        if options.amax_out is not None:
            buffers.append(options.amax_out)
            values.append(torch.maximum(options.amax_out.detach(), find_amax(matrix)))

        for buffer, value in zip(buffers, values, strict=True):
            value = value.view(buffer.shape)
            if options.skip is not None:
                value = torch.where(options.skip.reshape(()) != 0, buffer.detach(), value)
            buffer.data.copy_(value)  # `.data`: versions and inference mode are the caller's

    return run


def plan_dequantize(job: DequantizeJob) -> Kernel:
    shape, axis = (job.rows, job.columns), job.blocking.axis
    linear = buffer_specs(job.format, shape, axis, "linear")

    def run(tensors: Sequence[torch.Tensor], addresses: Addresses) -> None:
        data, scales, *tensor_scale, out = tensors
        if job.blocking.layout == "swizzled":
            scales = unswizzle(scales, linear["scales"].shape, axis)
        codes = codec.unpack(data.view(linear["data"].shape), job.format.element, job.columns)
        parts = codes, scales, *tensor_scale
        values = dequantize(parts, job.format, axis, job.dtype, job.blocking.hadamard)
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

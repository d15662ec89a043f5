"""The kernel of each product, from the backend of its device."""

import functools
from collections.abc import Sequence

import torch

from ... import forks, reference
from ...jobs import Kernel
from ...jobs.gemm import (
    MOST_STACKED,
    Bias,
    Buffers,
    Direct,
    MatmulJob,
    PackedJob,
    PackedProduct,
    PackedProducts,
    Product,
)
from ...layouts import contiguous_strides
from ...memory import Allocator, allocator
from ..planning import backends, plans
from . import decoded, emulated, native, paths


def plan_matmul(job: MatmulJob, device: torch.device) -> Product:
    if _is_trivial(job, device):
        return functools.partial(_bias_alone, job.shape, job.dtype, device)
    # Only on request: a GPU that none of our kernels serve still has torch's bf16 GEMM.
    if paths.is_reference_forced():
        return reference.plan_matmul(job)
    if gpu := _native_gpu(job, device):
        return native.plan_matmul(job, device, gpu.takes_tensor_scales)
    return emulated.plan_matmul(job, device, backends.choose(device).arch)


def plan_direct(job: MatmulJob, device: torch.device, a: Buffers, b: Buffers) -> Direct | None:
    """`a` and `b` are the usual buffers, on meta. Only Triton's casts, which go by addresses alone,
    can fill others."""
    gpu = _native_gpu(job, device)
    if gpu is None or 0 in (*job.shape, job.depth) or not backends.choose(device).arch:
        return None
    return native.plan_direct(job, device, gpu.takes_tensor_scales, a, b)


def plan_packed(job: PackedJob, device: torch.device) -> PackedProduct:
    if _is_trivial(job, device):
        return functools.partial(_bias_alone, job.result_shape, job.dtype, device)
    if paths.is_reference_forced():
        return reference.plan_packed(job)
    if not _takes_the_kernel(job, device):
        return decoded.plan_packed(job, device)
    run, new = plans.Plan(_packed_kernel, (job,), device).run, _result_allocator(job, device)

    def product(x: torch.Tensor, weight: Buffers, bias: Bias) -> torch.Tensor:
        y = new()
        run((x, *weight, y) if bias is None else (x, *weight, bias, y))
        return y

    return product


def plan_packed_stack(jobs: Sequence[PackedJob], device: torch.device) -> PackedProducts:
    """For any jobs that have the same input. A GPU serves those that are alike in one launch."""
    is_alike = len({job.facts_of_a_stack for job in jobs}) == 1 and len(jobs) <= MOST_STACKED
    takes_all = all(not _is_trivial(job, device) and _takes_the_kernel(job, device) for job in jobs)
    if not (is_alike and takes_all and backends.choose(device).arch):
        products = [plan_packed(job, device) for job in jobs]
        return lambda x, weights, biases: [
            product(x, weight, bias)
            for product, weight, bias in zip(products, weights, biases, strict=True)
        ]
    run = plans.Plan(_packed_kernel, jobs, device).run
    allocators = [_result_allocator(job, device) for job in jobs]

    def multiply(
        x: torch.Tensor, weights: Sequence[Buffers], biases: Sequence[Bias]
    ) -> list[torch.Tensor]:
        tensors, results = [x], [new() for new in allocators]
        for weight, bias, y in zip(weights, biases, results, strict=True):
            tensors += (*weight, y) if bias is None else (*weight, bias, y)
        run(tensors)
        return results

    return multiply


def _is_trivial(job: MatmulJob | PackedJob, device: torch.device) -> bool:
    return 0 in (*job.shape, job.depth) or device.type == "meta"


def _takes_the_kernel(job: PackedJob, device: torch.device) -> bool:
    weight = paths.Packed(job.weight.format, job.weight.rows, job.depth, job.hadamard)
    return paths.choose_packed(job.tokens, job.input_dtype, weight, device).native


def _result_allocator(job: PackedJob, device: torch.device) -> Allocator:
    return allocator(job.result_shape, contiguous_strides(job.result_shape), job.dtype, device)


def _packed_kernel(jobs: Sequence[PackedJob], device: torch.device) -> Kernel:
    """For jobs that `choose_packed` gives to the device's backend. A CPU takes one at a time."""
    if arch := backends.choose(device).arch:
        from ...gpu.gemm import packed as on_gpu

        return on_gpu.plan_packed(jobs, device, arch)
    with forks.postponed:
        from ...cpu import gemm as on_cpu

        return on_cpu.plan_packed(*jobs)


def _native_gpu(job: MatmulJob, device: torch.device) -> paths.Gpu | None:
    """The device, if it has a GEMM for the job."""
    # A bias of another dtype is added to an fp32 result, which not every GEMM can write.
    written = job.dtype if job.bias_dtype in (None, job.dtype) else torch.float32
    gpu = paths.gpu_of(device)
    return gpu if paths.choose(job.a.format, job.b.format, written, gpu).native else None


def _bias_alone(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    a: object,
    b: Buffers,
    bias: Bias,
) -> torch.Tensor:
    result = torch.zeros(shape, dtype=dtype, device=device)
    return result if bias is None else result.copy_(bias.detach())

"""The kernel of each product, from the backend of its device."""

import functools
from collections.abc import Sequence

import torch

from ... import forks, reference
from ...jobs import Kernel
from ...jobs.gemm import (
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
from ...memory import allocator
from ..planning import backends, plans
from . import decoded, emulated, native, paths


def plan_matmul(job: MatmulJob, device: torch.device) -> Product:
    if 0 in (*job.shape, job.depth) or device.type == "meta":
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
    if 0 in (*job.shape, job.depth) or device.type == "meta":
        return functools.partial(_bias_alone, job.result_shape, job.dtype, device)
    if paths.is_reference_forced():
        return reference.plan_packed(job)
    elements = job.weight.rows * job.depth
    if not paths.choose_packed(job.tokens, job.input_dtype, elements, job.hadamard, device).native:
        return decoded.plan_packed(job, device)
    run = plans.Plan(_packed_kernel, job, device).run
    new = allocator(job.result_shape, contiguous_strides(job.result_shape), job.dtype, device)

    def product(x: torch.Tensor, weight: Buffers, bias: Bias) -> torch.Tensor:
        y = new()
        run((x, *weight, y) if bias is None else (x, *weight, bias, y))
        return y

    return product


def plan_packed_stack(jobs: Sequence[PackedJob], device: torch.device) -> PackedProducts:
    """For any jobs that have the same input."""
    products = [plan_packed(job, device) for job in jobs]
    return lambda x, weights, biases: [
        product(x, weight, bias)
        for product, weight, bias in zip(products, weights, biases, strict=True)
    ]


def _packed_kernel(job: PackedJob, device: torch.device) -> Kernel:
    """For a job that `choose_packed` gives to a kernel of the device's backend."""
    with forks.postponed:
        from ...cpu import gemm as on_cpu

        return on_cpu.plan_packed(job)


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

"""The kernel of each product, from the backend of its device."""

import functools

import torch

from ... import reference
from ...jobs.gemm import Bias, Buffers, Direct, MatmulJob, Product
from ..planning import backends
from . import emulated, native, paths


def plan_matmul(job: MatmulJob, device: torch.device) -> Product:
    if 0 in (*job.shape, job.depth) or device.type == "meta":
        return functools.partial(_bias_alone, job, device)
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


def _native_gpu(job: MatmulJob, device: torch.device) -> paths.Gpu | None:
    """The device, if it has a GEMM for the job."""
    # A bias of another dtype is added to an fp32 result, which not every GEMM can write.
    written = job.dtype if job.bias_dtype in (None, job.dtype) else torch.float32
    gpu = paths.gpu_of(device)
    return gpu if paths.choose(job.a.format, job.b.format, written, gpu).native else None


def _bias_alone(
    job: MatmulJob, device: torch.device, a: Buffers, b: Buffers, bias: Bias
) -> torch.Tensor:
    result = torch.zeros(job.shape, dtype=job.dtype, device=device)
    return result if bias is None else result.copy_(bias)

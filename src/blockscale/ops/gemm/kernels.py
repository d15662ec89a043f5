"""The kernel of each product, from the backend of its device."""

import functools

import torch

from ... import reference
from ...jobs.gemm import Bias, Buffers, MatmulJob, Product
from ..planning import backends
from . import emulated, native, paths


def plan_matmul(job: MatmulJob, device: torch.device) -> Product:
    if 0 in (*job.shape, job.depth) or device.type == "meta":
        return functools.partial(_bias_alone, job, device)
    # Only on request: a GPU that none of our kernels serve still has torch's bf16 GEMM.
    if paths.is_reference_forced():
        return reference.plan_matmul(job)
    # A bias of another dtype is added to an fp32 result, which not every GEMM can write.
    written = job.dtype if job.bias_dtype in (None, job.dtype) else torch.float32
    gpu = paths.gpu_of(device)
    if gpu is not None and paths.choose(job.a.format, job.b.format, written, gpu).native:
        return native.plan_matmul(job, device, gpu.takes_tensor_scales)
    return emulated.plan_matmul(job, device, backends.choose(device).arch)


def _bias_alone(
    job: MatmulJob, device: torch.device, a: Buffers, b: Buffers, bias: Bias
) -> torch.Tensor:
    result = torch.zeros(job.shape, dtype=job.dtype, device=device)
    return result if bias is None else result.copy_(bias)

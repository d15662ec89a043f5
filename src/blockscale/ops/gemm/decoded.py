"""Plain tokens times a packed weight, by a decode of the whole weight and torch's GEMM.

Every product has `out=`, which keeps autocast from lowering its precision.
"""

import torch

from ...jobs.gemm import Bias, Buffers, PackedJob, PackedProduct, as_floats
from ...layouts import contiguous_strides
from ...memory import allocator
from ...torch_private import alias
from ..casts.kernels import plan_dequantize
from ..planning import plans
from .emulated import plan_decode
from .finish import plan_finish


def plan_packed(job: PackedJob, device: torch.device) -> PackedProduct:
    is_one_dtype = job.input_dtype == job.dtype and job.bias_dtype in (None, job.dtype)
    # A weight need not lie in fp16's range, even if the tokens and the result do.
    holds_weight = job.dtype != torch.float16 or job.is_from_fp16
    # cuBLAS's kernels for unaligned rows round the sums before they add a bias.
    is_unaligned = device.type == "cuda" and (job.depth | job.weight.rows) % 8 != 0
    rounds_once = job.bias_dtype is None or not is_unaligned
    plan = _in_one_dtype if is_one_dtype and holds_weight and rounds_once else _with_fp32_sums
    multiply, depth = plan(job, device), job.depth
    as_matrix = (job.tokens, depth), (depth, 1), 0
    as_result = job.result_shape, contiguous_strides(job.result_shape), 0

    def product(x: torch.Tensor, weight: Buffers, bias: Bias) -> torch.Tensor:
        bias = None if bias is None else bias.detach()
        return alias(multiply(alias(x, *as_matrix), as_floats(weight), bias), *as_result)

    return product


def _in_one_dtype(job: PackedJob, device: torch.device) -> PackedProduct:
    """Two kernels and no pass over the result, for which the weight is rounded to that dtype."""
    (_, features), depth = job.shape, job.depth
    decoding = plans.Plan(plan_dequantize, job.decode_job(job.weight, job.dtype), device)
    new_values = allocator((features, depth), (depth, 1), job.dtype, device)
    new_result = allocator(job.shape, (features, 1), job.dtype, device)

    def multiply(x: torch.Tensor, weight: Buffers, bias: Bias) -> torch.Tensor:
        values = new_values()
        decoding.run((*weight, values))
        right = alias(values, (depth, features), (1, depth), 0)
        if bias is None:
            return torch.mm(x, right, out=new_result())
        return torch.addmm(bias, x, right, out=new_result())

    return multiply


def _with_fp32_sums(job: PackedJob, device: torch.device) -> PackedProduct:
    """The outer scales wait for the sums, as in the emulated product."""
    dtype = operand_dtype(job) if device.type == "cuda" else torch.float32
    decode = plan_decode(job, job.weight, dtype, device)
    new_sums = allocator(job.shape, (job.weight.rows, 1), torch.float32, device)
    finish = plan_finish(job, torch.float32, device, applies_outer_scales=True)

    def multiply(x: torch.Tensor, weight: Buffers, bias: Bias) -> torch.Tensor:
        left, right, sums = x.to(dtype), decode(weight).t(), new_sums()
        if dtype == torch.float32:
            torch.mm(left, right, out=sums)
        else:
            torch.mm(left, right, torch.float32, out=sums)
        return finish(sums, (x,), weight, bias)

    return multiply


def operand_dtype(job: PackedJob) -> torch.dtype:
    """Of a GPU's GEMM. Under an outer scale all values are exact in fp16. Other weights need the
    range of bf16, to which fp16 tokens are then rounded."""
    fits_fp16 = job.weight.outer_scale_count and not job.hadamard
    return torch.bfloat16 if job.input_dtype == torch.float16 and not fits_fp16 else job.input_dtype

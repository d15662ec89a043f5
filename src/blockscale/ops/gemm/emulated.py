"""The product on a CPU, and on a GPU without a GEMM for the formats: decode, multiply and scale.

A code times a block's one-byte or power-of-two scale has at most six significant bits, so bf16
holds it exactly. A scale of a whole row or tensor has 24, so it is applied to the result. For a
block's fp32 scale, see `block_scales.py`.
"""

import functools
from collections.abc import Callable

import torch

from ...jobs.casts import present
from ...jobs.gemm import (
    SCALES,
    Bias,
    BlockProductJob,
    Buffers,
    MatmulJob,
    Operand,
    PackedJob,
    Product,
)
from ...memory import allocator
from ...reference.gemm import fp32_gemm
from ..casts.kernels import plan_dequantize
from ..planning import plans
from .block_scales import plan_coarsen
from .finish import FILLS_A_GPU, plan_finish


def plan_matmul(job: MatmulJob, device: torch.device, arch: int | None) -> Product:
    """`arch` is that of the Triton backend, or `None` for another."""
    rows, columns = job.shape
    fits_bf16 = arch is not None or not job.has_fp32_blocks
    in_bf16 = fits_bf16 and device.type == "cuda"
    decoded = torch.bfloat16 if in_bf16 else torch.float32
    has_outer_scales = job.a.outer_scale_count or job.b.outer_scale_count
    can_fuse = job.dtype == decoded == torch.bfloat16 and job.bias_dtype in (None, job.dtype)
    # cuBLAS splits the reduction of a smaller result to fill the GPU, and by default torch lets it
    # add the parts in bf16.
    is_final = can_fuse and not has_outer_scales and rows * columns >= FILLS_A_GPU
    written, fused_bias = (job.dtype, job.bias_dtype) if is_final else (torch.float32, None)
    new_product = allocator(job.shape, (columns, 1), written, device)

    def gemm(left: torch.Tensor, right: torch.Tensor, bias: Bias, out: torch.Tensor) -> None:
        # Every product below has `out=`, which keeps autocast from lowering its precision.
        if not in_bf16:
            fp32_gemm(left, right, out, fits_bf16)
        elif bias is not None:
            torch.addmm(bias, left, right, out=out)
        elif is_final:
            torch.mm(left, right, out=out)
        else:
            torch.mm(left, right, written, out=out)

    operands, coarsen, block_product = [job.a, job.b], None, None
    if arch is not None and job.has_fp32_blocks:
        from ...gpu.gemm.block_product import plan_block_product

        coarsen, operands = plan_coarsen(job, device)
        block_job = BlockProductJob(job.a, job.b, job.depth, fused_bias, written, decoded)
        planner = functools.partial(plan_block_product, arch=arch)
        block_product = plans.Plan(planner, block_job, device)
    decode_a, decode_b = (plan_decode(job, operand, decoded, device) for operand in operands)
    tries_torch = coarsen is None or job.expects_powers_of_two

    def multiply(a: Buffers, b: Buffers, bias: Bias) -> torch.Tensor:
        coarse_a, coarse_b, has_rest = (a, b, None) if coarsen is None else coarsen(a, b)
        left, right, product = decode_a(coarse_a), decode_b(coarse_b), new_product()
        if tries_torch:
            gemm(left, right.t(), bias, product)
        if block_product is not None:
            bias = None if bias is None else bias.resolve_neg().contiguous()
            block_product.run(present((left, right, product, a[SCALES], b[SCALES], bias, has_rest)))
        return product

    if is_final:
        return multiply
    finish = plan_finish(job, written, device, applies_outer_scales=True)
    return lambda a, b, bias: finish(multiply(a, b, None), a, b, bias)


def plan_decode(
    job: MatmulJob | PackedJob, operand: Operand, dtype: torch.dtype, device: torch.device
) -> Callable[[Buffers], torch.Tensor]:
    """The result gives the operand's values without its outer scales."""
    has_outer_scales = bool(operand.outer_scale_count)
    if has_outer_scales and not operand.format.has_tensor_scale:
        operand = operand._replace(scale_strides=(1, 1))  # of the ones that stand in for them
    decoding = plans.Plan(plan_dequantize, job.decode_job(operand, dtype), device)
    new_values = allocator((operand.rows, job.depth), (job.depth, 1), dtype, device)

    def decode(buffers: Buffers) -> torch.Tensor:
        if has_outer_scales:
            *inner, outer_scales = buffers
            buffers = *inner, torch.ones_like(outer_scales)
        values = new_values()
        decoding.run((*buffers, values))
        return values

    return decode

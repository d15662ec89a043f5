"""Products with quantized matrices: decode to fp32, multiply, and scale the sums."""

import torch

from ..jobs.gemm import (
    Bias,
    Buffers,
    MatmulJob,
    Operand,
    PackedJob,
    PackedProduct,
    Product,
    as_floats,
)
from .backend import plan_dequantize


def fp32_gemm(left: torch.Tensor, right: torch.Tensor, out: torch.Tensor, fits_bf16: bool) -> None:
    """`left @ right`, even under autocast or where the user lets fp32 GEMMs round to TF32 or bf16.

    Such rounding changes no operand that `fits_bf16`, and `out=` keeps autocast away.
    """
    backend = torch.backends.cuda if out.is_cuda else torch.backends.mkldnn
    if fits_bf16 or backend.matmul.fp32_precision in ("none", "ieee"):
        torch.mm(left, right, out=out)
    else:
        out.copy_(left.double() @ right.double())


def _decode(job: MatmulJob, operand: Operand, buffers: Buffers) -> tuple[torch.Tensor, Buffers]:
    """The operand's values without its outer scales, and a list of none or one tensor of those."""
    count = len(buffers) - bool(operand.outer_scale_count)
    inner, outer = buffers[:count], buffers[count:]
    values = inner[0].new_empty((operand.rows, job.depth), dtype=torch.float32)
    decode = plan_dequantize(job.decode_job(operand, torch.float32))
    decode([*inner, *map(torch.ones_like, outer), values], [])
    return values, outer


def plan_matmul(job: MatmulJob) -> Product:
    def multiply(a: Buffers, b: Buffers, bias: torch.Tensor | None) -> torch.Tensor:
        (left, a_outer), (right, b_outer) = _decode(job, job.a, a), _decode(job, job.b, b)
        sums = left.new_empty(job.shape)
        fp32_gemm(left, right.t(), sums, fits_bf16=not job.has_fp32_blocks)
        factors = [*a_outer, *(scales.t() for scales in b_outer)]
        if len(factors) == 2:
            first, second = factors
            is_single = 1 in (first.numel(), second.numel())
            sums, factors = (sums, [first * second]) if is_single else (sums * first, [second])
        if not factors:
            return (sums if bias is None else sums + bias).to(job.dtype)
        scaled = sums * factors[0] if bias is None else torch.addcmul(bias, sums, factors[0])
        return scaled.to(job.dtype)

    return multiply


def plan_packed(job: PackedJob) -> PackedProduct:
    decode = plan_dequantize(job.decode_job(job.weight, torch.float32))

    def multiply(x: torch.Tensor, weight: Buffers, bias: Bias) -> torch.Tensor:
        left = x.detach().float().view(job.tokens, job.depth)
        right, sums = left.new_empty((job.weight.rows, job.depth)), left.new_empty(job.result_shape)
        decode([*as_floats(weight), right], [])
        fp32_gemm(left, right.t(), sums.view(job.shape), fits_bf16=False)
        return (sums if bias is None else sums + bias.detach()).to(job.dtype)

    return multiply

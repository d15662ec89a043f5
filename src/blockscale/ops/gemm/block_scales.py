"""fp32 scales of blocks in a GPU's emulated product. A code times one may not fit in bf16.

So the decode takes only a scale's leading bits. For a power of two that is all of it, and torch's
GEMM gives the result. But wrapped scales may be any numbers, whatever their format's rule says, so
the device decides whether a kernel multiplies again, with the rest of each scale.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from ...formats import WHOLE, Format
from ...jobs import Kernel
from ...jobs.gemm import COARSE_SCALE_BITS, BlockProductJob, BlockScales
from ...tensor import QuantizedTensor
from ..planning import backends, plans

#: Takes two operands, their decoded matrices and a bias, and writes the last tensor if need be.
Completion = Callable[
    [
        tuple[QuantizedTensor, QuantizedTensor],
        tuple[torch.Tensor, torch.Tensor],
        torch.Tensor | None,
        torch.Tensor,
    ],
    None,
]


def has_fp32_blocks(format: Format) -> bool:
    return not format.has_byte_scales and format.block_length != WHOLE


def expects_powers_of_two(*formats: Format) -> bool:
    return all(format.scale_rule == "pow2" for format in formats if has_fp32_blocks(format))


def coarse(scales: torch.Tensor) -> torch.Tensor:
    return (scales.view(torch.int32) & COARSE_SCALE_BITS).view(torch.float32)


def _has_rest(q: QuantizedTensor) -> torch.Tensor:
    return (q._raw_scales.view(torch.int32) & ~COARSE_SCALE_BITS).any()


def _described(q: QuantizedTensor) -> BlockScales | None:
    if not has_fp32_blocks(q.format):
        return None
    return BlockScales(q.format.block_lines, *q._raw_scales.stride())


def plan(
    a: QuantizedTensor,
    b: QuantizedTensor,
    operand_dtype: torch.dtype,
    dtype: torch.dtype,
    has_bias: bool,
) -> Completion:
    """For matrices like these. If their rules expect powers of two, it follows torch's GEMM."""
    has_flag = expects_powers_of_two(a.format, b.format)
    sizes = a.shape[0], b.shape[0], a.shape[1]
    scales = _described(a), _described(b)
    product = plans.Plan(
        _plan_block_product,
        BlockProductJob(operand_dtype, dtype, *sizes, *scales, has_bias, has_flag),
        a.device,
    )

    def complete(
        operands: tuple[QuantizedTensor, QuantizedTensor],
        decoded: tuple[torch.Tensor, torch.Tensor],
        bias: torch.Tensor | None,
        out: torch.Tensor,
    ) -> None:
        tensors = [*decoded, out, *(q._raw_scales for q in operands)]
        if bias is not None:
            tensors.append(bias.resolve_neg().contiguous())
        if has_flag:
            flags = [_has_rest(q) for q in operands if has_fp32_blocks(q.format)]
            tensors.append(functools.reduce(torch.logical_or, flags))
        product.run(tensors)

    return complete


def _plan_block_product(job: BlockProductJob, device: torch.device) -> Kernel | None:
    from ...gpu.gemm import block_product

    arch = backends.choose(device).arch
    return (
        block_product.plan_block_product(job, device, arch) if arch and not job.is_empty else None
    )

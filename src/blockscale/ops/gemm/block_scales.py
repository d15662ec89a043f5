"""fp32 scales of blocks in a GPU's emulated product. A code times one may not fit in bf16.

So the decode takes only a scale's coarse bits. For a power of two that is all of it, and torch's
GEMM gives the result. But wrapped scales may be any numbers, whatever their format's rule says, so
the device decides whether a kernel multiplies again, with the rest of each scale.
"""

from collections.abc import Callable

import torch

from ... import memory, torch_private
from ...jobs.gemm import COARSE_SCALE_BITS, DATA, SCALES, Buffers, MatmulJob, Operand
from ...layouts import scale_extents

#: Gives both operands with coarse scales and, if the job `expects_powers_of_two`, a flag on the
#: device that tells whether any scale has a rest.
Coarsen = Callable[[Buffers, Buffers], tuple[Buffers, Buffers, torch.Tensor | None]]


def plan_coarsen(job: MatmulJob, device: torch.device) -> tuple[Coarsen, list[Operand]]:
    """The function, and the two operands as it gives them."""
    operands, has_flag = (job.a, job.b), job.expects_powers_of_two
    splits_a, splits_b = job.a.has_fp32_blocks, job.b.has_fp32_blocks
    # The scales of both operands become one matrix: four launches in place of seven.
    shapes = [scale_extents(x.format, x.rows, job.depth, 1) for x in operands if x.has_fp32_blocks]
    all_rows, (b_rows, blocks) = sum(rows for rows, _ in shapes), shapes[-1]
    strides = blocks, 1
    b_view = (b_rows, blocks), strides, (all_rows - b_rows) * blocks
    # The decode takes only the address, so the coarse bits need no view as fp32.
    new_coarse = memory.allocator((all_rows, blocks), strides, torch.int32, device)

    def coarsen(a: Buffers, b: Buffers) -> tuple[Buffers, Buffers, torch.Tensor | None]:
        scales = (a if splits_a else b)[SCALES]
        if splits_a and splits_b:
            scales = torch.cat((scales, b[SCALES]))
        bits = scales.view(torch.int32)
        coarse = torch.bitwise_and(bits, COARSE_SCALE_BITS, out=new_coarse())
        return (
            (a[DATA], coarse) if splits_a else a,
            (b[DATA], torch_private.alias(coarse, *b_view)) if splits_b else b,
            bits.ne(coarse).any() if has_flag else None,
        )

    results = [x._replace(scale_strides=strides) if x.has_fp32_blocks else x for x in operands]
    return coarsen, results

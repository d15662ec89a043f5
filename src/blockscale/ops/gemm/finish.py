"""Turns a GEMM's result into the product: the scales that it left out, the bias and the dtype."""

from array import array
from collections.abc import Callable

import torch

from ...jobs.gemm import OUTER_SCALES, Bias, Buffers, MatmulJob, PackedJob
from ...jobs.multi_tensor import Lists, MultiTensorJob
from ...memory import allocator
from ..multi_tensor.kernels import plan_scale

#: The elements of two 128x128 tiles for each of an H100's processors.
FILLS_A_GPU = 1 << 22
#: Takes the GEMM's result, and the arguments of a `Product`.
Finish = Callable[[torch.Tensor, Buffers, Buffers, Bias], torch.Tensor]


def plan_finish(
    job: MatmulJob | PackedJob,
    written: torch.dtype,
    device: torch.device,
    applies_outer_scales: bool,
) -> Finish:
    """For sums of the dtype `written`, which it may overwrite. It rounds once, and takes as few
    passes as torch allows."""
    rows, columns = job.shape
    a_count, b_count = job.outer_scale_counts if applies_outer_scales else (0, 0)
    new_result = allocator(job.shape, (columns, 1), job.dtype, device)
    is_in_place, scale = written == job.dtype, None
    if max(a_count, b_count) == 1 and job.bias_dtype is None and rows * columns >= FILLS_A_GPU:
        # torch's kernel for a broadcast operand and two dtypes does not run at memory speed.
        lists, on_device = Lists(tensors=(written,), out=(job.dtype,)), {"scale": torch.float32}
        scale = plan_scale(MultiTensorJob((rows * columns,), lists, on_device, (), None), device)

    def finish(sums: torch.Tensor, a: Buffers, b: Buffers, bias: Bias) -> torch.Tensor:
        out = sums if is_in_place else new_result()
        if not (a_count or b_count):
            return out.copy_(sums) if bias is None else torch.add(sums, bias, out=out)
        a_outer, b_outer = a[OUTER_SCALES], b[OUTER_SCALES]
        factor = b_outer.t() if b_count > 1 else b_outer if b_count else a_outer
        if a_count > 1 and b_count > 1:
            sums.mul_(a_outer)
        elif a_count and b_count:
            factor = a_outer * factor
        if bias is not None:
            return torch.addcmul(bias, sums, factor, out=out)
        if scale is None:
            return torch.mul(sums, factor, out=out)
        scale((sums, out, factor), array("q", [sums.data_ptr(), out.data_ptr(), factor.data_ptr()]))
        return out

    return finish

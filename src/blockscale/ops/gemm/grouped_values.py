"""Grouped products of which an operand is not quantized.

The other is decoded, and both go to the kernels that multiply decoded MX operands.
"""

from typing import NamedTuple

import torch

from ...formats import FORMATS
from ...jobs import Groups
from ...jobs.gemm import Bias
from ...jobs.grouped import GroupedMatmulJob, GroupedOperand, Tensors
from ...layouts import matrix_shape
from ...tensor import QuantizedTensor
from ..casts.dequantize import dequantize
from ..planning import backends, plans
from . import grouped

#: Like plain values, a decoded operand of this format leaves no scale for a kernel to apply.
_UNSCALED = FORMATS["mxfp8"]


class Values(NamedTuple):
    """An operand that a product takes as numbers."""

    #: Tokens or experts. A cast may have its blocks along either axis.
    data: torch.Tensor | QuantizedTensor
    #: Of the sum, as the direction of a cast would give it.
    axis: int


def decoded(operand: QuantizedTensor | Values, dtype: torch.dtype) -> torch.Tensor:
    data = operand.data if isinstance(operand, Values) else operand
    if isinstance(data, QuantizedTensor):
        return dequantize(data, dtype)
    return data.detach().to(dtype).resolve_neg().contiguous()


def multiply(
    a: QuantizedTensor | Values,
    b: QuantizedTensor | Values,
    sizes: torch.Tensor,
    bias: Bias,
    dtype: torch.dtype,
) -> torch.Tensor:
    """As `grouped_matmul`, for eager calls whose shapes fit. A GPU takes values in bf16."""
    if not (isinstance(a, Values) or isinstance(b, Values)):
        return grouped.grouped_matmul(a, b, sizes, bias, dtype)
    device = sizes.device
    in_bf16 = not sizes.is_meta and backends.choose(device).arch
    values_dtype = torch.bfloat16 if in_bf16 else torch.float32
    left, right = decoded(a, values_dtype), decoded(b, values_dtype)
    first, second = _operand(a), _operand(b)
    width = right.shape[-1 - second.axis]
    grouped.check_features(left.shape, right.shape, width)
    sides, bias_dtype = (len(left), left.shape[1], width), None if bias is None else bias.dtype
    job = GroupedMatmulJob(first, second, Groups.of(sizes), *sides, values_dtype, bias_dtype, dtype)
    if job.is_empty or sizes.is_meta:
        return grouped.bias_alone(job, a, b, sizes, bias)
    right, out = right.view(matrix_shape(right.shape)), left.new_empty(job.shape, dtype=dtype)
    if in_bf16:
        left, right = grouped.aligned(left), grouped.aligned(right)
    bias = sizes if bias is None else bias.detach().resolve_neg().contiguous()
    tensors = Tensors(left, sizes, sizes, right, sizes, sizes, sizes, sizes, bias, out)
    _cached_plan(job, device).run(tensors)
    return out


def _operand(each: QuantizedTensor | Values) -> GroupedOperand:
    axis = each.axis if isinstance(each, Values) else each._encoding.axis
    return GroupedOperand(_UNSCALED, axis, (0, 0), None)


_cached_plan = plans.cached(
    lambda job, device: (job, device),
    lambda job, device: plans.Plan(grouped.plan_kernel, job, device),
)

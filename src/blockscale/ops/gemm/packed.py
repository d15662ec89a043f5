"""The planned product of plain tokens and a packed weight, and the op that compilers see."""

from collections.abc import Hashable

import torch

from ...checks import check_device, check_input
from ...jobs.gemm import Bias, Buffers, PackedJob, PackedProduct
from ...tensor import QuantizedTensor
from ..planning import plans
from ..planning.registered import register
from . import kernels
from .product import check_like, check_operand, check_shapes, operand_of


def check_operands(x: torch.Tensor, weight: QuantizedTensor) -> None:
    check_input(x, "a")
    check_operand("b", weight)
    check_shapes(x.shape, weight.shape)
    check_device("b", weight._raw_data, x.device)


def multiply(
    x: torch.Tensor, weight: QuantizedTensor, bias: Bias, dtype: torch.dtype
) -> torch.Tensor:
    """The result has no gradient, and is no view."""
    if plans.is_eager(x) and type(weight._raw_data) in plans.PLAIN_TYPES:
        return _run(x, weight, bias, dtype)
    product: torch.Tensor = _packed_op(x, weight, bias, dtype)
    return product


def _key(x: torch.Tensor, weight: QuantizedTensor, bias: Bias, dtype: torch.dtype) -> Hashable:
    of_bias = None if bias is None else (bias.shape, bias.dtype, bias.device, _is_dense(bias))
    signature = weight._signature or weight._read_signature()
    return x.shape, x.dtype, x.device, _is_dense(x), signature, of_bias, dtype


def _is_dense(tensor: torch.Tensor) -> bool:
    """Whether its memory holds its values, in order."""
    return tensor.is_contiguous() and not tensor.is_neg()


def _plan(
    x: torch.Tensor, weight: QuantizedTensor, bias: Bias, dtype: torch.dtype
) -> PackedProduct:
    check_operands(x, weight)
    if bias is not None:  # a layer's may have been replaced, and kernels go by its address
        check_like("bias", bias, (weight.shape[0],), x.device)
    bias_dtype = None if bias is None else bias.dtype
    job = PackedJob(tuple(x.shape), x.dtype, operand_of(weight), weight.hadamard, bias_dtype, dtype)
    product = kernels.plan_packed(job, x.device)
    if _is_dense(x) and (bias is None or _is_dense(bias)):
        return product

    def of_copies(x: torch.Tensor, weight: Buffers, bias: Bias) -> torch.Tensor:
        bias = None if bias is None else bias.resolve_neg().contiguous()
        return product(x.resolve_neg().contiguous(), weight, bias)

    return of_copies


#: The product for eager calls with these facts.
plan = plans.cached(_key, _plan)


def _run(x: torch.Tensor, weight: QuantizedTensor, bias: Bias, dtype: torch.dtype) -> torch.Tensor:
    return plan(x, weight, bias, dtype)(x, weight._buffers, bias)


# One op, so that the path for a count of tokens is no guard.
_packed_op = register(
    "packed_matmul",
    _run,
    fake=lambda x, weight, bias, dtype: x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=dtype),
)

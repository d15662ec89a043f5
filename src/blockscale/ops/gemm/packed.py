"""The planned products of plain tokens and packed weights, and the ops that compilers see.

A stack is several weights that multiply the same tokens, which a backend may serve with one launch.
"""

from collections.abc import Hashable, Sequence

import torch

from ...checks import check_device, check_input
from ...jobs.gemm import Bias, PackedJob, PackedProduct, PackedProducts
from ...tensor import QuantizedTensor
from ..planning import plans
from ..planning.registered import register
from . import kernels
from .product import check_like, check_operand, check_shapes, operand_of

#: Each weight with its bias.
Stack = Sequence[tuple[QuantizedTensor, Bias]]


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


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.resolve_neg().contiguous()


def _describe(
    x: torch.Tensor, weight: QuantizedTensor, bias: Bias, dtype: torch.dtype
) -> PackedJob:
    check_operands(x, weight)
    if bias is not None:  # a layer's may have been replaced, and kernels go by its address
        check_like("bias", bias, (weight.shape[0],), x.device)
    bias_dtype = None if bias is None else bias.dtype
    shape, operand, is_from_fp16 = tuple(x.shape), operand_of(weight), weight.dtype == torch.float16
    return PackedJob(shape, x.dtype, operand, weight.hadamard, bias_dtype, dtype, is_from_fp16)


def _plan(
    x: torch.Tensor, weight: QuantizedTensor, bias: Bias, dtype: torch.dtype
) -> PackedProduct:
    product = kernels.plan_packed(_describe(x, weight, bias, dtype), x.device)
    if _is_dense(x) and (bias is None or _is_dense(bias)):
        return product
    return lambda x, weight, bias: product(
        _dense(x), weight, None if bias is None else _dense(bias)
    )


#: The product for eager calls with these facts.
plan = plans.cached(_key, _plan)


def _run(x: torch.Tensor, weight: QuantizedTensor, bias: Bias, dtype: torch.dtype) -> torch.Tensor:
    return plan(x, weight, bias, dtype)(x, weight._buffers, bias)


def _fake(x: torch.Tensor, weight: QuantizedTensor, bias: Bias, dtype: torch.dtype) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=dtype)


# One op, so that the path for a count of tokens is no guard.
_packed_op = register("packed_matmul", _run, fake=_fake)


def _stack_key(x: torch.Tensor, stack: Stack, dtype: torch.dtype) -> Hashable:
    return tuple([_key(x, weight, bias, dtype) for weight, bias in stack])


def _plan_stack(x: torch.Tensor, stack: Stack, dtype: torch.dtype) -> PackedProducts:
    jobs = [_describe(x, weight, bias, dtype) for weight, bias in stack]
    products = kernels.plan_packed_stack(jobs, x.device)
    if _is_dense(x) and all(bias is None or _is_dense(bias) for _, bias in stack):
        return products
    return lambda x, weights, biases: products(
        _dense(x), weights, [None if bias is None else _dense(bias) for bias in biases]
    )


#: The products for eager calls with these facts.
plan_stack = plans.cached(_stack_key, _plan_stack)


def _run_stack(x: torch.Tensor, stack: Stack, dtype: torch.dtype) -> list[torch.Tensor]:
    weights, biases = [weight._buffers for weight, _ in stack], [bias for _, bias in stack]
    return plan_stack(x, stack, dtype)(x, weights, biases)


#: `stack_op(x, stack, dtype)` is what compilers and dispatch modes see. It has no gradient.
stack_op = register(
    "packed_matmul_stack",
    _run_stack,
    fake=lambda x, stack, dtype: [_fake(x, weight, bias, dtype) for weight, bias in stack],
    returns="Tensor[]",
)

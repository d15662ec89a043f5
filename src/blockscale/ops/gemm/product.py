"""`matmul`."""

from collections.abc import Hashable

import torch

from ...checks import check_dense, check_device, check_float_dtype
from ...jobs.gemm import Bias, MatmulJob, Operand, Product
from ...layouts import matrix_shape
from ...tensor import QuantizedTensor
from ..casts.matrix import scale_strides
from ..planning import plans
from ..planning.registered import register
from . import kernels


def matmul(
    a: QuantizedTensor,
    b: QuantizedTensor,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`a @ b.T + bias`, with the products added in fp32.

    The result has no gradient: `blockscale.nn.Linear` is the layer that trains. `matmul_path` tells
    whether the GPU multiplies the codes itself.

    Args:
        a: rowwise, of shape `[..., K]`, in any format and layout.
        b: rowwise, of shape `[N, K]`, likewise. Both have the Hadamard transform, or neither.
        bias: `[N]`, in bf16, fp16 or fp32.
        out_dtype: one of those three. It defaults to that of `out`, else to bf16.
        out: `[..., N]`, with any strides. The result is copied to it, and it is returned.
    """
    _check_operands(a, b)
    shape = (*a.shape[:-1], b.shape[0])
    for name, tensor, expected in (("bias", bias, shape[-1:]), ("out", out, shape)):
        if tensor is not None:
            check_dense(name, tensor)
            check_float_dtype(f"{name}'s dtype", tensor.dtype)
            check_device(name, tensor, a.device)
            if tensor.shape != expected:
                raise ValueError(f"{name} must have shape {expected}, got {tuple(tensor.shape)}")
    if out_dtype is None:
        out_dtype = torch.bfloat16 if out is None else out.dtype
    check_float_dtype("out_dtype", out_dtype)
    if out is not None and out.dtype != out_dtype:
        raise ValueError(f"out must have dtype {out_dtype} for this call, got {out.dtype}")

    data, *further = a._buffers
    if len(shape) != 2:
        data = data.view(matrix_shape(data.shape))
    # New ones have no signature yet, so the plan is for the buffers as they were just checked.
    a, b = QuantizedTensor(a._encoding, (data, *further)), QuantizedTensor(b._encoding, b._buffers)
    product = multiply(a, b, None if bias is None else bias.detach(), out_dtype)
    if len(shape) != 2:
        product = product.view(shape)
    return product if out is None else out.copy_(product)


def _check_operands(a: QuantizedTensor, b: QuantizedTensor) -> None:
    for name, q in (("a", a), ("b", b)):
        if not isinstance(q, QuantizedTensor):
            raise TypeError(f"{name} must be a QuantizedTensor, got {type(q).__name__}")
        q._check_whole(name, "matmul multiplies whole tensors, so cast each group on its own")
        if q.direction != "rowwise":
            raise ValueError(
                f"{name} must be blocked along K, its last axis, and it is columnwise; cast it "
                "rowwise or, to reduce over its first axis, cast its transpose, as "
                "quantize_both(x, format, transposed=True) does"
            )
    if len(b.shape) != 2 or a.shape[-1] != b.shape[1]:
        raise ValueError(
            f"matmul computes a @ b.T, so with a of shape {tuple(a.shape)} b must be "
            f"[N, {a.shape[-1]}], got {tuple(b.shape)}; for a [K, N] matrix w, cast w.T"
        )
    if a.hadamard != b.hadamard:
        raise ValueError(
            f"only {'a' if a.hadamard else 'b'} has the Hadamard transform; cast both operands "
            "with hadamard=True, so that it cancels, or neither"
        )
    check_device("b", b._raw_data, a.device)


def multiply(
    a: QuantizedTensor, b: QuantizedTensor, bias: Bias, dtype: torch.dtype
) -> torch.Tensor:
    """`matmul` of two matrices, for callers that have checked the bias. The result is no view."""
    if plans.is_eager(a._raw_data) and type(b._raw_data) in plans.PLAIN_TYPES:
        return _cached_plan(a, b, bias, dtype)(a._buffers, b._buffers, bias)
    product: torch.Tensor = _matmul_op(a, b, bias, dtype)
    return product


def _key(a: QuantizedTensor, b: QuantizedTensor, bias: Bias, dtype: torch.dtype) -> Hashable:
    a_key, b_key = a._signature or a._read_signature(), b._signature or b._read_signature()
    return a_key, b_key, None if bias is None else bias.dtype, dtype


def _plan(a: QuantizedTensor, b: QuantizedTensor, bias: Bias, dtype: torch.dtype) -> Product:
    _check_operands(a, b)
    return kernels.plan_matmul(job_of(a, b, None if bias is None else bias.dtype, dtype), a.device)


def job_of(
    a: QuantizedTensor, b: QuantizedTensor, bias_dtype: torch.dtype | None, dtype: torch.dtype
) -> MatmulJob:
    left, right = (Operand(q.format, q.layout, q.shape[0], scale_strides(q)) for q in (a, b))
    return MatmulJob(left, right, a.shape[1], bias_dtype, dtype)


_cached_plan = plans.cached(_key, _plan)
# Compilers see one op, so that no padding depends on a size that they would have to guard.
_matmul_op = register(
    "matmul",
    lambda a, b, bias, dtype: _cached_plan(a, b, bias, dtype)(a._buffers, b._buffers, bias),
    fake=lambda a, b, bias, dtype: a._raw_data.new_empty((a.shape[0], b.shape[0]), dtype=dtype),
)

"""The planned product of two casts, and the op that compilers see."""

from collections.abc import Hashable, Sequence

import torch

from ...checks import check_dense, check_device, check_float_dtype
from ...jobs.gemm import Bias, MatmulJob, Operand, Product
from ...tensor import QuantizedTensor
from ..casts.matrix import scale_strides
from ..planning import plans
from ..planning.registered import register
from . import kernels


def check_operand(name: str, q: QuantizedTensor) -> None:
    if not isinstance(q, QuantizedTensor):
        raise TypeError(f"{name} must be a QuantizedTensor, got {type(q).__name__}")
    q._check_whole(name, "matmul multiplies whole tensors, and grouped_matmul groups")
    if q.direction != "rowwise":
        raise ValueError(
            f"{name} must be blocked along K, its last axis, and it is columnwise; cast it "
            "rowwise or, to reduce over its first axis, cast its transpose, as "
            "quantize_both(x, format, transposed=True) does"
        )


def check_shapes(a: Sequence[int], b: Sequence[int]) -> None:
    if len(b) != 2 or a[-1] != b[1]:
        raise ValueError(
            f"matmul computes a @ b.T, so with a of shape {tuple(a)} b must be "
            f"[N, {a[-1]}], got {tuple(b)}; for a [K, N] matrix w, cast w.T"
        )


def check_like(
    name: str, tensor: torch.Tensor, shape: tuple[int, ...], device: torch.device
) -> None:
    """For a bias or a result."""
    check_dense(name, tensor)
    check_float_dtype(f"{name}'s dtype", tensor.dtype)
    check_device(name, tensor, device)
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {tuple(tensor.shape)}")


def check_operands(a: QuantizedTensor, b: QuantizedTensor) -> None:
    check_operand("a", a)
    check_operand("b", b)
    check_shapes(a.shape, b.shape)
    if a.hadamard and b.hadamard and a.hadamard != b.hadamard:
        raise ValueError(
            f"a has hadamard={a.hadamard!r} and b has hadamard={b.hadamard!r}; only the same "
            "transform cancels"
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
    check_operands(a, b)
    return kernels.plan_matmul(job_of(a, b, None if bias is None else bias.dtype, dtype), a.device)


def operand_of(q: QuantizedTensor) -> Operand:
    return Operand(q.format, q.layout, q.shape[0], scale_strides(q))


def job_of(
    a: QuantizedTensor, b: QuantizedTensor, bias_dtype: torch.dtype | None, dtype: torch.dtype
) -> MatmulJob:
    return MatmulJob(operand_of(a), operand_of(b), a.shape[1], bias_dtype, dtype)


_cached_plan = plans.cached(_key, _plan)
# Compilers see one op, so that no padding depends on a size that they would have to guard.
_matmul_op = register(
    "matmul",
    lambda a, b, bias, dtype: _cached_plan(a, b, bias, dtype)(a._buffers, b._buffers, bias),
    fake=lambda a, b, bias, dtype: a._raw_data.new_empty((a.shape[0], b.shape[0]), dtype=dtype),
)

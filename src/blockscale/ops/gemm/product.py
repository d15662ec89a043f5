"""`matmul`: checks the operands, and takes one of two paths."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ...checks import check_dense, check_device, check_float_dtype
from ...formats import get_format
from ...layouts import matrix_shape
from ...tensor import Encoding, QuantizedTensor
from ..planning import plans
from . import emulated, native, paths


def matmul(
    a: QuantizedTensor,
    b: QuantizedTensor,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`a @ b.T + bias` for rowwise `a` of `[..., K]` and `b` of `[N, K]`, in any two formats.

    Products are added in fp32. `out_dtype` defaults to that of `out`, else to bf16. The result has
    no gradient: `blockscale.nn.Linear` is the layer that trains. `matmul_path` tells whether the
    GPU multiplies the codes itself.
    """
    for name, q in (("a", a), ("b", b)):
        if not isinstance(q, QuantizedTensor):
            raise TypeError(f"{name} must be a QuantizedTensor, got {type(q).__name__}")
        q._check_whole(name, "matmul multiplies whole tensors, so cast each group on its own")
    dtype = _check(a, b, bias, out_dtype, out)
    shape = (*a.shape[:-1], b.shape[0])
    data, *further = a._buffers
    if len(shape) != 2:
        data = data.view(matrix_shape(data.shape))
    # New ones have no signature yet, so the plan is for the buffers as they were just checked.
    a, b = QuantizedTensor(a._encoding, (data, *further)), QuantizedTensor(b._encoding, b._buffers)
    product = multiply(a, b, None if bias is None else bias.detach(), dtype)
    if len(shape) != 2:
        product = product.view(shape)
    return product if out is None else out.copy_(product)


def _check(
    a: QuantizedTensor,
    b: QuantizedTensor,
    bias: torch.Tensor | None,
    dtype: torch.dtype | None,
    out: torch.Tensor | None,
) -> torch.dtype:
    """Check a call, and return the dtype of its result."""
    for name, q in (("a", a), ("b", b)):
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
    for name, tensor, shape in (
        ("bias", bias, b.shape[:1]),
        ("out", out, (*a.shape[:-1], b.shape[0])),
    ):
        if tensor is not None:
            check_dense(name, tensor)
            check_float_dtype(f"{name}'s dtype", tensor.dtype)
            check_device(name, tensor, a.device)
            if tensor.shape != shape:
                raise ValueError(
                    f"{name} must have shape {tuple(shape)}, got {tuple(tensor.shape)}"
                )
    if dtype is None:
        return torch.bfloat16 if out is None else out.dtype
    check_float_dtype("out_dtype", dtype)
    if out is not None and out.dtype != dtype:
        raise ValueError(f"out must have dtype {dtype} for this call, got {out.dtype}")
    return dtype


def multiply(
    a: QuantizedTensor, b: QuantizedTensor, bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    """Of two matrices that are known to fit. The result is no view."""
    if plans.is_eager(a._raw_data) and type(b._raw_data) in plans.PLAIN_TYPES:
        return _multiply(a, b, bias, dtype)
    described = [f"{q.format.name} {q.layout} {q._encoding.unused}" for q in (a, b)]
    product: torch.Tensor = _matmul(list(a._buffers), list(b._buffers), *described, bias, dtype)
    return product


def _multiply(
    a: QuantizedTensor, b: QuantizedTensor, bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    bias_dtype = None if bias is None else bias.dtype
    key = (
        "matmul",
        a._signature or a._read_signature(),
        b._signature or b._read_signature(),
        bias_dtype,
        dtype,
    )
    product: paths.Product | None = plans.cache.get(key)
    if product is None:
        product = plans.cache.put(key, _plan(a, b, bias_dtype, dtype))
    return product(a, b, bias)


def _plan(
    a: QuantizedTensor, b: QuantizedTensor, bias_dtype: torch.dtype | None, dtype: torch.dtype
) -> paths.Product:
    if not (a._raw_data.numel() and b._raw_data.numel()):
        return functools.partial(_without_elements, dtype=dtype)
    # A bias of another dtype is added to an fp32 result, which not every GEMM can write.
    written = dtype if bias_dtype in (None, dtype) else torch.float32
    gpu = paths.gpu_of(a.device)
    if gpu is not None and paths.choose(a.format, b.format, written, gpu).native:
        return native.plan(a, b, bias_dtype, dtype, gpu.takes_tensor_scales)
    return emulated.plan(a, b, bias_dtype, dtype)


def _without_elements(
    a: QuantizedTensor, b: QuantizedTensor, bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    left, right = a._raw_data, b._raw_data
    product = left.new_zeros((len(left), len(right)), dtype=dtype)
    return product if bias is None else product.copy_(bias)


@torch.library.custom_op("blockscale::matmul", mutates_args=())
def _matmul(
    a: list[torch.Tensor],
    b: list[torch.Tensor],
    a_encoding: str,
    b_encoding: str,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
) -> torch.Tensor:
    """The product as compilers see it. Padding then depends on no size that they must guard."""

    def operand(buffers: list[torch.Tensor], described: Any) -> QuantizedTensor:
        format, layout, unused = described.split()
        encoding = Encoding(get_format(format), "rowwise", layout, dtype, unused=int(unused))
        return QuantizedTensor(encoding, tuple(buffers))

    return _multiply(operand(a, a_encoding), operand(b, b_encoding), bias, dtype)


@_matmul.register_fake
def _(a: list[torch.Tensor], b: list[torch.Tensor], *others: Any) -> torch.Tensor:
    return a[0].new_empty((a[0].shape[0], b[0].shape[0]), dtype=others[-1])

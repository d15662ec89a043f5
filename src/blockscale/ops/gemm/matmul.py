"""`matmul`."""

import torch

from ...checks import check_float_dtype
from ...jobs.gemm import Bias
from ...layouts import matrix_shape
from ...tensor import QuantizedTensor
from . import frozen, packed, product


def matmul(
    a: QuantizedTensor | torch.Tensor,
    b: QuantizedTensor,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`a @ b.T + bias`, with the products added in fp32.

    If `a` is a plain tensor, gradients reach it and the bias. Otherwise the result has none:
    `blockscale.nn.Linear` is the layer that trains. `matmul_path` tells whether the codes are
    multiplied as they are, or decoded first.

    Args:
        a: of shape `[..., K]`. A plain tensor in bf16, fp16 or fp32, or a rowwise cast in any
            format and layout.
        b: a rowwise cast of shape `[N, K]`. Of two casts, both have the Hadamard transform, or
            neither.
        bias: `[N]`, in bf16, fp16 or fp32.
        out_dtype: one of those three. It defaults to that of `out`, else to that of a plain `a`,
            else to bf16.
        out: `[..., N]`, with any strides. The result is copied to it, and it is returned.
    """
    if isinstance(a, torch.Tensor):
        packed.check_operands(a, b)
        dtype = _check_rest(a, b, bias, out_dtype, out, a.dtype)
        y = frozen.linear(a, _as_checked(b), bias, None, dtype)
    elif isinstance(a, QuantizedTensor):
        product.check_operands(a, b)
        y = _of_casts(a, b, bias, _check_rest(a, b, bias, out_dtype, out, torch.bfloat16))
    else:
        raise TypeError(f"a must be a QuantizedTensor or a torch.Tensor, got {type(a).__name__}")
    return y if out is None else out.copy_(y)


def _check_rest(
    a: QuantizedTensor | torch.Tensor,
    b: QuantizedTensor,
    bias: Bias,
    out_dtype: torch.dtype | None,
    out: torch.Tensor | None,
    default: torch.dtype,
) -> torch.dtype:
    """Returns the dtype of the result."""
    shape = (*a.shape[:-1], b.shape[0])
    for name, tensor, expected in (("bias", bias, shape[-1:]), ("out", out, shape)):
        if tensor is not None:
            product.check_like(name, tensor, expected, a.device)
    if out_dtype is None:
        out_dtype = default if out is None else out.dtype
    check_float_dtype("out_dtype", out_dtype)
    if out is not None and out.dtype != out_dtype:
        raise ValueError(f"out must have dtype {out_dtype} for this call, got {out.dtype}")
    return out_dtype


def _as_checked(q: QuantizedTensor) -> QuantizedTensor:
    """A new one has no signature yet, so the plan is for the buffers as they are now."""
    return QuantizedTensor(q._encoding, q._buffers)


def _of_casts(
    a: QuantizedTensor, b: QuantizedTensor, bias: Bias, dtype: torch.dtype
) -> torch.Tensor:
    shape = (*a.shape[:-1], b.shape[0])
    data, *further = a._buffers
    if len(shape) != 2:
        data = data.view(matrix_shape(data.shape))
    a, b = QuantizedTensor(a._encoding, (data, *further)), _as_checked(b)
    y = product.multiply(a, b, None if bias is None else bias.detach(), dtype)
    return y if len(shape) == 2 else y.view(shape)

"""The product with a frozen weight, whose gradients reach the tokens and the bias."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

from ...formats import Format
from ...jobs.gemm import Bias
from ...layouts import matrix_shape
from ...tensor import QuantizedTensor
from ...torch_private import has_func_transforms, is_in_dual_level
from ..casts.dequantize import dequantize
from ..casts.quantize import quantize
from ..casts.requests import gemm_layout
from ..planning import exported
from . import packed, product


def linear(
    x: torch.Tensor,
    weight: QuantizedTensor,
    bias: Bias,
    activations: Format | None,
    dtype: torch.dtype,
) -> torch.Tensor:
    """`x @ weight.T + bias` for checked arguments. `x` is first cast to any `activations`."""
    if activations is None and is_transformed():
        wide = F.linear(x.float(), dequantize(weight, torch.float32))
        return (wide if bias is None else wide + bias).to(dtype)
    matrix = x if x.dim() == 2 else x.reshape(matrix_shape(x.shape))
    if wants_gradient(x, bias):
        y = exported.apply(_Frozen, matrix, bias, weight, activations, dtype)
    else:
        y = _forward(matrix, bias, weight, activations, dtype)
    return y if x.dim() == 2 else y.view(*x.shape[:-1], weight.shape[0])


def wants_gradient(x: torch.Tensor, bias: Bias) -> bool:
    trains = x.requires_grad or (bias is not None and bias.requires_grad)
    return trains and torch.is_grad_enabled()


def is_transformed() -> bool:
    """`torch.func` and forward-mode gradients have rules for torch's own product alone."""
    return has_func_transforms() or is_in_dual_level()


def _forward(
    x: torch.Tensor,
    bias: Bias,
    weight: QuantizedTensor,
    activations: Format | None,
    dtype: torch.dtype,
) -> torch.Tensor:
    if activations is None:
        return packed.multiply(x, weight, bias, dtype)
    q = quantize(x, activations, layout=gemm_layout(activations), hadamard=weight.hadamard)
    return product.multiply(q, weight, bias, dtype)


class _Frozen(torch.autograd.Function):
    """Backward decodes the weight, so no decoded copy is kept."""

    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        bias: Bias,
        weight: QuantizedTensor,
        activations: Format | None,
        dtype: torch.dtype,
    ) -> torch.Tensor:
        ctx.weight = weight
        return _forward(x, bias, weight, activations, dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        dx = dy @ dequantize(ctx.weight, dy.dtype) if ctx.needs_input_grad[0] else None
        return dx, dy.sum(0) if ctx.needs_input_grad[1] else None, None, None, None

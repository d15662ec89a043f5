"""The RMS norm in eager, for a norm whose result goes into no cast.

The kernels see a matrix of x's rows in the order of memory, so a transposed x is never copied.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch.autograd.function import once_differentiable

from ...jobs.blocks import NormGradientJob
from ...jobs.casts import Function, Inputs, Rows
from ...layouts import matrix_shape
from ...memory import allocator
from ...ops.blocks.norm import Norm, NormGradients, plan_norm, plan_norm_gradients
from ...ops.blocks.strides import Strides, dense_strides, row_stride
from ...ops.casts import fused
from ...ops.casts.options import signature
from ...ops.planning import guarded, plans
from ...torch_private import alias, is_in_dual_level, plain_apply

_Reader = Callable[[torch.Tensor], torch.Tensor]


def rms_norm(x: torch.Tensor, weight: torch.Tensor | None, eps: float) -> torch.Tensor:
    """Of the last axis, in fp32 and then in x's dtype. The result and x's gradient are dense, with
    their axes in the order that x's have in memory."""
    is_plain = plans.is_eager(x) and (weight is None or type(weight) in plans.PLAIN_TYPES)
    if not is_plain or is_in_dual_level():
        raise RuntimeError(
            "rms_norm takes plain tensors outside tracing, dispatch modes and forward-mode autograd"
        )
    wants_gradient = x.requires_grad or (weight is not None and weight.requires_grad)
    if wants_gradient and torch.is_grad_enabled():
        y: torch.Tensor = _apply(x, weight, eps)
        return y
    return _forward(x, weight, eps).run(x, weight)[0]


def _reader(tensor: torch.Tensor, dense: Strides) -> tuple[_Reader, int]:
    """What gives such a tensor's rows as a matrix, in the order of `dense`, and their stride."""
    shape, stride = matrix_shape(tensor.shape), row_stride(tensor, dense)
    if stride is not None:
        return lambda tensor: alias(tensor, shape, (stride, 1), 0), stride
    new = allocator(tensor.shape, dense, tensor.dtype, tensor.device)
    return lambda tensor: alias(new().copy_(tensor), shape, (shape[1], 1), 0), shape[1]


def _plain(vector: torch.Tensor) -> torch.Tensor:
    return vector.resolve_neg().contiguous()


class _Forward(NamedTuple):
    norm: Norm
    read_x: _Reader
    #: The dtype that the weight must be copied in, if the kernel cannot read it as it is.
    weight_copy: torch.dtype | None
    shape: tuple[int, ...]
    strides: Strides

    def run(
        self, x: torch.Tensor, weight: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The result and `rstd`."""
        if weight is not None and self.weight_copy is not None:
            weight = _plain(weight).to(self.weight_copy)
        y, rstd = self.norm(self.read_x(x), weight)
        return alias(y, self.shape, self.strides, 0), rstd


def _forward(x: torch.Tensor, weight: torch.Tensor | None, eps: float) -> _Forward:
    tensors = (x,) if weight is None else (x, weight)
    key = _plan_forward, x.shape, weight is None, eps
    # A key has few guards, and a model on many devices needs more. The slower key serves those.
    return guarded.find(key, tensors) or guarded.keep(key, tensors, _cached_forward(x, weight, eps))


def _forward_key(x: torch.Tensor, weight: torch.Tensor | None, eps: float) -> Hashable:
    return signature((x, weight)), eps


def _plan_forward(x: torch.Tensor, weight: torch.Tensor | None, eps: float) -> _Forward:
    fused.check(Function("rms_norm", eps), Inputs(x, weight=weight))
    strides = dense_strides(x)
    read_x, stride = _reader(x, strides)
    inputs, weight_copy = Inputs(Rows(x.dtype, stride)), None
    if weight is not None:
        dtype = x.dtype if weight.dtype == x.dtype else torch.float32
        inputs = inputs._replace(weight=Rows(dtype, 0))
        weight_copy = None if _plain(weight).to(dtype) is weight else dtype
    norm = plan_norm(matrix_shape(x.shape), inputs, eps, x.device)
    return _Forward(norm, read_x, weight_copy, tuple(x.shape), strides)


class _Backward(NamedTuple):
    gradients: NormGradients
    read_grad: _Reader
    read_x: _Reader


def _backward_key(
    grad: torch.Tensor,
    x: torch.Tensor,
    weight_dtype: torch.dtype | None,
    strides: Strides,
    needs: tuple[bool, ...],
) -> Hashable:
    return signature((grad, x)), weight_dtype, strides, needs


def _plan_backward(
    grad: torch.Tensor,
    x: torch.Tensor,
    weight_dtype: torch.dtype | None,
    strides: Strides,
    needs: tuple[bool, ...],
) -> _Backward:
    """`strides` are the result's. A hook on saved tensors may have changed x's since."""
    (read_grad, grad_stride), (read_x, x_stride) = _reader(grad, strides), _reader(x, strides)
    matrices = x.dtype, *matrix_shape(x.shape), x_stride, grad_stride
    job = NormGradientJob(*matrices, weight_dtype, needs[0], needs[1])
    return _Backward(plan_norm_gradients(job, x.device), read_grad, read_x)


_cached_forward = plans.cached(_forward_key, _plan_forward)
_backward = plans.cached(_backward_key, _plan_backward)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor | None, eps: float) -> torch.Tensor:
        ctx.planned = planned = _forward(x, weight, eps)
        y, rstd = planned.run(x, weight)
        ctx.save_for_backward(x, weight, rstd)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight, rstd = ctx.saved_tensors
        shape, strides = ctx.planned.shape, ctx.planned.strides
        weight, dtype = (None, None) if weight is None else (_plain(weight), weight.dtype)
        gradients, read_grad, read_x = _backward(grad, x, dtype, strides, ctx.needs_input_grad)
        dx, dw = gradients(read_grad(grad), read_x(x), weight, rstd.contiguous())
        return None if dx is None else alias(dx, shape, strides, 0), dw, None


_apply = plain_apply(_RmsNorm)

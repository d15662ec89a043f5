"""The two norms of the last axis, computed in fp32 whatever the parameters' dtype."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from ...jobs.casts import Function, Inputs
from ...nn.step.norm import rms_norm
from ...ops.casts import fused
from ...ops.planning import plans


def gain(weight: Tensor, zero_centered: bool) -> Tensor:
    """In 16 bits, the sum would lose the small weights that the option is there to keep."""
    return weight.float() + 1 if zero_centered else weight


def normalize(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    """The layer norm if there is a bias, and else the RMS norm. The result has x's dtype."""
    if not (plans.is_eager(x) and type(weight) in plans.PLAIN_TYPES) or x.is_meta:
        wide, gains = x.float(), weight.float()
        if bias is None:
            return F.rms_norm(wide, weight.shape, gains, eps).to(x.dtype)
        return F.layer_norm(wide, weight.shape, gains, bias.float(), eps).to(x.dtype)
    if bias is None:
        return rms_norm(x.contiguous(), weight, eps)
    y: Tensor = _LayerNorm.apply(x, weight, bias, eps)
    return y


class _LayerNorm(torch.autograd.Function):
    """torch's forward takes no fp32 weight beside a 16-bit input on a GPU."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        function = Function("layer_norm", eps, values=True, statistics=True)
        _, outputs = fused.cast(function, Inputs(x, weight=weight, bias=bias))
        ctx.save_for_backward(x, weight, outputs.mean, outputs.rstd)
        assert outputs.values is not None
        return outputs.values

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, rstd = ctx.saved_tensors
        if not x.is_cuda:  # a CPU would add the parameters' gradients in 16 bits
            grad, x = grad.float(), x.float()
        # It stands for the bias too, of which torch reads only the shape and the dtype.
        weight = weight.to(x.dtype)
        statistics = mean.unsqueeze(-1), rstd.unsqueeze(-1)
        gradients = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, *statistics, weight, weight, ctx.needs_input_grad[:3]
        )
        return *gradients, None

"""Gradients of weights that go into `main_grad`, in that buffer's dtype.

A product is given a stand-in for each weight: a tensor without values, which takes the gradient in
the dtype that is wanted, and passes it on.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .weights import check_unchanged, versions

#: Takes the weights and their gradients, and gives what autograd gets in their place.
Sink = Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor | None]]


def get_dummy_wgrad(shape: Sequence[int], dtype: torch.dtype, zero: bool = False) -> Tensor:
    """A gradient that only makes autograd run a weight's hooks. It is unset unless `zero`."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return (torch.zeros if zero else torch.empty)(tuple(shape), dtype=dtype, device=device)


def gradient_dtype(weight: Tensor) -> torch.dtype:
    """Megatron's FSDP has no buffer before backward, and fp32 serves any."""
    buffer = getattr(weight, "main_grad", None)
    return torch.float32 if buffer is None else buffer.dtype


def accumulate(weight: Any, gradient: Tensor, overwrites: bool) -> Tensor | None:
    if hasattr(weight, "get_main_grad"):
        weight.main_grad = weight.get_main_grad()
    buffer = getattr(weight, "main_grad", None)
    if buffer is None:
        raise RuntimeError("with fuse_wgrad_accumulation=True, each weight needs a main_grad")
    if overwrites or getattr(weight, "overwrite_main_grad", False):
        buffer.copy_(gradient.view(buffer.shape))
    else:
        buffer.add_(gradient.view(buffer.shape))
    if not hasattr(weight, "grad_added_to_main_grad"):
        return None
    weight.grad_added_to_main_grad = True
    new = torch.zeros if getattr(weight, "zero_out_wgrad", False) else torch.empty
    return new(weight.shape, dtype=weight.dtype, device=weight.device)


def _stand_in(shape: Sequence[int], first: Tensor, sink: Sink | None) -> Tensor:
    dtype = first.dtype if sink is None else gradient_dtype(first)
    return torch.empty_strided(shape, (0,) * len(shape), dtype=dtype, device=first.device)


def _pass_on(ctx: Any, grads: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
    check_unchanged(ctx.weights, ctx.versions)
    return None, *(grads if ctx.sink is None else ctx.sink(ctx.weights, grads))


class _StandIns(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sink: Sink | None, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.sink, ctx.weights, ctx.versions = sink, weights, versions(weights)
        made = [_stand_in(weight.shape, weights[0], sink) for weight in weights]
        pairs = zip(made, weights, strict=True)
        ctx.mark_non_differentiable(*[one for one, weight in pairs if not weight.requires_grad])
        return tuple(made)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return _pass_on(ctx, grads)


def stand_ins(weights: Sequence[Tensor], sink: Sink | None) -> list[Tensor]:
    """Without a sink, their gradients go to the weights."""
    return list(_StandIns.apply(sink, *weights))


class _StackedStandIn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sink: Sink | None, *weights: Tensor) -> Tensor:
        ctx.sink, ctx.weights, ctx.versions = sink, weights, versions(weights)
        return _stand_in((len(weights), *weights[0].shape), weights[0], sink)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _pass_on(ctx, grad.unbind())


def stacked_stand_in(weights: Sequence[Tensor], sink: Sink | None) -> Tensor:
    """One for all experts, as `[experts, out, in]`."""
    result: Tensor = _StackedStandIn.apply(sink, *weights)
    return result


class _PlainProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, *standing: Tensor
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.dtype, ctx.sizes = standing[0].dtype, [len(one) for one in standing]
        return torch.nn.functional.linear(x, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (wants_dx, _, wants_db, *_) = ctx.saved_tensors, ctx.needs_input_grad
        with torch.autocast(dy.device.type, enabled=False):
            if dy.is_cuda and dy.dtype != ctx.dtype == torch.float32:
                dw = torch.mm(dy.T, x, out_dtype=ctx.dtype)
            else:
                wide = torch.promote_types(dy.dtype, ctx.dtype)
                dw = dy.T.to(wide) @ x.to(wide)
            dx = dy @ weight if wants_dx else None
        return dx, None, dy.sum(0) if wants_db else None, *dw.split_with_sizes(ctx.sizes)


def plain_product(
    x: Tensor, weight: Tensor, bias: Tensor | None, standing: Sequence[Tensor]
) -> Tensor:
    """`F.linear`, whose weight's gradient goes to the stand-ins unrounded."""
    y: Tensor = _PlainProduct.apply(x.reshape(-1, x.shape[-1]), weight, bias, *standing)
    return y.view(*x.shape[:-1], len(weight))

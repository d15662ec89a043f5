"""The gather of a mixture's tokens and the sum of its results, with gradients that repeat."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ...ops.blocks import choices
from ...ops.blocks.choices import Routing
from ...ops.planning import exported


def gather(x: Tensor, routing: Routing) -> Tensor:
    """A row for each choice, sorted by expert."""
    if not _trains(x):
        return x.index_select(0, routing.tokens)
    return exported.apply(_Gather, x, routing.tokens, routing.places)


def weighted_sum(rows: Tensor, routing: Routing, weights: Tensor, dtype: torch.dtype) -> Tensor:
    if not _trains(rows, weights):
        return choices.weighted_sum(rows, routing.places, weights, dtype)
    return exported.apply(_WeightedSum, rows, routing.places, weights, dtype)


def _trains(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


class _Gather(torch.autograd.Function):
    """torch's own backward adds with atomics, in the tokens' dtype."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return x.index_select(0, tokens)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return choices.weighted_sum(grad, ctx.saved_tensors[0], None, grad.dtype), None, None


class _WeightedSum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, places: Tensor, weights: Tensor, dtype: torch.dtype
    ) -> Tensor:
        ctx.save_for_backward(rows, places, weights)
        return choices.weighted_sum(rows, places, weights, dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        dweights, drows = choices.sum_gradients(grad, *ctx.saved_tensors)
        return drows, None, dweights, None

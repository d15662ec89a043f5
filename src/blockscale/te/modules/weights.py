"""Several parameters as one matrix, and the test of whether parameters have changed."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from ...ops.planning.plans import PLAIN_TYPES, is_eager
from ...torch_private import alias, version_of


def versions(weights: Sequence[Tensor]) -> list[int]:
    return [0 if weight.is_inference() else version_of(weight) for weight in weights]


def check_unchanged(weights: Sequence[Tensor], before: list[int]) -> None:
    """autograd's own check, for weights whose memory backward reads through other tensors."""
    if versions(weights) != before:
        raise RuntimeError("a weight was modified in place between forward and backward")


@functools.cache
def _optimizer_steps() -> list[int]:
    """Counts from its first call, so that an import installs no hook."""
    count = [0]

    def add(*_: object) -> None:
        count[0] += 1

    register_optimizer_step_post_hook(add)
    return count


def stamp(weights: Sequence[Tensor]) -> tuple[object, ...]:
    """It changes when the weights may have. Fused optimizers and Megatron write without a new
    version, so any optimizer's step counts."""
    addresses = [weight.data_ptr() if type(weight) in PLAIN_TYPES else 0 for weight in weights]
    return _optimizer_steps()[0], versions(weights), addresses


def neighbours(sizes: Sequence[int], depth: int, **options: Any) -> list[Tensor]:
    """Empty matrices that `as_one` need not copy. Each counts its own versions."""
    return [part.data for part in torch.empty(sum(sizes), depth, **options).split(list(sizes))]


def move_together(weights: Sequence[Tensor]) -> None:
    """For parameters that have just got new memory, which nothing else refers to."""
    first = weights[0]
    is_alike = all(
        is_eager(w) and (w.dtype, w.device) == (first.dtype, first.device) for w in weights
    )
    if is_alike and not are_neighbours(weights):
        options = {"dtype": first.dtype, "device": first.device}
        places = neighbours([*map(len, weights)], first.shape[1], **options)
        for weight, place in zip(weights, places, strict=True):
            weight.data = place.copy_(weight.data)


def are_neighbours(weights: Sequence[Tensor]) -> bool:
    first = weights[0]
    if not (is_eager(first) and PLAIN_TYPES.issuperset(map(type, weights))):
        return False
    end, storage = first.data_ptr(), first.untyped_storage()
    dtype, depth = first.dtype, first.shape[1]
    for weight in weights:
        is_alike = weight.dtype is dtype and weight.shape[1] == depth
        if not (is_alike and weight.data_ptr() == end and weight.is_contiguous()):
            return False
        end += weight.nbytes
    return end <= storage.data_ptr() + storage.nbytes()


def _spanning(neighbours: Sequence[Tensor]) -> Tensor:
    rows, depth = sum([weight.shape[0] for weight in neighbours]), neighbours[0].shape[1]
    return alias(neighbours[0], (rows, depth), (depth, 1), 0)


class _InPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> Tensor:
        ctx.weights, ctx.versions = weights, versions(weights)
        ctx.sizes = [weight.shape[0] for weight in weights]
        return _spanning(weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        check_unchanged(ctx.weights, ctx.versions)
        return grad.split_with_sizes(ctx.sizes)


def as_one(weights: Sequence[Tensor]) -> Tensor:
    """The rows of all. It is a copy only if they no longer lie side by side."""
    if len(weights) == 1:
        return weights[0]
    if not are_neighbours(weights):
        return torch.cat(list(weights))
    whole: Tensor = _InPlace.apply(*weights) if torch.is_grad_enabled() else _spanning(weights)
    return whole

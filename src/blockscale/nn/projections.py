"""Runs several `Linear`s as one step, without calling them."""

from collections.abc import Sequence
from typing import Any

import torch

from ..checks import is_dtensor
from ..jobs.casts import FunctionName
from ..torch_private import has_hooks
from .layer import Norm, Stack, run_layers
from .linear import Linear

__all__ = ["Norm", "can_fuse", "can_stack", "feed_forward", "is_plain", "project"]


def is_plain(module: object, kind: type) -> bool:
    """Whether the module's `forward` is that of `kind`."""
    return type(module) is kind and "forward" not in module.__dict__


def can_fuse(layers: Sequence[Any]) -> bool:
    """Whether a call of each would run `Linear.forward` on whole weights, and nothing else."""
    for layer in layers:
        if not is_plain(layer, Linear) or is_dtensor(layer.weight):
            return False
    return not has_hooks(*layers)


def can_stack(layers: Sequence[Any]) -> bool:
    """Whether they can also share the cast of their input, and each GEMM."""
    if not can_fuse(layers):
        return False
    first = _kind(layers[0])
    return all(_kind(layer) == first for layer in layers[1:])


def _kind(layer: Linear) -> tuple[object, ...]:
    weight, bias = layer.weight, layer.bias
    facts = weight.shape[1], weight.dtype, weight.device, None if bias is None else bias.dtype
    return layer._recipe, layer.training, *facts


def project(
    x: torch.Tensor, layers: Sequence[Linear], norm: Norm | None = None
) -> Sequence[torch.Tensor]:
    """Each layer's result for `x`, or for its norm. They must pass `can_stack`."""
    stack = Stack.of(layers)
    y = run_layers(x, [stack], norm)
    if len(layers) == 1:
        return (y,)
    # Copies, because models take these for dense, and a view of v would keep q and k alive.
    widths = [weight.shape[0] for weight in stack.weights]
    return torch.split_with_sizes_copy(y, widths, -1)  # type: ignore[func-returns-value, return-value]


def feed_forward(
    x: torch.Tensor,
    gate_up: Sequence[Linear],
    down: Linear,
    activation: FunctionName,
    norm: Norm | None = None,
) -> torch.Tensor:
    """`down(activation(gate) * up)`. `gate_up` is two layers, or one with the gate's rows first."""
    return run_layers(x, [Stack.of(gate_up), Stack.of((down,))], norm, activation)

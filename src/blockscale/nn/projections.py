"""Runs several `Linear`s as one step, without calling them."""

from collections.abc import Sequence
from typing import Any

import torch

from ..checks import is_dtensor
from ..jobs.casts import FunctionName
from .linear import Linear
from .stacks import Norm, Stack, run_layers, weight_and_bias
from .step.recomputation import is_hooked

__all__ = ["Norm", "can_fuse", "can_stack", "feed_forward", "is_plain", "project"]


def is_plain(module: object, kind: type) -> bool:
    """Whether the module's `forward` is that of `kind`."""
    return type(module) is kind and "forward" not in module.__dict__


def can_fuse(layers: Sequence[Any]) -> bool:
    """Whether a call of each would run `Linear.forward` on whole weights, and nothing else."""
    for layer in layers:
        if not is_plain(layer, Linear) or is_dtensor(weight_and_bias(layer)[0]):
            return False
    return not is_hooked(*layers)


def can_stack(layers: Sequence[Any]) -> bool:
    """Whether they can also share the cast of one input, and each GEMM."""
    first = None
    for layer in layers:
        if not is_plain(layer, Linear):
            return False
        weight, bias = weight_and_bias(layer)
        kind = layer._recipe, layer.training, weight.dtype, None if bias is None else bias.dtype
        if is_dtensor(weight) or kind != (first := first or kind):
            return False
    return not is_hooked(*layers)


def project(
    x: torch.Tensor, layers: Sequence[Linear], norm: Norm | None = None
) -> Sequence[torch.Tensor]:
    """Each layer's result for `x`, or for its norm. They must pass `can_stack`.

    The results are copies: models take them for dense, and a view of v would keep q and k alive.
    """
    return run_layers(x, [Stack.of(layers)], norm)


def feed_forward(
    x: torch.Tensor,
    gate_up: Sequence[Linear],
    down: Linear,
    activation: FunctionName,
    norm: Norm | None = None,
) -> torch.Tensor:
    """`down(activation(gate) * up)`. `gate_up` is two layers, or one with the gate's rows first."""
    return run_layers(x, [Stack.of(gate_up), Stack.of((down,))], norm, activation)[0]

"""A look-up for plans of several tensors, whose facts are quicker to compare than to read."""

from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

import torch

from ...torch_private import TensorGuards
from .plans import cache

_T = TypeVar("_T")
#: Under one key. Plans that it does not tell apart are tried in turn.
_MOST_PLANS = 8


def find(key: Hashable, tensors: Sequence[torch.Tensor]) -> Any:
    """What was kept for tensors with the same types, dtypes, devices, shapes, strides and
    `requires_grad`, or `None`. A guard also fails on a tensor that it gets twice."""
    for guards, planned in cache.get(key, ()):
        if guards.check(*tensors):
            return planned
    return None


def keep(key: Hashable, tensors: Sequence[torch.Tensor], planned: _T) -> _T:
    if len(set(map(id, tensors))) == len(tensors):  # else its guard would only push others out
        guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        cache.put(key, [(guards, planned), *cache.get(key, ())][:_MOST_PLANS])
    return planned

"""Weights that lie in memory or are computed on demand, and that read like those of a file."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..tensor import Encoding, QuantizedTensor
from .files.container import DTYPE_NAMES, Spec, StoredTensor
from .storage import Shape
from .weights import SavedWeight, Weight, decoded

CPU = torch.device("cpu")


class Derived(NamedTuple):
    """A weight, and those of the checkpoint that it is made of."""

    weight: Weight
    sources: list[Weight]


class _HeldTensor(StoredTensor):
    """Its `path` is a function that gives the tensor. Each read calls it."""

    def read(self, first: int, count: int) -> torch.Tensor:
        get: Any = self.path
        flat: torch.Tensor = get().detach().reshape(-1)
        first += self.offset // flat.element_size()
        return flat[first : first + count].to(CPU).contiguous()


def held_tensor(name: str, spec: Spec, get: Callable[[], torch.Tensor]) -> StoredTensor:
    return _HeldTensor(name, *spec, get, 0)  # type: ignore[arg-type]


def held_plain(
    name: str, shape: Shape, dtype: torch.dtype, get: Callable[[], torch.Tensor]
) -> Weight:
    spec = Spec(DTYPE_NAMES[dtype], tuple(shape))
    return Weight(name, spec.shape, {"data": held_tensor(name, spec, get)})


def held_packed(
    name: str, shape: Shape, encoding: Encoding, get: Callable[[], QuantizedTensor]
) -> SavedWeight:
    def part(key: str, spec: Spec) -> StoredTensor:
        return held_tensor(f"{name}.{key}", spec, lambda: get()._parts()[key])

    parts: dict[Any, StoredTensor] = {
        key: part(key, Spec(DTYPE_NAMES[buffer.dtype], buffer.shape))
        for key, buffer in encoding.specs(shape).items()
    }
    return SavedWeight(name, tuple(shape), parts, encoding)


def values_of(weight: Weight, dtype: torch.dtype, device: torch.device = CPU) -> torch.Tensor:
    """All of a weight, as `dtype` unless it is stored as it is."""
    if type(weight) is Weight:
        return weight.parts["data"].load().to(device)
    return torch.cat([run.flatten() for run in decoded(weight, dtype, device)]).view(weight.shape)

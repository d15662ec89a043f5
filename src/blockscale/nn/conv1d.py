"""transformers' `Conv1D`, the Linear of GPT-2, which holds its weight as `[in, out]`."""

import functools
from typing import Any, SupportsIndex

import torch

from .layer import RecipeLayer
from .recipes import name_of


def is_conv1d(kind: type) -> bool:
    return (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")


class TransposedLayer(RecipeLayer):
    def _out_by_in(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.t()

    def __repr__(self) -> str:
        return f"Conv1D(nf={self.nf}, nx={self.nx}, recipe={name_of(self._recipe)})"

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return _empty, (type(self).__bases__[1],), self.__getstate__()


@functools.cache
def with_recipe(conv1d: type) -> type[TransposedLayer]:
    """A subclass, because peft and transformers tell the weight's layout by `isinstance`."""
    return type("Conv1D", (TransposedLayer, conv1d), {"__module__": __name__})


def _empty(conv1d: type) -> TransposedLayer:
    """Pickles name this function, since the class has no name to be imported by."""
    return object.__new__(with_recipe(conv1d))

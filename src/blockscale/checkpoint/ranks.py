"""Layers that are stored as one, one tensor-parallel rank after another, taken apart again."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch

from .dialects.base import Ranks
from .files.container import CheckpointError
from .weights import PackedWeight, PartialWeight, Weight


@dataclass(frozen=True)
class RankedRows(PartialWeight):
    """The same rows of every rank's shard."""

    ranks: int
    divisible = False

    @property
    def format_name(self) -> str | None:
        return self.within.format_name

    def slabs(self, device: torch.device, whole: bool) -> Iterator[torch.Tensor]:
        (values,) = self.within.values(device, whole=True)
        shards = values.view(self.ranks, -1, self.shape[1])
        yield shards.narrow(1, self.first_row, self.shape[0] // self.ranks).reshape(self.shape)


def split_ranks(weights: Mapping[str, Weight], ranks: Ranks) -> Iterator[Weight]:
    """All of `weights`, with the layers of each that `ranks` holds in its place."""
    for weight in weights.values():
        if not (isinstance(weight, PackedWeight) and ranks.holds(weight.name)):
            yield weight
            continue
        first = 0
        for name, count in ranks.rows(weight.name, weight.shape[0]).items():
            if name in weights:
                raise CheckpointError(f"{name!r} is there both on its own and in {weight.name!r}")
            shape = count * ranks.count, weight.shape[1]
            yield RankedRows(name, shape, weight.parts, weight, first, ranks.count)
            first += count

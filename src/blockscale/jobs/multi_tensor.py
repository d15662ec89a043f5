"""The jobs on lists of tensors that are read as flat memory."""

from __future__ import annotations

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class MultiTensorJob:
    """Tensors: each list in turn, the scalars on the device, the numbers, then any result.

    The tensors of one item are dense and in the same order in memory, so they are read as flat.
    Lists and scalars have the names of the public function's parameters.
    """

    sizes: tuple[int, ...]
    lists: dict[str, tuple[torch.dtype, ...]]
    on_device: dict[str, torch.dtype]
    numbers: tuple[str, ...]

    @property
    def is_empty(self) -> bool:
        return not self.sizes


@dataclass(frozen=True)
class ScaleJob(MultiTensorJob):
    pass


@dataclass(frozen=True)
class NormJob(MultiTensorJob):
    #: The largest magnitude, not the root of the sum of squares.
    largest: bool
    per_tensor: bool


@dataclass(frozen=True)
class AdamJob(MultiTensorJob):
    maximize: bool
    decoupled_weight_decay: bool
    bias_correction: bool
    #: An element of a master counts only while it rounds to its parameter's.
    follow_params: bool = False
    #: How bf16 moments and bf16 parameters are rounded.
    stochastic_moments: bool = False
    stochastic_params: bool = False


@dataclass(frozen=True)
class SgdJob(MultiTensorJob):
    maximize: bool
    nesterov: bool
    wd_after_momentum: bool
    #: As in `AdamJob`.
    follow_params: bool = False
    stochastic_moments: bool = False
    stochastic_params: bool = False


@dataclass(frozen=True)
class HistoryJob(MultiTensorJob):
    """`sizes` are those of the amax histories. The number "limit" is what an amax is scaled to."""

    most_recent: bool


#: Added to a norm before the limit is divided by it, as in torch's clipping.
CLIP_EPSILON = 1e-6
#: The third word of Philox's counter in an update. The results of a cast have 0 and 1.
UPDATE_STREAM = 2

"""The jobs on lists of tensors that are read as flat memory."""

from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch

#: Added to a norm before the limit is divided by it, as in torch's clipping.
CLIP_EPSILON = 1e-6
#: The third word of Philox's counter in an update. The results of a cast have 0 and 1.
UPDATE_STREAM = 2

Settings = TypeVar("Settings")
Dtypes = tuple[torch.dtype, ...]


class Lists(NamedTuple):
    """The dtype of each tensor in each list. A list that the call lacks is empty."""

    tensors: Dtypes = ()
    out: Dtypes = ()
    histories: Dtypes = ()
    scales: Dtypes = ()
    params: Dtypes = ()
    grads: Dtypes = ()
    masters: Dtypes = ()
    exp_avgs: Dtypes = ()
    exp_avg_sqs: Dtypes = ()
    max_exp_avg_sqs: Dtypes = ()
    momentum_buffers: Dtypes = ()
    steps: Dtypes = ()


@dataclass(frozen=True)
class MultiTensorJob(Generic[Settings]):
    """Tensors: each list in turn, the scalars on the device, the numbers, then any result.

    Item i is tensor i of every list. Its tensors are dense and in the same order in memory, so they
    are read as flat. Lists and scalars have the names of the public function's parameters.
    """

    sizes: tuple[int, ...]
    lists: Lists
    on_device: dict[str, torch.dtype]
    numbers: tuple[str, ...]
    settings: Settings

    @property
    def list_names(self) -> list[str]:
        return [name for name, dtypes in self.lists._asdict().items() if dtypes]


class NormSettings(NamedTuple):
    #: The largest magnitude, not the root of the sum of squares.
    largest: bool
    per_tensor: bool


class AdamSettings(NamedTuple):
    """These and `SgdSettings` are explained with the public functions."""

    maximize: bool
    decoupled_weight_decay: bool
    bias_correction: bool
    follow_params: bool
    stochastic_moments: bool
    stochastic_params: bool


class SgdSettings(NamedTuple):
    maximize: bool
    nesterov: bool
    wd_after_momentum: bool
    follow_params: bool
    stochastic_moments: bool
    stochastic_params: bool


class HistorySettings(NamedTuple):
    most_recent: bool


AnyJob = MultiTensorJob[Any]
ScaleJob = MultiTensorJob[None]
NormJob = MultiTensorJob[NormSettings]
AdamJob = MultiTensorJob[AdamSettings]
SgdJob = MultiTensorJob[SgdSettings]
#: `sizes` are those of the amax histories. The number "limit" is what an amax is scaled to.
HistoryJob = MultiTensorJob[HistorySettings]

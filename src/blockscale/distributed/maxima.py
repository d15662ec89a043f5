"""Maxima of a matrix that tensor parallelism divides, so that shards cast as the whole would."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..formats import Format
from ..layouts import DIRECTIONS
from ..ops import amax
from ..ops.casts.delayed import choose_scale
from ..torch_private import all_reduce, wait_tensor


class Split(NamedTuple):
    """The axis of a matrix that tensor parallelism divides, and the name of the process group."""

    axis: int
    group: str

    def cuts_scales(self, format: Format, axes: Sequence[int]) -> bool:
        """Whether a scale of blocks along these axes depends on values that other ranks hold."""
        return format.takes_amax or (format.takes_line_amax and self.axis in axes)


def largest_of_ranks(maxima: torch.Tensor, group: str) -> torch.Tensor:
    return wait_tensor(all_reduce(maxima, "max", group))


def maxima_of_whole(
    shard: torch.Tensor, format: Format, axes: Sequence[int], hadamard: bool, split: Split | None
) -> list[torch.Tensor]:
    """The `amax=` of the cast along each axis. `hadamard` applies to that along axis 0."""
    per_line = format.takes_line_amax
    maxima: list[torch.Tensor] = []
    for axis in axes:
        if maxima and not (per_line or hadamard):
            return maxima * 2
        largest = amax(shard, hadamard and axis == 0, DIRECTIONS[axis], per_line=per_line)
        if split is not None and (not per_line or axis == split.axis):
            largest = largest_of_ranks(largest, split.group)
        maxima.append(largest)
    return maxima


def delayed_scale_of_whole(
    seen: torch.Tensor, dtype: torch.dtype, format: Format, stored: torch.Tensor, split: Split
) -> tuple[torch.Tensor, torch.Tensor]:
    """`choose_scale` with the maximum of all ranks, from the one that it gave for this shard."""
    return choose_scale(largest_of_ranks(seen, split.group).to(dtype).view(1, 1), format, stored)

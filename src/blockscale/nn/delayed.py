"""The state of delayed scaling: a scale and a history of maxima for each of a Linear's operands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .. import multi_tensor
from ..distributed.maxima import largest_of_ranks
from ..formats import Format
from ..ops.planning import plans
from ..ops.planning.registered import Written, register
from ..torch_private import foreach_copy
from .recipes import Recipe


class Scaling:
    """Not a module's buffer, so that `Module.to(dtype)`, DDP and state dicts leave it alone.

    Rows are of the input, the weight and the gradient. A scale is zero while its history is empty.
    """

    def __init__(self, steps: int, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.scales = torch.zeros(3, dtype=torch.float32, device=device)
            self.histories = torch.zeros(3, steps, dtype=torch.float32, device=device)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.scales, self.histories = state["scales"], state["histories"]
        if isinstance(self.scales, list):  # version 1, in which an empty history had a scale of 1
            with torch.inference_mode(False):
                self.histories = torch.stack(state["histories"])
                self.scales = torch.stack(state["scales"]) * self.histories.any(dim=1)

    def on(self, device: torch.device) -> Scaling:
        if self.scales.device == device:
            return self
        moved = Scaling(self.histories.shape[1], device)
        if not self.scales.is_meta:
            moved.scales.copy_(self.scales)
            moved.histories.copy_(self.histories)
        return moved

    def clear(self) -> None:
        """In place, so that a captured graph follows."""
        self.scales.zero_()
        self.histories.zero_()

    def update(self, seen: Sequence[torch.Tensor], recipe: Recipe, group: str | None) -> None:
        """Sets the next step's scales from the maxima of this one."""
        if group is not None:
            seen = largest_of_ranks(torch.stack(list(seen)), group).unbind()
        state = self.scales, self.histories
        settings = seen, recipe.formats, recipe.margin, recipe.algorithm
        if plans.is_eager(seen[-1]):
            _update(state, *settings)
        else:
            _update_op(Written(state), *settings)


def _update(
    state: tuple[torch.Tensor, torch.Tensor],
    seen: Sequence[torch.Tensor],
    formats: Sequence[Format],
    margin: int,
    algorithm: Any,
) -> None:
    scales, histories = state[0].unbind(), state[1].unbind()
    foreach_copy(state[1][:, 0].unbind(), seen)
    # The input and the weight share a launch if they share a format.
    parts = ((0, 2), (2, 3)) if formats[0].name == formats[1].name else ((0, 1), (1, 2), (2, 3))
    for i, end in parts:
        multi_tensor.update_scales(
            histories[i:end], scales[i:end], formats[i], margin=margin, algorithm=algorithm
        )


# One op, since compilers handle writes to several views of one storage poorly.
_update_op = register("update_scaling", _update)

"""The state of delayed scaling: a scale and a history of maxima for each of a Linear's operands."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from .. import multi_tensor
from .casts import largest_of_ranks
from .recipes import Recipe


class Scaling:
    """It is no buffer, so that `Module.to(dtype)`, DDP and the state dict all leave it alone."""

    def __init__(self, steps: int, device: torch.device) -> None:
        # Of the input, the weight and the gradient. Each has its own storage, as compilers
        # handle writes to views of one storage poorly.
        with torch.inference_mode(False):
            self.scales = [torch.ones((), dtype=torch.float32, device=device) for _ in range(3)]
            self.histories = [
                torch.zeros(steps, dtype=torch.float32, device=device) for _ in range(3)
            ]

    @property
    def weight_scale(self) -> torch.Tensor:
        return self.scales[1]

    def on(self, device: torch.device) -> Scaling:
        if self.scales[0].device == device:
            return self
        moved = Scaling(len(self.histories[0]), device)
        if not self.scales[0].is_meta:
            for new, old in zip(
                moved.scales + moved.histories, self.scales + self.histories, strict=True
            ):
                new.copy_(old)
        return moved

    def update(self, seen: Sequence[torch.Tensor], recipe: Recipe, group: str | None) -> None:
        """Sets the next step's scales from the maxima of this one."""
        if group is not None:
            seen = largest_of_ranks(torch.stack(list(seen)), group).unbind()
        torch._foreach_copy_([history[0] for history in self.histories], list(seen))
        alike = 2 if recipe.input == recipe.weight else 1
        for first, end in ((0, alike), *((n, n + 1) for n in range(alike, 3))):
            multi_tensor.update_scales(
                self.histories[first:end],
                self.scales[first:end],
                recipe.formats[first],
                margin=recipe.margin,
                algorithm=recipe.algorithm,
            )

"""The state of delayed scaling: a scale and a history of maxima for each of a Linear's operands."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple
from weakref import WeakValueDictionary

import torch

from .. import multi_tensor, torch_private
from ..distributed.maxima import largest_of_ranks
from ..ops.planning import plans
from ..ops.planning.registered import Written, register
from .recipes import Recipe


class Scaling:
    """Not a module's buffer, so that `Module.to(dtype)`, DDP and state dicts leave it alone.

    Rows are of the input, the weight and the gradient. A scale is zero while its history is empty.
    """

    _rows: list[tuple[torch.Tensor, ...]] | None = None
    #: If set, it gets the maxima of each eager step, and must see to the update itself.
    recorder: Callable[[Sequence[torch.Tensor]], None] | None = None

    def __init__(self, steps: int, device: torch.device, groups: tuple[int, ...] = ()) -> None:
        """With `groups`, a row has an element for each expert."""
        with torch.inference_mode(False):
            self.scales = torch.zeros(3, *groups, dtype=torch.float32, device=device)
            self.histories = torch.zeros(3, *groups, steps, dtype=torch.float32, device=device)

    def __getstate__(self) -> dict[str, Any]:
        return {"scales": self.scales, "histories": self.histories}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.scales, self.histories = state["scales"], state["histories"]
        if isinstance(self.scales, list):  # version 1, in which an empty history had a scale of 1
            with torch.inference_mode(False):
                self.histories = torch.stack(state["histories"])
                self.scales = torch.stack(state["scales"]) * self.histories.any(dim=1)

    def on(self, device: torch.device) -> Scaling:
        if self.scales.device == device:
            return self
        moved = Scaling(self.histories.shape[-1], device, self.scales.shape[1:])
        if not self.scales.is_meta:
            moved.scales.copy_(self.scales)
            moved.histories.copy_(self.histories)
        return moved

    def clear(self) -> None:
        """In place, so that a captured graph follows."""
        self.scales.zero_()
        self.histories.zero_()

    def rows(self) -> list[tuple[torch.Tensor, ...]]:
        """For each operand of each expert: its history, that one's newest slot, and its scale."""
        if self._rows is None:
            with torch.inference_mode(False):
                self._rows = _rows(self.scales, self.histories)
        return self._rows


def _rows(scales: torch.Tensor, histories: torch.Tensor) -> list[tuple[torch.Tensor, ...]]:
    scales, histories = scales.view(-1), histories.flatten(0, -2)
    return list(zip(histories, histories[:, 0], scales, strict=True))


class Group(NamedTuple):
    """The states of layers that share their casts. Each gets the same maxima."""

    scalings: Sequence[Scaling]
    recipe: Recipe

    def scales(self) -> torch.Tensor:
        """The smallest, which clips none of the layers. So a lack of history wins."""
        scales = self.scalings[0].scales
        for other in self.scalings[1:]:
            scales = torch.minimum(scales, other.scales)
        return scales

    def rules(self) -> list[_Rule]:
        recipe = self.recipe
        formats: Any = recipe.formats  # a delayed recipe has all three
        return [(format.name, recipe.margin, recipe.algorithm) for format in formats]

    def update(self, seen: Sequence[torch.Tensor], ranks: str | None) -> None:
        """Called in backward, with this step's maxima. They set the next step's scales."""
        if ranks is not None:
            seen = largest_of_ranks(torch.stack(list(seen)), ranks).unbind()
        rules = self.rules()
        if plans.is_eager(seen[-1]):
            pending = Updates.of_this_backward()
            for scaling in self.scalings:
                if scaling.recorder is None:
                    pending.add(scaling.rows(), seen, rules)
                else:
                    scaling.recorder(seen)
        else:
            states = [(scaling.scales, scaling.histories) for scaling in self.scalings]
            _update_op(Written(states), seen, rules)


#: The format's name, the margin and the algorithm.
_Rule = tuple[str, int, Any]


class Updates:
    """Gathers updates, so that all which follow one rule share their launches."""

    #: By backward pass. Only that pass's callback holds them, so a failed one leaves nothing.
    _pending: ClassVar[WeakValueDictionary[int, Updates]] = WeakValueDictionary()

    def __init__(self) -> None:
        self._uses: Counter[int] = Counter()
        self._batches: defaultdict[tuple[Any, ...], list[Any]] = defaultdict(list)

    @classmethod
    def of_this_backward(cls) -> Updates:
        """They are applied when it ends."""
        task = torch_private.current_graph_task()
        updates = cls._pending.get(task)
        if updates is None:
            updates = cls._pending[task] = cls()
            torch_private.after_backward(updates.apply)
        return updates

    def add(
        self,
        rows: Sequence[tuple[torch.Tensor, ...]],
        seen: Sequence[torch.Tensor],
        rules: Sequence[_Rule],
    ) -> None:
        # A layer that ran several times gets its updates in turn.
        self._uses[id(rows)] += 1
        turn, device = self._uses[id(rows)], seen[0].device
        if seen[0].dim():  # of experts
            rules = [rule for rule in rules for _ in range(len(seen[0]))]
            seen = [maximum for vector in seen for maximum in vector.unbind()]
        for row, maximum, rule in zip(rows, seen, rules, strict=True):
            self._batches[turn, device, rule].append((*row, maximum))

    def apply(self) -> None:
        for key in sorted(self._batches, key=lambda key: key[0]):
            histories, slots, scales, seen = zip(*self._batches[key], strict=True)
            format, margin, algorithm = key[2]
            torch_private.foreach_copy(slots, seen)
            multi_tensor.update_scales(
                histories, scales, format, margin=margin, algorithm=algorithm
            )


def _update(
    states: Sequence[tuple[torch.Tensor, torch.Tensor]],
    seen: Sequence[torch.Tensor],
    rules: Sequence[_Rule],
) -> None:
    updates = Updates()
    for rows in [_rows(*state) for state in states]:
        updates.add(rows, seen, rules)
    updates.apply()


# One op, since compilers handle writes to several views of one storage poorly.
_update_op = register("update_scaling", _update)

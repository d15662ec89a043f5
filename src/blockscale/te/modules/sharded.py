"""What modules share whose weights are rows of one matrix, of which each rank has a part."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...torch_private import parameters_of
from . import parallel
from .base import TransformerEngineBaseModule
from .weights import are_neighbours, move_together


class Sharded(TransformerEngineBaseModule):
    weight_names: list[str]
    bias_names: list[str]

    def _set_features(self, in_features: int, out_features: int, parallel_mode: str | None) -> None:
        if parallel_mode == "column":
            out_features = parallel.shard_size("out_features", out_features, self.tp_size)
        elif parallel_mode == "row":
            in_features = parallel.shard_size("in_features", in_features, self.tp_size)
        elif parallel_mode is not None:
            raise ValueError(
                f"parallel_mode must be 'column', 'row' or None, got {parallel_mode!r}"
            )
        self.in_features, self.out_features = in_features, out_features
        self.parallel_mode = parallel_mode

    def _weight_attributes(self) -> dict[str, Any]:
        return parallel.sharded_along(int(self.parallel_mode == "row"))

    def _bias_attributes(self) -> dict[str, Any]:
        if self.parallel_mode == "row":
            return {"sequence_parallel": self.sequence_parallel}
        return parallel.sharded_along(0) if self.parallel_mode == "column" else {}

    def reset_parameters(self, defer_init: bool | None = False) -> None:
        """Give all parameters their first values. Those on "meta" move to the default device."""
        was_meta = self._tensors(self.weight_names)[0].is_meta
        super().reset_parameters(defer_init)
        if was_meta and not defer_init:
            self._move_together()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # A wrapper may have taken them, and then they are not this module's to move.
        weights: list[Any] = [parameters_of(self).get(name) for name in self.weight_names]
        are_own = len(weights) > 1 and all(weight is not None for weight in weights)
        were_together = are_own and (weights[0].is_meta or are_neighbours(weights))
        super()._apply(fn, recurse)
        if were_together:
            self._move_together()
        return self

    def _move_together(self) -> None:
        weights = self._tensors(self.weight_names)
        if len(weights) > 1 and not weights[0].is_meta:
            move_together(weights)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.use_bias}"

"""What makes a layer with a weight and a bias run its three GEMMs in a recipe's formats."""

from collections.abc import Callable
from typing import Any

import torch

from ..checks import is_dtensor
from ..torch_private import FSDP_MARK
from .delayed import Scaling
from .peers import Peers
from .recipes import Recipe, get_recipe
from .stacks import Stack, run_layers
from .step import tensor_parallel
from .step.weight_cache import WeightCache


class RecipeLayer(torch.nn.Module):
    """The base of `Linear`, `GroupedLinear` and a converted `Conv1D`. It adds to no state dict."""

    weight: torch.Tensor
    bias: torch.nn.Parameter
    _recipe: Recipe
    _scaling: Scaling | None = None
    #: Within `cached_weights`.
    _cached: WeightCache | None = None
    #: The layers with which its weight shares a tensor's scale, itself included.
    _peers: Peers = Peers()

    @property
    def recipe(self) -> Recipe:
        """How the operands are cast. Assigning a `Recipe` or a name restarts delayed scaling."""
        return self._recipe

    @recipe.setter
    def recipe(self, recipe: Recipe | str) -> None:
        self._recipe, self._cached = get_recipe(recipe), None
        steps = self._recipe.history
        self._scaling = self._new_scaling(steps) if steps else None

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        stack = Stack.of((self,))
        weight = stack.weights[0]
        if not is_dtensor(weight):
            return run_layers(input, [stack])[0]
        split = tensor_parallel.split_of(weight, self._recipe)

        def on_shard(x: torch.Tensor, shard: torch.Tensor, bias: Any) -> torch.Tensor:
            return run_layers(x, [Stack((self,), [shard], [] if bias is None else [bias], split)])[
                0
            ]

        return tensor_parallel.on_shards(on_shard, input, weight, self.bias, split)

    def _out_by_in(self, weight: torch.Tensor) -> torch.Tensor:
        return weight

    def _new_scaling(self, steps: int) -> Scaling:
        return Scaling(steps, self.weight.device)

    def _scaling_on(self, device: torch.device) -> Scaling:
        """FSDP2 and accelerate move parameters without `_apply`."""
        assert self._scaling is not None
        if self._scaling.scales.device != device:
            self._scaling = self._scaling.on(device)
        return self._scaling

    @property
    def _is_sharded(self) -> bool:
        """FSDP frees the whole weight after forward, and a cached cast would undo that saving."""
        return bool(getattr(self, FSDP_MARK, False))

    def _forget_weight(self) -> None:
        """Casts and maxima of the old values say nothing of the new ones."""
        self._cached = None
        if self._scaling is not None:
            self._scaling.clear()

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        super()._load_from_state_dict(*arguments, **options)
        self._forget_weight()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._cached = None
        if self._scaling is not None:
            self._scaling_on(self.weight.device)
        return self

    def __getstate__(self) -> dict[str, Any]:
        # A copy is outside `cached_weights`, so nothing would ever drop its casts.
        return {**super().__getstate__(), "_cached": None}  # type: ignore[no-untyped-call]

"""What makes a layer with a weight and a bias run its three GEMMs in a recipe's formats."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ..checks import check_input, is_dtensor
from ..distributed.maxima import Split
from ..formats import HADAMARD_POINTS
from ..jobs.casts import FunctionName
from ..layouts import matrix_shape
from ..torch_private import FSDP_MARK
from .delayed import Group, Scaling, joint_scales
from .recipes import Recipe, get_recipe
from .step import tensor_parallel
from .step.description import Projection, Step
from .step.forward import State
from .step.function import Call, run_step
from .step.recomputation import as_in_first_run
from .step.weight_cache import WeightCache


class RecipeLayer(torch.nn.Module):
    """The base of `Linear` and of a converted `Conv1D`. It adds nothing to their state dicts."""

    weight: torch.Tensor
    bias: torch.nn.Parameter
    _recipe: Recipe
    _scaling: Scaling | None = None
    #: Within `cached_weights`.
    _cached: WeightCache | None = None

    @property
    def recipe(self) -> Recipe:
        """How the operands are cast. Assigning a `Recipe` or a name restarts delayed scaling."""
        return self._recipe

    @recipe.setter
    def recipe(self, recipe: Recipe | str) -> None:
        self._recipe, self._cached = get_recipe(recipe), None
        steps = self._recipe.history
        self._scaling = Scaling(steps, self.weight.device) if steps else None

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        stack = Stack.of((self,))
        weight = stack.weights[0]
        if not is_dtensor(weight):
            return run_layers(input, [stack])
        split = tensor_parallel.split_of(weight, self._recipe)

        def on_shard(x: torch.Tensor, shard: torch.Tensor, bias: Any) -> torch.Tensor:
            return run_layers(x, [Stack((self,), [shard], [] if bias is None else [bias], split)])

        return tensor_parallel.on_shards(on_shard, input, weight, self.bias, split)

    def _out_by_in(self, weight: torch.Tensor) -> torch.Tensor:
        return weight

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


class Stack(NamedTuple):
    """Layers that read one input, and the matrices `[N, K]` that they multiply it by."""

    layers: Sequence[RecipeLayer]
    weights: list[torch.Tensor]
    #: All, or none.
    biases: Sequence[torch.Tensor]
    split: Split | None = None

    @classmethod
    def of(cls, layers: Sequence[RecipeLayer]) -> Stack:
        weights, biases = [], []
        for layer in layers:
            weights.append(layer._out_by_in(layer.weight))
            if (bias := layer.bias) is not None:
                biases.append(bias)
        return cls(layers, weights, biases)

    def projection(self, is_delayed: bool, is_cached: bool) -> Projection:
        recipe, first = self.layers[0]._recipe, self.weights[0]
        return Projection(
            (recipe.input.name, recipe.weight.name, recipe.gradient.name),
            recipe.hadamard,
            recipe.stochastic,
            is_delayed,
            tuple([weight.shape[0] for weight in self.weights]),
            first.shape[1],
            first.dtype,
            self.biases[0].dtype if self.biases else None,
            self.split,
            is_cached,
        )

    def delayed_group(self) -> Group | None:
        first = self.layers[0]
        # Evaluation updates no history, so there an outlier would be clipped for good.
        if first._scaling is None or not first.training:
            return None
        device = self.weights[0].device
        return Group([layer._scaling_on(device) for layer in self.layers], first._recipe)


class Norm(NamedTuple):
    """An RMS norm before the layers."""

    weight: torch.Tensor | None
    eps: float


def run_layers(
    x: torch.Tensor,
    stacks: Sequence[Stack],
    norm: Norm | None = None,
    activation: FunctionName | None = None,
) -> torch.Tensor:
    """One stack's results side by side, or the result of a second after a gated `activation`."""
    if type(x) is not torch.Tensor or x.is_nested:  # the step's plan checks the rest
        check_input(x)
    norm_weight, eps = norm or (None, None)
    tensors = [x, norm_weight]
    projections, states, groups, transforms_rows = [], [], [], False
    for stack in stacks:
        tensors += stack.weights
        tensors += stack.biases
        first, group, scales, cached = stack.layers[0], stack.delayed_group(), None, None
        if group is not None:
            trains = any(tensor is not None and tensor.requires_grad for tensor in tensors)
            scales = joint_scales([as_in_first_run(one.scales, trains) for one in group.scalings])
        if first._cached is not None:
            cached = first._cached.casts_of(stack.layers, is_delayed=group is not None)
        if first._recipe.hadamard:
            transforms_rows |= any(weight.requires_grad for weight in stack.weights)
        projections.append(stack.projection(group is not None, cached is not None))
        states.append(State(scales, cached))
        groups.append(group)

    shape, padding = x.shape, 0
    if transforms_rows and torch.is_grad_enabled():
        check_input(x)
        rows, columns = matrix_shape(shape)
        # A weight's gradient reduces over the rows, and zeros add nothing to it.
        if rows % HADAMARD_POINTS != 0:
            padding = -rows % HADAMARD_POINTS
            x = tensors[0] = F.pad(x.reshape(rows, columns), (0, 0, 0, padding))
    norm_dtype = None if norm_weight is None else norm_weight.dtype
    facts = x.shape, x.dtype, result_dtype(x), tuple(projections)
    step = Step(*facts, eps, norm_dtype, activation, padding)
    y = run_step(Call(step, states, groups), tensors)
    return y[:rows].view(*shape[:-1], y.shape[1]) if padding else y


def result_dtype(x: torch.Tensor) -> torch.dtype:
    kind = "cuda" if x.is_cuda else x.device.type  # the first is quicker
    is_autocast = kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_autocast else x.dtype

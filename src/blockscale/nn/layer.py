"""What makes a layer with a weight and a bias run its three GEMMs in a recipe's formats."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ..checks import check_input, is_dtensor
from ..distributed.maxima import Split
from ..formats import HADAMARD_POINTS
from ..jobs.casts import FunctionName, present
from ..layouts import matrix_shape
from ..ops.planning import guarded, plans
from ..torch_private import FSDP_MARK, parameters_of
from .delayed import Group, Scaling
from .recipes import Recipe, get_recipe
from .step import tensor_parallel
from .step.description import Projection, Step
from .step.forward import State
from .step.function import Call, plan_step, run_step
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
            return run_layers(input, [stack])[0]
        split = tensor_parallel.split_of(weight, self._recipe)

        def on_shard(x: torch.Tensor, shard: torch.Tensor, bias: Any) -> torch.Tensor:
            return run_layers(x, [Stack((self,), [shard], [] if bias is None else [bias], split)])[
                0
            ]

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


def weight_and_bias(layer: RecipeLayer) -> tuple[torch.Tensor, torch.Tensor | None]:
    """As attributes they take several times as long, but wrappers may leave them only there."""
    parameters = parameters_of(layer)
    if "weight" in parameters and "bias" in parameters:
        return parameters["weight"], parameters["bias"]
    return layer.weight, layer.bias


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
            weight, bias = weight_and_bias(layer)
            weights.append(layer._out_by_in(weight))
            if bias is not None:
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
) -> Sequence[torch.Tensor]:
    """The result of each layer of the last stack. Between two stacks is a gated `activation`."""
    if type(x) is not torch.Tensor or x.is_nested:  # the step's plan checks the rest
        check_input(x)
    norm_weight, eps = norm or (None, None)
    tensors, dtype = [x, norm_weight], result_dtype(x)
    states, groups, transforms_rows = [], [], False
    for stack in stacks:
        tensors += stack.weights
        tensors += stack.biases
        first, group, state = stack.layers[0], None, _NO_STATE
        if first._scaling is not None or first._cached is not None:
            group = stack.delayed_group()
            state = _state(stack, group, tensors)
        if first._recipe.hadamard:
            transforms_rows |= any(weight.requires_grad for weight in stack.weights)
        states.append(state)
        groups.append(group)

    shape, padding, trains = x.shape, 0, torch.is_grad_enabled()
    if transforms_rows and trains:
        check_input(x)
        rows, columns = matrix_shape(shape)
        # A weight's gradient reduces over the rows, and zeros add nothing to it.
        if rows % HADAMARD_POINTS != 0:
            padding = -rows % HADAMARD_POINTS
            x = tensors[0] = F.pad(x.reshape(rows, columns), (0, 0, 0, padding))

    planned, splits = None, len(stacks[-1].layers) > 1
    if plans.is_eager(x):
        key: tuple[Any, ...] = shape, dtype, trains, eps, norm_weight is None, activation, padding
        for (layers, weights, biases, split), (scales, cached) in zip(stacks, states, strict=True):
            key += id(layers[0]._recipe), weights[0].shape, len(weights), len(biases), split
            key += scales is None, cached is None
        given = present(tensors)
        planned, _ = guarded.find(key, given) or (None, None)
    if planned is None:
        projections = [
            stack.projection(state.scales is not None, state.cached is not None)
            for stack, state in zip(stacks, states, strict=True)
        ]
        norm_dtype = None if norm_weight is None else norm_weight.dtype
        step = Step(x.shape, x.dtype, dtype, (*projections,), eps, norm_dtype, activation, padding)
        planned = plan_step(step, tensors, may_split=splits and not padding)
        if planned.forward is not None:  # while the recipes live, no other takes their ids
            guarded.keep(key, given, (planned, [stack.layers[0]._recipe for stack in stacks]))

    y = run_step(Call(planned, states, groups), tensors)
    if padding:
        y = y[:rows].view(*shape[:-1], y.shape[1])
    if splits and planned.split is None:
        widths = planned.step.projections[-1].widths
        y = torch.split_with_sizes_copy(y, widths, -1)  # type: ignore[func-returns-value]
    return y if splits else (y,)


def _state(stack: Stack, group: Group | None, upstream: Sequence[torch.Tensor | None]) -> State:
    scales = cached = None
    if group is not None:
        trains = any(tensor is not None and tensor.requires_grad for tensor in upstream)
        scales = as_in_first_run(group.scales(), group.scalings[0].scales, trains)
    if (cache := stack.layers[0]._cached) is not None:
        cached = cache.casts_of(stack.layers, is_delayed=group is not None)
    return State(scales, cached)


_NO_STATE = State()


def result_dtype(x: torch.Tensor) -> torch.dtype:
    kind = "cuda" if x.is_cuda else "cpu" if x.is_cpu else x.device.type  # the last is slow
    is_autocast = kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_autocast else x.dtype

"""Turns a call of one layer, or of several that share their GEMMs, into a step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ..checks import check_input
from ..distributed.maxima import Split
from ..formats import HADAMARD_POINTS
from ..jobs.casts import FunctionName, present
from ..layouts import matrix_shape
from ..ops.casts.options import signature
from ..ops.planning import guarded, plans
from ..tensor import QuantizedTensor
from ..torch_private import parameters_of
from .delayed import Group
from .peers import shared_amax
from .step.casts import Cast, Casts, Results, plan_weight_cast
from .step.description import WEIGHT, Projection, Step, casts_of
from .step.forward import State
from .step.function import Call, Planned, plan_step, run_step
from .step.products import Products
from .step.recomputation import as_in_first_run

#: A `RecipeLayer`, whose module imports this one, or what `te` keeps for each of its GEMMs.
Layer = Any
_NO_STATE = State()


def weight_and_bias(layer: Layer) -> tuple[torch.Tensor, torch.Tensor | None]:
    """As attributes they take several times as long, but wrappers may leave them only there."""
    parameters = parameters_of(layer)
    if "weight" in parameters and "bias" in parameters:
        return parameters["weight"], parameters["bias"]
    return layer.weight, layer.bias


class Stack(NamedTuple):
    """Layers that read one input, and the matrices `[N, K]` that they multiply it by."""

    layers: Sequence[Layer]
    weights: list[torch.Tensor]
    #: All, or none.
    biases: Sequence[torch.Tensor]
    split: Split | None = None
    #: With these, a step reads no value of the weights, which only say what gradients they want.
    casts: Casts | None = None

    @classmethod
    def of(cls, layers: Sequence[Layer]) -> Stack:
        weights, biases = [], []
        for layer in layers:
            weight, bias = weight_and_bias(layer)
            weights.append(layer._out_by_in(weight))
            if bias is not None:
                biases.append(bias)
        return cls(layers, weights, biases)

    def projection(self, is_delayed: bool, is_cached: bool, has_amax: bool) -> Projection:
        first = self.weights[0]
        return Projection(
            *casts_of(self.layers[0]._recipe),
            is_delayed,
            tuple([weight.shape[0] for weight in self.weights]),
            first.shape[1],
            first.dtype,
            self.biases[0].dtype if self.biases else None,
            self.split,
            is_cached,
            has_amax,
        )

    def delayed_group(self) -> Group | None:
        first = self.layers[0]
        # Evaluation updates no history, so there an outlier would be clipped for good.
        if first._scaling is None or not first.training:
            return None
        device = self.weights[0].device
        return Group([layer._scaling_on(device) for layer in self.layers], first._recipe)

    def cast_weights(self, stored: torch.Tensor | None, transposed: bool = True) -> Casts:
        """As one matrix, for several steps. Delayed scaling has a `stored` scale."""
        amax = shared_amax(self.layers) if stored is None else None
        projection = self.projection(stored is not None, True, amax is not None)
        cast = _plan_kept_cast(projection, self.weights, transposed)
        return Casts(*cast([*self.weights], amax if stored is None else stored, None)[:3])

    def quantized(self) -> QuantizedTensor:
        """The weights as one matrix, as a forward pass in evaluation mode would now cast them."""
        first = self.weights[0]
        products = Products(self.projection(False, True, False), 0, first.device, first.dtype)
        encoding = products.encoding(WEIGHT, (sum(map(len, self.weights)), first.shape[1]))
        return QuantizedTensor(encoding, (*self.cast_weights(None, transposed=False).rowwise,))


def _kept_cast(projection: Projection, weights: Sequence[torch.Tensor], transposed: bool) -> Cast:
    products = Products(projection, 0, weights[0].device, torch.float32)
    results = Results(products.y().b, products.dx(torch.float32).b if transposed else ())
    operand = projection.operand(WEIGHT)
    return plan_weight_cast(weights, operand, results, is_repeat=projection.has_amax)


_plan_kept_cast = plans.cached(
    lambda projection, weights, transposed: (projection, signature(weights), transposed), _kept_cast
)


class Norm(NamedTuple):
    """An RMS norm before the layers."""

    weight: torch.Tensor | None
    eps: float


def run_layers(
    x: torch.Tensor,
    stacks: Sequence[Stack],
    norm: Norm | None = None,
    activation: FunctionName | None = None,
    is_gated: bool = True,
) -> Sequence[torch.Tensor]:
    """The result of each layer of the last stack. Between two stacks is an `activation`."""
    if type(x) is not torch.Tensor or x.is_nested:  # the step's plan checks the rest
        check_input(x)
    norm_weight, eps = norm or (None, None)
    tensors, dtype = [x, norm_weight], result_dtype(x)
    states, groups, transforms_rows = [], [], False
    for stack in stacks:
        tensors += stack.weights
        tensors += stack.biases
        first, group, state = stack.layers[0], None, _NO_STATE
        has_state = first._scaling is not None or first._cached is not None or stack.casts
        if has_state or len(first._peers.parameters) > len(stack.layers):
            group = stack.delayed_group()
            state = _state(stack, group, tensors)
        recipe = first._recipe
        if recipe.hadamard and recipe.input is not None and recipe.gradient is not None:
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

    splits = len(stacks[-1].layers) > 1
    facts = dtype, eps, activation, padding, is_gated, trains
    planned = _planned(tensors, stacks, states, facts)
    y = run_step(Call(planned, states, groups), tensors)
    if padding:
        y = y[:rows].view(*shape[:-1], y.shape[1])
    if splits and planned.split is None:
        widths = planned.step.projections[-1].widths
        y = torch.split_with_sizes_copy(y, widths, -1)  # type: ignore[func-returns-value]
    return y if splits else (y,)


def _planned(
    tensors: Sequence[Any], stacks: Sequence[Stack], states: Sequence[State], facts: tuple[Any, ...]
) -> Planned:
    """A warm call describes no step: a guard compares its tensors with those of an earlier one."""
    x, norm_weight = tensors[:2]
    if plans.is_eager(x):
        key = *facts, x.shape, norm_weight is None
        for (layers, weights, biases, split, _), (scales, cached, amax) in zip(
            stacks, states, strict=True
        ):
            key += id(layers[0]._recipe), weights[0].shape, len(weights), len(biases), split
            key += scales is None, cached is None, amax is None
        given = present(tensors)
        if found := guarded.find(key, given):
            return found[0]  # type: ignore[no-any-return]

    dtype, eps, activation, padding, is_gated, _ = facts
    projections = [
        stack.projection(scales is not None, cached is not None, amax is not None)
        for stack, (scales, cached, amax) in zip(stacks, states, strict=True)
    ]
    norm_dtype = None if norm_weight is None else norm_weight.dtype
    step = Step(
        x.shape, x.dtype, dtype, (*projections,), eps, norm_dtype, activation, padding, is_gated
    )
    planned = plan_step(step, tensors, may_split=len(stacks[-1].layers) > 1 and not padding)
    if planned.forward is not None:  # while the recipes live, no other takes their ids
        guarded.keep(key, given, (planned, [stack.layers[0]._recipe for stack in stacks]))
    return planned


def _state(stack: Stack, group: Group | None, upstream: Sequence[torch.Tensor | None]) -> State:
    scales, cached = None, stack.casts
    if group is not None:
        trains = any(tensor is not None and tensor.requires_grad for tensor in upstream)
        scales = as_in_first_run(group.scales(), group.scalings[0].scales, trains)
    if (cache := stack.layers[0]._cached) is not None:
        cached = cache.casts_of(stack.layers, is_delayed=group is not None)
    is_cast = scales is None and cached is None
    return State(scales, cached, shared_amax(stack.layers) if is_cast else None)


def result_dtype(x: torch.Tensor) -> torch.dtype:
    kind = "cuda" if x.is_cuda else "cpu" if x.is_cpu else x.device.type  # the last is slow
    is_autocast = kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_autocast else x.dtype

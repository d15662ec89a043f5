"""The step of gated experts, from the tokens and their choices to each token's weighted sum.

With H = act(gate) * up and a choice's weight w, a token's result is the sum of w (H W^T). Backward
reads that as (w H) W^T. The gradient of each expert's output is then just the token's, so it is
cast once for all of the token's choices, and w's gradient needs H and not the much wider H W^T.
Only the tokens and the first product's result are kept.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ...jobs.casts import LONGEST_BLOCK, Function, FunctionName, Inputs, present
from ...ops.blocks.choices import Routing, gate_gradients, weighted_sum
from ...ops.casts import fused
from ...ops.casts.requests import Request
from ...ops.gemm.gathered import Rows, multiply
from ...ops.planning import exported, plans
from ...ops.planning.registered import register
from ...tensor import QuantizedTensor
from .description import GRADIENT, INPUT, WEIGHT, Operand, Projection
from .group_casts import cast_chosen, cast_experts, cast_groups, has_scales_within_rows


class ExpertTensors(NamedTuple):
    """Those that have a gradient."""

    x: Tensor
    #: Of the choices, in fp32.
    weights: Tensor
    gate_up: Tensor
    down: Tensor


class ExpertNeeds(NamedTuple):
    """Which of the `ExpertTensors` get their gradient."""

    x: bool
    weights: bool
    gate_up: bool
    down: bool


class ExpertsStep(NamedTuple):
    #: Either one, since both cast their operands alike.
    projection: Projection
    activation: FunctionName
    needs: ExpertNeeds
    #: Of the products.
    dtype: torch.dtype
    #: Whether the weights are `[G, K, N]`, and not `[G, N, K]`.
    is_transposed: bool


def _product(
    step: ExpertsStep, q: Rows, weight: Tensor, sizes: Tensor, is_backward: bool = False
) -> Tensor:
    axis = int(step.is_transposed == is_backward)
    experts = cast_experts(weight, step.projection.operand(WEIGHT), axis, None, is_backward)
    return multiply(q, experts.results[axis], sizes, step.dtype)


def _weight_gradient(step: ExpertsStep, dy: Rows, x: Rows, weight: Tensor, sizes: Tensor) -> Tensor:
    if step.projection.hadamard:  # it has padded the groups
        assert isinstance(x, QuantizedTensor)
        sizes = x._buffers[-1]
    a, b = (x, dy) if step.is_transposed else (dy, x)
    return multiply(a, b, sizes, weight.dtype)


def _cast_gated(activation: FunctionName, gate_up: Tensor, sizes: Tensor, operand: Operand) -> Rows:
    width = gate_up.shape[1] // 2
    inputs = Inputs(gate_up[:, :width], gate_up[:, width:])
    if operand.format and has_scales_within_rows(operand.format) and width <= LONGEST_BLOCK:
        request = Request(operand.format, "linear", (1,))
        return fused.cast(Function(activation), inputs, request)[0][0]
    values = fused.cast(Function(activation, values=True), inputs)[1].values
    assert values is not None
    return cast_groups(values, sizes, operand, (1,), None).results[1]


def forward(step: ExpertsStep, tensors: ExpertTensors, routing: Routing) -> list[Tensor]:
    """The sums, and the gate and `up` of each choice."""
    operand, sizes = step.projection.operand(INPUT), routing.sizes
    gate_up = _product(step, cast_chosen(tensors.x, routing, operand, 1), tensors.gate_up, sizes)
    y = _product(step, _cast_gated(step.activation, gate_up, sizes, operand), tensors.down, sizes)
    return [weighted_sum(y, routing.places, tensors.weights, tensors.x.dtype), gate_up]


def fake_forward(step: ExpertsStep, tensors: ExpertTensors, routing: Routing) -> list[Tensor]:
    x, axis = tensors.x, 2 if step.is_transposed else 1
    gate_up = x.new_empty((routing.tokens.shape[0], tensors.gate_up.shape[axis]), dtype=step.dtype)
    return [x.new_empty((x.shape[0], tensors.down.shape[axis])), gate_up]


def draw_seeds(step: ExpertsStep, device: torch.device) -> Tensor | None:
    """For each axis of each of the two gradients."""
    return torch.randint(2**63 - 1, (2, 2), device=device) if step.projection.stochastic else None


def backward(
    step: ExpertsStep,
    dy: Tensor,
    tensors: ExpertTensors,
    routing: Routing,
    gate_up: Tensor,
    seeds: Tensor | None,
) -> list[Tensor]:
    """The gradients that are needed. Each matrix is freed before the next large one is made."""
    needs, sizes, places = step.needs, routing.sizes, routing.places
    of_input, of_gradient = step.projection.operand(INPUT), step.projection.operand(GRADIENT)
    outer_seeds, inner_seeds = (None, None) if seeds is None else seeds.unbind()
    dx = dgate_up = ddown = None

    q = cast_chosen(dy, routing, of_gradient, 1, outer_seeds)
    grad = _product(step, q, tensors.down, sizes, is_backward=True)
    del q
    dweights, grad, hidden = gate_gradients(step.activation, grad, gate_up, places, tensors.weights)
    axes = (1,) * needs.x + (0,) * needs.gate_up
    casts = cast_groups(grad, sizes, of_gradient, axes, None, inner_seeds).results
    del grad
    if needs.down:
        a = cast_chosen(dy, routing, of_gradient, 0, outer_seeds)
        b = cast_groups(hidden, sizes, of_input, (0,), None).results[0]
        ddown = _weight_gradient(step, a, b, tensors.down, sizes)
        del a, b
    del hidden
    if needs.x:
        dx = _product(step, casts.pop(1), tensors.gate_up, sizes, is_backward=True)
        dx = weighted_sum(dx, places, None, tensors.x.dtype)
    if needs.gate_up:
        x = cast_chosen(tensors.x, routing, of_input, 0)
        dgate_up = _weight_gradient(step, casts.pop(0), x, tensors.gate_up, sizes)
    return present((dx, dweights if needs.weights else None, dgate_up, ddown))


def fake_backward(step: ExpertsStep, dy: Tensor, tensors: ExpertTensors, *_: Any) -> list[Tensor]:
    pairs = zip(tensors, step.needs, strict=True)
    return [tensor.new_empty(tensor.shape) for tensor, is_needed in pairs if is_needed]


RECORDS = ExpertsStep, Projection, ExpertNeeds, ExpertTensors, Routing
_forward_op = register("experts_step", forward, *RECORDS, fake=fake_forward, returns="Tensor[]")
_backward_op = register(
    "experts_step_backward", backward, *RECORDS, fake=fake_backward, returns="Tensor[]"
)


def run_experts_step(step: ExpertsStep, tensors: ExpertTensors, routing: Routing) -> Tensor:
    if any(step.needs):
        return exported.apply(_ExpertsStep, step, *tensors, *routing)
    return _run_forward(step, (*tensors, *routing))[0]


def _records(flat: Sequence[Tensor]) -> tuple[ExpertTensors, Routing]:
    return ExpertTensors(*flat[:4]), Routing(*flat[4:])


def _run_forward(step: ExpertsStep, flat: Sequence[Tensor]) -> list[Tensor]:
    is_eager = plans.is_eager(flat[0]) and plans.PLAIN_TYPES.issuperset(map(type, flat))
    return (forward if is_eager else _forward_op)(step, *_records(flat))


class _ExpertsStep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: ExpertsStep, *flat: Tensor) -> Tensor:
        y, gate_up = _run_forward(step, flat)
        ctx.step = step
        ctx.save_for_backward(*flat, gate_up)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        step, (*flat, gate_up) = ctx.step, ctx.saved_tensors
        seeds = draw_seeds(step, dy.device)
        run = backward if plans.is_eager(dy) else _backward_op
        results = list(run(step, dy, *_records(flat), gate_up, seeds))
        gradients = [results.pop(0) if is_needed else None for is_needed in step.needs]
        return None, *gradients, None, None, None

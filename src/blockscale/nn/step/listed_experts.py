"""The step of gated experts whose weights are a matrix each.

Each pass stacks them anew. A stack that was kept for backward would double the experts' memory,
and would outlive the weights that FSDP2 frees.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ...ops.blocks.choices import Routing
from ...ops.planning import exported, plans
from ...ops.planning.registered import register
from . import experts
from .experts import ExpertsStep, ExpertTensors
from .matrices import joined

#: Where the matrices start among a call's tensors: after the tokens, their weights and `Routing`.
_MATRICES = 2 + len(Routing._fields)


def _stacked(flat: Sequence[Tensor]) -> tuple[ExpertTensors, Routing]:
    x, weights, *others = flat[:_MATRICES]
    routing = Routing(*others)
    count = routing.sizes.shape[0]
    parts = flat[_MATRICES:-count], flat[-count:]
    gate_up, down = (joined(part).unflatten(0, (count, -1)) for part in parts)
    return ExpertTensors(x, weights, gate_up, down), routing


def _forward(step: ExpertsStep, flat: Sequence[Tensor]) -> list[Tensor]:
    return experts.forward(step, *_stacked(flat))


def _fake_forward(step: ExpertsStep, flat: Sequence[Tensor]) -> list[Tensor]:
    return experts.fake_forward(step, *_stacked(flat))


def _backward(step: ExpertsStep, dy: Tensor, flat: Sequence[Tensor], *rest: Any) -> list[Tensor]:
    return experts.backward(step, dy, *_stacked(flat), *rest)


def _fake_backward(step: ExpertsStep, dy: Tensor, flat: Sequence[Tensor], *_: Any) -> list[Tensor]:
    return experts.fake_backward(step, dy, *_stacked(flat))


# The ops stack the weights themselves, or a compiler would keep forward's stack for backward.
_forward_op = register(
    "listed_experts_step", _forward, *experts.RECORDS, fake=_fake_forward, returns="Tensor[]"
)
_backward_op = register(
    "listed_experts_step_backward",
    _backward,
    *experts.RECORDS,
    fake=_fake_backward,
    returns="Tensor[]",
)


def run_listed_step(
    step: ExpertsStep, x: Tensor, weights: Tensor, routing: Routing, matrices: Sequence[Tensor]
) -> Tensor:
    """`matrices` are the gate and `up` of each expert in turn, and then the `down` of each."""
    flat = x, weights, *routing, *matrices
    if any(step.needs):
        return exported.apply(_ListedStep, step, *flat)
    return _run_forward(step, flat)[0]


def _run_forward(step: ExpertsStep, flat: Sequence[Tensor]) -> list[Tensor]:
    is_eager = plans.is_eager(flat[0]) and plans.PLAIN_TYPES.issuperset(map(type, flat))
    return (_forward if is_eager else _forward_op)(step, flat)


class _ListedStep(torch.autograd.Function):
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
        seeds = experts.draw_seeds(step, dy.device)
        run = _backward if plans.is_eager(dy) else _backward_op
        results = list(run(step, dy, flat, gate_up, seeds))
        dx, dweights, *stacks = [results.pop(0) if is_needed else None for is_needed in step.needs]
        count = Routing(*flat[2:_MATRICES]).sizes.shape[0]
        needs = ctx.needs_input_grad[1 + _MATRICES :]
        gate_up, down = _parts(stacks[0], needs[:-count]), _parts(stacks[1], needs[-count:])
        return None, dx, dweights, None, None, None, *gate_up, *down


def _parts(stack: Tensor | None, needs: Sequence[bool]) -> Sequence[Tensor | None]:
    """The gradient of each matrix. Views would keep those of frozen ones alive too."""
    if stack is None:
        return [None] * len(needs)
    parts = stack.flatten(0, 1).chunk(len(needs))
    if all(needs):
        return parts
    return [part.clone() if need else None for part, need in zip(parts, needs, strict=True)]

"""A step as autograd and compilers see it: one node, and one functional op each way."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.function import once_differentiable

from ... import compilations
from ...distributed.maxima import Split
from ...jobs.casts import present
from ...ops.blocks.split import plan_split
from ...ops.planning import exported, guarded, plans
from ...ops.planning.registered import register
from ...torch_private import plain_apply
from ..delayed import Group
from . import description
from .backward import Gradients, plan_backward
from .casts import Casts
from .description import Projection, Step, Tensors, Wanted
from .forward import Forward, Kept, State, count_seen, empty_results, keeps_found, plan_forward

_Optional = torch.Tensor | None
_RECORDS = Step, Projection, Split, State, Casts


class Planned(NamedTuple):
    """A step for one set of tensors."""

    step: Step
    wanted: Wanted
    #: `Step.read_by_backward`.
    read: list[bool]
    #: `None` if the step must go through its op.
    forward: Forward | None = None
    #: Where there is one, the step has a result for each of its weights.
    split: Callable[[torch.Tensor], tuple[torch.Tensor, ...]] | None = None


class Call(NamedTuple):
    """All that a step needs besides its tensors. The lists have an item for each projection."""

    planned: Planned
    states: Sequence[State]
    #: Under delayed scaling, the state that backward updates.
    groups: Sequence[Group | None]


def plan_step(step: Step, tensors: Tensors, may_split: bool) -> Planned:
    trains = torch.is_grad_enabled()
    wanted = tuple([trains and tensor is not None and tensor.requires_grad for tensor in tensors])
    read, given = step.read_by_backward(wanted), present(tensors)
    if not (plans.is_eager(given[0]) and plans.PLAIN_TYPES.issuperset(map(type, given))):
        return Planned(step, wanted, read)
    device = given[0].device
    with compilations.side_by_side() as new_kernels:
        forward, split = plan_forward(step, wanted, False, tensors), None
        if may_split:
            split = plan_split(step.result_shape, step.projections[-1].widths, step.dtype, device)
        if new_kernels and any(wanted):  # backward's are then new too, as a rule
            dy = torch.empty(step.result_shape, dtype=step.dtype, device=device)
            saved = [t if is_read else None for t, is_read in zip(tensors, read, strict=True)]
            plan_backward(step, wanted, False, dy, saved)
    return Planned(step, wanted, read, forward, split)


def run_step(call: Call, tensors: Tensors) -> Any:
    step, wanted, _, forward, split = call.planned
    if forward is None:
        if any(wanted):
            return exported.apply(_Step, call, *tensors)
        return _forward_op(step, wanted, tensors, call.states)[0]
    if any(wanted):
        return _apply(call, *tensors)
    y = forward(tensors, call.states)[0]
    return y if split is None else split(y)


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, *tensors: Any) -> Any:
        step, wanted, read, forward, split = call.planned
        if forward is None:
            y, *saved = _forward_op(step, wanted, tensors, call.states)
            ctx.scalars = []
        else:
            # The scalars stay with the node, so a checkpoint's two runs save the same tensors even
            # if only one of them has cached weights.
            y, (saved, ctx.scalars) = forward(tensors, call.states)
        ctx.call = call
        ctx.save_for_backward(*[tensors[i] if r else None for i, r in enumerate(read)], *saved)
        return y if split is None else split(y)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *dys: torch.Tensor) -> tuple[_Optional, ...]:
        (step, wanted, _, forward, _), states, groups = ctx.call
        dy = dys[0] if len(dys) == 1 else torch.cat(dys, -1)
        saved = list(ctx.saved_tensors)
        tensors = saved[: len(wanted)]
        del saved[: len(wanted)]
        if any(groups):  # it takes the newest scales, even if its forward was a recomputation
            pairs = zip(groups, states, strict=True)
            states = [State(group and group.scales(), *state[1:]) for group, state in pairs]
        seeds = [
            torch.randint(2**63 - 1, (), device=dy.device) if projection.stochastic else None
            for projection in step.projections[::-1]
        ][::-1]
        if forward is None or not plans.is_eager(dy):
            arguments = dy, tensors, saved + ctx.scalars, states, seeds
            flat = _backward_op(step, wanted, forward is None, *arguments)
            dx, norm_dw, gradients = _unpacked(step, wanted, flat)
        else:
            # Autograd would hold them to the end. Now each is freed after its last use, unless the
            # graph is retained.
            ctx.maybe_clear_saved_tensors()
            given = present((dy, *tensors))
            run = guarded.find(forward, given) or guarded.keep(
                forward, given, plan_backward(step, wanted, False, dy, tensors)
            )
            dx, norm_dw, gradients = run(dy, tensors, Kept(saved, [*ctx.scalars]), states, seeds)

        results = [None, dx, norm_dw]
        for projection, group, (dw, db, seen) in zip(
            step.projections, groups, gradients, strict=True
        ):
            results += _parts(dw, projection.widths)
            if projection.bias_dtype is not None:
                results += _parts(db, projection.widths)
            if len(seen):
                group.update(seen, projection.split and projection.split.group)
        return tuple(results)


_apply = plain_apply(_Step)


def _parts(whole: _Optional, widths: Sequence[int]) -> Sequence[_Optional]:
    if whole is None or len(widths) == 1:
        return [whole] * len(widths)
    return whole.split_with_sizes(widths)


def _run_forward(
    step: Step, wanted: Wanted, tensors: Tensors, states: Sequence[State]
) -> list[torch.Tensor]:
    y, kept = plan_forward(step, wanted, True, tensors)(tensors, states)
    return [y, *kept.activations, *kept.scalars]


def _fake_forward(
    step: Step, wanted: Wanted, tensors: Sequence[Any], states: Sequence[State]
) -> list[torch.Tensor]:
    description.check(step, tensors)
    y, kept = empty_results(step, wanted, tensors[0].device)
    return [y, *kept.activations, *kept.scalars]


def _run_backward(
    step: Step,
    wanted: Wanted,
    is_traced: bool,
    dy: torch.Tensor,
    tensors: Tensors,
    saved: Sequence[torch.Tensor],
    states: Sequence[State],
    seeds: Sequence[_Optional],
) -> list[torch.Tensor]:
    """The gradients that are computed, with each projection's maxima as one vector."""
    end = len(saved)
    for projection, needs in zip(step.projections, step.needs(wanted), strict=True):
        end -= count_seen(projection, needs) + keeps_found(projection, needs)
    kept = Kept(list(saved[:end]), list(saved[end:]))
    run = plan_backward(step, wanted, is_traced, dy, tensors)
    dx, norm_dw, gradients = run(dy, tensors, kept, states, seeds)
    results = [dx, norm_dw]
    for dw, db, seen in gradients:
        results += dw, db, torch.stack(list(seen)) if seen else None
    return present(results)


def _fake_backward(
    step: Step, wanted: Wanted, is_traced: bool, dy: torch.Tensor, *_: object
) -> list[torch.Tensor]:
    specs: list[Any] = [(step.shape, step.x_dtype), (step.shape[-1:], step.norm_dtype)]
    for projection in step.projections:
        width = sum(projection.widths)
        specs += (
            ((width, projection.depth), projection.weight_dtype),
            ((width,), projection.bias_dtype),
            ((3,), torch.float32),
        )
    computed = itertools.compress(specs, _computed(step, wanted))
    return [dy.new_empty(shape, dtype=dtype) for shape, dtype in computed]


def _computed(step: Step, wanted: Wanted) -> list[bool]:
    """Which results the op of the backward pass has."""
    computed = list(wanted[:2])
    for projection, needs in zip(step.projections, step.needs(wanted), strict=True):
        computed += [needs.dw, needs.db, projection.is_delayed and needs.casts_gradient]
    return computed


def _unpacked(
    step: Step, wanted: Wanted, results: Sequence[torch.Tensor]
) -> tuple[_Optional, _Optional, list[Gradients]]:
    remaining = iter(results)
    dx, norm_dw, *rest = [next(remaining) if one else None for one in _computed(step, wanted)]
    gradients = [
        Gradients(dw, db, () if seen is None else seen.unbind())
        for dw, db, seen in zip(rest[::3], rest[1::3], rest[2::3], strict=True)
    ]
    return dx, norm_dw, gradients


_forward_op = register("step", _run_forward, *_RECORDS, fake=_fake_forward, returns="Tensor[]")
_backward_op = register(
    "step_backward", _run_backward, *_RECORDS, fake=_fake_backward, returns="Tensor[]"
)

"""Stochastic gradient descent, with momentum."""

from ...jobs import Kernel
from ...jobs.multi_tensor import SgdJob
from ..runtime.operands import Rows
from ..simd import memory
from ..simd.control import Count
from ..simd.vector import Value
from .update import Steps, Update, plan_update

_NUMBERS = "momentum", "dampening"


def sgd(
    *,
    update: Update,
    momentum_buffers: Rows | None,
    momentum: Value,
    dampening: Value,
    nesterov: Value,
    step: Value,
) -> None:
    is_first = memory.load_scalar(step, 32).as_float().equals(1.0)

    def rule(column: Value, count: Count, g: Value) -> Value:
        if momentum_buffers is None:
            return g
        buffer = momentum_buffers.load(0, column, 32, count).as_float()
        buffer = buffer.multiply_add(momentum, g * (1 - dampening)).where(is_first, g)
        momentum_buffers.store(0, column, buffer.as_bits(), count)
        return buffer.where(nesterov > 0, buffer.multiply_add(momentum, g))

    update.apply(rule)


def plan_sgd(job: SgdJob) -> Kernel:
    def add_rule(steps: Steps) -> None:
        numbers = {name: steps.item.number(name) for name in _NUMBERS}
        nesterov = int(job.settings.nesterov)
        steps.add_rule(sgd, ["momentum_buffers"], nesterov=nesterov, step=steps.step, **numbers)

    return plan_update(job, add_rule, _NUMBERS, job.settings.wd_after_momentum)

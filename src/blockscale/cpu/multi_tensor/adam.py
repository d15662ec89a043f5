"""Adam and AdamW, with the reference's divisions and fused multiply-adds."""

from ...jobs import Kernel
from ...jobs.multi_tensor import AdamJob
from ..runtime.operands import Rows
from ..simd import memory
from ..simd.control import Count
from ..simd.vector import Value
from .update import Steps, Update, plan_update

_NUMBERS = "beta1", "beta2", "eps"


def find_corrections(
    *, beta1: Value, beta2: Value, step: Value, is_wanted: Value, corrections: Value
) -> None:
    """What the two moments are divided by."""
    number = memory.load_scalar(step, 32).as_float()
    for i, beta in enumerate((beta1, beta2)):
        memory.store(corrections + 4 * i, beta.one_minus_power(number).where(is_wanted < 1, 1.0))


def adam(
    *,
    update: Update,
    exp_avgs: Rows,
    exp_avg_sqs: Rows,
    max_exp_avg_sqs: Rows | None,
    beta1: Value,
    beta2: Value,
    eps: Value,
    corrections: Value,
) -> None:
    c1, c2 = (memory.load_scalar(corrections + 4 * i, 32).as_float() for i in range(2))

    def rule(column: Value, count: Count, g: Value) -> Value:
        m, v = (rows.load(0, column, 32, count).as_float() for rows in (exp_avgs, exp_avg_sqs))
        m = m.multiply_add(beta1, g * (1 - beta1))
        v = v.multiply_add(beta2, g * (1 - beta2) * g)
        exp_avgs.store(0, column, m.as_bits(), count)
        exp_avg_sqs.store(0, column, v.as_bits(), count)
        if max_exp_avg_sqs is not None:
            largest = max_exp_avg_sqs.load(0, column, 32, count).as_float()
            v = v.where((v < largest) | largest.is_nan(), largest)
            max_exp_avg_sqs.store(0, column, v.as_bits(), count)
        return m / c1 / ((v / c2).sqrt() + eps)

    update.apply(rule)


def plan_adam(job: AdamJob) -> Kernel:
    def add_rule(steps: Steps) -> None:
        beta1, beta2, eps = map(steps.item.number, _NUMBERS)
        shared = {"beta1": beta1, "beta2": beta2, "corrections": steps.program.scratch(8)}
        is_wanted = int(job.settings.bias_correction)
        steps.program.prepare(find_corrections, step=steps.step, is_wanted=is_wanted, **shared)
        steps.add_rule(adam, ("exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs"), eps=eps, **shared)

    return plan_update(job, add_rule, _NUMBERS, job.settings.decoupled_weight_decay)

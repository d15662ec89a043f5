"""`amax`."""

from __future__ import annotations

import torch

from ..checks import check_hadamard, check_input
from ..jobs import AmaxJob, Blocking
from ..layouts import Direction, block_axis, matrix_shape
from . import plans
from .matrix import matrix_view, needs_copy


def amax(
    x: torch.Tensor,
    hadamard: bool = False,
    direction: Direction = "rowwise",
    *,
    per_line: bool = False,
) -> torch.Tensor:
    """The largest finite magnitude of `x`, or zero: fp32, of rank 0, and without a gradient.

    With `hadamard` it is taken after that transform in `direction`. With `per_line` it is a vector:
    that of each row or, columnwise, of each column. It is what a cast with the same options would
    find, so it may be reduced over devices and then given as `amax=`.
    """
    check_input(x)
    check_hadamard(hadamard, x.shape, direction)
    if plans.is_eager(x):
        return _find(x, bool(hadamard), direction, bool(per_line))
    result: torch.Tensor = _find_op(x.detach(), bool(hadamard), direction, bool(per_line))
    return result


def _allocate(x: torch.Tensor, hadamard: bool, direction: str, per_line: bool) -> torch.Tensor:
    shape = (matrix_shape(x.shape)[1 - block_axis(direction)],) if per_line else ()
    return x.new_empty(shape, dtype=torch.float32)


def _find(x: torch.Tensor, hadamard: bool, direction: str, per_line: bool) -> torch.Tensor:
    key = "amax", hadamard, direction, per_line, x.shape, x.stride(), x.dtype, x.device, x.is_neg()
    plan = plans.cache.get(key)
    if plan is None:
        result = Blocking(block_axis(direction), layout=None, hadamard=hadamard)
        job = AmaxJob(x.dtype, *matrix_view(x), (result,), per_line)
        plan = plans.cache.put(key, plans.Plan(job, x.device, copies=needs_copy(x)))
    out = _allocate(x, hadamard, direction, per_line)
    plan.run((x, out))
    return out


_find_op = torch.library.custom_op("blockscale::amax", _find, mutates_args=())
_find_op.register_fake(_allocate)

"""`amax`."""

from __future__ import annotations

import torch

from ..checks import check_hadamard, check_input
from ..jobs import AmaxJob, Blocking
from ..layouts import Direction, block_axis
from . import plans
from .matrix import matrix_view, needs_copy


def amax(x: torch.Tensor, hadamard: bool = False, direction: Direction = "rowwise") -> torch.Tensor:
    """The largest finite magnitude of `x`, or zero: fp32, of rank 0, and without a gradient.

    With `hadamard` it is taken after that transform in `direction`. It is what a cast with the same
    options would find, so it may be reduced over devices and then given as `amax=`.
    """
    check_input(x)
    check_hadamard(hadamard, x.shape, direction)
    if plans.is_eager(x):
        return _find(x, bool(hadamard), direction)
    result: torch.Tensor = _find_op(x.detach(), bool(hadamard), direction)
    return result


def _allocate(x: torch.Tensor, hadamard: bool, direction: str) -> torch.Tensor:
    return x.new_empty((), dtype=torch.float32)


def _find(x: torch.Tensor, hadamard: bool, direction: str) -> torch.Tensor:
    key = ("amax", hadamard, direction, x.shape, x.stride(), x.dtype, x.device, x.is_neg())
    plan = plans.cache.get(key)
    if plan is None:
        result = Blocking(block_axis(direction), layout=None, hadamard=hadamard)
        job = AmaxJob(x.dtype, *matrix_view(x), (result,))
        plan = plans.cache.put(key, plans.Plan(job, x.device, copies=needs_copy(x)))
    out = _allocate(x, hadamard, direction)
    plan.run((x, out))
    return out


_find_op = torch.library.custom_op("blockscale::amax", _find, mutates_args=())
_find_op.register_fake(_allocate)

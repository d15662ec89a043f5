"""`amax`."""

from collections.abc import Sequence
from typing import Literal

import torch

from ...checks import check_hadamard, check_input, check_not_negated, check_tensor
from ...formats import Hadamard, as_hadamard
from ...jobs.casts import AmaxJob, Blocking
from ...layouts import Direction, block_axes, matrix_shape
from ...memory import Allocator, allocator
from ..planning import plans
from . import kernels
from .matrix import matrix_view, needs_copy

_Axes = tuple[int, ...]
_Out = torch.Tensor | None


def amax(
    x: torch.Tensor,
    hadamard: Hadamard = False,
    direction: Direction | Literal["both"] = "rowwise",
    *,
    per_line: bool = False,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """The largest finite magnitude of `x`, or zero: fp32, of rank 0, and without a gradient.

    With `hadamard` it is taken after that transform in `direction`. With `per_line` it is a vector:
    that of each row or, columnwise, of each column. It is what a cast with the same options would
    find, so it may be reduced over devices and then given as `amax=`. "both" gives what the two
    results of `quantize_both` would find, in one vector. `out` has as many elements as the result.
    """
    axes = block_axes(direction)
    if plans.is_eager(x):
        return _run(x, hadamard, axes, per_line, out)
    _check(x, hadamard, axes, per_line, out)
    is_signed = hadamard != "unsigned"
    result: torch.Tensor = _amax_op(x.detach(), bool(hadamard), axes, bool(per_line), is_signed)
    return result if out is None else out.copy_(result.view(out.shape))


def _check(x: torch.Tensor, hadamard: Hadamard, axes: _Axes, per_line: bool, out: _Out) -> None:
    check_input(x)
    check_hadamard(hadamard, x.shape, axes[-1])
    if out is None:
        return
    check_tensor("out", out, (torch.float32,), x.device)
    check_not_negated("out", out)
    (size,) = _shape(x, axes, per_line) or (1,)
    if out.numel() != size or not out.is_contiguous():
        raise ValueError(
            f"out must be contiguous and have {size} elements, got shape {tuple(out.shape)} and "
            f"strides {out.stride()}"
        )


def _shape(x: torch.Tensor, axes: Sequence[int], per_line: bool) -> tuple[int, ...]:
    if per_line:
        return (sum([matrix_shape(x.shape)[1 - axis] for axis in axes]),)
    return (2,) if len(axes) == 2 else ()


def _key(x: torch.Tensor, hadamard: Hadamard, axes: _Axes, per_line: bool, out: _Out) -> object:
    flags = hadamard, type(hadamard), bool(per_line)  # 1.0 equals True, and is refused
    key = flags, axes, x.shape, x.stride(), x.dtype, x.device, x.layout, x.is_neg()
    if out is None:
        return key
    return key, out.shape, out.stride(), out.dtype, out.device, out.layout, out.is_neg()


def _plan(
    x: torch.Tensor, hadamard: Hadamard, axes: _Axes, per_line: bool, out: _Out
) -> tuple[plans.Plan, Allocator]:
    _check(x, hadamard, axes, per_line, out)
    *first, last = axes
    transformed = Blocking(last, None, False, as_hadamard(hadamard))
    results = *[Blocking(axis, None) for axis in first], transformed
    job = AmaxJob(x.dtype, *matrix_view(x), results, bool(per_line))
    named = None if out is None else {"x": x, "out": out}
    shape = _shape(x, axes, per_line)
    new = allocator(shape, (1,) * len(shape), torch.float32, x.device)
    return plans.Plan(kernels.plan_amax, job, x.device, named, needs_copy(x)), new


_cached_plan = plans.cached(_key, _plan)


def _run(
    x: torch.Tensor, hadamard: Hadamard, axes: _Axes, per_line: bool, out: _Out
) -> torch.Tensor:
    plan, new = _cached_plan(x, hadamard, axes, per_line, out)
    result = new() if out is None else out
    plan.run((x, result))
    if out is not None:
        plans.mark_written((out,))
    return result


# Not through `register`: `vmap` can loop only over an op that takes no list and writes nothing.
@torch.library.custom_op("blockscale::amax", mutates_args=())
def _amax_op(
    x: torch.Tensor, hadamard: bool, axes: Sequence[int], per_line: bool, is_signed: bool = True
) -> torch.Tensor:
    return _run(x, hadamard if is_signed else "unsigned", tuple(axes), per_line, None)


@_amax_op.register_fake
def _(
    x: torch.Tensor, hadamard: bool, axes: Sequence[int], per_line: bool, is_signed: bool = True
) -> torch.Tensor:
    return x.new_empty(_shape(x, axes, per_line), dtype=torch.float32)

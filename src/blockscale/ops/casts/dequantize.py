"""`dequantize`."""

from collections.abc import Hashable

import torch

from ...checks import check_dense, check_device, check_float_dtype, check_not_negated
from ...jobs import Groups
from ...jobs.casts import Blocking, DequantizeJob, GroupedDequantizeJob
from ...layouts import contiguous_strides, matrix_shape
from ...memory import Allocator, allocator
from ...tensor import QuantizedTensor
from ..planning import plans
from ..planning.registered import Written, register
from . import kernels
from .matrix import scale_strides


def dequantize(
    q: QuantizedTensor, dtype: torch.dtype | None = None, out: torch.Tensor | None = None
) -> torch.Tensor:
    """Each code's value times its scale, in fp32, rounded once to `dtype`.

    A Hadamard transform is undone before the rounding.

    `dtype` defaults to that of `out`, else to `q.dtype`. `out` is a contiguous tensor of
    `q.shape` on q's device, which is filled and returned.
    """
    if not isinstance(q, QuantizedTensor):
        raise TypeError(f"q must be a QuantizedTensor, got {type(q).__name__}")
    if isinstance(out, torch.Tensor) and out.requires_grad and torch.is_grad_enabled():
        raise ValueError("out must not require a gradient; decode into it under torch.no_grad()")
    if plans.is_eager(q._raw_data) and (out is None or plans.is_eager(out)):
        return _run(q, dtype, out)

    dtype = _check(q, dtype, out)
    if out is None:
        out = torch.empty(q.shape, dtype=dtype, device=q.device)
    _dequantize_op(q, None, Written(out))
    return out


def _check(q: QuantizedTensor, dtype: torch.dtype | None, out: torch.Tensor | None) -> torch.dtype:
    """Check a call, and return the dtype of its result."""
    q._check("q")
    if dtype is not None:
        check_float_dtype("dtype", dtype)
    if out is None:
        return q.dtype if dtype is None else dtype
    check_dense("out", out)
    check_float_dtype("out's dtype", out.dtype)
    if dtype is not None and out.dtype != dtype:
        raise ValueError(f"out must have dtype {dtype} for this call, got {out.dtype}")
    if out.shape != q.shape:
        raise ValueError(f"out must have shape {tuple(q.shape)}, got {tuple(out.shape)}")
    check_device("out", out, q.device)
    check_not_negated("out", out)
    if not out.is_contiguous():
        raise ValueError(f"out must be contiguous, got strides {out.stride()}")
    return out.dtype


def _plan(
    q: QuantizedTensor, dtype: torch.dtype | None, out: torch.Tensor | None
) -> tuple[plans.Plan, Allocator]:
    """The plan, and what makes a result."""
    dtype = _check(q, dtype, out)
    blocking = Blocking(q._encoding.axis, q.layout, hadamard=q.hadamard)
    job = DequantizeJob(q.format, dtype, *matrix_shape(q.shape), blocking, scale_strides(q))
    named = None if out is None else q._named("q") | {"out": out}
    new = allocator(q.shape, contiguous_strides(q.shape), dtype, q.device)
    if q.group_sizes is None:
        return plans.Plan(kernels.plan_dequantize, job, q.device, named), new
    grouped = GroupedDequantizeJob(**vars(job), groups=Groups.of(q.group_sizes))
    return plans.Plan(kernels.plan_grouped_dequantize, grouped, q.device, named), new


def _key(q: QuantizedTensor, dtype: torch.dtype | None, out: torch.Tensor | None) -> Hashable:
    signature = q._signature or q._read_signature()
    if out is None:
        return signature, dtype
    return signature, dtype, out.shape, out.stride(), out.dtype, out.device, out.is_neg()


_cached_plan = plans.cached(_key, _plan)


def _run(q: QuantizedTensor, dtype: torch.dtype | None, out: torch.Tensor | None) -> torch.Tensor:
    plan, new = _cached_plan(q, dtype, out)
    result = new() if out is None else out
    plan.run((*q._buffers, result))
    if out is not None:
        plans.mark_written((out,))
    return result


_dequantize_op = register("dequantize_into", _run)

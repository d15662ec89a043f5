"""`swizzle_scales` and `unswizzle_scales`, for a tensor, its groups or a list."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, overload

import torch

from ... import memory
from ...checks import check_list_like
from ...jobs import Groups
from ...jobs.swizzles import SwizzleJob, SwizzleListJob
from ...layouts import Direction, block_axis, round_up
from ..planning import list_plans, plans
from ..planning.list_plans import SEQUENCES
from ..planning.registered import Written, register
from . import kernels
from .checks import Shape, Tensors, check_item, check_list, scale_lines


@overload
def swizzle_scales(
    scales: torch.Tensor,
    direction: Direction = ...,
    group_sizes: torch.Tensor | None = ...,
    out: torch.Tensor | None = ...,
) -> torch.Tensor: ...
@overload
def swizzle_scales(
    scales: Tensors, direction: Direction = ..., group_sizes: None = ..., out: Tensors | None = ...
) -> list[torch.Tensor]: ...
def swizzle_scales(
    scales: Any, direction: Direction = "rowwise", group_sizes: Any = None, out: Any = None
) -> Any:
    """Reorder linear block scales into the flat 128x4 tiles of GEMMs, padded with zeros.

    Args:
        scales: a matrix of any one-byte dtype and any strides, or a list of them. A list takes
            one launch, and its results are 16-byte aligned slices of one buffer.
        direction: blocks run along the rows of `scales` ("rowwise") or down its columns.
        group_sizes: int32 or int64 counts of the rows of `scales`, on its device. Each group is
            padded and swizzled on its own; the result is sized for the worst case.
        out: filled and returned. It has the result's shape, and its dtype or `uint8`.
    """
    if isinstance(scales, SEQUENCES):
        return reorder_list(scales, None, block_axis(direction), group_sizes, out)
    return reorder(scales, None, block_axis(direction), False, group_sizes, out)


@overload
def unswizzle_scales(
    flat: torch.Tensor,
    shape: Sequence[int],
    direction: Direction = ...,
    group_sizes: torch.Tensor | None = ...,
    out: torch.Tensor | None = ...,
) -> torch.Tensor: ...
@overload
def unswizzle_scales(
    flat: Tensors,
    shape: Sequence[Sequence[int]],
    direction: Direction = ...,
    group_sizes: None = ...,
    out: Tensors | None = ...,
) -> list[torch.Tensor]: ...
def unswizzle_scales(
    flat: Any,
    shape: Any,
    direction: Direction = "rowwise",
    group_sizes: Any = None,
    out: Any = None,
) -> Any:
    """The inverse of `swizzle_scales`: a matrix of linear scales, or a list of them.

    Args:
        flat: the swizzled scales, in any shape that has the right size, or a list of them.
        shape: of the linear scales, or a list of shapes.
        direction, group_sizes: as they were swizzled. Rows that no group has become zeros.
        out: filled and returned. It has flat's dtype or `uint8`, and any strides.
    """
    if isinstance(flat, SEQUENCES):
        check_list_like("shape", shape, "flat", flat)
        return reorder_list(flat, shape, block_axis(direction), group_sizes, out)
    return reorder(flat, shape, block_axis(direction), True, group_sizes, out)


def reorder(
    source: torch.Tensor, shape: Any, axis: int, inverse: bool, sizes: Any, out: Any
) -> torch.Tensor:
    """Swizzle one tensor or, if `inverse`, unswizzle it to `shape`. `sizes` are of its groups."""
    if (
        plans.is_eager(source)
        and (out is None or type(out) in plans.PLAIN_TYPES)
        and (sizes is None or type(sizes) in plans.PLAIN_TYPES)
    ):
        return _cached_plan(source, shape, axis, inverse, sizes, out).run(source, sizes, out)
    result = check_item(source, shape, axis, inverse, sizes, out)
    target = source.new_empty(result, dtype=torch.uint8) if out is None else _as_bytes(out)
    _swizzle_op(_as_bytes(source), axis, inverse, sizes, Written(target))
    return target.view(source.dtype) if out is None else out


class Call(NamedTuple):
    """A planned call on one tensor."""

    plan: plans.Plan
    allocate: memory.Allocator

    def run(self, source: torch.Tensor, sizes: Any, out: torch.Tensor | None) -> torch.Tensor:
        target = self.allocate() if out is None else out
        self.plan.run((source, target) if sizes is None else (source, target, sizes))
        if out is not None:
            plans.mark_written((out,))
        return target


def _key(source: Any, shape: Any, axis: int, inverse: bool, sizes: Any, out: Any) -> Hashable:
    key: tuple[Hashable, ...] = axis, source.shape, source.stride(), source.dtype, source.device
    if inverse:
        key += (tuple(shape),)
    if out is not None:
        key += "out", out.shape, out.stride(), out.dtype, out.device
    return key if sizes is None else (*key, sizes.shape, sizes.stride(), sizes.dtype, sizes.device)


def plan_single(source: Any, shape: Any, axis: int, inverse: bool, sizes: Any, out: Any) -> Call:
    result = check_item(source, shape, axis, inverse, sizes, out)
    groups = None if sizes is None else Groups.of(sizes)
    job = SwizzleJob(scale_lines(source, result, axis, out), axis, inverse, groups)
    named = None
    if out is not None:
        named = {"flat" if inverse else "scales": source, "out": out}
        named |= {} if sizes is None else {"group_sizes": sizes}
    copies = inverse and not source.is_contiguous()
    plan = plans.Plan(kernels.plan_swizzle, job, source.device, named, copies)
    strides = (max(result[-1], 1), 1) if inverse else (1,)
    return Call(plan, memory.allocator(result, strides, source.dtype, source.device))


_cached_plan = plans.cached(_key, plan_single)


def _fill(source: torch.Tensor, axis: int, inverse: bool, sizes: Any, out: torch.Tensor) -> None:
    _cached_plan(source, out.shape, axis, inverse, sizes, out).run(source, sizes, out)


_swizzle_op = register("swizzle_into", _fill)


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.dtype == torch.uint8 else tensor.detach().view(torch.uint8)


def reorder_list(
    sources: Tensors, shapes: Any, axis: int, sizes: object, outs: Tensors | None
) -> list[torch.Tensor]:
    """Swizzle a list or, if it has `shapes`, unswizzle it."""
    if sizes is not None:
        raise ValueError("group_sizes divides the rows of one tensor, and cannot go with a list")
    if outs is not None:
        check_list_like("out", outs, "scales" if shapes is None else "flat", sources)
    if not sources:
        return []
    if list_plans.is_eager(sources if outs is None else (*sources, *outs)):
        results = _run_list(sources, shapes, axis, outs)
    else:
        results = _trace_list(sources, shapes, axis, outs)
    return results if outs is None else outs if isinstance(outs, list) else list(outs)


def _offsets(shapes: Sequence[Shape]) -> list[int]:
    """Where each result of a list starts in their one buffer, and then that buffer's size."""
    offsets = [0]
    for shape in shapes:
        offsets.append(offsets[-1] + round_up(math.prod(shape), 16))
    return offsets


class _ListCall(NamedTuple):
    plan: list_plans.ListPlan
    #: The flat sources that are not contiguous.
    copies: list[int]
    buffer_size: int
    dtypes: set[torch.dtype]
    #: The dtype, shape, strides and offset of each result in the buffer.
    views: list[tuple[torch.dtype, Shape, Shape, int]]


def _plan_list(sources: Tensors, shapes: Any, axis: int, outs: Tensors | None) -> _ListCall:
    results, inverse = check_list(sources, shapes, axis, outs), shapes is not None
    *offsets, size = _offsets(results)
    items, views = [], []
    for i, (source, result) in enumerate(zip(sources, results, strict=True)):
        items.append(scale_lines(source, result, axis, outs[i] if outs else None, f"[{i}]"))
        views.append((source.dtype, result, (*result[1:], 1), offsets[i]))
    job = SwizzleListJob(tuple(items), axis, inverse, None if outs else tuple(offsets))
    named = {f"{'flat' if inverse else 'scales'}[{i}]": source for i, source in enumerate(sources)}
    footprint = list_plans.Footprint.of(named | {f"out[{i}]": t for i, t in enumerate(outs or ())})
    plan = list_plans.ListPlan(kernels.plan_swizzle_list, job, sources[0].device, footprint)
    copies = [i for i, source in enumerate(sources) if inverse and not source.is_contiguous()]
    return _ListCall(plan, copies, size, {source.dtype for source in sources}, views)


def _run_list(
    sources: Tensors, shapes: Any, axis: int, outs: Tensors | None, buffer: Any = None
) -> list[torch.Tensor]:
    """Fill `outs`, or the `buffer` of a traced call. With neither, give views of a new buffer."""
    try:
        key = "swizzle", axis, shapes and tuple(map(tuple, shapes)), outs is None
    except TypeError:
        check_list(sources, shapes, axis, outs)  # names the bad shape
        raise
    tensors = [*sources, *(outs or ())]
    call, addresses = list_plans.find(key, tensors, lambda: _plan_list(sources, shapes, axis, outs))
    for index in call.copies:
        tensors[index] = _as_bytes(tensors[index]).contiguous()
        addresses[index] = tensors[index].data_ptr()
    is_new = outs is None and buffer is None
    if is_new:
        buffer = torch.empty(call.buffer_size, dtype=torch.uint8, device=sources[0].device)
    if outs is None:
        tensors.append(buffer)
        addresses.append(buffer.data_ptr())
    if call.plan.kernel is not None:
        call.plan.kernel(tensors, addresses)
    if not is_new:
        plans.mark_written(outs or ())
        return []
    typed = {dtype: buffer.view(dtype) for dtype in call.dtypes}
    return [typed[dtype].as_strided(shape, strides, at) for dtype, shape, strides, at in call.views]


_swizzle_list_op = register("swizzle_list_into", _run_list)


def _trace_list(
    sources: Tensors, shapes: Any, axis: int, outs: Tensors | None
) -> list[torch.Tensor]:
    results = check_list(sources, shapes, axis, outs)
    inputs = [_as_bytes(source) for source in sources], None if shapes is None else results, axis
    if outs is not None:
        _swizzle_list_op(*inputs, Written([_as_bytes(out) for out in outs]))
        return []
    *offsets, size = _offsets(results)
    buffer = sources[0].new_empty(size, dtype=torch.uint8)
    _swizzle_list_op(*inputs, None, Written(buffer))
    return [
        buffer.narrow(0, offset, math.prod(result)).view(result).view(source.dtype)
        for source, result, offset in zip(sources, results, offsets, strict=True)
    ]

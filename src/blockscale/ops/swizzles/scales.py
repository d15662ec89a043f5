"""`swizzle_scales` and `unswizzle_scales`, for a tensor, its groups or a list."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, overload

import torch

from ...checks import check_list_like
from ...jobs import Groups
from ...jobs.swizzles import SwizzleJob, SwizzleListJob
from ...layouts import Direction, block_axis, round_up
from ..planning import list_plans, plans
from ..planning.list_plans import SEQUENCES
from . import kernels
from .checks import check_item, check_list, scale_lines

_Tensors = Sequence[torch.Tensor]


@overload
def swizzle_scales(
    scales: torch.Tensor,
    direction: Direction = ...,
    group_sizes: torch.Tensor | None = ...,
    out: torch.Tensor | None = ...,
) -> torch.Tensor: ...
@overload
def swizzle_scales(
    scales: _Tensors,
    direction: Direction = ...,
    group_sizes: None = ...,
    out: _Tensors | None = ...,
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
        return reorder_list(scales, None, direction, group_sizes, out)
    return reorder(scales, None, direction, False, group_sizes, out)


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
    flat: _Tensors,
    shape: Sequence[Sequence[int]],
    direction: Direction = ...,
    group_sizes: None = ...,
    out: _Tensors | None = ...,
) -> list[torch.Tensor]: ...
def unswizzle_scales(
    flat: Any,
    shape: Any,
    direction: Direction = "rowwise",
    group_sizes: Any = None,
    out: Any = None,
) -> Any:
    """The inverse of `swizzle_scales`: linear scales of `shape`, or of a list of shapes.

    `out` may have any strides. Rows that no group has become zeros.
    """
    if isinstance(flat, SEQUENCES):
        check_list_like("shape", shape, "flat", flat)
        return reorder_list(flat, shape, direction, group_sizes, out)
    return reorder(flat, shape, direction, True, group_sizes, out)


def plan_single(
    source: torch.Tensor,
    shape: Any,
    direction: str,
    inverse: bool,
    sizes: torch.Tensor | None,
    out: torch.Tensor | None,
) -> tuple[plans.Plan, tuple[int, ...]]:
    """The plan of a call on one tensor, and the shape of its result."""
    axis = block_axis(direction)
    result = check_item(source, shape, axis, inverse, sizes, out)
    groups = None if sizes is None else Groups(len(sizes), sizes.stride(0), sizes.dtype)
    job = SwizzleJob(scale_lines(source, result, axis, out), axis, inverse, groups)
    given = None
    if out is not None:
        given = {"flat" if inverse else "scales": source, "out": out}
        given |= {} if sizes is None else {"group_sizes": sizes}
    copies = inverse and not source.is_contiguous()
    return plans.Plan(kernels.plan_swizzle, job, source.device, given, copies), result


def reorder(
    source: torch.Tensor,
    shape: Any,
    direction: str,
    inverse: bool,
    sizes: torch.Tensor | None,
    out: torch.Tensor | None,
) -> torch.Tensor:
    if (
        plans.is_eager(source)
        and (out is None or type(out) in plans.PLAIN_TYPES)
        and (sizes is None or type(sizes) in plans.PLAIN_TYPES)
    ):
        return _reorder(source, shape, direction, inverse, sizes, out)

    result = check_item(source, shape, block_axis(direction), inverse, sizes, out)
    target = source.new_empty(result, dtype=torch.uint8) if out is None else _as_bytes(out)
    _swizzle_into([_as_bytes(source)], [target], direction, inverse, sizes)
    return target.view(source.dtype) if out is None else out


def _reorder(
    source: torch.Tensor,
    shape: Any,
    direction: str,
    inverse: bool,
    sizes: torch.Tensor | None,
    out: torch.Tensor | None,
) -> torch.Tensor:
    dtype, device = source.dtype, source.device
    key: Any = ()
    try:
        key = ("swizzle", direction, source.shape, source.stride(), dtype, device)
        if inverse:
            key += (tuple(shape),)
        if out is not None:
            key += ("out", out.shape, out.stride(), out.dtype, out.device)
        if sizes is not None:
            key += (sizes.shape, sizes.stride(), sizes.dtype, sizes.device)
        plan, result = plans.cache[key]
    except plans.MISS:
        plan = None
    if plan is None:
        plan, result = plans.cache.put(
            key, plan_single(source, shape, direction, inverse, sizes, out)
        )

    target = torch.empty(result, dtype=dtype, device=device) if out is None else out
    plan.run((source, target) if sizes is None else (source, target, sizes))
    if out is not None:
        plans.mark_written((out,))
    return target


class _Packing(NamedTuple):
    """Where the results of a list lie in one buffer."""

    size: int
    offsets: list[int]

    @classmethod
    def of(cls, shapes: Sequence[tuple[int, ...]]) -> _Packing:
        offsets = [0]
        for shape in shapes:
            offsets.append(offsets[-1] + round_up(math.prod(shape), 16))
        return cls(offsets[-1], offsets[:-1])


class _ListCall(NamedTuple):
    plan: list_plans.ListPlan
    #: Of the flat sources that are not contiguous.
    copies: list[int]
    size: int
    #: The dtype, shape, strides and offset of each result in the buffer.
    views: list[tuple[torch.dtype, tuple[int, ...], tuple[int, ...], int]]


def _plan_list(sources: _Tensors, shapes: Any, direction: str, outs: _Tensors | None) -> _ListCall:
    axis, inverse = block_axis(direction), shapes is not None
    results = check_list(sources, shapes, axis, outs)
    items = tuple(
        scale_lines(source, result, axis, outs[i] if outs else None, f"[{i}]")
        for i, (source, result) in enumerate(zip(sources, results, strict=True))
    )
    size, offsets = _Packing.of(results)
    job = SwizzleListJob(items, axis, inverse, None if outs else tuple(offsets))
    given = {f"{'flat' if inverse else 'scales'}[{i}]": source for i, source in enumerate(sources)}
    given |= {f"out[{i}]": out for i, out in enumerate(outs or ())}
    views = [
        (source.dtype, result, (*result[1:], 1), offset)
        for source, result, offset in zip(sources, results, offsets, strict=True)
    ]
    copies = [i for i, source in enumerate(sources) if inverse and not source.is_contiguous()]
    plan = list_plans.ListPlan(
        kernels.plan_swizzle_list, job, sources[0].device, list_plans.Footprint.of(given)
    )
    return _ListCall(plan, copies, size, views)


def reorder_list(
    sources: _Tensors, shapes: Any, direction: str, sizes: object, outs: _Tensors | None
) -> list[torch.Tensor]:
    if sizes is not None:
        raise ValueError("group_sizes divides the rows of one tensor, and cannot go with a list")
    if outs is not None:
        check_list_like("out", outs, "scales" if shapes is None else "flat", sources)
    if not sources:
        block_axis(direction)
        return []
    if not list_plans.is_eager(sources if outs is None else (*sources, *outs)):
        return _reorder_list_traced(sources, shapes, direction, outs)

    call, buffer = _reorder_list(sources, shapes, direction, outs)
    if buffer is None:
        return outs if isinstance(outs, list) else list(outs or ())
    typed = {dtype: buffer.view(dtype) for dtype in {view[0] for view in call.views}}
    return [
        typed[dtype].as_strided(shape, strides, start)
        for dtype, shape, strides, start in call.views
    ]


def _reorder_list(
    sources: _Tensors, shapes: Any, direction: str, outs: _Tensors | None
) -> tuple[_ListCall, torch.Tensor | None]:
    """Fill `outs` or, without them, a new buffer."""
    try:
        key = shapes and tuple(map(tuple, shapes))
    except TypeError:
        key = "bad"  # the checks say what is wrong with them
    tensors = [*sources, *(outs or ())]
    call, addresses = list_plans.find(
        ("swizzle", direction, key, outs is None),
        tensors,
        lambda: _plan_list(sources, shapes, direction, outs),
    )
    for index in call.copies:
        tensors[index] = tensors[index].detach().view(torch.uint8).contiguous()
        addresses[index] = tensors[index].data_ptr()
    buffer = None
    if outs is None:
        buffer = torch.empty(call.size, dtype=torch.uint8, device=sources[0].device)
        tensors.append(buffer)
        addresses.append(buffer.data_ptr())
    if call.plan.kernel is not None:
        call.plan.kernel(tensors, addresses)
    if outs is not None:
        plans.mark_written(outs)
    return call, buffer


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.dtype == torch.uint8 else tensor.detach().view(torch.uint8)


def _reorder_list_traced(
    sources: _Tensors, shapes: Any, direction: str, outs: _Tensors | None
) -> list[torch.Tensor]:
    results = check_list(sources, shapes, block_axis(direction), outs)
    raw, inverse = [_as_bytes(source) for source in sources], shapes is not None
    if outs is not None:
        _swizzle_into(raw, [_as_bytes(out) for out in outs], direction, inverse, None)
        return outs if isinstance(outs, list) else list(outs)
    extents = [extent for result in results for extent in result] if inverse else None
    buffer = _swizzle_packed(raw, direction, extents)
    return [
        buffer.narrow(0, offset, math.prod(result)).view(result).view(source.dtype)
        for source, result, offset in zip(
            sources, results, _Packing.of(results).offsets, strict=True
        )
    ]


@torch.library.custom_op("blockscale::swizzle_into", mutates_args=("outs",))
def _swizzle_into(
    sources: list[torch.Tensor],
    outs: list[torch.Tensor],
    direction: str,
    inverse: bool,
    group_sizes: torch.Tensor | None,
) -> None:
    if len(sources) == 1:
        _reorder(sources[0], outs[0].shape, direction, inverse, group_sizes, outs[0])
    else:
        _reorder_list(sources, [out.shape for out in outs] if inverse else None, direction, outs)


_swizzle_into.register_fake(lambda *arguments: None)


def _pairs(extents: Sequence[int] | None) -> list[tuple[int, int]] | None:
    return None if extents is None else list(zip(extents[::2], extents[1::2], strict=True))


@torch.library.custom_op("blockscale::swizzle_packed", mutates_args=())
def _swizzle_packed(
    sources: list[torch.Tensor], direction: str, extents: list[int] | None
) -> torch.Tensor:
    """All results in one buffer. `extents` are the rows and columns of each, to unswizzle."""
    _, buffer = _reorder_list(sources, _pairs(extents), direction, None)
    assert buffer is not None
    return buffer


@_swizzle_packed.register_fake
def _(sources: list[torch.Tensor], direction: str, extents: list[int] | None) -> torch.Tensor:
    results = check_list(sources, _pairs(extents), block_axis(direction), None)
    return sources[0].new_empty(_Packing.of(results).size)

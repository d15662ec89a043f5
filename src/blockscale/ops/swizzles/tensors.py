"""`swizzle` and `unswizzle`: a quantized tensor with its scales in the other layout."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, overload

import torch

from ...checks import check_list_like
from ...layouts import Layout
from ...tensor import Encoding, QuantizedTensor
from ..casts.groups import scale_extents
from ..casts.outputs import check_out
from ..planning import list_plans, plans
from ..planning.list_plans import SEQUENCES
from .scales import plan_single, reorder, reorder_list

_Tensors = Sequence[QuantizedTensor]


@overload
def swizzle(q: QuantizedTensor, out: QuantizedTensor | None = ...) -> QuantizedTensor: ...
@overload
def swizzle(q: _Tensors, out: _Tensors | None = ...) -> list[QuantizedTensor]: ...
def swizzle(q: Any, out: Any = None) -> Any:
    """`q`, or each of a list in one launch, with swizzled scales. `q` is left as it was.

    The result shares q's codes and tensor scale, and its scales too if they are already swizzled.
    `out` is filled and returned: codes are copied to it unless it shares them, as an earlier result
    does.
    """
    return _relayout(q, out, "swizzled")


@overload
def unswizzle(q: QuantizedTensor, out: QuantizedTensor | None = ...) -> QuantizedTensor: ...
@overload
def unswizzle(q: _Tensors, out: _Tensors | None = ...) -> list[QuantizedTensor]: ...
def unswizzle(q: Any, out: Any = None) -> Any:
    """The same as `swizzle`, to linear scales."""
    return _relayout(q, out, "linear")


class _Call(NamedTuple):
    direction: str
    encodings: list[Encoding]
    #: Which tensors have the other layout and, to unswizzle them, their linear shapes.
    moved: list[int]
    shapes: list[tuple[int, ...]] | None
    #: For a single tensor in eager: the plan of its scales, and their shape.
    single: tuple[plans.Plan, tuple[int, ...]] | None = None


def _check(qs: _Tensors, outs: _Tensors | None, layout: Layout, many: bool) -> _Call:
    encodings, moved, shapes = [], [], []
    for i, q in enumerate(qs):
        index = f"[{i}]" if many else ""
        if not isinstance(q, QuantizedTensor):
            raise TypeError(
                f"q{index} must be a QuantizedTensor, got {type(q).__name__}; "
                "swizzle_scales and unswizzle_scales take plain tensors"
            )
        q._check(f"q{index}")
        for field, first, own in (
            ("device", qs[0].device, q.device),
            ("direction", qs[0].direction, q.direction),
        ):
            if own != first:
                raise ValueError(
                    f"a list's tensors must share one {field}, but q[0] has {first} "
                    f"and q{index} has {own}"
                )
        groups = q._encoding.groups
        if many and groups is not None:
            raise ValueError(f"q{index} has groups, and must be given alone, not in a list")
        encoding = Encoding.of(
            q.shape, q.format, q._encoding.axis, layout, q.dtype, q.hadamard, groups
        )
        if outs is not None:
            check_out(f"out{index}", outs[i], encoding, tuple(q.shape), q.device)
        encodings.append(encoding)
        if q.layout != layout:
            moved.append(i)
            shapes.append(encoding.specs(q.shape)["scales"].shape)
    return _Call(qs[0].direction, encodings, moved, shapes if layout == "linear" else None)


def _plan(qs: _Tensors, outs: _Tensors | None, layout: Layout, many: bool) -> _Call:
    call = _check(qs, outs, layout, many)
    if many or not call.moved or qs[0].group_sizes is not None:
        return call
    source, out = qs[0]._raw_scales, outs[0]._raw_scales if outs else None
    shape, inverse = call.shapes and call.shapes[0], call.shapes is not None
    return call._replace(single=plan_single(source, shape, call.direction, inverse, None, out))


def _relayout(q: Any, out: Any, layout: Layout) -> Any:
    many = isinstance(q, SEQUENCES)
    if many:
        if out is not None:
            check_list_like("out", out, "q", q)
        if not q:
            return []
        qs, outs = q, out
    else:
        qs, outs = (q,), None if out is None else (out,)

    eager = isinstance(qs[0], QuantizedTensor) and plans.is_eager(qs[0]._raw_scales)
    call = _cached_plan(qs, outs, layout, many) if eager else _check(qs, outs, layout, many)
    copies = [] if outs is None else _copies(qs, outs, layout, eager, many)
    if call.single is not None and outs is not None:
        call.single[0].run((q._raw_scales, out._raw_scales))
        plans.mark_written(out._buffers[1:2])
    elif call.moved:
        scales = _reorder(call, qs, outs, many)
    if outs is not None:
        for target, source in copies:
            target.copy_(source)
        return out if not isinstance(out, tuple) else list(out)

    buffers = [one._buffers for one in qs]
    for position, index in enumerate(call.moved):
        buffers[index] = (buffers[index][0], scales[position], *buffers[index][2:])
    results = [QuantizedTensor(*parts) for parts in zip(call.encodings, buffers, strict=True)]
    return results if many else results[0]


def _cached_plan(qs: _Tensors, outs: _Tensors | None, layout: Layout, many: bool) -> _Call:
    key: Any = [layout, many, outs is None]
    try:
        for q in qs if outs is None else (*qs, *outs):
            key.append(q._signature or q._read_signature())
        call: _Call = list_plans.by_signature[tuple(key)]
        return call
    except plans.MISS:
        pass
    call = _plan(qs, outs, layout, many)
    return list_plans.by_signature.put(tuple(key), call, len(key) + list_plans.ENTRY_WEIGHT)


def _reorder(call: _Call, qs: _Tensors, outs: _Tensors | None, many: bool) -> list[torch.Tensor]:
    sources = [qs[index]._raw_scales for index in call.moved]
    targets = None if outs is None else [outs[index]._raw_scales for index in call.moved]
    if many:
        return reorder_list(sources, call.shapes, call.direction, None, targets)
    shape, target = call.shapes and call.shapes[0], targets[0] if targets else None
    sizes = None if qs[0].group_sizes is None else scale_extents(qs[0], "linear")
    return [reorder(sources[0], shape, call.direction, call.shapes is not None, sizes, target)]


def _copies(
    qs: _Tensors, outs: _Tensors, layout: Layout, eager: bool, many: bool
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """The buffers that `outs` must get unchanged, as pairs of target and source."""
    pairs = []
    for q, out in zip(qs, outs, strict=True):
        if q._raw_data is not out._raw_data:
            pairs.append((out._raw_data, q._raw_data))
        if q._encoding.layout == layout:
            pairs.append((out._raw_scales, q._raw_scales))
        for target, source in zip(out._buffers[2:], q._buffers[2:], strict=True):
            if target is not source:
                pairs.append((target, source))
    if not (pairs and eager) or qs[0].device.type == "meta":
        return pairs
    pairs = [pair for pair in pairs if not _is_same_memory(*pair)]
    if pairs:
        given = {}
        for i, (q, out) in enumerate(zip(qs, outs, strict=True)):
            index = f"[{i}]" if many else ""
            for (part, source), target in zip(q._parts().items(), out._buffers, strict=True):
                given[f"q{index}.{part}"] = source
                if not _is_same_memory(source, target) or (part == "scales" and q.layout != layout):
                    given[f"out{index}.{part}"] = target
        plans.check_not_freed(list(given.values()))
        list_plans.Footprint.of(given).check([tensor.data_ptr() for tensor in given.values()])
    return pairs


def _is_same_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.data_ptr() == second.data_ptr() and first.stride() == second.stride()

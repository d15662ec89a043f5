"""`swizzle` and `unswizzle`: a quantized tensor with its scales in the other layout."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, overload

import torch

from ...checks import check_list_like
from ...layouts import Layout
from ...tensor import Encoding, QuantizedTensor
from ..casts.groups import scale_extents
from ..casts.outputs import check_out
from ..planning import list_plans, plans
from ..planning.list_plans import SEQUENCES
from . import scales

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
    """`q`, or each of a list, with linear scales. It shares and fills as `swizzle` does."""
    return _relayout(q, out, "linear")


class _Call(NamedTuple):
    axis: int
    encodings: list[Encoding]
    #: Which tensors have the other layout and, to unswizzle them, their linear shapes.
    moved: list[int]
    shapes: list[tuple[int, ...]] | None
    #: The buffers that stay as they are: each one's tensor, and its place among that one's buffers.
    kept: list[tuple[int, int]]
    #: For one tensor without groups, in eager mode: the plan of its scales.
    single: scales.Call | None = None


def _check(qs: _Tensors, outs: _Tensors | None, layout: Layout, is_list: bool) -> _Call:
    encodings, moved, shapes, kept = [], [], [], []
    for i, q in enumerate(qs):
        index = f"[{i}]" if is_list else ""
        if not isinstance(q, QuantizedTensor):
            raise TypeError(
                f"q{index} must be a QuantizedTensor, got {type(q).__name__}; "
                "swizzle_scales and unswizzle_scales take plain tensors"
            )
        q._check(f"q{index}")
        for field, first, other in (
            ("device", qs[0].device, q.device),
            ("direction", qs[0].direction, q.direction),
        ):
            if other != first:
                raise ValueError(
                    f"a list's tensors must share one {field}, but q[0] has {first} "
                    f"and q{index} has {other}"
                )
        axis, groups = q._encoding.axis, q._encoding.groups
        if is_list and groups is not None:
            raise ValueError(f"q{index} has groups, and must be given alone, not in a list")
        encoding = Encoding.of(q.shape, q.format, axis, layout, q.dtype, q.hadamard, groups)
        if outs is not None:
            check_out(f"out{index}", outs[i], encoding, tuple(q.shape), q.device)
        encodings.append(encoding)
        for place, (part, spec) in enumerate(encoding.specs(q.shape).items()):
            if part == "scales" and q.layout != layout:
                moved.append(i)
                shapes.append(spec.shape)
            else:
                kept.append((i, place))
    return _Call(axis, encodings, moved, shapes if layout == "linear" else None, kept)


def _key(qs: _Tensors, outs: _Tensors | None, layout: Layout, is_list: bool) -> Sequence[Hashable]:
    key: list[Hashable] = [layout, is_list, outs is None]
    for q in qs if outs is None else (*qs, *outs):
        key.append(q._signature or q._read_signature())
    return tuple(key)


def _plan(qs: _Tensors, outs: _Tensors | None, layout: Layout, is_list: bool) -> _Call:
    call = _check(qs, outs, layout, is_list)
    if is_list or not call.moved or qs[0].group_sizes is not None:
        return call
    source, out = qs[0]._raw_scales, outs[0]._raw_scales if outs else None
    shape, inverse = call.shapes and call.shapes[0], call.shapes is not None
    return call._replace(single=scales.plan_single(source, shape, call.axis, inverse, None, out))


_cached_plan = list_plans.cached(_key, _plan)


def _relayout(q: Any, out: Any, layout: Layout) -> Any:
    is_list = isinstance(q, SEQUENCES)
    if is_list and out is not None:
        check_list_like("out", out, "q", q)
    if is_list and not q:
        return []
    qs: _Tensors = q if is_list else (q,)
    outs: Any = out if is_list or out is None else (out,)
    is_eager = isinstance(qs[0], QuantizedTensor) and plans.is_eager(qs[0]._raw_scales)
    call = (_cached_plan if is_eager else _check)(qs, outs, layout, is_list)

    copies = []
    for index, place in () if outs is None else call.kept:
        target, source = outs[index]._buffers[place], qs[index]._buffers[place]
        if target is not source and not (is_eager and _is_same_memory(target, source)):
            copies.append((target, source))
    if copies and is_eager and not qs[0]._raw_data.is_meta:
        _check_overlaps(qs, outs, layout, is_list)
    if call.single is not None:
        moved = [call.single.run(q._raw_scales, None, None if out is None else out._raw_scales)]
    else:
        moved = _reorder(call, qs, outs, is_list) if call.moved else []
    if outs is not None:
        for target, source in copies:
            target.copy_(source)
        return list(out) if isinstance(out, tuple) else out

    if len(moved) < len(qs):
        by_index = dict(zip(call.moved, moved, strict=True))
        moved = [by_index.get(i, one._raw_scales) for i, one in enumerate(qs)]
    results = list(map(QuantizedTensor._with_scales, qs, moved, call.encodings))
    return results if is_list else results[0]


def _reorder(call: _Call, qs: _Tensors, outs: _Tensors | None, is_list: bool) -> list[torch.Tensor]:
    sources = [qs[index]._raw_scales for index in call.moved]
    targets = None if outs is None else [outs[index]._raw_scales for index in call.moved]
    if is_list:
        return scales.reorder_list(sources, call.shapes, call.axis, None, targets)
    shape, target = call.shapes and call.shapes[0], targets[0] if targets else None
    sizes = None if qs[0].group_sizes is None else scale_extents(qs[0], "linear")
    return [scales.reorder(sources[0], shape, call.axis, call.shapes is not None, sizes, target)]


def _check_overlaps(qs: _Tensors, outs: _Tensors, layout: Layout, is_list: bool) -> None:
    """Among all buffers. The swizzle itself checks only the scales."""
    named = {}
    for i, (q, out) in enumerate(zip(qs, outs, strict=True)):
        index = f"[{i}]" if is_list else ""
        for (part, source), target in zip(q._parts().items(), out._buffers, strict=True):
            named[f"q{index}.{part}"] = source
            if not _is_same_memory(source, target) or (part == "scales" and q.layout != layout):
                named[f"out{index}.{part}"] = target
    plans.check_not_freed(list(named.values()))
    list_plans.Footprint.of(named).check([tensor.data_ptr() for tensor in named.values()])


def _is_same_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.data_ptr() == second.data_ptr() and first.stride() == second.stride()

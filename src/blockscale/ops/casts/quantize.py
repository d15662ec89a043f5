"""`quantize`, `quantize_both` and `quantize_grouped`."""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, overload

import torch
from typing_extensions import Unpack

from ...checks import check_dense
from ...formats import Format, Hadamard
from ...jobs import Groups
from ...jobs.casts import GroupedJob, Options, named
from ...layouts import Direction, Layout, block_axis
from ...tensor import QuantizedTensor
from ..planning import plans
from ..planning.list_plans import SEQUENCES
from ..planning.registered import Written, register
from . import kernels, lists, requests
from .matrix import needs_copy
from .options import NO_OPTIONS, OptionKeywords, Rounding, TensorOptions, for_op, gather, signature
from .requests import Outs, Request

_Pair = tuple[QuantizedTensor, QuantizedTensor]
_Tensors = list[torch.Tensor] | tuple[torch.Tensor, ...]


@overload
def quantize(
    x: torch.Tensor,
    format: Format | str,
    *,
    direction: Direction = ...,
    layout: Layout = ...,
    out: QuantizedTensor | None = ...,
    importance: torch.Tensor | None = ...,
    min_amax: torch.Tensor | None = ...,
    **options: Unpack[OptionKeywords],
) -> QuantizedTensor: ...
@overload
def quantize(
    x: _Tensors,
    format: Format | str,
    *,
    direction: Direction = ...,
    layout: Layout = ...,
    out: Sequence[QuantizedTensor] | None = ...,
    **options: Unpack[OptionKeywords],
) -> list[QuantizedTensor]: ...
def quantize(  # type: ignore[misc]
    x: Any,
    format: Format | str,
    *,
    direction: Direction = "rowwise",
    layout: Layout = "linear",
    out: Any = None,
    skip: torch.Tensor | None = None,
    amax: torch.Tensor | None = None,
    scale: torch.Tensor | None = None,
    amax_out: torch.Tensor | None = None,
    hadamard: Hadamard = False,
    rounding: Rounding = "nearest",
    seed: torch.Tensor | None = None,
    generator: torch.Generator | None = None,
    importance: torch.Tensor | None = None,
    min_amax: torch.Tensor | None = None,
) -> Any:
    """Cast `x`, seen as a matrix `[M, K]`, to a block-scaled format.

    `skip`, `amax`, `scale`, `amax_out` and `seed` are tensors of one element, on x's device.

    A list gives a list, as a rule from one launch. Then `out` is a list, and `amax`, `scale`
    and `amax_out` are vectors with an element for each tensor, as `seed` may be.

    Args:
        x: bf16, fp16 or fp32, of any shape and strides. K is its last dimension.
        format: a `Format` or its name.
        direction: blocks run along K ("rowwise") or along M ("columnwise").
        layout: scales as a matrix ("linear") or in the 128x4 tiles of GEMMs ("swizzled").
        out: filled and returned. It must match what the call would allocate.
        skip: int32 or fp32. If non-zero, `out` and `amax_out` are left as they were.
        amax: fp32, in place of the largest magnitude of what is cast, which saves a pass.
            For `fp8_row` and `nvfp4_row` it is a vector, with that of each row or column.
        scale: fp32, for delayed scaling. Elements are multiplied by it.
        amax_out: fp32, with `scale`. It is raised to x's largest finite magnitude.
        hadamard: applies a 16-point random Hadamard transform along the blocks first.
            With "unsigned" it leaves out the random signs.
        rounding: of the elements, to "nearest" or "stochastic".
        seed: int64, for stochastic rounding. Without it one is drawn, from `generator` if given.
        importance: fp32, for the scale rule "search", and not for a list. It has an entry for each
            column, or each row if columnwise, which multiplies the errors of its elements.
        min_amax: one fp32 element, for FP8 in blocks of 128, and not for a list. A block whose
            largest magnitude is smaller is scaled as if it were this.
    """
    request = Request(format, layout, (block_axis(direction),), False, hadamard)
    if type(x) is not torch.Tensor and isinstance(x, SEQUENCES):  # the first test is quicker
        keywords = amax, scale, amax_out, rounding, seed, generator, skip, importance, min_amax
        return lists.cast(x, request, out, keywords)
    options = gather(
        x, amax, scale, amax_out, rounding, seed, generator, skip, importance, min_amax
    )
    run = _run if plans.is_eager(x) else _run_traced
    return run(x, request, None if out is None else (out,), options)[0]


@overload
def quantize_both(
    x: torch.Tensor,
    format: Format | str,
    *,
    layout: Layout | None = ...,
    transposed: bool = ...,
    out: Sequence[QuantizedTensor] | None = ...,
    min_amax: torch.Tensor | None = ...,
    **options: Unpack[OptionKeywords],
) -> _Pair: ...
@overload
def quantize_both(
    x: _Tensors,
    format: Format | str,
    *,
    layout: Layout | None = ...,
    transposed: bool = ...,
    out: Sequence[Sequence[QuantizedTensor]] | None = ...,
    **options: Unpack[OptionKeywords],
) -> list[_Pair]: ...
def quantize_both(
    x: Any,
    format: Format | str,
    *,
    layout: Layout | None = None,
    transposed: bool = False,
    out: Any = None,
    skip: torch.Tensor | None = None,
    amax: torch.Tensor | Sequence[torch.Tensor] | None = None,
    scale: torch.Tensor | None = None,
    amax_out: torch.Tensor | None = None,
    hadamard: Hadamard = False,
    rounding: Rounding = "nearest",
    seed: torch.Tensor | None = None,
    generator: torch.Generator | None = None,
    min_amax: torch.Tensor | None = None,
) -> Any:
    """The rowwise and the columnwise cast of `x`, as a rule from one read of it.

    With `transposed=True` the second result is the rowwise cast of the `[K, M]` transpose, which
    has the same blocks, in the order that a GEMM wants. `out` is a pair. One-byte scales are
    swizzled by default. `hadamard` applies to the second result only, and then `amax` must be a
    pair, with the maximum of each. A list gives a list of pairs. The rest is as in `quantize`.
    """
    if layout is None:
        layout = requests.gemm_layout(format)
    request = Request(format, layout, (1, 0), bool(transposed), hadamard)
    if type(x) is not torch.Tensor and isinstance(x, SEQUENCES):  # the first test is quicker
        keywords = amax, scale, amax_out, rounding, seed, generator, skip, None, min_amax
        return lists.cast(x, request, out, keywords)
    if out is not None:
        requests.check_pair(out)
    options = gather(x, amax, scale, amax_out, rounding, seed, generator, skip, None, min_amax)
    first, second = (_run if plans.is_eager(x) else _run_traced)(x, request, out, options)
    return first, second


def quantize_grouped(
    x: torch.Tensor,
    group_sizes: torch.Tensor,
    format: Format | str,
    *,
    direction: Direction = "rowwise",
    layout: Layout = "linear",
    out: QuantizedTensor | None = None,
    skip: torch.Tensor | None = None,
    amax: torch.Tensor | None = None,
    scale: torch.Tensor | None = None,
    amax_out: torch.Tensor | None = None,
    hadamard: Hadamard = False,
    rounding: Rounding = "nearest",
    seed: torch.Tensor | None = None,
    generator: torch.Generator | None = None,
) -> QuantizedTensor:
    """Cast each group of the rows of `x` on its own, without reading their sizes on the host.

    `group_sizes` is an int32 or int64 vector on x's device. A negative size counts as 0, groups
    are cut off at the last row, and rows past them give zeros. `amax`, `scale` and `amax_out` have
    an element for each group. The rest is as in `quantize`.
    """
    request = Request(format, layout, (block_axis(direction),), False, hadamard)
    check_dense("group_sizes", group_sizes)
    options = gather(x, amax, scale, amax_out, rounding, seed, generator, skip)
    options = options._replace(group_sizes=group_sizes)
    return cast(x, request, None if out is None else (out,), options)[0]


class _Call(NamedTuple):
    plan: plans.Plan
    allocations: requests.Allocations
    #: Picks the job's tensors out of x, the buffers and all fields of the options.
    pick: Callable[[tuple[Any, ...]], tuple[torch.Tensor, ...]]


def _key(x: torch.Tensor, request: Request, outs: Outs, options: TensorOptions) -> Hashable:
    key: tuple[Hashable, ...] = request, x.shape, x.stride(), x.dtype, x.device, x.is_neg()
    if outs is not None:
        for out in outs:
            key += (out._signature or out._read_signature(),)
    return key if options is NO_OPTIONS else key + signature(options)


def _plan(x: torch.Tensor, request: Request, outs: Outs, options: TensorOptions) -> _Call:
    job, allocations, buffers, aliases = requests.describe(x, request, outs, options)
    may_overlap = outs is not None or options.amax_out is not None
    tensors = {"x": x} | buffers | named(options) if may_overlap else None
    if options.group_sizes is None:
        plan = plans.Plan(kernels.plan_quantize, job, x.device, tensors, needs_copy(x), aliases)
    else:
        grouped = GroupedJob(**vars(job), groups=Groups.of(options.group_sizes))
        plan = plans.Plan(kernels.plan_grouped, grouped, x.device, tensors, needs_copy(x), aliases)
    start = 1 + sum(len(allocators) for _, allocators in allocations)
    places = [place for place, tensor in enumerate(options, start) if tensor is not None]
    return _Call(plan, allocations, operator.itemgetter(*range(start), *places))


_cached_plan = plans.cached(_key, _plan)


def cast(
    x: torch.Tensor, request: Request, outs: Outs, options: TensorOptions
) -> Sequence[QuantizedTensor]:
    """The cast of one tensor."""
    return (_run if plans.is_eager(x) else _run_traced)(x, request, outs, options)


def _run_traced(
    x: torch.Tensor, request: Request, outs: Outs, options: TensorOptions
) -> Sequence[QuantizedTensor]:
    outs = requests.checked_results(x, request, outs, options)
    _quantize_op(x, request.normalized(), Written(outs), for_op(options))
    return outs


def _run(
    x: torch.Tensor, request: Request, outs: Outs, options: TensorOptions
) -> Sequence[QuantizedTensor]:
    """The eager cast. Each line of a warm call counts against a kernel of a few microseconds."""
    call = _cached_plan(x, request, outs, options)
    results = outs or requests.allocate_results(call.allocations)
    buffers = results[0]._buffers
    if len(results) > 1:
        buffers += results[1]._buffers
    written = buffers if outs else ()
    if options is NO_OPTIONS:
        call.plan.run((x, *buffers))
    else:
        call.plan.run(call.pick((x, *buffers, *options)))
        if options.amax_out is not None:
            written += (options.amax_out,)
        if options.maxima_out is not None:
            written += (options.maxima_out,)
    if written:
        plans.mark_written(written)
    return results


_quantize_op = register("quantize_into", _run, Request, Options)

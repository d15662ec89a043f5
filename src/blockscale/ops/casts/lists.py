"""`quantize` and `quantize_both` of a list."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ...checks import check_list_like
from ...formats import get_format
from ...jobs.casts import Options, QuantizeListJob, mapped, named, present
from ...layouts import check_layout
from ...tensor import QuantizedTensor
from ..planning import list_plans, plans
from ..planning.registered import Written, register
from . import kernels, requests
from . import options as cast_options
from .matrix import needs_copy
from .options import NO_OPTIONS, TensorOptions, for_op, gather
from .requests import Request

_Tensors = Sequence[torch.Tensor]
#: For each tensor, its one or two results.
_Results = Sequence[Sequence[QuantizedTensor]]
_Outs = _Results | None


def cast(xs: _Tensors, request: Request, out: Any, keywords: tuple[Any, ...]) -> list[Any]:
    """`keywords` are the arguments of `options.gather`. A single result comes without a tuple."""
    gives_pairs, outs = len(request.axes) == 2, None
    if out is not None:
        check_list_like("out", out, "x", xs)
        outs = out if gives_pairs else [(one,) for one in out]
        for pair in outs if gives_pairs else ():
            requests.check_pair(pair)
    if not xs:
        check_layout(get_format(request.format), request.layout)
        return []
    options = gather(xs[0], *keywords, seed_shape=(len(xs),))  # type: ignore[misc]
    if list_plans.is_eager(xs):
        results = _run(xs, request, outs, options)
    else:
        results = _for_each(requests.checked_results, xs, request, outs, options)
        _quantize_list_op(list(xs), request.normalized(), Written(results), for_op(options))
    if isinstance(out, list):
        return out
    return [tuple(casts) if gives_pairs else casts[0] for casts in results]


def _for_each(
    check: Callable[..., Any], xs: _Tensors, request: Request, outs: _Outs, options: TensorOptions
) -> list[Any]:
    """Check a call. `check`, a function of `requests`, gives the answer for each tensor."""
    answers = []
    for i, x in enumerate(xs):
        try:
            answers.append(check(x, request, None if outs is None else outs[i], NO_OPTIONS))
        except (TypeError, ValueError) as error:
            raise type(error)(f"for tensor {i} of the list: {error}") from None
        if x.device != xs[0].device:
            raise ValueError(
                f"a list's tensors must share one device, but x[0] is on {xs[0].device} and "
                f"x[{i}] on {x.device}"
            )
    requests.check_skip(outs, options)
    encodings = [encoding for encoding, _ in requests.results(xs[0], request)]
    cast_options.check(options, encodings, xs[0].shape, xs[0].device, len(xs))
    return answers


class _Call(NamedTuple):
    plan: list_plans.ListPlan
    allocations: list[requests.Allocations]
    #: The inputs that two strides cannot describe.
    copies: list[int]


def _plan(xs: _Tensors, request: Request, outs: _Outs, options: TensorOptions) -> _Call:
    items: list[requests.Described] = _for_each(requests.describe, xs, request, outs, options)
    dtypes = mapped(lambda tensor: tensor.dtype, options)
    job = QuantizeListJob(
        tuple(replace(item.job, options=dtypes) for item in items),
        shares_seed=options.seed is None or options.seed.numel() == 1,
    )

    def name(i: int, buffer: str) -> str:
        return f"out[{i}]{buffer.removeprefix('out')}"

    tensors = {f"x[{i}]": x for i, x in enumerate(xs)}
    for buffer in items[0].named if outs is not None else ():
        tensors |= {name(i, buffer): item.named[buffer] for i, item in enumerate(items)}
    aliases = [
        (name(i, first), name(i, second))
        for i, item in enumerate(items)
        for first, second in item.aliases
        if options.second_amax is None
    ]
    footprint = list_plans.Footprint.of(tensors | named(options), aliases)
    plan = list_plans.ListPlan(kernels.plan_quantize_list, job, xs[0].device, footprint)
    copies = [i for i, x in enumerate(xs) if needs_copy(x)]
    return _Call(plan, [item.allocations for item in items], copies)


def _by_role(results: _Results) -> list[torch.Tensor]:
    """The buffers in the order of the job."""
    rows = [
        casts[0]._buffers + casts[1]._buffers if len(casts) > 1 else casts[0]._buffers
        for casts in results
    ]
    return [buffer for role in zip(*rows, strict=True) for buffer in role]


def _run(xs: _Tensors, request: Request, outs: _Outs, options: TensorOptions) -> _Results:
    key: tuple[Any, ...] = (request, *[tensor is None for tensor in options])
    buffers: list[torch.Tensor] = []
    if outs is not None:
        try:
            key += tuple([q._signature or q._read_signature() for casts in outs for q in casts])
            buffers = _by_role(outs)
        except (*plans.MISS, ValueError):
            _plan(xs, request, outs, options)  # it names the fault
            raise
    tensors = [*xs, *buffers, *present(options)]
    call, addresses = list_plans.find(key, tensors, lambda: _plan(xs, request, outs, options))
    for index in call.copies:
        tensors[index] = xs[index].detach().clone(memory_format=torch.contiguous_format)
        addresses[index] = tensors[index].data_ptr()
    if outs is None:
        count = len(xs)
        outs = [requests.allocate_results(item) for item in call.allocations]
        tensors[count:count] = new = _by_role(outs)
        addresses[count:count] = array("q", map(torch.Tensor.data_ptr, new))
    if call.plan.kernel is not None:
        call.plan.kernel(tensors, addresses)
    plans.mark_written(buffers if options.amax_out is None else [*buffers, options.amax_out])
    return outs


_quantize_list_op = register("quantize_list_into", _run, Request, Options)

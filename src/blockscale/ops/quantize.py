"""`quantize` and `quantize_both`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..checks import check_input
from ..formats import Format, get_format
from ..jobs import Blocking, QuantizeJob
from ..layouts import Direction, Layout, block_axis, matrix_shape
from ..tensor import Encoding, QuantizedTensor
from . import options, plans
from .allocate import allocate
from .lists import SEQUENCES
from .matrix import matrix_view, needs_copy, scale_strides
from .options import Given, Rounding
from .outputs import check_out

#: The results that a call can ask for: the direction of each, and whether it is the transpose's.
_RESULTS: dict[str, tuple[tuple[Direction, bool], ...]] = {
    "rowwise": (("rowwise", False),),
    "columnwise": (("columnwise", False),),
    "both": (("rowwise", False), ("columnwise", False)),
    "both_transposed": (("rowwise", False), ("rowwise", True)),
}

_Outs = Sequence[QuantizedTensor] | None
#: The format, the layout, a key of `_RESULTS`, and whether the last result is transformed.
_Request = tuple[Format | str, Any, str, bool]


def quantize(
    x: torch.Tensor,
    format: Format | str,
    *,
    direction: Direction = "rowwise",
    layout: Layout = "linear",
    out: QuantizedTensor | None = None,
    skip: torch.Tensor | None = None,
    amax: torch.Tensor | None = None,
    scale: torch.Tensor | None = None,
    amax_out: torch.Tensor | None = None,
    hadamard: bool = False,
    rounding: Rounding = "nearest",
    seed: torch.Tensor | None = None,
    generator: torch.Generator | None = None,
) -> QuantizedTensor:
    """Cast `x`, seen as a matrix `[M, K]`, to a block-scaled format.

    `skip`, `amax`, `scale`, `amax_out` and `seed` are one element each, on x's device.

    Args:
        x: bf16, fp16 or fp32, of any shape and strides. K is its last dimension.
        format: a `Format` or its name.
        direction: blocks run along K ("rowwise") or along M ("columnwise").
        layout: scales as a matrix ("linear") or in the 128x4 tiles of GEMMs ("swizzled").
        out: filled and returned. It must match what the call would allocate.
        skip: int32 or fp32. If non-zero, `out` and `amax_out` are left as they were.
        amax: fp32, in place of the largest magnitude of what is cast, which saves a pass.
            For `fp8_row` it is a vector, with that of each row or column.
        scale: fp32, for delayed scaling. Elements are multiplied by it.
        amax_out: fp32, with `scale`. It is raised to x's largest finite magnitude.
        hadamard: applies a 16-point random Hadamard transform along the blocks first.
        rounding: of the elements, to "nearest" or "stochastic".
        seed: int64, for stochastic rounding. Without it one is drawn, from `generator` if given.
    """
    if direction != "rowwise":
        block_axis(direction)
    given = options.gather(x, amax, scale, amax_out, rounding, seed, generator, skip)
    cast = _cast if plans.is_eager(x) else _cast_traced
    return cast(x, (format, layout, direction, hadamard), None if out is None else (out,), given)[0]


def quantize_both(
    x: torch.Tensor,
    format: Format | str,
    *,
    layout: Layout | None = None,
    transposed: bool = False,
    out: Sequence[QuantizedTensor] | None = None,
    skip: torch.Tensor | None = None,
    amax: torch.Tensor | Sequence[torch.Tensor] | None = None,
    scale: torch.Tensor | None = None,
    amax_out: torch.Tensor | None = None,
    hadamard: bool = False,
    rounding: Rounding = "nearest",
    seed: torch.Tensor | None = None,
    generator: torch.Generator | None = None,
) -> tuple[QuantizedTensor, QuantizedTensor]:
    """The rowwise and the columnwise cast of `x`, from one read of it.

    With `transposed=True` the second result is the rowwise cast of the `[K, M]` transpose, which
    has the same blocks, in the order that a GEMM wants. `out` is a pair. One-byte scales are
    swizzled by default. `hadamard` applies to the second result only, and `amax` may be a pair,
    which it must be then. The rest is as in `quantize`.
    """
    if out is not None and not (isinstance(out, SEQUENCES) and len(out) == 2):
        got = f"{len(out)} items" if isinstance(out, SEQUENCES) else type(out).__name__
        raise TypeError(f"out must be a pair of QuantizedTensors, got {got}")
    if layout is None:
        layout = "swizzled" if get_format(format).has_byte_scales else "linear"
    given = options.gather(x, amax, scale, amax_out, rounding, seed, generator, skip)
    cast = _cast if plans.is_eager(x) else _cast_traced
    results = "both_transposed" if transposed else "both"
    first, second = cast(x, (format, layout, results, hadamard), out, given)
    return first, second


def _results(x: torch.Tensor, request: _Request) -> list[tuple[Encoding, tuple[int, ...]]]:
    """The encoding and the shape of each."""
    format, layout, results, hadamard = request
    wanted = []
    for number, (direction, transposed) in enumerate(_RESULTS[results], 1):
        shape = matrix_shape(x.shape)[::-1] if transposed else tuple(x.shape)
        transformed = number == len(_RESULTS[results]) and hadamard
        wanted.append((Encoding.of(shape, format, direction, layout, x.dtype, transformed), shape))
    return wanted


def _check(
    x: torch.Tensor, request: _Request, outs: _Outs, given: Given
) -> list[tuple[Encoding, tuple[int, ...]]]:
    """Check a call, and return its `_results`."""
    check_input(x)
    wanted = _results(x, request)
    if outs is not None:
        for name, out, (encoding, shape) in zip(_out_names(outs), outs, wanted, strict=True):
            check_out(name, out, encoding, shape, x.device)
    elif "skip" in given:
        raise ValueError("skip= needs out=: without it a skipped cast has nothing to return")
    options.check(given, [encoding for encoding, _ in wanted], x)
    return wanted


def _out_names(outs: Sequence[object]) -> tuple[str, ...]:
    return ("out",) if len(outs) == 1 else ("out[0]", "out[1]")


class _Cast(NamedTuple):
    plan: plans.Plan
    #: For each result: its encoding, and the shape, strides and dtype of each buffer.
    results: list[tuple[Encoding, list[tuple[Any, Any, torch.dtype]]]]


def _plan(x: torch.Tensor, request: _Request, outs: _Outs, given: Given) -> _Cast:
    wanted = _check(x, request, outs, given)
    allocations = [
        (encoding, [spec[:3] for spec in encoding.specs(shape).values()])
        for encoding, shape in wanted
    ]
    results = outs or [allocate(encoding, shape, "meta") for encoding, shape in wanted]
    format = results[0].format
    job = QuantizeJob(
        x.dtype,
        *matrix_view(x),
        results=tuple(
            Blocking(block_axis(q.direction) ^ transposed, q.layout, transposed, q.hadamard)
            for q, (_, transposed) in zip(results, _RESULTS[request[2]], strict=True)
        ),
        format=format,
        scale_strides=tuple(scale_strides(q._buffers[1].stride(), q.direction) for q in results),
        given=tuple(given),
        skip_dtype=given["skip"].dtype if "skip" in given else None,
    )
    named = {"x": x}
    for name, q in zip(_out_names(results), results, strict=True):
        named |= q._named(name)
    twins = []
    if format.takes_amax and not (results[-1].hadamard or "second_amax" in given):
        shared = "tensor_scale" if format.has_tensor_scale else "scales"
        twins.append((f"out[0].{shared}", f"out[1].{shared}"))
    may_overlap = outs is not None or "amax_out" in given
    plan = plans.Plan(job, x.device, named | given if may_overlap else None, needs_copy(x), twins)
    return _Cast(plan, allocations)


def _cast(
    x: torch.Tensor, request: _Request, outs: _Outs, given: Given
) -> Sequence[QuantizedTensor]:
    """The eager cast. Each line of a warm call counts against a kernel of a few microseconds."""
    device = x.device
    key: Any = ()
    buffers: tuple[torch.Tensor, ...] = ()
    try:
        key = (request, x.shape, x.stride(), x.dtype, device, x.is_neg())
        if outs is not None:
            for out in outs:
                key += (out._signature or out._sign(),)
                buffers += out._buffers
        if given:
            key += options.signature(given)
        plan, allocations = plans.cache[key]
    except plans.MISS:
        plan = None
    if plan is None:
        plan, allocations = plans.cache.put(key, _plan(x, request, outs, given))

    if outs is None:
        outs = []
        for encoding, specs in allocations:
            own: tuple[torch.Tensor, ...] = ()
            for shape, strides, dtype in specs:
                own += (torch.empty_strided(shape, strides, dtype=dtype, device=device),)
            outs.append(QuantizedTensor(encoding, own))
            buffers += own
        plan.run((x, *buffers, *given.values()))
    else:
        plan.run((x, *buffers, *given.values()))
        plans.mark_written(buffers)
    if "amax_out" in given:
        plans.mark_written((given["amax_out"],))
    return outs


def _cast_traced(
    x: torch.Tensor, request: _Request, outs: _Outs, given: Given
) -> Sequence[QuantizedTensor]:
    wanted = _check(x, request, outs, given)
    if outs is None:
        outs = [allocate(encoding, shape, x.device) for encoding, shape in wanted]
    buffers = [buffer for out in outs for buffer in out._buffers]
    format, layout, results, hadamard = request
    name = get_format(format).name
    _quantize_into(
        x.detach(), buffers, name, layout, results, bool(hadamard), *options.for_op(given)
    )
    return outs


@torch.library.custom_op("blockscale::quantize_into", mutates_args=("buffers", "amax_out"))
def _quantize_into(
    x: torch.Tensor,
    buffers: list[torch.Tensor],
    format: str,
    layout: str,
    results: str,
    hadamard: bool,
    names: str,
    read: list[torch.Tensor],
    amax_out: torch.Tensor | None,
) -> None:
    """The cast as compilers see it. It fills what its caller allocates, so its fake is empty."""
    request = format, layout, results, hadamard
    encodings = _results(x, request)
    count = len(buffers) // len(encodings)
    outs = [
        QuantizedTensor(encoding, tuple(buffers[count * i : count * (i + 1)]))
        for i, (encoding, _) in enumerate(encodings)
    ]
    _cast(x, request, outs, options.from_op(names, read, amax_out))


_quantize_into.register_fake(lambda *arguments: None)

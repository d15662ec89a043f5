"""`quantize` and `quantize_both`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..checks import check_flag, check_input
from ..formats import Format, get_format
from ..jobs import Blocking, QuantizeJob
from ..layouts import Direction, Layout, block_axis, matrix_shape
from ..tensor import Encoding, QuantizedTensor
from . import plans
from .allocate import allocate
from .lists import SEQUENCES
from .matrix import matrix_view, needs_copy
from .outputs import check_out

#: The results that a call can ask for: the direction of each, and whether it is the transpose's.
_RESULTS: dict[str, tuple[tuple[Direction, bool], ...]] = {
    "rowwise": (("rowwise", False),),
    "columnwise": (("columnwise", False),),
    "both": (("rowwise", False), ("columnwise", False)),
    "both_transposed": (("rowwise", False), ("rowwise", True)),
}

_Outs = Sequence[QuantizedTensor] | None


def quantize(
    x: torch.Tensor,
    format: Format | str,
    *,
    direction: Direction = "rowwise",
    layout: Layout = "linear",
    out: QuantizedTensor | None = None,
    skip: torch.Tensor | None = None,
) -> QuantizedTensor:
    """Cast `x`, seen as a matrix `[M, K]`, to a block-scaled format.

    Args:
        x: bf16, fp16 or fp32, of any shape and strides. K is its last dimension.
        format: a `Format` or its name.
        direction: blocks run along K ("rowwise") or along M ("columnwise").
        layout: scales as a matrix ("linear") or in the 128x4 tiles of GEMMs ("swizzled").
        out: filled and returned. It must match what the call would allocate.
        skip: one int32 or fp32 element on x's device. If non-zero, `out` is left as it was.
    """
    if direction != "rowwise":
        block_axis(direction)
    cast = _cast if plans.is_eager(x) else _cast_traced
    return cast(x, format, layout, direction, None if out is None else (out,), skip)[0]


def quantize_both(
    x: torch.Tensor,
    format: Format | str,
    *,
    layout: Layout = "swizzled",
    transposed: bool = False,
    out: Sequence[QuantizedTensor] | None = None,
    skip: torch.Tensor | None = None,
) -> tuple[QuantizedTensor, QuantizedTensor]:
    """The rowwise and the columnwise cast of `x`, from one read of it.

    With `transposed=True` the second result is the rowwise cast of the `[K, M]` transpose, which
    has the same blocks, in the order that a GEMM wants. `out` is a pair. Scales are swizzled by
    default; the rest is as in `quantize`.
    """
    if out is not None and not (isinstance(out, SEQUENCES) and len(out) == 2):
        given = f"{len(out)} items" if isinstance(out, SEQUENCES) else type(out).__name__
        raise TypeError(f"out must be a pair of QuantizedTensors, got {given}")
    cast = _cast if plans.is_eager(x) else _cast_traced
    first, second = cast(x, format, layout, "both_transposed" if transposed else "both", out, skip)
    return first, second


def _check(
    x: torch.Tensor,
    format: Format | str,
    layout: Layout,
    results: str,
    outs: _Outs,
    skip: torch.Tensor | None,
) -> list[tuple[Encoding, tuple[int, ...]]]:
    """Check a call, and return the encoding and the shape of each result."""
    check_input(x)
    format = get_format(format)
    wanted = []
    for direction, transposed in _RESULTS[results]:
        shape = matrix_shape(x.shape)[::-1] if transposed else tuple(x.shape)
        encoding = Encoding(format, direction, layout, x.dtype)
        encoding.specs(shape)
        wanted.append((encoding, shape))
    if outs is not None:
        for name, out, (encoding, shape) in zip(_out_names(outs), outs, wanted, strict=True):
            check_out(name, out, encoding, shape, x.device)
    if skip is not None:
        if outs is None:
            raise ValueError("skip= needs out=: without it a skipped cast has nothing to return")
        check_flag("skip", skip, x.device)
    return wanted


def _out_names(outs: Sequence[object]) -> tuple[str, ...]:
    return ("out",) if len(outs) == 1 else ("out[0]", "out[1]")


class _Cast(NamedTuple):
    plan: plans.Plan
    #: For each result: its encoding, and the shape, strides and dtype of each buffer.
    results: list[tuple[Encoding, list[tuple[Any, Any, torch.dtype]]]]


def _plan(
    x: torch.Tensor,
    format: Format | str,
    layout: Layout,
    results: str,
    outs: _Outs,
    skip: torch.Tensor | None,
) -> _Cast:
    wanted = _check(x, format, layout, results, outs, skip)
    specs = [encoding.specs(shape) for encoding, shape in wanted]
    given = None
    if outs is None:
        scale_strides = [spec["scales"].strides[0] for spec in specs]
    else:
        scale_strides = [out._buffers[1].stride(0) for out in outs]
        given = {"x": x}
        for name, out, spec in zip(_out_names(outs), outs, specs, strict=True):
            given |= {f"{name}.{part}": b for part, b in zip(spec, out._buffers, strict=True)}
        if skip is not None:
            given["skip"] = skip
    job = QuantizeJob(
        get_format(format),
        x.dtype,
        *matrix_view(x),
        results=tuple(
            Blocking(block_axis(direction) ^ transposed, layout, transposed)
            for direction, transposed in _RESULTS[results]
        ),
        scale_strides=tuple(stride if layout == "linear" else 0 for stride in scale_strides),
        skip_dtype=None if skip is None else skip.dtype,
    )
    allocations = [
        (encoding, [buffer[:3] for buffer in spec.values()])
        for (encoding, _), spec in zip(wanted, specs, strict=True)
    ]
    return _Cast(plans.Plan(job, x.device, given, needs_copy(x)), allocations)


def _cast(
    x: torch.Tensor,
    format: Format | str,
    layout: Layout,
    results: str,
    outs: _Outs,
    skip: torch.Tensor | None,
) -> Sequence[QuantizedTensor]:
    """The eager cast. Each line of a warm call counts against a kernel of a few microseconds."""
    device = x.device
    key: Any = ()
    buffers: tuple[torch.Tensor, ...] = ()
    try:
        key = (results, format, layout, x.shape, x.stride(), x.dtype, device, x.is_neg())
        if outs is not None:
            for out in outs:
                key += (out._signature or out._sign(),)
                buffers += out._buffers
        if skip is not None:
            key += (skip.shape, skip.dtype, skip.device)
        plan, allocations = plans.cache[key]
    except plans.MISS:
        plan = None
    if plan is None:
        plan, allocations = plans.cache.put(key, _plan(x, format, layout, results, outs, skip))

    if outs is None:
        outs = []
        for encoding, specs in allocations:
            own: tuple[torch.Tensor, ...] = ()
            for shape, strides, dtype in specs:
                own += (torch.empty_strided(shape, strides, dtype=dtype, device=device),)
            outs.append(QuantizedTensor(encoding, own))
            buffers += own
        plan.run((x, *buffers))
    else:
        plan.run((x, *buffers) if skip is None else (x, *buffers, skip))
        plans.mark_written(buffers)
    return outs


def _cast_traced(
    x: torch.Tensor,
    format: Format | str,
    layout: Layout,
    results: str,
    outs: _Outs,
    skip: torch.Tensor | None,
) -> Sequence[QuantizedTensor]:
    wanted = _check(x, format, layout, results, outs, skip)
    if outs is None:
        outs = [allocate(encoding, shape, x.device) for encoding, shape in wanted]
    buffers = [buffer for out in outs for buffer in out._buffers]
    flag = None if skip is None else skip.detach()
    _quantize_into(x.detach(), buffers, get_format(format).name, layout, results, flag)
    return outs


@torch.library.custom_op("blockscale::quantize_into", mutates_args=("buffers",))
def _quantize_into(
    x: torch.Tensor,
    buffers: list[torch.Tensor],
    format: str,
    layout: str,
    results: str,
    skip: torch.Tensor | None,
) -> None:
    """The cast as compilers see it. It fills what its caller allocates, so its fake is empty."""
    known_layout: Any = layout
    outs = [
        QuantizedTensor(
            Encoding(get_format(format), direction, known_layout, x.dtype),
            tuple(buffers[2 * i : 2 * i + 2]),
        )
        for i, (direction, _) in enumerate(_RESULTS[results])
    ]
    _cast(x, format, known_layout, results, outs, skip)


_quantize_into.register_fake(lambda *arguments: None)

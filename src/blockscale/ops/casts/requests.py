"""What a cast is asked for: its results, their checks, and the job that writes them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ...checks import check_input, checked_grouping
from ...formats import Format, Hadamard, as_hadamard, get_format
from ...jobs.casts import Blocking, QuantizeJob, mapped
from ...layouts import Layout, matrix_shape
from ...memory import Allocator, allocator
from ...tensor import Encoding, QuantizedTensor
from ..planning.list_plans import SEQUENCES
from . import options as cast_options
from .allocate import allocate
from .matrix import matrix_view, scale_strides
from .options import TensorOptions
from .outputs import check_out


class Request(NamedTuple):
    """The results that a cast is asked for."""

    format: Format | str
    layout: Layout
    #: For each result, the axis of the `[M, K]` input along which its blocks run.
    axes: tuple[int, ...]
    #: Of the last result: whether it is the rowwise cast of the transpose, which has the blocks
    #: of axis 0, and whether those blocks are transformed first.
    transposed: bool = False
    hadamard: Hadamard = False

    @property
    def blockings(self) -> tuple[Blocking, ...]:
        *first, last = self.axes
        transformed = Blocking(last, self.layout, bool(self.transposed), as_hadamard(self.hadamard))
        return *[Blocking(axis, self.layout) for axis in first], transformed

    def normalized(self) -> Request:
        """With values of the types that a registered op takes."""
        flags = bool(self.transposed), as_hadamard(self.hadamard)
        return Request(get_format(self.format), self.layout, self.axes, *flags)


Outs = Sequence[QuantizedTensor] | None
#: For each result: its encoding and its shape.
_Wanted = list[tuple[Encoding, tuple[int, ...]]]
#: For each result: its encoding, and what makes each buffer.
Allocations = list[tuple[Encoding, list[Allocator]]]


def check_pair(out: object) -> None:
    if not (isinstance(out, SEQUENCES) and len(out) == 2):
        got = f"{len(out)} items" if isinstance(out, SEQUENCES) else type(out).__name__
        raise TypeError(f"out must be a pair of QuantizedTensors, got {got}")


def gemm_layout(format: Format | str) -> Layout:
    return "swizzled" if get_format(format).has_byte_scales else "linear"


def results(x: torch.Tensor, request: Request, sizes: torch.Tensor | None = None) -> _Wanted:
    wanted, groups = [], checked_grouping(sizes, x.device, x.shape)
    for number, axis in enumerate(request.axes, 1):
        is_last, shape = number == len(request.axes), tuple(x.shape)
        if is_last and request.transposed:
            axis, shape = 1, matrix_shape(shape)[::-1]
        hadamard = is_last and request.hadamard
        encoding = Encoding.of(
            shape, request.format, axis, request.layout, x.dtype, hadamard, groups
        )
        wanted.append((encoding, shape))
    return wanted


def check(x: torch.Tensor, request: Request, outs: Outs, options: TensorOptions) -> _Wanted:
    """Check a call, and return its `results`."""
    check_input(x)
    wanted = results(x, request, options.group_sizes)
    if outs is not None:
        for name, out, (encoding, shape) in zip(_out_names(outs), outs, wanted, strict=True):
            check_out(name, out, encoding, shape, x.device)
    check_skip(outs, options)
    cast_options.check(options, [encoding for encoding, _ in wanted], wanted[0][1], x.device)
    return wanted


def checked_results(
    x: torch.Tensor, request: Request, outs: Outs, options: TensorOptions
) -> Sequence[QuantizedTensor]:
    """Check a traced call, and give `outs` or else new results."""
    wanted = check(x, request, outs, options)
    return outs or [allocate(encoding, shape, x.device) for encoding, shape in wanted]


def check_skip(outs: object, options: TensorOptions) -> None:
    if outs is None and options.skip is not None:
        raise ValueError("skip= needs out=: without it a skipped cast has nothing to return")


def _out_names(outs: Sequence[object]) -> tuple[str, ...]:
    return ("out",) if len(outs) == 1 else ("out[0]", "out[1]")


class Described(NamedTuple):
    job: QuantizeJob
    allocations: Allocations
    #: The results' buffers as errors name them, and the pairs of those that may be one scalar.
    named: dict[str, torch.Tensor]
    aliases: list[tuple[str, str]]


def describe(x: torch.Tensor, request: Request, outs: Outs, options: TensorOptions) -> Described:
    """Check a call, and state it as a job."""
    wanted = check(x, request, outs, options)
    allocations = [
        (encoding, [allocator(*spec[:3], x.device) for spec in encoding.specs(shape).values()])
        for encoding, shape in wanted
    ]
    casts = outs or [allocate(encoding, shape, "meta") for encoding, shape in wanted]
    format = casts[0].format
    job = QuantizeJob(
        x.dtype,
        *matrix_view(x),
        results=request.blockings,
        format=format,
        scale_strides=tuple(map(scale_strides, casts)),
        options=mapped(lambda tensor: tensor.dtype, options),
    )
    named: dict[str, torch.Tensor] = {}
    for name, q in zip(_out_names(casts), casts, strict=True):
        named |= q._named(name)
    aliases = []
    if format.takes_amax and not request.hadamard and options.second_amax is None:
        shared = "tensor_scale" if format.has_tensor_scale else "scales"
        aliases.append((f"out[0].{shared}", f"out[1].{shared}"))
    if options.group_sizes is not None and options.group_sizes.is_contiguous():
        aliases.append(("out.group_sizes", "group_sizes"))
    return Described(job, allocations, named, aliases)


def allocate_results(allocations: Allocations) -> list[QuantizedTensor]:
    outs = []
    for encoding, allocators in allocations:
        buffers: tuple[torch.Tensor, ...] = ()
        for new in allocators:
            buffers += (new(),)
        outs.append(QuantizedTensor(encoding, buffers))
    return outs

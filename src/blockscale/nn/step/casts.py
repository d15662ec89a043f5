"""Casts one operand of a Linear for the one or two GEMMs that read it."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ...formats import Format
from ...jobs.casts import Function, Inputs
from ...layouts import DIRECTIONS
from ...ops import amax
from ...ops.casts import fused
from ...ops.casts.delayed import choose_scale
from ...ops.casts.fused import TensorInputs, TensorOutputs
from ...ops.casts.options import Rounding, gather
from ...ops.casts.quantize import cast as run_cast
from ...ops.casts.requests import Request, gemm_layout
from ...tensor import QuantizedTensor

IDENTITY = Function()
#: A list of one, which the function that reads it empties. So the inputs need not outlast the first
#: of two steps.
HeldInputs = list[TensorInputs]


class Split(NamedTuple):
    """The axis of a matrix that tensor parallelism divides, and the name of the process group."""

    axis: int
    group: str


class Casts(NamedTuple):
    rowwise: QuantizedTensor | None
    #: The rowwise cast of the transpose.
    transposed: QuantizedTensor | None
    #: Under delayed scaling, the maximum that the cast met.
    seen: torch.Tensor | None


def largest_of_ranks(maxima: torch.Tensor, group: str) -> torch.Tensor:
    collectives = torch.ops._c10d_functional  # the form that compilers trace
    shared: torch.Tensor = collectives.wait_tensor(collectives.all_reduce(maxima, "max", group))
    return shared


def delayed_scale(
    function: Function,
    inputs: TensorInputs,
    format: Format,
    stored: torch.Tensor,
    split: Split | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`choose_scale`, with the maximum of all ranks where there is no history."""
    scale, seen = choose_scale(function, inputs, format, stored)
    if split is None:
        return scale, seen
    shared = largest_of_ranks(seen, split.group).to(inputs.x.dtype)
    return choose_scale(IDENTITY, Inputs(shared.view(1, 1)), format, stored)


def cast(
    matrix: torch.Tensor,
    format: Format,
    rowwise: bool,
    transposed: bool,
    *,
    split: Split | None = None,
    scale: torch.Tensor | None = None,
    hadamard: bool = False,
    stochastic: bool = False,
) -> Casts:
    """`hadamard` applies to the transposed cast alone. A stored `scale` means delayed scaling."""
    is_pair = rowwise and transposed
    seen = None
    if scale is not None:
        scale, seen = delayed_scale(IDENTITY, Inputs(matrix), format, scale, split)
    maxima: Any = None
    if scale is None and split is not None and _spans_ranks(format, rowwise, transposed, split):
        maxima = _maxima(matrix, format, rowwise, transposed, hadamard, split)
        maxima = maxima if is_pair else maxima[0]
    rounding: Rounding = "stochastic" if stochastic else "nearest"
    options = gather(matrix, maxima, scale, seen, rounding)
    axes = (1, 0) if is_pair else (1,)
    request = Request(format, gemm_layout(format), axes, is_pair, hadamard and transposed)
    made = run_cast(matrix if rowwise else matrix.t(), request, None, options, for_gemm=True)
    return Casts(made[0] if rowwise else None, made[-1] if transposed else None, seen)


def cast_fused(
    function: Function,
    held: HeldInputs,
    format: Format,
    rowwise: bool,
    transposed: bool,
    *,
    split: Split | None = None,
    scale: torch.Tensor | None = None,
    hadamard: bool = False,
    stochastic: bool = False,
) -> tuple[Casts, TensorOutputs]:
    """`cast` of a function's values, and its outputs."""
    hadamard = hadamard and transposed
    needs_maxima = scale is None and (format.takes_amax or format.is_one_block_a_line)
    # `fused.cast` takes two steps for the 4-bit options too, and holds the inputs through both.
    if function.name != "identity" and (needs_maxima or hadamard or stochastic):
        outputs = evaluate(function, held)
        assert outputs.values is not None
        casts = cast(
            outputs.values,
            format,
            rowwise,
            transposed,
            split=split,
            scale=scale,
            hadamard=hadamard,
            stochastic=stochastic,
        )
        return casts, outputs._replace(values=None)

    inputs, is_pair = held.pop(), rowwise and transposed
    maxima: Any = None
    if needs_maxima:
        maxima = _maxima(inputs.x, format, rowwise, transposed, hadamard, split)
        maxima = maxima if is_pair else maxima[0]
    seen = None
    if scale is not None:
        scale, seen = delayed_scale(function, inputs, format, scale, split)
    rounding: Rounding = "stochastic" if stochastic else "nearest"
    axes = (1, 0) if is_pair else (1,) if rowwise else (0,)
    request = Request(format, gemm_layout(format), axes, transposed, hadamard)
    options = gather(inputs.x, maxima, scale, seen, rounding)
    made, outputs = fused.cast(function, inputs, request, None, options)
    return Casts(made[0] if rowwise else None, made[-1] if transposed else None, seen), outputs


def evaluate(function: Function, held: HeldInputs) -> TensorOutputs:
    """A function's values and other outputs, without a cast."""
    with_values = Function(function.name, function.eps, True, function.sums, function.statistics)
    return fused.cast(with_values, held.pop())[1]


def _spans_ranks(format: Format, rowwise: bool, transposed: bool, split: Split) -> bool:
    """Whether a scale depends on values that other ranks hold."""
    is_along_split = rowwise if split.axis == 1 else transposed
    return format.takes_amax or (format.is_one_block_a_line and is_along_split)


def _maxima(
    matrix: torch.Tensor,
    format: Format,
    rowwise: bool,
    transposed: bool,
    hadamard: bool,
    split: Split | None,
) -> list[torch.Tensor]:
    """For each cast, what it would find in the whole matrix."""
    per_line = format.is_one_block_a_line
    maxima: list[torch.Tensor] = []
    for axis in [1] * rowwise + [0] * transposed:
        if maxima and not (per_line or hadamard):
            maxima.append(maxima[0])
            continue
        own = amax(matrix, hadamard and axis == 0, DIRECTIONS[axis], per_line=per_line)
        if split is not None and (not per_line or axis == split.axis):
            own = largest_of_ranks(own, split.group)
        maxima.append(own)
    return maxima

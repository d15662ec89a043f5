"""Casts one operand of a Linear for the one or two GEMMs that read it."""

from typing import NamedTuple

import torch

from ...distributed.maxima import Split, delayed_scale, maxima_of_whole
from ...formats import Format
from ...jobs.casts import Function, Inputs
from ...ops.casts import fused
from ...ops.casts.fused import TensorInputs, TensorOutputs
from ...ops.casts.options import NO_OPTIONS, Rounding, TensorOptions, gather
from ...ops.casts.quantize import cast as run_cast
from ...ops.casts.requests import Request, gemm_layout
from ...tensor import QuantizedTensor

IDENTITY = Function()
#: A list of one, which the function that reads it empties. So the inputs are freed as soon as their
#: values are computed, even where the cast is a second step.
HeldInputs = list[TensorInputs]


class Operand(NamedTuple):
    """How the input, the weight or the output's gradient is cast."""

    format: Format
    split: Split | None
    #: The stored scale of delayed scaling.
    scale: torch.Tensor | None
    #: It applies to the transposed cast alone.
    hadamard: bool
    rounding: Rounding


class Casts(NamedTuple):
    rowwise: QuantizedTensor | None
    #: The rowwise cast of the transpose.
    transposed: QuantizedTensor | None
    #: Under delayed scaling, the maximum that the cast met.
    seen: torch.Tensor | None


def cast(matrix: torch.Tensor, operand: Operand, rowwise: bool, transposed: bool) -> Casts:
    format, split, scale, hadamard, rounding = operand
    is_pair = rowwise and transposed
    axes = (1, 0) if is_pair else (1,) if rowwise else (0,)
    if scale is not None or (split is not None and split.cuts_scales(format, axes)):
        options = _scaled_options(IDENTITY, Inputs(matrix), operand, axes)
    else:
        options = NO_OPTIONS if rounding == "nearest" else gather(matrix, rounding=rounding)
    if not rowwise:
        matrix, axes = matrix.t(), (1,)
    request = Request(format, gemm_layout(format), axes, is_pair, hadamard and transposed)
    made = run_cast(matrix, request, None, options, for_gemm=True)
    return Casts(made[0] if rowwise else None, made[-1] if transposed else None, options.amax_out)


def cast_fused(
    function: Function, held: HeldInputs, operand: Operand, rowwise: bool, transposed: bool
) -> tuple[Casts, TensorOutputs]:
    """`cast` of a function's values, and its outputs."""
    format, _, scale, hadamard, rounding = operand
    hadamard = hadamard and transposed
    needs_maxima = scale is None and (format.takes_amax or format.is_one_block_a_line)
    # `fused.cast` takes two steps for the 4-bit options too, and holds the inputs through both.
    if function.name != "identity" and (needs_maxima or hadamard or rounding != "nearest"):
        outputs = evaluate(function, held)
        assert outputs.values is not None
        return cast(outputs.values, operand, rowwise, transposed), outputs._replace(values=None)

    inputs = held.pop()
    axes = (1, 0) if rowwise and transposed else (1,) if rowwise else (0,)
    if scale is not None or needs_maxima:
        options = _scaled_options(function, inputs, operand, axes)
    else:
        options = NO_OPTIONS if rounding == "nearest" else gather(inputs.x, rounding=rounding)
    request = Request(format, gemm_layout(format), axes, transposed, hadamard)
    made, outputs = fused.cast(function, inputs, request, None, options)
    casts = Casts(made[0] if rowwise else None, made[-1] if transposed else None, options.amax_out)
    return casts, outputs


def evaluate(function: Function, held: HeldInputs) -> TensorOutputs:
    """A function's values and other outputs, without a cast."""
    with_values = Function(function.name, function.eps, True, function.sums, function.statistics)
    return fused.cast(with_values, held.pop())[1]


def _scaled_options(
    function: Function, inputs: TensorInputs, operand: Operand, axes: tuple[int, ...]
) -> TensorOptions:
    """For a cast that is told its delayed scale, or else its maxima."""
    format, split, stored, hadamard, rounding = operand
    if stored is not None:
        scale, seen = delayed_scale(function, inputs, format, stored, split)
        return gather(inputs.x, None, scale, seen, rounding)
    maxima = maxima_of_whole(inputs.x, format, axes, hadamard, split)
    return gather(inputs.x, maxima if len(axes) == 2 else maxima[0], None, None, rounding)

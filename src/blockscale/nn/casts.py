"""Casts one operand of a Linear for the one or two GEMMs that read it."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ..formats import Format
from ..ops import amax, quantize, quantize_both
from ..tensor import QuantizedTensor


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
    """`hadamard` applies to the transposed cast alone. With a `scale`, scaling is delayed."""
    options: dict[str, Any] = {"layout": "swizzled" if format.has_byte_scales else "linear"}
    if stochastic:
        options["rounding"] = "stochastic"
    seen, maxima = None, None
    if scale is not None:
        options["scale"] = scale
        options["amax_out"] = seen = torch.zeros_like(scale)
    elif split is not None:
        maxima = _shared_maxima(matrix, format, rowwise, transposed, hadamard, split)

    if rowwise and transposed:
        both = quantize_both(
            matrix, format, transposed=True, hadamard=hadamard, amax=maxima, **options
        )
        return Casts(*both, seen)
    given = maxima[0] if maxima else None
    if rowwise:
        return Casts(quantize(matrix, format, amax=given, **options), None, seen)
    return Casts(None, quantize(matrix.t(), format, hadamard=hadamard, amax=given, **options), seen)


def _shared_maxima(
    matrix: torch.Tensor,
    format: Format,
    rowwise: bool,
    transposed: bool,
    hadamard: bool,
    split: Split,
) -> list[torch.Tensor] | None:
    """For each cast, what it would find in the whole matrix, unless that is what it finds here."""
    axes = [1] * rowwise + [0] * transposed
    per_line = format.is_one_block_a_line
    if not (format.takes_amax or (per_line and split.axis in axes)):
        return None
    maxima: list[torch.Tensor] = []
    for axis in axes:
        if maxima and not (per_line or hadamard):
            maxima.append(maxima[0])
            continue
        direction: Any = "rowwise" if axis == 1 else "columnwise"
        own = amax(matrix, hadamard and axis == 0, direction, per_line=per_line)
        is_whole = per_line and axis != split.axis
        maxima.append(own if is_whole else largest_of_ranks(own, split.group))
    return maxima

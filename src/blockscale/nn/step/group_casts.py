"""The casts of the operands of grouped products."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ...formats import WHOLE, Format
from ...layouts import DIRECTIONS
from ...ops import quantize, quantize_grouped
from ...ops.blocks.choices import Routing
from ...ops.casts.in_groups import can_transpose, cast_delayed, cast_transformed, cast_transposed
from ...ops.gemm.gathered import Gathered, Rows, copied
from ...ops.gemm.grouped_values import Values, decoded
from ...tensor import QuantizedTensor
from .description import Operand

_Optional = torch.Tensor | None


def has_scales_within_rows(format: Format) -> bool:
    """Whether no scale of a rowwise cast spans rows, so that groups would change nothing."""
    return format.block_lines == 1 and not format.has_tensor_scale


def _noise(seed: _Optional) -> dict[str, Any]:
    return {} if seed is None else {"rounding": "stochastic", "seed": seed}


class GroupCasts(NamedTuple):
    #: By axis, as far as they were asked for.
    results: dict[int, QuantizedTensor | Values]
    #: Under delayed scaling, for each group: the scale that it took, and its maximum.
    scale: _Optional = None
    seen: _Optional = None


def cast_groups(
    x: torch.Tensor,
    sizes: torch.Tensor,
    operand: Operand,
    axes: Sequence[int],
    stored: _Optional,
    seeds: _Optional = None,
) -> GroupCasts:
    """`seeds` has an element for each axis of a matrix."""
    format, scale, seen = operand.format, None, None
    if format is None:
        return GroupCasts({axis: Values(x, axis) for axis in axes})
    if 0 in axes and not operand.has_transpose:
        rowwise = cast_groups(x, sizes, operand, (1,), stored, seeds).results[1]
        return GroupCasts({1: rowwise, 0: Values(decoded(rowwise, x.dtype), 0)})
    results: dict[int, QuantizedTensor | Values] = {}
    for axis in axes:
        seed, direction = None if seeds is None else seeds[axis], DIRECTIONS[axis]
        if axis == 0 and operand.hadamard:
            q = cast_transformed(x, sizes, format, seed)
        elif results and format.is_one_block and seed is None:  # it has the same bytes either way
            q = QuantizedTensor(q._encoding._replace(direction=direction), q._buffers)
        elif stored is not None:
            q, scale, seen = cast_delayed(x, sizes, format, direction, stored, seed)
        elif axis == 1 and has_scales_within_rows(format):
            q = quantize(x, format, **_noise(seed))
        else:
            q = quantize_grouped(x, sizes, format, direction=direction, **_noise(seed))
        results[axis] = q
    return GroupCasts(results, scale, seen)


def cast_experts(
    weight: torch.Tensor, operand: Operand, axis: int, stored: _Optional, is_backward: bool = False
) -> GroupCasts:
    """For axis 0 it may give the rowwise cast of the transposes, which is the same operand."""
    if operand.format is None:
        return GroupCasts({axis: Values(weight, axis)})
    if is_backward and not operand.has_transpose:
        q = cast_experts(weight, operand, 1 - axis, stored).results[1 - axis]
        assert isinstance(q, QuantizedTensor)
        return GroupCasts({axis: Values(q, 1 - q._encoding.axis)})
    count, rows, _ = weight.shape
    sizes = torch.full((count,), rows, device=weight.device)
    if axis == 0 and stored is None and can_transpose(weight, operand.format):
        return GroupCasts({0: cast_transposed(weight, sizes, operand.format)})
    if not operand.has_transpose:  # forward's blocks run along axis 0 of `[G, K, N]`
        operand = operand._replace(has_transpose=True)
    return cast_groups(weight, sizes, operand, (axis,), stored)


def cast_chosen(
    x: torch.Tensor, routing: Routing, operand: Operand, axis: int, seeds: _Optional = None
) -> Rows:
    """The cast of a row of `x` for each choice.

    Unless blocks would span the sorted rows, each token is cast once, and the product gathers its
    codes. A scale of a whole column or tensor then spans all tokens, as it does in a dense layer.
    """
    format, tokens = operand.format, routing.tokens
    if format is None:
        return Values(x.index_select(0, tokens), axis)
    if axis == 0 and not operand.has_transpose:
        return Values(decoded(copied(cast_chosen(x, routing, operand, 1, seeds)), x.dtype), 0)
    has_own_scales = axis == 1 and has_scales_within_rows(format)
    is_transformed = axis == 0 and operand.hadamard
    if is_transformed or not (has_own_scales or format.block_length == WHOLE):
        gathered = x.index_select(0, tokens)
        return cast_groups(gathered, routing.sizes, operand, (axis,), None, seeds).results[axis]
    noise = _noise(None if seeds is None else seeds[axis])
    return Gathered(quantize(x, format, direction=DIRECTIONS[axis], **noise), tokens)

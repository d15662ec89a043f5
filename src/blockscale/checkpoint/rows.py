"""A new weight from rows of quantized ones, with their codes and scales as they are."""

import functools
from collections.abc import Sequence

import torch

from ..layouts import cdiv
from ..tensor import Encoding, QuantizedTensor
from .held import CPU, held_packed
from .weights import Weight


def take_rows(name: str, weights: Sequence[Weight], rows: torch.Tensor) -> Weight | None:
    """`torch.cat(weights)[rows]`, or `None` if no one quantized tensor can hold those rows."""
    format, columns = weights[0].format, weights[0].shape[-1]
    if format is None or not all(w.format == format and has_packed_rows(w) for w in weights):
        return None
    if len(weights) > 1 and (format.has_tensor_scale or format.is_one_block):
        scalars = (w.scalar("scales" if format.is_one_block else "tensor_scale") for w in weights)
        if len({scalar.in_sense(divides=False).item() for scalar in scalars if scalar}) > 1:
            return None
    scale_rows = rows.new_zeros(1)
    if not format.is_one_block:
        lines = 1 if format.has_byte_scales else format.block_lines
        needed = _scale_row_of_each([weight.shape[0] for weight in weights], lines)[rows]
        scale_rows = needed[::lines]
        if not torch.equal(scale_rows.repeat_interleave(lines)[: len(rows)], needed):
            return None

    shape = len(rows), columns
    exact = format if format.has_byte_scales else format.replace(scale_rule="exact")
    encoding = Encoding.of(shape, exact, 1, "linear", torch.bfloat16)
    gather = functools.partial(_gather, weights, rows, scale_rows, encoding)
    return held_packed(name, shape, encoding, gather)


def has_packed_rows(weight: Weight) -> bool:
    """Whether it is a matrix that a rowwise `QuantizedTensor` holds as it is stored."""
    return len(weight.shape) == 2 and weight.movable and not weight.transposed


def _scale_row_of_each(heights: Sequence[int], lines: int) -> torch.Tensor:
    """For each row of the joined matrices, its row in their joined scales."""
    runs, first = [], 0
    for height in heights:
        runs.append(first + torch.arange(height, device=CPU) // lines)
        first += cdiv(height, lines)
    return torch.cat(runs)


def _gather(
    weights: Sequence[Weight], rows: torch.Tensor, scale_rows: torch.Tensor, encoding: Encoding
) -> QuantizedTensor:
    slabs = (slab for weight in weights for slab in weight.slabs(CPU, whole=True))
    casts = [slab for slab in slabs if isinstance(slab, QuantizedTensor)]
    data = torch.cat([q._raw_data for q in casts])[rows]
    scales = torch.cat([q._raw_scales for q in casts])[scale_rows]
    return QuantizedTensor(encoding, (data, scales, *casts[0]._buffers[2:]))

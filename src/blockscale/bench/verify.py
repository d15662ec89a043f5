"""Checks a large result against the reference: a fast kernel that is wrong is no result.

The reference needs tens of bytes for each element, so it takes a slab of rows at a time.
"""

from collections.abc import Iterator

import torch

from .. import reference
from ..formats import FORMATS, WHOLE, Hadamard
from ..layouts import buffer_specs
from ..reference import codec, philox
from ..tensor import QuantizedTensor
from ..testing import assert_same_bytes, reference_dequantize

_SLAB_ELEMENTS = 1 << 23


def _slab_rows(columns: int) -> int:
    """The rows of a slab that cuts through no square block."""
    side = max(format.block_lines for format in FORMATS.values())
    return side * max(1, _SLAB_ELEMENTS // (side * columns))


def find_amax(
    x: torch.Tensor, axis: int, hadamard: Hadamard, per_line: bool = False
) -> torch.Tensor:
    """The reference's, of the matrix or of each column."""
    slabs = x.split(_slab_rows(x.shape[1]))
    return torch.stack([reference.find_amax(s, axis, hadamard, per_line) for s in slabs]).amax(0)


def cast(
    q: QuantizedTensor,
    x: torch.Tensor,
    number: int,
    scale: torch.Tensor | None,
    seed: torch.Tensor | None,
) -> None:
    """`q` is result `number` of a cast of the matrix `x`. If it had an `amax=`, the true one."""
    format, axis = q.format, q._encoding.axis
    amax = None
    if format.takes_amax or _spans_rows(q) or (format.has_line_scales and axis == 0):
        amax = find_amax(x, axis, q.hadamard, per_line=not format.takes_amax)
    noise = None if seed is None else philox.noise(seed, len(x), x.shape[1], number)
    for rows, slab in _slabs(q):
        codes, *scales = reference.quantize(
            x[rows],
            format,
            axis,
            transform=q.hadamard,
            amax=amax,
            scale=scale,
            noise=None if noise is None else noise[rows],
        )
        buffers = codec.pack(codes, format.element), *scales
        assert_same_bytes(slab, QuantizedTensor(slab._encoding, buffers))


def decode(values: torch.Tensor, q: QuantizedTensor) -> None:
    for rows, slab in _slabs(q):
        assert_same_bytes(values[rows], reference_dequantize(slab))


def _spans_rows(q: QuantizedTensor) -> bool:
    """Whether all rows share their scales."""
    return q.format.block[1 - q._encoding.axis] == WHOLE


def _slabs(q: QuantizedTensor) -> Iterator[tuple[slice, QuantizedTensor]]:
    """Runs of rows, each with linear scales."""
    (rows, columns), axis = q.shape, q._encoding.axis
    data, scales, *tensor_scale = q._parts().values()

    def scale_shape(height: int) -> tuple[int, ...]:
        return buffer_specs(q.format, (height, columns), axis, "linear")["scales"].shape

    if q.layout == "swizzled":
        scales = reference.unswizzle(scales, scale_shape(rows), axis)
        assert_same_bytes(q._raw_scales, reference.swizzle(scales, axis))  # for the padding
    encoding, step = q._encoding._replace(layout="linear"), _slab_rows(columns)
    for start in range(0, rows, step):
        part = slice(start, start + step)
        first, last = scale_shape(start)[0], scale_shape(start + step)[0]
        slab_scales = scales if _spans_rows(q) else scales[first:last]
        outer = [t[part] if q.format.has_line_scales and axis == 1 else t for t in tensor_scale]
        yield part, QuantizedTensor(encoding, (data[part], slab_scales, *outer))

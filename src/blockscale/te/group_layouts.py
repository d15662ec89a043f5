"""Between blockscale's casts of groups and the flat buffers of a `GroupedTensor`.

There each group has the padded scales, and the transposed codes, of a tensor of its own. Nothing
here reads the groups' sizes on the host.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import ops
from ..formats import Hadamard
from ..layouts import DIRECTIONS, SWIZZLE_INNER, SWIZZLE_OUTER, GroupRows, group_edges, round_up
from ..ops.casts.groups import group_of_rows
from ..tensor import Encoding, QuantizedTensor
from .buffers import COLUMNWISE, ROWWISE
from .casting import Quantizer


class _Flat(NamedTuple):
    """How a matrix lies in a vector, group after group. The rows past the groups come last."""

    #: The rows of each group.
    counts: Tensor
    shape: tuple[int, ...]
    #: What each group's rows and its columns are padded to a multiple of.
    multiples: tuple[int, int] = (1, 1)
    transposed: bool = False

    @property
    def size(self) -> int:
        """Enough for any counts."""
        (rows, columns), (down, across) = self.shape, self.multiples
        return (rows + (down - 1) * len(self.counts)) * round_up(columns, across)

    def _places(self) -> Tensor:
        (rows, columns), (down, across) = self.shape, self.multiples
        edges, width = group_edges(self.counts, rows), round_up(columns, across)
        padded: Any = round_up(edges.diff(), down)  # type: ignore[arg-type]
        heights, group = torch.cat([padded, rows - edges[-1:]]), group_of_rows(edges, rows)
        starts = ((heights.cumsum(0) - heights) * width)[group]
        row = torch.arange(rows, device=edges.device) - edges[group]
        column = torch.arange(columns, device=edges.device)
        if self.transposed:
            return torch.addcmul((starts + row)[:, None], heights[group, None], column).view(-1)
        return ((starts + row * width)[:, None] + column).view(-1)

    def flatten(self, matrix: Tensor) -> Tensor:
        return matrix.new_zeros(self.size).scatter_(0, self._places(), matrix.reshape(-1))

    def unflatten(self, flat: Tensor) -> Tensor:
        return _resized(flat, self.size).gather(0, self._places()).view(self.shape)


def _resized(flat: Tensor, size: int) -> Tensor:
    flat = flat.view(-1)
    return flat[:size] if size <= len(flat) else F.pad(flat, (0, size - len(flat)))


class GroupLayout:
    """One direction of the groups of a matrix of `shape`, which have these `sizes`."""

    def __init__(
        self, quantizer: Quantizer, shape: tuple[int, int], sizes: Tensor, axis: int
    ) -> None:
        self._format = format = quantizer._format()
        self._matrix, self._axis, (rows, columns) = shape, axis, shape
        self._is_transposed = axis == COLUMNWISE and quantizer._STORAGE._TRANSPOSES
        self._hadamard: Hadamard = axis == COLUMNWISE and quantizer._flags().get("_with_rht", False)
        # Two FP4 codes of a column share a byte, so each column of 16 rows is cast as a run within
        # a row. Such a row has all the columns of those 16 rows, or one if 16 share a scale.
        self._in_runs = self._is_transposed and format.has_tensor_scale
        self._shape, self._sizes, self._cast_axis = shape, sizes, axis
        if self._in_runs:
            run, lines = format.block_length, columns if format.block_lines > 1 else 1
            self._codes = _Flat(sizes // run, (rows // run, columns), transposed=True)
            self._shape = rows // run * lines, run * (1 if format.block_lines > 1 else columns)
            self._sizes, self._cast_axis = self._codes.counts * lines, ROWWISE
            self._scales = self._codes._replace(multiples=(SWIZZLE_INNER, SWIZZLE_OUTER))
            return
        self._codes = _Flat(sizes, shape, transposed=True)
        counts = GroupRows.of(format, columns, axis, "linear").extent(sizes)
        linear = self._encoding("linear").specs(shape)["scales"].shape
        if format.has_byte_scales:
            multiples = (SWIZZLE_OUTER, SWIZZLE_INNER)
            self._scales = _Flat(counts, linear, multiples if axis == ROWWISE else multiples[::-1])
        elif format.is_one_block:
            self._scales = _Flat(counts, linear)
        elif (axis == ROWWISE) == (format.block_lines == 1):
            self._scales = _Flat(counts, linear, (4, 1), transposed=True)
        else:
            self._scales = _Flat(counts, linear, (1, 4))

    def _encoding(self, layout: Any) -> Encoding:
        groups = len(self._sizes), self._sizes.dtype
        return Encoding.of(
            self._shape,
            self._format,
            self._cast_axis,
            layout,
            torch.float32,
            self._hadamard,
            groups,
        )

    def source(self, x: Tensor) -> Tensor:
        """What `maxima` and `cast` take for the matrix `x`."""
        if not self._in_runs:
            return x
        bands, columns = self._codes.shape
        return x.reshape(bands, self._format.block_length, columns).mT.reshape(self._shape)

    def maxima(self, source: Tensor) -> Tensor:
        """Of each group."""
        rows, count = len(source), len(self._sizes)
        groups = group_of_rows(group_edges(self._sizes, rows), rows)
        of_rows = ops.amax(source, self._hadamard, per_line=True)
        return of_rows.new_zeros(count + 1).scatter_reduce_(0, groups, of_rows, "amax")[:count]

    def cast(self, source: Tensor, swizzled: bool, **options: Any) -> tuple[Tensor, Tensor]:
        """The flat codes and scales. The `options` are those of `quantize_grouped`."""
        in_one_pass = swizzled and not self._in_runs
        q = ops.quantize_grouped(
            source,
            self._sizes,
            self._format,
            direction=DIRECTIONS[self._cast_axis],
            layout="swizzled" if in_one_pass else "linear",
            hadamard=self._hadamard,
            **options,
        )
        codes, scales = q._raw_data.view(-1), q._raw_scales
        if self._is_transposed:
            codes = self._codes.flatten(self._as_words(codes)).view(torch.uint8)
        if in_one_pass:
            return codes, scales
        scales = scales.reshape(self._scales.shape)
        return codes, self._swizzled(scales) if swizzled else self._scales.flatten(scales)

    def _as_words(self, codes: Tensor) -> Tensor:
        """What moves as a whole in a transposition."""
        return codes.view(torch.int64) if self._in_runs else codes

    def _swizzled(self, linear: Tensor) -> Tensor:
        flat: Tensor = ops.swizzle_scales(linear, DIRECTIONS[self._axis], self._scales.counts)
        return flat

    def swizzle(self, scales: Tensor) -> Tensor:
        """Flat scales in the other layout, in which each group takes as many bytes."""
        return _resized(self._swizzled(self._scales.unflatten(scales)), scales.numel())

    def decode(
        self, codes: Tensor, scales: Tensor, amax: Tensor | None, swizzled: bool, dtype: torch.dtype
    ) -> Tensor:
        """The matrix, from flat buffers."""
        encoding, flat = self._encoding("linear"), self._scales
        if swizzled:
            direction, scales = DIRECTIONS[self._axis], _resized(scales, flat.size)
            scales = ops.unswizzle_scales(scales, flat.shape, direction, flat.counts)
        else:
            scales = flat.unflatten(scales)
        if self._is_transposed:
            codes = self._codes.unflatten(self._as_words(codes)).view(-1).view(torch.uint8)
        specs = encoding.specs(self._shape)
        buffers = [codes.view(specs["data"].shape), scales.view(specs["scales"].shape)]
        if self._format.has_tensor_scale:
            assert amax is not None  # A GPU would divide by a number through its reciprocal.
            buffers.append(amax / torch.full_like(amax, self._format.tensor_range))
        values = ops.dequantize(QuantizedTensor(encoding, (*buffers, self._sizes)), dtype)
        if not self._in_runs:
            return values
        return values.view(*self._codes.shape, self._format.block_length).mT.reshape(self._matrix)

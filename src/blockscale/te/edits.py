"""Reading and writing any elements of a storage, by decoding and casting the blocks they touch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..formats import FLOAT_DTYPES
from . import parts
from .buffers import COLUMNWISE, ROWWISE
from .buffers import QuantizedTensorStorage as Storage
from .casting import Quantizer
from .places import Box, Place, as_matrix


class Decoded:
    """The rows that some places touch, as one plain matrix, so that places overlap as they should.

    `cast_back` stores the values of the `written` places.
    """

    def __init__(
        self,
        whole: Storage,
        read: Sequence[Place],
        written: Sequence[Place] = (),
        *,
        quantizer: Quantizer | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self._whole, self._quantizer = whole, quantizer
        covers = (_cover(whole, place, quantizer) for place in written if not place.is_empty)
        self._covers = list(dict.fromkeys(covers))
        boxes = self._covers + [place.bounds(whole._shape, whole._dtype) for place in read]
        top, bottom = min(box.top for box in boxes), max(box.bottom for box in boxes)
        _, columns = as_matrix(whole._shape)
        axis = ROWWISE if whole._has(ROWWISE) else COLUMNWISE
        sides = parts.block_sides(whole._format(), axis)
        self._rows = rows = Box(top, 0, bottom, columns).widened(sides, whole._shape)
        if rows != Box.all_of(whole._shape):
            whole = parts.take(whole, Place.of_box(rows, whole._shape, whole._dtype), [axis])
        self._values = whole._decode(dtype).view(rows.shape)

    def at(self, place: Place) -> Tensor:
        return place.select(self._values, self._rows.top * self._rows.right)

    def cast_back(self, skip: Tensor | None = None) -> None:
        for cover in self._covers:
            values = self.at(Place.of_box(cover, self._whole._shape, self._values.dtype))
            _cast(self._whole, cover, values, self._quantizer, skip)


def assign(
    whole: Storage,
    place: Place,
    values: Tensor,
    quantizer: Quantizer | None = None,
    skip: Tensor | None = None,
) -> None:
    """Values that fill their blocks are rounded once, and not through the tensor's dtype."""
    if place.is_empty:
        return
    cover = _cover(whole, place, quantizer)
    fills_cover = place.dtype == whole._dtype and place.box(whole._shape) == cover
    if fills_cover or place.is_all_of(whole._shape, whole._dtype):
        values = values if values.dtype in FLOAT_DTYPES else values.float()
        _cast(whole, cover, values.reshape(cover.shape), quantizer, skip)
    else:
        decoded = Decoded(whole, [place], [place], quantizer=quantizer)
        decoded.at(place).copy_(values)
        decoded.cast_back(skip)


def _conforming(whole: Storage, quantizer: Quantizer | None) -> Quantizer:
    """A copy of `quantizer`, or else of the whole's, with the whole's directions and layout."""
    copy: Quantizer = (quantizer or whole._get_quantizer()).copy()
    copy.set_usage(rowwise=whole._has(ROWWISE), columnwise=whole._has(COLUMNWISE))
    copy.optimize_for_gemm = whole._with_gemm_swizzled_scales
    return copy


def _cover(whole: Storage, place: Place, quantizer: Quantizer | None) -> Box:
    """The elements that share a scale with `place`, and so are cast again when it is written."""
    quantizer = _conforming(whole, quantizer)
    if not place.is_all_of(whole._shape, whole._dtype):
        quantizer._check_flags(whole, "a cast into a part of a tensor")
    format = quantizer._format()
    if format.takes_amax or format.has_line_scales:
        return Box.all_of(whole._shape)
    box = place.bounds(whole._shape, whole._dtype)
    for axis in whole._axes():
        box = box.widened(parts.block_sides(format, axis), whole._shape)
    return box


def _cast(
    whole: Storage, box: Box, values: Tensor, quantizer: Quantizer | None, skip: Tensor | None
) -> None:
    quantizer = _conforming(whole, quantizer)
    if box == Box.all_of(whole._shape):
        kept = whole._quantizer
        quantizer.update_quantized(values.reshape(whole._shape), whole, noop_flag=skip)
        whole._quantizer = kept
        return
    place = Place.of_box(box, whole._shape, whole._dtype)
    part = parts.take(whole, place)._map_buffers(torch.clone)  # a skipped cast leaves these bytes
    parts.put(whole, place, quantizer.update_quantized(values, part, noop_flag=skip))

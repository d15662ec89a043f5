"""The codes and scales of a part of a storage (the `whole`), if the part splits no block."""

from collections.abc import Sequence

from torch import Tensor

from .. import ops
from ..formats import Format
from ..layouts import DIRECTIONS, SWIZZLE_OUTER, Direction
from .buffers import AXES, ROWWISE
from .buffers import QuantizedTensorStorage as Storage
from .places import Box, Place, as_matrix


def block_sides(format: Format, axis: int) -> tuple[int, int]:
    """Under one scale for the whole tensor, each code can be read without its neighbours."""
    if format.is_one_block:
        return 1, 1
    lines, length = format.block
    return (lines, length) if axis == ROWWISE else (length, lines)


def keeps_blocks(whole: Storage, place: Place, axis: int) -> bool:
    format = whole._format()
    if place.dtype != whole._dtype:
        return False
    if format.is_one_block and axis == ROWWISE:
        return True
    box = place.box(whole._shape)
    return box is not None and box == box.widened(block_sides(format, axis), whole._shape)


def stays_quantized(whole: Storage, place: Place) -> bool:
    """Under one scale both directions hold the same codes, so either will do."""
    kept = [keeps_blocks(whole, place, axis) for axis in whole._axes()]
    return any(kept) if whole._format().is_one_block else all(kept)


def buffer_of(whole: Storage, place: Place, name: str) -> Tensor | None:
    """A view of the whole's buffer, or a copy of scales that need other padding or tiles."""
    for axis in whole._axes():
        names = whole._NAMES[axis]
        if name in names and keeps_blocks(whole, place, axis):
            if name == names.data:
                return _codes(whole, place, axis)
            if name == names.scales and not whole._format().is_one_block:
                return _scales(whole, _box(whole, place), axis)
            shared: Tensor = getattr(whole, name)
            if whole._format().has_line_scales:
                box = _box(whole, place)
                return (
                    shared[box.top : box.bottom]
                    if axis == ROWWISE
                    else shared[box.left : box.right]
                )
            return shared
    return None


def take(whole: Storage, place: Place, axes: Sequence[int] = AXES) -> Storage:
    """The part as a storage to read. It shares those buffers that are contiguous."""
    names = {name for axis in axes for name in whole._NAMES[axis] if name}
    found = {name: buffer_of(whole, place, name) for name in names}
    return whole._like(place.shape, {n: b.contiguous() for n, b in found.items() if b is not None})


def put(whole: Storage, place: Place, part: Storage) -> None:
    """Copy the bytes of `part`, in either layout, into the whole's buffers."""
    format, swizzled = whole._format(), whole._with_gemm_swizzled_scales
    if whole._membership is not None:
        whole._membership.before_write(whole, whole._axes(), swizzled, vars(whole))
    whole._writes += 1
    same_scales = whole._shape == part._shape and swizzled == part._with_gemm_swizzled_scales
    for axis in whole._axes():
        names = whole._NAMES[axis]
        copied = [names.amax] if names.amax else []
        _codes(whole, place, axis).copy_(getattr(part, names.data))
        if same_scales or format.is_one_block:
            copied.append(names.scales)
        else:
            linear = _linear_scales(whole, axis)
            to = _scale_index(whole, _box(whole, place), axis)
            source = _scale_index(part, Box.all_of(part._shape), axis)
            linear[to].copy_(_linear_scales(part, axis)[source])
            if swizzled:
                getattr(whole, names.scales).copy_(_swizzled(whole, linear, axis))
        for name in copied:
            target = getattr(whole, name)
            target.copy_(getattr(part, name).view(target.shape))


def _box(whole: Storage, place: Place) -> Box:
    box = place.box(whole._shape)
    assert box is not None, "only a box keeps whole blocks"
    return box


def _codes(whole: Storage, place: Place, axis: int) -> Tensor:
    format = whole._format()
    codes: Tensor = getattr(whole, whole._NAMES[axis].data)
    if format.is_one_block and axis == ROWWISE:
        flat = codes.view(-1)
        return flat.as_strided(place.shape, place.strides, flat.storage_offset() + place.offset)
    box = _box(whole, place)
    starts, ends, matrix = (
        whole._data_shape(format, corner, axis)
        for corner in ((box.top, box.left), (box.bottom, box.right), as_matrix(whole._shape))
    )
    part = codes.view(matrix)[tuple(map(slice, starts, ends))]
    return part.view(whole._data_shape(format, place.shape, axis))


def _scale_index(whole: Storage, box: Box, axis: int) -> tuple[slice, ...]:
    """The scales of a box begin where those of a matrix that reaches its corner would end."""
    (_, starts), (_, ends) = (
        whole._scale_shapes(whole._format(), corner, axis)
        for corner in ((box.top, box.left), (box.bottom, box.right))
    )
    return tuple(map(slice, starts, ends))


def _scales(whole: Storage, box: Box, axis: int) -> Tensor:
    format, swizzled = whole._format(), whole._with_gemm_swizzled_scales
    scales: Tensor = getattr(whole, whole._NAMES[axis].scales)
    rows, columns = _scale_index(whole, box, axis)
    padded, (height, width) = whole._scale_shapes(format, box.shape, axis)
    _, (last_row, last_column) = whole._scale_shapes(format, whole._shape, axis)
    # At the whole's edge, its padding can be the part's too.
    shared = scales[
        rows.start : None if rows.stop == last_row else rows.stop,
        columns.start : None if columns.stop == last_column else columns.stop,
    ]
    has_whole_tiles = shared.shape == scales.shape or (
        _direction(whole, axis) == "rowwise"
        and rows.start % SWIZZLE_OUTER == 0
        and shared.shape[1] == scales.shape[1]
    )
    if shared.shape == padded and (has_whole_tiles or not swizzled):
        return shared
    copy = scales.new_zeros(padded)
    copy[:height, :width] = _linear_scales(whole, axis)[rows, columns]
    return _swizzled(whole, copy, axis) if swizzled else copy


def _direction(whole: Storage, axis: int) -> Direction:
    _, held_axis = whole._held_as(whole._shape, axis)
    return DIRECTIONS[held_axis]


def _linear_scales(whole: Storage, axis: int) -> Tensor:
    scales: Tensor = getattr(whole, whole._NAMES[axis].scales)
    if not whole._with_gemm_swizzled_scales:
        return scales
    return ops.unswizzle_scales(scales, scales.shape, _direction(whole, axis))


def _swizzled(whole: Storage, linear: Tensor, axis: int) -> Tensor:
    return ops.swizzle_scales(linear, _direction(whole, axis)).view(linear.shape)

"""The step that casts a panel: maxima, then scales, then codes.

They are separate passes because one pass would be a chain of some 70 dependent cycles for each
block, more than a core can overlap. The first pass prefetches the output and the last one the
next input, so that memory is busy throughout.
"""

from collections.abc import Callable

import torch

from ...formats import WHOLE, Format
from ...layouts import round_up
from ..math import codec, scaling, search, shortcut
from ..math.scaling import Elements, Ranking, Scaling
from ..runtime.operands import Panel, Rows
from ..runtime.program import Shape
from ..simd import memory
from ..simd.control import Count, for_vectors, repeat, when
from ..simd.vector import LANES, Value
from .blocks import Array, Blocks, Table, for_bands
from .scale_index import Scales


def table_arrays(format: Format, is_weighted: bool) -> int:
    """How many arrays `cast` needs. To compare scales, it also keeps a copy of each block's
    elements, and of their importance."""
    return 5 + format.block_length * (format.compares_scales + is_weighted)


def table_shape(format: Format, panel: Shape) -> Shape:
    """What its table must be reserved for. A copy of squares takes whole vectors for each row."""
    if not (format.compares_scales and format.block_lines > 1):
        return panel
    return Shape(format.block_lines, round_up(panel.columns, LANES * format.block_length))


def cast(
    format: Format,
    dtype: torch.dtype,
    axis: int,
    *,
    panel: Panel,
    source: Rows,
    ahead: Rows,
    noise: Rows | None,
    amax: Value | None,
    scale: Value | None,
    importance: Value | None,
    min_amax: Value | None,
    cap: Value,
    table: Table,
    data: Rows,
    scales: Scales,
    tensor_scale: Value | None,
) -> None:
    """`cap` is the bits of `scale_cap`, and the other values are addresses."""
    element, bits, size = format.element, codec.width(dtype), format.scale_dtype.itemsize
    largest, stored, factors, *shifts, spare = table.arrays(bits, 8 * size, 32, bits, bits, bits)
    shifts = shifts[: shortcut.shift_parts(dtype)]
    weights = Array(spare.address + table.array_bytes * format.block_length, 32)
    ranking = Ranking.for_blocks(format, dtype)
    finds_maxima = format.block_length != WHOLE or (amax is None and scale is None)
    takes_shortcut = shortcut.applies(format) and noise is None
    is_first = (scales.place.row | scales.place.column).equals(0)
    along = scales.place.column if axis == 1 else scales.place.row

    def first_line(place: Panel) -> Value:
        return place.row if axis == 1 else place.column

    def load(row: Value, column: Value, count: Count) -> Value:
        return source.load(row, column, bits, count)

    def load_importance(row: Value, column: Value, count: Count) -> Value:
        assert importance is not None
        if axis == 0:
            return memory.load_scalar(importance + (panel.row + row) * 4, 32).spread()
        return memory.load(importance + (panel.column + column) * 4, 32, count)

    def load_amax() -> Value:
        assert amax is not None
        return codec.magnitude(memory.load_scalar(amax, 32).as_float())

    def outer_amax(entry: Value) -> Value:
        """Until a block has its factor, that array holds the maximum of its line."""
        if format.has_line_scales:
            return codec.magnitude(factors.load(entry).as_float())
        return load_amax()

    def block_amax(entry: Value, count: Count) -> Value:
        if finds_maxima:
            return ranking.magnitude(largest.load(entry))
        assert amax is not None
        if format.is_one_block:
            return load_amax().spread()
        line = first_line(panel) + entry
        return codec.magnitude(memory.load(amax + line * 4, 32, count).as_float())

    def elements_of(entry: Value, length: Value | None) -> Elements:
        def elements(body: Callable[[Value, Value | None], None]) -> None:
            def each(index: Value) -> None:
                at = entry * format.block_length + index * LANES
                body(codec.widen(spare.load(at), dtype), importance and weights.load(at).as_float())

            assert length is not None
            repeat(length, each)

        return elements

    def scaling_of(blocks: Blocks, entry: Value, count: Count, length: Value | None) -> Scaling:
        elements = elements_of(entry, length)

        def lines(errors: Callable[[Elements], list[Value]]) -> list[Value]:
            if not blocks.square:
                return errors(elements)
            return blocks.sum_lines(entry, lambda line: errors(elements_of(line, length)))

        if scale is not None:
            return scaling.by_fp32(memory.load_scalar(scale, 32).as_float().spread())
        maxima = block_amax(entry, count)
        if format.search_steps:
            whole = load_amax() if format.has_tensor_scale else None
            return search.by_least_error(maxima, format, whole, elements, cap.resize(32).as_float())
        if format.scale_type == "e8m0":
            return scaling.by_power_of_two(maxima, format)
        if format.has_tensor_scale:
            return scaling.by_e4m3(maxima, format, outer_amax(entry), lines)
        if min_amax is not None:
            maxima = scaling.at_least(maxima, memory.load_scalar(min_amax, 32).as_float())
        return scaling.by_fp32(scaling.encoding_scale(maxima, format, cap.resize(32).as_float()))

    def find_scalings(blocks: Blocks) -> None:
        def fill(entry: Value, count: Count = None) -> None:
            found = scaling_of(blocks, entry, count, length)
            stored.store(entry, found.stored)
            factors.store(entry, found.factor)
            if takes_shortcut:
                shift = shortcut.shift_of(found.stored, format, dtype)
                for array, part in zip(shifts, shift, strict=True):
                    array.store(entry, part)

        length = blocks.copy_to_lanes(load, spare) if format.compares_scales else None
        if importance is not None:
            blocks.copy_to_lanes(load_importance, weights)
        if amax is not None and format.has_line_scales:
            blocks.spread_lines(amax + first_line(panel) * 4, factors)
        if finds_maxima:
            blocks.for_entries(fill)
        else:
            for_vectors(blocks.entries, fill)

    def store_scales(blocks: Blocks) -> None:
        blocks.for_scales(scales, size, lambda e, to, n: memory.copy(to, stored.at(e), n * size))

    def encode(blocks: Blocks, row: Value, column: Value, count: Count) -> None:
        def lanes(array: Array) -> Value:
            return blocks.lanes(array, row, column)

        def through_fp32() -> Value:
            values = codec.widen(raw, dtype) * lanes(factors).as_float()
            codes = codec.encode(values, element, noise and noise.load(row, column, 16))
            if format.has_byte_scales:
                return codes
            return codes.where(codec.raw_magnitude(raw) >= codec.RAW_INF[dtype], element.nan_code)

        ahead.prefetch(row, column, bits)
        raw = load(row, column, count)
        if takes_shortcut:
            codes = shortcut.encode(raw, [*map(lanes, shifts)], format, dtype, through_fp32)
        else:
            codes = through_fp32()
        used = count and codec.packed_bytes(element, count)
        memory.store(data.at(row, column, element.bits), codec.pack(codes, element), used)

    def cast_band(blocks: Blocks) -> None:
        if finds_maxima:
            blocks.find_largest(
                lambda row, column, count: ranking.ranks(load(row, column, count)),
                largest,
                lambda row, column, elements: data.prefetch(row, column, element.bits, elements),
            )
        find_scalings(blocks)
        if format.block_length != WHOLE:
            store_scales(blocks)
        else:  # of the panels that share a scale, the first one writes it
            when(is_first if format.is_one_block else along.equals(0), lambda: store_scales(blocks))
        blocks.for_each_vector(lambda row, column, count: encode(blocks, row, column, count))

    def store_line_scales(line: Value, count: Count) -> None:
        assert amax is not None and tensor_scale is not None
        maxima = memory.load(amax + (first_line(panel) + line) * 4, 32, count).as_float()
        found = scaling.tensor_scale(codec.magnitude(maxima), format.tensor_range)
        memory.store(tensor_scale + (first_line(scales.place) + line) * 4, found.as_bits(), count)

    if format.has_line_scales:
        line_count = panel.rows if axis == 1 else panel.columns
        when(along.equals(0), lambda: for_vectors(line_count, store_line_scales))
    elif tensor_scale is not None:
        whole_scale = scaling.tensor_scale(load_amax(), format.tensor_range)
        when(is_first, lambda: memory.store(tensor_scale, whole_scale))
    for_bands(panel, axis, format.block_length, cast_band, square=format.block_lines > 1)

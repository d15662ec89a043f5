"""The step that applies the 16-point random Hadamard transform to a panel, or undoes it."""

import torch

from ...formats import HADAMARD_POINTS
from ..math import codec
from ..runtime.operands import Panel, Rows
from ..simd.control import Count, for_chunks, for_vectors
from ..simd.vector import LANES, Value

_DISTANCES = 1, 2, 4, 8


def transformed_dtype(dtype: torch.dtype) -> torch.dtype:
    """bf16 is rounded to bf16 again, as in Transformer Engine."""
    return dtype if dtype == torch.bfloat16 else torch.float32


def _across_lanes(values: Value) -> Value:
    for distance in _DISTANCES:
        signs = values.constants([-1.0 if lane & distance else 1.0 for lane in range(LANES)])
        values = values.partners(distance) + values * signs
    return values


def _across_vectors(points: list[Value]) -> list[Value]:
    for distance in _DISTANCES:
        points = [
            points[i ^ distance] - point if i & distance else point + points[i ^ distance]
            for i, point in enumerate(points)
        ]
    return points


def transform(
    dtype: torch.dtype,
    target_dtype: torch.dtype,
    axis: int,
    inverse: bool,
    negated: int,
    *,
    panel: Panel,
    source: Rows,
    target: Rows,
    ahead: Rows,
) -> None:
    """Bit i of `negated` is set if point i changes its sign."""
    bits = codec.width(dtype)
    of_points = [1.0 - 2.0 * (negated >> point & 1) for point in range(HADAMARD_POINTS)]

    def load(row: Value, column: Value, count: Count, signs: list[float]) -> Value:
        ahead.prefetch(row, column, codec.width(target_dtype) if inverse else bits)
        values = codec.widen(source.load(row, column, bits, count), dtype)
        return values if inverse else values * values.constants(signs)

    def store(row: Value, column: Value, count: Count, signs: list[float], sums: Value) -> None:
        values = sums * sums.constants([0.25 * sign if inverse else 0.25 for sign in signs]) + 0.0
        target.store(row, column, codec.narrow(values, target_dtype), count)

    def along_row(row: Value, column: Value, count: Count) -> None:
        place = row, column, count, of_points * (LANES // HADAMARD_POINTS)
        store(*place, _across_lanes(load(*place)))

    def along_columns(row: Value, column: Value, count: Count) -> None:
        places = [(row + i, column, count, [sign] * LANES) for i, sign in enumerate(of_points)]
        sums = _across_vectors([load(*place) for place in places])
        for place, total in zip(places, sums, strict=True):
            store(*place, total)

    def each_band(row: Value, _: Value) -> None:
        for_vectors(panel.columns, lambda column, count: along_columns(row, column, count))

    if axis == 1:
        panel.for_each_vector(along_row)
    else:
        for_chunks(panel.rows, HADAMARD_POINTS, each_band)

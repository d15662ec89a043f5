"""The scale rule "search", as `reference/search.py` states it. A lane is a block."""

import math
from typing import NamedTuple

from ...formats import E4M3, MAX_IMPORTANCE, Element, Format
from ..simd.control import Variable
from ..simd.vector import Value
from . import codec, scaling
from .scaling import Elements, Scaling


class _Candidate(NamedTuple):
    byte: Value
    #: What multiplies the elements before they are rounded, and the codes when they are decoded.
    encoding: Value
    decoding: Value
    #: What a code of 1 stands for, in the unit of the errors.
    scale: Value


def _candidate(default: Value, step: int, unit: Value, amax: Value | None) -> _Candidate:
    byte = default.resize(32)
    byte = byte + step if step >= 0 else byte.maximum(-step) - -step
    if amax is None:
        byte = byte.minimum(254)
        decoding = scaling.power_of_two(byte)
        return _Candidate(byte, scaling.power_of_two(254 - byte), decoding, decoding * unit)
    byte = byte.minimum(E4M3.max_code)
    scale = codec.decode(byte, E4M3)
    decoding = scale * scaling.tensor_scale(amax)
    return _Candidate(byte, scaling.e4m3_factor(scale, unit), decoding, scale)


def _errors(
    candidates: list[_Candidate], element: Element, unit: Value, elements: Elements
) -> list[Value]:
    """One pass over the elements serves all candidates, whose sums then overlap in the core."""
    sums = [Variable(candidate.scale.like(0.0)) for candidate in candidates]

    def add(values: Value, importance: Value | None) -> None:
        magnitudes = codec.magnitude(values)
        if element.has_nan:
            magnitudes = magnitudes.where(values.is_nan(), 0.0)
        if importance is not None:
            importance = values.like(0.0).maximum(importance).minimum(MAX_IMPORTANCE)
        exact = magnitudes * unit
        for total, candidate in zip(sums, candidates, strict=True):
            rounded = codec.nearest_magnitude(magnitudes * candidate.encoding, element)
            difference = rounded * candidate.scale - exact
            error = difference * difference
            total.set(total.get() + (error if importance is None else error * importance))

    elements(add)
    return [total.get() for total in sums]


def by_least_error(
    block_amax: Value, format: Format, amax: Value | None, elements: Elements, cap: Value
) -> Scaling:
    """`amax` is the tensor's maximum, in NVFP4, and `cap` the format's `scale_cap`."""
    element, plain = format.element, format.with_default_rule
    if amax is None:
        stored, factor = scaling.by_power_of_two(block_amax, plain)
        unit = factor
    else:
        stored, factor = scaling.by_e4m3(block_amax, plain, amax, lambda errors: errors(elements))
        unit = codec.nan_where(codec.is_special(amax), scaling.tensor_encoding(amax))
    candidates = [_candidate(stored, step, unit, amax) for step in format.search_steps]
    errors, least = _errors(candidates, element, unit, elements), factor.like(math.inf)
    for number, (candidate, error) in enumerate(zip(candidates, errors, strict=True)):
        better = error < least
        if number:
            largest = codec.nearest_magnitude(block_amax * candidate.encoding, element)
            better &= largest * candidate.decoding <= cap
        least, factor = least.where(better, error), factor.where(better, candidate.encoding)
        stored = stored.where(better, candidate.byte.resize(8))
    return Scaling(stored, factor)

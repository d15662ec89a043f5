"""The maxima of runs of lanes, by shuffles that are one instruction on any CPU."""

import functools
from collections.abc import Sequence

from .target import register_bits
from .vector import Value, interleave, join

#: Shuffles are cheapest within a piece of a register of so many bits.
_PIECE_BITS = 128


def largest_lanes(vectors: Sequence[Value], run: int) -> Value:
    """A lane for each `run` of lanes, with its maximum, for a power of two of vectors.

    Two registers are halved into one at each step, so eight cost little more than two alone.
    """
    bits = vectors[0].bits
    width, piece = register_bits() // bits, _PIECE_BITS // bits
    registers = [
        functools.reduce(Value.maximum, part.split(width))
        for vector in vectors
        for part in vector.split(max(run, width))
    ]
    count, run = len(registers), min(run, width)
    for step in range(piece.bit_length() - 1):
        pairs = zip(registers[::2], registers[1::2] or registers, strict=True)
        registers = [_halve(a, b, bits << step) for a, b in pairs]
    # Lane i of each piece now stands for that piece of the i-th register that went into it.
    maxima = join(registers)
    for step in range((run // piece).bit_length() - 1):
        maxima = maxima.maximum(maxima.partners(piece << step))
    starts = range(0, width, run)
    return maxima.pick([i // piece * width + i % piece + s for i in range(count) for s in starts])


def _halve(a: Value, b: Value, unit_bits: int) -> Value:
    """The larger half of each piece, in units that come from `a` and `b` by turns."""
    halves = interleave(a.regroup(unit_bits), b.regroup(unit_bits), _PIECE_BITS // unit_bits)
    low, high = (half.regroup(a.bits) for half in halves)
    return low.maximum(high)

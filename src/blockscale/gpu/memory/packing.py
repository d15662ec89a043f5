"""Loads and stores of codes. A packed row is a little-endian stream of bits.

It moves in units: 32-bit words where every row is made of whole groups of them, else bytes. Two
pieces of FP4 fill a unit, and four pieces of FP6 fill three, where a piece is one or four codes.
"""

import torch
import triton
import triton.language as tl

from ...formats import Element
from ..math.packed import even_and_odd, fours
from ..runtime.launch import Pointer
from . import tiles
from .tiles import Place


def pointer(index: int, element: Element, length: int, aligned: bool) -> Pointer:
    """To the units of rows of `length` codes."""
    in_words = aligned and element.bits < 8 and length % (4 * element.group) == 0
    return Pointer(index, torch.int32 if in_words else torch.uint8, aligned)


@triton.jit
def _in_units(place: Place, BITS: tl.constexpr, UNIT: tl.constexpr) -> Place:
    GROUP: tl.constexpr = (4 if BITS == 6 else 8 // BITS) * UNIT // 8
    groups = (place.columns if UNIT == 32 else place.columns + (GROUP - 1)) // GROUP
    columns = groups * (GROUP * BITS // UNIT)
    return Place(place.down, place.across, place.rows, columns)


@triton.jit
def from_row(data_ptr: tl.tensor, row: tl.tensor, place: Place, BITS: tl.constexpr) -> tl.tensor:
    """The codes of the matrix that starts at this row."""
    return (
        data_ptr
        + row * _in_units(place, BITS, data_ptr.dtype.element_ty.primitive_bitwidth).columns
    )


@triton.jit
def _fold(fields: tl.tensor, WIDTH: tl.constexpr, TARGET: tl.constexpr) -> tl.tensor:
    """Join neighbouring fields of `WIDTH` bits until they have `TARGET`."""
    if WIDTH < TARGET:
        even, odd = even_and_odd(fields)
        fields = _fold(even + (odd << WIDTH), 2 * WIDTH, TARGET)
    return fields


@triton.jit
def _unfold(fields: tl.tensor, WIDTH: tl.constexpr, TARGET: tl.constexpr) -> tl.tensor:
    """The inverse of `_fold`. It ignores any bits above `WIDTH`."""
    COUNT: tl.constexpr = WIDTH // TARGET
    shifts = TARGET * tl.arange(0, COUNT)[None, None, :]
    codes = (fields[:, :, None] >> shifts) & (2**TARGET - 1)
    return tl.reshape(codes, (fields.shape[0], fields.shape[1] * COUNT))


@triton.jit
def _three_of_four(
    place: Place, ROWS: tl.constexpr, PIECES: tl.constexpr, DEPTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For each piece of FP6: the unit in which it ends, or would if the fourth had one; whether
    that group is in the matrix; and its place in the group."""
    row, _ = tiles.indices(place, ROWS, 1, DEPTH)
    piece = tl.arange(0, PIECES)[None, :]
    group = place.across * (PIECES // 4 * 3) + piece // 4 * 3
    inside = (row < place.rows) & (group < place.columns)
    return row * place.columns + (group + piece % 4), inside, piece % 4


@triton.jit
def store(
    data_ptr: tl.tensor,
    codes: tl.tensor,
    place: Place,
    BITS: tl.constexpr,
    TILE: tl.constexpr,
    RUN: tl.constexpr,
    DEPTH: tl.constexpr,
    FILLED: tl.constexpr = None,
) -> None:
    """`codes` come one by one, or in words of which so many bits are `FILLED`."""
    UNIT: tl.constexpr = data_ptr.dtype.element_ty.primitive_bitwidth
    WIDTH: tl.constexpr = BITS if FILLED is None else FILLED
    place = _in_units(place, BITS, UNIT)
    if BITS != 6:
        units = _fold(codes, WIDTH, UNIT)
        tiles.write(data_ptr, units, place, TILE, max(1, RUN * BITS // UNIT), DEPTH)
    else:
        STEP: tl.constexpr = UNIT // 4
        a, b, c, d = fours(_fold(tiles.interleave_rows(codes, DEPTH), WIDTH, 3 * STEP))
        first, second, third = (
            a | b << 3 * STEP,
            b >> STEP | c << 2 * STEP,
            c >> 2 * STEP | d << STEP,
        )
        units = tl.interleave(tl.interleave(first, third), tl.interleave(second, third))
        offsets, inside, piece = _three_of_four(place, units.shape[0], units.shape[1], DEPTH)
        inside = tl.broadcast_to(piece < 3 if TILE.whole else inside & (piece < 3), units.shape)
        tl.store(data_ptr + tiles.flat(offsets), tiles.flat(units), mask=tiles.flat(inside))


@triton.jit
def store_staggered(data_ptr: tl.tensor, codes: tl.tensor, place: Place) -> None:
    """FP8 rows that start at any byte: the aligned 64-bit words of each, and its ends by the byte.

    The two overlap, with the same values.
    """
    ROWS: tl.constexpr = codes.shape[0]
    WORDS: tl.constexpr = codes.shape[1] // 8
    words = _fold(_fold(codes.to(tl.uint32), 8, 32).to(tl.uint64), 32, 64)
    row, _ = tiles.indices(place, ROWS, 1)
    left = place.across * (8 * WORDS)
    length = tl.minimum(place.columns - left, 8 * WORDS).to(tl.int32)
    starts, inside = data_ptr + left + row * place.columns, (row < place.rows) & (length > 0)

    word, lead = tl.arange(0, WORDS)[None, :], -starts.to(tl.int64).to(tl.int32) & 7
    following = tl.gather(words, tl.broadcast_to((word + 1) % WORDS, words.shape), 1)
    shift = (8 * lead).to(tl.uint64)
    pointers = (starts + lead).to(tl.pointer_type(tl.uint64)) + word
    fits = inside & (8 * word + 8 <= length - lead)
    tl.store(pointers, words >> shift | following << 1 << (63 - shift), mask=fits)

    end = tl.arange(0, 16)[None, :]
    byte = tl.maximum(tl.minimum(tl.where(end < 8, end, length - 16 + end), length - 1), 0)
    ends = tl.gather(words, tl.broadcast_to(byte >> 3, (ROWS, 16)), 1)
    ends = (ends >> (8 * (byte & 7)).to(tl.uint64)).to(tl.uint8)
    inside = tl.broadcast_to(inside, ends.shape)
    tl.store(tiles.flat(starts + byte), tiles.flat(ends), mask=tiles.flat(inside))


@triton.jit
def load(data_ptr: tl.tensor, place: Place, BITS: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """A tile of codes, and zeros outside the matrix."""
    UNIT: tl.constexpr = data_ptr.dtype.element_ty.primitive_bitwidth
    place = _in_units(place, BITS, UNIT)
    if BITS != 6:
        row, column = tiles.indices(place, TILE.rows, TILE.columns * BITS // UNIT)
        RUN: tl.constexpr = TILE.run * BITS // UNIT
        offsets = tiles.offsets(row, column, place.columns, RUN)
        inside = (row < place.rows) & (column < place.columns)
        codes = tiles.load(data_ptr + offsets, inside, TILE, RUN)
        if BITS == 4:
            codes = _unfold(codes.to(tl.int32), UNIT, BITS)
    else:
        STEP: tl.constexpr = UNIT // 4
        PIECES: tl.constexpr = TILE.columns * BITS // (3 * STEP)
        offsets, inside, piece = _three_of_four(place, TILE.rows, PIECES, 1)
        # Each piece lies in two neighbouring units, or in one, which is then loaded twice.
        low = tiles.load(data_ptr + offsets - (piece > 0).to(tl.int32), inside, TILE, 1)
        high = tiles.load(data_ptr + offsets - (piece == 3).to(tl.int32), inside, TILE, 1)
        both = high.to(tl.uint32).to(tl.uint64) << UNIT | low.to(tl.uint32).to(tl.uint64)
        codes = _unfold((both >> (-piece & 3) * STEP).to(tl.int32), 3 * STEP, BITS)
    return codes


@triton.jit
def prefetch(data_ptr: tl.tensor, place: Place, BITS: tl.constexpr, TILE: tl.constexpr) -> None:
    UNIT: tl.constexpr = data_ptr.dtype.element_ty.primitive_bitwidth
    place = _in_units(place, BITS, UNIT)
    tiles.prefetch(data_ptr, place, place.columns, TILE.columns * BITS // UNIT, TILE)

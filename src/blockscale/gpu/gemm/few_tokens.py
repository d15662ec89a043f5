"""The sums of up to 16 tokens, whose time is that of reading the weight.

The codes go from memory straight to the registers of `mma.sync`, which `tl.dot` cannot do: the loop
has no shared memory and no barrier. The warps of a program take turns along the same rows. Tensors
have the shape `[16s of rows, 8s of tokens, threads]`. In a warp, each of the 8 quads of lanes has
one of the upper 8 rows, one of the lower 8 and one token, and each lane of a quad has a chunk.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .. import ptx
from ..math import codec, pairs
from ..ptx import Several
from . import chunks, weights
from .weights import Shape, Weight

#: Words behind each token's results in shared memory, with which a warp's stores miss each other's
#: banks.
_PADDING = tl.constexpr(4)


class _Cursor(NamedTuple):
    """The addresses of a lane's next chunk and of its scales."""

    codes: tl.tensor
    scales: tl.tensor


class _Chunk(NamedTuple):
    words: Several
    scales: tl.tensor


@triton.jit
def _as_matrix(first: tl.tensor, second: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The 16 values of each quad, for the interpreter."""
    a, b = pairs.widen(first, DTYPE), pairs.widen(second, DTYPE)
    values = tl.join(tl.join(a[0], a[1]), tl.join(b[0], b[1]))
    return values.reshape(first.shape[0], first.shape[1], first.shape[2] // 32, 8, 16)


@triton.jit
def _mma(left: "Several", right: "Several", sums: "Several", DTYPE: tl.constexpr) -> "Several":
    if pairs.INTERPRETED:
        columns = tl.expand_dims(_as_matrix(right[0], right[1], DTYPE), 3)
        halves = [tl.expand_dims(_as_matrix(left[at], left[at + 2], DTYPE), 4) for at in (0, 1)]
        parts = [tl.sum(rows * columns, 5).reshape(*sums[0].shape, 2).split() for rows in halves]
        result = [sums[at] + parts[at // 2][at % 2] for at in (0, 1, 2, 3)]
    else:
        result = ptx.mma(left, right, sums, DTYPE)
    return result


@triton.jit
def _add_octet(
    upper: "Several", lower: "Several", token: "Several", sums: "Several", DTYPE: tl.constexpr
) -> "Several":
    for at in tl.static_range(0, 4, 2):
        left = upper[at], lower[at], upper[at + 1], lower[at + 1]
        sums = _mma(left, (token[at], token[at + 1]), sums, DTYPE)
    return sums


@triton.jit
def _terms(octet: "Several", GIVEN: tl.constexpr, DTYPE: tl.constexpr) -> "Several":
    """One or two octets of `DTYPE` that add up to a token's."""
    terms = (octet,)  # type: Several
    if GIVEN != DTYPE:
        wide = [pairs.widen(pair, GIVEN) for pair in octet]
        rest = [(pairs.below_bf16(pair[0]), pairs.below_bf16(pair[1])) for pair in wide]
        terms = [pairs.cut_to_bf16(*two) for two in wide], [pairs.cut_to_bf16(*two) for two in rest]
    return terms


@triton.jit
def _cursor(
    weight: Weight, row: tl.tensor, chunk: tl.tensor, shape: Shape, FORMAT: tl.constexpr
) -> _Cursor:
    row = tl.minimum(row, weight.rows - 1)  # rows past the end repeat the last, and need no mask
    block = chunk * chunks.length(FORMAT) // max(FORMAT.block_length, 1)
    codes = weight.codes_ptr + row * shape.row_bytes + 16 * chunk
    return _Cursor(codes, weight.scales_ptr + weights.scale_offset(row, block, shape, FORMAT))


@triton.jit
def _fetch(
    cursor: _Cursor,
    chunk: tl.tensor,
    depth: tl.tensor,
    shape: Shape,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[_Chunk, _Cursor]:
    """`depth` counts a row's values from this step on. Those past them are zero."""
    remaining = depth - chunk * chunks.length(FORMAT)
    in_bytes = remaining if FORMAT.element.bits == 8 else remaining + 1 >> 1
    words = chunks.load(cursor.codes, in_bytes, 16 if TILE.wide else 1, True)
    if FORMAT.block_length:
        if FORMAT.has_tensor_scale:
            scales = chunks.gather(cursor.scales, remaining + 15 >> 4, 2, 2 if TILE.wide else 1)
        elif FORMAT.has_byte_scales:
            scales = chunks.gather(cursor.scales, remaining, 1, 1)
        else:  # it multiplies the quad's sums, so a lane needs it even if its own chunk is empty
            scales = chunks.gather(cursor.scales, depth - (chunk & -4) * 16, 4, 4)
        BLOCKS: tl.constexpr = 4 * TILE.warps * chunks.length(FORMAT) // FORMAT.block_length
        step = weights.scale_step(BLOCKS, shape, FORMAT)
    else:
        scales, step = tl.full(cursor.scales.shape, 0, tl.int32), 0
    return _Chunk(words, scales), _Cursor(cursor.codes + 64 * TILE.warps, cursor.scales + step)


@triton.jit
def _add_chunks(
    upper: _Chunk,
    lower: _Chunk,
    octets: "Several",
    sums: "Several",
    GIVEN: tl.constexpr,
    FORMAT: tl.constexpr,
    ARCH: tl.constexpr,
) -> "Several":
    """The weight's octets take turns with the token's `octets`, and with the `sums`."""
    DTYPE: tl.constexpr = chunks.operand_dtype(FORMAT, GIVEN)
    upper_factors = chunks.factors(upper.scales, FORMAT, DTYPE, ARCH)
    lower_factors = chunks.factors(lower.scales, FORMAT, DTYPE, ARCH)
    for octet in tl.static_range(chunks.length(FORMAT) // 8):
        above = chunks.decode(upper.words, upper_factors, octet, FORMAT, DTYPE, ARCH)
        below = chunks.decode(lower.words, lower_factors, octet, FORMAT, DTYPE, ARCH)
        terms = _terms(chunks.in_order(octets[octet % len(octets)], FORMAT), GIVEN, DTYPE)
        total = sums[0]
        for term in tl.static_range(len(terms)):
            total = _add_octet(above, below, terms[term], total, DTYPE)
        sums = sums[1:] + (total,)  # noqa: RUF005
    return sums


@triton.jit
def _add_scaled(sums: "Several", part: "Several", upper: _Chunk, lower: _Chunk) -> "Several":
    above, below = codec.float_of(upper.scales), codec.float_of(lower.scales)
    return [tl.fma(part[at], above if at < 2 else below, sums[at]) for at in (0, 1, 2, 3)]


@triton.jit
def _shares(
    sums: "Several", thread: tl.tensor, TILE: tl.constexpr
) -> "tuple[Several, Several, tl.tensor]":
    """A lane's sums that count, where each belongs in `[tokens, rows + _PADDING]`, and which
    share of that result they are. Each warp has a share, or two if a token has four columns."""
    FOLD: tl.constexpr = len(sums)
    LINE: tl.constexpr = TILE.rows + _PADDING
    row = 16 * tl.arange(0, TILE.rows // 16)[:, None, None] + thread // 4 % 8
    share = thread // 32
    if FOLD == 1:
        token = 8 * tl.arange(0, TILE.tokens // 8)[None, :, None] + thread % 4 * 2
        first, values = token * LINE + row, sums[0]
        places = first, first + LINE, first + 8, first + LINE + 8  # type: Several
    else:
        upper, lower = sums[0][0] + sums[1][1], sums[0][2] + sums[1][3]
        token = thread % 4
        if FOLD == 4:
            upper = tl.where(thread % 2 == 0, upper, sums[2][0] + sums[3][1])
            lower = tl.where(thread % 2 == 0, lower, sums[2][2] + sums[3][3])
            token, share = token // 2, 2 * share + thread % 2
        values, places = (upper, lower), (token * LINE + row, token * LINE + row + 8)
    return values, places, share


@triton.jit
def _total(sums: "Several", thread: tl.tensor, result: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Each `result` of `[tokens, rows]`, over the warps. With `tl.sum`, every warp would get every
    result, through conflicts of banks, which at 16 tokens takes as long as the loop."""
    LINE: tl.constexpr = TILE.rows + _PADDING
    SIZE: tl.constexpr = TILE.tokens * LINE
    SHARES: tl.constexpr = TILE.warps * max(len(sums) // 2, 1)
    values, places, share = _shares(sums, thread, TILE)
    wanted = result // TILE.rows * LINE + result % TILE.rows
    total = tl.full(result.shape, 0, tl.float32)
    if pairs.INTERPRETED:
        for at in tl.static_range(len(values)):
            is_wanted = tl.ravel(places[at])[:, None] == wanted
            total += tl.sum(tl.where(is_wanted, tl.ravel(values[at])[:, None], 0), 0)
    else:
        memory = ptx.allocate_shared(4 * SHARES * SIZE)
        for at in tl.static_range(len(values)):
            ptx.store_shared(memory + 4 * (share * SIZE + places[at]), values[at])
        tl.debug_barrier()
        for each in tl.static_range(SHARES):
            total += ptx.load_shared(memory + 4 * (each * SIZE + wanted))
    return total


@triton.jit
def multiply(
    x_ptr: tl.tensor,
    weight: Weight,
    first_row: tl.tensor,
    shape: Shape,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    LENGTH: tl.constexpr = chunks.length(FORMAT)
    STEP: tl.constexpr = 4 * TILE.warps * LENGTH
    # With fewer than 8 tokens, each gets a column for each octet of a chunk, which saves loads.
    # Each octet of the weight then has sums of its own, and only its own column of them counts.
    FOLD: tl.constexpr = max(8 // TILE.tokens, 1)
    ACROSS: tl.constexpr = TILE.tokens * FOLD // 8
    thread = tl.arange(0, 32 * TILE.warps)[None, None, :]
    quad, chunk = thread // 4 % 8, thread // 32 * 4 + thread % 4
    row = first_row + (16 * tl.arange(0, TILE.rows // 16)[:, None, None] + quad)
    if ARCH >= 90 and TILE.wide and FORMAT.has_byte_scales:
        weights.prefetch_scales(weight, first_row, shape, TILE.rows, FORMAT)
    ptx.follow_previous_kernel(ARCH >= 90)

    token = (8 * tl.arange(0, ACROSS)[None, :, None] + quad) // FOLD
    token = tl.minimum(token.to(tl.int64), shape.tokens - 1)
    place = chunk * LENGTH + quad % FOLD * 8
    x_at = (x_ptr + token * shape.depth + place).to(tl.pointer_type(tl.uint8))
    upper_at = _cursor(weight, row, chunk, shape, FORMAT)
    lower_at = _cursor(weight, row + 8, chunk, shape, FORMAT)
    remaining = shape.depth.to(tl.int32)
    upper, upper_at = _fetch(upper_at, chunk, remaining, shape, FORMAT, TILE)
    lower, lower_at = _fetch(lower_at, chunk, remaining, shape, FORMAT, TILE)
    result = tl.arange(0, TILE.tokens * TILE.rows)
    out_row, out_token = first_row + result % TILE.rows, result // TILE.rows
    outer = weights.load_outer(weight, out_row, shape, FORMAT)
    zeros = ((tl.full((TILE.rows // 16, ACROSS, 32 * TILE.warps), 0, tl.float32),) * 4,) * FOLD
    sums = zeros
    while remaining > 0:
        octets = ()  # type: Several
        for start in tl.static_range(0, LENGTH // FOLD, 8):
            in_bytes = 2 * (remaining - place - (0 if TILE.wide else start))
            octets += (chunks.load(x_at + 2 * start, in_bytes, 16 if TILE.wide else 2, False),)
        x_at, remaining = x_at + 2 * STEP, remaining - STEP
        # The next chunks are on their way while these are decoded. Without the branch, ptxas
        # would move their loads behind most of that work.
        next_upper, next_lower = upper, lower
        if remaining > 0:
            next_upper, upper_at = _fetch(upper_at, chunk, remaining, shape, FORMAT, TILE)
            next_lower, lower_at = _fetch(lower_at, chunk, remaining, shape, FORMAT, TILE)
        GIVEN: tl.constexpr = x_ptr.dtype.element_ty
        if FORMAT.has_byte_scales or not FORMAT.block_length:
            sums = _add_chunks(upper, lower, octets, sums, GIVEN, FORMAT, ARCH)
        else:
            parts = _add_chunks(upper, lower, octets, zeros, GIVEN, FORMAT, ARCH)
            scaled = ()  # type: Several
            for fold in tl.static_range(FOLD):
                scaled += (_add_scaled(sums[fold], parts[fold], upper, lower),)
            sums = scaled
        upper, lower = next_upper, next_lower

    total = _total(sums, thread, result, TILE)
    weights.finish(total, outer, weight, out_row, out_token, shape, FORMAT, ARCH)

"""Copies tokens into the order in which `many_tokens` decodes a weight, and pads them with zeros.

The copy is `[steps along the depth, terms, tokens, depth of a step]`, so a tile of it is one run of
memory and needs no mask. There are two terms where bf16 stands in for fp16.
"""

import triton
import triton.language as tl

from .. import ptx
from ..math import codec, pairs

#: The most tiles whose depth may be split.
COUNTERS = tl.constexpr(512)


@triton.jit
def _in_order(values: tl.tensor, BITS: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """In memory, each lane of a quad has a chunk. `tl.dot` takes `RUN` values from each in turn."""
    TOKENS: tl.constexpr = values.shape[0]
    DEPTH: tl.constexpr = values.shape[1]
    if BITS == 4:  # pair i of an octet has its values i and i + 4
        values = values.reshape(TOKENS, DEPTH // 8, 2, 4).permute(0, 1, 3, 2)
    LENGTH: tl.constexpr = 128 // BITS
    ordered = values.reshape(TOKENS, DEPTH // (4 * LENGTH), 4, LENGTH // RUN, RUN)
    ordered = ordered.permute(0, 1, 3, 2, 4)
    return ordered.reshape(TOKENS * DEPTH)


@triton.jit
def _top_half(values: tl.tensor) -> tl.tensor:
    return (codec.bits_of(values) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)


@triton.jit
def arrange_kernel(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    tokens: tl.tensor,
    depth: tl.tensor,
    first_counter: tl.tensor,
    BITS: tl.constexpr,
    RUN: tl.constexpr,
    TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """It also clears the counters of a product that splits the depth, which so needs no state."""
    step, group = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    token = group * TILE.rows + tl.arange(0, TILE.rows)[:, None]
    along = step * TILE.columns + tl.arange(0, TILE.columns)[None, :]
    ptx.follow_previous_kernel(ARCH >= 90)
    values = tl.load(x_ptr + token * depth + along, (token < tokens) & (along < depth), 0)
    values = _in_order(values, BITS, RUN)
    SIZE: tl.constexpr = TILE.rows * TILE.columns
    groups, out_ptr = tl.num_programs(1), out_ptr + group * SIZE + tl.arange(0, SIZE)
    if x_ptr.dtype.element_ty == out_ptr.dtype.element_ty:
        tl.store(out_ptr + step * groups * SIZE, values)
    else:
        wide = codec.widen(values)
        tl.store(out_ptr + 2 * step * groups * SIZE, _top_half(wide))
        tl.store(out_ptr + (2 * step + 1) * groups * SIZE, _top_half(pairs.below_bf16(wide)))
    if parts_ptr is not None:
        tl.store(parts_ptr + first_counter + tl.arange(0, COUNTERS), 0, step + group == 0)

"""The rotary embedding of q and k in one launch: the first programs take q, and the others k.

A row of a tile is one head of one token. The heads of a token are neighbours whatever the strides,
so they find its cosines and sines in L1.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...jobs import Kernel
from ...jobs.blocks import RotationJob, Table
from ...layouts import cdiv
from .. import ptx
from ..math import codec
from ..memory.tiles import Tile
from ..runtime.launch import Launch, Pointer, bind


@dataclass(frozen=True)
class Head:
    """The fields of a `RotationJob` that are compiled in."""

    features: int
    rotated: int
    interleaved: bool
    transposed: bool


class Strided(NamedTuple):
    """A tensor in a kernel. Its strides count vectors, which proves each row aligned."""

    base: tl.tensor
    batch_stride: tl.tensor
    head_stride: tl.tensor
    position_stride: tl.tensor


def choose_tile(job: RotationJob, is_wide: bool) -> Tile:
    """A thread holds 8 pairs, which is 16 bytes from each half of a 16-bit head. Each narrow access
    takes an address, so with those it holds half as many."""
    columns = triton.next_power_of_2(max(job.rotated, job.features - job.rotated))
    size, vector = (2048, 8) if is_wide else (1024, 1)
    return Tile(max(1, size // columns), columns, warps=4, run=vector, vector=vector)


@triton.jit
def _span(
    row_ptrs: tl.tensor, inside: tl.tensor, START: tl.constexpr, COUNT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The pointers to `COUNT` features of each row, and their mask."""
    column = tl.arange(0, triton.next_power_of_2(COUNT))[None, :]
    return row_ptrs + START + column, inside & (column < COUNT)


@triton.jit
def _load(
    row_ptrs: tl.tensor, inside: tl.tensor, START: tl.constexpr, COUNT: tl.constexpr
) -> tl.tensor:
    pointers, mask = _span(row_ptrs, inside, START, COUNT)
    return codec.widen(tl.load(pointers, mask=mask))


@triton.jit
def _store(
    row_ptrs: tl.tensor,
    values: tl.tensor,
    inside: tl.tensor,
    START: tl.constexpr,
    COUNT: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    pointers, mask = _span(row_ptrs, inside, START, COUNT)
    tl.store(pointers, codec.narrow(values, row_ptrs.dtype.element_ty, ARCH), mask=mask)


@triton.jit
def _load_pairs(
    row_ptrs: tl.tensor, inside: tl.tensor, HEAD: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if HEAD.interleaved:
        both = _load(row_ptrs, inside, 0, HEAD.rotated)
        a, b = tl.split(tl.reshape(both, (both.shape[0], both.shape[1] // 2, 2)))
    else:
        a = _load(row_ptrs, inside, 0, HEAD.rotated // 2)
        b = _load(row_ptrs, inside, HEAD.rotated // 2, HEAD.rotated // 2)
    return a, b


@triton.jit
def _pointers(
    tensor: Strided,
    batch: tl.tensor,
    head: tl.tensor,
    position: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """To the first feature of each row."""
    base, batch_stride, head_stride, position_stride = tensor
    vectors = batch * batch_stride + head * head_stride + position * position_stride
    return base + (vectors * TILE.vector)[:, None]


@triton.jit
def _rotate_tile(
    x: Strided,
    out: Strided,
    cos: Strided,
    sin: Strided,
    number: tl.tensor,
    heads: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
    HEAD: tl.constexpr,
    TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    row = number * TILE.rows + tl.arange(0, TILE.rows)
    token = row // heads
    batch = token // length
    head, position, inside = row - token * heads, token - batch * length, (token < tokens)[:, None]
    x_ptrs = _pointers(x, batch, head, position, TILE)
    out_ptrs = _pointers(out, batch, head, position, TILE)
    cos_ptrs = _pointers(cos, batch, head, position, TILE)
    sin_ptrs = _pointers(sin, batch, head, position, TILE)
    ptx.follow_previous_kernel(ARCH >= 90)

    a, b = _load_pairs(x_ptrs, inside, HEAD)
    cos_a, cos_b = _load_pairs(cos_ptrs, inside, HEAD)
    sin_a, sin_b = _load_pairs(sin_ptrs, inside, HEAD)
    if HEAD.rotated < HEAD.features:
        rest = _load(x_ptrs, inside, HEAD.rotated, HEAD.features - HEAD.rotated)
        _store(out_ptrs, rest, inside, HEAD.rotated, HEAD.features - HEAD.rotated, ARCH)
    if HEAD.transposed:
        new_a = codec.product(a, cos_a, ARCH) + codec.product(b, sin_b, ARCH)
        new_b = codec.product(b, cos_b, ARCH) - codec.product(a, sin_a, ARCH)
    else:
        new_a = codec.product(a, cos_a, ARCH) - codec.product(b, sin_a, ARCH)
        new_b = codec.product(b, cos_b, ARCH) + codec.product(a, sin_b, ARCH)
    if HEAD.interleaved:
        _store(out_ptrs, tl.interleave(new_a, new_b), inside, 0, HEAD.rotated, ARCH)
    else:
        _store(out_ptrs, new_a, inside, 0, HEAD.rotated // 2, ARCH)
        _store(out_ptrs, new_b, inside, HEAD.rotated // 2, HEAD.rotated // 2, ARCH)


@triton.jit
def rotation_kernel(
    q_ptr: tl.tensor,
    q_batch_stride: tl.tensor,
    q_head_stride: tl.tensor,
    q_position_stride: tl.tensor,
    k_ptr: tl.tensor,
    k_batch_stride: tl.tensor,
    k_head_stride: tl.tensor,
    k_position_stride: tl.tensor,
    cos_ptr: tl.tensor,
    cos_batch_stride: tl.tensor,
    cos_position_stride: tl.tensor,
    sin_ptr: tl.tensor,
    sin_batch_stride: tl.tensor,
    sin_position_stride: tl.tensor,
    q_out_ptr: tl.tensor,
    q_out_batch_stride: tl.tensor,
    q_out_head_stride: tl.tensor,
    q_out_position_stride: tl.tensor,
    k_out_ptr: tl.tensor,
    k_out_batch_stride: tl.tensor,
    k_out_head_stride: tl.tensor,
    k_out_position_stride: tl.tensor,
    q_heads: tl.tensor,
    k_heads: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
    HEAD: tl.constexpr,
    TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    number, q_tiles = tl.program_id(0).to(tl.int64), tl.cdiv(tokens * q_heads, TILE.rows)
    cos = Strided(cos_ptr, cos_batch_stride, 0, cos_position_stride)
    sin = Strided(sin_ptr, sin_batch_stride, 0, sin_position_stride)
    if number < q_tiles:
        q = Strided(q_ptr, q_batch_stride, q_head_stride, q_position_stride)
        q_out = Strided(q_out_ptr, q_out_batch_stride, q_out_head_stride, q_out_position_stride)
        _rotate_tile(q, q_out, cos, sin, number, q_heads, tokens, length, HEAD, TILE, ARCH)
    else:
        k = Strided(k_ptr, k_batch_stride, k_head_stride, k_position_stride)
        k_out = Strided(k_out_ptr, k_out_batch_stride, k_out_head_stride, k_out_position_stride)
        _rotate_tile(
            k, k_out, cos, sin, number - q_tiles, k_heads, tokens, length, HEAD, TILE, ARCH
        )


def describe(job: RotationJob, arch: int, aligned: bool) -> Launch:
    def of_heads(dtype: torch.dtype, strides: tuple[int, ...]) -> tuple[Any, dict[str, int]]:
        return dtype, dict(zip(("batch", "head", "position"), strides, strict=True))

    def of_table(table: Table) -> tuple[Any, dict[str, int]]:
        return table.dtype, {"batch": table.batch_stride, "position": table.position_stride}

    tensors = {
        "q": of_heads(job.q.dtype, job.q.strides),
        "k": of_heads(job.k.dtype, job.k.strides),
        "cos": of_table(job.cos),
        "sin": of_table(job.sin),
        "q_out": of_heads(job.q.out_dtype, job.q.out_strides),
        "k_out": of_heads(job.k.out_dtype, job.k.out_strides),
    }
    aligned &= all(n % 8 == 0 for _, strides in tensors.values() for n in strides.values())
    tile = choose_tile(job, aligned and job.rotated % (8 if job.interleaved else 16) == 0)
    tokens = job.batch * job.length
    arguments: dict[str, Any] = {
        "q_heads": job.q.count,
        "k_heads": job.k.count,
        "tokens": tokens,
        "length": job.length,
        "HEAD": Head(job.features, job.rotated, job.interleaved, job.transposed),
    }
    for index, (name, (dtype, strides)) in enumerate(tensors.items()):
        arguments[f"{name}_ptr"] = Pointer(index, dtype, tile.vector > 1)
        arguments |= {f"{name}_{axis}_stride": n // tile.vector for axis, n in strides.items()}
    programs = sum(cdiv(tokens * heads.count, tile.rows) for heads in (job.q, job.k))
    return tile.launch(rotation_kernel, (programs, 1, 1), arch, arguments)


def plan_rotation(job: RotationJob, device: torch.device, arch: int) -> Kernel:
    return bind(functools.partial(describe, job, arch), device)

"""The cast: one read of a tile, and one or two results from it.

One kernel serves every format, option, direction, layout and stride. Its masks compile away when
the tiles are whole, and its accesses widen when addresses and strides allow.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...jobs import Kernel
from ...jobs.casts import AmaxJob, Blocking, QuantizeJob
from .. import ptx
from ..math import codec, hadamard, packed, philox, scaling, search
from ..math.codec import Noise
from ..memory import packing, scale_index, tiles
from ..memory.tiles import Place, Stack
from ..runtime.launch import Launch, Pointer, bind, with_scratch
from . import amax, plain_tile_rules, tile_rules
from .tile_rules import Numbers


@dataclass(frozen=True)
class Result(Blocking):
    number: int = 0
    #: For stochastic rounding: whether each of its rows starts on a counter of its own.
    rows_start_counters: bool = False


class Buffers(NamedTuple):
    """Of one result. What it lacks is `None`."""

    data_ptr: tl.tensor
    scales_ptr: tl.tensor
    outer_stride: tl.tensor
    inner_stride: tl.tensor
    tensor_scale_ptr: tl.tensor
    amax_ptr: tl.tensor


@triton.jit
def _turned(tile: tl.tensor, RESULT: tl.constexpr) -> tl.tensor:
    """From the order of the input to that of the result, or back."""
    return tl.trans(tile) if RESULT.transposed else tile


@triton.jit
def _noise(
    seed: tl.tensor, place: Place, first_row: tl.tensor, RESULT: tl.constexpr, TILE: tl.constexpr
) -> "Noise":
    """In the order of the result."""
    if RESULT.transposed:
        place = tiles.flipped(place)
    ROWS: tl.constexpr = TILE.columns if RESULT.transposed else TILE.rows
    row, run = tiles.indices(place, ROWS, TILE.rows * TILE.columns // ROWS // 8)
    if first_row is not None:
        row += first_row
    if RESULT.rows_start_counters:
        counters, fields = row * (place.columns >> 3) + run, None
    else:
        starts = row * place.columns + 8 * run
        counters, fields = starts >> 3, starts.to(tl.int32) & 7
    words, halves = philox.noise(seed, counters, fields, RESULT.number)
    return words, halves


@triton.jit
def _importance(
    importance_ptr: tl.tensor, place: Place, AXIS: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """That of each element, read like a matrix whose lines are all the same vector."""
    row, column = tiles.indices(place, TILE.rows, TILE.columns)
    position, length = (column, place.columns) if AXIS else (row, place.rows)
    return tl.broadcast_to(
        tiles.load(importance_ptr + position, position < length, TILE), TILE.size
    )


@triton.jit
def _store_data(
    data_ptr: tl.tensor,
    data: tl.tensor,
    place: Place,
    BITS: tl.constexpr,  # None: decoded values
    RESULT: tl.constexpr,
    TILE: tl.constexpr,
    FILLED: tl.constexpr = None,
) -> None:
    """`data` has the order of the result, and `place` that of the input."""
    # A longer run would spread to the load, if the transpose had the tile's own shape.
    RUN: tl.constexpr = 16 if RESULT.transposed and TILE.rows != TILE.columns else TILE.run
    DEPTH: tl.constexpr = 1 if RESULT.transposed else TILE.depth
    if RESULT.transposed:
        place = tiles.flipped(place)
    if BITS is None:
        tiles.write(data_ptr, data, place, TILE, RUN, DEPTH)
    elif TILE.staggered and RESULT.transposed:
        packing.store_staggered(data_ptr, data, place)
    else:
        packing.store(data_ptr, data, place, BITS, TILE, RUN, DEPTH, FILLED)


@triton.jit
def _encode(
    scaled: tl.tensor,
    noise: "Noise",
    RESULT: tl.constexpr,
    ELEMENT: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """A code for each element, in the order of the input."""
    if noise is not None:
        noise = _turned(noise[0], RESULT), _turned(noise[1], RESULT)
    return codec.encode(scaled, noise, ELEMENT, ARCH)


@triton.jit
def _store_codes(
    data_ptr: tl.tensor,
    scaled: tl.tensor,
    noise: "Noise",
    place: Place,
    RESULT: tl.constexpr,
    ELEMENT: tl.constexpr,
    TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    IN_WORDS: tl.constexpr = data_ptr.dtype.element_ty.primitive_bitwidth == 32
    if IN_WORDS and ARCH >= 89 and (noise is None or ELEMENT.bits == 4):
        IN_BLOCKS: tl.constexpr = RESULT.scale_rows_are_outer
        words = packed.encode(_turned(scaled, RESULT), noise, IN_BLOCKS, ELEMENT, ARCH)
        _store_data(data_ptr, words, place, ELEMENT.bits, RESULT, TILE, packed.width(ELEMENT.bits))
    else:
        codes = _turned(_encode(scaled, noise, RESULT, ELEMENT, ARCH), RESULT)
        _store_data(data_ptr, codes, place, ELEMENT.bits, RESULT, TILE)


@triton.jit
def write_result(
    tile: tl.tensor,
    place: Place,
    out: Buffers,
    scale: tl.tensor,
    seed: tl.tensor,
    RESULT: tl.constexpr,
    DTYPE: tl.constexpr,
    FORMAT: tl.constexpr,
    CAP: tl.constexpr,
    TILE: tl.constexpr,
    ARCH: tl.constexpr,
    first_row: tl.tensor = None,  # of a group, since random bits go by the row in the whole result
    importance_ptr: tl.tensor = None,
    min_amax: tl.tensor = None,
) -> None:
    """Cast an fp32 tile of `DTYPE` values, which is zero outside the matrix, and store it."""
    AXIS: tl.constexpr = RESULT.axis
    ELEMENT: tl.constexpr = FORMAT.element
    if RESULT.has_hadamard:
        tile = hadamard.forward(tile, RESULT, DTYPE, ARCH)
    maximum = None
    if out.amax_ptr is not None:
        maximum = amax.load(out.amax_ptr, place, AXIS, not FORMAT.takes_amax, TILE)
        if FORMAT.has_line_scales:
            maximum = tl.abs(maximum)
    if FORMAT.scale_rule == "search":
        importance = (
            None if importance_ptr is None else _importance(importance_ptr, place, AXIS, TILE)
        )
        scaled, scales = search.scale_tile(tile, maximum, importance, AXIS, FORMAT, CAP, ARCH)
    else:
        # With a run of 1, the two halves of a word would come from two threads.
        OF_BF16: tl.constexpr = tl.bfloat16 == DTYPE and not RESULT.has_hadamard and TILE.run > 1
        # Beside narrow loads, noise or a transform, the layout that Triton then takes may spill.
        ANY_ORDER: tl.constexpr = TILE.vector > 1 and seed is None and not RESULT.has_hadamard
        scaled, scales = scaling.scale_tile(
            tile, maximum, scale, AXIS, FORMAT, CAP, OF_BF16, ANY_ORDER, ARCH, min_amax
        )
    noise = None if seed is None else _noise(seed, place, first_row, RESULT, TILE)

    if out.scales_ptr is None:
        codes = _encode(scaled, noise, RESULT, ELEMENT, ARCH)
        whole_scale = (
            scaling.tensor_scale(maximum, FORMAT, ARCH) if FORMAT.has_tensor_scale else None
        )
        values = scaling.unscale_tile(
            codec.decode(codes, ELEMENT, ARCH), scales, whole_scale, AXIS, FORMAT, ARCH
        )
        values = hadamard.inverse(values, RESULT, ARCH) if RESULT.has_hadamard else values
        values = _turned(codec.narrow(values, DTYPE, ARCH), RESULT)
        _store_data(out.data_ptr, values, place, None, RESULT, TILE)
    else:
        _store_codes(out.data_ptr, scaled, noise, place, RESULT, ELEMENT, TILE, ARCH)
        strides = out.outer_stride, out.inner_stride
        scale_index.store(out.scales_ptr, scales, place, strides, RESULT, FORMAT, TILE)
    if out.tensor_scale_ptr is not None:
        if FORMAT.has_line_scales:
            of_lines = scaling.tensor_scale(maximum, FORMAT, ARCH)
            amax.store_lines(out.tensor_scale_ptr, of_lines, place, AXIS, TILE)
        elif tiles.is_first(place):
            tl.store(out.tensor_scale_ptr, scaling.tensor_scale(maximum, FORMAT, ARCH))


@triton.jit
def _prefetch_scalar(pointer: tl.tensor, place: Place) -> None:
    """If a scalar that every program reads has left L2, the whole first wave waits for it."""
    if pointer is not None:
        if tiles.is_first(place):
            ptx.prefetch_to_l2(pointer)


@triton.jit
def quantize_kernel(
    x_ptr: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    middle_ptr: tl.tensor,
    middle_row: tl.tensor,
    bottom_ptr: tl.tensor,
    bottom_row: tl.tensor,
    prefetch_rows: tl.tensor,
    first_data_ptr: tl.tensor,
    first_scales_ptr: tl.tensor,
    first_outer_stride: tl.tensor,
    first_inner_stride: tl.tensor,
    first_tensor_scale_ptr: tl.tensor,
    first_amax_ptr: tl.tensor,
    second_data_ptr: tl.tensor,
    second_scales_ptr: tl.tensor,
    second_outer_stride: tl.tensor,
    second_inner_stride: tl.tensor,
    second_tensor_scale_ptr: tl.tensor,
    second_amax_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    amax_out_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    skip_ptr: tl.tensor,
    importance_ptr: tl.tensor,
    min_amax_ptr: tl.tensor,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    FORMAT: tl.constexpr,
    CAP: tl.constexpr,
    TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    place = tiles.locate(rows, columns)
    stack = Stack(middle_ptr, middle_row, bottom_ptr, bottom_row)
    x_ptr = tiles.in_stack(x_ptr, stack, place.down * TILE.rows, row_stride)
    if ARCH >= 90:
        if column_stride is None:
            if place.down * TILE.rows < prefetch_rows:
                tiles.prefetch(x_ptr, place, row_stride, TILE.columns, TILE)
        _prefetch_scalar(first_amax_ptr, place)
        _prefetch_scalar(second_amax_ptr, place)
        _prefetch_scalar(seed_ptr, place)
    ptx.follow_previous_kernel(ARCH >= 90)
    if skip_ptr is not None:
        if tl.load(skip_ptr) != 0:
            return

    DTYPE: tl.constexpr = x_ptr.dtype.element_ty
    scale = None if scale_ptr is None else tl.load(scale_ptr)
    seed = None if seed_ptr is None else tl.load(seed_ptr)
    min_amax = None if min_amax_ptr is None else tl.load(min_amax_ptr)
    tile = tiles.read(x_ptr, place, row_stride, column_stride, TILE)
    first = Buffers(
        first_data_ptr, first_scales_ptr, first_outer_stride, first_inner_stride,
        first_tensor_scale_ptr, first_amax_ptr,
    )  # fmt: skip
    write_result(
        tile, place, first, scale, seed, FIRST, DTYPE, FORMAT, CAP, TILE, ARCH,
        importance_ptr=importance_ptr, min_amax=min_amax,
    )  # fmt: skip
    if SECOND is not None:
        second = Buffers(
            second_data_ptr, second_scales_ptr, second_outer_stride, second_inner_stride,
            second_tensor_scale_ptr, second_amax_ptr,
        )  # fmt: skip
        write_result(
            tile, place, second, scale, seed, SECOND, DTYPE, FORMAT, CAP, TILE, ARCH,
            min_amax=min_amax,
        )  # fmt: skip
    if amax_out_ptr is not None:
        amax.raise_to(amax_out_ptr, tile, place, 1, False, TILE, ARCH)


def optional(index: int | None, dtype: Any = torch.float32, wide: bool = False) -> Pointer | None:
    """The pointer to a tensor that the job may lack."""
    return None if index is None else Pointer(index, dtype, wide)


def _buffers(job: QuantizeJob, number: int, length: int, aligned: bool) -> dict[str, Any]:
    """The fields of `Buffers`, for a result whose rows have `length` elements."""
    result, index = job.results[number], 1 + number * job.buffer_count
    fields: dict[str, Any] = {"amax_ptr": optional(job.amax_place(number))}
    if result.layout is None:
        return fields | {"data_ptr": Pointer(index, job.dtype, aligned)}
    fields["data_ptr"] = packing.pointer(index, job.format.element, length, aligned)
    fields["tensor_scale_ptr"] = optional(index + 2 if job.format.has_tensor_scale else None)
    return fields | scale_index.arguments(index + 1, job.format, result, job.scale_strides[number])


def describe(job: QuantizeJob, arch: int, aligned: bool) -> list[Launch]:
    job = tile_rules.oriented(job, aligned)
    parts = tile_rules.results_by_launch(job, arch, aligned)
    return [_describe(job, numbers, arch, aligned) for numbers in parts]


def _describe(job: QuantizeJob, numbers: Numbers, arch: int, aligned: bool) -> Launch:
    """The launch that writes the results of these `numbers`."""
    part = job.with_results(numbers)
    tile = plain_tile_rules.choose(part, arch, aligned)
    if job.format.is_one_block_a_line and job.lacks_maxima:
        assert part.is_along_rows and tile.columns >= job.columns, "a tile must hold whole blocks"
    tile, grid = tiles.cover(tile, job.rows, job.columns, part)
    arguments = tiles.input_arguments(part, aligned) | result_arguments(job, numbers, aligned)
    assert not any(start % tile.rows for start in job.starts), "a tile must lie in one matrix"
    arguments |= tiles.stack_arguments(job, job.options_end, aligned)
    arguments |= option_arguments(job) | {"prefetch_rows": tile_rules.prefetch_rows(part, tile)}
    arguments["importance_ptr"] = optional(job.places.importance)
    arguments["min_amax_ptr"] = optional(job.places.min_amax)
    return tile.launch(quantize_kernel, grid, arch, arguments)


def option_arguments(job: QuantizeJob) -> dict[str, Any]:
    """The options that `result_arguments` leaves out, since the fused kernel does not take them."""
    return {
        "seed_ptr": optional(job.places.seed, torch.int64),
        "skip_ptr": optional(job.places.skip, job.options.skip),
    }


def result_arguments(job: QuantizeJob, numbers: Numbers, aligned: bool) -> dict[str, Any]:
    """What a kernel needs to call `write_result` for the results of these `numbers`."""
    has_cap = job.format.search_steps or not job.format.has_byte_scales
    arguments: dict[str, Any] = {
        "scale_ptr": optional(job.places.scale),
        "amax_out_ptr": optional(job.places.amax_out, torch.int32),
        "FORMAT": job.format,
        "CAP": job.format.scale_cap(job.dtype) if has_cap else None,
    }
    for name, number in zip(("first", "second"), numbers, strict=False):
        result = job.results[number]
        length = job.rows if result.transposed else job.columns
        stored = Result(**vars(result))
        if job.stochastic:
            stored = replace(stored, number=number, rows_start_counters=length % 8 == 0)
        arguments[name.upper()] = stored
        buffers = _buffers(job, number, length, aligned)
        arguments |= {f"{name}_{field}": value for field, value in buffers.items()}
    return arguments


def plan_quantize(job: QuantizeJob, device: torch.device, arch: int) -> Kernel:
    return bind(functools.partial(describe, job, arch), device)


def plan_after_amax(first: AmaxJob, job: QuantizeJob, device: torch.device, arch: int) -> Kernel:
    """The pass for the tensor's maximum and the cast, as one kernel, which saves host time."""
    cast = job.with_maxima()

    def launches(aligned: bool) -> list[Launch]:
        search = amax.describe(first, arch, aligned, out=cast.options_end - 1)
        return search + describe(cast, arch, aligned)

    assert job.options.maxima_out or not job.starts, "scratch would follow the stack's tensors"
    return with_scratch(bind(launches, device), [] if job.options.maxima_out else [1], device)

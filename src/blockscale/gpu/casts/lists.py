"""The cast of a list: the plain one, on the matrix that a table names.

Matrices share a launch if they can share its code: one dtype, one order in memory, and sizes and
addresses that allow accesses of one width. A model's weights usually do. The Hadamard transform
and stochastic rounding do not come here.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from ...jobs import Addresses, Kernel
from ...jobs.casts import Blocking, QuantizeJob, QuantizeListJob
from ...layouts import cdiv, round_up
from .. import ptx
from ..memory import tiles
from ..memory.tiles import Place, Tile
from ..runtime import tables
from ..runtime.launch import Hinted, Launch, Pointer, with_scratch
from . import amax, quantize, tile_rules
from .quantize import Buffers, write_result
from .tile_rules import Numbers

#: A row of the table has the input's address, three buffers for each result, the matrix's sizes,
#: and for each result its scales' two strides and the index of its first maximum.
_ROWS, _COLUMNS, _ROW_STRIDE, _COLUMN_STRIDE, _ACROSS, _ITEM, _RESULTS = map(
    tl.constexpr, range(7, 14)
)
_FIELDS = tl.constexpr(19)


@dataclass(frozen=True)
class Access:
    """What a plain cast's kernel knows from the types and the hints of its arguments."""

    dtype: torch.dtype
    #: Of the sizes and strides that accesses step by. If it is not 1, addresses are aligned.
    multiple: int
    is_strided: bool
    #: Whether packed codes move in 32-bit words.
    in_words: bool

    @property
    def element_type(self) -> Any:
        return getattr(tl, str(self.dtype).removeprefix("torch."))


class Matrix(NamedTuple):
    row_ptr: tl.tensor
    x_ptr: tl.tensor
    row_stride: tl.tensor
    place: Place


@triton.jit
def _find(
    table_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    prefetched: tl.tensor,
    ACCESS: tl.constexpr,
    TRANSPOSES: tl.constexpr,
    TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> Matrix:
    """This program's matrix, once it may be read. The first programs prefetch their tiles."""
    row_ptr, number = tables.find(table_ptr, owners_ptr, _FIELDS)
    x_ptr = tables.pointer(tl.load(row_ptr), ACCESS.element_type, ACCESS.multiple > 1)
    MULTIPLE: tl.constexpr = ACCESS.multiple
    rows = tl.multiple_of(tl.load(row_ptr + _ROWS), MULTIPLE if TRANSPOSES else 1)
    columns = tl.multiple_of(tl.load(row_ptr + _COLUMNS), MULTIPLE)
    row_stride = tl.multiple_of(tl.load(row_ptr + _ROW_STRIDE), MULTIPLE)
    across = tl.load(row_ptr + _ACROSS).to(tl.uint32)
    down = number.to(tl.uint32) // across
    place = Place(down.to(tl.int64), (number - down * across).to(tl.int64), rows, columns)
    if ARCH >= 90 and not ACCESS.is_strided:
        if (tl.program_id(0) < prefetched) & (rows > 0) & (columns > 0):
            tiles.prefetch(x_ptr, place, row_stride, TILE.columns, TILE)
    ptx.follow_previous_kernel(ARCH >= 90)
    return Matrix(row_ptr, x_ptr, row_stride, place)


@triton.jit
def _read(matrix: Matrix, ACCESS: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    column_stride = tl.load(matrix.row_ptr + _COLUMN_STRIDE) if ACCESS.is_strided else None
    return tiles.read(matrix.x_ptr, matrix.place, matrix.row_stride, column_stride, TILE)


@triton.jit
def _write(
    tile: tl.tensor,
    matrix: Matrix,
    amax_ptr: tl.tensor,
    scale: tl.tensor,
    NUMBER: tl.constexpr,
    RESULT: tl.constexpr,
    ACCESS: tl.constexpr,
    FORMAT: tl.constexpr,
    CAP: tl.constexpr,
    TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    buffers, fields = matrix.row_ptr + 1 + 3 * NUMBER, matrix.row_ptr + _RESULTS + 3 * NUMBER
    BYTES: tl.constexpr = FORMAT.has_byte_scales
    UNIT: tl.constexpr = tl.int32 if ACCESS.in_words else tl.uint8
    out = Buffers(
        tables.pointer(tl.load(buffers), UNIT, ACCESS.multiple > 1),
        tables.pointer(tl.load(buffers + 1), tl.uint8 if BYTES else tl.float32, False),
        None if BYTES and not RESULT.scale_rows_are_outer else tl.load(fields),
        None if BYTES and RESULT.scale_rows_are_outer else tl.load(fields + 1),
        tables.pointer(tl.load(buffers + 2), tl.float32, False)
        if FORMAT.has_tensor_scale
        else None,
        None if amax_ptr is None else amax_ptr + tl.load(fields + 2),
    )
    DTYPE: tl.constexpr = ACCESS.element_type
    write_result(tile, matrix.place, out, scale, None, RESULT, DTYPE, FORMAT, CAP, TILE, ARCH)


@triton.jit
def list_quantize_kernel(
    table_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    prefetched: tl.tensor,
    first_amax_ptr: tl.tensor,
    second_amax_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    amax_out_ptr: tl.tensor,
    skip_ptr: tl.tensor,
    ACCESS: tl.constexpr,
    TRANSPOSES: tl.constexpr,
    NUMBER: tl.constexpr,  # of the first result, among the job's
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    FORMAT: tl.constexpr,
    CAP: tl.constexpr,
    TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    matrix = _find(table_ptr, owners_ptr, prefetched, ACCESS, TRANSPOSES, TILE, ARCH)
    if skip_ptr is not None:
        if tl.load(skip_ptr) != 0:
            return
    item = tl.load(matrix.row_ptr + _ITEM)
    scale = None if scale_ptr is None else tl.load(scale_ptr + item)
    tile = _read(matrix, ACCESS, TILE)
    _write(tile, matrix, first_amax_ptr, scale, NUMBER, FIRST, ACCESS, FORMAT, CAP, TILE, ARCH)
    if SECOND is not None:
        _write(tile, matrix, second_amax_ptr, scale, 1, SECOND, ACCESS, FORMAT, CAP, TILE, ARCH)
    if amax_out_ptr is not None:
        amax.raise_to(amax_out_ptr + item, tile, matrix.place, 1, False, TILE, ARCH)


@triton.jit
def list_amax_kernel(
    table_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    prefetched: tl.tensor,
    maxima_ptr: tl.tensor,
    ACCESS: tl.constexpr,
    NUMBER: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    PER_LINE: tl.constexpr,
    TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    matrix = _find(table_ptr, owners_ptr, prefetched, ACCESS, False, TILE, ARCH)
    DTYPE: tl.constexpr = ACCESS.element_type
    tile, starts = _read(matrix, ACCESS, TILE), matrix.row_ptr + _RESULTS + 2
    first_ptr = maxima_ptr + tl.load(starts + 3 * NUMBER)
    amax.raise_result(first_ptr, tile, matrix.place, FIRST, PER_LINE, DTYPE, TILE, ARCH)
    if SECOND is not None:
        second_ptr = maxima_ptr + tl.load(starts + 3)
        amax.raise_result(second_ptr, tile, matrix.place, SECOND, PER_LINE, DTYPE, TILE, ARCH)


def _access(job: QuantizeJob, aligned: bool) -> Access:
    is_strided = job.column_stride != 1
    sizes = job.columns | job.row_stride | (job.rows if job.transposes else 0)
    multiple = Hinted(sizes).multiple_of if aligned and not is_strided else 1
    element = job.format.element
    in_words = element.bits < 8 and multiple % (4 * element.group) == 0
    return Access(job.dtype, multiple, is_strided, in_words)


def choose_tile(job: QuantizeJob, arch: int, aligned: bool) -> Tile:
    """On an H100 the plain cast's tile for columns takes a tenth longer here than this one."""
    tile = tile_rules.choose(job, arch, aligned)
    if tile.size == (64, 128) and len(job.results) == 1 and job.format.block_length != 128:
        return replace(tile, rows=128, columns=64)
    return tile


class Batch(NamedTuple):
    """Launches on one table. The items that they leave to others have no programs."""

    launches: list[Launch]
    programs: list[int]
    fields: list[list[int]]
    #: How many maxima they need room for, after the job's tensors.
    maxima: int | None


def describe(job: QuantizeListJob, arch: int, aligned: Sequence[bool]) -> list[Batch]:
    """`aligned` tells for each item whether its input and its codes are."""
    kinds: dict[Any, dict[int, QuantizeJob]] = defaultdict(dict)
    for index, item in enumerate(job.items):
        item = item.in_memory_order()
        kinds[_access(item, aligned[index]), item.results][index] = item
    batches = []
    for (access, _), items in kinds.items():
        # The tile suits the largest, as if its sizes were no rounder than those of the others.
        largest = max(items.values(), key=lambda item: item.rows * item.columns)
        rows, columns = (
            round_up(n, 16) + access.multiple % 16 for n in (largest.rows, largest.columns)
        )
        model = replace(largest, rows=rows, columns=columns, row_stride=columns)
        # Rows of different lengths share no tile that holds whole rows, so they need the pass too.
        model = model.with_maxima() if model.lacks_maxima else model
        parts = tile_rules.results_by_launch(model, arch, access.multiple > 1)
        # Narrow accesses leave a pair no registers for the table's fields.
        if access.multiple == 1 or not (model.format.element.bits == 8 or access.in_words):
            parts = [(number,) for number in range(len(model.results))]
        for numbers in parts:
            batches.append(_batch(job, items, model, numbers, access, arch))
    return batches


def _batch(
    job: QuantizeListJob,
    items: dict[int, QuantizeJob],
    model: QuantizeJob,
    numbers: Numbers,
    access: Access,
    arch: int,
) -> Batch:
    part = model.with_results(numbers)
    tile, format = choose_tile(part, arch, access.multiple > 1), model.format
    finds_maxima, per_line = job.items[0].lacks_maxima, format.is_one_block_a_line
    programs, fields = [0] * len(job.items), [[0] * 12] * len(job.items)
    whole, maxima = True, 0
    for index, item in items.items():
        if item.is_empty and format.block_length and not format.has_tensor_scale:
            continue  # any other still has a scale
        covered, grid = tiles.cover(tile, max(1, item.rows), max(1, item.columns), part)
        whole &= covered.whole and not item.is_empty
        programs[index] = grid[0] * grid[1] * grid[2]
        row = [item.rows, item.columns, item.row_stride, item.column_stride, grid[0], index]
        row += [0] * 6
        start = index
        for number, result in zip(numbers, part.results, strict=True):
            if finds_maxima and (per_line or number == numbers[0]):
                start, maxima = maxima, maxima + (row[1 - result.axis] if per_line else 1)
            row[6 + 3 * number : 9 + 3 * number] = *item.scale_strides[number], start
        fields[index] = row

    tile, total = replace(tile, whole=whole), sum(programs)
    launches = [_describe_cast(model, numbers, access, tile, total, arch)]
    if finds_maxima:
        launches[:0] = _describe_pass(launches[0], maxima, per_line, arch)
    return Batch(launches, programs, fields, maxima if finds_maxima else None)


def _describe_cast(
    model: QuantizeJob, numbers: Numbers, access: Access, tile: Tile, programs: int, arch: int
) -> Launch:
    plain = quantize.result_arguments(model, numbers, access.multiple > 1)
    plain |= quantize.option_arguments(model)
    arguments = {name: plain.get(name) for name in list_quantize_kernel.arg_names}
    shift = tables.FIRST_DIRECT - model.options_start  # here the options follow the table
    for name, value in arguments.items():
        if isinstance(value, Pointer):
            arguments[name] = value._replace(index=value.index + shift)
    # As many programs prefetch as would for one matrix of all the tiles.
    stacked = replace(model.with_results(numbers), rows=programs * tile.rows, columns=tile.columns)
    arguments |= tables.ARGUMENTS | {
        "prefetched": cdiv(tile_rules.prefetch_rows(stacked, tile), tile.rows),
        "ACCESS": access,
        "TRANSPOSES": stacked.transposes,
        "NUMBER": numbers[0],
    }
    return tile.launch(list_quantize_kernel, (programs, 1, 1), arch, arguments)


def _describe_pass(cast: Launch, maxima: int, per_line: bool, arch: int) -> list[Launch]:
    """The same tiles find the maxima."""
    index = cast.arguments["first_amax_ptr"].index
    arguments = {name: cast.arguments.get(name) for name in list_amax_kernel.arg_names}
    first, second = (
        result and Blocking(result.axis, None)
        for result in (arguments["FIRST"], arguments["SECOND"] if per_line else None)
    )
    arguments |= {
        "prefetched": cast.grid[0],
        "maxima_ptr": Pointer(index, torch.int32),
        "FIRST": first,
        "SECOND": second,
        "PER_LINE": per_line,
    }
    find = replace(cast, function=list_amax_kernel, arguments=arguments, registers=None)
    return [amax.describe_clear(index, maxima, arch), find]


def plan_quantize_list(job: QuantizeListJob, device: torch.device, arch: int) -> Kernel:
    first, count = job.items[0], len(job.items)
    buffers = [True, True, first.format.has_tensor_scale]
    roles = [True, *buffers, *(buffers if len(first.results) > 1 else [False] * 3)]
    wide = [0, *(1 + first.buffer_count * number for number in range(len(first.results)))]

    def bound(batch: Batch) -> Kernel:
        launch = tables.bind_list(
            lambda _: batch.launches, roles, batch.programs, batch.fields, device
        )
        return with_scratch(launch, [] if batch.maxima is None else [batch.maxima], device)

    @functools.lru_cache(8)
    def kernels(unaligned: bytes) -> list[Kernel]:
        batches = describe(job, arch, [not flag for flag in unaligned])
        return [bound(batch) for batch in batches if any(batch.programs)]

    def kernel(tensors: Sequence[torch.Tensor], addresses: Addresses) -> None:
        low = np.array(addresses[: count * sum(roles)], np.int64).reshape(-1, count)[wide] & 15
        for launch in kernels(low.any(0).tobytes()):
            launch(tensors, addresses)

    return kernel

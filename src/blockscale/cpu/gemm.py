"""Plain tokens times a packed weight, which is decoded in registers and never written.

The matrix is the weight, and a panel is some of its rows, whole. So one thread adds up each sum, in
an order that depends neither on the threads nor on the other tokens.
"""

import torch

from ..formats import Element
from ..jobs import Kernel
from ..jobs.gemm import PackedJob
from ..layouts import round_up
from .math import codec, scaling, weights
from .runtime.operands import HERE, NEXT, STAGED, Address, Panel, Rows, Window
from .runtime.program import Program, Shape
from .simd import memory, target
from .simd.control import Count, Variable, for_chunks, for_vectors, repeat, when
from .simd.vector import LANES, Value, join
from .steps import buffers
from .steps.blocks import AlongRows, Table
from .steps.scale_index import Scales

# The constants and rules were timed on a Zen 5 EPYC, for weights from 1536x576 to 14336x4096.
#: The tokens that share one decode of a vector.
_TOKENS = 4
#: The elements of a panel. With their factors, they stay in the second-level cache.
_AREA = 1 << 16
#: The time for an element's decode, or for its product with one token, as a share of a cast's. A
#: second thread then starts at 2048x2048 for one token, from where it gains.
_COST = 1 / 8


def most_tokens(dtype: torch.dtype, elements: int) -> int:
    """Above so many, a decode of a weight of so many `elements` and torch's GEMM are faster."""
    if dtype != torch.bfloat16 or not target.multiplies_bf16():
        return 256  # the kernel is still ahead, but each thread holds all tokens in fp32
    # From 32 MiB, glibc maps new pages for each decoded weight, which makes it five times as slow.
    return 16 if elements < 1 << 24 else 80


def _tile() -> tuple[int, int]:
    """The rows that are multiplied at once, and the lanes of each sum: half of the registers."""
    return (4, 16) if target.has_avx512() else (2, 8)


def widen_tokens(
    dtype: torch.dtype, bits: int, *, panel: Panel, tokens: Value, x: Rows, wide: Rows
) -> None:
    """To fp32, in the order in which codes of so many `bits` are decoded."""

    def each_vector(token: Value, column: Value, count: Count) -> None:
        values = codec.widen(x.load(token, column, codec.width(dtype), count), dtype)
        wide.store(token, column, values.pick(weights.order(bits)).as_bits())

    panel._replace(rows=tokens).for_each_vector(each_vector)


def find_factors(
    scale_type: str,
    length: int,
    *,
    panel: Panel,
    scales: Scales,
    tensor_scale: Value | None,
    table: Table,
) -> None:
    """Fill the first array of `table` with the factor of each block."""
    size = 4 if scale_type == "fp32" else 1
    factors, stored = table.arrays(32, 8 * size)
    blocks = AlongRows(panel, panel.rows.like(0), panel.rows, length, square=False)
    outer_scale = tensor_scale and memory.load_scalar(tensor_scale, 32).as_float()

    def convert(source: Value) -> None:
        def each_vector(entry: Value, count: Count) -> None:
            address = source + entry * size
            memory.prefetch(address + blocks.entries * size, 1)
            raw = memory.load(address, 8 * size, count)
            factors.store(entry, scaling.decoding_factor(raw, scale_type, outer_scale))

        for_vectors(blocks.entries, each_vector)

    def gather() -> None:
        blocks.for_scales(scales, size, lambda e, at, n: memory.copy(stored.at(e), at, n * size))

    # A checkpoint's scales lie just as the entries do, and are read in place.
    is_dense = scales.inner_4.equals(4 * size) & scales.outer_1.equals(blocks.pitch * size)
    is_dense &= blocks.pitch.equals(blocks.blocks)
    when(is_dense.equals(0), gather)
    convert(stored.address.where(is_dense, scales.at(panel.row, panel.row.like(0))))


def multiply(
    element: Element,
    length: int,
    tokens: int,
    *,
    panel: Panel,
    data: Rows,
    ahead: Rows,
    table: Table,
    wide: Rows,
    sums: Rows,
    first: Value,
    tiles: Value,
) -> None:
    """The sums of so many `tiles` of `tokens` each, from the token `first` on."""
    height, lanes = _tile()
    (factors,), zero = table.arrays(32), panel.rows.like(0)
    blocks = AlongRows(panel, zero, panel.rows, length, square=False)
    order, vector_bytes = weights.order(element.bits), LANES * element.bits // 8

    def decode(row: Value, column: Value, count: Count) -> Value:
        used = count and codec.packed_bytes(element, count)
        packed = memory.load(data.at(row, column, element.bits), 8, used, vector_bytes)
        factor = blocks.lanes(factors, row, column).pick(order).as_float()
        values = weights.decode(packed, element) * factor
        if count is None:
            return values
        count = count.resize(32)  # past the end, a factor may be anything
        return values.where(count.constants(order) >= count, 0.0)

    def each_tile(token: Value, top: Value) -> None:
        # A tile that would pass the panel's end repeats the last row.
        rows = [(top + i).minimum(panel.rows - 1) for i in range(height)]
        zeros = zero.resize(32).spread(lanes).as_float()
        totals = [[Variable(zeros) for _ in rows] for _ in range(tokens)]
        upcoming = ahead.at(top, zero, element.bits)

        def each_vector(column: Value, count: Count) -> None:
            memory.prefetch(
                upcoming + (column >> 3) * (element.bits * height), vector_bytes * height
            )
            inputs = [wide.load(token + i, column, 32).as_float() for i in range(tokens)]
            for i, row in enumerate(rows):
                values = decode(row, column, count).split(lanes)
                for x, of_token in zip(inputs, totals, strict=True):
                    for a, b in zip(x.split(lanes), values, strict=True):
                        of_token[i].set(a.multiply_add(b, of_token[i].get()))

        for_vectors(panel.columns, each_vector)
        for i, of_token in enumerate(totals):
            total = join([variable.get() for variable in of_token])
            while total.lanes > height:
                total = total.pick(range(0, total.lanes, 2)) + total.pick(range(1, total.lanes, 2))
            sums.store(token + i, top, total.as_bits())

    def each_token_tile(tile: Value) -> None:
        for_chunks(panel.rows, height, lambda top, _: each_tile(first + tile * tokens, top))

    repeat(tiles, each_token_tile)


def write_sums(
    bias_dtype: torch.dtype | None,
    dtype: torch.dtype,
    *,
    panel: Panel,
    tokens: Value,
    sums: Rows,
    bias: Value | None,
    y: Rows,
) -> None:
    def each_vector(token: Value, row: Value, count: Count) -> None:
        values, feature = sums.load(token, row, 32, count).as_float(), panel.row + row
        if bias is not None and bias_dtype is not None:
            raw = memory.load(bias + feature * bias_dtype.itemsize, codec.width(bias_dtype), count)
            values += codec.widen(raw, bias_dtype)
        y.store(token, feature, codec.narrow(values, dtype), count)

    panel._replace(rows=tokens, columns=panel.rows).for_each_vector(each_vector)


def _matrix(number: int, columns: int, dtype: torch.dtype) -> Window:
    """All of the job's tensor `number`, whatever the panel."""
    return Window(Address.of_tensor(number), STAGED, columns * dtype.itemsize, codec.width(dtype))


def plan_packed(job: PackedJob) -> Kernel:
    format, layout, features, scale_strides = job.weight
    element, length, tokens = format.element, format.block_length, job.tokens
    matrix = Shape(features, job.depth)
    program = Program(matrix, Shape(round_up(_AREA // job.depth + 1, 16), job.depth))
    data, scales, tensor_scale = buffers.in_tensors(
        format, 1, HERE, matrix, 1, layout, scale_strides
    )
    after_weight = 3 + format.has_tensor_scale
    bias = None if job.bias_dtype is None else Address.of_tensor(after_weight)
    x = _matrix(0, job.depth, job.input_dtype)
    y = _matrix(after_weight + (bias is not None), features, job.dtype)
    wide = program.stage(Shape(tokens, job.depth), 32)
    sums = program.stage(Shape(tokens, program.panel.rows), 32)
    table = Table.reserve(program, program.panel, 1, 2)

    program.prepare(
        widen_tokens, job.input_dtype, element.bits, panel=HERE, tokens=tokens, x=x, wide=wide
    )
    program.add(
        find_factors,
        *(format.scale_type, length),
        panel=HERE,
        scales=scales,
        tensor_scale=tensor_scale,
        table=table,
    )
    tiles, left = divmod(tokens, _TOKENS)
    for size, first, count in (_TOKENS, 0, tiles), (left, tokens - left, 1):
        if size and count:
            program.add(
                multiply,
                *(element, length, size),
                panel=HERE,
                data=data,
                ahead=data._replace(place=NEXT),
                table=table,
                wide=wide,
                sums=sums,
                first=first,
                tiles=count,
            )
    program.add(
        write_sums, job.bias_dtype, job.dtype, panel=HERE, tokens=tokens, sums=sums, bias=bias, y=y
    )
    return program.finish(cost=(1 + tokens) * _COST)

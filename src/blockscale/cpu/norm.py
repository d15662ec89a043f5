"""The RMS norm of a matrix. A panel is some of its rows, whole, so one thread adds up each sum."""

import torch

from ..jobs import Kernel
from ..jobs.casts import FusedJob
from .math import codec
from .runtime import subnormals
from .runtime.operands import HERE, Address, Panel, Rows, Window
from .runtime.program import Program, Shape
from .simd import memory
from .simd.control import Count, Variable, for_vectors, repeat
from .simd.vector import Value

#: The elements of a panel. It only sets how finely threads divide the rows.
_AREA = 1 << 14


def normalize(
    dtype: torch.dtype,
    weight_dtype: torch.dtype | None,
    *,
    panel: Panel,
    x: Rows,
    weight: Value | None,
    eps_bits: Value,
    y: Rows,
    rstd: Value,
) -> None:
    eps = eps_bits.resize(32).as_float()

    def each_row(row: Value) -> None:
        def load(column: Value, count: Count) -> Value:
            return codec.widen(x.load(row, column, codec.width(dtype), count), dtype)

        def add_squares(column: Value, count: Count) -> None:
            values = load(column, count)
            squares.set(squares.get() + values * values)

        def scale(column: Value, count: Count) -> None:
            values = load(column, count) * factor
            if weight is not None and weight_dtype is not None:
                address = weight + column * weight_dtype.itemsize
                raw = memory.load(address, codec.width(weight_dtype), count)
                values *= codec.widen(raw, weight_dtype)
            y.store(row, column, codec.narrow(values, dtype), count)

        squares = Variable(eps.like(0.0).spread())
        for_vectors(panel.columns, add_squares)
        factor = 1.0 / (squares.get().sum() / panel.columns.int_to_float() + eps).sqrt()
        memory.store(rstd + (panel.row + row) * 4, factor.as_bits())
        for_vectors(panel.columns, scale)

    repeat(panel.rows, each_row)


def plan_norm(job: FusedJob) -> Kernel:
    """For an RMS norm that writes its values and `rstd`, and nothing else."""
    x, weight = job.inputs.x, job.inputs.weight
    size, bits, y = x.dtype.itemsize, codec.width(x.dtype), 1 if weight is None else 2
    program = Program(Shape(job.rows, job.columns), Shape(_AREA // job.columns + 1, job.columns))
    program.add(
        normalize,
        *(x.dtype, None if weight is None else weight.dtype),
        panel=HERE,
        x=Window(Address.of_tensor(0), HERE, x.stride * size, bits),
        weight=None if weight is None else Address.of_tensor(1),
        eps_bits=subnormals.keep(_fp32_bits, job.function.eps),
        y=Window(Address.of_tensor(y), HERE, job.columns * size, bits),
        rstd=Address.of_tensor(y + 1),
    )
    return program.finish()


def _fp32_bits(number: float) -> int:
    """`codec.bits_of` raises for a number that rounds to Inf."""
    return codec.INF if number > torch.finfo(torch.float32).max else codec.bits_of(number)

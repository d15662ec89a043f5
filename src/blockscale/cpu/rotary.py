"""The rotary embedding. A row of the matrix is one token, with all its heads of q and of k.

Products and sums round one by one, as the reference's do, so the results have its bits.
"""

from typing import Any, NamedTuple

import torch

from ..jobs import Kernel
from ..jobs.blocks import RotationJob
from .math import codec
from .runtime.operands import HERE, Address, Panel, Rows
from .runtime.program import Program, Shape
from .simd.control import Count, for_vectors, repeat
from .simd.vector import LANES, Value

#: The elements of a panel. Its tables stay in cache from q's step to k's.
_AREA = 1 << 14


class Tokens(NamedTuple):
    """A tensor `[batch, heads, length, features]`, with its strides in bytes."""

    address: Any
    batch_bytes: Any
    head_bytes: Any
    position_bytes: Any

    def heads(self, batch: Value, position: Value) -> Rows:
        start = self.address + batch * self.batch_bytes + position * self.position_bytes
        return Rows(start, self.head_bytes)


def rotate(
    dtype: torch.dtype,
    table_dtype: torch.dtype,
    out_dtype: torch.dtype,
    interleaved: bool,
    transposed: bool,
    *,
    panel: Panel,
    length: Value,
    heads: Value,
    features: Value,
    rotated: Value,
    x: Tokens,
    cos: Tokens,
    sin: Tokens,
    out: Tokens,
) -> None:
    half = rotated >> 1

    def each_head(batch: Value, position: Value, head: Value) -> None:
        def load(tensor: Tokens, dtype: torch.dtype, column: Value, count: Count) -> Value:
            raw = tensor.heads(batch, position).load(head, column, codec.width(dtype), count)
            return codec.widen(raw, dtype)

        def operands(column: Value, count: Count) -> list[Value]:
            typed = (x, dtype), (cos, table_dtype), (sin, table_dtype)
            return [load(*each, column, count) for each in typed]

        def store(column: Value, values: Value, count: Count) -> None:
            out.heads(batch, position).store(head, column, codec.narrow(values, out_dtype), count)

        def turn_halves(column: Value, count: Count) -> None:
            a, cos_a, sin_a = operands(column, count)
            b, cos_b, sin_b = operands(column + half, count)
            b_to_a, a_to_b = (sin_b, sin_a * -1.0) if transposed else (sin_a * -1.0, sin_b)
            store(column, a * cos_a + b * b_to_a, count)
            store(column + half, b * cos_b + a * a_to_b, count)

        def turn_neighbours(column: Value, count: Count) -> None:
            values, cosines, sines = operands(column, count)
            sines *= sines.constants([-1.0, 1.0] * (LANES // 2))
            crossed = values.partners(1) * (sines.partners(1) if transposed else sines)
            store(column, values * cosines + crossed, count)

        def copy(column: Value, count: Count) -> None:
            store(rotated + column, load(x, dtype, rotated + column, count), count)

        if interleaved:
            for_vectors(rotated, turn_neighbours)
        else:
            for_vectors(half, turn_halves)
        for_vectors(features - rotated, copy)

    def each_token(row: Value) -> None:
        token = panel.row + row
        batch = token / length
        repeat(heads, lambda head: each_head(batch, token - batch * length, head))

    repeat(panel.rows, each_token)


def _tokens(number: int, dtype: torch.dtype, *strides: int) -> Tokens:
    return Tokens(Address.of_tensor(number), *(stride * dtype.itemsize for stride in strides))


def plan_rotation(job: RotationJob) -> Kernel:
    width = (job.q.count + job.k.count) * job.features
    program = Program(Shape(job.batch * job.length, width), Shape(_AREA // width + 1, width))
    cos, sin = (
        _tokens(number, table.dtype, table.batch_stride, 0, table.position_stride)
        for number, table in ((2, job.cos), (3, job.sin))
    )
    for number, heads in enumerate((job.q, job.k)):
        program.add(
            rotate,
            *(heads.dtype, job.cos.dtype, heads.out_dtype, job.interleaved, job.transposed),
            panel=HERE,
            length=job.length,
            heads=heads.count,
            features=job.features,
            rotated=job.rotated,
            x=_tokens(number, heads.dtype, *heads.strides),
            cos=cos,
            sin=sin,
            out=_tokens(4 + number, heads.out_dtype, *heads.out_strides),
        )
    return program.finish()

"""Norms' gradients, rotations, splits and weighted sums of every kind, for the launch audit."""

from collections.abc import Iterator
from itertools import product

import torch

from ...formats import FLOAT_DTYPES
from ...jobs.blocks import (
    ChoicesJob,
    GateGradientJob,
    Heads,
    NormGradientJob,
    RotationJob,
    SplitJob,
    SumGradientJob,
    Table,
    WeightedSumJob,
)
from ..blocks import choices, norm, rotary, split
from ..runtime.launch import Launch

_FLAGS = (False, True)
_MULTIPROCESSORS = 132
_COLUMNS = [2**power - less for power in range(6, 15) for less in (0, 8, 1)]
#: A head's features, and how many of them are rotated. Each pair is a compilation of its own.
_HEADS = (2, 2), (80, 20), (128, 96), (128, 128), (1024, 1024)


def launches(arch: int) -> Iterator[Launch]:
    for job in _norms():
        yield from norm.describe(job, _MULTIPROCESSORS, arch, True)
    for rotation, aligned in product(_rotations(), _FLAGS):
        yield rotary.describe(rotation, arch, aligned)
    for dtype, width, parts, aligned in product(FLOAT_DTYPES, (4096, 4088, 4095), (2, 3), _FLAGS):
        yield split.describe(SplitJob(dtype, 4096, (width,) * parts), arch, aligned)
    for of_choices, aligned in product(_choices(), _FLAGS):
        yield choices.describe(of_choices, arch, aligned)


def _choices() -> Iterator[ChoicesJob]:
    for columns, dtype in product((4096, 4088, 4095), FLOAT_DTYPES):
        sides = 4096, 8, columns, dtype
        for sum_dtype in FLOAT_DTYPES:
            yield from (WeightedSumJob(*sides, sum_dtype, has_weights) for has_weights in _FLAGS)
            yield SumGradientJob(*sides, sum_dtype)
        yield GateGradientJob(*sides, "silu")
        yield GateGradientJob(*sides, "gelu")
        yield GateGradientJob(*sides, "gelu_tanh")


def _norms() -> Iterator[NormGradientJob]:
    for dtype, columns in product(FLOAT_DTYPES, _COLUMNS):
        matrix = dtype, 4096, columns, columns, columns
        yield NormGradientJob(*matrix, None, True, False)
        for weight, needs in product(FLOAT_DTYPES, ((True, True), (True, False), (False, True))):
            yield NormGradientJob(*matrix, weight, *needs)


def _rotations() -> Iterator[RotationJob]:
    for (features, rotated), dtype, table_dtype, interleaved, transposed in product(
        _HEADS, FLOAT_DTYPES, FLOAT_DTYPES, _FLAGS, _FLAGS
    ):
        promoted = torch.promote_types(dtype, table_dtype)
        source, target = (promoted, dtype) if transposed else (dtype, promoted)
        strides = 4096 * features, features, 8 * features
        heads, table = Heads(8, source, strides, target, strides), Table(table_dtype, 0, rotated)
        tensors = heads, heads, table, table
        yield RotationJob(2, 512, features, rotated, *tensors, interleaved, transposed)

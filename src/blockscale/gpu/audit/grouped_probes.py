"""Grouped products of every kind, and the casts that only they take, for the launch audit."""

import random
from collections.abc import Iterator
from itertools import product

import torch

from ...formats import FLOAT_DTYPES, FORMATS, WHOLE
from ...jobs import Groups
from ...jobs.casts import Blocking, GroupedJob, Options
from ...jobs.grouped import GroupedMatmulJob, GroupedOperand
from ..casts import grouped as grouped_casts
from ..gemm.grouped import launches as products
from ..gemm.grouped import tile_rules
from ..runtime.launch import Launch

#: One for each kind of fp32 scale, and for each element that is multiplied as it is.
_FORMATS = "fp8", "fp8_e5m2", "fp8_row", "fp8_1x128", "fp8_128x128", "mxfp8", "nvfp4"
_SIZES = [4096 - less for less in (0, 0, 16, 8, 1)]
_MULTIPROCESSORS, _DRAWS = 132, 6000


def launches(arch: int) -> Iterator[Launch]:
    draw = random.Random(0)
    for _ in range(_DRAWS):
        rows = draw.choice((4096, 4096, 1 << 20))
        columns, width = draw.choices(_SIZES, k=2)
        yield from of_sizes(draw.choice((8, 300)), rows, columns, width, arch, draw)
    for job in _private_casts():
        yield from grouped_casts.describe(job, arch, True)


def of_sizes(
    count: int, rows: int, columns: int, width: int, arch: int, draw: random.Random
) -> list[Launch]:
    """With any product, formats and dtypes."""
    sizes = torch.int32, torch.int64
    a, b = (
        GroupedOperand(FORMATS[draw.choice(_FORMATS)], axis, (1, 1), draw.choice((None, *sizes)))
        for axis in draw.choice(((1, 1), (1, 0), (0, 0)))
    )
    if draw.random() < 0.3:
        a, b = _gathering(a, b, draw)
    is_native = arch >= 89 and not (a.format.has_byte_scales or b.format.has_byte_scales)
    values = torch.uint8 if is_native else torch.bfloat16
    results = draw.choice((None, *FLOAT_DTYPES)) if a.axis else None, draw.choice(FLOAT_DTYPES)
    groups = Groups(count, 1, draw.choice(sizes))
    job = GroupedMatmulJob(a, b, groups, rows, columns, width, values, *results)
    return products.describe(job, tile_rules.choose(job, arch), arch, _MULTIPROCESSORS)


def _gathering(
    a: GroupedOperand, b: GroupedOperand, draw: random.Random
) -> tuple[GroupedOperand, GroupedOperand]:
    """With the one operand gathered that a step of experts could gather."""

    def gathered(operand: GroupedOperand) -> GroupedOperand:
        format = operand.format
        has_own_scales = operand.axis and format.block_lines == 1 and not format.has_tensor_scale
        can = has_own_scales or format.block_length == WHOLE
        return operand._replace(sizes_dtype=None, is_gathered=True) if can else operand

    return (a, gathered(b)) if a.axis == 0 and draw.random() < 0.5 else (gathered(a), b)


def _private_casts() -> Iterator[GroupedJob]:
    """Of the recipes that have the Hadamard transform, and of transposed experts."""
    transformed, transposed = Blocking(0, "linear", hadamard=True), Blocking(0, "linear", True)
    kinds = [
        *product((transformed,), ("nvfp4", "mxfp4"), (None, torch.int64)),
        *product((transposed,), ("fp8", "fp8_row"), (None,)),
    ]
    groups = Groups(8, 1, torch.int64)
    for (result, name, seed), dtype, columns in product(kinds, FLOAT_DTYPES, _SIZES):
        options = Options(seed=seed, group_sizes=groups.dtype)
        cast = (result,), FORMATS[name], ((1, columns),), options
        yield GroupedJob(dtype, 4096, columns, columns, 1, *cast, groups=groups)

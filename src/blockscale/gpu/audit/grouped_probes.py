"""Grouped products of every kind, and their transformed casts, for the launch audit."""

import random
from collections.abc import Iterator
from itertools import product

import torch

from ...formats import FLOAT_DTYPES, FORMATS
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
        columns, width = draw.choices(_SIZES, k=2)
        yield from of_sizes(draw.choice((8, 300)), 4096, columns, width, arch, draw)
    for job in _transformed_casts():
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
    is_native = arch >= 89 and not (a.format.has_byte_scales or b.format.has_byte_scales)
    values = torch.uint8 if is_native else torch.bfloat16
    results = draw.choice((None, *FLOAT_DTYPES)) if a.axis else None, draw.choice(FLOAT_DTYPES)
    groups = Groups(count, 1, draw.choice(sizes))
    job = GroupedMatmulJob(a, b, groups, rows, columns, width, values, *results)
    return products.describe(job, tile_rules.choose(job, arch), arch, _MULTIPROCESSORS)


def _transformed_casts() -> Iterator[GroupedJob]:
    """Of the recipes that have the Hadamard transform."""
    result, groups = Blocking(0, "linear", hadamard=True), Groups(8, 1, torch.int64)
    for name, dtype, columns, seed in product(
        ("nvfp4", "mxfp4"), FLOAT_DTYPES, _SIZES, (None, torch.int64)
    ):
        options = Options(seed=seed, group_sizes=groups.dtype)
        cast = (result,), FORMATS[name], ((1, columns),), options
        yield GroupedJob(dtype, 4096, columns, columns, 1, *cast, groups=groups)

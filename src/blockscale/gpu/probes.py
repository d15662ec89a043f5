"""Calls of every kind, put through the dispatch rules to learn what they can launch.

These are inputs, not variants: sizes on both sides of every alignment and threshold, with every
option. A test sends random calls through the same rules, and fails on a variant that is new.
"""

from collections.abc import Iterator
from itertools import compress, product
from typing import Any

import torch

from ..formats import FLOAT_DTYPES, FORMATS
from ..jobs import (
    AdamJob,
    Blocking,
    DequantizeJob,
    Groups,
    HistoryJob,
    NormJob,
    QuantizeJob,
    ScaleJob,
    ScaleLines,
    SgdJob,
    SwizzleJob,
    SwizzleListJob,
)
from . import adam, dequantize, histories, norm, quantize, scale, sgd, stream, swizzle
from .launch import Launch

_FLAGS = (False, True)
_LAYOUTS = ("linear", "swizzled")
#: Below and above each threshold: whole tiles, then multiples of 16, of 8 and of nothing.
_ROWS = (1, 8, 16, 64, 4096, 4112, 4104, 4097)
_COLUMNS = (32, 16, 24, 1, 64, 48, 40, 33, 128, 112, 72, 65, 8192, 8208, 8200, 8193)


def launches(arch: int) -> Iterator[Launch]:
    for aligned in _FLAGS:
        yield from (quantize.describe(job, arch, aligned) for job in _casts())
        yield from (dequantize.describe(job, arch, aligned) for job in _decodes())
        for job in _swizzles():
            yield swizzle.describe(job, arch, aligned)
            for offsets in (None, (0,)):
                items = SwizzleListJob((job.lines,), job.axis, job.inverse, offsets)
                yield swizzle.describe_list(items, arch, aligned)
    yield from _multi_tensor(arch)
    for traffic, chunk in product(_traffic(), stream.FROM_MEMORY):
        yield stream.describe(traffic, 4096, 4096, chunk, arch, True)
    for chunk in stream.FROM_CACHE:
        yield stream.describe(stream.COPY, 4096, 4096, chunk, arch, True)


def _results() -> Iterator[tuple[Blocking, ...]]:
    for axis, layout in product((0, 1), (*_LAYOUTS, None)):
        yield (Blocking(axis, layout),)
    for transposed, layout in product(_FLAGS, _LAYOUTS):
        yield Blocking(1, layout), Blocking(0, layout, transposed)


def _matrices() -> Iterator[tuple[int, int, int, int]]:
    """Contiguous, padded in three ways with and without a step, and the transposes of those."""
    for rows, columns in product(_ROWS, _COLUMNS):
        for strides in ((columns, 1), *product((32784, 32776, 32769), (1, 2))):
            yield rows, columns, *strides
            yield columns, rows, *strides[::-1]


def _casts() -> Iterator[QuantizeJob]:
    """The format and the flag take turns: no rule reads them, and each would multiply the rest."""
    extras = list(product([FORMATS["mxfp8"]], (None, torch.int32, torch.float32)))
    for index, matrix in enumerate(_matrices()):
        for turn, (results, dtype) in enumerate(product(_results(), FLOAT_DTYPES), index):
            format, flag = extras[(turn + index // len(extras)) % len(extras)]
            flag = flag if results[0].layout else None
            yield QuantizeJob(dtype, *matrix, results, format, ((0, 0),) * len(results), (), flag)


def _decodes() -> Iterator[DequantizeJob]:
    for format, dtype, rows, columns, axis, layout in product(
        [FORMATS["mxfp8"]], FLOAT_DTYPES, _ROWS, (*_COLUMNS, 256, 512), (0, 1), _LAYOUTS
    ):
        yield DequantizeJob(format, dtype, rows, columns, Blocking(axis, layout), (0, 0))


def _swizzles() -> Iterator[SwizzleJob]:
    groups = [Groups(count, 1, dtype) for count in (8, 300) for dtype in (torch.int32, torch.int64)]
    for outer, inner, axis, inverse, grouping in product(
        (2**power for power in range(7, 22)), (3, 4, 63, 64), (0, 1), _FLAGS, (None, *groups)
    ):
        for strides in ((inner, 1), (1, outer), (1, outer + 1)):
            yield SwizzleJob(ScaleLines(outer, inner, *strides), axis, inverse, grouping)


def _multi_tensor(arch: int) -> Iterator[Launch]:
    """Sizes, dtypes, alignments and scalars are run-time values of these kernels."""

    def lists(*optional: str) -> Iterator[tuple[Any, ...]]:
        for present in product(_FLAGS, repeat=len(optional)):
            yield (1,), dict.fromkeys(compress(optional, present), (torch.float32,)), {}, ()

    for facts in lists("out"):
        yield from scale.describe(ScaleJob(*facts), arch)
    for facts, flags in product(lists(), product(_FLAGS, repeat=2)):
        yield from norm.describe(NormJob(*facts, *flags), arch)
    for most_recent in _FLAGS:
        yield histories.describe(HistoryJob((1,), {}, {}, (), most_recent), arch)
    for flags in product(_FLAGS, repeat=3):
        for facts in lists("masters", "max_exp_avg_sqs", "steps"):
            yield from adam.describe(AdamJob(*facts, *flags), arch)
        for facts in lists("masters", "momentum_buffers", "steps"):
            yield from sgd.describe(SgdJob(*facts, *flags), arch)


def _traffic() -> Iterator[stream.Traffic]:
    yield stream.Traffic(16, 0)
    for value, code in product((16, 32), (8, 6, 4)):
        yield from (stream.Traffic(value, code, outputs) for outputs in (1, 2))
        yield stream.Traffic(code, value)

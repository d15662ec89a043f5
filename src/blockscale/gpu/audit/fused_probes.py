"""Fused casts of every kind for the launch audit, drawn as `probes` draws the plain ones."""

import random
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import torch

from ...formats import FLOAT_DTYPES, FORMATS
from ...jobs import casts
from ...jobs.casts import Blocking, DelayedScaleJob, Function, FusedJob, Inputs, Options, Rows
from .. import stream
from ..casts import delayed, fused, fused_tile_rules
from ..runtime.launch import Launch

_DRAWS = 6000
_FORMATS = list(FORMATS.values())
_SHORT_BY = (0, 16, 8, 2)
_ROWS = (1, *(4096 - less for less in _SHORT_BY))
_COLUMNS = [2**power - less for power in range(5, 16) for less in _SHORT_BY]
_ACTIVATION = ((), ("up",), ("grad",), ("up", "grad"))
#: The sets of further `Inputs` that each takes.
_FUNCTIONS: dict[casts.FunctionName, tuple[tuple[str, ...], ...]] = {
    "identity": ((),),
    "silu": _ACTIVATION,
    "gelu": _ACTIVATION,
    "gelu_tanh": _ACTIVATION,
    "rms_norm": ((), ("weight",)),
    "layer_norm": ((), ("weight",), ("weight", "bias")),
}


def launches(arch: int) -> Iterator[Launch]:
    # The roofs of functions that read more than a plain cast does.
    for *traffic, chunk in product((24, 48, 64), (8, 6, 4), (1, 2), stream.FROM_MEMORY):
        yield stream.describe(stream.Traffic(*traffic), 4096, 4096, chunk, arch, True)
    for aligned in (False, True):
        draw = random.Random(aligned)
        jobs = [job_of(draw.choice(_ROWS), draw.choice(_COLUMNS), draw) for _ in range(_DRAWS)]
        # Few of those are a gate's gradients in whole tiles, for which a program reads both halves.
        whole = (job_of(4096, 2 ** draw.randint(5, 15), draw) for _ in range(_DRAWS))
        for job in (*jobs, *(job for job in whole if job.has_halves)):
            if fused_tile_rules.fits_one_kernel(job):
                yield from fused.describe(job, arch, aligned)
        for search in _delayed_scales():
            yield from delayed.describe(search, arch, aligned)


def _delayed_scales() -> Iterator[DelayedScaleJob]:
    for function, dtype, columns, name in product(
        _FUNCTIONS, FLOAT_DTYPES, (4096 - less for less in _SHORT_BY), ("fp8", "fp8_e5m2")
    ):
        for inputs in _FUNCTIONS[function]:
            if function == "layer_norm":
                continue
            for step, weight in product((1, 2), (dtype, torch.float32)):
                rows = {n: Rows(weight if n == "weight" else dtype, columns) for n in inputs}
                matrix = 4096, columns, columns * step, step if function == "identity" else 1
                job = DelayedScaleJob(
                    *(dtype, *matrix, (), FORMATS[name], ()),
                    function=Function(function),
                    inputs=Inputs(Rows(dtype, columns * step), **rows),
                )
                yield job
                if function == "identity" and step == 1:
                    yield replace(job, starts=(2048, 3072))


def job_of(rows: int, columns: int, draw: random.Random) -> FusedJob:
    def maybe() -> bool:
        return draw.choice((False, True))

    name, format = draw.choice(list(_FUNCTIONS)), draw.choice(_FORMATS)
    further, dtype = draw.choice(_FUNCTIONS[name]), draw.choice(FLOAT_DTYPES)
    layout = draw.choice(("linear", "swizzled")) if format.has_byte_scales else "linear"
    row, column = Blocking(1, layout), Blocking(0, layout, maybe())
    results = draw.choice(((), (row,), (row,), (column,), (row, column)))

    function = Function(name, values=name != "identity" and (not results or maybe()))
    if function.is_norm:
        function = function._replace(statistics=maybe())
        others = {key: Rows(draw.choice((dtype, torch.float32)), 0) for key in further}
    else:
        function = function._replace(sums=name == "identity" or (maybe() and "grad" in further))
        others = dict.fromkeys(further, Rows(dtype, columns))
    fp32, options = torch.float32, Options[torch.dtype]()
    maxima = Options(amax=fp32 if results else None, second_amax=fp32 if results[1:] else None)
    if format.is_one_block and results:
        delayed = Options(scale=fp32), Options(scale=fp32, amax_out=fp32)
        options = draw.choice((options, maxima, *delayed))
    elif format.takes_amax or format.is_one_block_a_line:
        options = draw.choice((options, maxima))
    matrix, strides = (rows, columns, columns, 1), ((0, 0),) * len(results)
    inputs = Inputs(Rows(dtype, columns), **others)
    return FusedJob(
        dtype, *matrix, results, format, strides, options, function=function, inputs=inputs
    )

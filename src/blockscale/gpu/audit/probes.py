"""Calls of every kind, put through the dispatch rules to learn what they can launch.

These are inputs, not variants: sizes on both sides of every alignment and threshold, with every
format and option. Their product is too large, so casts are drawn from it with a fixed seed. A test
sends other calls through the same rules, and fails on a tile or a pair of options that is new.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress, product

import torch

from ...formats import FLOAT_DTYPES, FORMATS, VARIANTS, Format
from ...jobs import Groups, casts, multi_tensor
from ...jobs.casts import Blocking, DequantizeJob, Options, QuantizeJob
from ...jobs.gemm import BlockProductJob, Operand
from ...jobs.swizzles import ScaleLines, SwizzleJob, SwizzleListJob
from .. import stream
from ..casts import amax, dequantize, grouped, lists, quantize
from ..gemm import block_product
from ..multi_tensor import adam, histories, norms, scale, sgd
from ..runtime.launch import Launch
from ..swizzles import swizzle
from . import block_probes, fused_probes, grouped_probes, packed_probes, rare_probes

_FLAGS = (False, True)
#: The named formats count twice, so that one without other rules is not rare.
_FORMATS = (*(f for f in VARIANTS.values() if not rare_probes.is_rare(f)), *FORMATS.values())
#: Searches have few tiles and options. Drawn with the rest, they would crowd out its rare tiles.
_SEARCHED = tuple(format for format in _FORMATS if format.search_steps)
_UNSEARCHED = tuple(format for format in _FORMATS if not format.search_steps)
_DRAWS = 8000
#: Below and above each threshold: whole tiles, then multiples of 16, of 8 and of nothing.
_SHORT_BY = (0, 16, 8, 1)
_ROWS = (1, 8, 16, 64, 512, *(4096 - less for less in _SHORT_BY))
_COLUMNS = [2**power - less for power in range(5, 16) for less in _SHORT_BY]
_DECODE_COLUMNS = [size - less for size in (32, 128, 512, 8192) for less in _SHORT_BY]


def launches(arch: int) -> Iterator[Launch]:
    for aligned in _FLAGS:
        cast_draw, group_draw = random.Random(aligned), random.Random(2 + aligned)
        for formats, count in ((_UNSEARCHED, _DRAWS), (_SEARCHED, _DRAWS // 5)):
            for _ in range(count):
                job = cast_of(_matrix(cast_draw), cast_draw, formats)
                yield from of_cast(job, arch, aligned)
                yield from of_list_and_groups(job, arch, aligned, group_draw)
        for job in _stacks():
            yield from of_cast(job, arch, aligned)
        yield from (dequantize.describe(job, arch, aligned) for job in _decodes())
        for single in _swizzles():
            yield swizzle.describe(single, arch, aligned)
            for offsets in (None, (0,)):
                items = SwizzleListJob((single.lines,), single.axis, single.inverse, offsets)
                yield swizzle.describe_list(items, arch, aligned)
    for job, aligned in rare_probes.casts():
        yield from of_cast(job, arch, aligned)
    yield from (dequantize.describe(job, arch, True) for job in rare_probes.decodes())
    yield from fused_probes.launches(arch)
    yield from block_probes.launches(arch)
    yield from packed_probes.launches(arch)
    yield from grouped_probes.launches(arch)
    yield from (block_product.describe(job, arch) for job in _block_products())
    yield from _multi_tensor(arch)
    for traffic, chunk in product(_traffic(), stream.FROM_MEMORY):
        yield stream.describe(traffic, 4096, 4096, chunk, arch, True)
    for chunk in stream.FROM_CACHE:
        yield stream.describe(stream.COPY, 4096, 4096, chunk, arch, True)


def of_cast(job: QuantizeJob, arch: int, aligned: bool) -> Iterator[Launch]:
    if first := job.amax_pass():
        yield from amax.describe(first, arch, aligned)
        job = job.with_maxima(len(first.results))
    yield from quantize.describe(job, arch, aligned)


def of_list_and_groups(
    job: QuantizeJob, arch: int, aligned: bool, draw: random.Random
) -> Iterator[Launch]:
    """The same cast of a list, and of groups, as far as they take its options."""
    first, format = job.results[0], job.format
    if first.layout is None or job.options.importance:
        return
    if format.is_one_block_a_line:
        job = replace(job, options=job.options._replace(amax=None, second_amax=None))
    if not job.has_noise_or_hadamard:
        for batch in lists.describe(casts.QuantizeListJob((job, job)), arch, [aligned] * 2):
            yield from batch.launches
    if len(job.results) > 1 or (first.hadamard and first.axis == 0):
        return
    groups = Groups(draw.choice((1, 1024)), 1, draw.choice((torch.int32, torch.int64)))
    strides = draw.choice(((1, 16), (1, 17), (2, 4096))) if not format.has_byte_scales else (1, 17)
    strides = strides[::-1] if first.axis == 1 else strides
    # Without its maxima, the same cast follows a pass for them.
    options = job.options._replace(amax=None, group_sizes=groups.dtype)
    cast = replace(job, options=options, scale_strides=(strides,))
    yield from grouped.describe(casts.GroupedJob(**vars(cast), groups=groups), arch, aligned)
    decode = casts.GroupedDequantizeJob(
        format, job.dtype, job.rows, job.columns, first, strides, groups
    )
    yield from grouped.describe_decode(decode, arch, aligned)


def _matrix(draw: random.Random) -> tuple[int, int, int, int]:
    """Contiguous, padded in three ways with and without a step, or the transpose of those."""
    rows, columns = draw.choice(_ROWS), draw.choice(_COLUMNS)
    padded = draw.choice((65552, 65544, 65537)), draw.choice((1, 1, 2))
    down, across = draw.choice(((columns, 1), padded))
    return draw.choice(((rows, columns, down, across), (columns, rows, across, down)))


def cast_of(
    matrix: tuple[int, int, int, int], draw: random.Random, formats: Sequence[Format] = _FORMATS
) -> QuantizeJob:
    """With any format, results and options that fit the matrix and each other."""
    format, plain = draw.choice(formats), draw.choice((True, False))
    plain |= format.compares_scales
    layout, axis = draw.choice((*_layouts(format), None)), draw.choice((0, 1))
    results = [Blocking(axis, layout)]
    if layout and draw.choice(_FLAGS):
        results = [Blocking(1, layout), Blocking(0, layout, draw.choice(_FLAGS))]
    transform = not plain and matrix[results[-1].axis] % 16 == 0 and draw.choice(_FLAGS)
    results[-1] = replace(results[-1], hadamard=transform)

    fp32, maxima = torch.float32, [Options[torch.dtype]()]
    if format.takes_amax or format.is_one_block_a_line:
        maxima.append(Options(amax=fp32, second_amax=fp32 if len(results) > 1 else None))
    if format.is_one_block and not transform:
        maxima += Options(scale=fp32), Options(scale=fp32, amax_out=fp32)
    flag = draw.choice((None, torch.int32, torch.float32)) if layout else None
    options = draw.choice(maxima)._replace(skip=flag)
    if not plain and draw.choice(_FLAGS):
        options = options._replace(seed=torch.int64)
    if format.search_steps and len(results) == 1 and draw.choice(_FLAGS):
        options = options._replace(importance=fp32)
    strides = ((0, 0),) * len(results)
    return QuantizeJob(draw.choice(FLOAT_DTYPES), *matrix, tuple(results), format, strides, options)


def _layouts(format: Format) -> tuple[str, ...]:
    return ("linear", "swizzled") if format.has_byte_scales else ("linear",)


def _stacks() -> Iterator[QuantizeJob]:
    """The weights of layers that share a GEMM, as forward and as backward cast them."""
    for format, dtype, less, axis in product(FORMATS.values(), FLOAT_DTYPES, _SHORT_BY, (0, 1)):
        result, matrix = Blocking(axis, _layouts(format)[-1], not axis), (4096 - less,) * 2
        yield QuantizeJob(dtype, 4096, *matrix, 1, (result,), format, ((0, 0),), starts=(128, 256))


def _decodes() -> Iterator[DequantizeJob]:
    for format, dtype, rows, columns, axis, transform in product(
        FORMATS.values(), FLOAT_DTYPES, (1, 4096), _DECODE_COLUMNS, (0, 1), _FLAGS
    ):
        if not (transform and (rows, columns)[axis] % 16):
            for layout in _layouts(format):
                blocking = Blocking(axis, layout, hadamard=transform)
                yield DequantizeJob(format, dtype, rows, columns, blocking, (0, 0))


def _block_products() -> Iterator[BlockProductJob]:
    results = (None, torch.float32), (None, torch.bfloat16), (torch.bfloat16, torch.bfloat16)
    for result, name, less in product(results, ("fp8_1x128", "fp8_1x128:exact"), _SHORT_BY):
        fp32, other = (Operand(VARIANTS[key], "linear", 1, (1, 1)) for key in (name, "mxfp8"))
        for operands in ((fp32, fp32), (fp32, other), (other, fp32)):
            yield BlockProductJob(*operands, 128 - less, *result, torch.bfloat16)


def _swizzles() -> Iterator[SwizzleJob]:
    groups = [Groups(count, 1, dtype) for count in (8, 300) for dtype in (torch.int32, torch.int64)]
    for outer, inner, axis, inverse, grouping in product(
        (2**power for power in range(7, 22)), (3, 4, 63, 64), (0, 1), _FLAGS, (None, *groups)
    ):
        for strides in ((inner, 1), (1, outer), (1, outer + 1)):
            yield SwizzleJob(ScaleLines(outer, inner, *strides), axis, inverse, grouping)


def _multi_tensor(arch: int) -> Iterator[Launch]:
    """Sizes, dtypes, alignments and scalars are run-time values of these kernels."""

    def jobs(settings: object, *optional: str) -> Iterator[multi_tensor.AnyJob]:
        for present in product(_FLAGS, repeat=len(optional)):
            lists = dict.fromkeys(compress(optional, present), (torch.float32,))
            yield multi_tensor.MultiTensorJob((1,), multi_tensor.Lists(**lists), {}, (), settings)

    for job in jobs(None, "out"):
        yield from scale.describe(job, arch)
    for flags in product(_FLAGS, repeat=2):
        yield from norms.describe(next(jobs(multi_tensor.NormSettings(*flags))), arch)
    for most_recent in _FLAGS:
        yield histories.describe(next(jobs(multi_tensor.HistorySettings(most_recent))), arch)
    for flags in product(_FLAGS, repeat=6):
        for job in jobs(multi_tensor.AdamSettings(*flags), "masters", "max_exp_avg_sqs", "steps"):
            yield from adam.describe(job, arch)
        for job in jobs(multi_tensor.SgdSettings(*flags), "masters", "momentum_buffers", "steps"):
            yield from sgd.describe(job, arch)


def _traffic() -> Iterator[stream.Traffic]:
    yield stream.Traffic(16, 0)
    for value, code in product((16, 32), (8, 6, 4)):
        yield from (stream.Traffic(value, code, outputs) for outputs in (1, 2))
        yield stream.Traffic(code, value)

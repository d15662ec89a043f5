"""Groups and lists for the launch audit, made from the plain casts that `probes` draws."""

import random
from collections.abc import Iterator
from dataclasses import replace

import torch

from ...jobs import Groups
from ...jobs.casts import GroupedDequantizeJob, GroupedJob, QuantizeJob, QuantizeListJob
from ..casts import grouped, lists
from ..runtime.launch import Launch


def of_cast(job: QuantizeJob, arch: int, aligned: bool, draw: random.Random) -> Iterator[Launch]:
    """The same cast of a list, and of groups, as far as they take its options."""
    first, format = job.results[0], job.format
    if first.layout is None:
        return
    if format.is_one_block_a_line:
        job = replace(job, options=job.options._replace(amax=None, second_amax=None))
    if not job.has_noise_or_hadamard:
        for batch in lists.describe(QuantizeListJob((job, job)), arch, [aligned] * 2):
            yield from batch.launches
    if len(job.results) > 1 or (first.hadamard and first.axis == 0):
        return
    groups = Groups(draw.choice((1, 1024)), 1, draw.choice((torch.int32, torch.int64)))
    strides = draw.choice(((1, 16), (1, 17), (2, 4096))) if not format.has_byte_scales else (1, 17)
    strides = strides[::-1] if first.axis == 1 else strides
    # Without its maxima, the same cast follows a pass for them.
    options = job.options._replace(amax=None, group_sizes=groups.dtype)
    own = replace(job, options=options, scale_strides=(strides,))
    yield from grouped.describe(GroupedJob(**vars(own), groups=groups), arch, aligned)
    decode = GroupedDequantizeJob(format, job.dtype, job.rows, job.columns, first, strides, groups)
    yield from grouped.describe_decode(decode, arch, aligned)

"""Groups and lists for the launch audit, made from the plain casts that `probes` draws."""

import random
from collections.abc import Iterator
from dataclasses import replace

import torch

from ..jobs import GroupedDequantizeJob, GroupedJob, Groups, QuantizeJob, QuantizeListJob
from . import cast_groups, cast_lists
from .launch import Launch


def of_cast(job: QuantizeJob, arch: int, aligned: bool, draw: random.Random) -> Iterator[Launch]:
    """The same cast of a list, and of groups, as far as they take its options."""
    first, format = job.results[0], job.format
    if first.layout is None:
        return
    if format.is_one_block_a_line:
        job = replace(job, given=tuple(name for name in job.given if "amax" not in name))
    if not job.is_heavy:
        for batch in cast_lists.describe(QuantizeListJob((job, job)), arch, [aligned] * 2):
            yield from batch.launches
    if len(job.results) > 1 or (first.hadamard and first.axis == 0):
        return
    groups = Groups(draw.choice((1, 1024)), 1, draw.choice((torch.int32, torch.int64)))
    strides = draw.choice(((1, 16), (1, 17), (2, 4096))) if not format.has_byte_scales else (1, 17)
    strides = strides[::-1] if first.axis == 1 else strides
    # Without its maxima, the same cast follows a pass for them.
    given = tuple(name for name in job.given if name != "amax")
    own = replace(job, given=(*given, "group_sizes"), scale_strides=(strides,))
    yield from cast_groups.describe(GroupedJob(**vars(own), groups=groups), arch, aligned)
    decode = GroupedDequantizeJob(format, job.dtype, job.rows, job.columns, first, strides, groups)
    yield from cast_groups.describe_decode(decode, arch, aligned)

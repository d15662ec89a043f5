"""Norms of a list: a partial result for each panel, then their sum or maximum.

Sizes alone fix the order of every sum, so neither threads nor alignment change a bit.
"""

import ctypes

import numpy as np
import torch

from ...jobs import Addresses, Kernel
from ...jobs.multi_tensor import NormJob
from ...layouts import cdiv
from ..math import codec
from ..runtime.operands import HERE, NEXT, PANEL, Panel, Rows
from ..runtime.program import Program
from ..simd import memory
from ..simd.control import Count, Variable, for_vectors
from ..simd.vector import Value
from . import lists

#: A lane adds up 64 squares in fp32, and the panels' sums are added in fp64.
_PANEL = 2048


def partial_norm(
    dtype: torch.dtype,
    largest: bool,
    *,
    panel: Panel,
    source: Rows,
    ahead: Rows,
    factor: Value,
    partials: Value,
    number: Value,
) -> None:
    """The step. Magnitudes are compared as integers, which puts NaN above Inf."""
    bits, zero = codec.width(dtype), factor.like(0.0)
    combine = Value.maximum if largest else Value.__add__
    lanes = Variable((zero.as_bits() if largest else zero).spread())

    def each_vector(column: Value, count: Count) -> None:
        lists.prefetch_stream(ahead, column, bits)
        values = codec.widen(source.load(0, column, bits, count), dtype) * factor
        terms = codec.raw_magnitude(values.as_bits()) if largest else values * values
        lanes.set(combine(lanes.get(), memory.clear_unused(terms, count)))

    for_vectors(panel.columns, each_vector)
    memory.store(partials + number * 4, lanes.get().reduce(combine))


def plan_norm(job: NormJob) -> Kernel:
    largest, flag = job.settings.largest, lists.Flag.of(job)

    def add_steps(program: Program, item: lists.Item) -> None:
        program.add(
            partial_norm,
            *(item.dtypes["tensors"], largest),
            panel=HERE,
            source=item.window("tensors"),
            ahead=item.window("tensors", NEXT),
            factor=item.number("scale"),
            partials=item.address("partials"),
            number=PANEL,
        )

    reading = lists.Pass(job, add_steps, ("scale", "partials"), _PANEL, cost=0.5)
    edges = np.cumsum([0, *(max(1, cdiv(size, _PANEL)) for size in job.sizes)])
    starts = edges[:-1] if job.settings.per_tensor else edges[:1]

    @np.errstate(all="ignore")
    def run(addresses: Addresses, scalars: lists.Scalars) -> None:
        partials = np.empty(edges[-1], np.float32)
        reading.run(addresses, {"scale": 1.0, **scalars, "partials": partials.ctypes.data})
        if largest:
            norms = np.maximum.reduceat(partials, starts)
        else:  # a sum overflows where one in fp32 does
            norms = np.sqrt(np.add.reduceat(partials, starts, dtype=np.float64).astype(np.float32))
        ctypes.memmove(addresses[-1], np.abs(norms).tobytes(), norms.nbytes)  # NaN may have a sign
        if flag and not np.isfinite(norms).all():
            ctypes.c_int32.from_address(addresses[flag.place]).value = flag.one

    return lists.with_scalars(job, run)

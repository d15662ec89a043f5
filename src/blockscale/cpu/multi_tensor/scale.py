"""Multiplies a list by a scalar, and notes a stored result that is not finite."""

import torch

from ...jobs import Addresses, Kernel
from ...jobs.multi_tensor import ScaleJob
from ..math import codec
from ..runtime.operands import HERE, NEXT, Panel, Rows
from ..runtime.program import Program
from ..simd import memory
from ..simd.control import Count, Variable, for_vectors, when
from ..simd.vector import Value
from . import lists

#: On a Zen 5 EPYC, panels of 512 take 15% longer, and prefetches that end in L2 9% longer.
_PANEL = 2048


def multiply(
    dtype: torch.dtype,
    out_dtype: torch.dtype,
    *,
    panel: Panel,
    source: Rows,
    ahead: Rows,
    target: Rows,
    factor: Value,
    found_inf: Value,
    one: Value,
) -> None:
    """The step. `found_inf` is zero if the call has none."""
    bits = codec.width(dtype)
    largest = Variable(one.like(0).resize(codec.width(out_dtype)).spread())

    def each_vector(column: Value, count: Count) -> None:
        lists.prefetch_stream(ahead, column, bits)
        products = codec.widen(source.load(0, column, bits, count), dtype) * factor
        raw = codec.narrow(products, out_dtype)
        target.store(0, column, raw, count)
        largest.set(largest.get().maximum(memory.clear_unused(codec.raw_magnitude(raw), count)))

    for_vectors(panel.columns, each_vector)
    is_found = (largest.get() >= codec.RAW_INF[out_dtype]).any()
    when(is_found & (found_inf > 0), lambda: memory.store(found_inf, one.resize(32)))


def plan_scale(job: ScaleJob) -> Kernel:
    flag, out = lists.Flag.of(job), "out" if job.lists.out else "tensors"

    def add_steps(program: Program, item: lists.Item) -> None:
        program.add(
            multiply,
            *(item.dtypes["tensors"], item.dtypes[out]),
            panel=HERE,
            source=item.window("tensors"),
            ahead=item.window("tensors", NEXT),
            target=item.window(out),
            factor=item.number("scale"),
            found_inf=item.address("found_inf"),
            one=flag.one if flag else 0,
        )

    scaling = lists.Pass(job, add_steps, ("scale", "found_inf"), _PANEL)

    def run(addresses: Addresses, scalars: lists.Scalars) -> None:
        scaling.run(addresses, scalars | {"found_inf": addresses[flag.place] if flag else 0})

    return lists.with_scalars(job, run)

"""Groups and lists as loops over single casts, where a backend has no kernel for them."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from typing import Any

import torch

from ...jobs import Addresses, Kernel
from ...jobs.casts import (
    DequantizeJob,
    GroupedDequantizeJob,
    GroupedJob,
    Options,
    QuantizeJob,
    QuantizeListJob,
    filled,
    mapped,
    present,
)
from ...layouts import group_edges, packed_length
from ..planning.plans import Planner

#: How many sizes of a group a plan keeps the kernels of.
_SIZES = 1024


def run(kernel: Kernel | None, tensors: Sequence[torch.Tensor]) -> None:
    if kernel is not None:
        kernel(tensors, [tensor.data_ptr() for tensor in tensors])


def _of_item(options: Options[torch.Tensor], index: int, shares_seed: bool) -> list[torch.Tensor]:
    """The options of one tensor of a list, or of one group."""
    shared = {"skip": options.skip} | ({"seed": options.seed} if shares_seed else {})
    separate = options._replace(**dict.fromkeys(shared))
    return present(mapped(lambda vector: vector.data[index], separate)._replace(**shared))


def over_list(plan: Planner[QuantizeJob], job: QuantizeListJob, device: torch.device) -> Kernel:
    first, count = job.items[0], len(job.items)
    kernels = {item: plan(item, device) for item in set(job.items)}
    ordered, end = [kernels[item] for item in job.items], count * first.options_start

    def kernel(tensors: Sequence[torch.Tensor], addresses: Addresses) -> None:
        options = filled(first.options, tensors[end:])
        for index, cast in enumerate(ordered):
            run(cast, [*tensors[index:end:count], *_of_item(options, index, job.shares_seed)])

    return kernel


def _single(job: Any, kind: Any) -> Any:
    return kind(**{field.name: getattr(job, field.name) for field in fields(kind)})


def _groups(
    job: GroupedJob | GroupedDequantizeJob, edges: list[int], buffers: Sequence[torch.Tensor]
) -> Iterator[tuple[int, int, list[torch.Tensor]]]:
    """Each group's first row and size, and its part of the buffers but the sizes."""
    data, scales, *tensor_scale = (buffer.data for buffer in buffers[:-1])
    data, start = data.view(job.rows, packed_length(job.format.element, job.columns)), 0
    for group, (top, bottom) in enumerate(itertools.pairwise(edges)):
        stop = start + job.group_rows.extent(bottom - top)
        parts = [data[top:bottom], scales[start:stop], *(t[group] for t in tensor_scale)]
        yield top, bottom - top, parts
        start = stop


def over_groups(plan: Planner[QuantizeJob], job: GroupedJob, device: torch.device) -> Kernel:
    dtypes = job.options._replace(skip=None, group_sizes=None)
    single = replace(_single(job, QuantizeJob), options=dtypes)

    @functools.lru_cache(_SIZES)
    def cast(rows: int, noise_start: int) -> Kernel | None:
        return plan(replace(single, rows=rows, noise_start=noise_start), device)

    def kernel(tensors: Sequence[torch.Tensor], addresses: Addresses) -> None:
        buffers, options = tensors[1 : job.options_start], job.options_of(tensors)
        if options.skip is not None and options.skip.item():
            return
        assert options.group_sizes is not None
        on_device = group_edges(options.group_sizes, job.rows)
        options = options._replace(skip=None, group_sizes=None)
        edges = on_device.tolist()
        buffers[0].data.view(-1)[edges[-1] * buffers[0].shape[-1] :].zero_()
        buffers[1].data.zero_()
        buffers[-1].data.copy_(on_device.diff())
        x = tensors[0].data.as_strided((job.rows, job.columns), (job.row_stride, job.column_stride))
        for group, (top, size, parts) in enumerate(_groups(job, edges, buffers)):
            of_group = cast(size, top * job.columns if job.stochastic else 0)
            run(of_group, [x[top : top + size], *parts, *_of_item(options, group, True)])

    return kernel


def over_decoded_groups(
    plan: Planner[DequantizeJob], job: GroupedDequantizeJob, device: torch.device
) -> Kernel:
    @functools.lru_cache(_SIZES)
    def decode(rows: int) -> Kernel | None:
        return plan(replace(_single(job, DequantizeJob), rows=rows), device)

    def kernel(tensors: Sequence[torch.Tensor], addresses: Addresses) -> None:
        buffers, out = tensors[:-1], tensors[-1].data.view(job.rows, job.columns)
        edges = group_edges(buffers[-1], job.rows).tolist()
        out[edges[-1] :].zero_()
        for top, size, parts in _groups(job, edges, buffers):
            run(decode(size), [*parts, out[top : top + size]])

    return kernel

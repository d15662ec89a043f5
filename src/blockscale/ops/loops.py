"""Groups and lists as loops over single casts, where a backend has no kernel for them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from typing import Any

import torch

from ..jobs import (
    Addresses,
    DequantizeJob,
    GroupedDequantizeJob,
    GroupedJob,
    Kernel,
    QuantizeJob,
    QuantizeListJob,
)
from ..layouts import group_edges, packed_length
from . import backends, passes

JOBS = GroupedJob, GroupedDequantizeJob, QuantizeListJob
#: How many sizes of a group a plan keeps the kernels of.
_SIZES = 1024


def kernel_for(job: Any, device: torch.device) -> Kernel:
    is_list = isinstance(job, QuantizeListJob)
    # The heavy options leave no registers for a table's addresses, and are not bound by launches.
    if backends.choose(device).name == "triton" and not (is_list and job.items[0].is_heavy):
        return backends.kernel_for(job, device)
    if is_list:
        return _cast_list(job, device)
    return (_cast_groups if isinstance(job, GroupedJob) else _decode_groups)(job, device)


def _run(kernel: Kernel | None, tensors: Sequence[torch.Tensor]) -> None:
    if kernel is not None:
        kernel(tensors, [tensor.data_ptr() for tensor in tensors])


def _own(given: dict[str, torch.Tensor], index: int, shared: Sequence[str]) -> list[torch.Tensor]:
    return [tensor if name in shared else tensor.data[index] for name, tensor in given.items()]


def _cast_list(job: QuantizeListJob, device: torch.device) -> Kernel:
    first, count = job.items[0], len(job.items)
    kernels = {item: passes.kernel_or_none(item, device) for item in set(job.items)}
    ordered = [kernels[item] for item in job.items]
    end = count * (1 + first.buffer_count * len(first.results))
    shared = ("skip", "seed") if job.shares_seed else ("skip",)

    def kernel(tensors: Sequence[torch.Tensor], addresses: Addresses) -> None:
        given = dict(zip(first.given, tensors[end:], strict=True))
        for index, own in enumerate(ordered):
            _run(own, [*tensors[index:end:count], *_own(given, index, shared)])

    return kernel


def _single(job: Any, kind: Any) -> Any:
    return kind(**{field.name: getattr(job, field.name) for field in fields(kind)})


def _groups(
    job: GroupedJob | GroupedDequantizeJob, edges: list[int], buffers: Sequence[torch.Tensor]
) -> Iterator[tuple[int, int, list[torch.Tensor]]]:
    """Each group's first row and size, and its part of the buffers but the sizes."""
    data, scales, *further = (buffer.data for buffer in buffers[:-1])
    data, start = data.view(job.rows, packed_length(job.format.element, job.columns)), 0
    for group, (top, bottom) in enumerate(itertools.pairwise(edges)):
        stop = start + job.group_rows.extent(bottom - top)
        yield (
            top,
            bottom - top,
            [data[top:bottom], scales[start:stop], *(t[group] for t in further)],
        )
        start = stop


def _cast_groups(job: GroupedJob, device: torch.device) -> Kernel:
    names = tuple(name for name in job.given if name not in ("skip", "group_sizes"))
    single = replace(_single(job, QuantizeJob), given=names, skip_dtype=None)
    end = 1 + job.buffer_count

    @functools.lru_cache(_SIZES)
    def cast(rows: int, noise_start: int) -> Kernel | None:
        return passes.kernel_or_none(replace(single, rows=rows, noise_start=noise_start), device)

    def kernel(tensors: Sequence[torch.Tensor], addresses: Addresses) -> None:
        buffers, given = tensors[1:end], dict(zip(job.given, tensors[end:], strict=True))
        if "skip" in given and given.pop("skip").item():
            return
        on_device = group_edges(given.pop("group_sizes"), job.rows)
        edges = on_device.tolist()
        buffers[0].data.view(-1)[edges[-1] * buffers[0].shape[-1] :].zero_()
        buffers[1].data.zero_()
        buffers[-1].data.copy_(on_device.diff())
        x = tensors[0].data.as_strided((job.rows, job.columns), (job.row_stride, job.column_stride))
        for group, (top, size, parts) in enumerate(_groups(job, edges, buffers)):
            own = cast(size, top * job.columns if "seed" in given else 0)
            _run(own, [x[top : top + size], *parts, *_own(given, group, ("seed",))])

    return kernel


def _decode_groups(job: GroupedDequantizeJob, device: torch.device) -> Kernel:
    @functools.lru_cache(_SIZES)
    def decode(rows: int) -> Kernel | None:
        single = replace(_single(job, DequantizeJob), rows=rows)
        return None if single.is_empty else backends.kernel_for(single, device)

    def kernel(tensors: Sequence[torch.Tensor], addresses: Addresses) -> None:
        buffers, out = tensors[:-1], tensors[-1].data.view(job.rows, job.columns)
        edges = group_edges(buffers[-1], job.rows).tolist()
        out[edges[-1] :].zero_()
        for top, size, parts in _groups(job, edges, buffers):
            _run(decode(size), [*parts, out[top : top + size]])

    return kernel

"""Grouped products: a loop of fp32 products of the decoded operands."""

import itertools
from collections.abc import Sequence

import torch

from ..jobs import Addresses, Kernel
from ..jobs.grouped import GroupedMatmulJob, Tensors
from ..layouts import group_edges
from .gemm import fp32_gemm


def _check_groups(name: str, sizes: torch.Tensor, rows: int, edges: list[int]) -> None:
    own = group_edges(sizes, rows).tolist()
    for group, (end, expected) in enumerate(zip(own[1:], edges[1:], strict=True)):
        if end != expected:
            raise ValueError(
                f"{name} was cast in other groups than the product has: its group {group} has "
                f"{end - edges[group]} rows, and must have {expected - edges[group]}"
            )


def plan_grouped_matmul(job: GroupedMatmulJob) -> Kernel:
    def kernel(tensors: Sequence[torch.Tensor], addresses: Addresses) -> None:
        given = Tensors(*tensors)
        if job.a.is_gathered:
            given = given._replace(a=given.a[given.tokens])
        if job.b.is_gathered:
            given = given._replace(b=given.b[given.tokens])
        b_edges = edges = group_edges(given.sizes, job.rows).tolist()
        if job.expert_rows is not None:
            b_edges = list(range(0, len(given.b) + 1, job.expert_rows))
        if job.a.sizes_dtype:
            _check_groups("a", given.a_sizes, job.rows, edges)
        if job.b.sizes_dtype:
            _check_groups("b", given.b_sizes, len(given.b), b_edges)
        given.out.zero_()
        for group, (top, bottom) in enumerate(itertools.pairwise(edges)):
            a, b = given.a[top:bottom], given.b[b_edges[group] : b_edges[group + 1]]
            out = given.out[group] if job.sums_tokens else given.out[top:bottom]
            sums = a.new_empty(out.shape)
            fp32_gemm(a if job.a.axis else a.t(), b.t() if job.b.axis else b, sums, fits_bf16=False)
            out.copy_(sums + given.bias[group] if job.bias_dtype else sums)

    return kernel

"""Grouped products that gather an operand's rows while they read it.

Each token of a mixture is a row for each of its choices. Its cast, and any decode, thus run once.
"""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import NamedTuple

import torch

from ...tensor import QuantizedTensor
from ..casts.options import signature
from ..planning import plans
from . import grouped, grouped_values, paths
from .grouped_values import Values


class Gathered(NamedTuple):
    """Row i is row `tokens[i]` of `q`, whose scales each lie within a row or span all rows."""

    q: QuantizedTensor
    #: From `route`. Kernels trust them.
    tokens: torch.Tensor

    def copied(self) -> QuantizedTensor:
        data, scales = self.q._buffers
        if self.q.direction == "rowwise" and not self.q.format.is_one_block:
            scales = scales.index_select(0, self.tokens)
        return QuantizedTensor(self.q._encoding, (data.index_select(0, self.tokens), scales))


_Cast = QuantizedTensor | Gathered
Rows = _Cast | Values


def copied(rows: Rows) -> QuantizedTensor | Values:
    return rows.copied() if isinstance(rows, Gathered) else rows


def multiply(a: Rows, b: Rows, sizes: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """As `grouped_matmul`, for eager calls whose shapes fit. One operand at most is gathered."""
    if isinstance(a, Values) or isinstance(b, Values):
        return grouped_values.multiply(copied(a), copied(b), sizes, None, dtype)
    gathered = a if isinstance(a, Gathered) else b
    if isinstance(gathered, Gathered) and (product := _cached_plan(a, b, sizes, dtype)):
        return product(_cast(a), _cast(b), sizes, None, gathered.tokens.contiguous())
    a, b = (each.copied() if isinstance(each, Gathered) else each for each in (a, b))
    return grouped.grouped_matmul(a, b, sizes, None, dtype)


def _cast(rows: _Cast) -> QuantizedTensor:
    return rows.q if isinstance(rows, Gathered) else rows


def _key(a: _Cast, b: _Cast, sizes: torch.Tensor, dtype: torch.dtype) -> Hashable:
    casts = [q._signature or q._read_signature() for q in (_cast(a), _cast(b))]
    tokens = [each.tokens if isinstance(each, Gathered) else None for each in (a, b)]
    return *casts, signature((sizes, *tokens)), dtype


def _plan(
    a: _Cast, b: _Cast, sizes: torch.Tensor, dtype: torch.dtype
) -> Callable[..., torch.Tensor] | None:
    """`None` unless our own kernel has the product."""
    job, device = grouped.job_of(_cast(a), _cast(b), sizes, None, dtype), sizes.device
    if isinstance(a, Gathered):
        job = replace(job, a=job.a._replace(is_gathered=True), rows=len(a.tokens))
    else:
        job = replace(job, b=job.b._replace(is_gathered=True))
    if job.is_empty or sizes.is_meta or paths.takes_scaled_grouped(_cast(a), _cast(b), dtype):
        return None
    return grouped.plan_product(job, device)


_cached_plan = plans.cached(_key, _plan)

"""Sorts the choices of a mixture by expert, and adds each token's results up again.

`jobs.blocks.ChoicesJob` explains `places`. The kernels trust them, so they must come from `route`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...jobs.blocks import ChoicesJob, GateGradientJob, SumGradientJob, WeightedSumJob
from ...jobs.casts import FunctionName, present
from ..planning import plans
from ..planning.registered import register
from . import kernels


class Routing(NamedTuple):
    #: The rows of each expert. Those of choices without an expert follow the last group.
    sizes: Tensor
    #: The token of each row.
    tokens: Tensor
    places: Tensor


def route(chosen: Tensor, experts: int) -> Routing:
    """For the indexes `[tokens, top_k]`, without reading one on the host."""
    indexes, device = chosen.reshape(-1).long(), chosen.device
    has_expert = (indexes >= 0) & (indexes < experts)
    # A radix sort takes a pass for each byte of its keys.
    dtype = torch.int16 if experts < torch.iinfo(torch.int16).max else torch.int32
    keys, order = torch.where(has_expert, indexes, experts).to(dtype).sort(stable=True)
    edges = torch.searchsorted(keys, torch.arange(experts + 1, device=device, dtype=dtype))
    rows = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=device))
    places = torch.where(has_expert, rows, ~rows).view(chosen.shape)
    return Routing(edges.diff(), order // max(chosen.shape[1], 1), places)


def weighted_sum(
    rows: Tensor, places: Tensor, weights: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Each token's sum. Without `weights`, it is the gradient of a gather of the tokens."""
    return (_weighted_sum if plans.is_eager(rows) else _sum_op)(rows, places, weights, dtype)


def sum_gradients(grad: Tensor, rows: Tensor, places: Tensor, weights: Tensor) -> list[Tensor]:
    """Those of the weights and of the rows."""
    run = _sum_gradients if plans.is_eager(grad) else _sum_gradients_op
    return run(grad, rows, places, weights)


def gate_gradients(
    activation: FunctionName, grad: Tensor, gate_up: Tensor, places: Tensor, weights: Tensor
) -> list[Tensor]:
    """The three results of a `GateGradientJob`. It is for eager calls alone."""
    job = GateGradientJob(*_sides(places, grad), activation)
    results = [_new_like(tensor) for tensor in (weights, gate_up, grad)]
    _run(job, (places, weights, gate_up, grad, *results))
    return results


def _sides(places: Tensor, rows: Tensor) -> tuple[int, int, int, torch.dtype]:
    return places.shape[0], places.shape[1], rows.shape[1], rows.dtype


def _new_like(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape)


def _new_sum(rows: Tensor, places: Tensor, weights: Tensor | None, dtype: torch.dtype) -> Tensor:
    return rows.new_empty((places.shape[0], rows.shape[1]), dtype=dtype)


def _weighted_sum(
    rows: Tensor, places: Tensor, weights: Tensor | None, dtype: torch.dtype
) -> Tensor:
    out = _new_sum(rows, places, weights, dtype)
    job = WeightedSumJob(*_sides(places, rows), dtype, weights is not None)
    _run(job, present((places, rows, out, weights)))
    return out


def _new_gradients(grad: Tensor, rows: Tensor, places: Tensor, weights: Tensor) -> list[Tensor]:
    return [_new_like(weights), _new_like(rows)]


def _sum_gradients(grad: Tensor, rows: Tensor, places: Tensor, weights: Tensor) -> list[Tensor]:
    results = _new_gradients(grad, rows, places, weights)
    job = SumGradientJob(*_sides(places, rows), grad.dtype)
    _run(job, (places, weights, rows, grad, *results))
    return results


def _run(job: ChoicesJob, tensors: Sequence[Tensor]) -> None:
    _cached_plan(job, tensors[0].device).run([t.resolve_neg().contiguous() for t in tensors])


def _plan(job: ChoicesJob, device: torch.device) -> plans.Plan:
    return plans.Plan(kernels.plan_choices, job, device)


_cached_plan = plans.cached(lambda job, device: (job, device), _plan)
_sum_op = register("weighted_sum", _weighted_sum, fake=_new_sum)
_sum_gradients_op = register(
    "weighted_sum_backward", _sum_gradients, fake=_new_gradients, returns="Tensor[]"
)

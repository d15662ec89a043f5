"""The weighted sum of a mixture of experts, and its gradients, in fp32."""

from collections.abc import Sequence

import torch

from ..jobs import Addresses, Kernel
from ..jobs.blocks import ChoicesJob, GateGradientJob, SumGradientJob, WeightedSumJob
from ..jobs.casts import Inputs
from .fused import activate


def plan_choices(job: ChoicesJob) -> Kernel:
    if isinstance(job, WeightedSumJob):
        return _plan_weighted_sum(job)
    if isinstance(job, SumGradientJob):
        return _plan_sum_gradients(job)
    assert isinstance(job, GateGradientJob)
    return _plan_gate_gradients(job)


def _rows_at(matrix: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    return matrix[places.clamp(min=0)].float().masked_fill_(places[..., None] < 0, 0)


def _factors(weights: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    return weights.masked_fill(places < 0, 0)[..., None]


def _write_rows(matrix: torch.Tensor, places: torch.Tensor, values: torch.Tensor) -> None:
    values = values.masked_fill_(places[..., None] < 0, 0)
    matrix[torch.where(places < 0, ~places, places)] = values.to(matrix.dtype)


def _plan_weighted_sum(job: WeightedSumJob) -> Kernel:
    def run(tensors: Sequence[torch.Tensor], addresses: Addresses) -> None:
        places, rows, out, *weights = (tensor.data for tensor in tensors)
        sums = torch.zeros_like(out, dtype=torch.float32)
        for choice, place in enumerate(places.unbind(1)):
            terms = _rows_at(rows, place)
            sums += terms * _factors(weights[0][:, choice], place) if job.has_weights else terms
        out.copy_(sums)

    return run


def _plan_sum_gradients(job: SumGradientJob) -> Kernel:
    def run(tensors: Sequence[torch.Tensor], addresses: Addresses) -> None:
        places, weights, rows, grad, dweights, drows = (tensor.data for tensor in tensors)
        grad = grad.float()[:, None]
        dweights.copy_((_rows_at(rows, places) * grad).sum(2).masked_fill_(places < 0, 0))
        _write_rows(drows, places, grad * _factors(weights, places))

    return run


def _plan_gate_gradients(job: GateGradientJob) -> Kernel:
    def run(tensors: Sequence[torch.Tensor], addresses: Addresses) -> None:
        places, weights, gate_up, grad, dweights, dgate_up, out = (t.data for t in tensors)
        places = places.view(-1)
        gate, up = _rows_at(gate_up, places).split_with_sizes([job.columns] * 2, 1)
        grad, factors = _rows_at(grad, places), _factors(weights.view(-1), places)
        values = activate(job.activation, Inputs(gate, up))
        dweights.view(-1).copy_((values * grad).sum(1))
        _write_rows(dgate_up, places, activate(job.activation, Inputs(gate, up, grad * factors)))
        _write_rows(out, places, values * factors)

    return run

"""Finds a checkpoint's matrices in those of the running model, which may join or reorder rows."""

from typing import NamedTuple

import torch

from ...checkpoint.conversion.plan import Step
from ...checkpoint.experts import one_matrix
from ...checkpoint.weights import SavedWeight


class Rows(NamedTuple):
    """Equal rows of the two."""

    running: torch.Tensor | slice
    stored: torch.Tensor | slice


def stored_matrix(step: Step, index: int, device: torch.device) -> torch.Tensor:
    """One `[out, in]` matrix of the step's weight, in fp32."""
    weight = step.weight
    if len(weight.shape) == 3 and not isinstance(weight, SavedWeight):
        weight, index = one_matrix(weight, index), 0
    matrices = enumerate(weight.values(device, step.transposed, whole=True))
    return next(matrix for number, matrix in matrices if number == index).float()


def common_rows(running: torch.Tensor, stored: torch.Tensor) -> Rows | None:
    """`None` if they share none. So a shared row proves that the columns are in the same order."""
    if running.shape[1] != stored.shape[1]:
        return None
    if torch.equal(running, stored):
        return Rows(slice(None), slice(None))
    known, places = _fingerprints(stored).sort(stable=True)
    wanted = _fingerprints(running)
    nearest = torch.searchsorted(known, wanted).clamp_(max=len(known) - 1)
    (found,) = ((known[nearest] == wanted) & (wanted != 0)).nonzero(as_tuple=True)
    return Rows(found, places[nearest[found]]) if len(found) else None


def _fingerprints(matrix: torch.Tensor) -> torch.Tensor:
    """64 bits for each row, which are 0 for one of zeros. Sums of integers have no order."""
    generator = torch.Generator().manual_seed(0)
    factors = torch.randint(1 << 62, matrix.shape[1:], generator=generator, device="cpu") * 2 + 1
    factors = factors.to(matrix.device)
    return torch.cat(
        [(rows.float().view(torch.int32) * factors).sum(1) for rows in matrix.split(256)]
    )

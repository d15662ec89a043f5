"""The second moments of a matrix's inputs, and the factor of them by which it is rounded."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F

#: Other text has other moments, so the Hessian is shrunk twice: towards its diagonal by this, and
#: more with few tokens, and then towards the identity by a share of the median of that diagonal.
#: The usual share of the mean would follow a few huge channels, and drown all others.
_TO_DIAGONAL, _TO_IDENTITY = 0.1, 0.2
#: So many tokens tell no more of a channel's size than the identity does.
_FEW_TOKENS = 8
#: How much of the error in its inputs a matrix makes up for. All of it fits the text too closely.
_CORRECTED = 0.5
#: Bands of rows, of which only the part up to the diagonal is multiplied.
_BANDS = 4


@dataclass(frozen=True)
class Moments:
    #: X^T X.
    hessian: torch.Tensor
    tokens: int
    #: X^T (X0 - X), where X0 is what the unquantized model has in the place of X.
    drift: torch.Tensor | None = None

    @classmethod
    def of(cls, inputs: Sequence[torch.Tensor], exact: Sequence[torch.Tensor] = ()) -> Moments:
        """Each is a batch of `[tokens, in]`. `exact` has the same tokens, or is empty."""
        width = inputs[0].shape[1]
        lower, band = inputs[0].new_zeros(width, width), -(-width // _BANDS)
        for x in inputs:
            for end in range(band, width + band, band):
                lower[end - band : end, :end].addmm_(x[:, end - band : end].T, x[:, :end])
        drift = torch.zeros_like(lower) if exact else None
        for x, x0 in zip(inputs, exact, strict=False):
            assert drift is not None
            drift.addmm_(x.T, x0 - x)
        return cls(lower.tril_().add_(lower.tril(-1).T), sum(map(len, inputs)), drift)

    def __add__(self, other: Moments) -> Moments:
        return Moments(self.hessian + other.hessian, self.tokens + other.tokens)

    def as_prior(self) -> Moments:
        """With the weight of at most one token for each channel."""
        tokens = min(self.tokens, len(self.hessian))
        return Moments(self.hessian * (tokens / self.tokens), tokens)


class Factor(NamedTuple):
    """The lower triangular A whose A^T A is the damped Hessian, in whole blocks and reordered."""

    #: The columns, and the blocks, in the order in which they are rounded.
    order: torch.Tensor
    blocks: list[int]
    #: A's blocks on the diagonal.
    corners: torch.Tensor
    #: A with each band of rows divided by its corner.
    feedback: torch.Tensor
    #: The corners with each row divided by its diagonal, and without that.
    within: torch.Tensor
    #: That of the moments, in this order, on A's scale and times the share that is corrected.
    drift: torch.Tensor | None

    def corrected(self, weight: torch.Tensor) -> torch.Tensor:
        """The `[in, out]` weight that comes closer to the unquantized model's outputs."""
        if self.drift is None:
            return weight
        solve, corners = torch.linalg.solve_triangular, self.corners
        # A ridge regression: H^-1 drift W, where H = feedback^T corners^T corners feedback.
        x = solve(self.feedback.T, self.drift @ weight, upper=True, unitriangular=True)
        x = x.unflatten(0, corners.shape[:2])
        x = solve(corners, solve(corners.mT, x, upper=True), upper=False).flatten(0, 1)
        return weight + solve(self.feedback, x, upper=False, unitriangular=True)


def factorize(moments: Moments, size: int) -> Factor:
    """For blocks of `size` columns. The damping keeps any Hessian far from singular."""
    padding = -len(moments.hessian) % size
    energies = F.pad(moments.hessian.diagonal(), (0, padding))
    typical = energies.where(energies > 0, torch.nan).nanmedian().nan_to_num(1.0)
    to_identity = _TO_IDENTITY + _FEW_TOKENS / moments.tokens
    energies = energies / typical + to_identity
    shrink = 1 / (1 + _TO_DIAGONAL + len(moments.hessian) / moments.tokens) / typical

    # Columns of large inputs go first, while the others can still make up for them.
    by_block = energies.view(-1, size)
    blocks = by_block.sum(1).argsort(descending=True, stable=True)
    order = by_block.argsort(descending=True, stable=True)[blocks] + size * blocks[:, None]
    order = order.flatten()

    def arranged(matrix: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
        padded = F.pad(matrix, (0, padding, 0, padding)) if padding else matrix
        return padded.index_select(0, order).index_select(1, order).mul_(shrink)

    # Cholesky's factor in the reverse order is A^T, reversed.
    damped = arranged(moments.hessian, order.flip(0))
    damped.diagonal().copy_(energies[order.flip(0)])
    bands = torch.linalg.cholesky(damped).T.flip(0, 1).contiguous().unflatten(0, (-1, size))
    del damped
    corners = bands.unflatten(2, (-1, size)).diagonal(dim1=0, dim2=2).permute(2, 0, 1).contiguous()
    identity = torch.eye(size, dtype=corners.dtype, device=corners.device)
    feedback = torch.linalg.solve_triangular(corners, identity, upper=False) @ bands
    within = (corners / corners.diagonal(dim1=1, dim2=2)[..., None]).tril(-1)
    drift = None if moments.drift is None else arranged(moments.drift, order).mul_(_CORRECTED)
    return Factor(order, blocks.tolist(), corners, feedback.flatten(0, 1), within, drift)

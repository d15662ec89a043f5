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
_TO_DIAGONAL, _TO_IDENTITY = 0.3, 0.4
#: So many tokens tell no more of a channel's size than the identity does.
_FEW_TOKENS = 8
#: How much of the error in its inputs a matrix makes up for. All of it fits the text too closely.
_CORRECTED = 0.5
#: The norm that a token counts with at most, over the median. Attention's sinks have far more.
_LARGEST_TOKEN = 4.0
#: Below this, squares have lost their digits to underflow.
_NEGLIGIBLE = 1e-30
#: Bands of rows, of which only the part up to the diagonal is multiplied.
_BANDS = 4


def _median(values: torch.Tensor) -> torch.Tensor:
    """Of those that are not next to zero, or else 1."""
    return values.where(values > _NEGLIGIBLE, torch.nan).nanmedian().nan_to_num(1.0)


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
        norms = [torch.linalg.vector_norm(x, dim=1, keepdim=True).float() for x in inputs]
        limit = _LARGEST_TOKEN * _median(torch.cat(norms))
        width = inputs[0].shape[1]
        lower, band = norms[0].new_zeros(width, width), -(-width // _BANDS)
        drift = torch.zeros_like(lower) if exact else None
        for number, x in enumerate(inputs):
            share = (limit / norms[number]).clamp_(max=1).to(x.dtype)
            scaled = x * share
            for end in range(band, width + band, band):
                lower[end - band : end, :end] += scaled[:, end - band : end].T @ scaled[:, :end]
            if drift is not None:
                drift += scaled.T @ (exact[number] - x).mul_(share)
        # Some models give each expert every token, with zeros for those that did not choose it.
        tokens = max(1, int(torch.cat(norms).count_nonzero()))
        return cls(lower.tril_().add_(lower.tril(-1).T), tokens, drift)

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
    #: A's blocks on the diagonal, and their inverses.
    corners: torch.Tensor
    inverses: torch.Tensor
    #: A with each band of rows divided by its corner.
    feedback: torch.Tensor
    #: The corners with each row divided by its diagonal, and without that.
    within: torch.Tensor
    #: That of the moments, in this order, on A's scale and times the share that is corrected.
    drift: torch.Tensor | None

    def correction(self, weight: torch.Tensor) -> torch.Tensor | None:
        """What brings each block of an `[in, out]` weight closer to the unquantized outputs.

        A ridge regression would move the weight by H^-1 drift W. That adds A^-T drift W to A e.
        """
        if self.drift is None:
            return None
        x: torch.Tensor = torch.linalg.solve_triangular(
            self.feedback.T, self.drift @ weight, upper=True, unitriangular=True
        )
        x = self.inverses @ self.inverses.mT @ x.unflatten(0, self.corners.shape[:2])
        return x.flatten(0, 1)


def factorize(moments: Moments, size: int) -> Factor:
    """For blocks of `size` columns. It raises `OverflowError` if fp32 cannot hold the moments."""
    padding = -len(moments.hessian) % size
    energies = F.pad(moments.hessian.diagonal(), (0, padding))
    typical = _median(energies)
    to_identity = _TO_IDENTITY + _FEW_TOKENS / moments.tokens
    energies = energies / typical + to_identity
    if not (energies.isfinite().all() and moments.hessian.isfinite().all()):
        raise OverflowError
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
    while True:
        damped.diagonal().copy_(energies[order.flip(0)])
        bands, failed = torch.linalg.cholesky_ex(damped)
        if not failed:
            break
        damped, shrink = damped.mul_(0.5), shrink * 0.5  # sums in bf16 left it indefinite
    del damped
    bands = bands.T.flip(0, 1).contiguous().unflatten(0, (-1, size))
    corners = bands.unflatten(2, (-1, size)).diagonal(dim1=0, dim2=2).permute(2, 0, 1).contiguous()
    identity = torch.eye(size, dtype=corners.dtype, device=corners.device)
    inverses = torch.linalg.solve_triangular(corners, identity, upper=False)
    feedback = (inverses @ bands).flatten(0, 1)
    within = (corners / corners.diagonal(dim1=1, dim2=2)[..., None]).tril(-1)
    drift = None if moments.drift is None else arranged(moments.drift, order).mul_(_CORRECTED)
    return Factor(order, blocks.tolist(), corners, inverses, feedback, within, drift)

"""The signal-to-noise ratio of one tensor against another, added up slab by slab."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch


def energy(values: torch.Tensor) -> float:
    """The sum of squares."""
    flat = values.reshape(-1).float()
    total = float(flat @ flat)
    if 1e-20 < total < math.inf:
        return total
    # Many times slower, so it is kept for sums that fp32 may have lost.
    return float(torch.linalg.vector_norm(flat, dtype=torch.float64)) ** 2


@dataclass
class Snr:
    signal: float = 0.0
    noise: float = 0.0

    def add(self, original: torch.Tensor, result: torch.Tensor) -> None:
        """`result` is overwritten if it is fp32."""
        original = original.float()
        self.signal += energy(original)
        self.noise += energy(result.float().sub_(original))

    def __add__(self, other: Snr) -> Snr:
        return Snr(self.signal + other.signal, self.noise + other.noise)

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.signal + self.noise)

    @property
    def decibels(self) -> float | None:
        """`None` where there is no such number, as JSON has none for it: no error, or a NaN."""
        if self.noise == 0 or self.signal == 0 or not self.is_finite:
            return None
        return 10 * math.log10(self.signal / self.noise)

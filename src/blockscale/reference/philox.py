"""The random bits of stochastic rounding: Philox4x32-10, with its words held in int64."""

from collections.abc import Sequence

import torch

from ..formats import PHILOX_KEY_STEPS, PHILOX_MULTIPLIERS, PHILOX_ROUNDS
from ..layouts import cdiv

_WORD = 0xFFFFFFFF


def philox(counter: Sequence[torch.Tensor], key: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    a, b, c, d = counter
    for step in range(PHILOX_ROUNDS):
        low, high = (k + step * s for k, s in zip(key, PHILOX_KEY_STEPS, strict=True))
        first, second = a * PHILOX_MULTIPLIERS[0], c * PHILOX_MULTIPLIERS[1]  # may wrap
        words = (second >> 32) ^ b ^ low, second, (first >> 32) ^ d ^ high, first
        a, b, c, d = (word & _WORD for word in words)
    return [a, b, c, d]


def noise(seed: torch.Tensor, rows: int, columns: int, result: int, start: int = 0) -> torch.Tensor:
    """16 bits for each element of a cast's result number `result`, from its element `start`."""
    seed, size = seed.reshape(()), rows * columns
    index = torch.arange(start // 8, cdiv(start + size, 8), device=seed.device)
    counter = index & _WORD, index >> 32, torch.full_like(index, result), torch.zeros_like(index)
    words = philox(counter, (seed, seed >> 32))
    fields = [(word >> shift & 0xFFFF).int() for word in words for shift in (0, 16)]
    return torch.stack(fields, dim=1).flatten()[start % 8 :][:size].view(rows, columns)

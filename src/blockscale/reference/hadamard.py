"""The 16-point random Hadamard transform of each row of a matrix, in fp32."""

import torch

from ..formats import HADAMARD_POINTS, Hadamard, hadamard_signs


def forward(lines: torch.Tensor, dtype: torch.dtype, kind: Hadamard = True) -> torch.Tensor:
    """Input of `dtype` bf16 is rounded to bf16 again, as in Transformer Engine."""
    result = _butterflies(lines * _signs(lines, kind)) * 0.25 + 0.0
    return result.bfloat16().float() if dtype == torch.bfloat16 else result


def inverse(lines: torch.Tensor, kind: Hadamard = True) -> torch.Tensor:
    return _butterflies(lines) * 0.25 * _signs(lines, kind) + 0.0


def _signs(lines: torch.Tensor, kind: Hadamard) -> torch.Tensor:
    point = torch.arange(lines.shape[1], device=lines.device) % HADAMARD_POINTS
    return 1.0 - 2.0 * (torch.full_like(point, hadamard_signs(kind)) >> point & 1).float()


def _butterflies(lines: torch.Tensor) -> torch.Tensor:
    for distance in (1, 2, 4, 8):
        low, high = lines.unflatten(1, (lines.shape[1] // (2 * distance), 2, distance)).unbind(2)
        lines = torch.stack([low + high, low - high], dim=2).flatten(1)
    return lines

"""Elements and scales, by searching tables of their values. The kernels use bit arithmetic, so
the two share no way of being wrong."""

from __future__ import annotations

import torch

from ..formats import Element


def _magnitudes(element: Element, device: torch.device) -> torch.Tensor:
    values = [element.magnitude(code) for code in range(element.sign_bit)]
    return torch.tensor(values, dtype=torch.float32, device=device)


def _powers_of_two(device: torch.device) -> torch.Tensor:
    """What the scale bytes 0 to 255 mean."""
    values = [2.0 ** (byte - 127) for byte in range(255)] + [float("nan")]
    return torch.tensor(values, dtype=torch.float32, device=device)


def encode(values: torch.Tensor, element: Element) -> torch.Tensor:
    """fp32 to the nearest code: ties to the even one, saturating, zeros keeping their sign."""
    grid = _magnitudes(element, values.device)[: element.max_code + 1]
    midpoints = (grid[:-1] + grid[1:]) / 2
    magnitudes = values.abs().contiguous()
    ties_down = torch.bucketize(magnitudes, midpoints, out_int32=True)
    ties_up = torch.bucketize(magnitudes, midpoints, out_int32=True, right=True)
    codes = torch.where(ties_down % 2 == 0, ties_down, ties_up)
    codes = torch.where(values.signbit(), codes + element.sign_bit, codes)
    return torch.where(values.isnan(), element.nan_code, codes).to(torch.uint8)


def decode(codes: torch.Tensor, element: Element) -> torch.Tensor:
    magnitudes = _magnitudes(element, codes.device)
    return torch.cat([magnitudes, -magnitudes])[codes.int()]


def encode_scale(amax: torch.Tensor, element: Element) -> torch.Tensor:
    """The smallest byte up to 254 whose power of two is at least `amax * (1 / max)`."""
    ratio = (amax * (1.0 / element.max)).contiguous()
    return torch.bucketize(ratio, _powers_of_two(amax.device)[:254]).to(torch.uint8)


def decode_scale(scales: torch.Tensor) -> torch.Tensor:
    return _powers_of_two(scales.device)[scales.int()]


def narrow(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """fp32 to `dtype`. Devices disagree on a NaN's bits, so here all but the sign are set."""
    integer = torch.int32 if dtype == torch.float32 else torch.int16
    bits = values.to(dtype).view(integer)
    return torch.where(values.isnan(), torch.iinfo(integer).max, bits).view(dtype)

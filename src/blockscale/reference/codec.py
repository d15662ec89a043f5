"""Elements and scales, by searching tables of their values. The kernels use bit arithmetic, so
the two share no way of being wrong."""

import torch
import torch.nn.functional as F

from ..formats import Element


def _magnitudes(element: Element, device: torch.device) -> torch.Tensor:
    values = [element.magnitude(code) for code in range(element.sign_bit)]
    return torch.tensor(values, dtype=torch.float32, device=device)


def _powers_of_two(device: torch.device) -> torch.Tensor:
    """What the scale bytes 0 to 255 mean."""
    values = [2.0 ** (byte - 127) for byte in range(255)] + [float("nan")]
    return torch.tensor(values, dtype=torch.float32, device=device)


def encode(
    values: torch.Tensor, element: Element, noise: torch.Tensor | None = None
) -> torch.Tensor:
    """fp32 to codes, saturating, zeros keeping their sign. They round to nearest with ties to the
    even code or, with 16 random bits of `noise` for each, stochastically."""
    if not values.numel():  # a table would have to be copied to the device, which waits
        return values.to(torch.uint8)
    grid = _magnitudes(element, values.device)[: element.max_code + 1]
    magnitudes = values.abs().contiguous()
    if noise is None:
        midpoints = (grid[:-1] + grid[1:]) / 2
        ties_down = torch.bucketize(magnitudes, midpoints, out_int32=True)
        ties_up = torch.bucketize(magnitudes, midpoints, out_int32=True, right=True)
        codes = torch.where(ties_down % 2 == 0, ties_down, ties_up)
    else:
        magnitudes = magnitudes.nan_to_num().clamp(max=element.max)
        below = torch.bucketize(magnitudes, grid[1:-1], out_int32=True, right=True)
        fraction = (magnitudes - grid[below]) / grid.diff()[below]  # exact
        # Only a subnormal element has more bits below its code than these.
        kept = 23 - element.mantissa_bits
        position = (fraction * 2**kept).round().int() >> (kept - 16)
        codes = below + (position + noise >= 2**16)
    codes = torch.where(values.signbit(), codes + element.sign_bit, codes)
    return torch.where(values.isnan(), element.nan_code, codes).to(torch.uint8)


def decode(codes: torch.Tensor, element: Element) -> torch.Tensor:
    if not codes.numel():
        return codes.float()
    magnitudes = _magnitudes(element, codes.device)
    return torch.cat([magnitudes, -magnitudes])[codes.int()]


def pack(codes: torch.Tensor, element: Element) -> torch.Tensor:
    """Each row of a matrix as a little-endian stream of bits, in whole groups of codes."""
    return _regroup(F.pad(codes, (0, -codes.shape[1] % element.group)), element.bits, 8)


def unpack(data: torch.Tensor, element: Element, length: int) -> torch.Tensor:
    return _regroup(data, 8, element.bits)[:, :length]


def _regroup(fields: torch.Tensor, width: int, new_width: int) -> torch.Tensor:
    if width == new_width:
        return fields
    places = torch.arange(8, dtype=torch.uint8, device=fields.device)
    bits = (fields[:, :, None] >> places[:width] & 1).flatten(1)
    bits = bits.view(len(bits), bits.shape[1] // new_width, new_width) << places[:new_width]
    return bits.sum(2, dtype=torch.uint8)


def encode_scale(amax: torch.Tensor, element: Element, rule: str = "up") -> torch.Tensor:
    """The E8M0 byte of a block whose largest magnitude is `amax`."""
    if rule == "up":
        ratio = (amax * (1.0 / element.max)).contiguous()
        return torch.bucketize(ratio, _powers_of_two(amax.device)[:254]).to(torch.uint8)
    significand, exponent = torch.frexp(amax)
    if rule == "even":  # to the element's mantissa width, ties upward
        exponent += significand >= 1 - 2.0 ** -(element.mantissa_bits + 2)
    byte = torch.where(amax > 0, exponent - 1 - element.max_exponent + 127, 0).clamp(0, 254)
    return torch.where(amax.isinf(), 254, byte).to(torch.uint8)


def decode_scale(scales: torch.Tensor) -> torch.Tensor:
    return _powers_of_two(scales.device)[scales.int()]


def narrow(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """fp32 to `dtype`. Devices disagree on a NaN's bits, so here all but the sign are set."""
    integer = torch.int32 if dtype == torch.float32 else torch.int16
    bits = values.to(dtype).view(integer)
    return torch.where(values.isnan(), torch.iinfo(integer).max, bits).view(dtype)

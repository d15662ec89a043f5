"""Casts of a matrix. Codes are one to a `uint8`, and scales are linear."""

import torch
import torch.nn.functional as F

from ..formats import E4M3, WHOLE, Format, Hadamard
from . import codec, hadamard, scaling, search

#: Codes, scales and, if the format has one, the tensor scale.
Parts = tuple[torch.Tensor, ...]


def _lines(matrix: torch.Tensor, axis: int, transform: Hadamard) -> torch.Tensor:
    """What is cast, in fp32, with the blocks along its rows."""
    lines = matrix.detach().float().movedim(axis, 1)
    return hadamard.forward(lines, matrix.dtype, transform) if transform else lines


def _blocks(lines: torch.Tensor, format: Format) -> torch.Tensor:
    """A partial block is padded with zeros."""
    if format.block_length == WHOLE:
        return lines[:, None, :]
    padded = F.pad(lines, (0, -lines.shape[1] % format.block_length))
    return padded.reshape(len(lines), padded.shape[1] // format.block_length, format.block_length)


def find_amax(
    matrix: torch.Tensor, axis: int = 1, transform: Hadamard = False, per_line: bool = False
) -> torch.Tensor:
    """The largest finite magnitude of what is cast along `axis`, or zero."""
    magnitudes = scaling.finite_magnitudes(_lines(matrix, axis, transform))
    return F.pad(magnitudes if per_line else magnitudes.flatten(), (0, 1)).amax(dim=-1)


def quantize(
    matrix: torch.Tensor,
    format: Format,
    axis: int,
    *,
    transform: Hadamard = False,
    amax: torch.Tensor | None = None,
    scale: torch.Tensor | None = None,
    noise: torch.Tensor | None = None,
    importance: torch.Tensor | None = None,
    min_amax: torch.Tensor | None = None,
) -> Parts:
    """The parts for blocks along `axis`, after the Hadamard `transform` if asked.

    `amax` is the tensor's, or each line's where a line has a scale. `scale` is an encoding scale in
    its place. With `noise`, 16 random bits for each element, rounding is stochastic. A search
    weighs the errors along `axis` by their `importance`. No block's maximum is below `min_amax`.
    """
    blocks = _blocks(_lines(matrix, axis, transform), format)
    noise = None if noise is None else _blocks(noise.movedim(axis, 1), format)
    if amax is None and (format.takes_amax or format.has_line_scales):
        amax = find_amax(matrix, axis, transform, format.has_line_scales)
    amax = None if amax is None else amax.detach().abs().reshape(amax.numel(), 1, 1)

    def encode(values: torch.Tensor) -> torch.Tensor:
        return codec.encode(values, format.element, noise)

    if format.search_steps:
        weights = None if importance is None else _blocks(importance.detach()[None], format)
        codes, scales = search.by_least_error(blocks, format, amax, weights, matrix.dtype)
    elif format.scale_type == "e8m0":
        codes, scales = scaling.by_power_of_two(blocks, format, encode)
    elif format.has_tensor_scale:
        assert amax is not None
        codes, scales = scaling.by_e4m3(blocks, format, encode, amax)
    else:
        if amax is None:
            amax = scaling.block_maxima(scaling.finite_magnitudes(blocks), format)
        if min_amax is not None:
            amax = scaling.at_least(amax, min_amax.detach().reshape(()))
        if scale is None:
            scale = scaling.encoding_scale(amax, format, matrix.dtype)
        codes, scales = scaling.by_fp32(blocks, encode, scale.detach().reshape(amax.shape))
        scales = scales[:: format.block_lines or 1]

    tensor_scale = []
    if format.has_tensor_scale and amax is not None:
        found = scaling.tensor_scale(amax, format.tensor_range)[:, 0].movedim(1, axis)
        tensor_scale.append(found.contiguous() if format.has_line_scales else found.view(()))
    matrices = codes.flatten(1)[:, : matrix.shape[axis]], scales[:, :, 0]
    return *(part.movedim(1, axis).contiguous() for part in matrices), *tensor_scale


def dequantize(
    parts: Parts, format: Format, axis: int, dtype: torch.dtype, transform: Hadamard = False
) -> torch.Tensor:
    """Each code's value times its block's scale in fp32, rounded once to `dtype`."""
    codes, scales = (part.movedim(axis, 1) for part in parts[:2])
    lines, length = codes.shape
    if format.scale_type == "e8m0":
        factors = codec.decode_scale(scales)
    elif format.has_tensor_scale:
        outer = parts[2].movedim(axis, 1) if format.has_line_scales else parts[2]
        factors = codec.decode(scales, E4M3) * outer
    else:
        factors = scales.repeat_interleave(format.block_lines or lines, dim=0)[:lines]
    factors = factors.repeat_interleave(format.block_length or length, dim=1)[:, :length]
    values = codec.decode(codes, format.element) * factors
    values = hadamard.inverse(values, transform) if transform else values
    return codec.narrow(values.movedim(1, axis).contiguous(), dtype)

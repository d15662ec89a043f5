"""The scale rule "search": of a few scales around the default rule's, the one of least error.

Shapes are as in `scaling`. Errors are measured on the elements times a `unit` that brings them
near the range of the codes, so that their squares neither overflow nor vanish.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..formats import E4M3, MAX_IMPORTANCE, Format
from . import codec, scaling


class _Candidate(NamedTuple):
    byte: torch.Tensor
    #: What multiplies the elements before they are rounded, and the codes when they are decoded.
    encoding: torch.Tensor
    decoding: torch.Tensor
    #: What a code of 1 stands for, among the elements times `unit`.
    scale: torch.Tensor
    unit: torch.Tensor


def _candidates(
    default: torch.Tensor, format: Format, amax: torch.Tensor | None
) -> Iterator[_Candidate]:
    for step in format.search_steps:
        if amax is None:
            byte = (default.int() + step).clamp(0, 254)
            unit, decoding = codec.decode_scale(254 - default), codec.decode_scale(byte)
            yield _Candidate(byte, codec.decode_scale(254 - byte), decoding, decoding * unit, unit)
        else:
            byte = (default.int() + step).clamp(0, E4M3.max_code)
            unit = torch.where(amax.isfinite(), scaling.tensor_encoding(amax), math.nan)
            scale = codec.decode(byte, E4M3)
            decoding = scale * scaling.tensor_scale(amax)
            yield _Candidate(byte, scaling.e4m3_factor(byte, unit), decoding, scale, unit)


def by_least_error(
    blocks: torch.Tensor,
    format: Format,
    amax: torch.Tensor | None,
    importance: torch.Tensor | None,
    dtype: torch.dtype,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`amax` is the tensor's, in NVFP4. `importance` is one line of blocks."""
    element, plain = format.element, format.with_default_rule
    encode = functools.partial(codec.encode, element=element)
    if amax is None:
        codes, scales = scaling.by_power_of_two(blocks, plain, encode)
    else:
        codes, scales = scaling.by_e4m3(blocks, plain, encode, amax)
    magnitudes = torch.where(blocks.isnan() & element.has_nan, 0.0, blocks.abs())
    if importance is not None:
        importance = torch.where(importance > 0, importance.clamp(max=MAX_IMPORTANCE), 0.0)

    least = torch.full_like(scales, math.inf, dtype=torch.float32)
    for number, candidate in enumerate(_candidates(scales, format, amax)):
        values = codec.decode(encode(magnitudes * candidate.encoding), element)
        differences = values * candidate.scale - magnitudes * candidate.unit
        errors = differences * differences
        errors = errors if importance is None else errors * importance
        error = functools.reduce(torch.add, errors.split(1, dim=2))  # in the order of the index
        better = error < least  # never for an Inf or a NaN, whose block so keeps the default
        if number:
            better &= values.amax(2, keepdim=True) * candidate.decoding <= format.scale_cap(dtype)
        least = torch.where(better, error, least)
        codes = torch.where(better, encode(blocks * candidate.encoding), codes)
        scales = torch.where(better, candidate.byte.to(torch.uint8), scales)
    return codes, scales

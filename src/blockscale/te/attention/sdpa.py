"""The call of torch's attention, in the form that reaches its fastest kernel for the mask."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import masks
from .masks import Band, Padding

#: The widest head of torch's flash kernel.
_FLASH_FEATURES = 256


class Softmax(NamedTuple):
    scale: float
    dropout: float


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax: Softmax,
    band: Band,
    padding: Padding | None = None,
    hidden: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Of `[batch, heads, tokens, features]`. A query that sees no key gives zeros."""
    queries, keys = q.shape[2], k.shape[2]
    if padding is None and hidden is None and bias is None:
        shift = keys - queries if band.bottom_right else 0
        if band.before is None or band.before >= queries - 1 + shift:
            if band.after is None or band.after + shift >= keys - 1:
                return _call(q, k, v, softmax)
            if band.after + shift == 0:
                return _call(q, k, v, softmax, is_causal=True)
    seen = masks.visible(q, k, band, padding)
    if hidden is not None:
        seen = seen & ~hidden
    # torch's kernels disagree about an empty row, so it sees all keys and its result is dropped.
    is_blind = ~seen.any(-1, keepdim=True)
    mask = seen | is_blind
    if bias is not None:
        mask = bias.to(q.dtype).where(mask, -math.inf)
    return _call(q, k, v, softmax, mask).masked_fill(is_blind, 0)


def _call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax: Softmax,
    mask: Tensor | None = None,
    is_causal: bool = False,
) -> Tensor:
    group = q.shape[1] // k.shape[1]
    is_16_bit = q.dtype.itemsize == 2 or torch.is_autocast_enabled(q.device.type)
    fits_flash = mask is None and is_16_bit and q.shape[3] == v.shape[3] <= _FLASH_FEATURES
    fits_flash = fits_flash and not (is_causal and q.shape[2] != k.shape[2])
    if group > 1 and not fits_flash:
        # The memory-efficient kernel has no groups, and torch would store all scores instead.
        k, v, group = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1), 1
    return F.scaled_dot_product_attention(
        q, k, v, mask, softmax.dropout, is_causal, scale=softmax.scale, enable_gqa=group > 1
    )

"""Which keys a query sees, from Transformer Engine's mask types, windows and padding."""

from typing import NamedTuple

import torch
from torch import Tensor

from .layouts import check_choice

MASK_TYPES = (
    "no_mask",
    "padding",
    "causal",
    "padding_causal",
    "causal_bottom_right",
    "padding_causal_bottom_right",
    "arbitrary",
)
Window = tuple[int, int]


class Band(NamedTuple):
    """The keys around the diagonal that a query sees. `None` sets no limit on that side."""

    before: int | None
    after: int | None
    #: Whether the diagonal ends at the last query and key, instead of starting at the first.
    bottom_right: bool


class Padding(NamedTuple):
    """Which tokens are real, as `[batch, tokens]`."""

    queries: Tensor
    keys: Tensor


def mask_type_of(name: str) -> str:
    name = name.replace(",", "_").replace("causal_padding", "padding_causal")
    check_choice("attn_mask_type", name, MASK_TYPES)
    return name


def band_of(mask_type: str, window: Window | None, bottom_right: bool | None) -> Band:
    """The mask type decides what the window and `bottom_right` contradict."""
    before, after = window or (-1, -1)
    is_unlimited = (before, after) in ((-1, -1), (-1, 0))
    if not is_unlimited and (before < 0 or (after < 0 and "causal" not in mask_type)):
        raise ValueError(f"window_size must be (-1, -1), (-1, 0) or two counts, got {window}")
    if "causal" in mask_type:
        return Band(None if is_unlimited else before, 0, "bottom_right" in mask_type)
    if is_unlimited:
        return Band(None, None, bottom_right is not False)
    return Band(before, after, bottom_right is not False)


def checked_boolean(mask: object) -> Tensor:
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        raise TypeError(
            "attention_mask must be boolean, and True where it hides; got "
            f"{getattr(mask, 'dtype', type(mask).__name__)}"
        )
    return mask


def real_tokens(x: Tensor, mask: Tensor | None, cu_seqlens: Tensor | None) -> Tensor:
    """Of queries or keys `[batch, heads, tokens, features]`."""
    batch, _, length, _ = x.shape
    if cu_seqlens is not None:
        if cu_seqlens.shape != (batch + 1,):
            raise ValueError(
                f"cu_seqlens must have shape ({batch + 1},), got {tuple(cu_seqlens.shape)}"
            )
        return torch.arange(length, device=x.device) < cu_seqlens.to(x.device).diff()[:, None]
    if mask is None:
        raise ValueError("a padding mask type needs attention_mask or cu_seqlens_q")
    if checked_boolean(mask).shape != (batch, 1, 1, length):
        raise ValueError(
            f"a padding mask must have shape {(batch, 1, 1, length)}, got {tuple(mask.shape)}"
        )
    return ~mask[:, 0, 0].to(x.device)


def positions(q: Tensor, k: Tensor, band: Band, padding: Padding | None) -> tuple[Tensor, Tensor]:
    """Of queries and of keys, which are equal on the diagonal. They broadcast to the scores.

    Padding takes no position, wherever it lies.
    """
    if padding is None:
        rows, columns = (torch.arange(x.shape[2], device=x.device)[None] for x in (q, k))
    else:
        rows, columns = (real.cumsum(1) for real in padding)
    if band.bottom_right:
        rows = rows + (columns[:, -1:] - rows[:, -1:])
    return rows[:, None, :, None], columns[:, None, None, :]


def visible(q: Tensor, k: Tensor, band: Band, padding: Padding | None) -> Tensor:
    rows, columns = positions(q, k, band, padding)
    seen = torch.ones(1, 1, q.shape[2], k.shape[2], dtype=torch.bool, device=q.device)
    if band.before is not None:
        seen = seen & (columns >= rows - band.before)
    if band.after is not None:
        seen = seen & (columns <= rows + band.after)
    if padding is not None:
        seen = seen & padding.queries[:, None, :, None] & padding.keys[:, None, None, :]
    return seen


def alibi(
    q: Tensor, k: Tensor, band: Band, padding: Padding | None, slopes: Tensor | None
) -> Tensor:
    """The bias that falls with the distance, by `slopes` of `[heads]` or `[batch, heads]`."""
    if slopes is None:
        heads = q.shape[1]
        power = 1 << heads.bit_length() - 1
        steps = torch.arange(1, heads + 1, dtype=torch.float32, device=q.device)
        # Heads past a power of two take the slopes halfway between the first ones.
        slopes = torch.exp2(steps.where(steps <= power, steps - power - 0.5) * (-8 / power))
    rows, columns = positions(q, k, band, padding)
    return (rows - columns).abs() * -slopes.to(q.device)[..., None, None]

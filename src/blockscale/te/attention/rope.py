"""The rotary embedding, with Transformer Engine's tables of angles."""

import torch
from torch import Tensor

from ...nn.step.rotary import can_rotate, rotate
from ..dtypes import refuse
from .layouts import LAYOUTS, check_choice, heads_first, in_layout


class RotaryPositionEmbedding(torch.nn.Module):
    """Makes the angles for `apply_rotary_pos_emb` and for the layers' `rotary_pos_emb`.

    Args:
        dim, rotary_percent: a head's features, and the share of them that is rotated.
        seq_len_interpolation_factor, pretrained_max_position_embeddings: with both, positions are
            divided by the factor, or by more if they would still exceed the pretrained ones.
        interleaved: pairs neighbouring features, instead of the two halves.
    """

    inv_freq: Tensor

    def __init__(
        self,
        dim: int,
        rotary_percent: float = 1.0,
        seq_len_interpolation_factor: int | None = None,
        pretrained_max_position_embeddings: int | None = None,
        rotary_base: float = 10000.0,
        interleaved: bool = False,
    ) -> None:
        super().__init__()
        self.seq_len_interpolation_factor = seq_len_interpolation_factor
        self.pretrained_max_position_embeddings = pretrained_max_position_embeddings
        self.rotary_base, self.interleaved = rotary_base, interleaved
        rotated = int(dim * min(rotary_percent, 1.0))
        device = "cuda" if torch.cuda.is_available() else "cpu"  # never a model's meta device
        exponents = torch.arange(0, rotated, 2, dtype=torch.float32, device=device) / rotated
        self.register_buffer("inv_freq", 1 / rotary_base**exponents)

    def forward(self, max_seq_len: int, offset: int = 0) -> Tensor:
        """The fp32 angles `[max_seq_len, 1, 1, features]`, from position `offset` on."""
        # 16 bits, which `Module.to` may have given the buffer, cannot count the positions.
        rates = self.inv_freq.float()
        positions = torch.arange(max_seq_len, dtype=rates.dtype, device=rates.device) + offset
        factor, trained = self.seq_len_interpolation_factor, self.pretrained_max_position_embeddings
        if factor is not None and trained is not None:
            positions *= 1 / max(factor, max_seq_len / trained)
        angles = positions[:, None, None, None] * rates
        return angles.repeat_interleave(2, -1) if self.interleaved else angles.repeat(1, 1, 1, 2)


def angles_for(
    x: Tensor,
    freqs: Tensor,
    layout: str,
    cu_seqlens: Tensor | None,
    start_positions: Tensor | None = None,
) -> Tensor:
    """Those of each token of `x`, as `[batch or 1, tokens, rotated]`."""
    length, features = heads_first(x, layout).shape[2:]
    if (
        freqs.dim() != 4
        or freqs.shape[1:3] != (1, 1)
        or freqs.shape[3] not in range(2, features + 1, 2)
    ):
        raise ValueError(
            f"freqs must be [positions, 1, 1, an even number up to {features}], "
            f"got {tuple(freqs.shape)}"
        )
    table = freqs[:, 0, 0].to(x.device)
    if layout != "thd" and start_positions is None:
        if length > len(table):
            raise ValueError(f"freqs has {len(table)} positions, and the input {length}")
        return table[None, :length]
    positions = torch.arange(length, device=x.device)
    if layout == "thd":
        if cu_seqlens is None:
            raise ValueError("thd needs cu_seqlens")
        bounds = cu_seqlens.to(positions)
        sequences = torch.bucketize(positions, bounds[1:-1], right=True)
        starts = 0 if start_positions is None else start_positions[sequences]
        positions = (positions - bounds[sequences] + starts).where(positions < bounds[-1], 0)
    elif start_positions is not None:
        positions = positions + start_positions[:, None]
    return table[torch.atleast_2d(positions)]


def rotate_pair(
    q: Tensor, k: Tensor, angles: Tensor, layout: str, interleaved: bool
) -> tuple[Tensor, Tensor]:
    """In one launch, where torch is not tracing and the angles need no gradient."""
    q, k = heads_first(q, layout), heads_first(k, layout)
    cos, sin = angles.cos().to(q.dtype), angles.sin().to(q.dtype)
    if can_rotate(q, k, cos, sin):
        q, k = rotate(q, k, cos, sin, interleaved)
    else:
        q, k = (_rotate_in_torch(x, cos[:, None], sin[:, None], interleaved) for x in (q, k))
    return in_layout(q, layout), in_layout(k, layout)


def rotate_one(x: Tensor, angles: Tensor, layout: str, interleaved: bool) -> Tensor:
    no_heads = x.detach()[..., :0, :]
    return rotate_pair(x, no_heads, angles, layout, interleaved)[0]


def _rotate_in_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    rotated, axis = cos.shape[-1], -1 if interleaved else -2
    part = x[..., :rotated]
    shape = (rotated // 2, 2) if interleaved else (2, rotated // 2)
    first, second = part.unflatten(-1, shape).unbind(axis)
    turned = torch.stack((-second, first), axis).flatten(-2)
    return torch.cat((part * cos + turned * sin, x[..., rotated:]), -1)


def apply_rotary_pos_emb(
    t: Tensor,
    freqs: Tensor,
    tensor_format: str = "sbhd",
    start_positions: Tensor | None = None,
    interleaved: bool = False,
    fused: bool = False,
    cu_seqlens: Tensor | None = None,
    cp_size: int = 1,
    cp_rank: int = 0,
) -> Tensor:
    """Rotate the first features of each head of `t` by the angles `freqs` of its position.

    Args:
        tensor_format: `"sbhd"`, `"bshd"`, or `"thd"`, which needs `cu_seqlens`.
        start_positions: the position of each sequence's first token.
        fused: has no effect, since the rotation is always one kernel.
        cp_size, cp_rank: `cp_size` must be 1.
    """
    check_choice("tensor_format", tensor_format, LAYOUTS)
    if cp_size != 1:
        raise refuse(f"context parallelism (cp_size={cp_size})")
    angles = angles_for(t, freqs, tensor_format, cu_seqlens, start_positions)
    return rotate_one(t, angles, tensor_format, interleaved)

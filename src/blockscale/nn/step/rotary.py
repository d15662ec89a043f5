"""The rotary embedding of q and k in eager, as one autograd node and one launch each way."""

from typing import Any

import torch
from torch.autograd.function import once_differentiable

from ...ops.blocks import rotary
from ...ops.blocks.rotary import Pair
from ...ops.planning.plans import PLAIN_TYPES, is_eager
from ...torch_private import is_in_dual_level, plain_apply


def can_rotate(q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> bool:
    """Whether `rotate` serves this call."""
    return _is_plain(q, k, cos, sin) and rotary.fits(q, k, cos, sin)


def rotate(
    q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool
) -> Pair:
    """`x * cos + rotate_half(x) * sin` for q and k, in fp32 and then in the promoted dtype.

    q and k are `[B, H, S, D]`, and cos and sin `[B or 1, S, R]`. The last `D - R` features pass
    through. `interleaved` pairs features `2i, 2i + 1` instead of `i, i + R / 2`. Results and
    gradients are dense, with their axes in the order that q's and k's have in memory.
    """
    if not _is_plain(q, k, cos, sin):
        raise RuntimeError(
            "rotate takes plain tensors outside tracing, dispatch modes and forward-mode autograd, "
            "and has no gradient for cos or sin; ask can_rotate first"
        )
    if (q.requires_grad or k.requires_grad) and torch.is_grad_enabled():
        results: Pair = _apply(q, k, cos, sin, interleaved)
        return results
    operands = q, k, cos, sin
    return rotary.planned(operands, interleaved, None).run(operands)


def _is_plain(q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> bool:
    return (
        is_eager(q)
        and PLAIN_TYPES.issuperset((type(k), type(cos), type(sin)))
        and not (cos.requires_grad or sin.requires_grad or is_in_dual_level())
    )


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: torch.Tensor,
        k: torch.Tensor,
        cos: torch.Tensor,
        sin: torch.Tensor,
        interleaved: bool,
    ) -> Pair:
        operands = q, k, cos, sin
        rotation = rotary.planned(operands, interleaved, None)
        results = rotation.run(operands)
        ctx.save_for_backward(cos, sin)
        ctx.interleaved, ctx.gradients = interleaved, rotation.gradients
        if not (q.requires_grad and k.requires_grad):
            ctx.mark_non_differentiable(results[1] if q.requires_grad else results[0])
        return results

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dq: torch.Tensor, dk: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        operands = dq, dk, cos, sin
        dq, dk = rotary.planned(operands, ctx.interleaved, ctx.gradients).run(operands)
        return dq, dk, None, None, None


_apply = plain_apply(_Rotate)

"""The rotation of q and k, or of their gradients, into new tensors."""

from collections.abc import Hashable
from typing import NamedTuple

import torch

from ...formats import FLOAT_DTYPES
from ...jobs.blocks import Heads, RotationJob, Table
from ...memory import Allocator, allocator
from ..casts.options import signature
from ..planning import guarded, plans
from . import kernels
from .strides import Strides, dense_strides, has_plain_rows

#: A tile holds whole heads.
MAX_FEATURES = 1024

Pair = tuple[torch.Tensor, torch.Tensor]
#: q, k, cos and sin.
Operands = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]
#: The dtype and the strides of a result for q, and of one for k.
Targets = tuple[tuple[torch.dtype, Strides], ...]


def fits(q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> bool:
    """Whether the kernel serves these shapes, dtypes and devices."""
    q_shape, k_shape, table = q.shape, k.shape, cos.shape
    if len(q_shape) != 4 or len(k_shape) != 4 or len(table) != 3:
        return False
    batch, _, length, features = q_shape
    return (
        (k_shape[0], k_shape[2], k_shape[3]) == (batch, length, features)
        and table == sin.shape
        and table[0] in (1, batch)
        and table[1] == length
        and 0 < table[2] <= features <= MAX_FEATURES
        and table[2] % 2 == 0
        and q.dtype in FLOAT_DTYPES
        and k.dtype in FLOAT_DTYPES
        and cos.dtype in FLOAT_DTYPES
        and sin.dtype == cos.dtype
        and q.device == k.device == cos.device == sin.device
    )


class Rotation(NamedTuple):
    plan: plans.Plan
    new_q: Allocator
    new_k: Allocator
    #: Whether some operand must be copied first.
    copies: bool
    #: What to plan the backward pass with.
    gradients: Targets

    def run(self, operands: Operands) -> Pair:
        results = self.new_q(), self.new_k()
        self.plan.run((*(map(_readable, operands) if self.copies else operands), *results))
        return results


def _readable(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if has_plain_rows(tensor) else tensor.clone(memory_format=torch.contiguous_format)


def _steps(tensor: torch.Tensor) -> Strides:
    """The strides but the last. An axis of one element gets 0, which broadcasts and is aligned."""
    return tuple(tensor.stride(i) if tensor.shape[i] > 1 else 0 for i in range(tensor.dim() - 1))


def _key(operands: Operands, interleaved: bool, gradients: Targets | None) -> Hashable:
    return signature(operands), interleaved, gradients


def _plan(operands: Operands, interleaved: bool, gradients: Targets | None) -> Rotation:
    if not fits(*operands):
        given = ", ".join(f"{tuple(t.shape)} {t.dtype} on {t.device}" for t in operands)
        raise ValueError(
            "q, k, cos and sin must be [B, Hq, S, D], [B, Hk, S, D] and twice [B or 1, S, R], with "
            f"R even and 0 < R <= D <= {MAX_FEATURES}, on one device, in bf16, fp16 or fp32, and "
            f"cos and sin in one dtype; got {given}"
        )
    own = tuple((x.dtype, dense_strides(x)) for x in operands[:2])
    q, k, cos, sin = map(_readable, operands)
    targets = gradients or [(torch.promote_types(dtype, cos.dtype), dense) for dtype, dense in own]
    heads, allocators = [], []
    for x, (dtype, strides) in zip((q, k), targets, strict=True):
        heads.append(Heads(x.shape[1], x.dtype, _steps(x), dtype, strides[:-1]))
        allocators.append(allocator(x.shape, strides, dtype, x.device))
    batch, _, length, features = q.shape
    job = RotationJob(
        *(batch, length, features, cos.shape[2], heads[0], heads[1]),
        cos=Table(cos.dtype, *_steps(cos)),
        sin=Table(sin.dtype, *_steps(sin)),
        interleaved=bool(interleaved),
        transposed=gradients is not None,
    )
    plan = plans.Plan(kernels.plan_rotation, job, q.device)
    return Rotation(plan, allocators[0], allocators[1], not all(map(has_plain_rows, operands)), own)


_cached_plan = plans.cached(_key, _plan)


def planned(operands: Operands, interleaved: bool, gradients: Targets | None) -> Rotation:
    """Of the backward pass, if the forward one's `gradients` are given."""
    key = _plan, operands[0].shape, interleaved, gradients
    # No guard passes a q that is also k, which the slower key then finds.
    return guarded.find(key, operands) or guarded.keep(
        key, operands, _cached_plan(operands, interleaved, gradients)
    )

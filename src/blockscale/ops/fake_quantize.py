"""`fake_quantize`: the round trip in one pass, with no codes in memory."""

from __future__ import annotations

from typing import Any

import torch

from ..checks import check_input
from ..formats import Format, get_format
from ..jobs import Blocking, QuantizeJob
from ..layouts import Direction, block_axis
from . import plans
from .matrix import matrix_view, needs_copy


def fake_quantize(
    x: torch.Tensor, format: Format | str, *, direction: Direction = "rowwise"
) -> torch.Tensor:
    """`dequantize(quantize(x, format, direction=direction))`, with a straight-through gradient."""
    check_input(x)
    block_axis(direction)
    name = get_format(format).name
    if x.requires_grad and torch.is_grad_enabled():
        result: torch.Tensor = _StraightThrough.apply(x, name, direction)  # type: ignore[no-untyped-call]
        return result
    return _StraightThrough.forward(x, name, direction)


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(x: torch.Tensor, format: str, direction: str) -> torch.Tensor:
        if plans.is_eager(x):
            return _round_trip(x, format, direction)
        result: torch.Tensor = _round_trip_op(x.detach(), format, direction)
        return result

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        """Nothing is saved. torch.func wants this method all the same."""

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return gradient, None, None


def _allocate(x: torch.Tensor, format: str, direction: str) -> torch.Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def _round_trip(x: torch.Tensor, format: str, direction: str) -> torch.Tensor:
    key = ("fake_quantize", format, direction, x.shape, x.stride(), x.dtype, x.device, x.is_neg())
    plan = plans.cache.get(key)
    if plan is None:
        result = Blocking(block_axis(direction), layout=None)
        job = QuantizeJob(get_format(format), x.dtype, *matrix_view(x), (result,), (0,))
        plan = plans.cache.put(key, plans.Plan(job, x.device, copies=needs_copy(x)))
    out = _allocate(x, format, direction)
    plan.run((x, out))
    return out


_round_trip_op = torch.library.custom_op("blockscale::fake_quantize", _round_trip, mutates_args=())
_round_trip_op.register_fake(_allocate)

"""The rotary embedding of queries and keys, as one kernel."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ...ops.blocks.rotary import MAX_FEATURES
from ..step.rotary import can_rotate, rotate
from .bindings import Binding, bindings_of
from .fusion import Unrecognised, is_intercepted
from .probes import agree, probing, remembered

WHAT = "rotary embedding"
_OPERATIONS = frozenset(
    {"unsqueeze", "getitem", "chunk", "split", "neg", "sub", "cat", "concat", "stack", "flatten"}
)
_HEAD = 16


class Rotation:
    """A function of `(q, k, cos, sin)` that has proved to be the rotary embedding."""

    def __init__(
        self,
        function: Callable[..., Any],
        bindings: tuple[Binding, ...],
        interleaved: bool,
        is_partial: bool,
    ) -> None:
        self.function, self.bindings, self.interleaved = function, bindings, interleaved
        #: Whether it takes tables that are narrower than a head.
        self.is_partial = is_partial
        #: Of the two results, by those of the arguments.
        self.dtypes: dict[tuple[torch.dtype, ...], list[torch.dtype]] = {}

    def stands_for(self, function: object) -> bool:
        """The `kernels` package makes modules of such functions."""
        for binding in self.bindings:
            if not binding.holds():
                return False
        return function is self.function and not (
            isinstance(function, Module) and is_intercepted(function)
        )

    def run(self, q: Any, k: Any, cos: Any, sin: Any) -> Any:
        if not (can_rotate(q, k, cos, sin) and (self.is_partial or cos.shape[-1] == q.shape[-1])):
            return self.function(q, k, cos, sin)
        key = q.dtype, k.dtype, cos.dtype, sin.dtype
        if key not in self.dtypes:
            with torch.no_grad():
                results = self.function(q[:1, :1, :1], k[:1, :1, :1], cos[:1, :1], sin[:1, :1])
            self.dtypes[key] = [result.dtype for result in results]
        q_dtype, k_dtype = self.dtypes[key]
        q, k = rotate(q, k, cos, sin, self.interleaved)
        return q if q.dtype == q_dtype else q.to(q_dtype), k if k.dtype == k_dtype else k.to(
            k_dtype
        )


def recognise(function: Any) -> Rotation:
    code = type(function).forward if isinstance(function, Module) else function
    rotation: Rotation = _confirm(function, bindings_of([code]))
    return rotation


@remembered
def _confirm(function: Callable[..., Any], bindings: tuple[Binding, ...]) -> Rotation:
    for interleaved in False, True:
        if _is_rotation(function, interleaved, _HEAD):
            try:
                is_partial = _is_rotation(function, interleaved, _HEAD // 4)
            except Unrecognised:
                is_partial = False
            return Rotation(function, bindings, interleaved, is_partial)
    raise Unrecognised("it computes something else")


def _is_rotation(function: Callable[..., Any], interleaved: bool, features: int) -> bool:
    run = function.forward if isinstance(function, Module) else function  # past any hooks
    formula = functools.partial(_formula, interleaved)
    cases = (
        (torch.float32, 1, 2, 1),
        (torch.float32, 1e6, 1, 2),
        (torch.float32, 1, 1, MAX_FEATURES // _HEAD),  # past any fixed bound of a slice
        (torch.bfloat16, 1, 2, 1),
        (torch.float16, 1, 2, 1),
    )
    with probing() as randn:
        for dtype, magnitude, tables, times in cases:
            q, k = (magnitude * randn(2, heads, 5, times * _HEAD) for heads in (6, 3))
            cos, sin = (randn(tables, 5, times * features) for _ in range(2))
            if not agree(run, formula, [t.to(dtype) for t in (q, k, cos, sin)], _OPERATIONS):
                return False
    return True


def _formula(
    interleaved: bool, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor]:
    def turn(heads: Tensor) -> Tensor:
        x, rest = heads[..., : cos.shape[-1]], heads[..., cos.shape[-1] :]
        axis = -1 if interleaved else -2
        first, second = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
        turned = torch.stack((-second, first), axis).flatten(-2)
        return torch.cat((x * cos[:, None] + turned * sin[:, None], rest), -1)

    return turn(q), turn(k)

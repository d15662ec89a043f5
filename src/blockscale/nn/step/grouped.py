"""The step of grouped experts: what `Linear`'s step does, for each group of rows on its own.

A grouped product takes columnwise casts where a plain one takes casts of the transposes.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.function import once_differentiable

from ...jobs.casts import present
from ...layouts import group_edges
from ...ops.casts.allocate import allocate
from ...ops.casts.in_groups import transformed_rows
from ...ops.gemm.grouped_values import Values, multiply
from ...ops.planning import exported, plans
from ...ops.planning.registered import register
from ...tensor import Encoding, QuantizedTensor
from ..delayed import Group
from .description import GRADIENT, INPUT, WEIGHT, Needs, Projection
from .group_casts import cast_experts, cast_groups

_Optional = torch.Tensor | None


class GroupedStep(NamedTuple):
    #: Of one expert.
    projection: Projection
    needs: Needs
    x_dtype: torch.dtype
    #: Of the result.
    dtype: torch.dtype
    #: Whether the weight is `[G, K, N]`, and not `[G, N, K]`.
    is_transposed: bool

    @property
    def keeps_maxima(self) -> bool:
        return self.projection.is_delayed and self.needs.casts_gradient

    @property
    def keeps_values(self) -> bool:
        """Whether dW takes the input's values, in the result's dtype, and not a cast."""
        return None in (self.projection.formats[INPUT], self.projection.formats[GRADIENT])

    def saved_encoding(self, shape: Sequence[int], sizes: torch.Tensor) -> Encoding:
        """Of the input's columnwise cast."""
        groups = sizes.shape[0], torch.int64 if self.projection.hadamard else sizes.dtype
        format = self.projection.operand(INPUT).format
        assert format is not None
        return Encoding.of(shape, format, 0, "linear", self.x_dtype, False, groups)


def _forward(
    step: GroupedStep,
    x: torch.Tensor,
    sizes: torch.Tensor,
    weight: torch.Tensor,
    bias: _Optional,
    scales: _Optional,
) -> list[torch.Tensor]:
    """The result, then the input's columnwise cast and delayed scaling's vectors, if needed."""
    stored = [None] * 3 if scales is None else scales.unbind()
    axes, axis = (1, 0) if step.needs.dw else (1,), int(not step.is_transposed)
    tokens = cast_groups(x, sizes, step.projection.operand(INPUT), axes, stored[INPUT])
    experts = cast_experts(weight, step.projection.operand(WEIGHT), axis, stored[WEIGHT])
    bias = None if bias is None else bias.to(step.dtype)
    results = [multiply(tokens.results[1], experts.results[axis], sizes, bias, step.dtype)]
    if step.needs.dw:
        results += _kept(tokens.results[0], step.dtype)
    if step.keeps_maxima:
        results += present((tokens.seen, experts.seen, experts.scale))
    return results


def _kept(x: QuantizedTensor | Values, dtype: torch.dtype) -> Sequence[torch.Tensor]:
    if isinstance(x, QuantizedTensor):
        return x._buffers
    assert isinstance(x.data, torch.Tensor)
    # An op may not return its argument.
    return [x.data.detach().to(dtype, copy=True, memory_format=torch.contiguous_format)]


def _fake_forward(
    step: GroupedStep, x: torch.Tensor, sizes: torch.Tensor, *_: object
) -> list[torch.Tensor]:
    (rows, depth), count = x.shape, sizes.shape[0]
    results = [x.new_empty((rows, *step.projection.widths), dtype=step.dtype)]
    if step.needs.dw and step.keeps_values:
        results.append(x.new_empty((rows, depth), dtype=step.dtype))
    elif step.needs.dw:
        shape = transformed_rows(rows, count) if step.projection.hadamard else rows, depth
        results += allocate(step.saved_encoding(shape, sizes), shape, x.device)._buffers
    return results + [x.new_empty(count, dtype=torch.float32) for _ in range(3 * step.keeps_maxima)]


def _backward(
    step: GroupedStep,
    dy: torch.Tensor,
    sizes: torch.Tensor,
    weight: _Optional,
    saved: Sequence[torch.Tensor],
    scales: _Optional,
    seeds: _Optional,
) -> list[torch.Tensor]:
    """Those that are computed of dX, dW, the bias's gradient and the maxima of the operands."""
    projection, needs = step.projection, step.needs
    dx = dw = db = seen = weight_scale = None
    axes, stored = (1,) * needs.dx + (0,) * needs.dw, None if scales is None else scales[GRADIENT]
    gradient = cast_groups(dy, sizes, projection.operand(GRADIENT), axes, stored, seeds)
    if step.keeps_maxima:
        *saved, seen_x, seen_weight, weight_scale = saved
        seen = torch.stack(present((seen_x, seen_weight, gradient.seen)))
    # dW comes first, so that its cast is freed before dX is allocated.
    if needs.dw:
        x: QuantizedTensor | Values = Values(saved[0], 0)
        if not step.keeps_values:
            x = QuantizedTensor(step.saved_encoding((0, projection.depth), sizes), tuple(saved))
        a, b = (gradient.results.pop(0), x)[:: -1 if step.is_transposed else 1]
        dw = multiply(
            a, b, sizes if step.keeps_values else saved[-1], None, projection.weight_dtype
        )
        del a, b
    if weight is not None:
        axis = int(step.is_transposed)
        experts = cast_experts(weight, projection.operand(WEIGHT), axis, weight_scale, True)
        dx = multiply(gradient.results.pop(1), experts.results[axis], sizes, None, step.x_dtype)
    if needs.db:
        db = _sums_of_groups(dy, sizes).to(projection.bias_dtype)
    return present((dx, dw, db, seen))


def _sums_of_groups(dy: torch.Tensor, sizes: torch.Tensor) -> torch.Tensor:
    """Unlike `index_add`, this adds in a fixed order."""
    if not (dy.numel() and sizes.numel()):
        return dy.new_zeros((len(sizes), dy.shape[1]))
    edges = group_edges(sizes, len(dy))
    return torch.segment_reduce(dy.float(), "sum", offsets=edges, unsafe=True, initial=0)


def _fake_backward(
    step: GroupedStep, dy: torch.Tensor, sizes: torch.Tensor, *_: object
) -> list[torch.Tensor]:
    projection, count = step.projection, sizes.shape[0]
    width, depth = *projection.widths, projection.depth
    specs = [
        ((dy.shape[0], depth), step.x_dtype),
        (
            (count, *((depth, width) if step.is_transposed else (width, depth))),
            projection.weight_dtype,
        ),
        ((count, width), projection.bias_dtype),
        ((3, count), torch.float32),
    ]
    pairs = zip(specs, (*step.needs, step.keeps_maxima), strict=True)
    return [dy.new_empty(shape, dtype=dtype) for (shape, dtype), is_there in pairs if is_there]


_RECORDS = GroupedStep, Projection, Needs
_forward_op = register("grouped_step", _forward, *_RECORDS, fake=_fake_forward, returns="Tensor[]")
_backward_op = register(
    "grouped_step_backward", _backward, *_RECORDS, fake=_fake_backward, returns="Tensor[]"
)


def run_grouped_step(
    step: GroupedStep, group: Group | None, receiver: torch.Tensor, *tensors: Any
) -> torch.Tensor:
    """The tensors are those of `_forward`. `group` is the state that backward updates, and
    `receiver` gets the weight's gradient."""
    if any(step.needs):
        return exported.apply(_GroupedStep, step, group, receiver, *tensors)
    return _run_forward(step, tensors)[0]


def _run_forward(step: GroupedStep, tensors: Sequence[Any]) -> list[torch.Tensor]:
    is_eager = plans.is_eager(tensors[0]) and type(tensors[2]) in plans.PLAIN_TYPES
    return (_forward if is_eager else _forward_op)(step, *tensors)


class _GroupedStep(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, step: GroupedStep, group: Group | None, receiver: torch.Tensor, *tensors: Any
    ) -> torch.Tensor:
        y, *saved = _run_forward(step, tensors)
        ctx.step, ctx.group = step, group
        ctx.save_for_backward(tensors[1], tensors[2] if step.needs.dx else None, *saved)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[_Optional, ...]:
        step, group, (sizes, weight, *saved) = ctx.step, ctx.group, ctx.saved_tensors
        seeds = None
        if step.projection.stochastic:
            seeds = torch.randint(2**63 - 1, (2,), device=dy.device)
        # It takes the newest scales, even if its forward was a recomputation.
        scales = None if group is None else group.scales()
        run = _backward if plans.is_eager(dy) else _backward_op
        results = list(run(step, dy, sizes, weight, saved, scales, seeds))
        if step.keeps_maxima:
            group.update(results.pop().unbind(), None)
        dx, dw, db = [results.pop(0) if is_computed else None for is_computed in step.needs]
        return None, None, dw, dx, None, None, db, None

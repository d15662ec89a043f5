"""`fake_quantize`: the round trip, with no codes in memory."""

from collections.abc import Hashable
from typing import Any

import torch

from ...checks import check_input
from ...formats import Format, Hadamard, as_hadamard, get_format
from ...jobs.casts import Blocking, Options, QuantizeJob, mapped, named, present
from ...layouts import Direction, block_axis
from ...torch_private import is_in_dual_level
from ..planning import exported, plans
from ..planning.registered import Written, register
from . import kernels, requests
from .matrix import matrix_view, needs_copy
from .options import NO_OPTIONS, Rounding, TensorOptions, for_op, gather, signature
from .requests import Request


def fake_quantize(
    x: torch.Tensor,
    format: Format | str,
    *,
    direction: Direction = "rowwise",
    amax: torch.Tensor | None = None,
    scale: torch.Tensor | None = None,
    amax_out: torch.Tensor | None = None,
    hadamard: Hadamard = False,
    rounding: Rounding = "nearest",
    seed: torch.Tensor | None = None,
    generator: torch.Generator | None = None,
    importance: torch.Tensor | None = None,
    min_amax: torch.Tensor | None = None,
) -> torch.Tensor:
    """`dequantize(quantize(x, format, ...))` with no codes in memory, and with a straight-through
    gradient. The options are those of `quantize`."""
    check_input(x)
    request = Request(format, "linear", (block_axis(direction),), False, hadamard)
    options = gather(
        x, amax, scale, amax_out, rounding, seed, generator, None, importance, min_amax
    )
    result = torch.empty_like(x, memory_format=torch.contiguous_format)
    if plans.is_eager(x):
        _run(x, request, options, result)
    else:
        requests.check(x, request, None, options)
        _fake_quantize_op(x, request.normalized(), for_op(options), Written(result))
    if is_in_dual_level():
        result = _WithTangent.apply(x, result)
    elif x.requires_grad and torch.is_grad_enabled():
        result = exported.apply(_StraightThrough, x, result)
    return result


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(x: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
        return result.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        """Nothing is saved. torch.func wants this method all the same."""

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


class _WithTangent(_StraightThrough):
    """For forward mode alone, since Dynamo refuses a function that has a `jvp`."""

    generate_vmap_rule = True

    @staticmethod
    def jvp(ctx: Any, tangent: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
        return tangent.clone()  # an in-place change of the result changes its tangent too


def _key(x: torch.Tensor, request: Request, options: TensorOptions, out: torch.Tensor) -> Hashable:
    key = request, x.shape, x.stride(), x.dtype, x.device, x.is_neg()
    return key if options is NO_OPTIONS else key + signature(options)


def _plan(
    x: torch.Tensor, request: Request, options: TensorOptions, out: torch.Tensor
) -> plans.Plan:
    requests.check(x, request, None, options)
    result = Blocking(request.axes[0], layout=None, hadamard=as_hadamard(request.hadamard))
    format, dtypes = get_format(request.format), mapped(lambda tensor: tensor.dtype, options)
    job = QuantizeJob(x.dtype, *matrix_view(x), (result,), format, ((0, 0),), dtypes)
    tensors = None if options.amax_out is None else {"x": x, "the result": out} | named(options)
    return plans.Plan(kernels.plan_quantize, job, x.device, tensors, needs_copy(x))


_cached_plan = plans.cached(_key, _plan)


def _run(x: torch.Tensor, request: Request, options: TensorOptions, out: torch.Tensor) -> None:
    plan = _cached_plan(x, request, options, out)
    plan.run((x, out) if options is NO_OPTIONS else (x, out, *present(options)))
    if options.amax_out is not None:
        plans.mark_written((options.amax_out,))


_fake_quantize_op = register("fake_quantize_into", _run, Request, Options)

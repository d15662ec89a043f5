"""Tokens times the packed experts that they chose: the path, the gradients and the ops."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from ...checks import check_buffer, check_device, check_input
from ...jobs.gemm import Bias, as_floats
from ...jobs.packed_experts import ChosenExpertsJob
from ...layouts import contiguous_strides
from ...memory import allocator
from ..planning import backends, exported, plans
from ..planning.registered import register
from . import frozen, paths, sorted_experts
from .expert_weights import ExpertWeights
from .product import check_like

#: The GPU's kernel reads an expert anew for each choice. With 4-bit codes, so many reads move the
#: bytes of one decode to bf16 and its product.
_MOST_CHOICES_PER_EXPERT = 8

_Product = Callable[[torch.Tensor, torch.Tensor, ExpertWeights, Bias], torch.Tensor]


def multiply(
    x: torch.Tensor, chosen: torch.Tensor, weights: ExpertWeights, bias: Bias
) -> torch.Tensor:
    """A row for each index in `chosen`: a token times that expert, or zeros if there is none.

    Args:
        x: `[tokens, inputs]`. Each token has equally many choices, one after another.
        chosen: a vector of int64.
        bias: `[experts, outputs]`, in the dtype of `x`.
    """
    if frozen.is_transformed():
        raise RuntimeError(
            "packed experts have no rules for torch.func or forward-mode gradients; load the "
            "model with pack_experts=False"
        )
    if frozen.wants_gradient(x, bias):
        return exported.apply(_Frozen, x, bias, chosen, weights)
    return _forward(x, chosen, weights, bias)


def _forward(
    x: torch.Tensor, chosen: torch.Tensor, weights: ExpertWeights, bias: Bias
) -> torch.Tensor:
    is_eager = plans.is_eager(x) and type(weights.buffers[0]) in plans.PLAIN_TYPES
    return (_run if is_eager else _forward_op)(x, chosen, weights, bias)


def _run(x: torch.Tensor, chosen: torch.Tensor, weights: ExpertWeights, bias: Bias) -> torch.Tensor:
    x, chosen = x.resolve_neg().contiguous(), chosen.contiguous()
    bias = None if bias is None else bias.resolve_neg().contiguous()
    is_capturing = plans.is_capturing(x.device)
    return _cached_plan(x, chosen, weights, bias, is_capturing)(x, chosen, weights, bias)


def _key(
    x: torch.Tensor, chosen: torch.Tensor, weights: ExpertWeights, bias: Bias, is_capturing: bool
) -> Hashable:
    tensors = x, chosen, *weights.buffers, *(() if bias is None else (bias,))
    facts = [(t.shape, t.dtype, t.device, t.is_contiguous()) for t in tensors]
    return weights.format.name, weights.encoding.unused, is_capturing, *facts


def _check(x: torch.Tensor, chosen: torch.Tensor, weights: ExpertWeights, bias: Bias) -> None:
    """Kernels go by addresses, and a layer's tensors may have been replaced."""
    (experts, outputs, inputs), data = weights.shape, weights.buffers[0]
    check_input(x)
    check_device("the input", x, data.device)
    check_device("the experts' indexes", chosen, data.device)
    if x.dim() != 2 or x.shape[1] != inputs:
        raise ValueError(f"the input must be [tokens, {inputs}], got {tuple(x.shape)}")
    per_token = chosen.numel() // max(len(x), 1)
    if chosen.dtype != torch.int64 or chosen.shape != (len(x) * per_token,):
        raise ValueError(
            f"each of {len(x)} tokens must have equally many indexes of int64, got "
            f"{tuple(chosen.shape)} of {chosen.dtype}"
        )
    specs = weights.encoding.specs((data.shape[2], inputs)).items()
    for (name, spec), buffer in zip(specs, as_floats(weights.buffers), strict=True):
        shape = *data.shape[:2], *spec.shape
        whole = spec._replace(shape=shape, strides=contiguous_strides(shape), free_strides="none")
        check_buffer(f"the experts' {name}", buffer, whole, data.device)
    if bias is not None:
        check_like("the experts' bias", bias, (experts, outputs), data.device)
        if bias.dtype != x.dtype:
            raise TypeError(f"the experts' bias must be {x.dtype}, got {bias.dtype}")


def _plan(
    x: torch.Tensor, chosen: torch.Tensor, weights: ExpertWeights, bias: Bias, is_capturing: bool
) -> _Product:
    _check(x, chosen, weights, bias)
    if not len(chosen) or x.is_meta:
        return _fake
    (experts, parts, rows, _), depth = weights.buffers[0].shape, x.shape[1]
    arch = backends.choose(x.device).arch
    if arch is None:
        return sorted_experts.one_by_one
    if len(chosen) > _MOST_CHOICES_PER_EXPERT * experts and not is_capturing:
        return sorted_experts.decoded
    part = paths.Packed(weights.format, rows, depth, False)
    if not paths.choose_packed(1, x.dtype, part, x.device).native:
        return sorted_experts.one_by_one
    sizes = experts, parts, rows, depth, len(chosen), len(chosen) // len(x)
    job = ChosenExpertsJob(weights.format, *sizes, x.dtype, bias is not None)
    return _plan_kernel(job, x.device, arch)


def _plan_kernel(job: ChosenExpertsJob, device: torch.device, arch: int) -> _Product:
    from ...gpu.gemm.chosen_experts import plan_chosen_experts

    run = plans.Plan(functools.partial(plan_chosen_experts, arch=arch), job, device).run
    outputs = job.parts * job.rows
    new = allocator((job.choices, outputs), (outputs, 1), job.dtype, device)

    def product(
        x: torch.Tensor, chosen: torch.Tensor, weights: ExpertWeights, bias: Bias
    ) -> torch.Tensor:
        y = new()
        run((x, chosen, *weights.buffers, *((y,) if bias is None else (bias, y))))
        return y

    return product


def _fake(
    x: torch.Tensor, chosen: torch.Tensor, weights: ExpertWeights, bias: Bias
) -> torch.Tensor:
    return x.new_empty(chosen.shape[0], weights.shape[1])


def _backward(dy: torch.Tensor, chosen: torch.Tensor, weights: ExpertWeights) -> torch.Tensor:
    """The gradient of each choice's token."""
    if not len(chosen) or dy.is_meta:
        return _fake_backward(dy, chosen, weights)
    return sorted_experts.decoded(dy, chosen, weights, None, is_backward=True)


def _fake_backward(dy: torch.Tensor, chosen: torch.Tensor, weights: ExpertWeights) -> torch.Tensor:
    return dy.new_empty(chosen.shape[0], weights.shape[2])


_cached_plan = plans.cached(_key, _plan)
# One op each way, so that no path is a guard, and no compiler sees an index read on the host.
_forward_op: _Product = register("packed_experts", _run, ExpertWeights, fake=_fake)
_backward_op = register("packed_experts_backward", _backward, ExpertWeights, fake=_fake_backward)


class _Frozen(torch.autograd.Function):
    """Backward decodes the experts, so no decoded copy is kept."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, bias: Bias, chosen: torch.Tensor, weights: ExpertWeights
    ) -> torch.Tensor:
        ctx.save_for_backward(chosen)
        ctx.weights, ctx.tokens = weights, x.shape[0]
        return _forward(x, chosen, weights, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (chosen,), dx, dbias = ctx.saved_tensors, None, None
        if ctx.needs_input_grad[0]:
            dx = _backward_op(dy, chosen, ctx.weights)
            if dx.shape[0] != ctx.tokens:
                dx = dx.unflatten(0, (ctx.tokens, -1)).sum(1)
        if ctx.needs_input_grad[1]:  # unlike `index_add_`, a product adds in a fixed order
            experts = torch.arange(ctx.weights.shape[0], device=dy.device)
            dbias = (experts[:, None] == chosen).to(dy.dtype) @ dy
        return dx, dbias, None, None

"""Plans the backward pass of a step.

A gate's gradient goes from its fused cast to the GEMMs without ever being a tensor.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from ...jobs.blocks import NormGradientJob
from ...jobs.casts import Function, Inputs, present
from ...jobs.gemm import Buffers
from ...ops.blocks.norm import plan_norm_gradients
from ...ops.casts.fused import TensorInputs
from ...ops.casts.options import signature
from ...ops.planning import plans
from .casts import Results, plan_cast, plan_values, plan_weight_cast
from .description import GRADIENT, WEIGHT, Needs, Step, Wanted
from .forward import Kept, State, count_seen, keeps_found
from .matrices import halves, on_meta, plan_matrix, plan_shape, whole
from .products import Products

_Optional = torch.Tensor | None


class Gradients(NamedTuple):
    """Of one projection, with those of its weights in one tensor, and likewise of its biases."""

    dw: _Optional = None
    db: _Optional = None
    #: Under delayed scaling, the maximum of each operand.
    seen: Sequence[torch.Tensor] = ()


#: Takes dY, the tensors that backward reads, `Kept`, and for each projection its state and a seed.
#: Gives the gradients of X, of the norm's weight and of each projection.
Backward = Callable[
    [torch.Tensor, Sequence[Any], Kept, Sequence[State], Sequence[_Optional]],
    tuple[_Optional, _Optional, list[Gradients]],
]


def _key(
    step: Step, wanted: Wanted, is_traced: bool, dy: torch.Tensor, tensors: Sequence[Any]
) -> Hashable:
    return step, wanted, is_traced, signature((dy, *tensors))


def _plan(
    step: Step, wanted: Wanted, is_traced: bool, dy: torch.Tensor, tensors: Sequence[Any]
) -> Backward:
    """`is_traced` is that of the forward pass."""
    needs, last, device = step.needs(wanted), len(step.projections) - 1, dy.device
    matrix = plan_matrix(dy, needs_rows=needs[last].db)

    def plan_projection(number: int, function: Function, inputs: TensorInputs) -> Any:
        need = needs[number]
        function = function._replace(sums=need.db)
        return _plan_projection(step, number, need, is_traced, function, inputs, tensors, device)

    final, gate_up = plan_projection(last, Function(), Inputs(matrix.model)), None
    parts = halves if step.is_gated else whole
    if step.activation is not None and needs[last].dx:
        widths = sum(step.projections[0].widths), step.projections[last].depth
        hidden, grad = (on_meta((step.rows, width), step.dtype) for width in widths)
        gate_up = plan_projection(0, Function(step.activation), parts(hidden, grad))
    norm = _plan_norm(step, wanted, tensors) if step.eps is not None and needs[0].dx else None
    reshape = plan_shape(step.shape)

    def run(
        dy: torch.Tensor,
        tensors: Sequence[Any],
        kept: Kept,
        states: Sequence[State],
        seeds: Sequence[_Optional],
    ) -> tuple[_Optional, _Optional, list[Gradients]]:
        gradients, norm_dw = [Gradients()] * (last + 1), None
        dx, gradients[last] = final([matrix.of(dy)], tensors, kept, states[last], seeds[last])
        if gate_up:
            held = present(parts(kept.activations.pop().contiguous(), dx))
            del dx
            dx, gradients[0] = gate_up(held, tensors, kept, states[0], seeds[0])
        if norm:
            dx, norm_dw = norm(dx, tensors[0], tensors[1], kept.activations.pop())
        return None if dx is None else reshape(dx), norm_dw, gradients

    return run


def _plan_projection(
    step: Step,
    number: int,
    needs: Needs,
    is_traced: bool,
    function: Function,
    inputs: TensorInputs,
    tensors: Sequence[Any],
    device: torch.device,
) -> Callable[..., tuple[_Optional, Gradients]]:
    projection, (weights, _) = step.projections[number], step.places()[number]
    bias_dtype = projection.bias_dtype
    if not needs.casts_gradient:
        evaluate: Any = plan_values(function, inputs, device)
        return lambda held, *_: (None, Gradients(db=evaluate(held)[1].to(bias_dtype)))

    products = Products(projection, step.rows, device, step.dtype)
    dx_product = products.dx(step.dtype if number else step.x_dtype) if needs.dx else None
    dw_product = products.dw(is_traced) if needs.dw else None
    results = Results(*[product.a if product else () for product in (dx_product, dw_product)])
    cast_gradient = plan_cast(function, inputs, projection.operand(GRADIENT), results, device)
    if dx_product and not projection.is_cached:
        operand, results = projection.operand(WEIGHT), Results(transposed=dx_product.b)
        cast_weight = plan_weight_cast(tensors[weights], operand, results, is_repeat=True)
    has_found, seen_count = keeps_found(projection, needs), count_seen(projection, needs)

    def run(
        held: list[torch.Tensor], tensors: Sequence[Any], kept: Kept, state: State, seed: _Optional
    ) -> tuple[_Optional, Gradients]:
        dy: Any = cast_gradient(held, state.scale(GRADIENT), seed)
        rowwise, transposed, seen_dy, _, sums = dy
        dx = dw = None
        del dy
        # dW comes first, so that two casts are freed before dX is allocated.
        if dw_product:
            dw = dw_product.multiply(transposed, _take(kept.activations, dw_product.b), None)
            del transposed
        if dx_product:
            found = kept.scalars.pop() if has_found else state.amax
            weight = state.cached or cast_weight(list(tensors[weights]), found, None)
            dx = dx_product.multiply(rowwise, weight.transposed, None)
        seen: list[Any] = []
        if seen_count:
            seen_weight = state.cached.seen if state.cached else kept.scalars.pop()
            seen += kept.scalars.pop(), seen_weight, seen_dy
        return dx, Gradients(dw, None if sums is None else sums.to(bias_dtype), seen)

    return run


def _take(kept: list[torch.Tensor], models: Buffers) -> Buffers:
    """The last buffers, with the strides of their models: offloading may have made them dense."""
    buffers = kept[-len(models) :]
    del kept[-len(models) :]
    for number, model in enumerate(models):
        buffer = buffers[number]
        if buffer.stride() != model.stride():
            buffers[number] = buffer.new_empty_strided(model.shape, model.stride()).copy_(buffer)
    return buffers


def _plan_norm(
    step: Step, wanted: Wanted, tensors: Sequence[Any]
) -> Callable[..., tuple[_Optional, _Optional]]:
    x = plan_matrix(tensors[0], needs_rows=True)
    (rows, columns), dtypes = x.model.shape, (step.x_dtype, step.norm_dtype)
    job = NormGradientJob(
        dtypes[0], rows, columns, x.model.stride(0), columns, dtypes[1], *wanted[:2]
    )
    gradients = plan_norm_gradients(job, tensors[0].device)
    return lambda grad, input, weight, rstd: gradients(
        grad, x.of(input), None if weight is None else weight.contiguous(), rstd
    )


plan_backward = plans.cached(_key, _plan)

"""Plans the forward pass of a step."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from ...jobs.casts import Function, Inputs, present
from ...ops.casts.fused import TensorInputs
from ...ops.casts.options import signature
from ...ops.planning import plans
from ...torch_private import alias
from . import description
from .casts import IDENTITY, Casts, Results, plan_cast, plan_weight_cast
from .description import INPUT, WEIGHT, Needs, Projection, Step, Wanted
from .matrices import halves, joined, on_meta, plan_matrix, plan_norm_weight, plan_shape, whole
from .products import Products


class State(NamedTuple):
    """What a projection reads besides its parameters."""

    #: Of delayed scaling.
    scales: torch.Tensor | None = None
    #: Of the weight.
    cached: Casts | None = None
    #: Of the weight and its peers.
    amax: torch.Tensor | None = None

    def scale(self, which: int) -> torch.Tensor | None:
        return None if self.scales is None else alias(self.scales, (), (), which)


class Kept(NamedTuple):
    """What forward leaves for backward, which takes each from the end of its list."""

    #: A norm's `rstd`, the gate and `up`, and the transposed casts of the projections' inputs.
    activations: list[torch.Tensor]
    #: Scalars: the maxima that delayed casts met, and what the weight's cast found.
    scalars: list[torch.Tensor]


def keeps_found(projection: Projection, needs: Needs) -> bool:
    format = projection.operand(WEIGHT).format
    takes_amax = format is not None and format.takes_amax and not projection.has_amax
    return needs.dx and not projection.is_cached and (projection.is_delayed or takes_amax)


def count_seen(projection: Projection, needs: Needs) -> int:
    """A cached weight brings its maximum itself."""
    return (2 - projection.is_cached) * (projection.is_delayed and needs.casts_gradient)


def empty_results(step: Step, wanted: Wanted, device: torch.device) -> tuple[torch.Tensor, Kept]:
    """For a compiler, whose sizes may be symbolic."""

    def empty(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=device)

    kept = Kept([], [])
    for number, (projection, needs) in enumerate(
        zip(step.projections, step.needs(wanted), strict=True)
    ):
        if needs.dx and number:
            width = sum(step.projections[0].widths)
            kept.activations.append(empty(step.rows, width, dtype=step.dtype))
        elif needs.dx and step.eps is not None:
            kept.activations.append(empty(step.rows))
        if needs.dw:
            products = Products(projection, step.rows, device, step.dtype)
            kept.activations.extend(products.x_kept(device))
        kept.scalars.extend(empty() for _ in range(count_seen(projection, needs)))
        if keeps_found(projection, needs):
            kept.scalars.append(empty() if projection.is_delayed else empty(1))
    return empty(*step.result_shape, dtype=step.dtype), kept


#: Takes the step's tensors, and each projection's state.
Forward = Callable[[Sequence[Any], Sequence[State]], tuple[torch.Tensor, Kept]]


def _key(step: Step, wanted: Wanted, is_traced: bool, tensors: Sequence[Any]) -> Hashable:
    return step, wanted, is_traced, signature(tensors)


def _plan(step: Step, wanted: Wanted, is_traced: bool, tensors: Sequence[Any]) -> Forward:
    description.check(step, tensors)
    x, norm_weight = tensors[:2]
    needs, places = step.needs(wanted), step.places()
    matrix = plan_matrix(x, needs_rows=step.eps is not None)
    weight = None if norm_weight is None else plan_norm_weight(norm_weight, x.dtype)
    norm = IDENTITY if step.eps is None else Function("rms_norm", step.eps, statistics=needs[0].dx)
    sources = [(norm, Inputs(matrix.model, weight=weight and weight.model))]
    parts = halves if step.is_gated else whole
    if step.activation is not None:
        hidden = on_meta((step.rows, sum(step.projections[0].widths)), step.dtype)
        sources.append((Function(step.activation), parts(hidden)))
    first, *others = [
        _plan_projection(step, projection, need, is_traced, *source, tensors, place)
        for projection, need, source, place in zip(
            step.projections, needs, sources, places, strict=True
        )
    ]
    reshape = plan_shape(step.result_shape)
    # The bias makes the padding other than zero, and the Hadamard transform mixes rows.
    padding = step.padding if step.projections[0].bias_dtype else 0

    def run(tensors: Sequence[Any], states: Sequence[State]) -> tuple[torch.Tensor, Kept]:
        kept, held = Kept([], []), [matrix.of(tensors[0])]
        if weight:
            held.append(weight.of(tensors[1]))
        y = first(held, tensors, states[0], kept)
        for down in others:
            if padding:
                y[-padding:] = 0
            if needs[1].dx:
                kept.activations.append(y)
            held = present(parts(y))
            del y
            y = down(held, tensors, states[1], kept)
        return reshape(y), kept

    return run


def _plan_projection(
    step: Step,
    projection: Projection,
    needs: Needs,
    is_traced: bool,
    function: Function,
    inputs: TensorInputs,
    tensors: Sequence[Any],
    place: tuple[slice, slice],
) -> Callable[[list[torch.Tensor], Sequence[Any], State, Kept], torch.Tensor]:
    device, dtype, (weights, biases) = tensors[0].device, step.dtype, place
    products = Products(projection, step.rows, device, dtype)
    product, keeps = products.y(), keeps_found(projection, needs)
    results = Results(product.a, products.dw(is_traced).b if needs.dw else ())
    operand = projection.operand(INPUT)
    cast_input = plan_cast(function, inputs, operand, results, device, operand.format is None)
    operand, seen = projection.operand(WEIGHT), count_seen(projection, needs)
    if not projection.is_cached:
        results, has_amax = Results(product.b), projection.has_amax
        cast_weight = plan_weight_cast(tensors[weights], operand, results, is_traced, has_amax)

    def project(
        held: list[torch.Tensor], tensors: Sequence[Any], state: State, kept: Kept
    ) -> torch.Tensor:
        x: Any = cast_input(held, state.scale(INPUT), None)
        w: Any = state.cached or cast_weight(
            [*tensors[weights]], state.amax if has_amax else state.scale(WEIGHT), None
        )
        if x.output is not None:
            kept.activations.append(x.output)
        kept.activations.extend(x.transposed)
        kept.scalars.extend((x.seen, w.seen)[:seen])
        if keeps:
            kept.scalars.append(w.found)
        bias = None
        if projection.bias_dtype:
            parts = tensors[biases]
            bias = (joined(parts) if len(parts) > 1 else parts[0].detach()).to(dtype)
        return product.multiply(x.rowwise, w.rowwise, bias)

    return project


plan_forward = plans.cached(_key, _plan)

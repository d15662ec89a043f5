"""`choose_scale`: what a delayed cast scales by, decided on the device."""

from collections.abc import Hashable, Sequence

import torch

from ... import memory
from ...formats import Format
from ...jobs.casts import DelayedScaleJob, Function, Inputs, filled, mapped, present
from ...reference.scaling import encoding_scale
from ..planning import backends, plans
from ..planning.registered import Written, register
from . import fused, kernels
from .amax import amax
from .fused import TensorInputs
from .matrix import matrix_view, needs_copy
from .options import signature

_Pair = tuple[torch.Tensor, torch.Tensor]


def choose_scale(
    function: Function, inputs: TensorInputs, format: Format, stored: torch.Tensor
) -> _Pair:
    """The `scale=` and a new `amax_out=` for a cast of a function's values.

    They are `stored` and zero. But a `stored` of zero says that there is no history, and then they
    are the scale that `quantize` would find for these values, and their maximum. The function is
    the identity, the RMS norm, or a gated activation or its gradient.
    """
    function = Function(function.name, function.eps)
    if fused.is_eager(inputs):
        return _run(function, inputs, format, stored)
    chosen = torch.empty_like(stored), torch.empty_like(stored)
    _choose_scale_op(function, inputs, format, stored, Written(chosen))
    return chosen


def _matrices(function: Function, inputs: TensorInputs) -> Sequence[torch.Tensor]:
    if function.name == "identity":  # which reads any strides
        return (inputs.x,)
    return [fused.as_rows(tensor, inputs.x.dtype) for tensor in present(inputs)]


def _key(function: Function, inputs: TensorInputs, format: Format) -> Hashable:
    return function, format.name, signature(inputs)


def _plan(
    function: Function, inputs: TensorInputs, format: Format
) -> tuple[plans.Plan | None, memory.Allocator]:
    device = fused.check(function, inputs).device
    new = memory.allocator((), (), torch.float32, device)
    if device.type != "meta" and not backends.choose(device).arch:
        return None, new
    matrices = filled(inputs, _matrices(function, inputs))
    x, rows = matrices.x, mapped(fused.describe_rows, matrices)
    job = DelayedScaleJob(x.dtype, *matrix_view(x), (), format, (), function=function, inputs=rows)
    return plans.Plan(kernels.plan_delayed_scale, job, device, copies=needs_copy(x)), new


_cached_plan = plans.cached(_key, _plan)


def _run(
    function: Function,
    inputs: TensorInputs,
    format: Format,
    stored: torch.Tensor,
    chosen: _Pair | None = None,
) -> _Pair:
    plan, new = _cached_plan(function, inputs, format)
    scale, maximum = chosen or (new(), new())
    if plan is not None:
        plan.run((*_matrices(function, inputs), stored, scale, maximum))
    elif stored.item():
        scale.copy_(stored)
        maximum.zero_()
    else:
        values = inputs.x
        if function.name != "identity":
            (values,) = present(fused.cast(function._replace(values=True), inputs)[1])
        scale.copy_(encoding_scale(amax(values, out=maximum), format, values.dtype))
    return scale, maximum


_choose_scale_op = register("choose_scale_into", _run, Function, Inputs)

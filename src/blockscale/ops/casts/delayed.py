"""`choose_scale`: what a delayed cast scales by, decided on the device."""

import itertools
from collections.abc import Hashable, Sequence

import torch

from ... import memory
from ...formats import Format
from ...jobs.casts import DelayedScaleJob, Function, filled, mapped, present
from ...reference.scaling import encoding_scale
from ..planning import backends, plans
from . import fused, kernels
from .amax import amax
from .fused import TensorInputs
from .matrix import matrix_view, needs_copy
from .options import signature


def choose_scale(
    function: Function,
    inputs: TensorInputs,
    format: Format,
    stored: torch.Tensor,
    below: Sequence[torch.Tensor] = (),
) -> tuple[torch.Tensor, torch.Tensor]:
    """The `scale=` and a new `amax_out=` for a cast of a function's values. It cannot be traced.

    They are `stored` and zero. But a `stored` of zero says that there is no history, and then they
    are the scale that `quantize` would find for these values, and their maximum. The function is
    the identity, the RMS norm, or a gated activation or its gradient. For Triton, x may be a stack
    with further matrices `below`.
    """
    function = Function(function.name, function.eps)
    plan, new = _cached_plan(function, inputs, format, below)
    scale, maximum = new(), new()
    if plan is not None:
        plan.run((*_matrices(function, inputs), stored, scale, maximum, *below))
    elif stored.item():
        scale.copy_(stored)
        maximum.zero_()
    else:
        values = inputs.x
        if function.name != "identity":
            (values,) = present(fused.cast(function._replace(values=True), inputs)[1])
        scale.copy_(encoding_scale(amax(values, out=maximum), format, values.dtype))
    return scale, maximum


def _matrices(function: Function, inputs: TensorInputs) -> Sequence[torch.Tensor]:
    if function.name == "identity":  # which reads any strides
        return (inputs.x,)
    return [fused.as_rows(tensor, inputs.x.dtype) for tensor in present(inputs)]


def _key(
    function: Function, inputs: TensorInputs, format: Format, below: Sequence[torch.Tensor]
) -> Hashable:
    return function, format.name, signature((*inputs, *below))


def _plan(
    function: Function, inputs: TensorInputs, format: Format, below: Sequence[torch.Tensor]
) -> tuple[plans.Plan | None, memory.Allocator]:
    device = fused.check(function, inputs).device
    new = memory.allocator((), (), torch.float32, device)
    if device.type != "meta" and not backends.choose(device).arch:
        return None, new
    matrices = filled(inputs, _matrices(function, inputs))
    x = matrices.x
    top, columns, row_stride, column_stride = matrix_view(x)
    *starts, rows = itertools.accumulate(map(len, below), initial=top)
    matrix, read = (
        (x.dtype, rows, columns, row_stride, column_stride),
        mapped(fused.describe_rows, matrices),
    )
    job = DelayedScaleJob(
        *matrix, (), format, (), function=function, inputs=read, starts=(*starts,)
    )
    return plans.Plan(kernels.plan_delayed_scale, job, device, copies=needs_copy(x)), new


_cached_plan = plans.cached(_key, _plan)

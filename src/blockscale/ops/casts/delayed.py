"""What a delayed cast scales by, decided on the device."""

from collections.abc import Callable, Sequence

import torch

from ... import memory
from ...formats import Format
from ...jobs.casts import DelayedScaleJob, Function, Inputs, filled, mapped, present
from ...reference.scaling import encoding_scale
from ..planning import backends, plans
from . import fused, kernels
from .amax import amax
from .fused import TensorInputs
from .matrix import matrix_view
from .options import signature

_Pair = tuple[torch.Tensor, torch.Tensor]
#: Takes the matrices that `Inputs` lists or those of a stack, and the stored scale.
Choice = Callable[[Sequence[torch.Tensor], torch.Tensor], _Pair]


def choose_scale(x: torch.Tensor, format: Format, stored: torch.Tensor) -> _Pair:
    """`plan_choice` for a plain cast of a matrix."""
    return _cached_plan(x, format)((x.resolve_neg(),), stored)


def plan_choice(
    function: Function,
    inputs: TensorInputs,
    format: Format,
    device: torch.device,
    starts: tuple[int, ...] = (),
) -> Choice:
    """Gives the `scale=` and a new `amax_out=` for a cast of a function's values.

    They are the stored scale and zero. But a stored zero says that there is no history, and then
    they are the scale that `quantize` would find for these values, and their maximum. The function
    is the identity, the RMS norm, or an activation or its gradient. `inputs` may be on meta.
    """
    function, x = Function(function.name, function.eps), inputs.x
    new = memory.allocator((), (), torch.float32, device)

    def on_host(matrices: Sequence[torch.Tensor], stored: torch.Tensor) -> _Pair:
        if stored.item():
            return new().copy_(stored), new().zero_()
        values = matrices[0]
        if function.name != "identity":
            with_values = function._replace(values=True)
            (values,) = present(fused.cast(with_values, filled(rows, matrices))[1])
        maximum = amax(values)
        return new().copy_(encoding_scale(maximum, format, values.dtype)), maximum

    rows = mapped(fused.describe_rows, inputs)
    if device.type != "meta" and not backends.choose(device).arch:
        return on_host
    matrix = x.dtype, *matrix_view(x)
    job = DelayedScaleJob(*matrix, (), format, (), function=function, inputs=rows, starts=starts)
    run, end = plans.Plan(kernels.plan_delayed_scale, job, device).run, job.inputs_end

    def on_device(matrices: Sequence[torch.Tensor], stored: torch.Tensor) -> _Pair:
        scale, maximum = new(), new()
        run((*matrices[:end], stored, scale, maximum, *matrices[end:]))
        return scale, maximum

    return on_device


_cached_plan = plans.cached(
    lambda x, format: (format.name, signature((x,))),
    lambda x, format: plan_choice(Function(), Inputs(x.resolve_neg()), format, x.device),
)

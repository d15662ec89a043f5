"""Plans the cast of one operand, for the one or two GEMMs that read it.

A plan is made from models: tensors on meta, which stand for a shape, strides and a dtype.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ...distributed.maxima import delayed_scale_of_whole, maxima_of_whole
from ...jobs.casts import (
    LONGEST_STACK,
    STACKED_ROWS,
    Function,
    FusedJob,
    Inputs,
    Options,
    QuantizeJob,
    mapped,
    present,
)
from ...jobs.gemm import Buffers
from ...layouts import matrix_shape
from ...memory import Allocator, allocator
from ...ops.casts import fused, kernels, requests
from ...ops.casts.delayed import plan_choice
from ...ops.casts.fused import TensorInputs
from ...ops.casts.matrix import matrix_view
from ...ops.casts.requests import Request, gemm_layout
from ...ops.planning import backends, plans
from ...ops.planning.zeros import zero_allocator
from .description import Operand
from .matrices import joined, on_meta, plan_matrix

IDENTITY = Function()
_FP32 = torch.float32


class Casts(NamedTuple):
    #: Their buffers, or none.
    rowwise: Buffers
    #: The rowwise cast of the transpose.
    transposed: Buffers
    #: Under delayed scaling, the maximum that the cast met.
    seen: torch.Tensor | None = None
    #: What spares a later cast of the same values its search: the delayed scale, or the maximum.
    found: torch.Tensor | None = None
    #: The sums of the values' columns, or a norm's `rstd`.
    output: torch.Tensor | None = None


#: Takes the inputs' matrices, a stored scale or what an earlier cast `found`, and a seed. It
#: empties the list, so the inputs are freed as soon as they are read.
Cast = Callable[[list[torch.Tensor], torch.Tensor | None, torch.Tensor | None], Casts]


class Results(NamedTuple):
    """Models of the buffers of each result that is wanted."""

    rowwise: Buffers = ()
    transposed: Buffers = ()


def plan_cast(
    function: Function,
    inputs: TensorInputs,
    operand: Operand,
    results: Results,
    device: torch.device,
    is_returned: bool = False,
    is_repeat: bool = False,
    starts: tuple[int, ...] = (),
) -> Cast:
    """The cast of a function's values, or of a stack with these `starts`.

    It `is_repeat` if it is given what an earlier cast of these values found. Where that
    `is_returned` by an op, it must have a storage of its own, and so must unquantized values.
    """
    format, split, is_delayed, hadamard, stochastic, has_transpose = operand
    if format is None:
        return _unquantized(function, inputs, results, device, is_returned)
    if results.transposed and not has_transpose:
        alone = Results(results.transposed)
        once = plan_cast(function, inputs, operand, alone, device, is_returned, is_repeat, starts)
        return lambda held, found, seed: _for_both(once(held, found, seed))
    axes = (1,) * bool(results.rowwise) + (0,) * bool(results.transposed)
    hadamard &= 0 in axes
    is_shared = split is not None and split.cuts_scales(format, axes) and not is_delayed
    # Maxima that span ranks are found in a tensor.
    if function.name != "identity" and (hadamard or stochastic or is_shared):
        return _after_values(function, inputs, operand, results, device)

    is_given = is_repeat and (is_delayed or format.takes_amax)
    options = Options[torch.dtype](seed=torch.int64 if stochastic else None)
    if is_delayed:
        options = options._replace(scale=_FP32, amax_out=None if is_given else _FP32)
    elif is_given or is_shared:
        options = options._replace(amax=_FP32, second_amax=_FP32 if len(axes) == 2 else None)
    elif format.takes_amax and not (hadamard and len(axes) == 2):  # which has two maxima
        options = options._replace(maxima_out=_FP32)
    request = Request(format, gemm_layout(format), axes, 0 in axes, hadamard)
    job = _job(function, inputs, request, options, starts)
    new_maximum = choose = None
    if options.maxima_out:
        job = replace(job, is_zeroed=not is_returned)
        new_maximum = (
            allocator((1,), (1,), _FP32, device) if is_returned else zero_allocator(device)
        )
    if options.amax_out:
        choose = plan_choice(function, inputs, format, device, starts)
    plan = plans.Plan(
        kernels.plan_quantize if function == IDENTITY else kernels.plan_fused,  # type: ignore[arg-type]
        job,
        device,
    )
    new_rowwise, new_transposed = ([_like(t, device) for t in models] for models in results)
    new_output = _output_allocator(function, job, device)
    copies = 1 + bool(options.second_amax)

    def cast(
        held: list[torch.Tensor], found: torch.Tensor | None, seed: torch.Tensor | None
    ) -> Casts:
        x, *others = held
        held.clear()
        seen = output = None
        given: list[Any] = [seed] if stochastic else []
        if is_given:
            given = [found] * copies
        elif choose:
            stored: Any = found
            found, seen = choose((x, *others), stored)
            if split is not None:
                found, seen = delayed_scale_of_whole(seen, x.dtype, format, stored, split)
            given[:0] = found, seen
        elif is_shared:
            given += maxima_of_whole(x, format, axes, hadamard, split)
            found = given[-1].view(-1)
        elif new_maximum:
            given.append(found := new_maximum())
        if new_output:
            others.append(output := new_output())
        rowwise, transposed = [new() for new in new_rowwise], [new() for new in new_transposed]
        plan.run((x, *rowwise, *transposed, *given, *others))
        return Casts(rowwise, transposed, seen, found, output)

    return cast


def _for_both(casts: Casts) -> Casts:
    return casts._replace(transposed=casts.rowwise)


def _unquantized(
    function: Function,
    inputs: TensorInputs,
    results: Results,
    device: torch.device,
    is_returned: bool,
) -> Cast:
    """The values themselves are the one buffer, in the dtype of the GEMMs."""
    evaluate = None if function == IDENTITY else plan_values(function, inputs, device)
    dtype = (results.rowwise or results.transposed)[0].dtype
    copies = is_returned and function == IDENTITY and bool(results.transposed)

    def convert(held: list[torch.Tensor], *_: torch.Tensor | None) -> Casts:
        values, output = evaluate(held) if evaluate else (held.pop().detach(), None)
        if copies:
            values = values.to(dtype, copy=True, memory_format=torch.contiguous_format)
        buffers = [values.to(dtype)]
        return Casts(buffers, buffers if results.transposed else (), output=output)

    return convert


def plan_weight_cast(
    weights: Sequence[torch.Tensor],
    operand: Operand,
    results: Results,
    is_returned: bool = False,
    is_repeat: bool = False,
) -> Cast:
    """Of these weights as one matrix. Triton reads them in place, where its tiles allow."""
    first, (*starts, rows) = weights[0], itertools.accumulate(map(len, weights))

    def plan(model: torch.Tensor, *starts: int) -> Cast:
        inputs, device = Inputs(model), first.device
        return plan_cast(IDENTITY, inputs, operand, results, device, is_returned, is_repeat, starts)

    if not starts and not first.is_neg():
        return plan(plan_matrix(first, needs_rows=False).model)
    whole = on_meta((rows, first.shape[1]), first.dtype)
    if operand.format and _is_stack(weights):
        return plan(whole, *starts)
    cast = plan(whole)
    return lambda held, found, seed: cast([joined(held)], found, seed)


def _is_stack(weights: Sequence[torch.Tensor]) -> bool:
    return len(weights) <= LONGEST_STACK and all(
        weight.is_contiguous()
        and not (weight.is_neg() or weight.is_meta or len(weight) % STACKED_ROWS)
        and weight.numel()
        and backends.choose(weight.device).arch
        for weight in weights
    )


def plan_values(
    function: Function, inputs: TensorInputs, device: torch.device
) -> Callable[[list[torch.Tensor]], tuple[torch.Tensor, torch.Tensor | None]]:
    """A function's values and its other output, without a cast. It empties the list."""
    job = _job(function._replace(values=function.name != "identity"), inputs, None, Options(), ())
    plan = plans.Plan(kernels.plan_fused, job, device)  # type: ignore[arg-type]
    new_values = allocator((job.rows, job.columns), (job.columns, 1), job.dtype, device)
    new_output = _output_allocator(function, job, device)

    def evaluate(held: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor | None]:
        values = None if function.name == "identity" else new_values()
        output = new_output() if new_output else None
        plan.run((*held, *present((values, output))))
        x = held[0]
        held.clear()
        return x if values is None else values, output

    return evaluate


def _after_values(
    function: Function,
    inputs: TensorInputs,
    operand: Operand,
    results: Results,
    device: torch.device,
) -> Cast:
    """For casts with no fused kernel. The inputs go before the buffers are allocated."""
    evaluate = plan_values(function, inputs, device)
    values = on_meta(fused.values_shape(inputs), inputs.x.dtype)
    cast = plan_cast(IDENTITY, Inputs(values), operand, results, device)

    def both(
        held: list[torch.Tensor], found: torch.Tensor | None, seed: torch.Tensor | None
    ) -> Casts:
        values, output = evaluate(held)
        return cast([values], found, seed)._replace(output=output)

    return both


def _job(
    function: Function,
    inputs: TensorInputs,
    request: Request | None,
    options: Options[torch.dtype],
    starts: tuple[int, ...],
) -> QuantizeJob:
    x = inputs.x
    values = on_meta(fused.values_shape(inputs), x.dtype)
    casts = fused.NO_CASTS
    if request is not None:
        plain = requests.describe(values, request, None, Options()).job
        casts = plain.results, plain.format, plain.scale_strides, options
    if function == IDENTITY:
        return QuantizeJob(x.dtype, *matrix_view(x), *casts, starts=starts)
    rows = mapped(fused.describe_rows, inputs)
    matrix = x.dtype, *matrix_shape(values.shape), x.stride(0), 1
    return FusedJob(*matrix, *casts, function=function, inputs=rows)


def _output_allocator(
    function: Function, job: QuantizeJob, device: torch.device
) -> Allocator | None:
    if not (function.sums or function.statistics):
        return None
    return allocator((job.columns if function.sums else job.rows,), (1,), _FP32, device)


def _like(model: torch.Tensor, device: torch.device) -> Allocator:
    return allocator(model.shape, model.stride(), model.dtype, device)

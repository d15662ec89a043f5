"""The call behind each function of `blockscale.fused`: a function's values, and their casts."""

import math
import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from ...checks import check_dense, check_device, check_float_dtype, check_input
from ...formats import FORMATS, get_format
from ...jobs.casts import (
    LONGEST_BLOCK,
    Function,
    FusedJob,
    Inputs,
    Options,
    Outputs,
    Rows,
    mapped,
    named,
    present,
)
from ...layouts import matrix_shape
from ...memory import Allocator, allocator
from ...tensor import QuantizedTensor
from ..planning import plans
from ..planning.registered import Written, register
from . import kernels, requests
from .options import NO_OPTIONS, TensorOptions, for_op, signature
from .requests import Outs, Request

TensorInputs = Inputs[torch.Tensor]
TensorOutputs = Outputs[torch.Tensor]
_NO_OUTPUTS: TensorOutputs = Outputs()
#: The fields of a job that has no results, in any format.
NO_CASTS: tuple[Any, ...] = (), FORMATS["mxfp8"], ()
#: `None` asks for the outputs alone.
_Request = Request | None


def cast(
    function: Function,
    inputs: TensorInputs,
    request: _Request = None,
    outs: Outs = None,
    options: TensorOptions = NO_OPTIONS,
) -> tuple[Sequence[QuantizedTensor], TensorOutputs]:
    """The casts of the function's values, if any are asked for, and its outputs."""
    if is_eager(inputs):
        return _run(function, inputs, request, outs, options)
    like = check(function, inputs)
    results: Sequence[QuantizedTensor] = ()
    if request is not None:
        results = requests.checked_results(like, request, outs, options)
        _check_maxima(function, like, request, options)
        request = request.normalized()
    outputs = _allocate(function, like)
    _fused_op(function, inputs, request, Written(results), for_op(options), Written(outputs))
    return results, outputs


def is_eager(inputs: TensorInputs) -> bool:
    return plans.is_eager(inputs.x) and plans.PLAIN_TYPES.issuperset(map(type, present(inputs)))


def check(function: Function, inputs: TensorInputs) -> torch.Tensor:
    """Check the inputs. Returns a stand-in for the values, which has no memory of its own."""
    x = inputs.x
    check_input(x)
    for name, tensor in named(inputs).items():
        check_dense(name, tensor)
        check_device(name, tensor, x.device)
        is_vector = name in ("weight", "bias")
        shape = x.shape[-1:] if is_vector else x.shape
        if tensor.shape != shape:
            raise ValueError(f"{name} must have shape {tuple(shape)}, got {tuple(tensor.shape)}")
        check_float_dtype(f"{name}'s dtype", tensor.dtype)
        if tensor.dtype != x.dtype and not is_vector:
            raise TypeError(f"{name} must have dtype {x.dtype}, as x has, got {tensor.dtype}")
    if not isinstance(function.eps, (int, float)):
        raise TypeError(f"eps must be a Python float, got {type(function.eps).__name__}")
    if not 0 <= function.eps < math.inf:
        raise ValueError(f"eps must be a finite number that is not negative, got {function.eps!r}")
    return x.new_empty(()).expand(values_shape(inputs))


def values_shape(inputs: TensorInputs) -> tuple[int, ...]:
    halves = 1 if inputs.up is None or inputs.grad is None else 2
    return *inputs.x.shape[:-1], halves * inputs.x.shape[-1]


def _allocate(function: Function, like: torch.Tensor) -> TensorOutputs:
    shape, has_mean = like.shape, function.statistics and function.name == "layer_norm"
    return Outputs(
        like.new_empty(shape) if function.values else None,
        like.new_empty(shape[-1:], dtype=torch.float32) if function.sums else None,
        like.new_empty(shape[:-1], dtype=torch.float32) if has_mean else None,
        like.new_empty(shape[:-1], dtype=torch.float32) if function.statistics else None,
    )


def as_rows(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A matrix whose rows are contiguous, and a copy only if it must be."""
    if tensor.dim() != 2:
        tensor = tensor.detach().reshape(matrix_shape(tensor.shape))
    if tensor.stride(1) != 1 or tensor.is_neg():
        tensor = tensor.detach().clone(memory_format=torch.contiguous_format)
    # A weight of another 16-bit dtype than the input's is rare, and not worth kernels of its own.
    return tensor if tensor.dtype in (dtype, torch.float32) else tensor.detach().float()


def describe_rows(matrix: torch.Tensor) -> Rows:
    return Rows(matrix.dtype, matrix.stride(0) if len(matrix) > 1 else 0)


class _Call(NamedTuple):
    plan: plans.Plan
    allocations: requests.Allocations
    outputs: Outputs[Allocator]
    #: Whether `as_rows` would return each input as it is.
    inputs_are_rows: bool


def _key(
    function: Function, inputs: TensorInputs, request: _Request, outs: Outs, options: TensorOptions
) -> Hashable:
    key: tuple[Hashable, ...] = function, request, signature(inputs)
    for out in outs or ():
        key += (out._signature or out._read_signature(),)
    return key if options is NO_OPTIONS else key + signature(options)


def _plan(
    function: Function, inputs: TensorInputs, request: _Request, outs: Outs, options: TensorOptions
) -> _Call:
    like = check(function, inputs)
    matrices = mapped(lambda tensor: as_rows(tensor, like.dtype), inputs)
    casts = NO_CASTS
    allocations: requests.Allocations = []
    tensors, aliases = None, list[tuple[str, str]]()
    if request is not None:
        plain, allocations, buffers, aliases = requests.describe(like, request, outs, options)
        _check_maxima(function, like, request, options)
        casts = plain.results, plain.format, plain.scale_strides, plain.options
        if outs is not None or options.amax_out is not None:  # the outputs are new
            tensors = {"x": matrices.x} | buffers | named(options) | named(matrices)
    matrix = like.dtype, *matrix_shape(like.shape), matrices.x.stride(0), 1
    job = FusedJob(*matrix, *casts, function=function, inputs=mapped(describe_rows, matrices))
    plan = plans.Plan(kernels.plan_fused, job, like.device, tensors, aliases=aliases)
    models = _allocate(function, like.to("meta"))
    outputs = mapped(lambda t: allocator(t.shape, t.stride(), t.dtype, like.device), models)
    return _Call(plan, allocations, outputs, all(map(operator.is_, inputs, matrices)))


def _check_maxima(
    function: Function, like: torch.Tensor, request: Request, options: TensorOptions
) -> None:
    """Raise if the scales depend on more values than one tile holds, and are not given."""
    format = get_format(request.format)
    if options.amax is not None or options.scale is not None:
        return
    holds_rows = request.axes == (1,) and like.shape[-1] <= LONGEST_BLOCK and not function.sums
    is_one_pass = holds_rows and not request.hadamard and options.seed is None
    is_one_pass &= format.is_one_block_a_line
    if format.takes_amax or (format.takes_line_amax and not is_one_pass):
        raise ValueError(
            f"here {format.name} needs the maximum before the pass that casts the values; give "
            f"{'scale= or ' * format.is_one_block}amax=, or cast in a second step"
        )


_cached_plan = plans.cached(_key, _plan)


def _run(
    function: Function,
    inputs: TensorInputs,
    request: _Request,
    outs: Outs,
    options: TensorOptions,
    outputs: TensorOutputs | None = None,
) -> tuple[Sequence[QuantizedTensor], TensorOutputs]:
    call = _cached_plan(function, inputs, request, outs, options)
    x, *others = present(inputs)
    if not call.inputs_are_rows:
        x, *others = [as_rows(tensor, x.dtype) for tensor in (x, *others)]
    results = outs or requests.allocate_results(call.allocations)
    buffers = [buffer for result in results for buffer in result._buffers]
    if outputs is None:
        outputs = mapped(lambda new: new(), call.outputs) if any(call.outputs) else _NO_OUTPUTS
    call.plan.run((x, *buffers, *present((*options, *others, *outputs))))
    if outs:
        plans.mark_written(buffers)
    if options.amax_out is not None:
        plans.mark_written((options.amax_out,))
    return results, outputs


_fused_op = register("fused_into", _run, Function, Inputs, Request, Options, Outputs)
